//! The stage of elementwise and row kernels, which runs a tape over all rows.
//!
//! Each task takes consecutive tiles of rows. If the tape reads a transposed view, a tile is
//! instead a block of several lines, so that each cache line that it loads is used whole.

use super::memory::Memory;
use super::stage::{Crew, Stage, TASK, piece, pieces};
use super::tape::{TILE, Tape, Tile};
use super::vector::MOST_LANES;

/// The lines in a tile of a transpose. It reads that many neighbours, which is a cache line of f32.
const LINES: usize = MOST_LANES;

pub struct Sweep {
    pub tape: Tape,
    pub rows: usize,
}

impl Stage for Sweep {
    fn scratch_bytes(&self) -> usize {
        self.tape.scratch_bytes()
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        // SAFETY: the tiles below partition the rows, and each is given to one task.
        let run = |starts: &[usize], length, scratch: &mut [u8]| unsafe {
            self.tape.run(Tile::unseeded(starts, length), memory, scratch);
        };
        if let Some(pitch) = self.tape.transposed_pitch().filter(|&pitch| pitch >= LINES) {
            let across = pitch.div_ceil(TILE);
            return crew.share((self.rows / pitch).div_ceil(LINES) * across, &|task, scratch| {
                let lines = piece(self.rows / pitch, LINES, task / across);
                let columns = piece(pitch, pitch.div_ceil(across), task % across);
                // Equal tiles, as a narrow last one could not be transposed in registers.
                let width = columns.len().div_ceil(columns.len().div_ceil(TILE / LINES));
                let width = if columns.len().is_multiple_of(LINES) { TILE / LINES } else { width };
                for columns in pieces(columns, width) {
                    let starts: [usize; LINES] =
                        std::array::from_fn(|line| (lines.start + line) * pitch + columns.start);
                    run(&starts[..lines.len()], columns.len(), scratch);
                }
            });
        }
        let tiles = self.rows.div_ceil(self.tape.rows).div_ceil(4 * crew.threads).min(TASK / TILE);
        crew.share_pieces(self.rows, tiles * self.tape.rows, &|rows, scratch| {
            pieces(rows, self.tape.rows).for_each(|rows| run(&[rows.start], rows.len(), scratch));
        });
    }
}
