//! Binding a buffer from an offset, so that kernels which read different slices share shaders.
//!
//! Each step of an unrolled loop reads its own slice of a sequence. With the slice's start written
//! into the shader, every step would compile, tune and cache a pipeline of its own. So shaders are
//! generated for slices that start as near to zero as alignment allows, and the binding supplies
//! the rest.

use gradloom_ir::{Graph, Id, Op, Shape, strides};
use std::borrow::Cow;

/// What WebGPU lets a device ask of a binding's offset, in bytes.
pub(super) const ALIGNMENT: usize = 256;

/// A region as its shaders see it.
pub(crate) struct Rebased<'g> {
    /// The region with its slices moved. The types of its inputs are those of the whole buffers.
    pub graph: Cow<'g, Graph>,
    /// For each input, the byte at which its binding starts.
    pub offsets: Vec<usize>,
}

/// The slices that are all that a region reads of one input. They have one operand.
struct Slices {
    nodes: Vec<Id>,
    /// How many elements of the input one step along each axis moves.
    steps: Shape,
}

pub(crate) fn rebase(region: &Graph) -> Rebased<'_> {
    let mut readers = vec![Vec::new(); region.nodes.len()];
    for (id, node) in region.iter() {
        node.args.iter().for_each(|arg| readers[arg.index()].push(id));
    }
    // An output needs all of itself.
    region.outputs.iter().for_each(|output| readers[output.value.index()].clear());

    let mut graph = Cow::Borrowed(region);
    let mut offsets = Vec::new();
    for (input, _, ty) in region.inputs() {
        let slices = Slices::of(region, &readers, input);
        offsets.push(slices.map_or(0, |slices| slices.move_back(&mut graph, ty.dtype.size())));
    }
    Rebased { graph, offsets }
}

impl Rebased<'_> {
    pub fn is_moved(&self) -> bool {
        self.offsets.iter().any(|&offset| offset > 0)
    }
}

impl Slices {
    /// It looks through reshapes, and then through transposes, which keep positions linear.
    fn of(region: &Graph, readers: &[Vec<Id>], input: Id) -> Option<Slices> {
        let only_reader = |id: Id| match readers[id.index()][..] {
            [reader] => Some((reader, &region[reader].op)),
            _ => None,
        };
        let mut view = input;
        while let Some((reader, Op::Reshape(_))) = only_reader(view) {
            view = reader;
        }
        let mut steps = strides(&region[view].ty.shape);
        while let Some((reader, Op::Transpose(order))) = only_reader(view) {
            steps = order.iter().map(|&axis| steps[axis]).collect();
            view = reader;
        }
        let nodes = readers[view.index()].clone();
        // An empty slice may start past the buffer's end.
        let is_slice =
            |&id: &Id| matches!(region[id].op, Op::Slice(_)) && region[id].ty.elements() > 0;
        nodes.iter().all(is_slice).then_some(Slices { nodes, steps })
    }

    /// Moves all the slices toward the start by one aligned distance, and gives that in bytes.
    fn move_back(&self, graph: &mut Cow<'_, Graph>, element_bytes: usize) -> usize {
        let mut offset = 0;
        for (axis, step) in self.steps.iter().enumerate() {
            let start = |&id: &Id| match &graph[id].op {
                Op::Slice(spans) => spans[axis].start,
                _ => 0,
            };
            let least = self.nodes.iter().map(start).min().unwrap_or(0);
            let step_bytes = step * element_bytes;
            let aligned_steps = ALIGNMENT >> step_bytes.trailing_zeros().min(ALIGNMENT.ilog2());
            let distance = least - least % aligned_steps;
            if distance == 0 {
                continue;
            }
            for id in &self.nodes {
                if let Op::Slice(spans) = &mut graph.to_mut().nodes[id.index()].op {
                    spans[axis].start -= distance;
                }
            }
            offset += distance * step_bytes;
        }
        offset
    }
}
