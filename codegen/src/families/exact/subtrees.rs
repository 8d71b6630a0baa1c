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

use crate::shader::{Index, Length, Memory, Shader, Ty, Val};

/// Several trees of one shape, such as one for each quad of a thread's sums.
pub struct Subtrees<'s> {
    /// The values at hand, and then each level of the stack.
    memory: Memory<'s>,
    trees: usize,
    levels: usize,
}

impl<'s> Subtrees<'s> {
    pub fn new(shader: &'s Shader, ty: Ty, trees: usize, leaves: Length) -> Subtrees<'s> {
        let levels = leaves.nominal().next_power_of_two().ilog2() as usize;
        Subtrees { memory: shader.private("subtrees", ty, trees * (levels + 1)), trees, levels }
    }

    /// A tree's value at hand: a leaf that has yet to join, or the root once the last has.
    pub fn get(&self, tree: Index<'s>) -> Val<'s> {
        self.memory.read("sum", tree)
    }

    pub fn set(&self, tree: Index<'s>, value: Val<'s>) {
        self.memory.store(tree, value);
    }

    /// Joins the values at hand to their trees, as leaf `number` of `leaves`.
    pub fn join(
        &self,
        number: Index<'s>,
        leaves: Index<'s>,
        op: impl Fn(Val<'s>, Val<'s>) -> Val<'s>,
    ) {
        let shader = number.shader();
        let is_last = (number + 1).val().compare("==", leaves.val()).hint("is_last");
        shader.repeat("level", self.levels, |level| {
            let bit = shader.word(1) << level.val();
            let below = bit - shader.word(1);
            let has_one = !(number.val() & bit).is(0);
            let carries = (number.val() & below).compare("==", below).hint("carries");
            let on_stack = |tree: Index<'s>| (level + 1) * self.trees + tree;
            shader.when(has_one & (carries | is_last), || {
                shader.repeat("tree", self.trees, |tree| {
                    self.set(tree, op(self.memory.read("earlier", on_stack(tree)), self.get(tree)));
                });
            });
            shader.when(!has_one & carries & !is_last, || {
                shader.repeat("tree", self.trees, |tree| {
                    self.memory.store(on_stack(tree), self.get(tree));
                });
            });
        });
    }
}
