//! Labels for the tokens of a text, and the entities that they make.

use super::TextModel;
use super::runner::Runner;
use crate::models::text::encoding::{Encoding, Origin};
use crate::{Device, Numerics, Result};
use std::ops::Range;

/// The label of a token that is in no entity.
const OUTSIDE: &str = "O";
/// At a cut, this share of a window is only context for the other tokens. That is 64 of BERT's
/// 512, or a few sentences.
const MARGIN_DIVISOR: usize = 8;

/// Labels the tokens of a text, as in named entity recognition.
///
/// A text that is too long for the model is read in overlapping windows.
#[derive(Debug)]
pub struct Tagger {
    source: TextModel,
    runner: Runner,
}

/// What a [`Tagger`] makes of the labels of tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grouping {
    /// Entities of whole words, each with the label of its first token: transformers' `first`.
    #[default]
    Words,
    /// Entities of tokens, which may split a word: transformers' `simple`. It suits a language
    /// without spaces.
    Tokens,
    /// Every token with its own label, such as `B-PER` or `O`.
    None,
}

/// A part of a text, with its label.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    label: String,
    score: f32,
    bytes: Range<usize>,
}

impl Span {
    /// A token's label, such as `B-PER`, or an entity's, such as `PER`.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// The label's probability. An entity has the mean of its parts'.
    pub fn score(&self) -> f32 {
        self.score
    }

    /// Its bytes in the text.
    pub fn range(&self) -> Range<usize> {
        self.bytes.clone()
    }
}

impl TextModel {
    /// For a model whose class ends in `ForTokenClassification`.
    pub fn tagger(&self, device: &Device, numerics: Numerics) -> Result<Tagger> {
        if self.labels_tokens() != Some(true) {
            return Err(self.wrong_head("tag tokens", "ForTokenClassification"));
        }
        let runner = Runner::new(&self.model, device, numerics, |model, tokens, _| {
            model.outputs(tokens).get("logits").softmax(-1)
        });
        Ok(Tagger { source: self.clone(), runner })
    }
}

impl Tagger {
    /// The entities or the tokens of each text, in order.
    pub fn tag(
        &self,
        texts: impl IntoIterator<Item: AsRef<str>>,
        grouping: Grouping,
    ) -> Result<Vec<Vec<Span>>> {
        let texts = Vec::from_iter(texts);
        let encodings = texts.iter().map(|text| self.source.tokenizer.tokenize(text.as_ref()));
        let encodings = encodings.collect::<Result<Vec<_>>>()?;
        let tagged = self.tag_tokens(&encodings)?;
        let group = |(at, tokens): (usize, Vec<Span>)| {
            let text = texts[at].as_ref();
            match grouping {
                Grouping::Words => entities(text, &words(text, &encodings[at], tokens)),
                Grouping::Tokens => entities(text, &tokens),
                Grouping::None => tokens,
            }
        };
        Ok(tagged.into_iter().enumerate().map(group).collect())
    }

    /// The likeliest label of each token that comes from a text.
    fn tag_tokens(&self, encodings: &[Encoding]) -> Result<Vec<Vec<Span>>> {
        let mut rows = Vec::new();
        let mut places = Vec::new();
        for (at, encoding) in encodings.iter().enumerate() {
            let room = encoding.room_in(self.source.max_length(None))?;
            for Window { read, labelled } in windows(encoding.lengths()[0], room) {
                places.push((at, labelled.start - read.start, labelled.len()));
                rows.push(encoding.keeping([read, 0..0]));
            }
        }
        let answers = self.runner.run(&rows, None)?;

        let mut tagged = vec![Vec::new(); encodings.len()];
        for ((row, scores), (at, context, count)) in rows.iter().zip(answers).zip(places) {
            let labels = (scores.len() / row.tokens.len()).max(1);
            let tokens = row.tokens.iter().zip(scores.chunks(labels));
            let spans =
                tokens.filter_map(|(token, scores)| self.span(token.origin.as_ref()?, scores));
            tagged[at].extend(spans.skip(context).take(count));
        }
        Ok(tagged)
    }

    fn span(&self, origin: &Origin, scores: &[f32]) -> Option<Span> {
        // Of equal scores, `min_by` takes the first.
        let (id, &score) = scores.iter().enumerate().min_by(|a, b| b.1.total_cmp(a.1))?;
        Some(Span { label: self.source.label(id), score, bytes: origin.bytes.clone() })
    }
}

/// The tokens that the model reads at once, and those among them that take their labels from it.
struct Window {
    read: Range<usize>,
    labelled: Range<usize>,
}

/// Windows of up to `room` that label each of `count` tokens once.
fn windows(count: usize, room: usize) -> Vec<Window> {
    let margin = room / MARGIN_DIVISOR;
    let mut windows = Vec::new();
    let mut done = 0;
    while done < count {
        let end = count.min(done.saturating_sub(margin) + room);
        let labelled = done..if end == count { end } else { end - margin };
        done = labelled.end;
        windows.push(Window { read: end.saturating_sub(room)..end, labelled });
    }
    windows
}

/// Joins the tokens of each word under the label of the first, which models are trained on.
fn words(text: &str, encoding: &Encoding, tokens: Vec<Span>) -> Vec<Span> {
    let mut words: Vec<Span> = Vec::new();
    let mut last_word = None;
    for (token, origin) in tokens.into_iter().zip(encoding.origins()) {
        // Some tokenizers take a whole text for one word, with its spaces.
        let Range { start, end } = token.bytes;
        let follows_space = text[start..].starts_with(char::is_whitespace)
            || text[..start].ends_with(char::is_whitespace);
        match words.last_mut() {
            Some(word) if origin.word == last_word && !follows_space => word.bytes.end = end,
            _ => words.push(token),
        }
        last_word = origin.word;
    }
    words
}

/// Joins neighbours of one kind, unless their prefixes part them, and drops what is outside.
fn entities(text: &str, parts: &[Span]) -> Vec<Span> {
    let continues = |before: &Span, after: &Span| {
        let (before, after) = (Tag::new(&before.label), Tag::new(&after.label));
        before.kind == after.kind && !before.ends && !after.begins
    };
    let entity = |parts: &[Span]| {
        let (start, end) = (parts[0].bytes.start, parts[parts.len() - 1].bytes.end);
        // SentencePiece's tokens include the space before them.
        let length = text[start..end.max(start)].trim_start().len();
        Span {
            label: Tag::new(&parts[0].label).kind.into(),
            score: parts.iter().map(|part| part.score).sum::<f32>() / parts.len() as f32,
            bytes: end - length..end,
        }
    };
    parts.chunk_by(continues).filter(|parts| parts[0].label != OUTSIDE).map(entity).collect()
}

/// A label of the scheme BIO, BIOES or BILOU, or one without a prefix.
struct Tag<'l> {
    kind: &'l str,
    begins: bool,
    ends: bool,
}

impl Tag<'_> {
    fn new(label: &str) -> Tag<'_> {
        let (kind, begins, ends) = match label.split_once('-') {
            Some(("B", kind)) => (kind, true, false),
            Some(("I", kind)) => (kind, false, false),
            Some(("E" | "L", kind)) => (kind, false, true),
            Some(("S" | "U", kind)) => (kind, true, true),
            _ => (label, false, false),
        };
        Tag { kind, begins, ends }
    }
}
