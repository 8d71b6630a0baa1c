//! The supported architectures, and the steps that build a model from a config and its weights.
//!
//! The config's `model_type` picks an [`Architecture`] from [`FAMILIES`], and its `architectures`
//! picks the task. The settings are laid over transformers' defaults and checked. Then a [`Loader`]
//! makes the layers of the network and of the task's head.

use super::adapting::Prefixes;
use super::checkpoint::settings;
#[cfg(feature = "hub")]
use super::checkpoint::{Configs, refuse_adapter};
use super::distilbert::DistilBert;
use super::gptq::Quantisation;
use super::heads::{Head, Site};
use super::inventory::Ledger;
use super::loader::{Loader, Supply};
use super::pass::Pass;
use super::roberta::Roberta;
use super::task::{Lineage, Task};
use super::{Checkpoint, Model, bert::Bert, deberta::Deberta, gpt2::Gpt2, llama, llama::Llama};
use crate::nn::Weights;
use crate::trace::require;
use crate::{DType, Error, Result, Value};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use std::collections::HashSet;
use std::sync::Arc;

/// The models of one `model_type`.
struct Family {
    model_type: &'static str,
    /// How the names of its classes begin in transformers.
    stems: &'static [&'static str],
    lineage: Lineage,
    make: fn(Source<'_>, &Json, Task) -> Result<Model>,
}

const QWEN3_5: &[&str] = &["Qwen3_5", "Qwen3_5Text"];
const GEMMA3: &[&str] = &["Gemma3", "Gemma3Text"];

/// All that are supported.
const FAMILIES: &[Family] = &[
    Family::of::<Bert>("bert", &["Bert"]),
    Family::of::<Deberta>("deberta-v2", &["DebertaV2"]),
    Family::of::<DistilBert>("distilbert", &["DistilBert"]),
    Family {
        make: |source, config, task| {
            build::<Llama>(source, &llama::text_config(config, "gemma3_text"), task)
        },
        ..Family::of::<Llama>("gemma3", GEMMA3)
    },
    Family::of::<Llama>("gemma3_text", GEMMA3),
    Family::of::<Gpt2>("gpt2", &["GPT2"]),
    Family::of::<Llama>("llama", &["Llama"]),
    Family::of::<Llama>("mistral", &["Mistral"]),
    Family::of::<Llama>("phi3", &["Phi3"]),
    Family::of::<Llama>("qwen2", &["Qwen2"]),
    Family::of::<Llama>("qwen3", &["Qwen3"]),
    Family {
        make: |source, config, task| {
            build::<Llama>(source, &llama::text_config(config, "qwen3_5_text"), task)
        },
        ..Family::of::<Llama>("qwen3_5", QWEN3_5)
    },
    Family::of::<Llama>("qwen3_5_text", QWEN3_5),
    Family::of::<Llama>("qwen3_moe", &["Qwen3Moe"]),
    Family::of::<Roberta>("roberta", &["Roberta"]),
    Family::of::<Roberta>("xlm-roberta", &["XLMRoberta"]),
];

impl Family {
    const fn of<A: Architecture>(
        model_type: &'static str,
        stems: &'static [&'static str],
    ) -> Family {
        Family { model_type, stems, lineage: A::LINEAGE, make: build::<A> }
    }
}

/// Refuses an unsupported `model_type`, head or adapter, from the configs in `folder` alone.
#[cfg(feature = "hub")]
pub(super) fn check_supported(folder: &std::path::Path) -> Result<()> {
    refuse_adapter(folder)?;
    let configs = Configs::read(folder)?;
    identify(&configs.network, configs.outer.is_some())
        .map(drop)
        .map_err(|cause| Error::file(folder, cause))
}

