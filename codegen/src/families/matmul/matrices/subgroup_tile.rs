//! The fragments of C that one subgroup (warp) sums: the main loop, and the way out to the
//! epilogue.

use super::loader::TileLoader;
use super::scales::LineScales;
use super::tiling::{FragmentTiling, Prepass};
use crate::evaluate::Evaluator;
use crate::families::halves;
use crate::families::matmul::grid::{EPILOGUE_QUADS, QuadOffset, TileGrid, WorkgroupTile};
use crate::families::matmul::runs::{Steps, sum_in_runs};
use crate::shader::{Index, Kind, Role, Ty, VEC4, Val, Var};
use crate::work::MatrixUnits;
use std::ops::Range;

pub struct SubgroupTile<'a, 's> {
    tiling: FragmentTiling,
    thread: Index<'s>,
    /// Where it starts in the workgroup's tile, counted in fragments.
    first_row: Index<'s>,
    first_column: Index<'s>,
    /// Its accumulator fragments, row by row.
    sums: Vec<Var<'s>>,
    /// A's and then B's.
    loaders: &'a [TileLoader<'a, 's>; 2],
    /// A fragment of zeros.
    zero: Val<'s>,
}

impl<'a, 's> SubgroupTile<'a, 's> {
    pub fn new(
        tiling: FragmentTiling,
        thread: Index<'s>,
        loaders: &'a [TileLoader<'a, 's>; 2],
    ) -> SubgroupTile<'a, 's> {
        let shader = thread.shader();
        let shape = tiling.shape;
        let subgroup = (thread / tiling.units.subgroup).hint("subgroup");
        let first_row = subgroup / shape.subgroups.columns * shape.fragments.rows;
        let first_column = subgroup % shape.subgroups.columns * shape.fragments.columns;
        let zero = shader.construct(Ty::Matrix(Kind::F32, tiling.units.side, Role::C), &[]);
        let sums = (0..shape.fragments.area()).map(|_| shader.var("sum", zero)).collect();
        SubgroupTile { tiling, thread, first_row, first_column, sums, loaders, zero }
    }

    /// The main loop, over `steps` of which the loaders hold the first in registers.
    ///
    /// One trip loads the next step, multiplies the present one, and stores the next. If the store
    /// were left to the following trip, a driver would issue the loads too late to hide their
    /// latency. The last trip loads its own step again, which spares a branch.
    pub fn accumulate(&self, steps: Steps, scales: Option<&LineScales<'s>>) {
        let shader = self.zero.shader;
        shader.comment("Store the first step in workgroup memory, as f16.");
        // Converted operands are scaled already.
        let scales = scales.filter(|_| self.tiling.prepass != Prepass::Convert);
        let multipliers = self.loaders.each_ref().map(|loader| Some(scales?.multipliers(loader)));
        let encode = || {
            let each = self.loaders.iter().zip(&multipliers);
            Vec::from_iter(each.map(|(loader, multipliers)| loader.encode(multipliers.as_deref())))
        };
        let store = |encoded: Vec<_>| {
            self.loaders.iter().zip(encoded).for_each(|(loader, step)| loader.store(step))
        };
        self.sums.iter().for_each(|sum| sum.set(self.zero));
        store(encode());

        // Runs of one step need no second set of sums; see `multiply`.
        let run_steps = self.tiling.run_steps.filter(|&steps| steps > 1).unwrap_or(usize::MAX);
        let copies = self.tiling.step_copies(steps.count.nominal());
        sum_in_runs(&self.sums, self.zero, steps, run_steps, copies, |step| {
            shader.barrier();
            if !steps.are_several() {
                return self.multiply();
            }
            shader.comment("Load the next step into registers.");
            for loader in self.loaders {
                loader.fetch((step + 1).clamped(steps.count).at);
            }
            self.multiply();
            shader.comment("Encode the next step, and store it once all have read this one.");
            let next = encode();
            shader.barrier();
            store(next);
        });
    }

