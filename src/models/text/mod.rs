//! A checkpoint's tokenizer: encoding text, decoding tokens, and rendering a chat in the model's
//! template. `tasks` joins it to a model.

mod chat;
mod encoding;
mod gguf;
mod jinja;
mod llama;
mod sentencepiece;
mod settings;
mod stream;
mod tasks;
mod vocabulary;

pub use chat::Chat;
pub use encoding::{Batch, Encoding, Text};
pub use stream::Stream;
pub use tasks::{Classifier, Embedder, Grouping, Label, Span, Tagger, TextModel};

use super::{Checkpoint, Continuation};
use crate::files::{LARGEST_TEXT, read_text};
use crate::{Error, Result};
use minijinja::Value;
use sentencepiece::Scores;
use settings::Settings;
use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

const TOKENIZER: &str = "tokenizer.json";
const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

/// A checkpoint's tokenizer, with its chat template and its stop tokens.
pub struct Tokenizer {
    /// Where it was read from.
    path: PathBuf,
    /// It neither truncates nor pads.
    inner: tokenizers::Tokenizer,
    /// Where there are any, they make the tokens in place of the model in `inner`.
    scores: Option<Scores>,
    /// The special tokens that templates see, by names such as `bos_token`.
    named_tokens: BTreeMap<String, String>,
    template: Option<String>,
    /// Some models have another template for a chat with tools.
    tool_template: Option<String>,
    /// The token with which a chat starts, even if the template leaves it out.
    chat_start: Option<u32>,
    stop_tokens: Vec<u32>,
    /// The most tokens that the model was trained for.
    max_length: usize,
    /// Whether truncating drops the start of a text.
    keeps_end: bool,
}

impl Tokenizer {
    /// The tokenizer in a checkpoint's folder: its `tokenizer.json`, or else `vocab.txt`, or
    /// `vocab.json` with `merges.txt`. The path may also be a GGUF file's.
    pub fn open(path: impl AsRef<Path>) -> Result<Tokenizer> {
        match path.as_ref() {
            file if Checkpoint::is_gguf(file) => Tokenizer::open_gguf(file, super::gguf::LOCAL),
            folder => Tokenizer::open_folder(folder),
        }
    }

    fn open_folder(folder: &Path) -> Result<Tokenizer> {
        let mut settings = Settings::read(folder)?;
        let inner = match folder.join(TOKENIZER).exists() {
            true => read_whole(folder, &settings)?,
            false => vocabulary::read(folder, &mut settings)?,
        };

        let mut stop_tokens = settings.end_tokens.clone();
        let end = settings.named_tokens().find(|&(name, _)| name == "eos_token");
        stop_tokens.extend(end.and_then(|(_, text)| inner.token_to_id(text)));
        stop_tokens.sort_unstable();
        stop_tokens.dedup();

        // A template in a file of its own replaces all those in the settings.
        let has_files = folder.join(TEMPLATE).exists();
        let read_template = |file, name| match folder.join(file) {
            path if path.exists() => read_text(&path, LARGEST_TEXT).map(Some),
            _ => Ok(settings.template(name).filter(|_| !has_files).map(String::from)),
        };
        let template = read_template(TEMPLATE, "default")?;
        let tool_template = read_template(TOOL_TEMPLATE, "tool_use")?;
        let named_tokens = settings.named_tokens().map(|(name, text)| (name.into(), text.into()));
        Ok(Tokenizer {
            path: folder.into(),
            inner,
            scores: None,
            named_tokens: named_tokens.collect(),
            template,
            tool_template,
            chat_start: None,
            stop_tokens,
            max_length: settings.max_length(),
            keeps_end: settings.tokenizer["truncation_side"] == "left",
        })
    }

    /// The tokenizer in a [`Repository`](super::Repository) such as `openai-community/gpt2`, or
    /// in a file there such as `owner/name/model.gguf`, which is downloaded whole.
    #[cfg(feature = "hub")]
    pub fn from_hub(id: &str) -> Result<Tokenizer> {
        if let Some(opened) = super::hub::open_gguf(id, Tokenizer::open_gguf) {
            return opened;
        }
        Tokenizer::open(Tokenizer::fetch(&super::Repository::open(id)?)?)
    }

    /// Brings its files into the cache, and gives their folder.
    #[cfg(feature = "hub")]
    fn fetch(repository: &super::Repository) -> Result<PathBuf> {
        use settings::{ADDED, GENERATION, SETTINGS, SPECIAL};
        use vocabulary::{BYTE_PAIRS, MERGES, WORD_PIECES};
        // These come first, so that a cache which has the tokenizer is whole when used offline.
        for name in [
            super::checkpoint::CONFIG,
            SETTINGS,
            SPECIAL,
            ADDED,
            GENERATION,
            TEMPLATE,
            TOOL_TEMPLATE,
        ] {
            repository.optional_file(name)?;
        }
        let name = if repository.optional_file(TOKENIZER)? {
            TOKENIZER
        } else if repository.optional_file(MERGES)? {
            BYTE_PAIRS
        } else if repository.optional_file(WORD_PIECES)? {
            WORD_PIECES
        } else {
            // The error names the usual file.
            TOKENIZER
        };
        Ok(repository.file(name)?.with_file_name(""))
    }

