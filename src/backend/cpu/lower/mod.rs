//! From a region to stages.
//!
//! Lowering goes backward from the outputs. Views of memory become strides, and elementwise ops
//! join the tape of the stage that reads them. Any other value gets a stage of its own, and a place
//! in the scratch memory.

mod attention;
mod block;
mod dot;
mod fuse;
mod indexing;
mod pairs;
mod prepare;
mod slabs;
mod windows;

use super::Setting;
use super::layout::MemoryLayout;
use super::linalg::Matrices;
use super::memory::{Buffer, View};
use super::padding::{Pad, Padded};
use super::quantised::QuantisedProduct;
use super::reduce::Reduce;
use super::scattered::Gather;
use super::stage::Stages;
use super::sweep::Sweep;
use super::tape::{Action, Step, Tape};
use gradloom_ir::{Array, Composite, Formula, Graph, Id, Op, Reduction, Scalar, Span, Type};
use gradloom_passes::indexing::is_selection;

/// The stages of `region`, whose inputs lie at `inputs`.
pub(super) fn lower(region: &Graph, inputs: Vec<View>, setting: Setting) -> Stages {
    let whole = lower_whole(region, inputs.clone(), setting);
    let Some(slabs) = slabs::in_slabs(region, &inputs, whole.temporary_bytes(), setting) else {
        return whole;
    };
    let mut stages = Stages::default();
    stages.push(slabs);
    stages
}

fn lower_whole(region: &Graph, inputs: Vec<View>, setting: Setting) -> Stages {
    let graph = &prepare::prepare(region);
    let mut lowering = Lowering {
        graph,
        setting,
        stages: Stages::default(),
        views: vec![None; graph.nodes.len()],
    };
    graph.inputs().zip(inputs).for_each(|((id, ..), view)| lowering.views[id.index()] = Some(view));

    let outputs = graph
        .outputs
        .iter()
        .enumerate()
        .filter(|(_, output)| graph[output.value].ty.elements() > 0);
    let mut targets = Vec::from_iter(outputs.map(|(position, output)| {
        (output.value, View::dense(Buffer::Output(position), &graph[output.value].ty))
    }));
    targets.sort_by_key(|&(id, _)| id);
    lowering.pairs(&mut targets);
    targets.retain(|(id, target)| {
        lowering.views[id.index()].is_some() || !lowering.place(*id, target)
    });
    lowering.compute(targets);
    lowering.stages
}

struct Lowering<'g> {
    graph: &'g Graph,
    setting: Setting,
    stages: Stages,
    /// Where each value lies, once it is in memory.
    views: Vec<Option<View>>,
}

