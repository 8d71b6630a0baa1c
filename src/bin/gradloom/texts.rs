//! What the commands that read texts share: their model, their texts and how they print.

use crate::adapting::Adaptation;
use crate::model::existing;
use crate::{Outcome, say};
use clap::Args;
use gradloom::models::{Checkpoint, Text, TextModel, Tokenizer};
use serde::Serialize;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fs, io};

#[derive(Args)]
pub struct Texts {
    /// A .gguf file, a Hugging Face checkpoint folder, a hub id, or owner/name/FILE.gguf on the hub
    model: PathBuf,
    /// The texts
    #[arg(value_name = "TEXT", required_unless_present = "file")]
    texts: Vec<String>,
    /// A file with a text on each line, or - for stdin
    #[arg(long, value_name = "FILE", conflicts_with = "texts")]
    file: Option<PathBuf>,
    /// Print a JSON list, with an entry for each text
    #[arg(long)]
    json: bool,
}

/// Where MODEL is.
enum Place<'a> {
    Local(&'a Path),
    #[cfg(feature = "hub")]
    Hub(&'a str),
}

impl Texts {
    pub fn read(&self) -> Outcome<Vec<String>> {
        let Some(file) = &self.file else { return Ok(self.texts.clone()) };
        let (name, bytes) = match file.to_str() {
            Some("-") => ("stdin".into(), io::stdin().lock().bytes().collect()),
            _ => (file.display().to_string(), fs::read(file)),
        };
        let bytes = bytes.map_err(|cause| format!("{name}: {cause}"))?;
        let (contents, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed || contents.contains('\0') {
            let cause =
                "it is neither UTF-8 text nor UTF-16 with a byte order mark; save it as UTF-8";
            return Err(format!("{name}: {cause}").into());
        }
        let contents = contents.replace("\r\n", "\n");
        // An empty line is a text too, so that the answers match the lines.
        Ok(contents.split_terminator(['\n', '\r']).map(String::from).collect())
    }

    pub fn model(&self, adaptation: &Adaptation) -> Outcome<TextModel> {
        let model = match self.place()? {
            Place::Local(path) => TextModel::open(path)?,
            #[cfg(feature = "hub")]
            Place::Hub(id) => TextModel::from_hub(id)?,
        };
        Ok(match adaptation.open()? {
            Some(saved) => model.with_adapter(&saved)?,
            None => model,
        })
    }

    pub fn tokenizer(&self) -> Outcome<Tokenizer> {
        Ok(match self.place()? {
            Place::Local(path) => Tokenizer::open(path)?,
            #[cfg(feature = "hub")]
            Place::Hub(id) => Tokenizer::from_hub(id)?,
        })
    }

    fn place(&self) -> Outcome<Place<'_>> {
        match self.model.to_str() {
            _ if self.model.is_dir() => Ok(Place::Local(&self.model)),
            _ if Checkpoint::is_gguf(&self.model) => {
                #[cfg(feature = "hub")]
                if let Some(address) = crate::model::hub_file(&self.model) {
                    return Ok(Place::Hub(address));
                }
                existing(&self.model).map(Place::Local)
            }
            #[cfg(feature = "hub")]
            Some(id) if gradloom::models::Repository::is_id(id) && !self.model.exists() => {
                Ok(Place::Hub(id))
            }
            _ => {
                let path = self.model.display();
                Err(format!(
                    "{path}: this is neither a checkpoint's folder nor a hub id nor a GGUF file"
                )
                .into())
            }
        }
    }

    /// Prints the answers as JSON, or else as `lines`.
    pub fn print(
        &self,
        answers: &impl Serialize,
        mut lines: impl Iterator<Item = String>,
    ) -> Outcome {
        if self.json {
            return say(serde_json::to_string(answers)?);
        }
        lines.try_for_each(say)
    }
}

#[derive(Args)]
pub struct Pairing {
    /// Make each text the second of a pair with this one, as for a reranker
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    query: Option<String>,
    /// Each text is a pair, with a tab between its parts
    #[arg(long, conflicts_with = "query")]
    pairs: bool,
}

impl Pairing {
    pub fn apply<'a>(&'a self, texts: &'a [String]) -> Outcome<Vec<Text<'a>>> {
        let pair = |(text, number): (&'a String, usize)| match &self.query {
            Some(query) => Ok((query.as_str(), text.as_str()).into()),
            None if !self.pairs => Ok(text.into()),
            None => match text.split_once('\t') {
                Some((first, second)) if !second.contains('\t') => Ok((first, second).into()),
                _ => Err(format!("with --pairs, text {number} must have exactly one tab").into()),
            },
        };
        texts.iter().zip(1..).map(pair).collect()
    }
}
