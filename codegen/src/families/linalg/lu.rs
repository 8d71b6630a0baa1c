//! A panel of Gaussian elimination with partial pivoting.
//!
//! ```text
//! for each column:
//!     find the first row of the greatest magnitude; swap it with the diagonal's; barrier
//!     subtract its multiple from each of this thread's later rows
//! ```

use super::Panels;
use super::columns::{Columns, factor_in_place};
use super::real::Real;
use crate::Refusal;
use crate::shader::{Index, Kind, Place, Val};
use crate::work::Work;

/// The magnitude that all NaNs count as having: the next word after infinity's.
const NAN_SIZE: u32 = 0x7f80_0001;

pub(super) fn lower(work: &Work<'_>, panels: Panels) -> Result<(), Refusal> {
    let Panels { rows, columns, .. } = panels;
    factor_in_place(work, "lu", panels, columns + 1, |own| {
        let shader = own.team.member().shader();
        own.for_rows_from(shader.index(0), |row| {
            let number = row.val().convert(Kind::F32).bitcast(shader.float_kind());
            own.set(row, shader.index(columns), Real(number));
        });
        shader.repeat("column", columns, |column| {
            let pivot = pivot_row(own, column, rows);
            shader.comment("Swap the pivot's row with the diagonal's.");
            own.barrier();
            let size = own.team.size();
            shader.repeat("turn", (columns + 1).div_ceil(size), |turn| {
                let Place { at, inside } = (turn * size + own.team.member()).clamped(columns + 1);
                shader.when(inside, || {
                    let (upper, lower) = (own.get(column, at), own.get(pivot, at));
                    own.set(column, at, lower);
                    own.set(pivot, at, upper);
                });
            });
            own.barrier();

            shader.comment("Eliminate the column from this thread's later rows.");
            let divisor = own.get(column, column);
            own.for_rows_from(column + 1, |row| {
                let multiplier = (own.get(row, column) / divisor).named("multiplier");
                own.set(row, column, multiplier);
                own.for_columns_after(column, |later| {
                    own.set(
                        row,
                        later,
                        (-multiplier).fma(own.get(column, later), own.get(row, later)),
                    );
                });
            });
            own.team.release();
        });
    })
}

fn pivot_row<'s>(own: &Columns<'_, 's>, column: Index<'s>, rows: usize) -> Index<'s> {
    let shader = column.shader();
    shader.comment("Find the greatest magnitude, and the first row that has it.");
    let lesser = |a: Val<'s>, b| a.builtin("min", &[b]);
    let size = |row| {
        let word = own.get(row, column).0.bitcast(Kind::U32);
        lesser(word & shader.word(u32::MAX >> 1), shader.word(NAN_SIZE))
    };
    let greatest =
        own.reduce_from(column, shader.word(0), |most, row| most.max(size(row)), Val::max);
    let last = shader.word(rows as u32 - 1);
    let if_greatest = |row: Index<'s>| size(row).compare("==", greatest).select(row.val(), last);
    own.reduce_from(column, last, |first, row| lesser(first, if_greatest(row)), lesser)
        .assume_below(rows)
}
