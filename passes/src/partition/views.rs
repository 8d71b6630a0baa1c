//! Rematerialisation: the nodes that every reader recomputes, so that they are never stored.
//!
//! These are views, such as transposes and broadcasts, and a few cheap elementwise ops
//! ([`is_cheap`]). A chain of them reads at most one other value, its *base*. [`Views::read`]
//! follows an operand through its chain to the base, and tracks in a [`Frame`] at which positions
//! the base is then read.

use crate::indexing::is_selection;
use crate::positions::spreads;
use gradloom_ir::{Binary, DType, Elementwise, Graph, Id, Linalg, Node, Numerics, Op, Shape};
use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

/// The most nodes that are repeated for one operand.
const MAX_REPEATED: usize = 24;

/// How the position in a value follows from the position that a group is working on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Frame {
    /// Equal paths read equal positions.
    path: usize,
    /// Whether the position is the group's own, divided by a constant.
    pub aligned: bool,
    /// Whether an element may be read more than once.
    pub repeats: bool,
}

impl Frame {
    pub const OWN: Frame = Frame { path: 0, aligned: true, repeats: false };
}

pub(super) struct Views<'g> {
    graph: &'g Graph,
    /// For a node that readers repeat, how many nodes that takes.
    sizes: Vec<Option<usize>>,
    /// For each node, the value that its readers really read, unless it is made from nothing.
    bases: Vec<Option<Id>>,
    paths: IndexSet<(usize, &'g Op, &'g Shape, usize), FxBuildHasher>,
}

