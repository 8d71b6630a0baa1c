//! A region under construction, and the rules for which groups may be fused into it.
//!
//! A group may join a region if three things hold:
//!
//! 1. Both have the same [`Class`], and neither is a barrier.
//! 2. One loop nest computes both. [`Draft::fused_formula`] lists the cases.
//! 3. Each value that the group reads from the region is known to the thread that needs it, since a
//!    kernel cannot wait for its other workgroups, and is not [stored](Placement::Stored).

use super::Placement;
use super::groups::{Class, Group};
use crate::positions::RowShape;
use gradloom_ir::{AttentionPart, Formula, Graph, Id, Node, Op};
use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;

/// The most nodes that are fused before a vector-matrix product, to prepare its vector. Every
/// workgroup of the product repeats them, so they must stay cheap beside a dispatch of their own.
const MAX_PROLOGUE_NODES: usize = 32;

/// A region that may still grow.
#[derive(Clone)]
pub(super) struct Draft {
    pub class: Class,
    /// The values that it reads from memory.
    pub inputs: IndexSet<Id, FxBuildHasher>,
    /// The values that it must store, each with the number of its uses outside the region.
    pub outputs: IndexMap<Id, usize, FxBuildHasher>,
    /// How many nodes it has.
    pub size: usize,
    /// Its loop structure, or `None` if nothing may join it, as for a barrier.
    formula: Option<Formula>,
    /// The root of its first group.
    first_root: Id,
    /// The results of its vector-matrix products, and of their epilogues. Each element of these is
    /// known only to the thread that computes it.
    products: IndexSet<Id, FxBuildHasher>,
    /// The values that are to be read from memory.
    stored: Vec<Id>,
}

impl Draft {
    /// A region of one group, whose root has `uses` readers.
    pub fn new(graph: &Graph, group: &Group, uses: usize) -> Draft {
        let is_barrier = graph[group.root].op == Op::Barrier;
        let mut products = IndexSet::default();
        if matches!(group.formula, Formula::Vector { .. }) {
            products.insert(group.root);
        }
        Draft {
            class: group.class,
            inputs: group.reads.keys().copied().collect(),
            outputs: IndexMap::from_iter([(group.root, uses)]),
            size: group.size,
            formula: (!is_barrier).then_some(group.formula),
            first_root: group.root,
            products,
            stored: Vec::from_iter(stored_root(group)),
        }
    }

    /// How many buffers its kernel binds.
    pub fn buffers(&self) -> usize {
        self.inputs.len() + self.outputs.len()
    }

    /// This region with `group` in it, if one kernel can compute both.
    ///
    /// The group's root has `uses` readers. `is_producer` says whether this is the last region that
    /// computes an operand of the group.
    pub fn fused(
        &self,
        graph: &Graph,
        group: &Group,
        uses: usize,
        is_producer: bool,
    ) -> Option<Draft> {
        let reads_stored = self.stored.iter().any(|id| group.reads.contains_key(id));
        if self.class != group.class || graph[group.root].op == Op::Barrier || reads_stored {
            return None;
        }
        let formula = self.fused_formula(graph, group, is_producer)?;
        let is_vector = matches!(formula, Formula::Vector { .. });

        let mut fused = self.clone();
        // Each of two results may get a kernel of its own, so nothing may combine them.
        fused.formula = (!matches!(graph[group.root].op, Op::Result(..))).then_some(formula);
        fused.size += group.size;
        fused.stored.extend(stored_root(group));
        if is_vector {
            fused.products.insert(group.root);
        }
        for (&operand, &is_aligned) in &group.reads {
            let Some(outside_uses) = fused.outputs.get_mut(&operand) else {
                fused.inputs.insert(operand);
                continue;
            };
            // Every thread of a vector kernel knows the reductions of the prologue's one row, so it
            // can recompute any element of the prologue. Any other value has to be read at the
            // position at which the thread computed it.
            let is_in_prologue = is_vector && !self.products.contains(&operand);
            if !is_aligned && !is_in_prologue {
                return None;
            }
            *outside_uses -= 1;
        }
        // A value that is now used only inside the region needs no buffer.
        fused.outputs.retain(|_, outside_uses| *outside_uses > 0);
        fused.outputs.insert(group.root, uses);
        Some(fused)
    }

