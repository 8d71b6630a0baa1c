//! Splitting one graph or body into straight pieces.
//!
//! Its loops and branches divide its nodes into *segments*. A segment's piece computes the outputs
//! that lie in it, the operands of the loop that follows, and what later segments read. Views and
//! fills are never stored for a later segment, which repeats them instead.

use super::{Held, rows};
use crate::Numerics;
use gradloom_ir::{Builder, Control, Error, Expr, Graph, Id, Node, Op, Port, Span, Type};
use std::collections::{BTreeSet, HashMap, HashSet};

pub(super) struct Level<'g> {
    pub graph: &'g Graph,
    pub numerics: Numerics,
    /// The inputs of a loop's body that are the same in every step.
    pub fixed: HashSet<Id>,
    pub may_prepare: bool,
    /// The nodes that are in memory so far.
    held: HashMap<Id, Held>,
    controls: Vec<Id>,
    /// For each node, the last segment that reads it.
    last_reads: Vec<usize>,
    /// For each loop and branch, the nodes of its results.
    results: HashMap<Id, Vec<(Id, usize)>>,
    updated: HashSet<&'g str>,
}

/// A value that a piece stores.
pub(super) struct Export {
    value: Id,
    /// The type that it is stored as.
    pub ty: Type,
    /// Where it must go, if that is settled.
    pub target: Option<Held>,
    /// The port of the graph that it is for, if that is an update.
    update: Option<Port>,
}

/// A graph with no control flow, with an output for each export.
pub(super) struct Piece {
    pub graph: Graph,
    /// What each of its inputs and parameters stands for.
    pub imports: HashMap<Op, Held>,
}

impl Export {
    pub fn to(value: Id, target: Held) -> Export {
        Export { value, ty: target.ty.clone(), target: Some(target), update: None }
    }

    fn is(&self, (value, ty): &(Id, Type)) -> bool {
        self.value == *value && self.ty == *ty
    }
}

fn is_repeated(op: &Op) -> bool {
    op.is_view() || matches!(op, Op::Fill(..) | Op::Iota(_) | Op::Constant(_))
}

