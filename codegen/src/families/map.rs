//! Elementwise regions, with any views before them.
//!
//! ```text
//! for each of this thread's elements: evaluate every output there, and store it
//! ```
//!
//! A thread has four neighbouring elements, so that its loads and stores are vectors. Where the
//! largest operand is transposed, it has a square of 4x4, which it reads by columns and writes by
//! rows. Its registers then do what workgroup memory does in Ruetsch and Micikevicius, "Optimizing
//! Matrix Transpose in CUDA" (2009). Threads share nothing.

use super::places::{lanes, quad, width};
use crate::Refusal;
use crate::evaluate::Evaluator;
use crate::shader::Place;
use crate::work::{Launch, PROBED_STEPS, THREADS, Work};
use gradloom_ir::strides;

/// The rows and columns of the tile that a workgroup transposes: 16x16 threads of 4x4 elements.
const TILE: usize = 64;
/// The neighbouring threads that write one row: 128 bytes, a cache line. Those after them go down.
const THREADS_ACROSS: usize = 8;

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    match Transpose::of(work) {
        Some(transpose) => transpose.lower(work),
        None => {
            let elements = work.graph[work.graph.outputs[0].value].ty.elements();
            each(work, "map", elements, |values, places| values.write(places, |_| true))
        }
    }
}

/// A result of `[outer, rows, between, columns]`, whose largest operand is contiguous along `rows`.
struct Transpose {
    outer: usize,
    rows: usize,
    between: usize,
    columns: usize,
}

impl Transpose {
    /// The region as a transpose, if both axes fill half of a workgroup's square.
    fn of(work: &Work<'_>) -> Option<Transpose> {
        let result = work.graph.outputs[0].value;
        let ty = &work.graph[result].ty;
        let steps = strides(&ty.shape);
        let spread = |axis: usize| work.spread(result, ty.shape[axis], |at| at * steps[axis]);
        let is_wide = |&axis: &usize| ty.shape[axis] >= TILE / 2;
        let is_strided =
            |&axis: &usize| (PROBED_STEPS * TILE / 2..usize::MAX).contains(&spread(axis));
        let is_contiguous = |&axis: &usize| spread(axis) == PROBED_STEPS;

        let mut axes = (0..ty.rank()).rev().filter(|&axis| ty.shape[axis] > 1);
        let column_axis = axes.next().filter(is_wide).filter(is_strided)?;
        let row_axis = axes.filter(is_wide).find(is_contiguous)?;
        let [outer, rows, inner] = ty.around(row_axis);
        let columns = ty.shape[column_axis];
        Some(Transpose { outer, rows, between: inner / columns, columns })
    }

    fn lower(self, work: &Work<'_>) -> Result<(), Refusal> {
        const QUADS: usize = TILE / 4;
        let Transpose { outer, rows, between, columns } = self;
        let row_count = work.inner_length("rows", [rows]);
        let column_count = work.inner_length("columns", [columns]);
        let tiles_down = row_count.div_ceil(TILE);
        let tiles_across = column_count.div_ceil(TILE);
        let launch = Launch {
            name: "transpose",
            summary: "a square of 16 elements a thread".into(),
            groups: outer * between * tiles_down.get() * tiles_across.get(),
            threads: THREADS,
        };
        work.kernel(launch, |values, group, thread| {
            let matrix = group / tiles_across / tiles_down;
            let row_quad =
                group / tiles_across % tiles_down * QUADS + thread / THREADS_ACROSS % QUADS;
            let own_rows = quad(row_quad.hint("row_quad"), row_count);
            let column_quad = group % tiles_across * QUADS
                + thread / (THREADS_ACROSS * QUADS) * THREADS_ACROSS
                + thread % THREADS_ACROSS;
            let own_columns = quad(column_quad.hint("column_quad"), column_count);
            for row in own_rows {
                let start = (matrix / between * rows + row.at) * (between * columns)
                    + matrix % between * columns;
                let places = own_columns.iter().map(|column| Place {
                    at: start + column.at,
                    inside: row.inside & column.inside,
                });
                values.write(&Vec::from_iter(places), |_| true);
            }
        })
    }
}

/// Adds a kernel that visits each of `elements` places, four to a thread.
pub fn each(
    work: &Work<'_>,
    name: &'static str,
    elements: usize,
    visit: impl for<'s> FnOnce(&Evaluator<'s>, &[Place<'s>]),
) -> Result<(), Refusal> {
    if width(elements) == 4 {
        let summary = "four neighbouring elements a thread".into();
        return work.kernel_for_each(name, summary, elements / 4, |values, quad| {
            visit(values, &lanes(quad, 4, elements))
        });
    }
    // Without aligned quads, loads coalesce only if neighbouring threads have neighbouring
    // elements.
    let length = work.item_count("elements", elements).in_class_from(4 * THREADS);
    let count = length.nominal().div_ceil(THREADS).clamp(1, 4);
    let summary = format!("{count} elements a thread, a workgroup apart");
    let groups = elements.div_ceil(count * THREADS);
    work.kernel(Launch { name, summary, groups, threads: THREADS }, |values, group, thread| {
        let place =
            |turn: usize| ((group * count + turn) * THREADS + thread).hint("item").clamped(length);
        visit(values, &Vec::from_iter((0..count).map(place)));
    })
}
