//! BERT's, GPT-2's and RoBERTa's tokenizers, which transformers builds from a vocabulary and the
//! settings beside it. Older checkpoints have no `tokenizer.json`.

use super::TOKENIZER;
use super::settings::Settings;
use crate::files::{LARGEST_TEXT, read_text};
use crate::models::checkpoint::read_json;
use crate::{Error, Result};
use serde_json::{Value as Json, json};
use std::path::Path;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::processors::bert::BertProcessing;
use tokenizers::processors::roberta::RobertaProcessing;
use tokenizers::{NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer};

pub(super) const WORD_PIECES: &str = "vocab.txt";
pub(super) const BYTE_PAIRS: &str = "vocab.json";
pub(super) const MERGES: &str = "merges.txt";

/// A token's text and its id.
pub(super) type Special = (String, u32);

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Bert,
    Gpt2,
    Roberta,
}

/// Each class in transformers, and the `model_type` that has it if the settings name none.
const CLASSES: [(&str, &str, Kind); 6] = [
    ("BertTokenizer", "bert", Kind::Bert),
    ("DistilBertTokenizer", "distilbert", Kind::Bert),
    ("ElectraTokenizer", "electra", Kind::Bert),
    ("GPT2Tokenizer", "gpt2", Kind::Gpt2),
    ("RobertaTokenizer", "roberta", Kind::Roberta),
    ("BartTokenizer", "bart", Kind::Roberta),
];

impl Kind {
    fn of(settings: &Settings) -> Result<Kind, String> {
        let model_type = settings.model["model_type"].as_str();
        let found = CLASSES.iter().find(|&&(class, own_type, _)| match settings.class() {
            Some(given) => given == class,
            None => model_type == Some(own_type),
        });
        found.map(|&(.., kind)| kind).ok_or_else(|| {
            let known = CLASSES.map(|(class, ..)| class);
            match settings.class().or(model_type) {
                Some(name) => format!("{name:?} needs a {TOKENIZER}; only {known:?} do without"),
                None => format!("it has no {TOKENIZER}, and no tokenizer_class or model_type"),
            }
        })
    }

    /// The special tokens that the settings may leave out.
    fn defaults(self) -> Json {
        const END: &str = "<|endoftext|>";
        match self {
            Kind::Bert => json!({
                "unk_token": "[UNK]", "sep_token": "[SEP]", "pad_token": "[PAD]",
                "cls_token": "[CLS]", "mask_token": "[MASK]",
            }),
            Kind::Gpt2 => json!({"bos_token": END, "eos_token": END, "unk_token": END}),
            Kind::Roberta => json!({
                "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "sep_token": "</s>",
                "pad_token": "<pad>", "cls_token": "<s>", "mask_token": "<mask>",
            }),
        }
    }
}

/// The tokenizer of a folder without `tokenizer.json`. The settings gain its special tokens.
pub(super) fn read(folder: &Path, settings: &mut Settings) -> Result<Tokenizer> {
    if !folder.join(WORD_PIECES).exists() && !folder.join(BYTE_PAIRS).exists() {
        let cause = format!("it has no {TOKENIZER}, {WORD_PIECES} or {BYTE_PAIRS}");
        return Err(Error::file(folder, cause));
    }
    let kind = Kind::of(settings).map_err(|cause| Error::file(folder, cause))?;
    settings.default_to(kind.defaults());
    let mut tokenizer = match kind {
        Kind::Bert => read_word_pieces(&folder.join(WORD_PIECES), settings)?,
        Kind::Gpt2 | Kind::Roberta => read_byte_pairs(folder)?,
    };
    set_splitting(&mut tokenizer, kind, settings)
        .and_then(|()| settings.add_tokens_to(&mut tokenizer))
        .and_then(|()| set_surroundings(&mut tokenizer, kind, settings))
        .map_err(|cause| Error::file(folder.join(super::settings::SETTINGS), cause))?;
    Ok(tokenizer)
}

/// Lets the settings override the casing and the prefix space of a `tokenizer.json`.
pub(super) fn apply_settings(
    tokenizer: &mut Tokenizer,
    settings: &Settings,
) -> tokenizers::Result<()> {
    let is_given = |key: &str| !settings.tokenizer[key].is_null();
    match (Kind::of(settings), tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer()) {
        (Ok(Kind::Bert), Some(NormalizerWrapper::BertNormalizer(_)), _)
            if is_given("do_lower_case") =>
        {
            tokenizer.with_normalizer(Some(bert_normalizer(settings)?))?;
        }
        (Ok(kind @ (Kind::Gpt2 | Kind::Roberta)), _, Some(PreTokenizerWrapper::ByteLevel(_)))
            if is_given("add_prefix_space") =>
        {
            set_splitting(tokenizer, kind, settings)?;
            // It must know of the space, or it trims the first token's offsets.
            if let Some(PostProcessorWrapper::Roberta(own)) = tokenizer.get_post_processor() {
                let adds_space = settings.flag("add_prefix_space")? == Some(true);
                let processor = own.clone().add_prefix_space(adds_space);
                tokenizer.with_post_processor(Some(processor));
            }
        }
        _ => {}
    }
    Ok(())
}

