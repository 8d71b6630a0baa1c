//! One operand's way from memory, through registers and workgroup memory, into fragments.
//!
//! All threads of the workgroup load a step together, each a few quads. A thread keeps its quads of
//! the next step in registers while the subgroups multiply the present one.

use super::prepass::Prepared;
use super::tiling::{FragmentTiling, Prepass, SharedLayout};
use crate::evaluate::Evaluator;
use crate::families::halves;
use crate::families::matmul::grid::WorkgroupTile;
use crate::families::matmul::product::{Factor, Operand};
use crate::shader::{Index, Kind, Lanes, Memory, Role, Ty, Val, Var, quad_of};

pub struct TileLoader<'a, 's> {
    values: &'a Evaluator<'s>,
    pub operand: &'a Operand,
    prepared: Option<&'a Prepared<'a>>,
    tile: &'a WorkgroupTile<'s>,
    tiling: FragmentTiling,
    layout: SharedLayout,
    thread: Index<'s>,
    memory: Memory<'s>,
    /// This thread's quads of the next step.
    next: Vec<Var<'s>>,
    /// If scales are guessed, the greatest magnitude that this thread has seen in each of its
    /// [`TileLoader::lines`].
    pub greatest: Option<Lanes<'s>>,
}

/// A quad that a thread moves, by its place in workgroup memory.
#[derive(Clone, Copy)]
struct Share<'s> {
    row: Index<'s>,
    quad: Index<'s>,
}

/// The f16 halves of each of a thread's quads of one step.
pub struct Encoded<'s>(Vec<Vec<Val<'s>>>);

impl<'a, 's> TileLoader<'a, 's> {
    /// Declares the operand's workgroup memory, and loads the first step into registers.
    pub fn new(
        values: &'a Evaluator<'s>,
        operand: &'a Operand,
        prepared: Option<&'a Prepared<'a>>,
        tiling: FragmentTiling,
        tile: &'a WorkgroupTile<'s>,
        thread: Index<'s>,
    ) -> TileLoader<'a, 's> {
        let shader = values.shader;
        let layout = tiling.shared_layout(operand);
        let name = operand.factor.lines_name();
        let mut loader = TileLoader {
            values,
            operand,
            prepared,
            tile,
            tiling,
            layout,
            thread,
            memory: shader.shared(name, Kind::F16.wide(4), layout.rows * layout.stride),
            next: Vec::new(),
            greatest: None,
        };
        loader.next = loader.quads(shader.index(0)).map(|quad| shader.var("next", quad)).collect();
        let zeros = vec![shader.float(0.0); loader.lines().len()];
        let guesses_scales = tiling.is_scaled() && tiling.prepass == Prepass::None;
        loader.greatest = guesses_scales.then(|| shader.vars("greatest", &zeros));
        loader
    }