    /// The tokens of `text`, with any that the model expects around it, such as `[CLS]`.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    /// The same for a text or a pair, with each token's type and its place in the text.
    pub fn tokenize<'a>(&self, text: impl Into<Text<'a>>) -> Result<Encoding> {
        let text = text.into();
        Ok(Encoding::new(&self.run(text, true)?, text, self.keeps_end))
    }

    /// The prompt that asks for the assistant's next message, by the model's chat template.
    ///
    /// Each message is a role, such as `"system"`, `"user"` or `"assistant"`, and its text.
    pub fn chat<'m>(
        &self,
        messages: impl IntoIterator<Item = (&'m str, &'m str)>,
    ) -> Result<Vec<u32>> {
        self.encode_chat(&Chat::new(messages))
    }

    /// The tokens of a chat in the model's template.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        let ids = self.ids(&self.render_chat(chat)?, false)?;
        let start = self.chat_start.filter(|start| ids.first() != Some(start));
        Ok(start.into_iter().chain(ids).collect())
    }

    /// The text of a chat in the model's template, special tokens included.
    pub fn render_chat(&self, chat: &Chat) -> Result<String> {
        let template =
            self.tool_template.as_ref().filter(|_| chat.has_tools()).or(self.template.as_ref());
        let template = template.ok_or_else(|| self.fault("the model has no chat template"))?;
        let tokens =
            self.named_tokens.iter().map(|(name, text)| (name.clone(), text.as_str().into()));
        let mut variables: BTreeMap<String, Value> = tokens.collect();
        variables.extend(chat.variables.clone());
        jinja::render(template, variables.into())
            .map_err(|cause| self.fault(format!("the chat template failed: {cause}")))
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(|cause| self.fault(cause))
    }

    /// The text of a continuation, piece by piece as it is written.
    pub fn stream<'s, 'd>(
        &'s self,
        continuation: &'s mut Continuation<'d>,
    ) -> Result<Stream<'s, 'd>> {
        Stream::new(self, continuation)
    }

    /// The tokens with which the model ends a text or a turn, for
    /// [`Generation::stop_at`](super::Generation::stop_at).
    pub fn stop_tokens(&self) -> impl Iterator<Item = u32> {
        self.stop_tokens.iter().copied()
    }

    /// It is quicker without the offsets.
    fn ids(&self, text: &str, adds_special: bool) -> Result<Vec<u32>> {
        let encoding = match self.scores {
            None => self.inner.encode_fast(text, adds_special).map_err(|cause| self.fault(cause)),
            Some(_) => self.run(text.into(), adds_special),
        };
        Ok(encoding?.get_ids().into())
    }

    fn run(&self, text: Text<'_>, adds_special: bool) -> Result<tokenizers::Encoding> {
        let run = || match (&self.scores, text.second) {
            (None, None) => self.inner.encode(text.first, adds_special),
            (None, Some(second)) => self.inner.encode((text.first, second), adds_special),
            (Some(scores), second) => {
                let first = scores.encode(&self.inner, text.first, 0)?;
                let second = second.map(|text| scores.encode(&self.inner, text, 1)).transpose()?;
                self.inner.post_process(first, second, adds_special)
            }
        };
        run().map_err(|cause| self.fault(cause))
    }

    fn fault(&self, cause: impl Display) -> Error {
        Error::file(&self.path, cause)
    }
}

/// The `tokenizer.json` in `folder`, as the settings change it.
fn read_whole(folder: &Path, settings: &Settings) -> Result<tokenizers::Tokenizer> {
    let path = folder.join(TOKENIZER);
    let mut inner: tokenizers::Tokenizer =
        read_text(&path, LARGEST_TEXT)?.parse().map_err(|cause| {
            Error::file(&path, format!("it is not a tokenizer in format 1.0: {cause}"))
        })?;
    inner.with_padding(None).with_truncation(None).map_err(|cause| Error::file(&path, cause))?;
    llama::apply_settings(&mut inner, settings)
        .and_then(|()| vocabulary::apply_settings(&mut inner, settings))
        .and_then(|()| settings.add_tokens_to(&mut inner))
        .map_err(|cause| Error::file(folder.join(settings::SETTINGS), cause))?;
    Ok(inner)
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("path", &self.path).finish_non_exhaustive()
    }
}
