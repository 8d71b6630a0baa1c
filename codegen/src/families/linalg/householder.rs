//! A panel of Householder's QR.
//!
//! ```text
//! for each column:
//!     take its norm from the diagonal down, and make it the vector of a reflection
//!     for each later column: take its dot with the vector, and subtract a multiple of that
//! ```
//!
//! A thread's rows are one lane of the interpreter's dots.

use super::Panels;
use super::columns::factor_in_place;
use super::real::Real;
use crate::Refusal;
use crate::work::Work;
use gradloom_ir::Linalg;

pub(super) fn lower(work: &Work<'_>, panels: Panels) -> Result<(), Refusal> {
    factor_in_place(work, "householder", panels, panels.columns, |own| {
        let shader = own.team.member().shader();
        let number = |value| Real::of(shader, value);
        shader.repeat("column", panels.columns, |column| {
            let dot_with = |other| {
                let step = |sum, row| own.get(row, column).fma(own.get(row, other), Real(sum)).0;
                let add = |a, b| (Real(a) + Real(b)).0;
                Real(own.reduce_from(column, number(0.0).0, step, add))
            };
            own.barrier();
            let first = own.get(column, column);
            let squares = dot_with(column);
            own.barrier();

            shader.comment("The reflection takes the column away from its first element's sign.");
            let norm = squares.sqrt().named("norm");
            let diagonal = (-norm).unless(first.is_below(number(0.0)), norm);
            let lead = (first - diagonal).named("lead");
            let is_zero = squares.is_below(number(Linalg::LEAST_SQUARES));
            let weight = (lead / -diagonal).unless(is_zero, number(2.0)).named("weight");
            own.for_rows_from(column, |row| {
                let element = (own.get(row, column) / lead).unless(is_zero, number(0.0));
                own.set(
                    row,
                    column,
                    element.unless(row.val().compare("==", column.val()), number(1.0)),
                );
            });
            own.team.release();

            shader.comment("Reflect the later columns.");
            own.for_columns_after(column, |later| {
                let factor = (-(weight * dot_with(later))).named("factor");
                own.for_rows_from(column, |row| {
                    own.set(row, later, factor.fma(own.get(row, column), own.get(row, later)));
                });
                own.team.release();
            });
            let is_owner = (column % own.team.size()).val().compare("==", own.team.member().val());
            shader.when(is_owner, || own.set(column, column, diagonal.unless(is_zero, -first)));
        });
    })
}
