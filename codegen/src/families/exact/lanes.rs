//! How threads share one block of a reduction.
//!
//! The block's lanes fold in halves: lane `i` joins lane `i + 8`, then `i + 4`, and so on. A thread
//! has lanes that lie evenly apart, and makes the first folds alone. A
//! [`Team`](crate::families::team::Team) pairs neighbouring threads first, so the threads take their
//! lanes in bit-reversed order, and the team's tree makes the other folds.

use crate::shader::{Index, Val};
use gradloom_ir::interpreter::order::{BLOCK, LANES};

#[derive(Clone, Copy, PartialEq)]
pub struct BlockLanes {
    /// The threads that share a block: a power of two, and at most [`LANES`].
    pub threads: usize,
    /// The lanes of each thread. Those that no term reaches are left out.
    pub own: usize,
    /// The terms in each lane.
    pub turns: usize,
}

impl BlockLanes {
    /// A thread for each lane of a line of `length`, so that neighbours read neighbouring terms.
    pub fn one_each(length: usize) -> BlockLanes {
        BlockLanes::among(length.next_power_of_two().min(LANES), length)
    }

    /// The fewest threads that have no more terms each than a lane of a whole block has.
    pub fn packed(length: usize) -> BlockLanes {
        BlockLanes::among(length.min(BLOCK).div_ceil(BLOCK / LANES).next_power_of_two(), length)
    }

    fn among(threads: usize, length: usize) -> BlockLanes {
        let own = length.clamp(1, LANES).div_ceil(threads);
        BlockLanes { threads, own, turns: length.min(BLOCK).div_ceil(LANES) }
    }

    /// The position in the line of what `member` adds to its lane number `own` in some turn.
    pub fn term<'s>(
        self,
        block: Index<'s>,
        member: Index<'s>,
        own: usize,
        turn: Index<'s>,
    ) -> Index<'s> {
        let mut first_lane = member.shader().index(0);
        for bit in 0..self.threads.ilog2() {
            first_lane = first_lane * 2 + member / (1 << bit) % 2;
        }
        block * BLOCK + turn * LANES + first_lane + own * self.threads
    }

    /// Folds a thread's own lanes into one.
    pub fn fold<'s>(
        self,
        mut lanes: Vec<Val<'s>>,
        op: impl Fn(Val<'s>, Val<'s>) -> Val<'s>,
    ) -> Val<'s> {
        while lanes.len() > 1 {
            let upper = lanes.split_off(lanes.len().next_power_of_two() / 2);
            for (lower, upper) in lanes.iter_mut().zip(upper) {
                *lower = op(*lower, upper);
            }
        }
        lanes[0]
    }
}
