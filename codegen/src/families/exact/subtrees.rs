//! Binary trees whose leaves one thread computes in turn.
//!
//! The thread keeps the finished subtrees on a stack, one of each height, as a binary counter keeps
//! its digits. A new leaf joins those that its number carries into:
//!
//! ```text
//! for each level, from the bottom:
//!     if the leaf's number has a one there: value = stack[level] + value
//!     otherwise: stack[level] = value, and stop
//! ```
//!
//! The last leaf passes over its zeros and joins all that are left, which gives the root.

use crate::shader::{Index, Kind, Length, Memory, Shader, Ty, Val, Var};

/// Several trees of one shape, such as one for each quad of a thread's sums.
pub struct Subtrees<'s> {
    /// The values at hand, and then each level of the stack.
    memory: Memory<'s>,
    kind: Kind,
    trees: usize,
    levels: usize,
}

impl<'s> Subtrees<'s> {
    pub fn new(shader: &'s Shader, ty: Ty, trees: usize, leaves: Length) -> Subtrees<'s> {
        let levels = leaves.nominal().next_power_of_two().ilog2() as usize;
        let memory = shader.private("subtrees", ty, trees * (levels + 1));
        Subtrees { memory, kind: ty.kind(), trees, levels }
    }

    /// A tree's value at hand: a leaf that has yet to join, or the root once the last has.
    pub fn get(&self, tree: Index<'s>) -> Val<'s> {
        self.memory.read("sum", tree)
    }

    pub fn set(&self, tree: Index<'s>, value: Val<'s>) {
        self.memory.store(tree, value);
    }

    pub fn trees(&self) -> usize {
        self.trees
    }

    /// Whether there is more than one leaf.
    pub fn has_levels(&self) -> bool {
        self.levels > 0
    }

    /// Joins the values at hand to their trees, as leaf `number` of `leaves`.
    pub fn join(
        &self,
        number: Index<'s>,
        leaves: Index<'s>,
        op: impl Fn(Val<'s>, Val<'s>) -> Val<'s>,
    ) {
        let shader = number.shader();
        let merge = |level: Index<'s>| {
            shader.repeat("tree", self.trees, |tree| {
                self.set(tree, op(self.memory.read("earlier", level + tree), self.get(tree)));
            });
        };
        let push = |level: Index<'s>| {
            shader
                .repeat("tree", self.trees, |tree| self.memory.store(level + tree, self.get(tree)));
        };
        self.climb(number, leaves, merge, push);
    }

    /// The same for values that are in `registers`, one for each tree. It is written out, so all of
    /// a level's loads are in flight at once.
    pub fn join_registers(
        &self,
        registers: &[Var<'s>],
        number: Index<'s>,
        leaves: Index<'s>,
        op: impl Fn(Val<'s>, Val<'s>) -> Val<'s>,
    ) {
        let merge = |level: Index<'s>| {
            for (tree, register) in registers.iter().enumerate() {
                let earlier = self.memory.read("earlier", level + tree);
                register.update(|own| op(earlier.bitcast(own.ty().kind()), own));
            }
        };
        let push = |level: Index<'s>| {
            for (tree, register) in registers.iter().enumerate() {
                self.memory.store(level + tree, register.get().bitcast(self.kind));
            }
        };
        self.climb(number, leaves, merge, push);
    }

    /// Takes leaf `number` up the stack. `merge` and `push` get the start of a level in memory.
    fn climb(
        &self,
        number: Index<'s>,
        leaves: Index<'s>,
        merge: impl Fn(Index<'s>),
        push: impl Fn(Index<'s>),
    ) {
        let shader = number.shader();
        let is_last = (number + 1).val().compare("==", leaves.val()).hint("is_last");
        shader.repeat("level", self.levels, |level| {
            let bit = shader.word(1) << level.val();
            let below = bit - shader.word(1);
            let has_one = !(number.val() & bit).is(0);
            let carries = (number.val() & below).compare("==", below).hint("carries");
            let start = (level + 1) * self.trees;
            shader.when(has_one & (carries | is_last), || merge(start));
            shader.when(!has_one & carries & !is_last, || push(start));
        });
    }
}
