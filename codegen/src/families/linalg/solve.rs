//! Forward substitution, with one right-hand side in each thread's registers.
//!
//! ```text
//! copy the triangle into workgroup memory, column by column       (if the threads share one)
//! for each row:
//!     x = the first element that is left, over the diagonal; store x
//!     subtract x times the triangle's column from the rest
//! ```

use super::Panels;
use super::real::{Queue, Real};
use crate::Refusal;
use crate::shader::{Index, Place, Ty};
use crate::work::{Launch, Work};
use gradloom_ir::Id;

/// There are few threads in all, and small workgroups spread them over more cores.
const THREADS: usize = 64;
/// From this side on, a workgroup has one triangle, which it copies. A thread that read it from
/// memory would wait at every step.
const LEAST_COPIED: usize = 16;

pub(super) fn lower(work: &Work<'_>, panels: Panels, b: Id) -> Result<(), Refusal> {
    let Panels { a, count, rows: side, .. } = panels;
    let width = work.graph[b].ty.elements() / (count * side);
    let is_copied = side >= LEAST_COPIED;
    let team_size = if is_copied { width.next_multiple_of(THREADS) } else { width };
    let summary = format!("{panels}, with {width} right-hand sides each");
    let groups = (count * team_size).div_ceil(THREADS);
    let launch = Launch { name: "solve", summary, groups, threads: THREADS };
    work.kernel(launch, |values, group, thread| {
        let shader = values.shader;
        let item = group * THREADS + thread;
        let panel = (item / team_size).hint("panel").clamped(count);
        let own = (item % team_size).hint("own").clamped(width);
        let in_b = |row| (panel.at * side + row) * width + own.at;
        // Past the last row, it gives some element that no result needs.
        let below_diagonal = |column, below| {
            let row = Index::at_most(column + below, side - 1);
            values.value(a, (panel.at * side + row) * side + column)
        };

        let rest =
            Queue::new(shader, (0..side).map(|row| values.value(b, in_b(shader.index(row)))));
        let copy = is_copied.then(|| {
            shader.comment("Copy the triangle, with each column from its diagonal down.");
            let copy = shader.shared("triangle", Ty::Scalar(shader.float_kind()), side * side);
            let below = thread.clamped(side);
            shader.when(below.inside, || {
                shader.repeat("column", side, |column| {
                    copy.store(column * side + below.at, below_diagonal(column, below.at));
                });
            });
            shader.barrier();
            copy
        });
        shader.repeat("row", side, |row| {
            let coefficient = |below: usize| match copy {
                Some(copy) => Real(copy.read("coefficient", row * side + below)),
                None => Real(below_diagonal(row, shader.index(below))),
            };
            let x = (rest.first() / coefficient(0)).named("x");
            x.output(values, Place { at: in_b(row), inside: panel.inside & own.inside });
            rest.eliminate(x, coefficient);
        });
    })
}
