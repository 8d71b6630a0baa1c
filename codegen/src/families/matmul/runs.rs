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

use crate::shader::{Index, Length, Val, Var};

/// The trips of a main loop.
#[derive(Clone, Copy)]
pub struct Steps {
    pub count: Length,
    /// A count that varies is a multiple of this, so that a driver can still unroll the loop.
    granule: usize,
}

impl Steps {
    /// The steps where the largest of a size class takes `nominal`, and this shape `needed`.
    ///
    /// They are all of those, unless granules are short enough to save much. Steps that are summed
    /// in runs `may_grow` to a whole granule, which costs no accuracy.
    pub fn new(nominal: usize, needed: Length, may_grow: bool) -> Steps {
        let whole = if may_grow { nominal.next_multiple_of(2) } else { nominal };
        let pays = |&granule: &usize| whole.is_multiple_of(granule) && whole >= granule * granule;
        match [4, 2].into_iter().find(pays).filter(|_| needed.varies()) {
            Some(granule) => Steps { count: needed.div_ceil(granule).times(granule), granule },
            None => Steps { count: nominal.into(), granule: 1 },
        }
    }

    pub fn exactly(count: Length) -> Steps {
        Steps { count, granule: 1 }
    }

    pub fn are_several(self) -> bool {
        self.count.nominal() > 1
    }
}

/// Has `take_step` add each of `steps` to `sums`, which start at `zero`, in runs of `run_steps`.
///
/// Runs and granules are powers of two, so one divides the other.
///
/// The loops are nested because in one loop with a test, a driver would issue the additions to
/// the totals in every step. A driver unrolls a run to so many `copies` of a step, or as it likes.
pub fn sum_in_runs<'s>(
    sums: &[Var<'s>],
    zero: Val<'s>,
    steps: Steps,
    run_steps: usize,
    copies: Option<usize>,
    take_step: impl FnOnce(Index<'s>),
) {
    let shader = zero.shader;
    let Steps { count: steps, granule } = steps;
    let copies = copies.map(|copies| if steps.varies() { copies.min(granule) } else { copies });
    let all_steps = shader.length(steps.div_ceil(granule)) * granule;
    let take_steps = |first: Index<'s>, count: Index<'s>| {
        let body = |step| take_step(first + step);
        match copies {
            Some(copies) => shader.repeat_in_copies("step", count, copies, body),
            None => shader.repeat_until("step", count, body),
        }
    };
    if steps.nominal() <= run_steps {
        return take_steps(shader.index(0), all_steps);
    }
    let totals = Vec::from_iter(sums.iter().map(|_| shader.var("total", zero)));
    shader.repeat("run", steps.div_ceil(run_steps), |run| {
        // With a constant count, a driver unrolls the run and overlaps its steps.
        let whole = if steps.varies() { granule } else { steps.get() };
        let count = if whole.is_multiple_of(run_steps) {
            shader.index(run_steps)
        } else {
            let granules = run_steps / granule;
            let remaining = (run * granules).short_of(steps.div_ceil(granule)).val();
            remaining.builtin("min", &[shader.word(granules as u32)]).assume_below(granules + 1)
                * granule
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
