//! Teams: threads of one workgroup that combine their values, as an all-reduce.
//!
//! ```text
//! within a subgroup (warp):   value = op(value, shuffle_xor(value, 1, 2, 4, ...))
//! between subgroups:          one thread of each stores its value in workgroup memory; barrier
//!                             every thread reads up to 16 of those and combines them; repeat
//! ```
//!
//! Without subgroups, the second step does it all. The butterfly is from Luitjens, "Faster Parallel
//! Reductions on Kepler" (2014).

use crate::shader::{Index, Memory, Shader, Ty, Val, quad_of, try_pack};
use std::cell::RefCell;
use std::collections::HashMap;

/// The most values that a thread reads from workgroup memory in one round. Two rounds then cover a
/// workgroup of 256.
const FAN: usize = 16;

/// Where neighbouring threads are in different teams and each loads a quad, so many teams side by
/// side read a whole 32-byte sector,
pub const TEAMS_IN_A_SECTOR: usize = 2;
/// and so many a whole cache line.
pub const TEAMS_IN_A_CACHE_LINE: usize = 8;

/// `size` threads, `stride` apart. Both are powers of two, and every thread of the workgroup is in
/// such a team.
pub struct Team<'s> {
    thread: Index<'s>,
    size: usize,
    stride: usize,
    subgroup: usize,
    /// Workgroup memory, by the type of a value and the threads that one value covers.
    exchanges: RefCell<HashMap<(Ty, usize), Memory<'s>>>,
}

impl<'s> Team<'s> {
    /// The team of `size` neighbouring threads that `thread` is in.
    pub fn consecutive(thread: Index<'s>, size: usize, subgroup: Option<usize>) -> Team<'s> {
        Team::strided(thread, size, 1, subgroup)
    }

    pub fn strided(
        thread: Index<'s>,
        size: usize,
        stride: usize,
        subgroup: Option<usize>,
    ) -> Team<'s> {
        Team {
            thread,
            size,
            stride,
            subgroup: subgroup.unwrap_or(1),
            exchanges: RefCell::default(),
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The thread's position in its team.
    pub fn member(&self) -> Index<'s> {
        (self.thread / self.stride % self.size).hint("member")
    }

    /// The team's position in the workgroup.
    pub fn number(&self) -> Index<'s> {
        self.thread / (self.stride * self.size) * self.stride + self.thread % self.stride
    }

    /// Gives every member the combination of all their values. The whole workgroup must take part.
    ///
    /// Neighbouring members pair up first, then neighbouring pairs, and so on. Exact's sums rely on it.
    pub fn combine(
        &self,
        stem: &'static str,
        own: Val<'s>,
        op: impl Fn(Val<'s>, Val<'s>) -> Val<'s>,
    ) -> Val<'s> {
        let shader: &'s Shader = own.shader;
        let mut value = shader.define(stem, own);
        // How many members' values have gone into `value`.
        let mut covered = 1;
        while covered < self.size && covered * self.stride < self.subgroup {
            let distance = shader.word((covered * self.stride) as u32);
            let other = shader.define("other", value.builtin("subgroupShuffleXor", &[distance]));
            value = shader.define(stem, op(value, other));
            covered *= 2;
        }
        while covered < self.size {
            let parts = self.size / covered;
            let fan = FAN.min(parts);
            let exchange = self.exchange(value.ty(), covered);
            let part = self.member() / covered;
            let teams = self.thread.bound() / self.size;
            // Neighbouring threads get neighbouring slots, and so different banks.
            let slot = |part: Index<'s>| match self.stride {
                1 => self.number() * parts + part,
                _ => part * teams + self.number(),
            };
            shader.when((self.member() % covered).is_zero(), || exchange.store(slot(part), value));
            shader.barrier();
            let others =
                (0..fan).map(|other| exchange.read("part", slot(part / fan * fan + other)));
            value = shader.define(stem, tree(&Vec::from_iter(others), &op));
            covered *= fan;
        }
        value
    }

    /// [`Team::combine`] for each of several values, as a vector if they can be.
    pub fn combine_lanes(
        &self,
        stem: &'static str,
        own: &[Val<'s>],
        op: impl Fn(Val<'s>, Val<'s>) -> Val<'s>,
    ) -> Vec<Val<'s>> {
        let lanewise = |a: Val<'s>, b: Val<'s>| quad_of(|lane| op(a.lane(lane), b.lane(lane)));
        match try_pack(own) {
            Some(vector) => self.combine(stem, vector, lanewise).lanes(),
            None => own.iter().map(|&value| self.combine(stem, value, &op)).collect(),
        }
    }

    /// Ends a trip of a loop that combines values, so that the next finds the workgroup memory
    /// free.
    pub fn release(&self) {
        if !self.exchanges.borrow().is_empty() {
            self.thread.shader().barrier();
        }
    }

    /// Workgroup memory with a slot for every `covered` threads, which nobody is still reading.
    fn exchange(&self, ty: Ty, covered: usize) -> Memory<'s> {
        let shader = self.thread.shader();
        let mut exchanges = self.exchanges.borrow_mut();
        let entry = exchanges.entry((ty, covered)).and_modify(|_| shader.barrier());
        *entry.or_insert_with(|| shader.shared("exchange", ty, self.thread.bound() / covered))
    }
}

/// Combines one or more values in pairs.
pub fn tree<'s>(values: &[Val<'s>], op: &impl Fn(Val<'s>, Val<'s>) -> Val<'s>) -> Val<'s> {
    match values.split_at(values.len() / 2) {
        ([], only) => only[0],
        (first, second) => op(tree(first, op), tree(second, op)),
    }
}
