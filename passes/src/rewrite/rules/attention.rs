//! Recognising attention. The ways to mask differ on rows that are wholly hidden, and each keeps
//! its own result.
//!
//! A finite fill makes such a row uniform, which the composite cannot express, so that form stays
//! as it is.

use super::Found;
use gradloom_ir::{
    Array, Attention, Axes, Compare, Composite, Expr, Op, Reduction, Scalar, Shape, Unary,
};

/// No mask, or an additive one.
pub fn unmasked<'b>(found: &Found<'_, 'b>) -> Option<Expr<'b>> {
    Some(attention(found, None, None)?.result)
}

/// Hidden scores become minus infinity, and then their weights become zero: the composite's own
/// definition.
pub fn zeroed<'b>(found: &Found<'_, 'b>) -> Option<Expr<'b>> {
    let causal = found_offset(found);
    Some(attention(found, causal, shown(found).filter(|_| causal.is_none()))?.result)
}

/// Hidden scores become minus infinity, so a wholly hidden row is NaN.
pub fn masked<'b>(found: &Found<'_, 'b>) -> Option<Expr<'b>> {
    let result = zeroed(found)?;
    if found_offset(found).is_some() {
        return Some(result);
    }
    Some(nan_where_hidden(|| result, shown(found)?))
}

/// NaN weights become zero, as PyTorch exports it.
pub fn guarded<'b>(found: &Found<'_, 'b>) -> Option<Expr<'b>> {
    let Built { result, value } = attention(found, None, None)?;
    Some(zeros_for_nan_weights(|| result, value))
}

/// Attention's `result`, with NaN in each row of which nothing is `shown`.
///
/// The result is built after the reduction, so that its kernel can take the rest as an epilogue.
pub fn nan_where_hidden<'b>(result: impl FnOnce() -> Expr<'b>, shown: Expr<'b>) -> Expr<'b> {
    let sees_something = shown.reduce(Reduction::Max, &[shown.rank() - 1]);
    let result = result();
    sees_something.select(result, result.like(f64::NAN))
}

/// Attention's `result`, built likewise, had its NaN weights been zero. Zero times a value that is
/// not finite is still NaN.
pub fn zeros_for_nan_weights<'b>(result: impl FnOnce() -> Expr<'b>, value: Expr<'b>) -> Expr<'b> {
    let zeros = (value * 0.0).sum(&[value.rank() - 2]);
    let result = result();
    result.compare(Compare::Ne, result).select(zeros, result)
}

struct Built<'b> {
    result: Expr<'b>,
    value: Expr<'b>,
}

/// The composite, if both dots are matrix products over the same batch and the softmax runs along
/// the keys.
fn attention<'b>(
    found: &Found<'_, 'b>,
    causal: Option<i32>,
    mask: Option<Expr<'b>>,
) -> Option<Built<'b>> {
    let scores = found.contraction("scores")?;
    let mix = found.contraction("mix")?;
    let shape = found.value("scores")?.shape();
    let rank = scores.rank;
    let batch = &shape[..rank.checked_sub(2)?];
    let row = rank - 2;
    let column = rank - 1;
    let summed = rank;
    let fits = *found.op("weights")? == Op::Composite(Composite::Softmax(column))
        && found.value("weights")?.shape() == shape
        && mix.rank == rank
        && mix.lhs.iter().copied().eq((0..=row).chain([summed]))
        && !shape.contains(&0);
    if !fits {
        return None;
    }
    let query = matrices(found.value("q")?, &scores.lhs, batch, [row, summed])?;
    let key = matrices(found.value("k")?, &scores.rhs, batch, [column, summed])?;
    let value = matrices(found.value("v")?, &mix.rhs, batch, [summed, column])?;

    let scale = Scalar::real(found.number("scale").unwrap_or(1.0));
    let second = found.value("second").map(|second| second.reshape(&shape));
    let bias = found.value("bias").into_iter().chain(second).reduce(|first, second| first + second);
    let attention =
        Attention { scale, causal, bias: bias.is_some(), mask: mask.is_some(), finite: false };
    let args: Vec<Expr<'b>> = [query, key, value]
        .into_iter()
        .chain(bias)
        .chain(mask.map(|mask| mask.broadcast(&shape)))
        .collect();
    scale.to_f64().is_finite().then(|| Built { result: attention.output(&args), value })
}

/// An operand as a whole `batch` of matrices with the labels `last`, unless it has any other label.
fn matrices<'b>(x: Expr<'b>, labels: &Axes, batch: &[usize], last: [usize; 2]) -> Option<Expr<'b>> {
    let axis_of = |label: usize| labels.iter().position(|&other| other == label);
    let own = x.shape();
    let matrix = [axis_of(last[0])?, axis_of(last[1])?];
    let axes: Vec<Option<usize>> = (0..batch.len()).map(axis_of).chain(matrix.map(Some)).collect();
    let order: Axes = axes.iter().flatten().copied().collect();
    let narrow: Shape = axes.iter().map(|axis| axis.map_or(1, |axis| own[axis])).collect();
    let wide: Shape = batch.iter().copied().chain(matrix.map(|axis| own[axis])).collect();
    (order.len() == own.len()).then(|| x.transpose(&order).reshape(&narrow).broadcast(&wide))
}

/// Which scores count, before broadcasting.
fn shown<'b>(found: &Found<'_, 'b>) -> Option<Expr<'b>> {
    found.value("shown").or_else(|| Some(found.value("hidden")?.unary(Unary::Not)))
}

/// The causal offset of the mask that was found, if it is constant.
fn found_offset(found: &Found<'_, '_>) -> Option<i32> {
    let shown = found.constant("shown").map(|mask| (mask, true));
    let (mask, shows) = shown.or_else(|| Some((found.constant("hidden")?, false)))?;
    causal_offset(&mask, shows, &found.value("scores")?.shape())
}

/// The offset of a mask of `scores` in which each query sees the first key, and one more key than
/// the query before. `shows` is its value where a query sees a key.
pub fn causal_offset(mask: &Array, shows: bool, scores: &[usize]) -> Option<i32> {
    let visible = u8::from(shows);
    let &[queries, keys] =
        mask.ty().shape.last_chunk().filter(|&matrix| scores.last_chunk() == Some(matrix))?;
    let offset = mask
        .view::<u8>()
        .iter()
        .take(keys)
        .take_while(|&&entry| entry == visible)
        .count()
        .checked_sub(1)?;
    let is_causal = mask.view::<u8>().chunks(keys).zip((0..queries).cycle()).all(|(row, query)| {
        row.iter().enumerate().all(|(key, &entry)| (entry == visible) == (key <= query + offset))
    });
    offset.try_into().ok().filter(|_| is_causal)
}
