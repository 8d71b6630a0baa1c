//! The streamed operands' way from memory, through registers, into workgroup memory.
//!
//! The threads load each block into registers while the subgroups multiply the one before it. An
//! operand that is both a factor and summed is loaded once, and stored twice with different scales.
//!
//! ```text
//! load the first block
//! for each block:
//!     barrier; store the factors and the summed operands; barrier; load the next block
//!     the products with the factors; the products with the summed operands
//! ```
//!
//! Where they take turns in one memory, the summed operands are stored between the two products.
//!
//! The loads are under the test for a next block, and not only to spare the last ones. NVIDIA's
//! driver moves an unconditional load down to its first use, past any barrier, so that the thread
//! waits for it there.

use super::columns::ColumnMaxima;
use super::copying::Copying;
use super::scales::{Scales, factor_into_f16, power_above};
use super::shared_block::{BlockLayout, SharedBlock, Use};
use super::tiling::SubgroupTiling;
use crate::evaluate::Evaluator;
use crate::families::flash::operand::Operand;
use crate::families::flash::problem::Problem;
use crate::families::flash::scores::Recalled;
use crate::families::halves::F16_QUAD_BYTES;
use crate::shader::{F32, Index, Kind, Memory, Place, Val, Var, pack, quad_of};
use gradloom_ir::DType;

/// The numbers in a [`Recalled`].
const RECALLED: usize = 3;

pub struct Stream<'a, 's> {
    values: &'a Evaluator<'s>,
    problem: &'a Problem,
    tiling: SubgroupTiling,
    batch: Index<'s>,
    /// In the order of [`BlockLayout::all`].
    pub blocks: Vec<SharedBlock<'s>>,
    loaders: Vec<Loader<'s>>,
    /// Lists with an f32 for each row of the block: each factor's powers, and then what is recalled
    /// of each query, if the queries are streamed.
    row_values: Memory<'s>,
    /// The row of which this thread copies what is recalled,
    recalled_row: Index<'s>,
    /// and those numbers in the next block.
    next_recalled: Vec<Var<'s>>,
}

/// One thread's part in copying one operand.
struct Loader<'s> {
    operand: Operand,
    copying: Copying<'s>,
    rows: Vec<Index<'s>>,
    /// Its quads of each of those rows in the next block.
    next: Vec<Vec<Var<'s>>>,
    /// What multiplies each of its quads, if the operand is summed.
    feature_factors: Vec<Val<'s>>,
}

impl<'a, 's> Stream<'a, 's> {
    /// Declares the workgroup memory, and loads the block from the streamed row `first_row`.
    pub fn new(
        values: &'a Evaluator<'s>,
        problems: &'a [Problem],
        tiling: SubgroupTiling,
        [batch, thread, first_row]: [Index<'s>; 3],
    ) -> Self {
        let shader = values.shader;
        let problem = &problems[0];
        let layouts = BlockLayout::all(problems, tiling);
        let memory =
            shader.shared("shared_blocks", Kind::F16.wide(4), BlockLayout::quads(&layouts));
        let mut stream = Stream {
            values,
            problem,
            tiling,
            batch,
            blocks: layouts.iter().map(|&layout| SharedBlock { layout, shader, memory }).collect(),
            loaders: Vec::new(),
            row_values: shader.shared("row_values", F32, lists(problem) * tiling.block_rows()),
            recalled_row: thread % tiling.block_rows(),
            next_recalled: Vec::new(),
        };
        shader.comment("Load the first block into registers.");
        for BlockLayout { operand, .. } in layouts {
            if stream.loaders.iter().all(|loader| loader.operand != operand) {
                let loader = stream.loader(operand, thread, first_row);
                stream.loaders.push(loader);
            }
        }
        let recalled = stream.load_recalled(first_row).into_iter();
        stream.next_recalled = recalled.map(|value| shader.var("next", value)).collect();
        stream
    }

    /// The workgroup memory of a stream.
    pub fn bytes(problems: &[Problem], tiling: SubgroupTiling) -> usize {
        F16_QUAD_BYTES * BlockLayout::quads(&BlockLayout::all(problems, tiling))
            + DType::F32.size() * lists(&problems[0]) * tiling.block_rows()
    }

    /// Gives a summed operand its scales. That must come before the first block is stored.
    pub fn scale_features(
        &mut self,
        operand: Operand,
        maxima: ColumnMaxima<'s>,
        scales: &Scales<'s>,
    ) {
        let shader = self.values.shader;
        for loader in self.loaders.iter_mut().filter(|loader| loader.operand == operand) {
            let factors = |&quad: &Index<'s>| {
                let maxima = maxima.quad(quad);
                maxima.lanes().into_iter().for_each(|greatest| scales.note(greatest));
                let factors = quad_of(|lane| factor_into_f16(power_above(maxima.lane(lane))));
                shader.define("feature_factors", factors)
            };
            loader.feature_factors = loader.copying.quads.iter().map(factors).collect();
        }
    }

