//! Adding an adapter to the weights of its model.

use super::{Adapter, Change, Copied, Kind};
use crate::trace::Reading;
use crate::{Device, Error, Numerics, Parameter, Result, Tensor, trace};

/// What a parameter is with the adapter merged, in its own dtype.
pub(crate) struct Merged<'a> {
    pub parameter: &'a Parameter,
    /// If a table and a linear layer share the parameter, the one that this value is for.
    pub tied: Option<Kind>,
    pub value: Tensor,
}

impl Adapter {
    /// Adds it to its model's own weights, which keep their dtypes, so that the model gives the
    /// adapted results at no cost. [`Model::merged`](crate::models::Model::merged) makes a new
    /// model instead.
    ///
    /// The adapter loses its values, so that nothing can apply it twice: save it first. Quantised
    /// and tied weights are refused, and then nothing changes.
    pub fn merge(&self, device: &Device) -> Result<()> {
        let merged = self.merged(device)?;
        if let Some(tied) = merged.iter().find(|own| own.tied.is_some()) {
            return Err(Error::Input(format!(
                "the adapter cannot be merged into {:?}, which an embedding and a linear layer \
                 share",
                tied.parameter.name()
            )));
        }
        merged.into_iter().try_for_each(|own| own.parameter.set(own.value))?;
        let spent = Error::Input("the adapter was merged into its model, so use that alone".into());
        let factors = self.changes.iter().flat_map(|own| [&own.down, &own.up]);
        for parameter in factors.chain(self.copies.iter().map(|own| &own.copy)) {
            parameter.lock().set(Err(spent.clone()));
        }
        Ok(())
    }

    /// A later value replaces an earlier one for the same parameter.
    pub(crate) fn merged(&self, device: &Device) -> Result<Vec<Merged<'_>>> {
        if let Some(own) = self.changes.iter().find(|own| own.layer.kind == Kind::Quantised) {
            return Err(Error::Input(format!(
                "the adapter cannot be merged into {:?}, which is quantised; use it unmerged",
                own.layer.name
            )));
        }
        let copies = self.copies.iter().map(|Copied { slot, copy }| {
            let value = copy.get()?.cast(slot.parameter.dtype())?;
            Ok(Merged { parameter: &slot.parameter, tied: slot.tied, value })
        });
        copies.chain(self.changes.iter().map(|change| self.sum(change, device))).collect()
    }

    fn sum<'a>(&self, change: &'a Change, device: &Device) -> Result<Merged<'a>> {
        let parameter = &change.layer.weight;
        let tied = change.layer.is_tied.then_some(change.layer.kind);
        let is_base = |own: &&Copied| {
            own.slot.parameter.is(parameter) && own.slot.tied.is_none_or(|kind| Some(kind) == tied)
        };
        let base = self.copies.iter().find(is_base).map_or(parameter, |own| &own.copy);
        let graph = trace(|t| {
            let reading = Reading { base: t.parameter(base), change: Some(change.traced(t)) };
            t.output("sum", reading.sum().cast(parameter.dtype()));
        })?;
        let outputs = graph.compile(device, Numerics::Exact)?.run([])?;
        Ok(Merged { parameter, tied, value: outputs.get("sum")?.clone() })
    }
}
