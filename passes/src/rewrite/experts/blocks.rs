//! Putting tokens in blocks of one expert each, whose number and size do not depend on the data.
//!
//! Tokens are sorted by expert, and each expert's are padded to whole blocks, so none is dropped
//! however skewed they are.

use super::{BLOCK, Labelled, SLOT, Tokens};
use gradloom_ir::{Compare, DType, Expr, Op, Reduction, Shape, Span, Type};

pub(super) struct Blocks<'b> {
    /// The expert of each block.
    pub experts: Expr<'b>,
    /// The token in each slot of each block. An empty slot names one past the last.
    tokens: Expr<'b>,
}

impl<'b> Blocks<'b> {
    /// About two blocks for each of so many `experts`, and the slot of each token among all slots.
    pub fn sorted(ids: Expr<'b>, experts: usize) -> (Blocks<'b>, Expr<'b>) {
        let builder = ids.builder;
        let count = ids.ty().elements();
        let groups = experts + 1;
        // Whole quads of rows suit every kernel.
        let size = count.div_ceil(experts).next_multiple_of(4);
        // At worst, each group leaves its last block all but empty.
        let blocks = (count + groups * (size - 1)) / size;
        let filled = |length: usize, value: usize| {
            builder.fill(value as f64, &Type::new(DType::I32, &[length]))
        };
        let before = |counts: Expr<'b>| counts.apply(Op::CumSum(0)) - counts;

        let keys = groups_of(ids, experts);
        let order = keys.apply(Op::ArgSort { axis: 0, descending: false });
        let members = filled(groups, 0).scatter(0, Some(Reduction::Sum), keys, filled(count, 1));
        let padded = (members + (size - 1) as f64) / size as f64 * size as f64;
        let empty_before = before(padded - members);
        let slots = builder.iota(&[count], 0) + empty_before.gather(0, keys.gather(0, order));

        let tokens = filled(blocks * size, count).scatter(0, None, slots, order);
        // A block with no token gets expert zero, and only zeros to multiply.
        let firsts = tokens.slice(0, Span { start: 0, length: blocks, step: size });
        let blocks =
            Blocks { experts: keys.gather(0, firsts), tokens: tokens.reshape(&[blocks, size]) };
        (blocks, filled(count, 0).scatter(0, None, order, slots))
    }

    /// A block for each expert in turn, with a slot for every token. It needs no sort.
    pub fn masked(ids: Expr<'b>, experts: usize) -> Blocks<'b> {
        let builder = ids.builder;
        let count = ids.ty().elements();
        let own = builder.iota(&[experts, count], 0);
        let token = builder.iota(&[experts, count], 1);
        let is_chosen = groups_of(ids, experts).compare(Compare::Eq, own);
        let tokens = is_chosen.select(token, token.like(count as f64));
        Blocks { experts: builder.iota(&[experts], 0), tokens }
    }

    pub fn count(&self) -> usize {
        self.experts.ty().elements()
    }

    pub fn slots(&self) -> usize {
        self.tokens.ty().elements()
    }

    /// `x` with a block and a slot in place of the axes of `tokens`. Empty slots hold zeros.
    pub fn fill(&self, x: &Labelled<'b>, tokens: &Tokens) -> Labelled<'b> {
        let others = tokens.others(&x.labels);
        let rest = Shape::from_iter(others.iter().filter_map(|&label| x.length(label)));
        let rows = (x.arranged(&[&tokens.labels[..], &others].concat()))
            .broadcast(&[&tokens.shape[..], &rest].concat())
            .reshape(&[tokens.shape.iter().product(), tokens.width(x)]);
        let value = rows.gather(0, self.tokens.reshape(&[self.slots(), 1]));
        Labelled {
            value: value.reshape(&[&self.tokens.shape()[..], &rest].concat()),
            labels: [BLOCK, SLOT].into_iter().chain(others).collect(),
        }
    }
}

/// Each token's expert as an i32 from zero. Ids that are out of range form one more group, whose
/// matrix a gather reads as zeros and a scatter drops.
pub(super) fn groups_of(ids: Expr<'_>, experts: usize) -> Expr<'_> {
    // The gather wraps negative ids, and gives zero for those that are out of range.
    let to_end = experts as f64 - ids.builder.iota(&[experts], 0);
    experts as f64 - to_end.gather(0, ids)
}