    /// Makes the factors of the block in the registers ready. `next` is the next block's first row.
    pub fn bring_factors(&self, next: Place<'s>, scales: &Scales<'s>) {
        let shader = self.values.shader;
        let summed_come_later = self.summed_come_later();
        shader.comment("Scale the loaded block to f16, and store it in workgroup memory.");
        shader.barrier();
        self.store_factors(scales);
        if !summed_come_later {
            self.store_summed();
        }
        shader.barrier();
        shader.comment("Load the next block, while the products of this one run.");
        shader.when(next.inside, || {
            self.fetch(next.at, |operand| !(summed_come_later && self.is_summed(operand)));
            for (var, value) in self.next_recalled.iter().zip(self.load_recalled(next.at)) {
                var.set(value);
            }
        });
    }

    /// Makes the summed operands ready, after the products with the factors.
    pub fn bring_summed(&self, next: Place<'s>) {
        if self.summed_come_later() {
            let shader = self.values.shader;
            shader
                .comment("Store what is summed in place of the factors, and load its next block.");
            shader.barrier();
            self.store_summed();
            shader.barrier();
            shader.when(next.inside, || self.fetch(next.at, |operand| self.is_summed(operand)));
        }
    }

    /// The powers of a quad of the block's rows, in the factor `number`.
    pub fn row_powers(&self, number: usize, quad: Index<'s>) -> Val<'s> {
        quad_of(|lane| self.row_values.read("power", self.in_list(number, quad * 4 + lane)))
    }

    /// What is recalled of a row of the block, if the queries are streamed.
    pub fn recalled(&self, row: Index<'s>) -> Recalled<'s> {
        let first = self.problem.factors().count();
        let read = |stem, list| self.row_values.read(stem, self.in_list(first + list, row));
        Recalled {
            row_max: read("row_max", 0),
            inverse_sum: read("inverse_sum", 1),
            overlap: read("overlap", 2),
        }
    }

    fn summed_come_later(&self) -> bool {
        self.tiling.takes_turns && self.used_as(Use::Summed).next().is_some()
    }

    fn is_summed(&self, operand: Operand) -> bool {
        self.used_as(Use::Summed).any(|(block, _)| block.layout.operand == operand)
    }

    /// The blocks with one use, each with its operand's loader.
    fn used_as(&self, wanted: Use) -> impl Iterator<Item = (SharedBlock<'s>, &Loader<'s>)> {
        let blocks = self.blocks.iter().filter(move |block| block.layout.used_as == wanted);
        blocks.filter_map(|&block| {
            Some((block, self.loaders.iter().find(|own| own.operand == block.layout.operand)?))
        })
    }

    fn loader(&self, operand: Operand, thread: Index<'s>, first_row: Index<'s>) -> Loader<'s> {
        let tiling = self.tiling;
        let copying = Copying::new(thread, tiling.padded_width(operand), tiling.units.subgroup);
        let rows = copying.rows(tiling.block_rows());
        let mut loader =
            Loader { operand, copying, rows, next: Vec::new(), feature_factors: Vec::new() };
        let declare = |quads: Vec<Val<'s>>| {
            quads.into_iter().map(|quad| self.values.shader.var("next", quad)).collect()
        };
        loader.next = self.load(&loader, first_row).into_iter().map(declare).collect();
        loader
    }

