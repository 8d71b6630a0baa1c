//! A dot as a line of terms for each element of its result.

use crate::evaluate::Evaluator;
use crate::shader::{Index, Length, Strided, Val};
use crate::work::Work;
use gradloom_ir::{Axes, Id, Op, strides};

pub struct Terms {
    pub dot: Id,
    /// The terms of each element.
    pub depth: Length,
    /// Whether neighbours in the larger operand's memory belong to neighbouring elements.
    pub is_interleaved: bool,
    operands: [Access; 2],
}

/// An operand, and where it is read.
struct Access {
    id: Id,
    /// For each element of the result.
    by_element: Strided,
    /// For each term of that element's sum.
    by_term: Strided,
}

impl Terms {
    pub fn of(work: &Work<'_>, dot: Id) -> Terms {
        let graph = &work.graph;
        let node = &graph[dot];
        let Op::Dot(contraction) = &node.op else { unreachable!("only a dot has terms") };
        let summed = contraction.labels().summed;
        let access = |id: Id, labels: &Axes| {
            let shape = &graph[id].ty.shape;
            let steps = strides(shape);
            let axis_of = |&label: &usize| labels.iter().position(|&own| own == label);
            // An operand does not move along an axis of the result that it lacks.
            let step_of = |label| axis_of(&label).map_or(0, |axis| steps[axis]);
            let axes = (0..contraction.rank).map(|label| (node.ty.shape[label], step_of(label)));
            let by_term = Strided::of(shape, summed.iter().filter_map(axis_of));
            Access { id, by_element: Strided::new(axes), by_term }
        };
        let lhs = access(node.args[0], &contraction.lhs);
        let rhs = access(node.args[1], &contraction.rhs);

        let space = contraction.space(&graph[lhs.id].ty, &graph[rhs.id].ty);
        let depth = work.inner_length("depth", summed.iter().map(|&label| space.shape[label]));
        let size = |operand: &Access| graph[operand.id].ty.elements();
        let larger = if size(&rhs) > size(&lhs) { &rhs } else { &lhs };
        let is_interleaved = !work.runs_along(larger.id, &larger.by_term, &larger.by_element);
        Terms { dot, depth, is_interleaved, operands: [lhs, rhs] }
    }

    /// The two factors of one term of an element, widened.
    pub fn factors<'s>(
        &self,
        values: &Evaluator<'s>,
        element: Index<'s>,
        term: Index<'s>,
    ) -> [Val<'s>; 2] {
        self.operands.each_ref().map(|Access { id, by_element, by_term }| {
            values.widened(*id, by_element.offset(element) + by_term.offset(term))
        })
    }
}
