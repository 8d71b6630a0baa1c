//! The files that sentence-transformers saves beside a checkpoint.

use super::pooling::Pooling;
use crate::files::stays_inside;
use crate::models::checkpoint::{CONFIG, read_json, settings};
use crate::{Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json, json};
use std::collections::BTreeMap;
use std::path::Path;

/// The list of the steps from a text to its answer.
const MODULES: &str = "modules.json";
const GENERAL: &str = "config_sentence_transformers.json";
/// The transformer's settings, and what early releases called them in other families than BERT.
const TRANSFORMER: [&str; 4] = [
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_xlm-roberta_config.json",
];

/// What a checkpoint says of its use. One without these files has the defaults.
#[derive(Default)]
pub(super) struct Modules {
    pub general: General,
    pub transformer: Transformer,
    /// Those that follow the transformer. None without a list.
    pub steps: Option<Vec<Module>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct General {
    pub model_type: Option<String>,
    pub prompts: BTreeMap<String, Option<String>>,
    pub default_prompt_name: Option<String>,
    pub truncate_dim: Option<usize>,
    /// A cross-encoder's.
    pub activation_fn: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Transformer {
    pub max_seq_length: Option<usize>,
    do_lower_case: bool,
    #[serde(flatten)]
    others: Map<String, Json>,
}

#[derive(Deserialize)]
pub(super) struct Module {
    #[serde(rename = "type")]
    pub class: String,
    path: String,
}

/// The config of a `Pooling` module.
#[derive(Clone)]
pub(super) struct Poolings {
    /// Their vectors are joined.
    pub modes: Vec<Pooling>,
    pub includes_prompt: bool,
}

impl Modules {
    pub fn read(folder: Option<&Path>) -> Result<Modules> {
        // As in sentence-transformers, the other files count only beside the list.
        let Some(folder) = folder.filter(|folder| folder.join(MODULES).exists()) else {
            return Ok(Modules::default());
        };
        let mut steps = read_list(&folder.join(MODULES))?.into_iter();
        if !steps.next().is_some_and(|first| first.is("Transformer") && first.path.is_empty()) {
            let cause = "the first module must be a Transformer in the checkpoint's own folder";
            return Err(Error::file(folder.join(MODULES), cause));
        }
        let mut names = TRANSFORMER.into_iter();
        let name = names.find(|name| folder.join(name).exists()).unwrap_or(TRANSFORMER[0]);
        let transformer: Transformer = read_or_default(&folder.join(name))?;
        transformer.check().map_err(|cause| Error::file(folder.join(name), cause))?;
        let general = read_or_default(&folder.join(GENERAL))?;
        Ok(Modules { general, transformer, steps: Some(steps.collect()) })
    }
}

impl General {
    /// The text of the prompt with this name.
    pub fn prompt(&self, name: &str) -> Result<&str, String> {
        let known = Vec::from_iter(self.prompts.keys());
        let missing = || format!("the model has no prompt {name:?}, only {known:?}");
        Ok(self.prompts.get(name).ok_or_else(missing)?.as_deref().unwrap_or_default())
    }

    pub fn default_prompt(&self) -> Result<&str, String> {
        self.default_prompt_name.as_deref().map_or(Ok(""), |name| self.prompt(name))
    }
}

impl Transformer {
    /// What the tokenizer gets for `text`.
    pub fn prepare(&self, prompt: &str, text: &str) -> String {
        let text = format!("{prompt}{text}");
        if self.do_lower_case { text.to_lowercase() } else { text }
    }

    /// Refuses any other setting that could change the answer.
    fn check(&self) -> Result<(), String> {
        let is_plain = |key: &str, value: &Json| match key {
            "transformer_task" => {
                value == "feature-extraction" || value == "sequence-classification"
            }
            "module_output_name" => value == "token_embeddings" || value == "scores",
            "modality_config" => ["last_hidden_state", "logits"].iter().any(|output| {
                *value == json!({"text": {"method": "forward", "method_output_name": output}})
            }),
            // It changes only the speed.
            "unpad_inputs" => true,
            _ => value.is_null() || *value == json!({}),
        };
        match self.others.iter().find(|(key, value)| !is_plain(key, value)) {
            Some((key, value)) => Err(format!("{key} {value} is not supported")),
            None => Ok(()),
        }
    }
}

impl Module {
    /// Whether it is sentence-transformers' class of this name. Releases differ in the path to it.
    pub fn is(&self, name: &str) -> bool {
        self.class.starts_with("sentence_transformers.")
            && self.class.rsplit('.').next() == Some(name)
    }

    fn config(&self) -> String {
        format!("{}/{CONFIG}", self.path)
    }

    /// The config of a module that is a `Pooling`.
    pub fn poolings(&self, folder: &Path) -> Result<Poolings> {
        let path = folder.join(self.config());
        let config: Json = read_json(&path)?;
        let named = match &config["pooling_mode"] {
            Json::Null => json!([]),
            Json::Array(several) => json!(several),
            one => json!([one]),
        };
        let invalid = |cause| Error::file(&path, format!("in pooling_mode, {cause}"));
        let mut modes: Vec<Pooling> = serde_json::from_value(named).map_err(invalid)?;
        if modes.is_empty() {
            let flagged = Pooling::FLAGS.into_iter().filter(|(flag, _)| config[flag] == true);
            modes.extend(flagged.map(|(_, mode)| mode));
        }
        if modes.is_empty() {
            modes.push(Pooling::Mean);
        }
        Ok(Poolings { modes, includes_prompt: config["include_prompt"] != false })
    }
}

/// Brings into the cache what [`Modules`] reads.
#[cfg(feature = "hub")]
pub(super) fn fetch(repository: &crate::models::Repository) -> Result<()> {
    if !repository.optional_file(MODULES)? {
        return Ok(());
    }
    repository.optional_file(GENERAL)?;
    for name in TRANSFORMER {
        if repository.optional_file(name)? {
            break;
        }
    }
    for module in read_list(&repository.file(MODULES)?)?.iter().filter(|own| own.is("Pooling")) {
        repository.file(&module.config())?;
    }
    Ok(())
}

fn read_list(path: &Path) -> Result<Vec<Module>> {
    let modules: Vec<Module> = read_json(path)?;
    match modules.iter().find(|module| module.is("Pooling") && !stays_inside(&module.config())) {
        Some(module) => Err(Error::file(path, format!("{:?} is no folder in it", module.path))),
        None => Ok(modules),
    }
}

fn read_or_default<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if !path.exists() {
        return Ok(T::default());
    }
    settings(&read_json(path)?).map_err(|cause| Error::file(path, cause))
}
