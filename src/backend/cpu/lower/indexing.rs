//! The stages of scatters, running sums and sorts.

use super::Lowering;
use super::prepare::cast;
use crate::backend::cpu::cumsum::{RunningSums, Wanted};
use crate::backend::cpu::element::wide;
use crate::backend::cpu::memory::View;
use crate::backend::cpu::scatter::{Apply, Bucket, Buckets, Geometry};
use crate::backend::cpu::sort::Sort;
use gradloom_ir::interpreter::order::BLOCK;
use gradloom_ir::{DType, Elementwise, Expr, Node, Op, Reduction, Type};
use std::ops::Range;

/// A scatter whose indices are i64, and vary along all of their [`indexed_axes`]. If it combines,
/// its operands are in the dtype that the reference computes in, or are f32s to be added.
pub fn prepare_scatter<'b>(
    axis: usize,
    reduction: Option<Reduction>,
    args: &[Expr<'b>],
) -> Expr<'b> {
    let [x, indices, updates] = [args[0], args[1], args[2]];
    let dtype = x.dtype();
    let working = match (reduction, dtype) {
        (None, _) => dtype,
        (Some(Reduction::Sum), DType::F16 | DType::BF16) => DType::F64,
        _ => wide(dtype),
    };
    let x = cast(x, working);
    if updates.ty().elements() == 0 {
        // Arithmetic makes NaNs canonical, as a cast to the same dtype does.
        let same = Op::Map(Elementwise::Cast(working));
        return cast(if reduction.is_some() { x.apply(same) } else { x }, dtype);
    }
    let mut shape = indices.shape();
    for other in indexed_axes(&indices.ty(), axis) {
        shape[other] = updates.shape()[other];
    }
    let indices = cast(indices, DType::I64).broadcast(&shape);
    cast(x.scatter(axis, reduction, indices, cast(updates, working)), dtype)
}

/// The axes from the first to the last along which a scatter's indices vary.
fn indexed_axes(indices: &Type, axis: usize) -> Range<usize> {
    let first = (0..axis).find(|&other| indices.shape[other] > 1).unwrap_or(axis);
    let last = (axis..indices.rank()).rfind(|&other| indices.shape[other] > 1).unwrap_or(axis);
    first..last + 1
}

impl Lowering<'_> {
    pub(super) fn scatter(
        &mut self,
        node: &Node,
        axis: usize,
        reduction: Option<Reduction>,
        target: &View,
    ) {
        let indices_ty = &self.graph[node.args[1]].ty;
        let indexed = indexed_axes(indices_ty, axis);
        let [outer, count, inner] = indices_ty.around(axis);
        let geometry = Geometry {
            planes: node.ty.shape[..indexed.start].iter().product(),
            outer,
            count,
            length: node.ty.shape[axis],
            inner,
            columns: node.ty.shape[indexed.end..].iter().product(),
        };
        let start = self.view(node.args[0]);
        let indices = self.dense(node.args[1]);
        let updates = self.dense(node.args[2]);
        let buckets = Buckets::new(geometry, |ty| self.temporary(ty));
        self.stages.push(Bucket { indices, buckets: buckets.clone() });
        let simd = self.setting.simd;
        self.stages.push(Apply {
            start,
            updates,
            buckets,
            reduction,
            result: target.clone(),
            simd,
        });
    }

    pub(super) fn cumsum(&mut self, node: &Node, axis: usize, target: &View) {
        let terms = self.dense(node.args[0]);
        self.running_sums(terms, node.ty.around(axis), target.clone());
    }

    /// Running sums along the middle axis of `shape`. Each level of blocks takes two stages.
    fn running_sums(&mut self, terms: View, shape: [usize; 3], result: View) {
        let [outer, length, inner] = shape;
        let simd = self.setting.simd;
        let starts = (length > BLOCK).then(|| {
            let of_totals = [outer, length.div_ceil(BLOCK), inner];
            let ty = Type::new(terms.dtype, &of_totals);
            let totals = self.temporary(&ty);
            let starts = self.temporary(&ty);
            let (terms, result) = (terms.clone(), totals.clone());
            self.stages.push(RunningSums { terms, shape, wanted: Wanted::Totals, result, simd });
            self.running_sums(totals, of_totals, starts.clone());
            starts
        });
        self.stages.push(RunningSums {
            terms,
            shape,
            wanted: Wanted::All { starts },
            result,
            simd,
        });
    }

    /// Writes the first positions of each line of a sort, as many as `result` has.
    pub(super) fn sort(&mut self, node: &Node, result: &Type, target: &View) {
        let Op::ArgSort { axis, descending } = node.op else { unreachable!("the node is a sort") };
        let mut sort = Sort {
            keys: self.dense(node.args[0]),
            shape: node.ty.around(axis),
            descending,
            wanted: result.shape[axis],
            result: target.clone(),
            shared: None,
        };
        sort.shared =
            sort.shared_bytes().map(|bytes| self.temporary(&Type::new(DType::U8, &[bytes])));
        self.stages.push(sort);
    }
}
