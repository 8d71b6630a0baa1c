//! Reading a GGUF file's keys, and noticing those that nothing has read.

use serde::Deserialize;
use serde_json::{Map, Value as Json, json};
use std::cell::RefCell;
use std::collections::BTreeSet;

pub(in crate::models) type Metadata = Map<String, Json>;

pub(in crate::models) fn optional<'m, T: Deserialize<'m>>(
    metadata: &'m Metadata,
    key: &str,
) -> Result<Option<T>, String> {
    metadata.get(key).map(T::deserialize).transpose().map_err(|cause| format!("in {key}, {cause}"))
}

pub(in crate::models) fn required<'m, T: Deserialize<'m>>(
    metadata: &'m Metadata,
    key: &str,
) -> Result<T, String> {
    optional(metadata, key)?.ok_or_else(|| format!("it has no {key}"))
}

/// The keys under an architecture's name, such as `llama.block_count`.
pub(super) struct Settings<'m> {
    metadata: &'m Metadata,
    /// With its dot.
    prefix: String,
    asked: RefCell<BTreeSet<&'static str>>,
}

impl<'m> Settings<'m> {
    pub fn new(metadata: &'m Metadata, architecture: &str) -> Settings<'m> {
        Settings { metadata, prefix: format!("{architecture}."), asked: RefCell::default() }
    }

    pub fn optional<T: Deserialize<'m>>(&self, name: &'static str) -> Result<Option<T>, String> {
        self.asked.borrow_mut().insert(name);
        optional(self.metadata, &self.key(name))
    }

    /// The same for a number whose zero means that there is none.
    pub fn nonzero<T>(&self, name: &'static str) -> Result<Option<T>, String>
    where
        T: Deserialize<'m> + Default + PartialEq,
    {
        Ok(self.optional(name)?.filter(|value| *value != T::default()))
    }

    pub fn required<T: Deserialize<'m>>(&self, name: &'static str) -> Result<T, String> {
        self.asked.borrow_mut().insert(name);
        required(self.metadata, &self.key(name))
    }

    /// The whole key of a setting.
    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Refuses a setting that nothing has asked for, unless it is known to change nothing.
    pub fn refuse_others(&self) -> Result<(), String> {
        for (key, value) in self.metadata {
            let Some(name) = key.strip_prefix(&self.prefix) else { continue };
            if !self.asked.borrow().contains(name) && !is_harmless(name, value) {
                let shown = if value.is_array() { String::new() } else { format!(" = {value}") };
                return Err(format!("the setting {key}{shown} is not supported"));
            }
        }
        Ok(())
    }
}

fn is_harmless(name: &str, value: &Json) -> bool {
    /// The `pooling_type` that takes the last token's state, as an embedder does.
    const LAST_TOKEN: u32 = 3;
    match name {
        // The table of tokens gives the first. The others are notes, or count only with a scaling.
        "vocab_size"
        | "tensor_data_layout"
        | "rope.scaling.finetuned"
        | "rope.scaling.original_context_length" => true,
        "expert_count"
        | "expert_used_count"
        | "expert_shared_count"
        | "expert_shared_feed_forward_length" => *value == json!(0),
        "pooling_type" => *value == json!(0) || *value == json!(LAST_TOKEN),
        "attention.causal" => *value == json!(true),
        "rope.scaling.attn_factor" => *value == json!(1.0),
        _ => false,
    }
}
