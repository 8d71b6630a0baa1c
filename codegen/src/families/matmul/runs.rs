//! The main loop of a product, with its sums kept in two levels.
//!
//! The rounding error of a running sum grows with its length. So the steps form *runs*: each run
//! sums from zero, and then joins a total. This is blocked summation; see Blanchard, Higham and
//! Mary, "A Class of Fast and Accurate Summation Algorithms" (2020).
//!
//! ```text
//! for each run:
//!     for each step of the run: sums += ..
//!     totals += sums; sums = 0
//! sums = totals
//! ```

use crate::shader::{Index, Val, Var};

/// Has `take_step` add each of `steps` to `sums`, which start at `zero`, in runs of `run_steps`.
///
/// The loops are nested because in one loop with a test, a driver would issue the additions to
/// the totals in every step. A driver unrolls a run to so many `copies` of a step, or as it likes.
pub fn sum_in_runs<'s>(
    sums: &[Var<'s>],
    zero: Val<'s>,
    steps: usize,
    run_steps: usize,
    copies: Option<usize>,
    take_step: impl FnOnce(Index<'s>),
) {
    let shader = zero.shader;
    let take_steps = |first: Index<'s>, count: Index<'s>| {
        let body = |step| take_step(first + step);
        match copies {
            Some(copies) => shader.repeat_in_copies("step", count, copies, body),
            None => shader.repeat_until("step", count, body),
        }
    };
    if steps <= run_steps {
        return take_steps(shader.index(0), shader.index(steps));
    }
    let totals = Vec::from_iter(sums.iter().map(|_| shader.var("total", zero)));
    shader.repeat("run", steps.div_ceil(run_steps), |run| {
        // With a constant count, a driver unrolls the run and overlaps its steps.
        let count = if steps.is_multiple_of(run_steps) {
            shader.index(run_steps)
        } else {
            let remaining = (run * run_steps).subtracted_from(steps).val();
            remaining.builtin("min", &[shader.word(run_steps as u32)]).assume_below(run_steps + 1)
        };
        take_steps(run * run_steps, count);
        shader.comment("Set this run's sums aside, which bounds their rounding error.");
        for (total, sum) in totals.iter().zip(sums) {
            total.update(|total| total + sum.get());
            sum.set(zero);
        }
    });
    for (sum, total) in sums.iter().zip(&totals) {
        sum.set(total.get());
    }
}
