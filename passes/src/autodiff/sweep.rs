//! The backward sweep, which carries cotangents from results to sources.

use super::Seeds;
use super::cotangents::{Cotangent, Place};
use super::path::{DERIVATIVE, Passes, between, ids};
use gradloom_ir::{Builder, Control, Edge, Expr, Graph, Id, Node, Op};
use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};

/// How cotangents pass through nodes.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub passes: Passes,
    /// From a node, its cotangent and which operands want one, to theirs.
    pub node: for<'b> fn(Expr<'b>, Expr<'b>, &[bool]) -> Vec<Option<Expr<'b>>>,
    /// It gets the cotangent of each result of a loop or a branch, and adds to its operands'.
    pub control: for<'b> fn(Expr<'b>, &Control, Vec<Cotangent<'b>>, &mut Operands<'_, 'b>),
}

impl Rules {
    /// The cotangents of `sources`, given those of some results.
    pub fn backward<'b>(self, seeds: Seeds<'_, 'b>, sources: &[Expr<'b>]) -> Vec<Option<Expr<'b>>> {
        let Some(builder) = sources.first().map(|source| source.builder) else { return Vec::new() };
        let results = Vec::from_iter(seeds.iter().map(|seed| seed.0));
        let mut sweep = Sweep::new(builder, self, sources, &results);
        seeds.iter().for_each(|&(result, seed)| sweep.seed(result, Cotangent::of(Some(seed))));
        let totals = sweep.run(&[]);
        sources.iter().map(|source| totals.get(&source.id).copied()).collect()
    }
}

/// A sweep over the nodes between some sources and some results.
pub(super) struct Sweep<'b> {
    builder: &'b Builder,
    rules: Rules,
    path: Vec<Id>,
    /// One for each node of the path that the sweep has not passed.
    cotangents: HashMap<Id, Cotangent<'b>>,
}

/// The operands of the node that a sweep has reached.
pub(super) struct Operands<'s, 'b> {
    pub ids: Vec<Id>,
    pub wanted: Vec<bool>,
    reader: Id,
    cotangents: &'s mut HashMap<Id, Cotangent<'b>>,
    first_readers: &'s dyn Fn(Id) -> FirstReaders,
}

/// The first nodes of a path that read a value.
#[derive(Clone, Copy, Default)]
struct FirstReaders {
    of_any_kind: Option<Id>,
    /// The first whose terms are not all stretches.
    of_the_whole: Option<Id>,
}