    /// Adds the products of the step that is in workgroup memory.
    fn multiply(&self) {
        self.zero.shader.comment("Multiply this step's fragments.");
        let [a, b] = self.loaders;
        let shape = self.tiling.shape;
        // In a run of one step, the step's products start from zero and join the sum by an
        // ordinary addition, which rounds better than the matrix unit's.
        let adds_outside = self.tiling.run_steps == Some(1);
        let depth_at_once = if adds_outside { shape.step_fragments } else { 1 };
        for first_k in (0..shape.step_fragments).step_by(depth_at_once) {
            let depths = first_k..first_k + depth_at_once;
            let column = |number| self.fragments(b, self.first_column + number, depths.clone());
            let columns = Vec::from_iter((0..shape.fragments.columns).map(column));
            for (number, sums) in self.sums.chunks(shape.fragments.columns).enumerate() {
                let row = self.fragments(a, self.first_row + number, depths.clone());
                for (sum, column) in sums.iter().zip(&columns) {
                    let pairs = row.iter().zip(column).flat_map(|(a, b)| halves::pairs(a, b));
                    sum.update(|sum| match adds_outside {
                        true => sum + pairs.fold(self.zero, halves::multiply_add),
                        false => pairs.fold(sum, halves::multiply_add),
                    });
                }
            }
        }
    }

    /// Reads one line of an operand's fragments: for each of `depths`, its halves.
    fn fragments(
        &self,
        loader: &TileLoader<'_, 's>,
        line: Index<'s>,
        depths: Range<usize>,
    ) -> Vec<Vec<Val<'s>>> {
        let halves = |k| {
            (0..self.tiling.halves(loader.operand))
                .map(|half| loader.fragment(line, k, half))
                .collect()
        };
        depths.map(halves).collect()
    }

    /// Runs the epilogue.
    ///
    /// WGSL gives no access to a fragment's elements. So the subgroup stores each fragment in
    /// workgroup memory of its own, from which every thread reads a few quads.
    pub fn finish(
        &self,
        values: &Evaluator<'s>,
        grid: &TileGrid<'_>,
        tile: &WorkgroupTile<'s>,
        scales: Option<&LineScales<'s>>,
    ) {
        let shader = values.shader;
        let MatrixUnits { side, subgroup } = self.tiling.units;
        let columns = self.tiling.shape.fragments.columns;
        let row_quads = side / 4;
        let fragment_quads = side * row_quads;
        // A call of the epilogue takes two or three neighbouring fragments, if it can.
        let fits = |&count: &usize| {
            columns.is_multiple_of(count)
                && count * fragment_quads / subgroup <= EPILOGUE_QUADS.len()
        };
        let at_once = [2, 3].into_iter().find(fits).unwrap_or(1);
        // The subgroup reads a few whole rows at a time, so a thread's quads lie so many rows
        // apart.
        let row_offsets = || (0..side).step_by(subgroup / row_quads);
        let offsets = Vec::from_iter((0..at_once).flat_map(|fragment| {
            row_offsets().map(move |rows| QuadOffset { rows, quads: fragment * row_quads })
        }));
        let epilogue = grid.epilogue(values, &offsets);
        let subgroups = self.tiling.shape.subgroups.area();
        let results = shader.shared("results", VEC4, subgroups * fragment_quads);
        let start = self.thread / subgroup * fragment_quads;
        let in_subgroup = (self.thread % subgroup).hint("in_subgroup");

        shader.comment("Pass the fragments through workgroup memory to the epilogue.");
        // This is a loop so that the epilogue's code is there once.
        shader.repeat("turn", self.sums.len() / at_once, |turn| {
            let mut quads = Vec::new();
            for fragment in 0..at_once {
                // Fragments cannot be indexed either, so each turn picks its own by a test.
                for (own_turn, sum) in self.sums.iter().skip(fragment).step_by(at_once).enumerate()
                {
                    let is_due = turn.within(own_turn, 1).inside;
                    shader.when(is_due, || results.store_matrix(start, row_quads, sum.get()));
                }
                shader.subgroup_barrier();
                let read = |rows| results.read("sums", start + in_subgroup + rows * row_quads);
                quads.extend(row_offsets().map(read));
                shader.subgroup_barrier();
            }
            let row = (self.first_row + turn * at_once / columns) * side + in_subgroup / row_quads;
            let quad = (self.first_column + turn * at_once % columns) * row_quads
                + in_subgroup % row_quads;
            if let Some(scales) = scales {
                for (sums, offset) in quads.iter_mut().zip(&offsets) {
                    *sums = scales.undo(*sums, row + offset.rows, quad + offset.quads);
                }
            }
            tile.finish(epilogue, row, quad, &quads);
        });
    }
}
