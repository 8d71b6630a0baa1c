//! Recognising sliding windows and their folds, so that neither is ever stored whole.

use super::Lowering;
use crate::backend::cpu::fold::{Fold, Level};
use crate::backend::cpu::layout::MemoryLayout;
use crate::backend::cpu::memory::{Buffer, View};
use crate::backend::cpu::padding::Padded;
use gradloom_ir::{DType, Edge, Elementwise, Id, Op, Scalar, Span, Window};
use std::sync::Arc;

/// A padded copy may be this many times as large as its source. A larger one is made in parts, on
/// demand, which is slower.
const MOST_GROWTH: usize = 2;
/// It may always have this many bytes.
const SMALL_COPY: usize = 256 << 10;

/// A value that is a view of windows.
pub struct Windows {
    /// What they slide over. It may be a pad.
    image: Id,
    /// Their offsets in a dense copy of the image.
    pub layout: MemoryLayout,
    /// Whether such a copy would take too much memory for its padding.
    pub is_mostly_padding: bool,
}

/// Folds of distinct axes, one of another.
struct Folds {
    /// The last fold first.
    levels: Vec<Level>,
    /// The first fold's operand.
    terms: Id,
    /// The axes of that in the order that [`Fold`] wants.
    order: Vec<usize>,
}

/// What an axis of a fold's operand counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// The position in the window of this level.
    Tap(usize),
    /// This axis of the last fold's result.
    Result(usize),
}

impl Lowering<'_> {
    /// A value as windows, if it is a view that unfolds something.
    pub(super) fn windows(&self, id: Id) -> Option<Windows> {
        let graph = self.graph;
        let is_strided = |id: Id| graph[id].op.is_view() && !matches!(graph[id].op, Op::Pad(..));
        let below = |&id: &Id| is_strided(id).then(|| graph[id].args[0]);
        let chain = Vec::from_iter(std::iter::successors(Some(id), below));
        let slides = |&id: &Id| matches!(graph[id].op, Op::Unfold(window) if window.size > 1);
        chain.iter().position(slides)?;
        let pad = self.edges(chain[chain.len() - 1]).map(|_| chain.len() - 1);
        let first_unfold = chain.iter().rposition(|&id| matches!(graph[id].op, Op::Unfold(_)))?;
        let views = &chain[..pad.unwrap_or(first_unfold + 1)];
        let image = chain[views.len()];

        let ty = &graph[image].ty;
        let mut layout = MemoryLayout::line(ty.elements(), 1);
        for node in views.iter().rev().map(|&id| &graph[id]) {
            if !matches!(node.op, Op::Reshape(_)) {
                layout = layout.viewed(&node.op, &graph[node.args[0]].ty.shape, &node.ty.shape)?;
            }
        }
        let is_mostly_padding = pad.is_some()
            && ty.bytes() > SMALL_COPY.max(MOST_GROWTH * graph[graph[image].args[0]].ty.bytes());
        Some(Windows { image, layout, is_mostly_padding })
    }

    /// The edges and the value of a pad that puts nothing between elements.
    fn edges(&self, id: Id) -> Option<(&[Edge], Scalar)> {
        let Op::Pad(edges, value) = &self.graph[id].op else { return None };
        edges.iter().all(|edge| edge.between == 0).then_some((edges, *value))
    }

    /// The windows, over an image that gets its padding as it is read.
    pub(super) fn padded(&mut self, windows: &Windows) -> View {
        let graph = self.graph;
        let image = &graph[windows.image];
        let dtype = image.ty.dtype;
        let (source, edges, value) = match self.edges(windows.image) {
            Some((edges, value)) => (image.args[0], edges.to_vec(), value),
            None => {
                (windows.image, vec![Edge::default(); image.ty.rank()], Scalar::integer(dtype, 0))
            }
        };
        let padded = Padded::new(self.dense(source), &graph[source].ty.shape, &edges, value);
        View { buffer: Buffer::Padded(Arc::new(padded)), dtype, layout: windows.layout.clone() }
    }

    /// Whether a value only cuts the ends off the axes that have just been folded, as the gradient
    /// of padding does.
    pub(super) fn crops_fold(&self, id: Id) -> bool {
        let node = &self.graph[id];
        let Op::Slice(spans) = &node.op else { return false };
        let source = node.args[0];
        if !self.is_pending_fold(source) {
            return false;
        }
        let levels = self.folds(source).levels;
        spans.iter().zip(&self.graph[source].ty.shape).enumerate().all(|(axis, (span, &length))| {
            let is_folded = levels.iter().any(|level| level.window.axis == axis);
            span.step == 1 && (is_folded || span.length == length)
        })
    }

    /// Writes a fold, or the part `kept` of it, to the dense `target`.
    pub(super) fn fold(&mut self, id: Id, kept: Option<&[Span]>, target: &View) {
        let shape = self.graph[id].ty.shape.clone();
        let whole = || shape.iter().map(|&length| Span::new(0, length)).collect();
        let kept = kept.map_or_else(whole, <[Span]>::to_vec);
        let Folds { levels, terms, order } = self.folds(id);
        let terms = self.terms(terms, &order);
        self.stages.push(Fold::new(terms, levels, shape, kept, target.clone(), self.setting.simd));
    }

    fn is_pending_fold(&self, id: Id) -> bool {
        matches!(self.graph[id].op, Op::Fold(..)) && self.views[id.index()].is_none()
    }

    /// The fold at `id`, with those before it that one stage can take too.
    fn folds(&self, id: Id) -> Folds {
        let graph = self.graph;
        let mut roles = Vec::from_iter((0..graph[id].ty.rank()).map(Role::Result));
        let mut levels: Vec<Level> = Vec::new();
        let mut terms = id;
        loop {
            let (fold, rounding) = self.before_rounding(terms);
            let Op::Fold(window, _) = graph[fold].op else { break };
            let Role::Result(axis) = roles[window.axis] else { break };
            if !levels.is_empty()
                && (!self.is_pending_fold(fold)
                    || levels.iter().any(|level| level.window.axis == axis))
            {
                break;
            }
            roles.insert(window.axis + 1, Role::Tap(levels.len()));
            levels.push(Level { window: Window { axis, ..window }, rounding });
            terms = graph[fold].args[0];
        }
        let mut order = Vec::from_iter(0..roles.len());
        order.sort_by_key(|&axis| roles[axis]);
        Folds { levels, terms, order }
    }

    /// What a value is a cast of to a half type and back, with that type, or else the value itself.
    fn before_rounding(&self, id: Id) -> (Id, Option<DType>) {
        let graph = self.graph;
        match super::prepare::half_under(graph, id).map(|half| &graph[half]) {
            Some(half)
                if matches!(half.op, Op::Map(Elementwise::Cast(_)))
                    && graph[half.args[0]].ty.dtype == DType::F32 =>
            {
                (half.args[0], Some(half.ty.dtype))
            }
            _ => (id, None),
        }
    }
}
