//! PEFT's `adapter_config.json`.

use crate::trace::require;
use regex_lite::Regex;
use serde::Deserialize;
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;

/// The settings that [`Config`] reads.
const HONOURED: [&str; 7] = [
    "alpha_pattern",
    "lora_alpha",
    "lora_dropout",
    "modules_to_save",
    "r",
    "rank_pattern",
    "use_rslora",
];

/// Those that choose layers, which the tensors show too, and those that change no result.
const IGNORED: [&str; 16] = [
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "megatron_core",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
];

/// The initialisers that leave the model's own weights as they are, unlike PiSSA, OLoRA or LoftQ.
const PLAIN_INITS: [&str; 3] = ["eva", "gaussian", "orthogonal"];

/// PEFT's rank and its alpha, if a config names none.
const DEFAULT: usize = 8;

#[derive(Deserialize)]
struct Settings {
    r: Option<usize>,
    lora_alpha: Option<f64>,
    lora_dropout: Option<f64>,
    use_rslora: Option<bool>,
    modules_to_save: Option<Vec<String>>,
    rank_pattern: Option<BTreeMap<String, usize>>,
    alpha_pattern: Option<BTreeMap<String, f64>>,
}

#[derive(Clone, Debug)]
pub(super) struct Config {
    rank: ByLayer<usize>,
    alpha: ByLayer<f64>,
    is_stabilised: bool,
    pub dropout: f64,
    pub modules_to_save: Vec<String>,
}

impl Config {
    pub fn read(config: &Json) -> Result<Config, String> {
        let kind = &config["peft_type"];
        require!(kind == "LORA", "peft_type {kind} is not supported, only \"LORA\"");
        for (key, value) in config.as_object().into_iter().flatten() {
            require!(is_supported(key, value), "{key} {value} is not supported");
        }
        let own: Settings =
            serde_path_to_error::deserialize(config).map_err(|cause| cause.to_string())?;
        let dropout = own.lora_dropout.unwrap_or(0.0);
        require!((0.0..1.0).contains(&dropout), "lora_dropout must be in 0..1");
        let alpha = own.lora_alpha.unwrap_or(DEFAULT as f64);
        Ok(Config {
            rank: ByLayer::new("rank_pattern", own.r.unwrap_or(DEFAULT), own.rank_pattern)?,
            alpha: ByLayer::new("alpha_pattern", alpha, own.alpha_pattern)?,
            is_stabilised: own.use_rslora.unwrap_or(false),
            dropout,
            modules_to_save: own.modules_to_save.unwrap_or_default(),
        })
    }

    pub fn rank(&self, layer: &str) -> usize {
        self.rank.of(layer)
    }

    pub fn scale(&self, layer: &str) -> f64 {
        super::scale(self.alpha.of(layer), self.rank(layer), self.is_stabilised)
    }
}

/// PEFT often gains variants, so a setting that is unknown must be off.
fn is_supported(key: &str, value: &Json) -> bool {
    match key {
        _ if HONOURED.contains(&key) || IGNORED.contains(&key) || value.is_null() => true,
        "bias" => value == "none",
        "init_lora_weights" => value.is_boolean() || PLAIN_INITS.iter().any(|own| value == own),
        _ => [json!(false), json!([]), json!({})].contains(value),
    }
}

/// A setting, and its exceptions for the layers whose names end in a match of a pattern.
#[derive(Clone, Debug)]
struct ByLayer<T> {
    usual: T,
    /// Sorted, as PEFT writes them. The first that matches wins.
    exceptions: Vec<(Regex, T)>,
}

impl<T: Copy> ByLayer<T> {
    fn new(key: &str, usual: T, patterns: Option<BTreeMap<String, T>>) -> Result<Self, String> {
        let exception = |(pattern, value): (String, T)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|cause| {
                format!("{key} has {pattern:?}, which is not supported: {cause}")
            })?;
            Ok((regex, value))
        };
        let exceptions = patterns.into_iter().flatten().map(exception);
        Ok(ByLayer { usual, exceptions: exceptions.collect::<Result<_, String>>()? })
    }

    fn of(&self, layer: &str) -> T {
        let found = self.exceptions.iter().find(|(pattern, _)| pattern.is_match(layer));
        found.map_or(self.usual, |&(_, value)| value)
    }
}
