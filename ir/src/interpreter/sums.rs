//! Ops that combine many elements, in the [`order`] that Exact fixes.

use super::movement::transpose;
use super::{Number, order};
use crate::{Array, Axes, Binary, Contraction, Reduction, Scalar, Type, Window, inverse};
use std::ops::Range;

pub fn reduce<N: Number>(x: &Array, reduction: Reduction, axes: &[usize], ty: Type) -> Array {
    let rows = transpose(x, &[&x.ty().other_axes(axes), axes].concat());
    let terms = N::read(&rows);
    let length = x.ty().extent(axes);
    let dtype = ty.dtype;
    let identity = N::from_scalar(reduction.identity(dtype));
    let op = reduction.binary();
    N::write(
        ty,
        (0..).map(|row: usize| {
            order::reduce(&terms[row * length..][..length], identity, |a, b| a.binary(op, b, dtype))
        }),
    )
}

pub fn cumsum<N: Number>(x: &Array, axis: usize) -> Array {
    let last = [&x.ty().other_axes(&[axis])[..], &[axis]].concat();
    let rows = transpose(x, &last);
    let mut sums = N::read(&rows).into_owned();
    for row in sums.chunks_mut(x.ty().shape[axis]) {
        order::running(row, &|a, b| a.binary(Binary::Add, b, x.ty().dtype));
    }
    transpose(&N::write(rows.ty().clone(), sums.into_iter()), &inverse(&last))
}

pub fn fold<N: Number>(x: &Array, window: Window, ty: Type) -> Array {
    let [outer, length, inner] = ty.around(window.axis);
    let terms = N::read(x);
    let count = window.count(length);
    let mut sums = vec![N::default(); ty.elements()];
    for (plane, position) in
        (0..outer).flat_map(|plane| (0..window.size).map(move |position| (plane, position)))
    {
        for which in 0..count {
            let from = ((plane * count + which) * window.size + position) * inner;
            let to = (plane * length + which * window.stride + position * window.dilation) * inner;
            for (sum, &term) in sums[to..][..inner].iter_mut().zip(&terms[from..]) {
                *sum = sum.binary(Binary::Add, term, ty.dtype);
            }
        }
    }
    N::write(ty, sums.into_iter())
}

/// In each block of the summed positions, a chain of fused multiply-adds runs from zero, left to
/// right.
pub fn dot<N: Number>(lhs: &Array, rhs: &Array, contraction: &Contraction) -> Array {
    let operands = [lhs, rhs];
    let labels = contraction.labels();
    let space = contraction.space(lhs.ty(), rhs.ty());
    let [batches, rows, columns, depth] = contraction.sizes(lhs.ty(), rhs.ty());
    let arrange = |x: &Array, own: &Axes, wanted: [&[usize]; 3]| {
        let axis_of = |label: &usize| own.iter().take_while(|&other| other != label).count();
        transpose(x, &wanted.concat().iter().map(axis_of).collect::<Axes>())
    };
    let lhs = arrange(lhs, &contraction.lhs, [&labels.batch, &labels.rows, &labels.summed]);
    let rhs = arrange(rhs, &contraction.rhs, [&labels.batch, &labels.summed, &labels.columns]);
    let a = N::read(&lhs);
    let b = N::read(&rhs);

    let add = |left: Vec<N>, right: Vec<N>| {
        left.iter().zip(right).map(|(x, y)| x.binary(Binary::Add, y, space.dtype)).collect()
    };
    let products = (0..batches * rows).flat_map(|row| {
        let a = &a[row * depth..];
        let b = &b[row / rows * depth * columns..];
        order::tree(
            0..depth,
            &|block: Range<usize>| chains(&a[block.clone()], &b[block.start * columns..], columns),
            &add,
        )
    });
    let computed: Axes =
        [labels.batch, labels.rows, labels.columns].into_iter().flatten().collect();
    let shape: Axes = computed.iter().map(|&label| space.shape[label]).collect();
    let sums = transpose(&N::write(Type::new(space.dtype, &shape), products), &inverse(&computed));
    if contraction.bands.is_empty() { sums } else { within_bands(&sums, operands, contraction) }
}

/// `sums`, with each NaN taken again without the terms that are padding.
fn within_bands(sums: &Array, [lhs, rhs]: [&Array; 2], contraction: &Contraction) -> Array {
    let space = contraction.space(lhs.ty(), rhs.ty());
    let depth: usize = space.shape[contraction.rank..].iter().product();
    let factor = |x: &Array, labels: &Axes, point: usize| {
        let position = labels.iter().fold(0, |outer, &label| {
            let [_, length, step] = space.around(label);
            outer * length + point / step % length
        });
        x.get(position).to_f64()
    };
    let sum = |(element, first): (usize, Scalar)| {
        if !first.to_f64().is_nan() {
            return first;
        }
        let product = |term| {
            let point = element * depth + term;
            factor(lhs, &contraction.lhs, point) * factor(rhs, &contraction.rhs, point)
        };
        Scalar::float(space.dtype, contraction.sum_in_bands(&space, element, product))
    };
    Array::from_scalars(sums.ty().clone(), sums.scalars().enumerate().map(sum))
}

/// One chain for each column of `matrix`.
fn chains<N: Number>(row: &[N], matrix: &[N], columns: usize) -> Vec<N> {
    #[inline(always)]
    fn portable<N: Number>(row: &[N], matrix: &[N], columns: usize) -> Vec<N> {
        let mut sums = vec![N::default(); columns];
        for (&factor, terms) in row.iter().zip(matrix.chunks(columns)) {
            for (sum, &term) in sums.iter_mut().zip(terms) {
                *sum = factor.fused(term, *sum);
            }
        }
        sums
    }

    // Baseline x86-64 has no fused multiply-add, and a library call for each gives the same bits
    // far more slowly.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("fma") {
        #[target_feature(enable = "fma")]
        fn with_instruction<N: Number>(row: &[N], matrix: &[N], columns: usize) -> Vec<N> {
            portable(row, matrix, columns)
        }
        // SAFETY: the processor has the one feature that the function enables.
        return unsafe { with_instruction(row, matrix, columns) };
    }
    portable(row, matrix, columns)
}