impl Lowering<'_> {
    /// A value in memory.
    fn view(&mut self, id: Id) -> View {
        let node = &self.graph[id];
        let view = match (&self.views[id.index()], &node.op) {
            (Some(view), _) => view.clone(),
            (_, Op::Constant(array)) => View::dense(Buffer::Constant(array.clone()), &node.ty),
            (_, &Op::Fill(value, _)) => everywhere(value, node.ty.elements()),
            (_, Op::Reshape(_)) => self.view(node.args[0]),
            (_, op) if op.is_view() && !matches!(op, Op::Pad(..)) && !self.crops_fold(id) => {
                let from = &self.graph[node.args[0]].ty.shape;
                let (view, layout) =
                    self.strided(node.args[0], |layout| layout.viewed(op, from, &node.ty.shape));
                view.with_layout(layout)
            }
            _ => {
                let target = self.temporary(&node.ty);
                if !self.place(id, &target) {
                    self.compute(vec![(id, target.clone())]);
                }
                target
            }
        };
        self.views[id.index()].insert(view).clone()
    }

    /// A value in memory, with what `express` makes of its layout. The value is copied if that
    /// takes a dense one.
    fn strided<T>(&mut self, id: Id, express: impl Fn(&MemoryLayout) -> Option<T>) -> (View, T) {
        let view = self.view(id);
        if let Some(expressed) = express(&view.layout) {
            return (view, expressed);
        }
        let copy = self.temporary(&self.graph[id].ty);
        self.copy(view, copy.clone());
        let expressed = express(&copy.layout).expect("strides express any view of a dense tensor");
        (self.views[id.index()].insert(copy).clone(), expressed)
    }

    fn dense(&mut self, id: Id) -> View {
        self.strided(id, |layout| layout.is_dense().then_some(())).0
    }

    /// Whether a value already lies in memory, dense.
    fn is_dense(&self, id: Id) -> bool {
        let node = &self.graph[id];
        match &self.views[id.index()] {
            Some(view) => view.layout.is_dense(),
            None => matches!(node.op, Op::Reshape(_)) && self.is_dense(node.args[0]),
        }
    }

    fn temporary(&mut self, ty: &Type) -> View {
        View::dense(self.stages.reserve(ty.bytes()), ty)
    }

    fn copy(&mut self, from: View, to: View) {
        let rows = to.layout.elements();
        let load = load(from);
        let store = Step { action: Action::Store(to), args: [0][..].into(), ..load.clone() };
        self.stages.push(Sweep { tape: Tape::new(vec![load, store], self.setting), rows });
    }

    /// Writes a value that no tape can compute to the dense `target`, and says whether it is one.
    fn place(&mut self, id: Id, target: &View) -> bool {
        let graph = self.graph;
        let node = &self.graph[id];
        let simd = self.setting.simd;
        let Some(from) = node.args.first().map(|&arg| &graph[arg].ty) else { return false };
        let part = |spans: Vec<Span>| {
            let lengths = Vec::from_iter(spans.iter().map(|span| span.length));
            let layout = target.layout.viewed(&Op::Slice(spans.into()), &node.ty.shape, &lengths);
            target.with_layout(layout.expect("the target is dense"))
        };
        match &node.op {
            Op::Pad(edges, value)
                if edges.iter().all(|edge| edge.between == 0) && self.is_dense(node.args[0]) =>
            {
                let padded = Padded::new(self.dense(node.args[0]), &from.shape, edges, *value);
                self.stages.push(Pad { padded, result: target.clone(), simd });
            }
            Op::Pad(edges, value) => {
                self.copy(everywhere(*value, node.ty.elements()), target.clone());
                let spans = edges.iter().zip(&from.shape).map(|(edge, &length)| edge.span(length));
                self.compute(vec![(node.args[0], part(spans.collect()))]);
            }
            &Op::Concat(axis) => {
                let mut start = 0;
                for &arg in &node.args {
                    let mut spans = Vec::from_iter(
                        graph[arg].ty.shape.iter().map(|&length| Span::new(0, length)),
                    );
                    (spans[axis].start, start) = (start, start + spans[axis].length);
                    self.compute(vec![(arg, part(spans))]);
                }
            }
            &Op::Gather(axis) => {
                let table = self.dense(node.args[0]);
                let indices = self.view(node.args[1]);
                let count = node.ty.shape[axis];
                self.stages.push(Gather {
                    table,
                    indices,
                    shape: from.around(axis),
                    count,
                    result: target.clone(),
                });
            }
            Op::Fold(..) => self.fold(id, None, target),
            Op::Slice(spans) if self.crops_fold(id) => self.fold(node.args[0], Some(spans), target),
            Op::Composite(Composite::Quantised(op)) => {
                let operands = node.args.iter().map(|&arg| self.dense(arg)).collect();
                let depth = from.shape[from.rank() - 1];
                let sizes = [from.elements() / depth, graph[node.args[1]].ty.shape[1], depth];
                self.stages.push(QuantisedProduct {
                    operands,
                    sizes,
                    format: op.format,
                    result: target.clone(),
                    simd,
                });
            }
            Op::Reduce(op, axes) if Formula::of(graph, node) == Formula::Reduce => {
                let first = axes.iter().copied().find(|&axis| from.shape[axis] > 1).unwrap_or(0);
                let outer = from.around(first)[0];
                let length = from.extent(axes);
                let terms = self.reduced_terms(node.args[0]);
                self.reduce(*op, terms, [outer, length, node.ty.elements() / outer], target);
            }
            &Op::Linalg(op) => {
                let operands = [0, node.args.len() - 1].map(|arg| self.dense(node.args[arg]));
                let shape = from.around(from.rank() - 2);
                self.stages.push(Matrices { op, operands, shape, result: target.clone(), simd });
            }
            &Op::Scatter(axis, reduction) => self.scatter(node, axis, reduction, target),
            &Op::CumSum(axis) => self.cumsum(node, axis, target),
            Op::ArgSort { .. } => self.sort(node, &node.ty, target),
            Op::Slice(_) if is_selection(graph, node) => {
                self.sort(&graph[node.args[0]], &node.ty, target)
            }
            _ => return false,
        }
        self.views[id.index()] = Some(target.clone());
        true
    }

    /// A reduction of the middle axis of `shape`. A long one takes two stages.
    fn reduce(&mut self, op: Reduction, terms: Tape, shape: [usize; 3], target: &View) {
        let simd = self.setting.simd;
        let segment = Reduce::segment(shape);
        let partial = [shape[0], shape[1].div_ceil(segment), shape[2]];
        let result = if partial[1] == 1 {
            target.clone()
        } else {
            self.temporary(&Type::new(target.dtype, &partial))
        };
        self.stages.push(Reduce {
            op,
            terms,
            shape,
            block: Reduce::block_length(op, target.dtype),
            segment,
            result: result.clone(),
            simd,
        });
        if partial[1] > 1 {
            let terms = Tape::new(vec![load(result)], self.setting);
            let result = target.clone();
            self.stages.push(Reduce {
                op,
                terms,
                shape: partial,
                block: 1,
                segment: partial[1],
                result,
                simd,
            });
        }
    }
}

fn everywhere(value: Scalar, count: usize) -> View {
    View {
        buffer: Buffer::Constant(Array::fill(value, &[])),
        dtype: value.dtype(),
        layout: MemoryLayout::line(count, 0),
    }
}

fn load(view: View) -> Step {
    Step { dtype: view.dtype, action: Action::Load(view), args: Default::default(), columns: 1 }
}
