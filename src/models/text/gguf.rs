//! The tokenizer in a GGUF file's metadata, which gives llama.cpp's ids.

mod splitting;
#[cfg(test)]
mod tests;

use super::sentencepiece::{self, Scores};
use super::vocabulary::{Special, byte_pairs, surrounding};
use super::{Tokenizer, llama};
use crate::models::gguf::{Fetch, Split, optional, required};
use crate::{Error, Result};
use indexmap::IndexSet;
use serde::Deserialize;
use serde_json::{Map, Value as Json};
use splitting::Splitting;
use std::collections::BTreeMap;
use std::path::Path;
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Vocab};

/// The values in `tokenizer.ggml.token_type` of the tokens that a text can spell out whole.
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

/// The roles of the tokens that end a generation.
const ENDING_ROLES: [&str; 6] = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"];
/// A file names few of those, so llama.cpp also goes by their texts. It takes these for control
/// tokens, whatever their type.
const ENDING_TEXTS: &[&str] = &[
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<fim-pad>",
    "<fim_pad>",
    "<reponame>",
    "<|call|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|file_sep|>",
    "<|fim_pad|>",
    "<|im_end|>",
    "<|repo_name|>",
    "<|return|>",
    "<｜end▁of▁sentence｜>",
];
/// What chat templates call the token of each role. GGUF spells the last so.
const NAMES: [(&str, &str); 5] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
    ("sep_token", "seperator"),
];

impl Tokenizer {
    /// The tokenizer of the model that the GGUF file at `path` is, or is a part of.
    pub(super) fn open_gguf(path: &Path, fetch: Fetch<'_>) -> Result<Tokenizer> {
        Tokenizer::from_gguf(&Split::first(path, fetch)?.metadata, path)
    }

    /// The tokenizer in the `metadata` of the GGUF file at `path`, which errors name.
    fn from_gguf(metadata: &Map<String, Json>, path: &Path) -> Result<Tokenizer> {
        build(metadata, path).map_err(|cause| Error::file(path, cause))
    }
}

fn build(metadata: &Map<String, Json>, path: &Path) -> tokenizers::Result<Tokenizer> {
    let file = Metadata::new(metadata)?;
    let (mut inner, scores, usually_adds_start) = match file.model {
        "gpt2" => {
            let splitting = Splitting::named(required(metadata, "tokenizer.ggml.pre")?)?;
            (file.byte_level(splitting)?, None, splitting.adds_start)
        }
        "llama" => (file.sentencepiece()?, Some(file.scores()?), true),
        other => {
            let known = r#"only "gpt2" and "llama""#;
            return Err(format!("tokenizer.ggml.model {other:?} is not supported, {known}").into());
        }
    };
    inner.add_tokens(file.whole_tokens()?)?;
    let start = file.added("bos", usually_adds_start)?;
    inner.with_post_processor(Some(surrounding(start.clone(), file.added("eos", false)?)?));

    let mut named_tokens = BTreeMap::new();
    for (name, role) in NAMES {
        named_tokens.extend(file.special(role)?.map(|(text, _)| (name.to_string(), text)));
    }
    Ok(Tokenizer {
        path: path.into(),
        inner,
        scores,
        named_tokens,
        template: optional(metadata, "tokenizer.chat_template")?,
        tool_template: optional(metadata, "tokenizer.chat_template.tool_use")?,
        chat_start: start.map(|(_, id)| id),
        stop_tokens: file.stop_tokens()?,
        max_length: usize::MAX,
        keeps_end: false,
    })
}

struct Metadata<'m> {
    entries: &'m Map<String, Json>,
    model: &'m str,
    /// By id.
    tokens: Vec<&'m str>,
}

