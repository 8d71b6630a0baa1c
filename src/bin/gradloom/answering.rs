//! `embed`, `classify`, `tag` and `tokenize`.

use crate::adapting::Adaptation;
use crate::arguments::Options;
use crate::texts::{Pairing, Texts};
use crate::{Outcome, progress};
use clap::{Args, ValueEnum};
use gradloom::models::{Grouping, Label, Span};
use serde::Serialize;

const TRUNCATE: &str = "Cut a text that is too long for the model, instead of failing";

#[derive(Args)]
pub struct Embed {
    #[command(flatten)]
    texts: Texts,
    #[command(flatten)]
    adaptation: Adaptation,
    /// What to put before each text, such as 'query: ' [default: the model's default prompt]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The same, by the name of one of the model's prompts
    #[arg(long, value_name = "NAME", conflicts_with = "prompt")]
    prompt_name: Option<String>,
    #[arg(long, help = TRUNCATE)]
    truncate: bool,
}

pub fn embed(request: &Embed, options: &Options) -> Outcome {
    let texts = request.texts.read()?;
    let vectors = progress::during(|| -> Outcome<_> {
        let (device, model) = options.device_during(|| request.texts.model(&request.adaptation))?;
        let embedder = model.truncate(request.truncate).embedder(&device, options.numerics)?;
        let named = request.prompt_name.as_deref().map(|name| embedder.prompt(name)).transpose()?;
        Ok(match named.or(request.prompt.as_deref()) {
            Some(prompt) => embedder.embed_with_prompt(prompt, &texts)?,
            None => embedder.embed(&texts)?,
        })
    })?;
    request.texts.print(&vectors, vectors.iter().map(|vector| spaced(vector)))
}

#[derive(Args)]
pub struct Classify {
    #[command(flatten)]
    texts: Texts,
    #[command(flatten)]
    adaptation: Adaptation,
    #[command(flatten)]
    pairing: Pairing,
    #[arg(long, help = TRUNCATE)]
    truncate: bool,
}

#[derive(Serialize)]
struct Scored<'a> {
    label: &'a str,
    score: f32,
}

impl Scored<'_> {
    fn new(label: &Label) -> Scored<'_> {
        Scored { label: label.name(), score: label.score() }
    }
}

pub fn classify(request: &Classify, options: &Options) -> Outcome {
    let texts = request.texts.read()?;
    let texts = request.pairing.apply(&texts)?;
    let ranked = progress::during(|| -> Outcome<_> {
        let (device, model) = options.device_during(|| request.texts.model(&request.adaptation))?;
        Ok(model
            .truncate(request.truncate)
            .classifier(&device, options.numerics)?
            .classify(texts)?)
    })?;
    let answers =
        Vec::from_iter(ranked.iter().map(|labels| Vec::from_iter(labels.iter().map(Scored::new))));
    let line = |labels: &Vec<Scored<'_>>| {
        let fields = labels.iter().map(|Scored { label, score }| format!("{label}\t{score:.4}"));
        Vec::from_iter(fields).join("\t")
    };
    request.texts.print(&answers, answers.iter().map(line))
}

#[derive(Args)]
pub struct Tag {
    #[command(flatten)]
    texts: Texts,
    #[command(flatten)]
    adaptation: Adaptation,
    /// What entities are made of
    #[arg(long, default_value = "words")]
    group: GroupingName,
}

#[derive(Clone, Copy, ValueEnum)]
enum GroupingName {
    /// Whole words, each with the label of its first token
    Words,
    /// Tokens, so an entity may split a word
    Tokens,
    /// No entities: every token with its own label
    None,
}

/// A span, with offsets in characters as in transformers.
#[derive(Serialize)]
struct Tagged<'a> {
    label: &'a str,
    score: f32,
    start: usize,
    end: usize,
    text: &'a str,
}

impl Tagged<'_> {
    fn all<'a>((text, spans): (&'a String, &'a Vec<Span>)) -> Vec<Tagged<'a>> {
        let starts = Vec::from_iter(text.char_indices().map(|(start, _)| start));
        let characters = |bytes| starts.partition_point(|&start| start < bytes);
        let tagged = |span: &'a Span| Tagged {
            label: span.label(),
            score: span.score(),
            start: characters(span.range().start),
            end: characters(span.range().end),
            text: &text[span.range()],
        };
        spans.iter().map(tagged).collect()
    }

    fn line(&self, number: usize) -> String {
        let Tagged { label, score, start, end, text } = self;
        let text = text.replace(char::is_control, " ");
        format!("{number}\t{start}\t{end}\t{label}\t{score:.4}\t{text}")
    }
}

pub fn tag(request: &Tag, options: &Options) -> Outcome {
    let texts = request.texts.read()?;
    let grouping = match request.group {
        GroupingName::Words => Grouping::Words,
        GroupingName::Tokens => Grouping::Tokens,
        GroupingName::None => Grouping::None,
    };
    let spans = progress::during(|| -> Outcome<_> {
        let (device, model) = options.device_during(|| request.texts.model(&request.adaptation))?;
        Ok(model.tagger(&device, options.numerics)?.tag(&texts, grouping)?)
    })?;
    let answers = Vec::from_iter(texts.iter().zip(&spans).map(Tagged::all));
    let numbered = answers.iter().zip(1..);
    let lines =
        numbered.flat_map(|(spans, number)| spans.iter().map(move |span| span.line(number)));
    request.texts.print(&answers, lines)
}

#[derive(Args)]
pub struct Tokenize {
    #[command(flatten)]
    texts: Texts,
    #[command(flatten)]
    pairing: Pairing,
}

pub fn tokenize(request: &Tokenize) -> Outcome {
    let texts = request.texts.read()?;
    let texts = request.pairing.apply(&texts)?;
    let tokenizer = request.texts.tokenizer()?;
    let rows = texts.into_iter().map(|text| Ok(Vec::from_iter(tokenizer.tokenize(text)?.ids())));
    let rows = rows.collect::<Outcome<Vec<_>>>()?;
    request.texts.print(&rows, rows.iter().map(|ids| spaced(ids)))
}

fn spaced(numbers: &[impl ToString]) -> String {
    Vec::from_iter(numbers.iter().map(ToString::to_string)).join(" ")
}
