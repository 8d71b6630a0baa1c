//! Between text and tokens.

mod chat;
mod stream;

pub use stream::Stream;

use super::Continuation;
use super::architecture::overlaid;
use super::checkpoint::{CONFIG, read_json};
use crate::files::{LARGEST_TEXT, read_text};
use crate::{Error, Result};
use serde_json::Value as Json;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

const TOKENIZER: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
/// Where older folders name their special tokens.
const SPECIAL: &str = "special_tokens_map.json";
const GENERATION: &str = "generation_config.json";
const TEMPLATE: &str = "chat_template.jinja";

/// A checkpoint's `tokenizer.json`, with its chat template and its stop tokens. It neither truncates nor pads.
pub struct Tokenizer {
    folder: PathBuf,
    inner: tokenizers::Tokenizer,
    settings: Json,
    template: Option<String>,
    stop_tokens: Vec<u32>,
}

impl Tokenizer {
    /// The tokenizer in a checkpoint's folder.
    pub fn open(folder: impl AsRef<Path>) -> Result<Tokenizer> {
        let (folder, path) = (folder.as_ref(), folder.as_ref().join(TOKENIZER));
        let mut inner: tokenizers::Tokenizer = read_text(&path, LARGEST_TEXT)?
            .parse()
            .map_err(|cause| Error::file(&path, format!("it is not a tokenizer in format 1.0: {cause}")))?;
        inner.with_padding(None).with_truncation(None).map_err(|cause| Error::file(&path, cause))?;
        let present = |name| Some(folder.join(name)).filter(|path| path.exists());
        let json = |name| present(name).map_or(Ok(Json::Null), |path| read_json(&path));
        let (settings, generation, config) =
            (overlaid(json(SPECIAL)?, &json(SETTINGS)?), json(GENERATION)?, json(CONFIG)?);

        // Chat models often name the end of a turn in only one of these files.
        let ends = [&generation, &config, &config["text_config"]].map(|own| &own["eos_token_id"]);
        let ends = ends.into_iter().flat_map(|own| own.as_array().map_or(std::slice::from_ref(own), Vec::as_slice));
        let mut stop_tokens = Vec::from_iter(ends.filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        stop_tokens.extend(chat::spelling(&settings["eos_token"]).and_then(|token| inner.token_to_id(token)));
        stop_tokens.sort_unstable();
        stop_tokens.dedup();

        let template = present(TEMPLATE).map(|path| read_text(&path, LARGEST_TEXT)).transpose()?;
        Ok(Tokenizer { folder: folder.into(), inner, settings, template, stop_tokens })
    }

    /// The tokenizer in a [`Repository`](super::Repository) such as `openai-community/gpt2`.
    #[cfg(feature = "hub")]
    pub fn from_hub(id: &str) -> Result<Tokenizer> {
        let repository = super::Repository::open(id)?;
        let path = repository.file(TOKENIZER)?;
        [CONFIG, SETTINGS, SPECIAL, GENERATION, TEMPLATE].into_iter().for_each(|name| repository.try_for(name));
        Tokenizer::open(path.with_file_name(""))
    }

    /// The tokens of `text`, with any that the model expects around it, such as `[CLS]`.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens(text, true)
    }

    /// The prompt that asks for the assistant's next message, by the model's chat template.
    ///
    /// Each message is a role, such as `"system"`, `"user"` or `"assistant"`, and its text.
    pub fn chat<'m>(&self, messages: impl IntoIterator<Item = (&'m str, &'m str)>) -> Result<Vec<u32>> {
        let template = self.template.as_deref().or_else(|| chat::template(&self.settings));
        let template = template.ok_or_else(|| self.fault("the model has no chat template"))?;
        let text = chat::render(template, &self.settings, messages);
        self.tokens(&text.map_err(|cause| self.fault(format!("the chat template failed: {cause}")))?, false)
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(|cause| self.fault(cause))
    }

    /// The text of a continuation, piece by piece as it is written.
    pub fn stream<'s, 'd>(&'s self, continuation: &'s mut Continuation<'d>) -> Result<Stream<'s, 'd>> {
        Stream::new(self, continuation)
    }

    /// The tokens with which the model ends a text or a turn, for [`Generation::stop_at`](super::Generation::stop_at).
    pub fn stop_tokens(&self) -> impl Iterator<Item = u32> {
        self.stop_tokens.iter().copied()
    }

    fn tokens(&self, text: &str, adds_special: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, adds_special).map_err(|cause| self.fault(cause))?.get_ids().into())
    }

    fn fault(&self, cause: impl Display) -> Error {
        Error::file(&self.folder, cause)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("folder", &self.folder).finish_non_exhaustive()
    }
}