/// The family and the task of a config. If it `is_part` of a larger model, that has the heads.
fn identify(config: &Json, is_part: bool) -> Result<(&'static Family, Task), String> {
    #[derive(Deserialize)]
    struct Classes {
        architectures: Option<Vec<String>>,
    }
    let model_type = config["model_type"].as_str().ok_or("the config has no model_type")?;
    let Some(family) = FAMILIES.iter().find(|family| family.model_type == model_type) else {
        let known = Vec::from_iter(FAMILIES.iter().map(|family| family.model_type));
        return Err(format!("model_type {model_type:?} is not supported, only {known:?}"));
    };
    if is_part {
        return Ok((family, Task::Features));
    }
    let classes = settings::<Classes>(config)?.architectures.unwrap_or_default();
    Ok((family, Task::of(&classes, family.stems, family.lineage)?))
}

/// The sizes of what a model takes and gives.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outline {
    pub vocabulary: usize,
    /// None if it ignores them.
    pub token_types: Option<usize>,
    /// The rows in its table of positions. None if it has none, and so takes any position.
    pub positions: Option<usize>,
    pub max_length: usize,
    /// If a sequence outgrows this length, the keys of all its tokens change. A decoder's cache is
    /// then no larger than this for as long as the sequence is not.
    pub short_context: Option<usize>,
}

impl Outline {
    pub fn new(vocabulary: usize, max_length: usize) -> Outline {
        Outline { vocabulary, token_types: None, positions: None, max_length, short_context: None }
    }
}

pub(super) trait Network: Send + Sync {
    /// The last hidden state, `[batch, length, width]`.
    fn hidden<'t>(&self, pass: &Pass<'t>) -> Value<'t>;

    /// The logits of that state in a language model, and in any other the state itself.
    fn logits<'t>(&self, hidden: Value<'t>) -> Value<'t> {
        hidden
    }
}

pub(super) trait Architecture: Network + Sized + 'static {
    type Config;
    /// The usual prefix of its names.
    const BASE: &'static str;
    /// The name of its table of tokens, after that prefix.
    const WORDS: &'static str;
    const LINEAGE: Lineage;
    /// Other names that transformers takes for its settings, each with the setting's own.
    const ALIASES: &'static [(&'static str, &'static str)] = &[];

    /// transformers' values for the settings that a config leaves out.
    fn defaults(config: &Json) -> Json;
    /// The settings in a config that has those defaults.
    fn read(config: &Json) -> Result<Self::Config, String>;
    /// Refuses any setting that it does not support.
    fn outline(config: &Self::Config) -> Result<Outline, String>;
    /// That of the hidden state.
    fn width(config: &Self::Config) -> usize;
    fn new(config: Self::Config, base: &Loader<'_>, ends: &Ends<'_, '_>) -> Result<Self>;
}

/// How a network meets the vocabulary.
pub(super) struct Ends<'a, 's> {
    /// The config's `pad_token_id`.
    pub padding: Option<i64>,
    /// In a language model, where its head's weights are.
    pub language_head: Option<&'a Loader<'s>>,
}

#[derive(Clone, Copy)]
pub(super) struct Source<'c> {
    pub checkpoint: &'c Checkpoint,
    /// With a seed, only the checkpoint's config is used.
    pub seed: Option<u64>,
}

