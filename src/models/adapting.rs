//! Models with an adapter, whose layers it knows by their names in transformers.

use super::architecture::Network;
use super::{Checkpoint, Model, Pass, Tokens};
use crate::adapters::{Adapter, Base, Kind, Lora, SavedAdapter};
use crate::{DType, Device, Error, Result, Value, trace};
use std::path::Path;
use std::sync::Arc;

const HEAD: &str = "lm_head";
/// The modules that lie beside a network.
const HEADS: [&str; 5] = [HEAD, "classifier", "pre_classifier", "qa_outputs", "score"];
/// Where transformers has kept the network of a model that also takes images.
const NESTED: [&str; 2] = ["model.language_model.", "language_model.model."];

/// How the names of a network begin, without a last dot.
#[derive(Clone, Default)]
pub(super) struct Prefixes {
    /// In its checkpoint.
    pub stored: String,
    /// In transformers' classes that have a head.
    pub usual: &'static str,
}

impl Model {
    /// This model with a new adapter. It shares the base's weights, and its own
    /// [`weights`](Model::weights) are the adapter's, so only those train.
    pub fn with_lora(&self, lora: &Lora) -> Result<Model> {
        Ok(self.with(lora.adapter(&self.base()?)?))
    }

    /// The same with a saved adapter. Each of its tensors must find its layer.
    pub fn with_adapter(&self, saved: &SavedAdapter) -> Result<Model> {
        Ok(self.with(saved.adapter(&self.base()?)?))
    }

    /// Its adapter, if it has one.
    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapter.as_deref()
    }

    /// Writes its adapter as PEFT does. See [`Adapter::save`].
    pub fn save_adapter(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.own_adapter()?.save(folder)
    }

    /// A plain model whose weights have the adapter added, on `device`. This one stays as it is.
    ///
    /// The weights keep their dtypes, so half ones round the sum. Quantised ones are refused.
    pub fn merged(&self, device: &Device) -> Result<Model> {
        let merged = self.own_adapter()?.merged(device)?;
        let Some(table) = self.table.as_ref().filter(|_| !self.is_quantised) else {
            let cause = "a custom or quantised model cannot be copied; use `Adapter::merge`";
            return Err(Error::Input(cause.into()));
        };
        let mut config = serde_json::Value::clone(&self.config);
        let mut tensors = self.tensors(table)?;
        let head = format!("{HEAD}.weight");
        if let Some(shared) = merged.iter().find(|own| own.tied.is_some()) {
            config["tie_word_embeddings"] = false.into();
            let value = shared.parameter.get()?;
            tensors.extend([table, &head].map(|name| (name.clone(), value.clone())));
        }
        for own in merged {
            let name = match own.tied {
                None => own.parameter.name(),
                Some(Kind::Table) => table,
                Some(_) => &head,
            };
            tensors.extend(self.as_stored(name, own.value)?);
        }
        let mut checkpoint = Checkpoint::new(&config.to_string(), tensors)?;
        checkpoint.outer_config = self.ledger.checkpoint.outer_config.clone();
        Model::load(&checkpoint)
    }

    /// Records `body` with its adapter, if it has one.
    #[track_caller]
    pub(super) fn adapted<T>(&self, x: Value<'_>, body: impl FnOnce() -> T) -> T {
        match &self.adapter {
            Some(adapter) => adapter.apply(x.tracer(), body),
            None => body(),
        }
    }

    fn own_adapter(&self) -> Result<&Adapter> {
        self.adapter().ok_or_else(|| Error::Input("the model has no adapter".into()))
    }

    fn with(&self, adapter: Adapter) -> Model {
        let adapter = Arc::new(adapter);
        let network = Adapted { network: self.network.clone(), adapter: adapter.clone() };
        Model { network: Arc::new(network), adapter: Some(adapter), ..self.clone() }
    }

    /// Its layers and parameters, as a pass over one token shows them.
    fn base(&self) -> Result<Base> {
        if self.adapter.is_some() {
            let cause = "the model has an adapter already; adapt its base, or merge that one first";
            return Err(Error::Input(cause.into()));
        }
        let mut base = Base::of(&trace(|t| {
            let ids = t.input("ids", DType::I32, [1, 1]);
            // With these, every table is looked up.
            let mut tokens = Tokens::new(ids);
            tokens.types = self.outline.token_types.map(|_| ids);
            tokens.positions = self.outline.positions.map(|_| ids);
            self.outputs(tokens).iter().for_each(|(name, value)| t.output(name, value));
        })?);
        base.unused = self.inventory().unused().into();
        if let Some(table) = self.table.as_ref().and_then(|name| name.strip_suffix(".weight")) {
            name_ends(&mut base, table);
            self.name_network(&mut base);
            base.task = self.is_language_model.then_some("CAUSAL_LM");
        }
        Ok(base)
    }

    /// Gives the names the prefix that they have in transformers, which a checkpoint may lack.
    fn name_network(&self, base: &mut Base) {
        let Prefixes { stored, usual } = &self.prefixes;
        let usual = format!("{usual}.");
        if !stored.is_empty() {
            base.prefix = format!("{stored}.");
        } else if self.is_language_model || self.head.is_some() {
            let layers = base.layers.iter_mut().map(|layer| &mut layer.name);
            for name in layers.chain(base.slots.iter_mut().map(|slot| &mut slot.name)) {
                if !name.split('.').next().is_some_and(|module| HEADS.contains(&module)) {
                    name.insert_str(0, &usual);
                }
            }
            base.prefix = usual.clone();
        }
        base.other_prefixes = ["", &usual].into_iter().chain(NESTED).map(String::from).collect();
        for layer in &mut base.layers {
            // transformers' routers of experts are no linear layers.
            layer.is_usual &=
                layer.name.starts_with(&base.prefix) && !layer.name.ends_with(".gate");
        }
    }
}

/// If the `table` of tokens is tied to the head, gives each its own name.
fn name_ends(base: &mut Base, table: &str) {
    let name = |kind| if kind == Kind::Table { table } else { HEAD };
    for layer in base.layers.iter_mut().filter(|own| own.is_tied || own.name == table) {
        layer.name = name(layer.kind).into();
    }
    let Some(shared) = base.layers.iter().find(|own| own.is_tied) else { return };
    let Some(at) = base.slots.iter().position(|slot| slot.parameter.is(&shared.weight)) else {
        return;
    };
    let slot = base.slots.remove(at);
    for kind in [Kind::Table, Kind::Linear] {
        let mut own = slot.clone();
        (own.name, own.tied) = (format!("{}.weight", name(kind)), Some(kind));
        base.slots.push(own);
    }
}

struct Adapted {
    network: Arc<dyn Network>,
    adapter: Arc<Adapter>,
}

impl Network for Adapted {
    fn hidden<'t>(&self, pass: &Pass<'t>) -> Value<'t> {
        self.adapter.apply(pass.ids().tracer(), || self.network.hidden(pass))
    }

    fn logits<'t>(&self, hidden: Value<'t>) -> Value<'t> {
        self.adapter.apply(hidden.tracer(), || self.network.logits(hidden))
    }
}

#[cfg(feature = "hub")]
impl SavedAdapter {
    /// The adapter in a [`Repository`](super::Repository), by its id.
    pub fn from_hub(id: &str) -> Result<SavedAdapter> {
        let repository = super::Repository::open(id)?;
        let config = repository.file(crate::adapters::CONFIG)?;
        repository.file(crate::adapters::TENSORS)?;
        SavedAdapter::open(config.with_file_name(""))
    }
}
