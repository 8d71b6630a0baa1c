//! The inner loop of a matrix product in f32 registers, and the workgroup memory that feeds it.
//!
//! A panel holds some lines of an operand (rows of A, or columns of B) at a few depths k. It is
//! stored k-major, in quads of lines, so a thread reads four lines at one k in one vector load:
//!
//! ```text
//! panel[k][quad] = lines 4 * quad .. 4 * quad + 4, at depth k
//! ```
//!
//! Each k's row is padded by one quad, so that stores down a column fall in different banks.

use crate::shader::{Index, Kind, Memory, QUAD_BYTES, Val, Var, quad_of, splat};

/// A shallow panel has too little work to pay for a loop. A deep one, written out, takes long to
/// compile.
const UNROLLED: usize = 8;

/// A tile of one operand in workgroup (shared) memory.
#[derive(Clone, Copy)]
pub struct Panel<'s> {
    stem: &'static str,
    memory: Memory<'s>,
    /// Its first quad in that memory.
    start: usize,
    lines: usize,
    depth: usize,
    thread: Index<'s>,
}

/// The quads of a panel's lines that one thread multiplies.
#[derive(Clone)]
pub struct PanelQuads<'s> {
    pub panel: Panel<'s>,
    pub quads: Vec<Index<'s>>,
}

impl<'s> PanelQuads<'s> {
    /// The four lines of each quad in turn.
    pub fn lines(&self) -> impl Iterator<Item = Index<'s>> {
        self.quads.iter().flat_map(|&quad| (0..4).map(move |lane| quad * 4 + lane))
    }
}

/// One element of a panel.
struct Cell<'s> {
    k: Index<'s>,
    quad: Index<'s>,
}

/// The quads from one k to the next.
fn stride(lines: usize) -> usize {
    lines / 4 + 1
}

impl<'s> Panel<'s> {
    pub fn new(stem: &'static str, lines: usize, depth: usize, thread: Index<'s>) -> Panel<'s> {
        Panel::of_kind(thread.shader().float_kind(), stem, lines, depth, thread)
    }

    /// The same for elements of any `kind`.
    pub fn of_kind(
        kind: Kind,
        stem: &'static str,
        lines: usize,
        depth: usize,
        thread: Index<'s>,
    ) -> Panel<'s> {
        let memory = thread.shader().shared(stem, kind.wide(4), depth * stride(lines));
        Panel::within(memory, stem, lines, depth, thread)
    }

    /// A panel at the start of `memory`.
    pub fn within(
        memory: Memory<'s>,
        stem: &'static str,
        lines: usize,
        depth: usize,
        thread: Index<'s>,
    ) -> Panel<'s> {
        Panel { stem, memory, start: 0, lines, depth, thread }
    }

    /// A panel of the same depth, which follows this one in its memory.
    pub fn next(self, stem: &'static str, lines: usize) -> Panel<'s> {
        Panel { stem, start: self.start + self.depth * stride(self.lines), lines, ..self }
    }

    pub fn bytes(lines: usize, depth: usize) -> usize {
        QUAD_BYTES * depth * stride(lines)
    }

    pub fn depth(self) -> usize {
        self.depth
    }

    /// The same memory, for fewer lines.
    pub fn narrowed(self, lines: usize) -> Panel<'s> {
        Panel { lines, ..self }
    }

    /// The cells that this thread fills. Neighbouring threads follow the operand's memory, which
    /// runs along k if it `is_k_major`, so that their loads coalesce.
    fn own_cells(self, is_k_major: bool) -> impl Iterator<Item = Cell<'s>> {
        let quads = self.lines / 4;
        let threads = self.thread.bound();
        (0..self.depth * quads / threads).map(move |turn| {
            let cell = self.thread + turn * threads;
            if is_k_major {
                Cell { k: cell % self.depth, quad: cell / self.depth }
            } else {
                Cell { k: cell / quads, quad: cell % quads }
            }
        })
    }

    /// The values of this thread's cells, given the `value` at a line and a depth.
    pub fn fetch(
        self,
        is_k_major: bool,
        value: impl Fn(Index<'s>, Index<'s>) -> Val<'s>,
    ) -> Vec<Val<'s>> {
        let cells = self.own_cells(is_k_major);
        cells.map(|cell| quad_of(|lane| value(cell.quad * 4 + lane, cell.k))).collect()
    }

    /// Stores what [`Panel::fetch`] gave.
    pub fn put(self, is_k_major: bool, fetched: impl IntoIterator<Item = Val<'s>>) {
        for (cell, value) in self.own_cells(is_k_major).zip(fetched) {
            self.set(cell.k, cell.quad, value);
        }
    }

    pub fn get(self, k: Index<'s>, quad: Index<'s>) -> Val<'s> {
        self.memory.read(&self.stem[..1], quad + k * stride(self.lines) + self.start)
    }

    pub fn set(self, k: Index<'s>, quad: Index<'s>, value: Val<'s>) {
        self.memory.store(k * stride(self.lines) + quad + self.start, value);
    }

    /// The sum of `own` over the `count` threads that name the same quad, each with its own `turn`.
    pub fn total(self, turn: Index<'s>, count: usize, quad: Index<'s>, own: Val<'s>) -> Val<'s> {
        self.set(turn, quad, own);
        own.shader.barrier();
        let part = |k: usize| self.memory.read("part", quad + self.start + k * stride(self.lines));
        let parts = (0..count).map(part);
        parts.reduce(|a, b| a + b).unwrap_or(own)
    }

    /// The quads of member `member` of a team of `size`. They are a team apart, so that neighbours
    /// read neighbours.
    pub fn quads(self, member: Index<'s>, size: usize) -> PanelQuads<'s> {
        let quads = (0..self.lines / 4 / size).map(|turn| member + turn * size).collect();
        PanelQuads { panel: self, quads }
    }
}

impl<'s> PanelQuads<'s> {
    /// The quad whose `number` a loop counts.
    pub fn quad(&self, number: Index<'s>) -> Index<'s> {
        self.quads[0] + number * (self.panel.lines / 4 / self.quads.len())
    }

    /// Their floats at one depth.
    pub fn read(&self, k: Index<'s>) -> Vec<Val<'s>> {
        self.quads.iter().map(|&quad| self.panel.get(k, quad).bitcast(Kind::F32)).collect()
    }
}

/// Adds the outer product of `rows` and `columns` at each k to `sums`, which has for each single
/// row a sum for each quad of columns.
pub fn multiply<'s>(sums: &[Var<'s>], rows: &PanelQuads<'s>, columns: &PanelQuads<'s>) {
    multiply_slice(sums, rows, columns, rows.panel.thread.shader().index(0), 1);
}

/// The same at only the k that leave a remainder of `slice` when divided by `slices`.
pub fn multiply_slice<'s>(
    sums: &[Var<'s>],
    rows: &PanelQuads<'s>,
    columns: &PanelQuads<'s>,
    slice: Index<'s>,
    slices: usize,
) {
    let turns = rows.panel.depth / slices;
    slice.shader().repeat_or_unroll("k", turns, turns <= UNROLLED, |turn| {
        let k = turn * slices + slice;
        let row_quads = rows.read(k);
        let column_quads = columns.read(k);
        let row_values = row_quads.iter().flat_map(|quad| quad.lanes());
        for (row, sums) in row_values.zip(sums.chunks(column_quads.len())) {
            for (&column, sum) in column_quads.iter().zip(sums) {
                sum.update(|sum| splat(row).fma(column, sum));
            }
        }
    });
}