    /// A loader's quads of the block from `first_row`. F16s stay so, as widening them here would
    /// wait for the loads.
    fn load(&self, loader: &Loader<'s>, first_row: Index<'s>) -> Vec<Vec<Val<'s>>> {
        let kind = if loader.operand.dtype == DType::F16 { Kind::F16 } else { Kind::F32 };
        let load_row = |&row: &Index<'s>| {
            let quads =
                loader.copying.load(self.values, loader.operand, self.batch, first_row + row);
            quads.iter().map(|lanes| pack(lanes.map(|lane| lane.convert(kind)))).collect()
        };
        loader.rows.iter().map(load_row).collect()
    }

    fn load_recalled(&self, first_row: Index<'s>) -> Vec<Val<'s>> {
        if self.problem.queries_are_resident() {
            return Vec::new();
        }
        let query = first_row + self.recalled_row;
        let Recalled { row_max, inverse_sum, overlap } =
            Recalled::load(self.values, self.problem, self.batch, query);
        vec![row_max, inverse_sum, overlap]
    }

    fn fetch(&self, first_row: Index<'s>, is_due: impl Fn(Operand) -> bool) {
        for loader in self.loaders.iter().filter(|loader| is_due(loader.operand)) {
            let loaded = self.load(loader, first_row).into_iter().flatten();
            loader.next.iter().flatten().zip(loaded).for_each(|(next, quad)| next.set(quad));
        }
    }

    fn store_factors(&self, scales: &Scales<'s>) {
        let shader = self.values.shader;
        for (number, (block, loader)) in self.used_as(Use::Factor).enumerate() {
            let team = &loader.copying.team;
            for (row, quads) in loader.loaded() {
                let power = scales.row_power(team, &quads);
                let store_power = || self.row_values.store(self.in_list(number, row), power);
                shader.when(team.member().is_zero(), store_power);
                for (&at, quad) in loader.copying.quads.iter().zip(quads) {
                    block.store(row, at, quad * factor_into_f16(power));
                }
            }
        }
        for (list, next) in (self.problem.factors().count()..).zip(&self.next_recalled) {
            self.row_values.store(self.in_list(list, self.recalled_row), next.get());
        }
    }

    fn store_summed(&self) {
        for (block, loader) in self.used_as(Use::Summed) {
            for (row, quads) in loader.loaded() {
                let scaled = quads.into_iter().zip(&loader.feature_factors);
                for (&at, (quad, &factors)) in loader.copying.quads.iter().zip(scaled) {
                    block.store(row, at, quad * factors);
                }
            }
        }
    }

    fn in_list(&self, list: usize, row: Index<'s>) -> Index<'s> {
        row + list * self.tiling.block_rows()
    }
}

impl<'s> Loader<'s> {
    /// Each of its rows, with the quads that it has loaded, in f32.
    fn loaded(&self) -> impl Iterator<Item = (Index<'s>, Vec<Val<'s>>)> {
        let widened =
            |next: &Vec<Var<'s>>| next.iter().map(|quad| quad.get().convert(Kind::F32)).collect();
        self.rows.iter().copied().zip(self.next.iter().map(widened))
    }
}

/// The lists in [`Stream::row_values`].
fn lists(problem: &Problem) -> usize {
    problem.factors().count() + if problem.queries_are_resident() { 0 } else { RECALLED }
}
