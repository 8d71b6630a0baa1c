//! The way between a subgroup's threads and its fragments.
//!
//! A shader reaches a fragment's elements only by storing or loading the whole fragment. So each
//! subgroup has one fragment's worth of workgroup memory for each direction, and needs only
//! subgroup barriers to use it.
//!
//! Among the threads, a team has a few neighbouring rows of a fragment, and each member has one
//! quad of each. With 16x16 fragments and 32 threads, thread `t` has quad `t % 4` of the rows
//! `t / 4 * 2` and `t / 4 * 2 + 1`.

use super::tiling::SubgroupTiling;
use crate::families::halves::{self, F16_QUAD_BYTES};
use crate::families::team::Team;
use crate::shader::{Index, Kind, Memory, QUAD_BYTES, Role, Ty, VEC4, Val, Var};
use crate::work::MatrixUnits;

/// A thread's share of one row: a quad from each fragment that the row runs through.
pub type RowQuads<'s> = Vec<Val<'s>>;
/// One fragment's height of a left operand: the f16 halves of each fragment along the summed axis.
pub type LeftFragments<'s> = Vec<Vec<Val<'s>>>;

pub struct FragmentExchange<'s> {
    /// The threads that share a row.
    pub team: Team<'s>,
    side: usize,
    is_emulated: bool,
    /// This thread's rows in each fragment.
    pub rows: Vec<Index<'s>>,
    /// The first row of this subgroup's part of both memories.
    first_row: Index<'s>,
    /// F32 sums, on their way from a fragment to the threads.
    to_threads: Memory<'s>,
    /// F16 halves, on their way from the threads to fragments.
    to_fragments: Memory<'s>,
    strides: RowStrides,
}

/// The quads from one row to the next, in each memory.
#[derive(Clone, Copy)]
struct RowStrides {
    to_threads: usize,
    to_fragments: usize,
}

impl RowStrides {
    fn of(tiling: SubgroupTiling) -> RowStrides {
        let row_quads = tiling.units.side / 4;
        RowStrides {
            to_threads: halves::row_stride(row_quads, 1),
            to_fragments: halves::row_stride(row_quads, tiling.halves),
        }
    }
}

impl<'s> FragmentExchange<'s> {
    pub fn new(tiling: SubgroupTiling, thread: Index<'s>) -> FragmentExchange<'s> {
        let shader = thread.shader();
        let MatrixUnits { side, subgroup } = tiling.units;
        let all_rows = tiling.shape.subgroups * side;
        let strides = RowStrides::of(tiling);
        let team = Team::consecutive(thread, side / 4, Some(subgroup));
        let teams = subgroup / team.size();
        let first_own_row = (team.number() % teams).hint("team") * (side / teams);
        let f16_quad = Kind::F16.wide(4);
        FragmentExchange {
            team,
            side,
            is_emulated: tiling.is_emulated,
            rows: (0..side / teams).map(|row| first_own_row + row).collect(),
            first_row: (thread / subgroup).hint("subgroup") * side,
            to_threads: shader.shared("to_threads", VEC4, all_rows * strides.to_threads),
            to_fragments: shader.shared("to_fragments", f16_quad, all_rows * strides.to_fragments),
            strides,
        }
    }

    /// The workgroup memory of all the subgroups' exchanges.
    pub fn bytes(tiling: SubgroupTiling) -> usize {
        let rows = tiling.shape.subgroups * tiling.units.side;
        let strides = RowStrides::of(tiling);
        rows * (QUAD_BYTES * strides.to_threads + F16_QUAD_BYTES * strides.to_fragments)
    }

    /// This thread's quad in the fragment that is so many along a row.
    pub fn column_quad(&self, fragment: usize) -> Index<'s> {
        (self.team.member() + fragment * self.team.size()).hint("column_quad")
    }

