//! A dot whose result is folded: a transposed convolution, or the gradient of a convolution by its
//! input.
//!
//! ```text
//! windows[.., i, k] = sum over channels of image[.., i] * filter[.., k]     a dot
//! full[.., i * stride + k * dilation] += windows[.., i, k]                  a fold, for each axis
//! result = full[.., kept]                                                   without the padding
//! ```

use super::frames::{Frame, reframe};
use gradloom_ir::{Band, Builder, Contraction, DType, Expr, Graph, Op, Shape, Span, Window};
use std::ops::Range;

/// A dot, or the sum of two as in a tangent, with its folds.
#[derive(Clone)]
pub(super) struct FoldedDot<'b> {
    pub dots: Vec<Dot<'b>>,
    /// The innermost comes first.
    pub folds: Vec<Fold>,
}

/// The fold of one axis.
#[derive(Clone)]
pub(super) struct Fold {
    /// Its `axis` is the dot's label that counts the windows. The next label counts the taps.
    pub window: Window,
    /// How many windows there are.
    pub count: usize,
    /// The positions that are kept. Those that no window covers are zero.
    pub kept: Range<usize>,
}

/// A dot whose operands can be replaced by views of them.
#[derive(Clone)]
pub(super) struct Dot<'b> {
    pub factors: [Factor<'b>; 2],
    /// The labels below this are the result's axes.
    pub rank: usize,
}

/// An operand of a dot.
#[derive(Clone)]
pub(super) struct Factor<'b> {
    pub value: Expr<'b>,
    pub labels: Vec<usize>,
}

impl Fold {
    /// The dot's label that counts the windows.
    pub fn label(&self) -> usize {
        self.window.axis
    }

    /// The dot's label that counts the taps.
    pub fn tap_label(&self) -> usize {
        self.window.axis + 1
    }

    /// The same fold, with its windows as taps and its taps as windows. A term's position,
    /// `i * stride + k * dilation`, is symmetric in the two.
    pub fn swapped(&self) -> Fold {
        let Window { axis, size, stride, dilation } = self.window;
        let window = Window { axis, size: self.count, stride: dilation, dilation: stride };
        Fold { window, count: size, kept: self.kept.clone() }
    }

    /// The positions from the first window's start to the last one's end.
    pub fn covered(&self) -> usize {
        (self.count - 1) * self.window.stride + self.window.reach()
    }
}

impl<'b> FoldedDot<'b> {
    pub fn builder(&self) -> &'b Builder {
        self.dots[0].factors[0].value.builder
    }

    pub fn dtype(&self) -> DType {
        self.dots[0].factors[0].value.dtype()
    }

    /// A graph of what `build` makes of it, with its operands as inputs.
    pub fn alone(&self, build: impl for<'c> Fn(&FoldedDot<'c>) -> Expr<'c>) -> Option<Graph> {
        let factors = self.dots.iter().flat_map(|dot| &dot.factors);
        let types = Vec::from_iter(factors.map(|factor| factor.value.ty()));
        let graph = Graph::function(&types, |_, inputs| {
            let mut dots = Vec::new();
            for (dot, values) in self.dots.iter().zip(inputs.chunks(2)) {
                let factor = |side: usize| Factor {
                    value: values[side],
                    labels: dot.factors[side].labels.clone(),
                };
                dots.push(Dot { factors: [factor(0), factor(1)], rank: dot.rank });
            }
            vec![build(&FoldedDot { dots, folds: self.folds.clone() })]
        });
        graph.ok()
    }

    /// The elements of all windows together.
    pub fn window_elements(&self) -> usize {
        self.dots[0].elements()
    }

    /// The elements of one dot's operands.
    pub fn operand_elements(&self) -> usize {
        self.dots[0].factors.iter().map(|factor| factor.value.ty().elements()).sum()
    }

    /// The result's shape.
    pub fn shape(&self) -> Shape {
        let mut shape = self.dots[0].shape();
        for fold in &self.folds {
            shape[fold.label()] = fold.kept.len();
        }
        let is_tap = |label: usize| self.folds.iter().any(|fold| fold.tap_label() == label);
        (0..shape.len()).filter(|&label| !is_tap(label)).map(|label| shape[label]).collect()
    }

    /// The labels of the result that no fold touches, such as the batch and the channels.
    pub fn unfolded_labels(&self) -> impl Iterator<Item = usize> {
        let is_folded = |label: usize| {
            self.folds.iter().any(|fold| label == fold.label() || label == fold.tap_label())
        };
        (0..self.dots[0].rank).filter(move |&label| !is_folded(label))
    }

    /// The same with only `span` of the dots' positions along `label`.
    pub fn narrowed(&self, label: usize, span: Span) -> FoldedDot<'b> {
        let mut narrowed = self.clone();
        let factors = narrowed.dots.iter_mut().flat_map(|dot| &mut dot.factors);
        for factor in factors.filter(|factor| factor.labels.contains(&label)) {
            factor.narrow(label, span);
        }
        narrowed
    }

    /// Replaces a fold by its [`Fold::swapped`]. The result stays the same.
    pub fn swap(&mut self, fold: usize) {
        let fold = &mut self.folds[fold];
        *fold = fold.swapped();
        let factors = self.dots.iter_mut().flat_map(|dot| &mut dot.factors);
        for label in factors.flat_map(|factor| &mut factor.labels) {
            if *label == fold.label() {
                *label = fold.tap_label();
            } else if *label == fold.tap_label() {
                *label = fold.label();
            }
        }
    }

    /// The sum of what `build` makes of each dot.
    pub fn sum_of(&self, build: impl Fn(&Dot<'b>) -> Expr<'b>) -> Expr<'b> {
        self.dots.iter().map(build).reduce(|a, b| a + b).expect("there is a dot")
    }

    /// Folds `windows`, which has the dots' shape, as the traced ops do.
    pub fn fold(&self, windows: Expr<'b>) -> Expr<'b> {
        let mut folded = windows;
        for (done, fold) in self.folds.iter().enumerate() {
            let axis = axis_after(&self.folds[..done], fold.label());
            folded = folded.apply(Op::Fold(Window { axis, ..fold.window }, fold.covered()));
        }
        let frames = self.folds.iter().map(|fold| Frame {
            axis: axis_after(&self.folds, fold.label()),
            start: fold.kept.start as isize,
            length: fold.kept.len(),
        });
        reframe(folded, frames)
    }
}

