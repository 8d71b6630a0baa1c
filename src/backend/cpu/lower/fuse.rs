//! Fusing elementwise ops and reductions along rows into tapes.
//!
//! The first value that is still to be written sets the shape of a loop: the rows of a reduction
//! that it depends on, or else one row for each element. All values that fit that shape share one
//! tape, which is built by walking back from them until it meets values that are in memory. If the
//! walk meets a dot or attention, the tape becomes that stage's epilogue.

use super::Lowering;
use crate::backend::cpu::elementwise::Mixed;
use crate::backend::cpu::layout::MemoryLayout;
use crate::backend::cpu::memory::View;
use crate::backend::cpu::sweep::Sweep;
use crate::backend::cpu::tape::{Action, Step, Tape};
use gradloom_ir::{Binary, Elementwise, Formula, Id, Node, Op, Shape, inverse};
use gradloom_passes::positions::{RowShape, keeps_positions, spreads};
use indexmap::{IndexMap, IndexSet};

/// The shortest runs that an op reads where they lie. It starts a loop for each, so shorter ones
/// are first gathered into a register.
const LEAST_RUN: usize = 32;

/// A tape under construction.
struct Draft {
    rows: usize,
    /// The length of the rows that it reduces, if it does.
    columns: Option<usize>,
    /// The value that the stage itself computes.
    seed: Option<Id>,
    /// A transpose that every load and store goes through, so that the tape works in that order.
    turn: Option<Turn>,
    steps: IndexMap<Id, Step>,
}

struct Turn {
    from: Shape,
    order: Vec<usize>,
}

impl Turn {
    fn of(&self, layout: &MemoryLayout) -> Option<MemoryLayout> {
        let to = Shape::from_iter(self.order.iter().map(|&axis| self.from[axis]));
        layout.viewed(&Op::Transpose(self.order[..].into()), &self.from, &to)
    }
}

