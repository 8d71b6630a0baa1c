//! A Cholesky panel, with a row in each thread's registers.
//!
//! ```text
//! for each column:
//!     the threads of the top square share their elements of it; barrier
//!     store this row's element, over the pivot's root
//!     subtract the shared column's multiple from the rest of the row
//! ```
//!
//! A row needs only the top square. So each workgroup of a tall panel factors that square for itself,
//! and none waits for another.

use super::Panels;
use super::real::{Queue, Real};
use crate::Refusal;
use crate::shader::{Place, Ty};
use crate::work::{Launch, SMALLEST_WORKGROUP as THREADS, Work};

pub(super) fn lower(work: &Work<'_>, panels: Panels) -> Result<(), Refusal> {
    let Panels { a, count, rows, columns } = panels;
    let team_size = rows.next_power_of_two().min(THREADS);
    let teams = THREADS / team_size;
    // The rows below the square that one team takes.
    let own_rows = team_size - columns;
    let parts = (rows - columns).div_ceil(own_rows.max(1)).max(1);
    let summary = format!("{panels}, each in {parts} parts of {team_size} rows");
    let groups = count.div_ceil(teams) * parts;
    let launch = Launch { name: "cholesky", summary, groups, threads: THREADS };
    work.kernel(launch, |values, group, thread| {
        let shader = values.shader;
        let (team, member) = (thread / team_size, (thread % team_size).hint("member"));
        let panel = (group / parts * teams + team).hint("panel").clamped(count);
        let part = group % parts;
        let in_square = member.clamped(columns);
        let skipped = in_square.inside.select(shader.word(0), (part * own_rows).val());
        let row = (member + skipped.assume_below((parts - 1) * own_rows + 1)).clamped(rows);
        let is_stored = panel.inside & row.inside & (!in_square.inside | part.is_zero());
        let start = ((panel.at * rows + row.at) * columns).hint("start");

        shader.comment("Load this thread's row.");
        let rest = Queue::new(shader, (0..columns).map(|column| values.value(a, start + column)));
        // Two halves take turns, so one barrier a step is enough.
        let stride = columns.next_multiple_of(4);
        let shared = shader.shared("column", Ty::Scalar(shader.float_kind()), 2 * teams * stride);
        shader.repeat("column", columns, |column| {
            shader.comment("Share the column, with its pivot first.");
            let half = ((column % 2 * teams + team) * stride).hint("half");
            let place = (in_square.at + column.subtracted_from(columns)) % columns;
            shader.when(in_square.inside, || shared.store(half + place, rest.first().0));
            shader.barrier();
            let from_pivot = |place: usize| Real(shared.read("shared", half + place));

            let root = from_pivot(0).sqrt().named("root");
            let inverse = (Real::of(shader, 1.0) / root).named("inverse");
            let element = (rest.first() * inverse).named("element");
            let row_is = |relation| row.at.val().compare(relation, column.val());
            let stored =
                element.unless(row_is("=="), root).unless(row_is("<"), Real::of(shader, 0.0));
            stored.output(values, Place { at: start + column, inside: is_stored });
            rest.eliminate(element * inverse, from_pivot);
        });
    })
}