    /// Makes fragments of `half_count` halves from this thread's `rows`, which are in f16's range.
    pub fn gather(&self, rows: &[RowQuads<'s>], half_count: usize) -> LeftFragments<'s> {
        let stride = self.strides.to_fragments;
        let half_start = |half: usize| half * self.side / 4;
        let ty = Ty::Matrix(Kind::F16, self.side, Role::A);
        let fragment = |number: usize| {
            self.put(|| {
                for (&row, quads) in self.rows.iter().zip(rows) {
                    for (half, value) in
                        halves::split(quads[number], half_count).into_iter().enumerate()
                    {
                        let at = self.slot(row, stride) + half_start(half);
                        self.to_fragments.store(at.hint("slot"), value);
                    }
                }
            });
            let load_half = |half| {
                let start = (self.first_row * stride + half_start(half)).hint("fragment_start");
                self.to_fragments.read_matrix("left", ty, start, stride, true)
            };
            (0..half_count).map(load_half).collect()
        };
        (0..rows[0].len()).map(fragment).collect()
    }

    /// This thread's rows of a row of fragments of f32 sums.
    pub fn scatter(&self, fragments: &[Val<'s>]) -> Vec<RowQuads<'s>> {
        let mut rows = vec![Vec::new(); self.rows.len()];
        for &fragment in fragments {
            self.put(|| self.store_sums(fragment));
            rows.iter_mut().zip(self.read_sums()).for_each(|(quads, quad)| quads.push(quad));
        }
        rows
    }

    /// This thread's quad of each of its rows, from the one of `fragments` that is numbered `which`.
    pub fn scatter_one(&self, fragments: &[Var<'s>], which: Index<'s>) -> Vec<Val<'s>> {
        // Fragments cannot be indexed, so each is tested.
        self.put(|| {
            for (number, fragment) in fragments.iter().enumerate() {
                let is_due = which.within(number, 1).inside;
                which.shader().when(is_due, || self.store_sums(fragment.get()));
            }
        });
        self.read_sums()
    }

    /// Multiplies the rows of a fragment of f32 sums. `factors` are for this thread's rows.
    pub fn scale_rows(&self, fragment: &Var<'s>, factors: &[Val<'s>]) {
        let stride = self.strides.to_threads;
        // Only some subgroups come here. Lavapipe takes a subgroup's barrier for the workgroup's,
        // so it would let them fall behind the others. Its subgroups run in lockstep without one.
        let barrier = || {
            if !self.is_emulated {
                self.first_row.shader().subgroup_barrier();
            }
        };
        barrier();
        self.store_sums(fragment.get());
        barrier();
        for ((&row, quad), &factor) in self.rows.iter().zip(self.read_sums()).zip(factors) {
            self.to_threads.store(self.slot(row, stride), quad * factor);
        }
        barrier();
        let ty = Ty::Matrix(Kind::F32, self.side, Role::C);
        let start = self.first_row * stride;
        fragment.set(self.to_threads.read_matrix("rescaled", ty, start, stride, true));
    }

    /// Runs `store` once the subgroup has read what was there, and waits for it.
    fn put(&self, store: impl FnOnce()) {
        let shader = self.first_row.shader();
        shader.subgroup_barrier();
        store();
        shader.subgroup_barrier();
    }

    fn store_sums(&self, fragment: Val<'s>) {
        let stride = self.strides.to_threads;
        let start = (self.first_row * stride).hint("fragment_start");
        self.to_threads.store_matrix(start, stride, fragment);
    }

    /// This thread's quad of each of its rows.
    fn read_sums(&self) -> Vec<Val<'s>> {
        let slot = |row| self.slot(row, self.strides.to_threads).hint("slot");
        self.rows.iter().map(|&row| self.to_threads.read("raw", slot(row))).collect()
    }

    /// Where this thread's quad of a row is, in a memory with this `stride`.
    fn slot(&self, row: Index<'s>, stride: usize) -> Index<'s> {
        (self.first_row + row) * stride + self.team.member()
    }
}