    /// The loop structure that computes both this region and `group`, if there is one.
    fn fused_formula(&self, graph: &Graph, group: &Group, is_producer: bool) -> Option<Formula> {
        use Formula::{Attention, CumSum, Fourier, Map, Matmul, Recurrence, Reduce, Rows, Vector};
        let ours = self.formula?;
        let theirs = group.formula;
        let our_root = &graph[self.first_root];
        let their_root = &graph[group.root];
        let our_elements = our_root.ty.elements();
        let their_elements = their_root.ty.elements();
        let is_same_size = our_elements == their_elements;

        match (ours, theirs) {
            // Elementwise loops of one length become one loop.
            (Map, Map) => is_same_size.then_some(ours),

            // An epilogue, which is applied to each result before it is stored.
            (Matmul | Reduce | Attention | CumSum, Map) => {
                (is_producer && is_same_size).then_some(ours)
            }

            // A row kernel takes elementwise work on each row's result, or on each element.
            (Rows { rows, columns }, Map) => {
                RowShape { rows, columns }.fits(their_elements).then_some(ours)
            }

            // Elementwise work becomes the prologue of a reduction along its rows.
            (Map, Rows { rows, columns }) => {
                let is_whole = RowShape { rows, columns }.is_filled_by(our_elements);
                (is_producer && is_whole).then_some(theirs)
            }

            // Reductions along the same rows become passes of one kernel.
            (Rows { .. }, Rows { .. }) => (ours == theirs).then_some(ours),

            // Reductions of one shape, neither of which needs the other, share a loop.
            (Reduce, Reduce) if group.placement == Placement::Riding => {
                let terms = |root: &Node| &graph[root.args[0]].ty;
                let is_alike = our_root.op == their_root.op && terms(our_root) == terms(their_root);
                let is_independent = !group.reads.keys().any(|id| self.outputs.contains_key(id));
                (is_alike && is_independent).then_some(ours)
            }

            // Work on a single row, such as a norm, becomes the prologue of the product that takes
            // the row as its vector.
            (Rows { rows: 1, columns }, Vector { depth }) => {
                let is_cheap = self.size <= MAX_PROLOGUE_NODES;
                (is_producer && columns == depth && is_cheap).then_some(theirs)
            }

            // Products of one depth run side by side, unless one needs the other's result.
            (Vector { .. }, Vector { .. }) => {
                let is_independent = self.products_read_by(group).is_empty();
                (ours == theirs && is_independent).then_some(ours)
            }

            // An epilogue of one or more products, each of which is as long as its result.
            (Vector { .. }, Map) => {
                let products = self.products_read_by(group);
                let is_as_long = |&id: &Id| graph[id].ty.elements() == their_elements;
                (!products.is_empty() && products.iter().all(is_as_long)).then_some(ours)
            }

            // One pass computes two results of a composite. But the queries' gradient goes through
            // the scores by rows, and the other two by columns.
            (Attention, Attention) | (Recurrence, Recurrence) | (Fourier, Fourier) => {
                let can_share = |root: &Node| {
                    matches!(root.op, Op::Result(..))
                        && !matches!(graph.as_attention(root), Some((_, AttentionPart::Query)))
                };
                let are_siblings = our_root.args == their_root.args && our_root.op != their_root.op;
                (are_siblings && can_share(our_root) && can_share(their_root)).then_some(ours)
            }

            _ => None,
        }
    }

    /// The operands of `group` that are among this region's products.
    fn products_read_by(&self, group: &Group) -> Vec<Id> {
        group.reads.keys().copied().filter(|id| self.products.contains(id)).collect()
    }
}

/// The root of `group`, if its readers must take it from memory.
fn stored_root(group: &Group) -> Option<Id> {
    (group.placement == Placement::Stored).then_some(group.root)
}