impl Source<'_> {
    pub fn model(self) -> Result<Model> {
        let Checkpoint { config, outer_config, .. } = self.checkpoint;
        let (family, task) =
            identify(config, outer_config.is_some()).map_err(|cause| self.fault(cause))?;
        (family.make)(self, config, task)
    }

    fn fault(self, cause: String) -> Error {
        self.checkpoint.fault(cause)
    }

    fn quantisation(self) -> Result<Option<Quantisation>, String> {
        match &self.checkpoint.config["quantization_config"] {
            Json::Null if self.checkpoint.names().any(|name| name.ends_with(".qweight")) => {
                Err("the weights are quantised, but the config has no quantization_config".into())
            }
            Json::Null => Ok(None),
            own => Quantisation::new(settings(own)?).map(Some),
        }
    }

    /// A task's head, or a model of several parts, nests the names under a prefix. The table of
    /// tokens gives it away.
    fn prefix<A: Architecture>(self, task: Task) -> Result<String, String> {
        let table = format!("{}.weight", A::WORDS);
        let prefixes = self.checkpoint.names().filter_map(|name| name.strip_suffix(&table));
        let found =
            Vec::from_iter(prefixes.filter(|prefix| prefix.is_empty() || prefix.ends_with('.')));
        let usual =
            Vec::from_iter(found.iter().copied().filter(|prefix| prefix.starts_with(A::BASE)));
        // transformers finds the weights of these classes under no other prefix.
        let has_old_prefix = A::LINEAGE == Lineage::Llama
            && task == Task::QuestionAnswering
            && self.checkpoint.config["model_type"] != "mistral";
        match (&found[..], &usual[..]) {
            ([], _) if has_old_prefix => Ok("transformer".into()),
            ([], _) => Ok(A::BASE.into()),
            ([only], _) | (_, [only]) => Ok(only.trim_end_matches('.').into()),
            _ => Err(format!("it holds several models, under {found:?}")),
        }
    }
}

fn build<A: Architecture>(source: Source<'_>, given: &Json, task: Task) -> Result<Model> {
    let Source { checkpoint, seed } = source;
    let fault = |cause| source.fault(cause);
    let blame = |error| if let Error::Input(cause) = error { fault(cause) } else { error };
    let mut merged = overlaid(A::defaults(given), given);
    // If a config has both names, the alias wins in transformers.
    for (alias, name) in A::ALIASES {
        if let Some(value) = given.get(alias) {
            merged[name] = value.clone();
        }
    }
    let config = A::read(&merged).map_err(fault)?;
    let width = A::width(&config);
    let outline = A::outline(&config).map_err(fault)?;
    check_common(given, A::LINEAGE.is_decoder()).map_err(fault)?;
    let padding = padding_id(&merged).map_err(fault)?;

    let prefix = source.prefix::<A>(task).map_err(fault)?;
    let ledger = Arc::new(Ledger::new(checkpoint.clone(), seed.is_some(), prefix.clone()));
    let supply = Supply {
        checkpoint: seed.is_none().then_some(checkpoint),
        ledger: &ledger,
        dtype: match given.get("dtype").unwrap_or(&given["torch_dtype"]).as_str() {
            Some("float16") => DType::F16,
            Some("bfloat16") => DType::BF16,
            _ => DType::F32,
        },
        quantisation: source.quantisation().map_err(fault)?,
        faults: Default::default(),
        count: Default::default(),
    };
    let weights = match seed {
        Some(seed) => Weights::seeded(seed),
        None => Weights::seeded(0).reading(ledger.clone()),
    };
    let root = Loader { weights, supply: &supply };
    let base = if prefix.is_empty() { root.clone() } else { root.at(&prefix) };

    let language_head = language_head(&root, &prefix);
    let ends = Ends { padding, language_head: (task == Task::NextToken).then_some(&language_head) };
    let network = A::new(config, &base, &ends).map_err(blame)?;
    let site =
        Site { lineage: A::LINEAGE, config: &merged, width, padding, base: &base, root: &root };
    let head = Head::new(task, &site).map_err(blame)?;
    supply.verdict()?;
    check_merged(&ledger).map_err(fault)?;
    check_leftovers(&ledger).map_err(fault)?;
    warn_of_unused(&ledger, &base.weights);
    Ok(Model {
        config: checkpoint.config.clone(),
        built: root.weights.all().len(),
        table: Some(base.at(A::WORDS).name("weight")),
        prefixes: Prefixes { stored: prefix, usual: A::BASE },
        adapter: None,
        is_quantised: supply.quantisation.is_some() || checkpoint.has_quantised(),
        weights: root.weights,
        outline,
        network: Arc::new(network),
        is_language_model: task == Task::NextToken,
        head: head.map(Arc::new),
        ledger,
    })
}

