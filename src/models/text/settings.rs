//! What the files beside `tokenizer.json` add to it, as transformers reads them.

use crate::models::architecture::overlaid;
use crate::models::checkpoint::{CONFIG, read_json};
use crate::{Error, Result};
use serde_json::Value as Json;
use std::collections::BTreeMap;
use std::path::Path;
use tokenizers::AddedToken;

pub(super) const SETTINGS: &str = "tokenizer_config.json";
/// Where older folders name their special tokens.
pub(super) const SPECIAL: &str = "special_tokens_map.json";
/// Where older folders list their added tokens.
pub(super) const ADDED: &str = "added_tokens.json";
pub(super) const GENERATION: &str = "generation_config.json";

/// The keys of special tokens that have no role such as `bos_token`: the old one and the new.
const UNNAMED: [&str; 2] = ["additional_special_tokens", "extra_special_tokens"];

pub(super) struct Settings {
    /// `tokenizer_config.json`, with the special tokens of older folders.
    pub tokenizer: Json,
    /// The model's `config.json`.
    pub model: Json,
    /// By id.
    added_tokens: BTreeMap<u32, AddedToken>,
    /// The ids that the model's configs name as an end.
    pub end_tokens: Vec<u32>,
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Settings> {
        let read = |name| match folder.join(name) {
            path if path.exists() => read_json(&path),
            _ => Ok(Json::Null),
        };
        let invalid = |name, cause: String| Error::file(folder.join(name), cause);
        let own = read(SETTINGS)?;
        let special = read(SPECIAL)?;
        let model = read(CONFIG)?;

        // Chat models often name the end of a turn in only one of these places.
        let mut end_tokens =
            end_ids(&read(GENERATION)?).map_err(|cause| invalid(GENERATION, cause))?;
        for config in [&model, &model["text_config"]] {
            end_tokens.extend(end_ids(config).map_err(|cause| invalid(CONFIG, cause))?);
        }

        if let Some(listed) = own["added_tokens_decoder"].as_object() {
            let entry = |(id, token): (&String, &Json)| {
                let fault =
                    || invalid(SETTINGS, format!("added_tokens_decoder's {id:?} is no token"));
                id.parse().ok().zip(added_token(token, false)).ok_or_else(fault)
            };
            let added_tokens = listed.iter().map(entry).collect::<Result<_>>()?;
            return Ok(Settings {
                tokenizer: overlaid(special, &own),
                model,
                added_tokens,
                end_tokens,
            });
        }
        let listed: Option<BTreeMap<String, u32>> = serde_json::from_value(read(ADDED)?)
            .map_err(|cause| invalid(ADDED, cause.to_string()))?;
        let added_tokens = listed
            .into_iter()
            .flatten()
            .map(|(text, id)| (id, AddedToken::from(text, false)))
            .collect();
        Ok(Settings { tokenizer: overlaid(own, &special), model, added_tokens, end_tokens })
    }

    /// The tokenizer's class in transformers, whether it is the fast one or not.
    pub fn class(&self) -> Option<&str> {
        let mut classes = [&self.tokenizer, &self.model].into_iter();
        let class = classes.find_map(|config| config["tokenizer_class"].as_str())?;
        Some(class.strip_suffix("Fast").unwrap_or(class))
    }

    /// Fills in the settings that are missing.
    pub fn default_to(&mut self, defaults: Json) {
        self.tokenizer = overlaid(defaults, &self.tokenizer);
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>, String> {
        match &self.tokenizer[key] {
            Json::Null => Ok(None),
            Json::Bool(flag) => Ok(Some(*flag)),
            other => Err(format!("{key} is {other}, which is neither true nor false")),
        }
    }

    /// The most tokens that the model was trained for. transformers writes 1e30 for no limit.
    pub fn max_length(&self) -> usize {
        let mut keys = ["model_max_length", "max_len"].into_iter();
        let limit = keys.find_map(|key| self.tokenizer[key].as_f64());
        limit.filter(|&limit| limit >= 1.0).map_or(usize::MAX, |limit| limit as usize)
    }

    /// The text of the special token with a name such as `bos_token`.
    pub fn named_token(&self, name: &str) -> Option<&str> {
        spelling(&self.tokenizer[name])
    }

    /// The text of each special token with a role, by names such as `bos_token`.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        self.named_entries().filter_map(|(name, token)| Some((&**name, spelling(token)?)))
    }