impl Lowering<'_> {
    /// Writes each value to its view, in as few stages as can be.
    pub(super) fn compute(&mut self, mut targets: Vec<(Id, View)>) {
        let graph = self.graph;
        while let Some(elements) = targets.first().map(|&(id, _)| graph[id].ty.elements()) {
            let reduced = self
                .reached(&targets, true)
                .into_iter()
                .filter_map(|id| RowShape::of(Formula::of(graph, &graph[id])))
                .find(|shape| shape.fits(elements));
            let shape = reduced.unwrap_or(RowShape { rows: elements, columns: 1 });
            let rows = shape.rows;
            let columns = reduced.map(|shape| shape.columns);
            let fits = |(id, _): &mut (Id, View)| shape.fits(graph[*id].ty.elements());
            let own = Vec::from_iter(targets.extract_if(.., fits));
            let is_seed = |&id: &Id| match &graph[id].op {
                _ if graph.as_attention(&graph[id]).is_some() => columns.is_none(),
                op => {
                    columns.is_none()
                        && (matches!(op, Op::Dot(_)) || self.turn_of_dot(id, &own).is_some())
                }
            };
            let seed = self.reached(&own, false).into_iter().find(is_seed);

            let turn = seed.and_then(|seed| self.turn_of_dot(seed, &own));
            let anchor = if turn.is_some() { seed.map(|id| graph[id].args[0]) } else { seed };
            let mut draft = Draft { rows, columns, seed, turn, steps: IndexMap::new() };
            let values = Vec::from_iter(own.iter().map(|&(id, _)| self.step(&mut draft, id)));
            let mut steps = Vec::from_iter(draft.steps.into_values());
            for (value, (_, view)) in values.into_iter().zip(own) {
                let layout = draft.turn.as_ref().and_then(|turn| turn.of(&view.layout));
                let view = layout.map_or(view.clone(), |layout| view.with_layout(layout));
                steps.push(Step {
                    action: Action::Store(view),
                    args: [value][..].into(),
                    ..steps[value]
                });
            }
            let tape = Tape::new(steps, self.setting);
            match anchor.map(|id| (&graph[id], &graph[id].op)) {
                Some((node, Op::Dot(contraction))) => self.dot(node, contraction, tape),
                Some((node, _)) => self.attention(node, &tape),
                None => self.stages.push(Sweep { tape, rows }),
            }
        }
    }

    /// If a value is the transpose of a dot, what brings the epilogue to the dot's order instead,
    /// provided that all of its `targets` can be written so.
    fn turn_of_dot(&self, id: Id, targets: &[(Id, View)]) -> Option<Turn> {
        let node = &self.graph[id];
        let Op::Transpose(order) = &node.op else { return None };
        let dot = node.args[0];
        if !matches!(self.graph[dot].op, Op::Dot(_)) || self.views[dot.index()].is_some() {
            return None;
        }
        let turn = Turn { from: node.ty.shape.clone(), order: inverse(order).to_vec() };
        targets.iter().all(|(_, view)| turn.of(&view.layout).is_some()).then_some(turn)
    }

    /// A tape that stores nothing, and ends in this value with its axes in `order`.
    pub(super) fn terms(&mut self, id: Id, order: &[usize]) -> Tape {
        let ty = &self.graph[id].ty;
        let turn = Turn { from: ty.shape.clone(), order: order.into() };
        let mut draft = Draft {
            rows: ty.elements(),
            columns: None,
            seed: None,
            turn: (!order.is_sorted()).then_some(turn),
            steps: IndexMap::new(),
        };
        self.step(&mut draft, id);
        Tape::new(draft.steps.into_values().collect(), self.setting)
    }

    /// The same for a reduction's operand. The transpose that brings the reduced axes together
    /// moves to the tape's loads, so that what it transposes is never stored.
    pub(super) fn reduced_terms(&mut self, id: Id) -> Tape {
        let node = &self.graph[id];
        match &node.op {
            _ if self.views[id.index()].is_some() => self.terms(id, &[]),
            Op::Reshape(_) => self.reduced_terms(node.args[0]),
            Op::Transpose(order) => self.terms(node.args[0], order),
            _ => self.terms(id, &[]),
        }
    }

    /// The values that are not in memory and that one tape could reach from `targets`, nearest
    /// first.
    fn reached(&self, targets: &[(Id, View)], crosses_rows: bool) -> IndexSet<Id> {
        let is_pending = |id: &Id| self.views[id.index()].is_none();
        let mut reached = IndexSet::from_iter(targets.iter().map(|&(id, _)| id).filter(is_pending));
        let mut next = 0;
        while let Some(node) = reached.get_index(next).map(|&id| &self.graph[id]) {
            if keeps_positions(&node.op) || (crosses_rows && spreads(self.graph, node)) {
                reached.extend(node.args.iter().copied().filter(is_pending));
            }
            next += 1;
        }
        reached
    }

    /// The step that gives a value.
    fn step(&mut self, draft: &mut Draft, id: Id) -> usize {
        if let Some(known) = draft.steps.get_index_of(&id) {
            return known;
        }
        let graph = self.graph;
        let node = &graph[id];
        let rows = draft.rows;
        let columns = node.ty.elements() / rows;
        let action = match node.op {
            _ if draft.seed == Some(id) => Action::Seed,
            _ if self.views[id.index()].is_some() => Action::Load(self.loaded(draft, id)),
            Op::Reshape(_) => return self.step(draft, node.args[0]),
            Op::Map(Elementwise::Binary(op)) => match self.binary(draft, node, op) {
                Some(step) => return draft.steps.insert_full(id, step).0,
                None => Action::Map(Elementwise::Binary(op)),
            },
            Op::Map(op) => Action::Map(op),
            Op::Iota(_) if draft.turn.is_none() => Action::Iota,
            Op::Reduce(op, _)
                if draft.columns.is_some_and(|columns| {
                    Formula::of(graph, node) == Formula::Rows { rows, columns }
                }) =>
            {
                Action::Reduce(op)
            }
            _ if self.is_spread(draft, id) => Action::Spread,
            _ => Action::Load(self.loaded(draft, id)),
        };
        let operands =
            if matches!(action, Action::Load(_) | Action::Seed) { &[][..] } else { &node.args };
        let args = operands.iter().map(|&arg| self.step(draft, arg)).collect();
        draft.steps.insert_full(id, Step { action, args, dtype: node.ty.dtype, columns }).0
    }

    /// Whether a value repeats one of the tape's along each row.
    fn is_spread(&self, draft: &Draft, id: Id) -> bool {
        let node = &self.graph[id];
        spreads(self.graph, node) && self.graph[node.args[0]].ty.elements() == draft.rows
    }

    /// The step of a binary op, if one of its operands can do without a register.
    fn binary(&mut self, draft: &mut Draft, node: &Node, op: Binary) -> Option<Step> {
        let graph = self.graph;
        let columns = node.ty.elements() / draft.rows;
        let dtype = node.ty.dtype;
        for side in [1, 0] {
            let mixed = Mixed::new(op, dtype, side == 0)?;
            let other = node.args[side];
            let (action, per_row) = if self.is_spread(draft, other) && columns >= LEAST_RUN {
                (Action::MapRows(mixed), Some(graph[other].args[0]))
            } else if let Some(view) = self.long_runs(draft, other) {
                (Action::MapView(mixed, view), None)
            } else {
                continue;
            };
            let operands = [node.args[1 - side]].into_iter().chain(per_row);
            let args = operands.map(|arg| self.step(draft, arg)).collect();
            return Some(Step { action, args, dtype, columns });
        }
        None
    }

    /// The view of a value that the tape would load, if it lies in memory in long runs of
    /// neighbours or of one value.
    fn long_runs(&mut self, draft: &Draft, id: Id) -> Option<View> {
        let node = &self.graph[id];
        let is_loaded = match &node.op {
            _ if draft.seed == Some(id) => false,
            _ if self.views[id.index()].is_some() => true,
            Op::Reshape(_) => return self.long_runs(draft, node.args[0]),
            op => matches!(op, Op::Fill(..)) || (op.is_view() && !self.is_spread(draft, id)),
        };
        let view = is_loaded.then(|| self.loaded(draft, id))?;
        let run = view.layout.innermost();
        let suits = matches!(run.stride, 0 | 1) && run.length >= LEAST_RUN;
        (suits && view.is_in_memory()).then_some(view)
    }

    /// The view from which a tape loads a value.
    fn loaded(&mut self, draft: &Draft, id: Id) -> View {
        let express = |layout: &MemoryLayout| match &draft.turn {
            Some(turn) => turn.of(layout),
            None => Some(layout.clone()),
        };
        let windows = self.windows(id).filter(|windows| windows.is_mostly_padding);
        if let Some(windows) = &windows
            && let Some(layout) = express(&windows.layout)
        {
            return self.padded(windows).with_layout(layout);
        }
        let (view, layout) = self.strided(id, express);
        // A tile of a few long rows would use one element of each cache line that it loads.
        if draft.columns.is_some() && layout.is_transposed_copy() {
            return self.dense(id);
        }
        view.with_layout(layout)
    }
}
