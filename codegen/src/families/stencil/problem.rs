//! A narrow dot, by the labels of its contraction.

use crate::Refusal;
use crate::kernel::require;
use crate::shader::Length;
use crate::work::Work;
use gradloom_ir::{Axes, Id, Op, Shape, strides};
use std::cmp::Reverse;

/// A convolution with more channels in a group is faster as a matrix product in workgroup memory.
/// Without windows there is less to reuse, and that holds from half as many. Measured on an H100.
const NARROW: usize = 16;

pub struct Stencil {
    /// The dot's node.
    pub anchor: Id,
    /// The length of each label.
    pub lengths: Shape,
    /// The labels below this are the result's axes, and the others are summed.
    pub rank: usize,
    /// The *image*, which has the windows or else is the larger, and then the other operand.
    pub operands: [Operand; 2],
    /// How far each label moves in the result.
    pub result_steps: Shape,
    /// The image's axes that have windows, the innermost first.
    pub slides: Vec<Slide>,
    /// How far each label moves in the image's buffer, as [`Work::spread`] counts it.
    pub spreads: Shape,
}

/// An operand, as a strided view of the node under its windows.
pub struct Operand {
    pub id: Id,
    /// How far each label moves in that node.
    pub steps: Shape,
    slides: Vec<Slide>,
}

/// The two labels that move along one axis of the image.
#[derive(Clone, Copy)]
pub struct Slide {
    pub windows: usize,
    pub taps: usize,
}

impl Stencil {
    pub fn of(work: &Work<'_>) -> Result<Stencil, Refusal> {
        let (anchor, node) = work.anchor()?;
        let Op::Dot(contraction) = &node.op else {
            return Err(Refusal::Unsupported("the region has no dot".into()));
        };
        require!(node.ty.dtype.is_float(), "it needs floats, and got {}", node.ty.dtype);
        let [lhs, rhs] = [0, 1].map(|side| &work.graph[node.args[side]].ty);
        let lengths = contraction.space(lhs, rhs).shape;
        let mut operands = [
            Operand::of(work, node.args[0], &contraction.lhs, &lengths),
            Operand::of(work, node.args[1], &contraction.rhs, &lengths),
        ];
        let size = |operand: &Operand| work.graph[operand.id].ty.elements();
        operands.sort_by_key(|operand| Reverse((operand.slides.len(), size(operand))));
        let image = &operands[0];
        require!(!lengths.contains(&0), "it needs operands with elements");
        let own_lines = |other: &Operand| {
            let unmoved = (0..contraction.rank).filter(|&label| other.steps[label] == 0);
            work.outer_length("lines", unmoved.map(|label| lengths[label]))
        };
        let sides = operands.each_ref().map(own_lines);
        let [rows, columns] = sides.map(Length::get);
        if image.slides.is_empty() {
            require!(
                !sides.iter().any(|side| side.varies() && side.get() <= NARROW),
                "it would need a shader for each number of rows"
            );
            require!(
                rows.max(columns) <= NARROW || rows.min(columns) <= NARROW / 2,
                "without windows it takes up to {} rows or columns, or {NARROW} of both",
                NARROW / 2
            );
            require!(rows.min(columns) > 1, "one row or column without windows has no reuse");
        }
        require!(rows.min(columns) <= NARROW, "it takes up to {NARROW} channels in a group");

        let middle = |label: usize| lengths[label] / 2 * image.steps[label];
        let spread = |label: usize| {
            let others: usize =
                (0..lengths.len()).filter(|&other| other != label).map(middle).sum();
            work.spread(image.id, lengths[label], |at| at * image.steps[label] + others)
        };
        let spreads = (0..lengths.len()).map(spread).collect();
        let mut slides = image.slides.clone();
        slides.sort_by_key(|slide| image.steps[slide.windows]);
        let mut result_steps = strides(&node.ty.shape);
        result_steps.resize(lengths.len(), 0);
        Ok(Stencil {
            anchor,
            lengths,
            rank: contraction.rank,
            operands,
            result_steps,
            slides,
            spreads,
        })
    }

    /// The elements of the result.
    pub fn elements(&self) -> usize {
        self.lengths[..self.rank].iter().product()
    }

    /// The terms in each sum.
    pub fn depth(&self) -> usize {
        self.lengths[self.rank..].iter().product()
    }

    /// The result's label along which the other operand does not move, and the image least.
    pub fn nearest_line(&self) -> Option<usize> {
        let [image, other] = &self.operands;
        self.nearest(
            (0..self.rank).filter(|&label| image.steps[label] > 0 && other.steps[label] == 0),
        )
    }

    /// The summed label along which the image moves least.
    pub fn nearest_summed(&self) -> Option<usize> {
        self.nearest(self.rank..self.lengths.len())
    }

    fn nearest(&self, labels: impl Iterator<Item = usize>) -> Option<usize> {
        labels.filter(|&label| self.lengths[label] > 1).min_by_key(|&label| self.spreads[label])
    }

    /// The result's labels along which the image does not move, such as a group's outputs.
    pub fn sharing_labels(&self) -> impl Iterator<Item = usize> {
        (0..self.rank).filter(|&label| self.operands[0].steps[label] == 0)
    }
}

/// A label, and how many positions of an axis one step of it moves.
#[derive(Clone, Copy)]
struct Mover {
    label: usize,
    step: usize,
}

impl Operand {
    fn of(work: &Work<'_>, mut id: Id, labels: &Axes, lengths: &[usize]) -> Operand {
        let mut axes = Vec::from_iter(labels.iter().map(|&label| vec![Mover { label, step: 1 }]));
        let mut slides = Vec::new();
        while let Op::Unfold(window) = work.graph[id].op {
            let taps = axes.remove(window.axis + 1);
            let windows = &axes[window.axis];
            if let ([windows], [taps]) = (&windows[..], &taps[..])
                && lengths[taps.label] > 1
            {
                slides.push(Slide { windows: windows.label, taps: taps.label });
            }
            let scaled = |movers: &[Mover], by: usize| {
                Vec::from_iter(
                    movers
                        .iter()
                        .map(|&mover| Mover { step: mover.step.saturating_mul(by), ..mover }),
                )
            };
            axes[window.axis] =
                [scaled(windows, window.stride), scaled(&taps, window.dilation)].concat();
            id = work.graph[id].args[0];
        }

        let mut steps = Shape::from_elem(0, lengths.len());
        for (movers, stride) in axes.iter().zip(strides(&work.graph[id].ty.shape)) {
            for mover in movers.iter().filter(|mover| lengths[mover.label] > 1) {
                steps[mover.label] = mover.step * stride;
            }
        }
        Operand { id, steps, slides }
    }
}
