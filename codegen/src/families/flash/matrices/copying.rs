//! Which quads each thread takes when a workgroup reads rows of a streamed operand.
//!
//! A team of neighbouring threads takes a row, and its members take the row's quads in turn. So a
//! team finds its row's power by a few shuffles, and a thread always has the same features.

use crate::evaluate::Evaluator;
use crate::families::flash::operand::{Element, Operand};
use crate::families::halves;
use crate::families::team::Team;
use crate::shader::{Index, Val};
use std::array;

/// So many threads read a whole cache line of f32s.
const LARGEST_TEAM: usize = 8;

pub struct Copying<'s> {
    pub team: Team<'s>,
    /// The teams in the workgroup.
    pub teams: usize,
    /// This thread's quads in any row.
    pub quads: Vec<Index<'s>>,
}

impl<'s> Copying<'s> {
    /// For rows of `width` features, a multiple of four.
    pub fn new(thread: Index<'s>, width: usize, subgroup: usize) -> Copying<'s> {
        let row_quads = width / 4;
        let size = LARGEST_TEAM.min(subgroup).min(1 << row_quads.trailing_zeros());
        let team = Team::consecutive(thread, size, Some(subgroup));
        let quad = |first: usize| (team.member() + first).hint("feature_quad");
        let quads = (0..row_quads).step_by(size).map(quad).collect();
        Copying { team, teams: thread.bound() / size, quads }
    }

    /// This thread's rows in a block. Teams that are left over repeat the work of another.
    pub fn rows(&self, block_rows: usize) -> Vec<Index<'s>> {
        let row = |first: usize| {
            let number = (self.team.number() + first).clamped(block_rows).at;
            halves::spread_over_banks(number, self.team.size()).hint("block_row")
        };
        (0..block_rows).step_by(self.teams).map(row).collect()
    }

    /// This thread's quads of one row. Past the operand's last row or feature they repeat others.
    pub fn load(
        &self,
        values: &Evaluator<'s>,
        operand: Operand,
        batch: Index<'s>,
        row: Index<'s>,
    ) -> Vec<[Val<'s>; 4]> {
        let element = |column| operand.load_clamped(values, Element { batch, row, column });
        self.quads.iter().map(|&quad| array::from_fn(|lane| element(quad * 4 + lane))).collect()
    }
}