impl<'g> Level<'g> {
    pub fn new(graph: &'g Graph, numerics: Numerics) -> Level<'g> {
        let is_control = |id: &Id| matches!(graph[*id].op, Op::Control(_));
        let updated = graph.outputs.iter().filter_map(|output| match &output.port {
            Port::Update(name) => Some(&**name),
            _ => None,
        });
        let mut level = Level {
            graph,
            numerics,
            fixed: HashSet::new(),
            may_prepare: true,
            held: HashMap::new(),
            controls: graph.iter().map(|(id, _)| id).filter(is_control).collect(),
            last_reads: vec![0; graph.nodes.len()],
            results: HashMap::new(),
            updated: updated.collect(),
        };
        for output in &graph.outputs {
            level.last_reads[output.value.index()] = level.segment_of(output.value);
        }
        for (id, node) in graph.iter().rev() {
            let node = graph.owner(node);
            let segment = match is_repeated(&node.op) {
                true => level.last_reads[id.index()],
                false => level.segment_of(id),
            };
            let carried = match node.op {
                Op::Control(ref control) => control.carried(),
                Op::Result(index, _) => {
                    level.results.entry(node.args[0]).or_default().push((id, index));
                    continue;
                }
                _ => 0,
            };
            for (operand, arg) in node.args.iter().enumerate() {
                // A loop copies its start in a piece of its own, after that of the segment.
                let reader = segment + usize::from(operand < carried);
                level.last_reads[arg.index()] = reader.max(level.last_reads[arg.index()]);
            }
        }
        level
    }

    pub fn segments(&self) -> usize {
        self.controls.len() + 1
    }

    /// The loop or the branch that ends a segment.
    pub fn control_after(&self, segment: usize) -> Option<(&'g Node, &'g Control)> {
        let node = &self.graph[*self.controls.get(segment)?];
        if let Op::Control(control) = &node.op { Some((node, control)) } else { None }
    }

    pub fn holds(&self, id: Id) -> bool {
        self.held.contains_key(&id)
    }

    /// The value in memory of which `id` is the first rows, if there is one.
    pub fn held_with_more_rows(&self, id: Id) -> Option<Id> {
        let node = &self.graph[id];
        let Op::Slice(spans) = &node.op else { return None };
        let mut base = node.args[0];
        let is_prefix = spans.iter().all(|span| *span == Span::new(0, span.length))
            && node.ty.row() == self.graph[base].ty.row();
        while matches!(self.graph[base].op, Op::Reshape(_)) {
            base = self.graph[base].args[0];
        }
        (is_prefix && self.holds(base)).then_some(base)
    }

    pub fn hold(&mut self, id: Id, held: Held) {
        self.held.insert(id, held);
    }

    /// Notes the results of the loop or the branch that ends a segment.
    pub fn hold_results(&mut self, segment: usize, results: &[Held]) {
        for (id, index) in self.results.remove(&self.controls[segment]).unwrap_or_default() {
            self.hold(id, results[index].clone());
        }
    }

    /// The positions of the outputs that lie in a segment, and an export for each.
    pub fn outputs_in(
        &self,
        segment: usize,
        targets: Option<&[Held]>,
    ) -> (Vec<usize>, Vec<Export>) {
        let outputs = self.graph.outputs.iter().enumerate();
        let own = outputs.filter(|(_, output)| self.segment_of(output.value) == segment);
        own.map(|(position, output)| {
            let export = Export {
                value: output.value,
                ty: self.graph[output.value].ty.clone(),
                target: targets.map(|targets| targets[position].clone()),
                update: matches!(output.port, Port::Update(_)).then(|| output.port.clone()),
            };
            (position, export)
        })
        .unzip()
    }

    /// Adds what later segments read of this one, and any of `operands` that is not stored yet.
    pub fn add_exports(&self, segment: usize, operands: &[(Id, Type)], exports: &mut Vec<Export>) {
        let start = segment.checked_sub(1).map_or(0, |before| self.controls[before].index() + 1);
        let end = self.controls.get(segment).map_or(self.graph.nodes.len(), |id| id.index());
        let is_read_later = |&id: &Id| {
            self.last_reads[id.index()] > segment
                && !is_repeated(&self.graph[id].op)
                && !self.holds(id)
        };
        let later = (start..end).map(Id::new).filter(is_read_later);
        let mut known: HashSet<(Id, Type)> =
            exports.iter().map(|own| (own.value, own.ty.clone())).collect();
        for (value, ty) in
            later.map(|id| (id, self.graph[id].ty.clone())).chain(operands.iter().cloned())
        {
            let is_held = self.held.get(&value).is_some_and(|held| held.ty == ty);
            if !is_held && known.insert((value, ty.clone())) {
                exports.push(Export { value, ty, target: None, update: None });
            }
        }
    }

    /// Notes what a piece has `made` of its exports.
    pub fn note(&mut self, exports: &[Export], made: &[Held]) {
        for (Export { value, ty, .. }, held) in exports.iter().zip(made) {
            let node = &self.graph[*value];
            if *ty == node.ty && !is_repeated(&node.op) {
                self.held.entry(*value).or_insert_with(|| held.clone());
            }
        }
    }

    /// The pages of an operand that was given to [`Level::add_exports`].
    pub fn stored(&self, operand: &(Id, Type), exports: &[Export], made: &[Held]) -> Vec<Id> {
        let held = self.held.get(&operand.0).filter(|held| held.ty == operand.1);
        let exported = || Some(&made[exports.iter().position(|export| export.is(operand))?]);
        held.or_else(exported).expect("an operand is held or exported").pages.clone()
    }

    /// The graph that computes `exports` from what is held.
    pub fn piece(&self, exports: &[Export]) -> Result<Piece, Error> {
        // Rewriting folds a constant only if it sees one.
        let is_imported = |id: Id| self.holds(id) && !matches!(self.graph[id].op, Op::Constant(_));
        let mut members = BTreeSet::new();
        let mut pending = Vec::from_iter(exports.iter().map(|export| export.value));
        while let Some(id) = pending.pop() {
            if members.insert(id) && !is_imported(id) {
                pending.extend(&self.graph[id].args);
            }
        }

        let updates: HashSet<&Port> =
            exports.iter().filter_map(|export| export.update.as_ref()).collect();
        let builder = Builder::default();
        let mut imports = HashMap::new();
        let mut copies: HashMap<Id, Expr<'_>> = HashMap::new();
        for id in members {
            let node = &self.graph[id];
            let copy = builder.within(node.context(), || {
                if !is_imported(id) {
                    let args = Vec::from_iter(node.args.iter().map(|arg| copies[arg]));
                    return builder.add(node.op.clone(), &args);
                }
                let leaf = self.leaf_for(id, &updates);
                imports.insert(leaf.clone(), self.held[&id].clone());
                rows::unpad(builder.add(leaf, &[]), &node.ty)
            });
            copies.insert(id, copy);
        }
        for (position, Export { value, ty, update, .. }) in exports.iter().enumerate() {
            let stored =
                builder.within(self.graph[*value].context(), || rows::pad(copies[value], ty));
            builder.output(
                update.clone().unwrap_or(Port::Result(position.to_string().into())),
                stored,
            );
        }
        Ok(Piece { graph: builder.finish()?, imports })
    }

    /// The op by which a piece with `updates` reads a held value.
    ///
    /// Work on a parameter that a piece does not update may be prepared. So a body's fixed inputs
    /// are parameters to it, and a parameter that another piece updates is an input.
    fn leaf_for(&self, id: Id, updates: &HashSet<&Port>) -> Op {
        let (name, ty) = (id.to_string().into(), self.held[&id].ty.clone());
        match &self.graph[id].op {
            own @ Op::Parameter(name, _)
                if !self.updated.contains(&**name)
                    || updates.contains(&Port::Update(name.clone())) =>
            {
                own.clone()
            }
            _ if self.fixed.contains(&id) => Op::Parameter(name, ty),
            _ => Op::Input(name, ty),
        }
    }

    fn segment_of(&self, id: Id) -> usize {
        self.controls.partition_point(|&control| control < id)
    }
}