impl<'m> Metadata<'m> {
    fn new(entries: &'m Map<String, Json>) -> Result<Metadata<'m>, String> {
        let model = optional(entries, "tokenizer.ggml.model")?.filter(|&own| own != "none");
        let model = model.ok_or("it has no tokenizer")?;
        Ok(Metadata { entries, model, tokens: required(entries, "tokenizer.ggml.tokens")? })
    }

    fn vocabulary(&self) -> Vocab {
        self.tokens.iter().map(|text| text.to_string()).zip(0..).collect()
    }

    fn byte_level(&self, splitting: &Splitting) -> tokenizers::Result<tokenizers::Tokenizer> {
        let vocabulary = self.vocabulary();
        let steps = splitting.steps(&vocabulary)?;
        // A merge that is listed twice has its first rank.
        let merges: Vec<&str> = required(self.entries, "tokenizer.ggml.merges")?;
        let merges = IndexSet::<&str>::from_iter(merges).into_iter();
        let mut tokenizer = byte_pairs(vocabulary, merges, splitting.takes_whole_words)?;
        tokenizer.with_pre_tokenizer(Some(steps));
        Ok(tokenizer)
    }

    /// Its model only holds the vocabulary. [`Scores`] makes the tokens.
    fn sentencepiece(&self) -> tokenizers::Result<tokenizers::Tokenizer> {
        let adds_space = optional(self.entries, "tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        let model = BPE::builder().vocab_and_merges(self.vocabulary(), Vec::new()).build()?;
        let mut tokenizer = tokenizers::Tokenizer::new(model);
        tokenizer.with_normalizer(Some(sentencepiece::normalizer(adds_space)?))?;
        tokenizer.with_decoder(Some(llama::decoder(adds_space)?));
        Ok(tokenizer)
    }

    fn scores(&self) -> Result<Scores, String> {
        self.for_each_token("tokenizer.ggml.scores").map(Scores)
    }

    /// An array with a value for each token. Without one, all are zero.
    fn for_each_token<T>(&self, key: &str) -> Result<Vec<T>, String>
    where
        T: Deserialize<'m> + Clone + Default,
    {
        let count = self.tokens.len();
        match optional::<Vec<T>>(self.entries, key)? {
            None => Ok(vec![T::default(); count]),
            Some(values) if values.len() >= count => Ok(values),
            Some(values) => Err(format!("{key} has {} values for {count} tokens", values.len())),
        }
    }

    /// The tokens that are found in a text before the rest of it is split.
    fn whole_tokens(&self) -> Result<Vec<AddedToken>, String> {
        // Phi-3's tokens swallow the spaces after them. No key says so, and llama.cpp goes by name.
        let name: &str = optional(self.entries, "general.name")?.unwrap_or_default();
        let is_phi_3 = ["phi-3", "phi3"].iter().any(|own| name.to_lowercase().contains(own));
        let strips = |text| is_phi_3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&text);

        let types: Vec<i32> = self.for_each_token("tokenizer.ggml.token_type")?;
        let whole = self.tokens.iter().zip(types).filter_map(|(&text, kind)| {
            let is_special = kind == UNKNOWN || kind == CONTROL || ENDING_TEXTS.contains(&text);
            (is_special || kind == USER_DEFINED)
                .then(|| AddedToken::from(text, is_special).normalized(false).rstrip(strips(text)))
        });
        Ok(whole.collect())
    }

    /// The token with a role such as `bos`.
    fn special(&self, role: &str) -> Result<Option<Special>, String> {
        let key = format!("tokenizer.ggml.{role}_token_id");
        let usual = ["unknown", "bos", "eos"].into_iter().zip(0..).find(|&(own, _)| own == role);
        let usual = usual.filter(|_| self.model == "llama").map(|(_, id)| id);
        let given: Option<i64> = optional(self.entries, &key)?;
        // Converters write -1, or its bits, for a token that the model lacks.
        let token = |id: i64| Some((self.tokens.get(usize::try_from(id).ok()?)?, id as u32));
        let found = given.and_then(token).or(usual.and_then(token));
        Ok(found.map(|(text, id)| (text.to_string(), id)))
    }

    /// The token with this role, if it is added to every text.
    fn added(&self, role: &str, is_usual: bool) -> Result<Option<Special>, String> {
        let key = format!("tokenizer.ggml.add_{role}_token");
        if !optional(self.entries, &key)?.unwrap_or(is_usual) {
            return Ok(None);
        }
        let missing = format!("each text takes a {role} token, but {role}_token_id names none");
        self.special(role)?.ok_or(missing).map(Some)
    }

    fn stop_tokens(&self) -> Result<Vec<u32>, String> {
        // In the Harmony format, `<|end|>` only ends one message of a turn.
        let is_harmony = ["<|return|>", "<|call|>"].iter().all(|own| self.tokens.contains(own));
        let is_end = |text| ENDING_TEXTS.contains(&text) && !(is_harmony && text == "<|end|>");
        let by_text = self.tokens.iter().zip(0..).filter(|&(text, _)| is_end(*text));
        let mut ids = Vec::from_iter(by_text.map(|(_, id)| id));
        for role in ENDING_ROLES {
            ids.extend(self.special(role)?.map(|(_, id)| id));
        }
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }
}