impl<'g> Views<'g> {
    pub fn new(graph: &'g Graph, numerics: Numerics, is_output: &[bool]) -> Views<'g> {
        let mut views =
            Views { graph, sizes: Vec::new(), bases: Vec::new(), paths: IndexSet::default() };
        for (id, node) in graph.iter() {
            let size = 1 + node.args.iter().map(|&arg| views.size(arg)).sum::<usize>();
            let base = node.args.iter().find_map(|arg| views.bases[arg.index()]);
            let repeated = size <= MAX_REPEATED
                && !is_output[id.index()]
                && is_cheap(graph, node, base, numerics);
            views.sizes.push(repeated.then_some(size));
            views.bases.push(if repeated { base } else { Some(id) });
        }
        views
    }

    /// How many nodes a reader of `id` repeats.
    pub fn size(&self, id: Id) -> usize {
        self.sizes[id.index()].unwrap_or(0)
    }

    /// The value behind `id`.
    pub fn base(&self, id: Id) -> Option<Id> {
        self.bases[id.index()]
    }

    /// The value behind an operand of `node`, and where it is read when `node` is computed in
    /// `frame`.
    pub fn read(&mut self, node: &'g Node, operand: usize, frame: Frame) -> Option<(Id, Frame)> {
        let mut id = node.args[operand];
        let mut frame = self.step(node, operand, frame);
        let base = self.base(id)?;
        while id != base {
            frame = self.step(&self.graph[id], 0, frame);
            id = self.graph[id].args[0];
        }
        Some((base, frame))
    }

    fn step(&mut self, node: &'g Node, operand: usize, frame: Frame) -> Frame {
        use gradloom_ir::Composite::{
            Attention, AttentionGradients, AttentionTangent, CrossEntropy, Defined, Delta, Dense,
            Fourier, Quantised,
        };
        const FEW_QUERIES: usize = gradloom_ir::Attention::FEW_QUERIES;
        let from = &self.graph[node.args[operand]].ty;
        let (aligned, repeats) = match &node.op {
            Op::Composite(CrossEntropy) if operand == 1 => (true, true),
            Op::Composite(Dense(..)) if operand == 2 => (false, false),
            Op::Composite(Attention(_))
                if operand == 0 && from.shape[from.rank() - 2] <= FEW_QUERIES =>
            {
                (false, false)
            }
            // A bias or a mask has one element for each score.
            Op::Composite(Attention(_)) if operand > 2 => (false, false),
            Op::Scatter(..) if operand == 2 => (false, false),
            Op::Linalg(Linalg::Solve) if operand == 0 => (false, true),
            Op::Linalg(_) | Op::Composite(Fourier(_)) => (false, false),
            Op::Dot(_)
            | Op::Composite(Dense(..) | Quantised(_) | Delta | Defined(_))
            | Op::Composite(Attention(_) | AttentionTangent(_) | AttentionGradients(_)) => {
                (false, true)
            }
            Op::Map(_) | Op::Reshape(_) | Op::Reduce(..) | Op::Composite(_) | Op::Barrier => {
                return frame;
            }
            Op::Broadcast(_) => (spreads(self.graph, node), true),
            Op::Gather(_) => (false, operand == 0 || from.shape != node.ty.shape),
            Op::Unfold(_) | Op::Scatter(..) | Op::ArgSort { .. } => (false, true),
            _ => (false, false),
        };
        // A concat's other operands decide where this one lies, so its path is never shared.
        let salt = if matches!(node.op, Op::Concat(_)) { self.paths.len() } else { operand };
        let path = 1 + self.paths.insert_full((frame.path, &node.op, &from.shape, salt)).0;
        Frame { path, aligned: frame.aligned && aligned, repeats: frame.repeats || repeats }
    }
}

/// Whether each reader should recompute a node rather than load it. `base` is the value in memory
/// that the node is computed from, if there is one.
///
/// A node qualifies if it reads at most one value, and costs less than the load that it saves.
fn is_cheap(graph: &Graph, node: &Node, base: Option<Id>, numerics: Numerics) -> bool {
    match node.op {
        Op::Fill(..) | Op::Iota(_) => true,
        // It would take its readers off the GPU.
        Op::Map(_) if uses_f64(graph, node) => false,
        Op::Map(_) if widens_bytes(graph, node) => true,
        // Converting a stored tensor on the fly saves holding a second copy of it.
        Op::Map(Elementwise::Cast(_)) => base.is_none_or(|base| graph[base].op.is_stored()),
        // A random number takes many rounds of hashing.
        Op::Map(Elementwise::Threefry) => false,
        Op::Map(_) if offsets_parameter_vector(graph, node) => true,
        // Functions of the position alone, such as masks. A reader may round otherwise than Exact
        // does, so Exact's floats are not moved into one.
        Op::Map(_) => {
            let is_exact = node.numerics.unwrap_or(numerics) == Numerics::Exact;
            base.is_none() && !(is_exact && node.ty.dtype.is_float())
        }
        // A selection is stored in place of its sort.
        ref op => op.is_view() && !is_selection(graph, node),
    }
}

/// Whether a node is a vector of parameters plus or minus a number.
///
/// Such a vector is usually broadcast over a batch, and the backward sweep fuses nothing through a
/// broadcast. One addition for each load costs less than the dispatch that it would otherwise get.
fn offsets_parameter_vector(graph: &Graph, node: &Node) -> bool {
    matches!(node.op, Op::Map(Elementwise::Binary(Binary::Add | Binary::Sub)))
        && matches!(&graph[node.args[0]].op, Op::Parameter(_, ty) if ty.rank() == 1)
        && matches!(graph[node.args[1]].op, Op::Fill(..))
}

/// Whether a node casts bytes to i32. That is never stored, so that products see the bytes.
pub(crate) fn widens_bytes(graph: &Graph, node: &Node) -> bool {
    node.op == Op::Map(Elementwise::Cast(DType::I32)) && graph[node.args[0]].ty.dtype.is_byte()
}

pub(super) fn uses_f64(graph: &Graph, node: &Node) -> bool {
    node.ty.dtype == DType::F64 || node.args.iter().any(|&arg| graph[arg].ty.dtype == DType::F64)
}
