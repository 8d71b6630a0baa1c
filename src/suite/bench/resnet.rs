//! ResNet-18 (He et al., 2016) at inference, from `nn`'s layers with seeded parameters.

use super::rows::{self, Work, Workload};
use crate::DType::F32;
use crate::nn::{BatchNorm, Convolution, Linear, Weights};
use crate::suite::Outcome;
use crate::{Conv, Pool, Tensor, Value};

const CLASSES: usize = 1000;

/// The size is the number of images, their side, and the channels of the first stage.
pub fn workload(size: &[usize]) -> Outcome<Workload> {
    let [images, side, channels] = size.try_into()?;
    let weights = Weights::seeded(0);
    let mut number = 0;
    let mut unit = |inputs, outputs, side, stride| {
        number += 1;
        Unit::new(&weights.at(number), [inputs, outputs], side, stride, number)
    };
    let stem = unit(3, channels, 7, 2)?;
    let mut blocks = Vec::new();
    let mut inputs = channels;
    for outputs in [1, 1, 2, 2, 4, 4, 8, 8].map(|factor| factor * channels) {
        let stride = outputs / inputs;
        let shortcut = (stride > 1).then(|| unit(inputs, outputs, 1, stride)).transpose()?;
        blocks.push((unit(inputs, outputs, 3, stride)?, unit(outputs, outputs, 3, 1)?, shortcut));
        inputs = outputs;
    }
    let head = Linear::new(&weights.at("head"), inputs, CLASSES)?;

    rows::workload(
        |_| Work::Items(images, "images/s"),
        |t| {
            let x = stem.forward(t.input("images", F32, [images, 3, side, side])).relu();
            let mut x = x.max_pool(Pool::new([3, 3]).stride([2]).padding([1]));
            for (first, second, shortcut) in &blocks {
                let skipped = shortcut.as_ref().map_or(x, |shortcut| shortcut.forward(x));
                x = (second.forward(first.forward(x).relu()) + skipped).relu();
            }
            head.forward(x.mean([2, 3]))
        },
    )
}

/// A convolution and its batch norm.
struct Unit {
    convolution: Convolution,
    norm: BatchNorm,
}

impl Unit {
    fn new(
        weights: &Weights,
        [inputs, outputs]: [usize; 2],
        side: usize,
        stride: usize,
        seed: u64,
    ) -> Outcome<Unit> {
        let options = Conv::new().stride([stride]).padding([side / 2]);
        let convolution =
            Convolution::without_bias(&weights.at("filters"), inputs, outputs, [side; 2], options)?;
        let weights = weights.at("norm");
        let norm = BatchNorm::new(&weights, outputs)?;
        // A new batch norm changes nothing, and so would hide a mistake from the row's check.
        for (name, part) in ["running_mean", "running_var", "weight", "bias"].into_iter().zip(0..) {
            weights.get(name)?.set(Tensor::uniform([outputs], 0.5..1.5, 4 * seed + part)?)?;
        }
        Ok(Unit { convolution, norm })
    }

    fn forward<'t>(&self, x: Value<'t>) -> Value<'t> {
        self.norm.forward(self.convolution.forward(x))
    }
}