/// Where a language model's head is. A model that also takes images may nest it beside the network
/// under `prefix`, as in `language_model.model` and `language_model.lm_head`.
fn language_head<'s>(root: &Loader<'s>, prefix: &str) -> Loader<'s> {
    let nested = prefix.rsplit_once('.').map(|(owner, _)| root.at(owner).at("lm_head"));
    let is_stored = |head: &Loader<'_>| head.has("weight") || head.has("qweight");
    let usual = root.at("lm_head");
    nested.filter(|head| is_stored(head) && !is_stored(&usual)).unwrap_or(usual)
}

/// The config's `pad_token_id`, which some writers of JSON spell as a float.
pub(super) fn padding_id(config: &Json) -> Result<Option<i64>, String> {
    let given = &config["pad_token_id"];
    match given.as_f64() {
        Some(id) if id.fract() == 0.0 && id.abs() <= f64::from(i32::MAX) => Ok(Some(id as i64)),
        None if given.is_null() => Ok(None),
        _ => Err(format!("in the config, pad_token_id is {given}, which is not the id of a token")),
    }
}

/// Refuses an adapter's matrices beside those of a layer, since the layer would run without them.
fn check_merged(ledger: &Ledger) -> Result<(), String> {
    for name in ledger.checkpoint.names() {
        let Some((layer, _)) = name.split_once(".lora_") else { continue };
        let is_adapted =
            ["weight", "qweight"].iter().any(|part| ledger.has_read(&format!("{layer}.{part}")));
        require!(
            !is_adapted,
            "tensor {name:?} is a LoRA adapter's, which must be merged into the weights first"
        );
    }
    Ok(())
}

/// Refuses a GGUF file's tensor that nothing has read. Such a file holds only what its model uses.
fn check_leftovers(ledger: &Ledger) -> Result<(), String> {
    let checkpoint = &ledger.checkpoint;
    let mut unread = checkpoint.names().filter(|name| !ledger.has_read(name));
    match unread.find_map(|name| checkpoint.gguf_name(name)) {
        Some(name) => Err(format!("tensor {name:?} has no place in a model with these settings")),
        None => Ok(()),
    }
}

/// Refuses the settings with which transformers or AutoRound change any architecture.
fn check_common(config: &Json, is_decoder: bool) -> Result<(), String> {
    require!(config["is_causal"] != !is_decoder, "is_causal {} is not supported", !is_decoder);
    for key in ["per_layer_config", "spinquant_config"] {
        require!([Json::Null, json!({})].contains(&config[key]), "{key} is not supported");
    }
    Ok(())
}

/// The fields of `over`, and those of `under` that it lacks.
pub(super) fn overlaid(under: Json, over: &Json) -> Json {
    let fields = under.as_object().into_iter().chain(over.as_object()).flatten();
    json!(serde_json::Map::from_iter(fields.map(|(key, value)| (key.clone(), value.clone()))))
}

/// A config may leave out layers on purpose, but more often it belongs to another model.
fn warn_of_unused(ledger: &Ledger, base: &Weights) {
    let parameters = base.all();
    let used: HashSet<&str> = parameters.iter().map(|parameter| parameter.name()).collect();
    let is_of_layer = |name: &str| {
        name.ends_with("weight") && name.split('.').any(|part| part.parse::<u32>().is_ok())
    };
    let is_bias = |name: &str| {
        name.strip_suffix("bias").is_some_and(|layer| used.contains(&*format!("{layer}weight")))
    };
    let is_unused = |name: &&str| {
        (name.strip_prefix(base.prefix()).is_some_and(is_of_layer) || is_bias(name))
            && !ledger.has_read(name)
            && !used.contains(name)
    };
    if let unused @ [first, ..] = &Vec::from_iter(ledger.checkpoint.names().filter(is_unused))[..] {
        tracing::warn!(
            "the config has no use for {} weights of the checkpoint, such as {first:?}",
            unused.len()
        );
    }
}
