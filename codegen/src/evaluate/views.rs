//! Ops that move elements: where each position of the result is read from.

use super::{Evaluator, constant};
use crate::shader::{I32, Index, Kind, Length, Place, Strided, Val};
use gradloom_ir::{DType, Id, Op, Scalar, Type, strides};

/// A row-major position as its parts before, along and after `axis`.
pub fn split<'s>(at: Index<'s>, ty: &Type, axis: usize) -> [Index<'s>; 3] {
    let [_, length, inner] = ty.around(axis);
    [at / inner / length, at / inner % length, at % inner]
}

/// The inverse of [`split`].
pub fn join<'s>([outer, along, inner]: [Index<'s>; 3], ty: &Type, axis: usize) -> Index<'s> {
    let [_, length, step] = ty.around(axis);
    (outer * length + along) * step + inner
}

impl<'s> Evaluator<'s> {
    pub(super) fn moved(&self, id: Id, at: Index<'s>) -> Val<'s> {
        let graph = self.graph;
        let node = &self.graph[id];
        let ty = &node.ty;
        let x = node.args[0];
        let from = &graph[node.args[0]].ty;
        let steps = strides(&from.shape);
        match &node.op {
            Op::Transpose(order) => {
                self.value(x, Strided::of(&from.shape, order.iter().copied()).offset(at))
            }
            Op::Broadcast(_) => self.broadcast(x, ty, at),
            Op::Slice(spans) => {
                let axes = || spans.iter().zip(&steps);
                let start: usize = axes().map(|(span, step)| span.start * step).sum();
                let view = Strided::new(
                    axes().map(|(span, step)| (span.length, span.step.saturating_mul(*step))),
                );
                self.value(x, view.offset(at) + start)
            }
            &Op::Reverse(axis) => {
                let [outer, along, inner] = split(at, ty, axis);
                self.value(
                    x,
                    join([outer, along.subtracted_from(ty.shape[axis] - 1), inner], ty, axis),
                )
            }
            Op::Unfold(window) => {
                let [outer, length, inner] = from.around(window.axis);
                let windows = (window.count(length), window.stride.saturating_mul(inner));
                let within = (window.size, window.dilation.saturating_mul(inner));
                self.value(
                    x,
                    Strided::new([(outer, length * inner), windows, within, (inner, 1)]).offset(at),
                )
            }
            Op::Pad(edges, fill) => {
                let mut at = at;
                let mut padded = ty.clone();
                let mut inside = self.shader.truth(from.elements() > 0);
                for (axis, edge) in
                    edges.iter().enumerate().filter(|&(axis, _)| from.shape[axis] != ty.shape[axis])
                {
                    if inside.bits() == Some(0) {
                        break;
                    }
                    let [outer, along, inner] = split(at, &padded, axis);
                    let span = edge.span(from.shape[axis]);
                    let Place { inside: is_within, at: offset } = along
                        .among(span.start, self.axis_length(span.end() - span.start, from, axis));
                    padded.shape[axis] = span.length;
                    inside = inside & is_within & (offset % span.step).is_zero();
                    at = join([outer, offset / span.step, inner], &padded, axis);
                }
                self.value_or(x, at, inside, constant(self.shader, *fill))
            }
            &Op::Concat(axis) => {
                let [outer, along, inner] = split(at, ty, axis);
                let mut start = 0;
                let mut value = None;
                for &part in &node.args {
                    let length = graph[part].ty.shape[axis];
                    let Place { inside, at: offset } =
                        along.among(start, self.axis_length(length, ty, axis));
                    start += length;
                    if inside.bits() != Some(0) {
                        let own =
                            self.value(part, join([outer, offset, inner], &graph[part].ty, axis));
                        value = Some(value.map_or(own, |earlier| inside.select(own, earlier)));
                    }
                }
                value.unwrap_or_else(|| self.zero(ty.dtype))
            }
            &Op::Gather(axis) => {
                let [outer, _, inner] = split(at, ty, axis);
                let Place { inside, at: along } =
                    self.index(node.args[1], ty, at, from.shape[axis]);
                self.value_or(
                    x,
                    join([outer, along, inner], from, axis),
                    inside,
                    self.zero(ty.dtype),
                )
            }
            &Op::Fold(window, _) => self.fold(id, window, at),
            op => unreachable!("partitioning leaves {} to a family or to memory", op.name()),
        }
    }

    /// Where `indices`, broadcast to `ty`, points in an axis of `length`, and whether that is in
    /// range.
    pub fn index(&self, indices: Id, ty: &Type, at: Index<'s>, length: usize) -> Place<'s> {
        let mut index = self.broadcast(indices, ty, at);
        if index.ty() != I32 {
            index = self.shader.library("long_to_index", I32, &[index]);
        }
        let wrapped =
            index.compare("<", index.like(0)).select(index + index.like(length as i32), index);
        wrapped.bitcast(Kind::U32).hint("index").any_position().clamped(length)
    }

    /// The `length` of a stretch of an axis of `ty`. If it varies, its guard keeps quads whole.
    fn axis_length(&self, length: usize, ty: &Type, axis: usize) -> Length {
        let varies = self.job.varying.is_some_and(|varying| varying.must_vary(length));
        let length = if varies { Length::varying("part", length) } else { length.into() };
        if ty.around(axis)[2] == 1 { length.in_quads() } else { length }
    }

    fn broadcast(&self, x: Id, ty: &Type, at: Index<'s>) -> Val<'s> {
        let from = &self.graph[x].ty.shape;
        let steps = from
            .iter()
            .zip(strides(from))
            .map(|(&length, step)| if length == 1 { 0 } else { step });
        self.value(x, Strided::new(ty.shape.iter().copied().zip(steps)).offset(at))
    }

    fn value_or(&self, x: Id, at: Index<'s>, inside: Val<'s>, otherwise: Val<'s>) -> Val<'s> {
        if inside.bits() == Some(0) {
            otherwise
        } else {
            inside.select(self.value(x, at), otherwise)
        }
    }

    pub fn zero(&self, dtype: DType) -> Val<'s> {
        constant(self.shader, Scalar::integer(dtype, 0))
    }
}