impl<'b> Sweep<'b> {
    pub fn new(
        builder: &'b Builder,
        rules: Rules,
        sources: &[Expr<'b>],
        results: &[Expr<'b>],
    ) -> Sweep<'b> {
        let [sources, results] = [sources, results].map(|values| ids(values.iter().copied()));
        let path = between(builder, &sources, &results, rules.passes);
        let cotangents = path.iter().map(|&id| (id, Cotangent::default())).collect();
        Sweep { builder, rules, path, cotangents }
    }

    /// Gives a result more terms.
    pub fn seed(&mut self, result: Expr<'b>, terms: Cotangent<'b>) {
        self.cotangents.entry(result.id).and_modify(|cotangent| cotangent.append(terms));
    }

    /// The terms of a source that was left open.
    pub fn take(&mut self, source: Expr<'b>) -> Cotangent<'b> {
        self.cotangents.remove(&source.id).unwrap_or_default()
    }

    /// Gives the cotangent of each node that has one. It stops at the `open` sources, which are to
    /// get more terms elsewhere.
    pub fn run(&mut self, open: &[Expr<'b>]) -> HashMap<Id, Expr<'b>> {
        let Sweep { builder, rules, ref path, ref mut cotangents } = *self;
        let open: HashSet<Id> = open.iter().map(|source| source.id).collect();
        let all_readers = OnceCell::new();
        let first_readers = |id: Id| {
            let all =
                all_readers.get_or_init(|| first_readers(&builder.graph(), path, rules.passes));
            all.get(&id).copied().unwrap_or_default()
        };
        let mut totals: HashMap<Id, Expr<'b>> = HashMap::new();
        let mut of_results: HashMap<Id, Vec<(usize, Cotangent<'b>)>> = HashMap::new();
        let nodes = path.iter().rev().filter(|id| !open.contains(id));
        for &id in nodes.take_while(|_| builder.error().is_none()) {
            let cotangent = cotangents.remove(&id).unwrap_or_default();
            let total = cotangent.total();
            let given = of_results.remove(&id);
            if total.is_none() && given.is_none() {
                continue;
            }
            totals.extend(total.map(|total| (id, total)));
            let y = builder.expr(id);
            let node = y.owner().node();
            let wants = |(position, arg): (usize, &Id)| {
                (rules.passes)(&node, position) && cotangents.contains_key(arg)
            };
            let wanted: Vec<bool> = node.args.iter().enumerate().map(wants).collect();
            if !wanted.contains(&true) {
                continue;
            }
            let ids = node.args.to_vec();
            let mut operands =
                Operands { ids, wanted, reader: id, cotangents, first_readers: &first_readers };
            builder.within(node.context(), || match (&node.op, total) {
                (Op::Control(control), _) => {
                    let given = by_result(control, given.unwrap_or_default());
                    (rules.control)(y, control, given, &mut operands)
                }
                (&Op::Result(index, _), _) => {
                    of_results.entry(node.args[0]).or_default().push((index, cotangent))
                }
                (_, Some(total)) => operands.add((rules.node)(y, total, &operands.wanted)),
                (_, None) => {}
            });
        }
        totals
    }
}

impl<'b> Operands<'_, 'b> {
    /// Gives each wanted operand its term.
    pub fn add(&mut self, terms: Vec<Option<Expr<'b>>>) {
        for (position, term) in terms.into_iter().enumerate() {
            if let (Some(term), true) = (term, self.wanted[position]) {
                self.cotangent(self.ids[position]).add(term);
            }
        }
    }

    /// The terms so far of a wanted operand.
    pub fn cotangent(&mut self, operand: Id) -> &mut Cotangent<'b> {
        self.cotangents.get_mut(&operand).expect("the operand is on the path")
    }

    /// Whether an operand may get terms from other nodes after this one's.
    pub fn has_earlier_reader(&self, operand: Id) -> bool {
        (self.first_readers)(operand).of_any_kind.is_some_and(|first| first < self.reader)
    }

    /// Whether this node and all earlier ones only slice an operand.
    pub fn is_only_sliced(&self, operand: Id) -> bool {
        (self.first_readers)(operand).of_the_whole.is_none_or(|first| first > self.reader)
    }
}

/// The terms for each result of `control`. Several nodes may take the same one.
fn by_result<'b>(control: &Control, terms: Vec<(usize, Cotangent<'b>)>) -> Vec<Cotangent<'b>> {
    let mut cotangents = vec![Cotangent::default(); control.bodies()[0].outputs.len()];
    terms.into_iter().for_each(|(index, own)| cotangents[index].append(own));
    cotangents
}

fn first_readers(graph: &Graph, path: &[Id], passes: Passes) -> HashMap<Id, FirstReaders> {
    let mut all: HashMap<Id, FirstReaders> = HashMap::new();
    for &id in path {
        let node = graph.owner(&graph[id]);
        for (position, is_sliced) in sliced_operands(graph, node).into_iter().enumerate() {
            if passes(node, position) {
                let first = all.entry(node.args[position]).or_default();
                first.of_any_kind.get_or_insert(id);
                first.of_the_whole = first.of_the_whole.or((!is_sliced).then_some(id));
            }
        }
    }
    all
}

/// For each operand of `node`, whether the terms that it gets are sure to be stretches.
fn sliced_operands(graph: &Graph, node: &Node) -> Vec<bool> {
    match &node.op {
        Op::Slice(spans) => {
            let lengths = &graph[node.args[0]].ty.shape;
            let edges =
                spans.iter().zip(lengths).map(|(&span, &length)| Edge::around(span, length));
            vec![Place::between(&Vec::from_iter(edges)).is_some()]
        }
        Op::Control(Control::Scan(scan, body)) => {
            let all = Vec::from_iter(body.iter().map(|(id, _)| id));
            let readers = first_readers(body, &all, DERIVATIVE);
            let is_sliced = |(position, (id, ..)): (usize, (Id, _, _))| {
                let is_read_whole = readers.get(&id).is_some_and(|own| own.of_the_whole.is_some())
                    || body.outputs.iter().any(|output| output.value == id);
                position >= scan.carried
                    && (position < scan.carried + scan.scanned || !is_read_whole)
            };
            body.inputs().enumerate().map(is_sliced).collect()
        }
        _ => vec![false; node.args.len()],
    }
}
