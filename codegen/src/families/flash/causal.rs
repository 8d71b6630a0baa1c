//! What a causal mask means for the schedule: which tile goes first, and which blocks it skips.
//!
//! With a causal offset, query `i` sees the keys up to `i + offset`. So a tile of queries sees the
//! first blocks of keys, and a tile of keys is seen by the last blocks of queries.
//!
//! A skipped block has weights of zero, but zero times an infinity or a NaN is NaN. To agree with
//! unfused attention, the kernels still read the summed operand's skipped blocks, and start from
//! NaN in each feature that is not finite there. They call that *poison*.

use super::problem::Problem;
use crate::shader::{Index, Kind, Length};

/// Consecutive blocks of streamed rows.
#[derive(Clone, Copy)]
pub struct BlockRange<'s> {
    pub first: Index<'s>,
    pub count: Index<'s>,
}

/// The blocks of streamed rows, as one tile sees them.
#[derive(Clone, Copy)]
pub struct Blocks<'s> {
    /// Those with a score that the tile can see.
    pub visible: BlockRange<'s>,
    /// The rest, if attention is causal.
    pub skipped: Option<BlockRange<'s>>,
}

/// The first resident row of a tile. The tiles that see the most blocks start first, so that the
/// short ones fill the end of the dispatch.
pub fn first_row_of_tile<'s>(problem: &Problem, tile: Index<'s>, tile_rows: usize) -> Index<'s> {
    if problem.queries_are_resident() {
        tile.mirrored(problem.resident_rows().div_ceil(tile_rows)) * tile_rows
    } else {
        tile * tile_rows
    }
}

impl<'s> Blocks<'s> {
    /// The blocks for the tile that starts at the resident row `first_row`.
    pub fn of_tile(
        problem: &Problem,
        first_row: Index<'s>,
        tile_rows: usize,
        block_rows: usize,
    ) -> Blocks<'s> {
        let shader = first_row.shader();
        let zero = shader.index(0);
        let blocks = problem.streamed_rows().div_ceil(block_rows);
        let Some(offset) = problem.attention.causal else {
            let visible = BlockRange { first: zero, count: shader.length(blocks) };
            return Blocks { visible, skipped: None };
        };
        // A greater offset hides or shows no more, and could overflow an i32 in the shader.
        let reach = (problem.resident_rows().get() + problem.streamed_rows().get()) as i64;
        let offset = i64::from(offset).clamp(-reach, reach);

        // The blocks before and after the diagonal, which is `shift` rows past `first_row`.
        let split_at = |shift: i64| {
            let edge = shifted_block(first_row, shift, block_rows, blocks);
            let before = BlockRange { first: zero, count: edge.hint("diagonal_block") };
            let after = BlockRange { first: edge, count: edge.short_of(blocks) };
            (before, after)
        };
        if problem.queries_are_resident() {
            // Just past the last query's last key, rounded up to a whole block.
            let (before, after) = split_at(offset + (tile_rows + block_rows - 1) as i64);
            Blocks { visible: before, skipped: Some(after) }
        } else {
            // At the first query that sees the tile's first key.
            let (before, after) = split_at(-offset);
            Blocks { visible: after, skipped: Some(before) }
        }
    }
}

/// The block in which `row + shift` lies, clamped to `0..=blocks`.
fn shifted_block(row: Index<'_>, shift: i64, block_rows: usize, blocks: Length) -> Index<'_> {
    let block = shifted_row(row, shift, blocks.nominal() * block_rows) / block_rows;
    if !blocks.varies() {
        return block;
    }
    let last = row.shader().length(blocks);
    block.val().builtin("min", &[last.val()]).assume_below(last.bound())
}

/// `row + shift`, clamped to `0..=most`.
fn shifted_row(row: Index<'_>, shift: i64, most: usize) -> Index<'_> {
    let shader = row.shader();
    // The builder would make arithmetic on constants opaque, and browsers refuse a barrier in a
    // loop whose count is opaque.
    if let Some(row) = row.constant() {
        return shader.index((row as i64 + shift).clamp(0, most as i64) as usize);
    }
    let signed = row.val().convert(Kind::I32);
    let shifted = signed + signed.like(shift as i32);
    let clamped = shifted.builtin("clamp", &[signed.like(0), signed.like(most as i32)]);
    shader.define("diagonal", clamped.convert(Kind::U32)).assume_below(most + 1)
}
