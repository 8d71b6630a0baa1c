//! Linear layers that read one input. Phi-3 stores them as one layer, and the others each apart.

use super::config::Config;
use super::family::Family;
use crate::models::loader::Loader;
use crate::nn::Linear;
use crate::{Result, Value};
use std::array;

#[derive(Debug)]
pub(super) enum Projections<const COUNT: usize> {
    Apart(Vec<Linear>),
    /// With the number of outputs of each.
    Fused(Linear, [usize; COUNT]),
}

impl<const COUNT: usize> Projections<COUNT> {
    /// Layers from the hidden state, each with its name and its outputs. As one they are `fused`.
    pub fn new(
        loader: &Loader<'_>,
        layers: [(&str, usize); COUNT],
        fused: &str,
        has_bias: bool,
        config: &Config,
    ) -> Result<Self> {
        let linear =
            |(name, outputs)| loader.at(name).linear(config.hidden_size, outputs, has_bias);
        if config.family != Family::Phi3 {
            return layers.into_iter().map(linear).collect::<Result<_>>().map(Projections::Apart);
        }
        let widths = layers.map(|(_, outputs)| outputs);
        let all = widths.into_iter().fold(0, usize::saturating_add);
        Ok(Projections::Fused(linear((fused, all))?, widths))
    }

    pub fn forward<'t>(&self, x: Value<'t>) -> [Value<'t>; COUNT] {
        match self {
            Projections::Apart(layers) => array::from_fn(|part| layers[part].forward(x)),
            Projections::Fused(layer, widths) => {
                let all = layer.forward(x);
                array::from_fn(|part| {
                    let start: usize = widths[..part].iter().sum();
                    all.slice(-1, start..start + widths[part])
                })
            }
        }
    }
}
