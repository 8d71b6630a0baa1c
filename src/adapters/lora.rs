//! The options of a new adapter.

use super::base::{Base, Kind, Layer, ends_in, is_within};
use super::{Adapter, Change, scale};
use crate::nn::Init;
use crate::trace::require;
use crate::{Error, Result};
use indexmap::IndexSet;
use serde_json::{Value as Json, json};

/// The options of a new [`Adapter`], which are those of PEFT's `LoraConfig`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Lora {
    rank: usize,
    alpha: f64,
    dropout: f64,
    is_stabilised: bool,
    targets: Option<Vec<String>>,
    modules_to_save: Vec<String>,
    seed: u64,
}

impl Lora {
    /// Changes of this `rank` to every linear layer, but for a model's head and its routers.
    pub fn new(rank: usize) -> Lora {
        Lora {
            rank,
            alpha: rank as f64,
            dropout: 0.0,
            is_stabilised: false,
            targets: None,
            modules_to_save: Vec::new(),
            seed: 0,
        }
    }

    /// Multiplies each change by `alpha` over the rank. By default it is the rank.
    pub fn alpha(self, alpha: f64) -> Lora {
        Lora { alpha, ..self }
    }

    /// Divides alpha by the square root of the rank instead, as rsLoRA does.
    pub fn rank_stabilised(self) -> Lora {
        Lora { is_stabilised: true, ..self }
    }

    /// In [training](crate::Tracer::training), drops the inputs of each change at this `rate`.
    pub fn dropout(self, rate: f64) -> Lora {
        Lora { dropout: rate, ..self }
    }

    /// Adapts the linear layers and embeddings whose names end in one of these, such as `"q_proj"`
    /// or `"layers.0.mlp.up_proj"`. Each must name some layer.
    pub fn targets(self, names: impl IntoIterator<Item: Into<String>>) -> Lora {
        Lora { targets: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Gives the adapter an f32 copy of each parameter in these modules, such as `"classifier"`, to
    /// train whole.
    pub fn modules_to_save(self, names: impl IntoIterator<Item: Into<String>>) -> Lora {
        Lora { modules_to_save: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// The seed of the first weights and of dropout, in place of zero.
    pub fn seed(self, seed: u64) -> Lora {
        Lora { seed, ..self }
    }

    pub(crate) fn adapter(&self, base: &Base) -> Result<Adapter> {
        let layers = self.layers(base).map_err(|cause| Error::Input(format!("LoRA: {cause}")))?;
        let mut adapter = Adapter::empty(self.config(&layers, base).into(), self.seed);
        for layer in layers {
            // As in PEFT, one factor is zero, so that training starts from the model as it is.
            let (down, up) = match layer.kind {
                Kind::Table => (Init::Constant(0.0), Init::Normal(1.0)),
                _ => (Init::for_inputs(layer.inputs), Init::Constant(0.0)),
            };
            let names = layer.endings().map(|ending| format!("{}{ending}", layer.name));
            adapter.changes.push(Change {
                down: adapter.weights.parameter(&names[0], [self.rank, layer.inputs], down)?,
                up: adapter.weights.parameter(&names[1], [layer.outputs, self.rank], up)?,
                layer: layer.clone(),
                scale: scale(self.alpha, self.rank, self.is_stabilised),
                dropout: self.dropout,
            });
        }
        for slot in base.slots.iter().filter(|slot| self.saves(&slot.name)) {
            adapter.add_copy(slot.clone(), slot.parameter.get()?)?;
        }
        Ok(adapter)
    }

    /// Whether the parameter of this name is trained whole.
    fn saves(&self, name: &str) -> bool {
        self.modules_to_save.iter().any(|module| is_within(name, module))
    }

    /// Those to adapt, if the options are sound.
    fn layers<'b>(&self, base: &'b Base) -> Result<Vec<&'b Layer>, String> {
        require!(self.rank > 0, "the rank must be positive");
        require!(self.alpha > 0.0 && self.alpha.is_finite(), "alpha must be positive and finite");
        require!((0.0..1.0).contains(&self.dropout), "the rate of dropout must be in 0..1");
        for module in &self.modules_to_save {
            let exists = base.slots.iter().any(|slot| is_within(&slot.name, module));
            require!(exists, "the model has no module {module:?} to save");
        }
        for target in self.targets.iter().flatten() {
            let last_parts = base.layers.iter().filter_map(|layer| layer.name.rsplit('.').next());
            require!(
                base.layers.iter().any(|layer| ends_in(&layer.name, target)),
                "no layer that can be adapted is called {target:?}; their names end in {:?}",
                Vec::from_iter(IndexSet::<&str>::from_iter(last_parts))
            );
        }
        let is_target = |layer: &&Layer| match &self.targets {
            _ if self.saves(&format!("{}.", layer.name)) => false,
            Some(targets) => targets.iter().any(|target| ends_in(&layer.name, target)),
            None => layer.is_usual,
        };
        let layers = Vec::from_iter(base.layers.iter().filter(is_target));
        require!(!layers.is_empty(), "there is no layer to adapt");
        Ok(layers)
    }

    fn config(&self, layers: &[&Layer], base: &Base) -> Json {
        // Some readers take only an integer.
        let is_whole = self.alpha == f64::from(self.alpha as u32);
        let is_transposed = |layer: &&Layer| layer.kind == Kind::Linear && layer.is_transposed;
        json!({
            "peft_type": "LORA",
            "task_type": base.task,
            "r": self.rank,
            "lora_alpha": if is_whole { json!(self.alpha as u32) } else { json!(self.alpha) },
            "lora_dropout": self.dropout,
            "use_rslora": self.is_stabilised,
            "bias": "none",
            "fan_in_fan_out": layers.iter().any(is_transposed),
            "target_modules": Vec::from_iter(layers.iter().map(|layer| &layer.name)),
            "modules_to_save": Some(&self.modules_to_save).filter(|all| !all.is_empty()),
        })
    }
}