fn read_word_pieces(path: &Path, settings: &Settings) -> Result<Tokenizer> {
    let text = read_text(path, LARGEST_TEXT)?;
    let fault = |cause| Error::file(path, cause);
    let vocabulary = WordPiece::read_bytes(text.as_bytes()).map_err(fault)?;
    let unknown = settings.named_token("unk_token").unwrap_or_default();
    if !vocabulary.contains_key(unknown) {
        return Err(Error::file(path, format!("it lacks the unk_token, {unknown:?}")));
    }
    let model = WordPiece::builder().vocab(vocabulary).unk_token(unknown.into());
    let mut tokenizer = Tokenizer::new(model.build().map_err(fault)?);
    tokenizer.with_decoder(Some(tokenizers::decoders::wordpiece::WordPiece::default()));
    Ok(tokenizer)
}

fn read_byte_pairs(folder: &Path) -> Result<Tokenizer> {
    let vocabulary = read_json(&folder.join(BYTE_PAIRS))?;
    let path = folder.join(MERGES);
    let text = read_text(&path, LARGEST_TEXT)?;
    let merges = text.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
    byte_pairs(vocabulary, merges, false).map_err(|cause| Error::file(&path, cause))
}

/// Byte-level BPE, as yet without a pre-tokenizer. Each merge is two tokens with a space between.
///
/// If it `takes_whole_words`, a word in the vocabulary is one token whatever the merges say.
pub(super) fn byte_pairs<'m>(
    vocabulary: Vocab,
    merges: impl Iterator<Item = &'m str>,
    takes_whole_words: bool,
) -> tokenizers::Result<Tokenizer> {
    // The builder can panic on a merge whose result it does not know.
    let pair = |merge: &str| match merge.split_once(' ') {
        Some((left, right)) if vocabulary.contains_key(&format!("{left}{right}")) => {
            Ok((left.to_string(), right.to_string()))
        }
        _ => Err(format!("the merge {merge:?} does not make a token of the vocabulary")),
    };
    let merges = merges.map(pair).collect::<Result<_, _>>()?;
    let model = BPE::builder().vocab_and_merges(vocabulary, merges);
    let mut tokenizer = Tokenizer::new(model.ignore_merges(takes_whole_words).build()?);
    tokenizer.with_decoder(Some(ByteLevel::default()));
    Ok(tokenizer)
}

fn bert_normalizer(settings: &Settings) -> tokenizers::Result<BertNormalizer> {
    let splits_ideographs = settings.flag("tokenize_chinese_chars")?.unwrap_or(true);
    let lowers = settings.flag("do_lower_case")?.unwrap_or(true);
    Ok(BertNormalizer::new(true, splits_ideographs, settings.flag("strip_accents")?, lowers))
}

/// Sets the steps that make words of a text.
fn set_splitting(
    tokenizer: &mut Tokenizer,
    kind: Kind,
    settings: &Settings,
) -> tokenizers::Result<()> {
    if kind == Kind::Bert {
        tokenizer.with_normalizer(Some(bert_normalizer(settings)?))?;
        tokenizer.with_pre_tokenizer(Some(BertPreTokenizer));
    } else {
        let adds_space = settings.flag("add_prefix_space")? == Some(true);
        tokenizer.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(adds_space)));
    }
    Ok(())
}

/// Sets the special tokens that go around a text and between a pair.
fn set_surroundings(
    tokenizer: &mut Tokenizer,
    kind: Kind,
    settings: &Settings,
) -> tokenizers::Result<()> {
    let special = |name: &str| {
        let text = settings.named_token(name);
        let found = text.and_then(|text| Some((text.to_string(), tokenizer.token_to_id(text)?)));
        found.ok_or_else(|| format!("it has no {name}"))
    };
    let processor = match kind {
        Kind::Bert => BertProcessing::new(special("sep_token")?, special("cls_token")?).into(),
        Kind::Roberta => RobertaProcessing::new(special("sep_token")?, special("cls_token")?)
            .trim_offsets(settings.flag("trim_offsets")?.unwrap_or(true))
            .add_prefix_space(settings.flag("add_prefix_space")? == Some(true))
            .into(),
        Kind::Gpt2 => {
            let if_added = |name: &str| -> tokenizers::Result<_> {
                let is_added = settings.flag(&format!("add_{name}"))? == Some(true);
                Ok(is_added.then(|| special(name)).transpose()?)
            };
            surrounding(if_added("bos_token")?, if_added("eos_token")?)?
        }
    };
    tokenizer.with_post_processor(Some::<PostProcessorWrapper>(processor));
    Ok(())
}

/// The step that puts `start` before each text and `end` after it.
pub(super) fn surrounding(
    start: Option<Special>,
    end: Option<Special>,
) -> tokenizers::Result<PostProcessorWrapper> {
    let part = |name: &str, type_id: u32| {
        let special =
            |(text, _): &Special| json!({"SpecialToken": {"id": text, "type_id": type_id}});
        let text = json!({"Sequence": {"id": name, "type_id": type_id}});
        Vec::from_iter(start.iter().map(special).chain([text]).chain(end.iter().map(special)))
    };
    let entry =
        |(text, id): &Special| (text.clone(), json!({"id": text, "ids": [id], "tokens": [text]}));
    let (single, pair) = (part("A", 0), [part("A", 0), part("B", 1)].concat());
    let specials = Json::from_iter(start.iter().chain(&end).map(entry));
    Ok(serde_json::from_value(json!({
        "type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": specials,
    }))?)
}
