//! A dot over windows, by the labels of its contraction.

use crate::Refusal;
use crate::kernel::require;
use crate::work::Work;
use gradloom_ir::{Axes, Id, Op, Shape, strides};

pub struct Stencil {
    /// The dot's node.
    pub anchor: Id,
    /// The length of each label.
    pub lengths: Shape,
    /// The labels below this are the result's axes, and the others are summed.
    pub rank: usize,
    /// The image, whose windows overlap, and then the other operand.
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
        operands.sort_by_key(|operand| std::cmp::Reverse(operand.slides.len()));
        let image = &operands[0];
        require!(
            !image.slides.is_empty() && !lengths.contains(&0),
            "it needs an operand with windows of several taps"
        );

        let middle = |label: usize| lengths[label] / 2 * image.steps[label];
        let spread = |label: usize| {
            let others: usize = (0..lengths.len()).filter(|&other| other != label).map(middle).sum();
            work.spread(image.id, lengths[label], |at| at * image.steps[label] + others)
        };
        let spreads = (0..lengths.len()).map(spread).collect();
        let mut slides = image.slides.clone();
        slides.sort_by_key(|slide| image.steps[slide.windows]);
        let mut result_steps = strides(&node.ty.shape);
        result_steps.resize(lengths.len(), 0);
        Ok(Stencil { anchor, lengths, rank: contraction.rank, operands, result_steps, slides, spreads })
    }

    /// The elements of the result.
    pub fn elements(&self) -> usize {
        self.lengths[..self.rank].iter().product()
    }

    /// The terms in each sum.
    pub fn depth(&self) -> usize {
        self.lengths[self.rank..].iter().product()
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
                Vec::from_iter(movers.iter().map(|&mover| Mover {
                    step: mover.step.saturating_mul(by),
                    ..mover
                }))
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
