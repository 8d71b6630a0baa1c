//! Taking a dot's sums again without their padding, where they have come out NaN. See [`Band`].
//!
//! ```text
//! if any of the thread's sums is NaN:
//!     for each of them that is: add up its terms that are in all bands, straight from memory
//! ```
//!
//! Every family passes its sums through here on the way to the epilogue. Finite ones cost one
//! addition each. Drivers inline every function, so one loop serves all of the sums.

use super::Evaluator;
use crate::shader::{BOOL, Index, Place, Strided, Val};
use gradloom_ir::{Band, Contraction, Id, Op, strides};

/// The terms that are added up from zero, which bounds the rounding error. A sum that is NaN after
/// one run skips the others, so a training run that has diverged stays quick.
const RUN: usize = 32;

fn is_nan(x: Val<'_>) -> Val<'_> {
    x.shader.library("is_nan", BOOL, &[x])
}

impl<'s> Evaluator<'s> {
    /// The `sums` of an anchor at `places`, but for any NaN that padding has caused.
    pub(super) fn within_bands(
        &self,
        anchor: Id,
        places: &[Place<'s>],
        sums: &[Val<'s>],
    ) -> Vec<Val<'s>> {
        let contraction = match &self.graph[anchor].op {
            Op::Dot(contraction) if !contraction.bands.is_empty() => contraction,
            _ => return sums.into(),
        };
        let shader = self.shader;
        shader.comment("A sum that is NaN may have multiplied padding, so take it again without.");
        let quads = sums[..places.len()].chunks(4).map(|quad| shader.vars("sums", quad));
        let quads = Vec::from_iter(quads);
        let current = || Vec::from_iter(quads.iter().flat_map(|quad| quad.get()));
        let all = current().into_iter().reduce(|a, b| a + b).expect("there is a place");

        let take_again = |turn: Index<'s>| {
            let is_turn = |lane: usize| turn.within(lane, 1).inside;
            let own = |values: Vec<Val<'s>>| {
                (1..values.len()).fold(values[0], |own, at| is_turn(at).select(values[at], own))
            };
            shader.when(is_nan(own(current())), || {
                let element = own(places.iter().map(|place| place.at.val()).collect());
                let elements = self.graph[anchor].ty.elements();
                let element = shader.define("element", element).assume_below(elements);
                let sum = self.fork().sum_in_bands(anchor, contraction, element);
                for (number, quad) in quads.iter().enumerate() {
                    quad.update(|lane, old| is_turn(number * 4 + lane).select(sum, old));
                }
            });
        };
        shader.uncounted(|| {
            shader.rarely(is_nan(all), || shader.repeat("turn", places.len(), take_again))
        });
        current()
    }

    /// One element of `dot`. It is NaN if the driver has ended the loops early.
    fn sum_in_bands(&self, dot: Id, contraction: &Contraction, element: Index<'s>) -> Val<'s> {
        let shader = self.shader;
        let args = &self.graph[dot].args;
        let space = contraction.space(&self.graph[args[0]].ty, &self.graph[args[1]].ty).shape;
        let rank = contraction.rank;
        let depth: usize = space[rank..].iter().product();
        // The sum of each label's position times its `step`.
        let offset = |term: Index<'s>, step: &dyn Fn(usize) -> usize| {
            let axis = |label: usize| (space[label], step(label));
            Strided::new((0..rank).map(axis)).offset(element)
                + Strided::new((rank..space.len()).map(axis)).offset(term)
        };
        let holds = |term, band: &Band| {
            let position = offset(term, &|label| {
                usize::from(label == band.window) + usize::from(label == band.tap) * band.dilation
            });
            position.within(band.start, band.end - band.start).inside
        };
        let factor = |term, side: usize| {
            let labels = [&contraction.lhs, &contraction.rhs][side];
            let steps = strides(&self.graph[args[side]].ty.shape);
            let step = |label| labels.iter().position(|&own| own == label).map_or(0, |a| steps[a]);
            self.widened(args[side], offset(term, &step))
        };

        let (runs, run_length) = (depth.div_ceil(RUN), depth.min(RUN));
        let total = shader.var("total", shader.float(0.0));
        let trips = shader.var("trips", shader.word(0));
        shader.repeat("run", runs, |run| {
            shader.when(!is_nan(total.get()), || {
                let sum = shader.var("sum", shader.float(0.0));
                shader.repeat("k", run_length, |k| {
                    let Place { at: term, inside } = (run * RUN + k).clamped(depth);
                    let bands = contraction.bands.iter();
                    let is_real = bands.fold(inside, |all, band| all & holds(term, band));
                    shader.when(is_real, || {
                        sum.update(|sum| factor(term, 0).fma(factor(term, 1), sum))
                    });
                    trips.update(|trips| trips + shader.word(1));
                });
                total.update(|total| total + sum.get());
            });
        });
        let is_whole = trips.get().compare("==", shader.word((runs * run_length) as u32));
        shader.define("real_sum", is_whole.select(total.get(), shader.float(f32::NAN)))
    }
}
