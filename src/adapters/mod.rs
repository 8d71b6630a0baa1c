//! Low-rank adapters (LoRA; Hu et al., 2021), and the folders in which PEFT keeps them.
//!
//! An adapter has weights of its own, and leaves those of its model as they are.
//!
//! ```
//! use gradloom::adapters::Lora;
//! use gradloom::models::Model;
//! use gradloom::optim::Optimiser;
//!
//! let config = r#"{"model_type": "gpt2", "vocab_size": 50, "n_embd": 24, "n_layer": 1}"#;
//! let model = Model::seeded(config, 0)?.with_lora(&Lora::new(4).targets(["c_attn"]))?;
//! let optimiser = Optimiser::adamw(1e-3).build(model.weights())?;
//! assert_eq!(optimiser.parameters().len(), 2);
//! # Ok::<(), gradloom::Error>(())
//! ```

mod base;
mod config;
mod loading;
mod lora;
mod merging;
mod saving;

pub(crate) use base::{Base, Kind};
pub use loading::SavedAdapter;
pub use lora::Lora;
#[cfg(feature = "hub")]
pub(crate) use saving::{CONFIG, TENSORS};

use crate::nn::Weights;
use crate::trace::{Adapted, LowRank, Reading};
use crate::{Error, Graph, Parameter, Result, Tensor, Tracer, Value};
use base::{Layer, Slot};
use indexmap::IndexMap;
use std::fmt;
use std::sync::Arc;

/// Changes of low rank to some matrices of a model, and copies of any layers that train whole.
/// Clones share its weights.
///
/// A [`Model`](crate::models::Model) applies its own. For any other network, give a graph that
/// reads its parameters, and record it within [`apply`](Adapter::apply).
#[derive(Clone)]
pub struct Adapter {
    weights: Weights,
    /// PEFT's.
    config: Arc<serde_json::Value>,
    changes: Vec<Change>,
    copies: Vec<Copied>,
}

/// The change to one layer: `scale * up * down`.
#[derive(Clone)]
struct Change {
    layer: Layer,
    /// `[rank, inputs]`, which PEFT calls A.
    down: Parameter,
    /// `[outputs, rank]`, which PEFT calls B.
    up: Parameter,
    scale: f64,
    dropout: f64,
}

/// A parameter that the adapter replaces.
#[derive(Clone)]
struct Copied {
    slot: Slot,
    copy: Parameter,
}

impl Adapter {
    /// A new adapter for the matrices that `graph` multiplies by or looks rows up in. It starts by
    /// changing nothing.
    ///
    /// The shapes of the graph's inputs do not matter.
    pub fn new(graph: &Graph, lora: &Lora) -> Result<Adapter> {
        lora.adapter(&Base::of(graph))
    }

    /// A saved adapter, on the parameters of `graph`. Each of its tensors must find its layer.
    pub fn load(graph: &Graph, saved: &SavedAdapter) -> Result<Adapter> {
        saved.adapter(&Base::of(graph))
    }

    /// Its own parameters, for an optimiser to train.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// Records `body` with the model adapted. An optimiser must take its step outside.
    #[track_caller]
    pub fn apply<T>(&self, t: &Tracer, body: impl FnOnce() -> T) -> T {
        let untied = self.copies.iter().filter(|own| own.slot.tied.is_none());
        let copies =
            Vec::from_iter(untied.map(|own| (&own.slot.parameter, t.parameter(&own.copy))));
        t.substituting_unchecked(&copies, || {
            let adapted = t.attempt("adapter", &[], || Ok(self.adapted(t)));
            t.adapting(&adapted.unwrap_or_default(), body)
        })
    }

    /// How products and lookups are to read each parameter for which they differ from other ops.
    fn adapted<'t>(&self, t: &'t Tracer) -> Vec<Adapted<'_, 't>> {
        let tied = self.copies.iter().filter_map(|Copied { slot, copy }| {
            Some((&slot.parameter, slot.tied?, Some(t.parameter(copy)), None))
        });
        let changed =
            self.changes.iter().map(|own| (&own.layer.weight, own.layer.kind, None, Some(own)));
        let mut all = IndexMap::new();
        for (parameter, kind, copy, change) in tied.chain(changed) {
            let plain = Adapted { parameter, products: None, lookups: None };
            let adapted = all.entry(parameter.address()).or_insert(plain);
            let own =
                if kind == Kind::Table { &mut adapted.lookups } else { &mut adapted.products };
            let base = copy.or(own.map(|own| own.base)).unwrap_or_else(|| t.parameter(parameter));
            *own = Some(Reading { base, change: change.map(|own| own.traced(t)) });
        }
        all.into_values().collect()
    }

    /// One that changes nothing yet. `seed` is that of its dropout.
    fn empty(config: Arc<serde_json::Value>, seed: u64) -> Adapter {
        Adapter { weights: Weights::seeded(seed), config, changes: Vec::new(), copies: Vec::new() }
    }

    /// Has a trainable `value` stand for the parameter in `slot`.
    fn add_copy(&mut self, slot: Slot, value: Tensor) -> Result<()> {
        let (module, part) = slot.name.rsplit_once('.').unwrap_or(("", &slot.name));
        let refusal = match part {
            "running_mean" | "running_var" => Some("is a running statistic"),
            _ => (!slot.parameter.dtype().is_float()).then_some("is quantised, or no float"),
        };
        if let Some(refusal) = refusal {
            let name = &slot.name;
            return Err(Error::Input(format!("modules_to_save: {name:?} {refusal}")));
        }
        // In one graph, it cannot have the name of what it stands for.
        let name = format!("{module}.modules_to_save.{part}");
        let wide = slot.parameter.dtype().accumulator();
        let copy = self.weights.insert(Parameter::new(&name, value.cast(wide)?), true)?;
        self.copies.push(Copied { slot, copy });
        Ok(())
    }
}

impl Change {
    fn traced<'t>(&self, t: &'t Tracer) -> LowRank<Value<'t>> {
        let mut factors = [t.parameter(&self.up), t.parameter(&self.down).transpose(0, 1)];
        if self.layer.is_transposed {
            factors.reverse();
        }
        LowRank { factors, scale: self.scale, dropout: self.dropout }
    }
}

/// A change's multiplier. Rank-stabilised LoRA (Kalajdzievski, 2023) takes the rank's root.
fn scale(alpha: f64, rank: usize, is_stabilised: bool) -> f64 {
    alpha / if is_stabilised { (rank as f64).sqrt() } else { rank as f64 }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layers = Vec::from_iter(self.changes.iter().map(|own| &own.layer.name));
        f.debug_struct("Adapter").field("layers", &layers).finish_non_exhaustive()
    }
}