/// The axis that a label of the dot has become after `folds`.
pub(super) fn axis_after(folds: &[Fold], label: usize) -> usize {
    label - folds.iter().filter(|fold| fold.label() < label).count()
}

impl<'b> Dot<'b> {
    /// The operand that has `label`, which the other lacks.
    pub fn factor_mut(&mut self, label: usize) -> &mut Factor<'b> {
        let side = usize::from(!self.factors[0].labels.contains(&label));
        &mut self.factors[side]
    }

    /// A label above all that it has.
    pub fn fresh_label(&self) -> usize {
        self.factors.iter().flat_map(|factor| &factor.labels).max().map_or(0, |last| last + 1)
    }

    fn contraction(&self) -> Contraction {
        let [lhs, rhs] = &self.factors;
        Contraction::new(&lhs.labels, &rhs.labels, &Vec::from_iter(0..self.rank))
    }

    /// The length of each label.
    fn space(&self) -> Shape {
        let [lhs, rhs] = &self.factors;
        self.contraction().space(&lhs.value.ty(), &rhs.value.ty()).shape
    }

    fn shape(&self) -> Shape {
        self.space()[..self.rank].into()
    }

    /// The elements of the result.
    pub fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    /// The terms in each sum.
    pub fn depth(&self) -> usize {
        self.space()[self.rank..].iter().product()
    }

    pub fn build(&self) -> Expr<'b> {
        self.build_within(Vec::new())
    }

    /// The dot, whose terms outside `bands` are padding.
    pub fn build_within(&self, bands: Vec<Band>) -> Expr<'b> {
        let [lhs, rhs] = &self.factors;
        lhs.value.dot(Contraction { bands, ..self.contraction() }, rhs.value)
    }

    /// A dot of depth one as a product of broadcasts. The two differ only in the sign of a zero,
    /// which a fold loses.
    pub fn elementwise(&self) -> Expr<'b> {
        let shape = self.shape();
        let [lhs, rhs] = self.factors.clone().map(|mut factor| {
            factor.sort_axes();
            let own = |label| if factor.labels.contains(&label) { shape[label] } else { 1 };
            factor.value.reshape(&Vec::from_iter((0..self.rank).map(own)))
        });
        lhs * rhs
    }
}

impl Factor<'_> {
    pub fn axis_of(&self, label: usize) -> usize {
        self.labels.iter().position(|&own| own == label).expect("the operand has the label")
    }

    /// Puts the axes in the order of their labels: those of the result, and then the summed ones.
    fn sort_axes(&mut self) {
        let mut order = Vec::from_iter(0..self.labels.len());
        order.sort_by_key(|&axis| self.labels[axis]);
        self.value = self.value.transpose(&order);
        self.labels.sort_unstable();
    }

    /// Keeps only `span` of the positions along `label`.
    pub fn narrow(&mut self, label: usize, span: Span) {
        self.value = self.value.slice(self.axis_of(label), span);
    }
}