    /// The chat template of this name. A model's only template is called `default`.
    pub fn template(&self, name: &str) -> Option<&str> {
        match &self.tokenizer["chat_template"] {
            Json::Array(several) => {
                several.iter().find(|one| one["name"] == name)?["template"].as_str()
            }
            only => only.as_str().filter(|_| name == "default"),
        }
    }

    /// Adds the tokens that `tokenizer.json` lacks, so that none is spelt out in pieces.
    pub fn add_tokens_to(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        let unnamed = UNNAMED.iter().filter_map(|key| self.tokenizer[key].as_array()).flatten();
        let special = self.named_entries().map(|(_, token)| token).chain(unnamed);
        let special: Vec<_> = special.filter_map(|token| added_token(token, true)).collect();

        // Only `added_tokens_decoder` has flags, with which it overrides `tokenizer.json`.
        let has_flags = self.tokenizer["added_tokens_decoder"].is_object();
        let is_new = |tokenizer: &tokenizers::Tokenizer, token: &AddedToken| {
            !tokenizer.get_added_vocabulary().get_vocab().contains_key(&token.content)
        };
        let mut listed = Vec::new();
        for token in
            self.added_tokens.values().filter(|token| has_flags || is_new(tokenizer, token))
        {
            let is_named = self.named_tokens().any(|(_, text)| text == token.content);
            listed.push(match special.iter().find(|other| other.content == token.content) {
                Some(special) if !has_flags => special.clone(),
                _ => token.clone().special(token.special || is_named),
            });
        }
        tokenizer.add_tokens(listed)?;
        let unlisted: Vec<_> =
            special.into_iter().filter(|token| is_new(tokenizer, token)).collect();
        tokenizer.add_tokens(unlisted)?;
        Ok(())
    }

    /// In the order in which transformers gives ids to those that have none.
    fn named_entries(&self) -> impl Iterator<Item = (&String, &Json)> {
        const USUAL: [&str; 7] = [
            "bos_token",
            "eos_token",
            "unk_token",
            "sep_token",
            "pad_token",
            "cls_token",
            "mask_token",
        ];
        let entries = self.tokenizer.as_object().into_iter().flatten();
        let mut entries: Vec<_> = entries.filter(|(name, _)| name.ends_with("_token")).collect();
        entries.sort_by_key(|(name, _)| {
            USUAL.iter().position(|usual| usual == name).unwrap_or(USUAL.len())
        });
        entries
            .into_iter()
            .chain(self.tokenizer["extra_special_tokens"].as_object().into_iter().flatten())
    }
}

/// The text of a token, which some files wrap in an object.
fn spelling(token: &Json) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn added_token(token: &Json, is_special: bool) -> Option<AddedToken> {
    let flag = |name: &str| token[name].as_bool();
    let is_special = is_special || flag("special") == Some(true);
    let added = AddedToken::from(spelling(token)?, is_special)
        .single_word(flag("single_word").unwrap_or(false))
        .lstrip(flag("lstrip").unwrap_or(false))
        .rstrip(flag("rstrip").unwrap_or(false))
        .normalized(flag("normalized").unwrap_or(!is_special));
    Some(added)
}

/// A config's `eos_token_id`, which is one id or a list of them.
fn end_ids(config: &Json) -> Result<Vec<u32>, String> {
    let given = &config["eos_token_id"];
    let entries = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
    let mut ids = Vec::new();
    for entry in entries.iter().filter(|entry| !entry.is_null()) {
        // Some tools write every number as a float, and some write -1 for none.
        match entry.as_f64().filter(|id| id.fract() == 0.0 && *id <= u32::MAX.into()) {
            Some(id) if id < 0.0 => {}
            Some(id) => ids.push(id as u32),
            None => return Err(format!("eos_token_id has {entry}, which is not a token's id")),
        }
    }
    Ok(ids)
}
