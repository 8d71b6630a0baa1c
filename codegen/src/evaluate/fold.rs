//! Folds: each position of the result adds up the windows that hold it.

use super::{Evaluator, binary, cast, register_dtype, split};
use crate::shader::{Index, Place, U32, Val};
use gradloom_ir::{Binary, Id, Node, Op, Window};

/// A region's folds are written out if, nested, they would have at most so many terms. Their loads
/// then overlap, and neighbouring positions share them. It covers 5x5 windows.
const MOST_UNROLLED: usize = 32;

/// How many windows may hold one position. Without dilation only every stride-th tap can.
fn candidates(window: Window) -> usize {
    if window.dilation == 1 { window.size.div_ceil(window.stride) } else { window.size }
}

impl<'s> Evaluator<'s> {
    /// The element of a fold at a position.
    pub(super) fn fold(&self, id: Id, window: Window, at: Index<'s>) -> Val<'s> {
        let node = &self.graph[id];
        let dtype = node.ty.dtype;
        let wide = register_dtype(dtype);
        let add = |sum, term| binary(Binary::Add, wide, sum, term);
        if self.graph[node.args[0]].ty.elements() == 0 {
            return self.zero(dtype);
        }

        if self.nested_fold_terms() <= MOST_UNROLLED {
            let mut sum = self.zero(wide);
            for candidate in 0..candidates(window) {
                let term = self.fold_term(node, window, at, self.shader.index(candidate));
                sum = add(sum, term).hint("folded");
            }
            return cast(sum, wide, dtype);
        }

        let known = self.functions.borrow().get(&id).copied();
        let function = known.unwrap_or_else(|| {
            self.shader.function("fold", &[("position", U32)], |args| {
                let at = args[0].assume_below(node.ty.elements());
                let sum = self.shader.var("sum", self.zero(wide));
                self.shader.repeat("tap", candidates(window), |candidate| {
                    sum.update(|sum| add(sum, self.fold_term(node, window, at, candidate)));
                });
                Some(cast(sum.get(), wide, dtype))
            })
        });
        self.functions.borrow_mut().insert(id, function);
        function.call(&[at.val()])
    }

    /// The terms of one element, if each of the region's folds were inside the last.
    fn nested_fold_terms(&self) -> usize {
        let terms = self.graph.nodes.iter().map(|node| match node.op {
            Op::Fold(window, _) => candidates(window),
            _ => 1,
        });
        terms.fold(1, usize::saturating_mul)
    }

    /// What one of the [`candidates`] adds to a position. A branch in place of the selection would
    /// keep a driver from overlapping the loads.
    fn fold_term(
        &self,
        fold: &Node,
        window: Window,
        at: Index<'s>,
        candidate: Index<'s>,
    ) -> Val<'s> {
        let Window { axis, size, stride, dilation } = window;
        let [_, length, step] = fold.ty.around(axis);
        let [outer, along, inner] = split(at, &fold.ty, axis);
        let count = window.count(length);
        let (which, tap) = if dilation == 1 {
            let tap = (candidate * stride + along % stride).clamped(size);
            let which = (along / stride).beyond(candidate, count);
            (Place { inside: tap.inside & which.inside, ..which }, tap.at)
        } else {
            let start = along.beyond(candidate * dilation, (count - 1) * stride + 1);
            let inside = start.inside & (start.at % stride).is_zero();
            (Place { inside, at: start.at / stride }, candidate)
        };
        let zero = self.zero(register_dtype(fold.ty.dtype));
        let from = ((outer * count + which.at) * size + tap) * step + inner;
        which.inside.select(self.widened(fold.args[0], from), zero)
    }
}