    /// The quads that this thread moves. Neighbouring threads take neighbouring quads of a row.
    ///
    /// Of packed weights, a thread takes consecutive rows, which share their words and their
    /// scales.
    fn shares(&self) -> impl Iterator<Item = Share<'s>> {
        let SharedLayout { rows, quads, .. } = self.layout;
        let threads = self.tiling.threads();
        let turns = rows * quads / threads;
        (0..turns).map(move |turn| {
            let number = self.thread + turn * threads;
            let row = match self.operand.is_packed && !self.layout.is_k_major {
                true => self.thread / quads * turns + turn,
                false => halves::spread_over_banks(number / quads, quads),
            };
            Share { row, quad: number % quads }
        })
    }

    /// The lines of the tile that this thread moves parts of.
    pub fn lines(&self) -> Vec<Index<'s>> {
        if self.layout.is_k_major {
            return self.shares().map(|share| share.row).collect();
        }
        // All its quads lie in one column of workgroup memory, and so in the same four lines.
        let lines_of = |share: Share<'s>| (0..4).map(move |lane| share.quad * 4 + lane);
        self.shares().take(1).flat_map(lines_of).collect()
    }

    /// This thread's quads of a step, from the operand or from its converted copy.
    fn quads(&self, step: Index<'s>) -> impl Iterator<Item = Val<'s>> {
        self.shares().map(move |share| {
            let converted = self.prepared.and_then(|prepared| {
                prepared.converted_quad(self.tile, self.operand, step, share.row, share.quad)
            });
            converted
                .unwrap_or_else(|| quad_of(|lane| self.element(step, share, lane)))
                .hint("quad")
        })
    }

    fn element(&self, step: Index<'s>, share: Share<'s>, lane: usize) -> Val<'s> {
        let column = share.quad * 4 + lane;
        let (line, k) =
            if self.layout.is_k_major { (share.row, column) } else { (column, share.row) };
        let at = self.tile.element(self.operand, line, step * self.tiling.step_depth() + k);
        let value = self.operand.value(self.values, at);
        if self.tiling.is_scaled() { value } else { value.convert(Kind::F16) }
    }

    /// Loads a step into this thread's registers.
    pub fn fetch(&self, step: Index<'s>) {
        for (next, quad) in self.next.iter().zip(self.quads(step)) {
            next.set(quad);
        }
    }

    /// Raises [`TileLoader::greatest`] to the magnitudes of the step in the registers.
    pub fn measure(&self) {
        let Some(greatest) = &self.greatest else { return };
        let quads = Vec::from_iter(self.next.iter().map(Var::get));
        greatest.update(|line, old| {
            let values = if self.layout.is_k_major {
                quads[line].lanes()
            } else {
                quads.iter().map(|quad| quad.lane(line)).collect()
            };
            values.into_iter().fold(old, |most, value| most.max(value.abs()).hint("greatest"))
        });
    }

    /// The step in the registers as f16 halves, with each line scaled by its multiplier.
    pub fn encode(&self, multipliers: Option<&[Val<'s>]>) -> Encoded<'s> {
        self.measure();
        let encode = |(turn, next): (usize, &Var<'s>)| {
            let scaled = match multipliers {
                None => next.get(),
                Some(multipliers) if self.layout.is_k_major => next.get() * multipliers[turn],
                Some(multipliers) => next.get() * quad_of(|lane| multipliers[lane]),
            };
            let halves = halves::split(scaled, self.tiling.halves(self.operand));
            halves.into_iter().map(|half| half.shader.define("half", half)).collect()
        };
        Encoded(self.next.iter().enumerate().map(encode).collect())
    }

    /// Stores a step in workgroup memory.
    pub fn store(&self, Encoded(quads): Encoded<'s>) {
        for (share, halves) in self.shares().zip(quads) {
            for (half, value) in halves.into_iter().enumerate() {
                self.memory.store(self.offset(half, share.row, share.quad), value);
            }
        }
    }

    /// One half of a fragment, from workgroup memory. `line` and `k` count fragments.
    pub fn fragment(&self, line: Index<'s>, k: usize, half: usize) -> Val<'s> {
        let side = self.tiling.units.side;
        let k = self.values.shader.index(k);
        let (row, column) = if self.layout.is_k_major { (line, k) } else { (k, line) };
        let at = self.offset(half, row * side, column * (side / 4));
        // A fragment of A has a row for each line, and one of B a row for each k.
        let (name, role, is_row_major) = match self.operand.factor {
            Factor::A => ("a", Role::A, self.layout.is_k_major),
            Factor::B => ("b", Role::B, !self.layout.is_k_major),
        };
        let ty = Ty::Matrix(Kind::F16, side, role);
        self.memory.read_matrix(name, ty, at, self.layout.stride, is_row_major)
    }

    fn offset(&self, half: usize, row: Index<'s>, quad: Index<'s>) -> Index<'s> {
        row * self.layout.stride + half * self.layout.quads + quad
    }
}
