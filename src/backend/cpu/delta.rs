//! The delta rule, with each state in the cache through all its steps. It rounds as the
//! decomposition does.

use super::Simd;
use super::element::Wide;
use super::memory::{Memory, View, carve, carved};
use super::stage::{Crew, Stage};
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::interpreter::order::{BLOCK, LANES};
use gradloom_ir::{DType, Type};

/// All operands are dense f32.
pub struct Recurrence {
    pub operands: [View; 6],
    /// The states, and the rows and columns of each.
    pub shape: [usize; 3],
    pub steps: usize,
    /// Where the outputs go, and where the last state, if they are wanted.
    pub results: [Option<View>; 2],
    pub simd: Simd,
}

impl Recurrence {
    /// Whether a key's sums are in f32, and within one block of the reference's order.
    pub fn suits(keys: &Type) -> bool {
        keys.dtype != DType::F64 && keys.shape[keys.rank() - 1] <= BLOCK
    }

    /// The bytes of a state, and of the lanes of a sum over its rows.
    fn parts(&self) -> [usize; 2] {
        [self.shape[1], LANES].map(|lines| lines * self.shape[2] * size_of::<f32>())
    }

    #[inline(always)]
    fn recur(
        &self,
        operands: [&[f32]; 6],
        [state, lanes]: [&mut [f32]; 2],
        [mut outputs, last]: [Option<&mut [f32]>; 2],
    ) {
        let [queries, keys, values, decays, strengths, first] = operands;
        let [_, rows, columns] = self.shape;
        state.copy_from_slice(first);
        for step in 0..self.steps {
            let [query, key] = [queries, keys].map(|all| &all[step * rows..][..rows]);
            state.iter_mut().for_each(|element| *element *= decays[step]);
            let changes = recall(state, key, lanes);
            for (change, value) in changes.iter_mut().zip(&values[step * columns..]) {
                *change = (value - *change) * strengths[step];
            }
            for (row, key) in state.chunks_mut(columns).zip(key) {
                row.iter_mut()
                    .zip(&*changes)
                    .for_each(|(element, change)| *element += key * change);
            }
            if let Some(outputs) = &mut outputs {
                store(recall(state, query, lanes), &mut outputs[step * columns..][..columns]);
            }
        }
        if let Some(last) = last {
            store(state, last);
        }
    }
}

#[inline(always)]
fn store(values: &[f32], result: &mut [f32]) {
    result.iter_mut().zip(values).for_each(|(element, value)| *element = value.canonical());
}

/// The sum of the state's rows, each times an element of `probe`.
#[inline(always)]
fn recall<'l>(state: &[f32], probe: &[f32], lanes: &'l mut [f32]) -> &'l mut [f32] {
    let columns = lanes.len() / LANES;
    lanes.fill(0.0);
    for (number, (row, factor)) in state.chunks(columns).zip(probe).enumerate() {
        lanes[number % LANES * columns..]
            .iter_mut()
            .zip(row)
            .for_each(|(sum, element)| *sum += element * factor);
    }
    for half in (0..LANES.ilog2()).rev().map(|doublings| columns << doublings) {
        let (lower, upper) = lanes.split_at_mut(half);
        lower.iter_mut().zip(upper).for_each(|(lower, upper)| *lower += *upper);
    }
    &mut lanes[..columns]
}

impl Stage for Recurrence {
    fn scratch_bytes(&self) -> usize {
        carved(&self.parts())
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        crew.share(self.shape[0], &|batch, scratch| {
            let own = |view: &View| {
                let length = view.layout.elements() / self.shape[0];
                batch * length..(batch + 1) * length
            };
            let operands =
                self.operands.each_ref().map(|view| cast_slice(memory.slice(view, own(view))));
            let results = self.results.each_ref().map(|view| {
                let view = view.as_ref()?;
                // SAFETY: each task has a batch of its own, and the two results lie apart.
                Some(cast_slice_mut(unsafe { memory.slice_mut(view, own(view)) }))
            });
            self.simd.run(
                #[inline(always)]
                || self.recur(operands, carve(scratch, self.parts()).map(cast_slice_mut), results),
            );
        });
    }
}
