//! Refusing a derivative that would be zero, or lack a term, only because of how the trace is
//! written.

use super::path::{ALWAYS, DERIVATIVE, Passes};
use crate::control::{Dependence, marked};
use gradloom_ir::{Control, Elementwise, Expr, Graph, Id, Node, Op, Origin, Span};
use std::collections::{BTreeSet, HashMap, HashSet};

/// The edges along which a change of an operand changes the node's value, whatever a custom rule
/// says.
const INFLUENCE: Passes =
    |node, operand| matches!(node.op, Op::Custom(..)) || DERIVATIVE(node, operand);

/// A value of the present example or step, in a call of `vmap` or a loop that is still open.
#[derive(Clone, Copy)]
pub struct Example {
    /// The node that stands for it.
    pub placeholder: Id,
    /// The value that is mapped over, or that the state starts from. A number has none.
    pub batch: Option<Id>,
}

/// Checks that the derivative of `results` by each of `sources` can see all that the source does.
pub fn check_sources(
    sources: &[Expr<'_>],
    results: &[Expr<'_>],
    examples: &[Example],
) -> Result<(), String> {
    let Some(first) = sources.iter().min_by_key(|source| source.id) else { return Ok(()) };
    let graph = &*first.builder.graph();
    let sources = BTreeSet::from_iter(sources.iter().map(|source| source.id));
    let results = Vec::from_iter(results.iter().map(|result| result.id));
    check_custom_rules(graph, &sources, &ancestors(graph, &results, first.id, INFLUENCE)).map_err(
        |Bypass { source, rule }| {
            format!(
                "{} reaches the result through the with_vjp, with_jvp or recompute at {rule}, \
                 which gives it no derivative; list it among the rule's inputs, make it \
                 outside the block, take the derivative inside, or use stop_gradient",
                describe(&graph[source])
            )
        },
    )?;

    let used = ancestors(graph, &results, first.id, ALWAYS);
    let unused = Vec::from_iter(sources.difference(&used).copied());
    check_finished_batches(graph, &unused, examples)?;
    check_open_batches(&unused, &used, examples)?;
    check_views(graph, &unused, &results)
}

/// `results` and the nodes that they depend on, as far back as `floor`.
fn ancestors(graph: &Graph, results: &[Id], floor: Id, passes: Passes) -> BTreeSet<Id> {
    let mut found = BTreeSet::new();
    let mut pending = results.to_vec();
    while let Some(id) = pending.pop() {
        if id >= floor && found.insert(id) {
            pending.extend(operands(&graph[id], passes));
        }
    }
    found
}

fn operands(node: &Node, passes: Passes) -> impl Iterator<Item = Id> + '_ {
    let positions = (0..node.args.len()).filter(move |&operand| passes(node, operand));
    positions.map(|operand| node.args[operand])
}

/// A source that reaches the value of a custom derivative around its inputs.
struct Bypass {
    source: Id,
    rule: Origin,
}

/// A custom derivative flows only to its inputs, so a source must not reach its value in any other
/// way.
fn check_custom_rules(
    graph: &Graph,
    sources: &BTreeSet<Id>,
    path: &BTreeSet<Id>,
) -> Result<(), Bypass> {
    let mut is_reached: HashSet<Id> = sources.iter().copied().collect();
    let mut results_read: HashMap<Id, Vec<usize>> = HashMap::new();
    for node in path.iter().map(|&id| &graph[id]) {
        if let Op::Result(index, _) = node.op {
            results_read.entry(node.args[0]).or_default().push(index);
        }
    }
    for &id in path {
        let node = &graph[id];
        if operands(node, INFLUENCE).any(|arg| is_reached.contains(&arg)) {
            is_reached.insert(id);
        }
        if let Op::Control(control) = &node.op
            && is_reached.contains(&id)
        {
            let reached = Vec::from_iter(node.args.iter().map(|arg| is_reached.contains(arg)));
            let mut read = vec![false; control.bodies()[0].outputs.len()];
            results_read.remove(&id).into_iter().flatten().for_each(|index| read[index] = true);
            check_bodies(control, reached, &read)
                .map_err(|(operand, rule)| Bypass { source: node.args[operand], rule })?;
        }
        let Op::Custom(..) = node.op else { continue };
        let mut seen: HashSet<Id> = node.args[1..].iter().copied().collect();
        let mut pending = vec![node.args[0]];
        while let Some(inner) = pending.pop() {
            if !is_reached.contains(&inner) || !seen.insert(inner) {
                continue;
            }
            if sources.contains(&inner) {
                return Err(Bypass { source: inner, rule: node.origin.clone() });
            }
            pending.extend(operands(&graph[inner], DERIVATIVE));
        }
    }
    Ok(())
}

/// The same within a loop or a branch, between the operands that are `reached` and the results that
/// are `read`. It fails with an operand's position, and the rule's origin.
fn check_bodies(
    control: &Control,
    mut reached: Vec<bool>,
    read: &[bool],
) -> Result<(), (usize, Origin)> {
    let dependence = Dependence::of(control, INFLUENCE);
    let carried = control.carried();
    let results = dependence.reached_from(&reached);
    reached[..carried].copy_from_slice(&results[..carried]);
    let read = dependence.needed_by(read).results;
    for body in control.bodies() {
        let inputs = Vec::from_iter(body.inputs().map(|(id, ..)| id));
        let outputs = Vec::from_iter(body.outputs.iter().map(|output| output.value));
        let path = ancestors(body, &marked(&outputs, &read), Id::new(0), INFLUENCE);
        check_custom_rules(body, &BTreeSet::from_iter(marked(&inputs, &reached)), &path)
            .map_err(|Bypass { source, rule }| (inputs.partition_point(|&id| id < source), rule))?;
    }
    Ok(())
}

/// Once `vmap` has returned, results depend on the batch, and on no value of a single example.
fn check_finished_batches(
    graph: &Graph,
    unused: &[Id],
    examples: &[Example],
) -> Result<(), String> {
    let is_finished = |id: &Id| {
        matches!(&graph[*id].op, Op::Input(name, _) if name.is_empty())
            && !examples.iter().any(|example| example.placeholder == *id)
    };
    if ancestors(graph, unused, Id::new(0), ALWAYS).iter().any(is_finished) {
        let cause = "a value from inside vmap, a loop or a branch is used outside it; take the \
                     derivative inside, or by the whole batch";
        return Err(cause.into());
    }
    Ok(())
}

/// Inside `vmap`, results depend on the example, and not on the batch that it comes from.
fn check_open_batches(
    unused: &[Id],
    used: &BTreeSet<Id>,
    examples: &[Example],
) -> Result<(), String> {
    let is_bypassed = |example: &Example| {
        used.contains(&example.placeholder) && example.batch.is_some_and(|id| unused.contains(&id))
    };
    if examples.iter().any(is_bypassed) {
        let cause = "the whole batch is asked for inside vmap, or a start or a sequence inside its \
                     loop; take the derivative by the closure's argument, or outside";
        return Err(cause.into());
    }
    Ok(())
}

/// A view is a node of its own, so it has no derivative if the results read its elements from
/// elsewhere.
fn check_views(graph: &Graph, unused: &[Id], results: &[Id]) -> Result<(), String> {
    let all_steps = unused.iter().flat_map(|&source| steps_down(graph, source, |_| false));
    let Some(floor) = all_steps.map(|step| step.base).min() else { return Ok(()) };
    let used = ancestors(graph, results, floor, ALWAYS);
    let is_bypassed = |&Step { view, base }: &Step| {
        let nodes = used.range(base..).map(|&id| &graph[id]);
        let mut readers = nodes.filter(|node| node.args.contains(&base));
        results.contains(&base)
            || readers.any(|reader| !may_be_disjoint(&graph[view].op, &reader.op))
    };
    for &source in unused {
        if steps_down(graph, source, |base| used.contains(&base)).iter().any(is_bypassed) {
            return Err(format!(
                "{} is a view that the result does not use, though it uses the same elements; \
                 compute the result from the view, or take the derivative by the whole value and \
                 then the view of that",
                describe(&graph[source])
            ));
        }
    }
    Ok(())
}

/// A view, and a value that it takes elements from.
struct Step {
    view: Id,
    base: Id,
}

/// The steps from `source` through views of views, as far as a base that `is_last`.
fn steps_down(graph: &Graph, source: Id, is_last: impl Fn(Id) -> bool) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut seen = HashSet::new();
    let mut pending = vec![source];
    while let Some(view) = pending.pop() {
        // A constant that two values happen to share is no element of either.
        for &base in bases(graph, view).iter().filter(|&&id| !matches!(graph[id].op, Op::Fill(..)))
        {
            steps.push(Step { view, base });
            if !is_last(base) && seen.insert(base) {
                pending.push(base);
            }
        }
    }
    steps
}

/// The values whose elements a node only rearranges, or copies in another float dtype.
fn bases(graph: &Graph, id: Id) -> &[Id] {
    let node = &graph[id];
    let Some(&first) = node.args.first() else { return &[] };
    let count = match node.op {
        // This is an alias, which is made in order to leave out the other uses.
        Op::Reshape(_) if node.ty == graph[first].ty => 0,
        Op::Map(Elementwise::Cast(_)) => graph[first].ty.dtype.is_float().into(),
        Op::Concat(_) => node.args.len(),
        Op::Gather(_) => 1,
        ref op => op.is_view().into(),
    };
    &node.args[..count]
}

/// Whether a view and another reader of its base may rightly share no element.
fn may_be_disjoint(view: &Op, reader: &Op) -> bool {
    // Only a run can tell which elements a gather takes.
    matches!((view, reader), (Op::Gather(_), Op::Gather(_) | Op::Slice(_)))
        || are_disjoint(view, reader)
}

/// Whether both are slices, of one value, that are sure to share no element.
fn are_disjoint(a: &Op, b: &Op) -> bool {
    let (Op::Slice(a), Op::Slice(b)) = (a, b) else { return false };
    let are_apart = |a: &Span, b: &Span| a.end() <= b.start || b.end() <= a.start;
    let are_interleaved =
        |a: &Span, b: &Span| a.step == b.step && a.start % a.step != b.start % b.step;
    a.iter().zip(b).any(|(a, b)| are_apart(a, b) || are_interleaved(a, b))
}

fn describe(source: &Node) -> String {
    match &source.op {
        Op::Input(name, _) | Op::Parameter(name, _) if !name.is_empty() => {
            format!("{} {name:?}", source.op.name())
        }
        _ => format!("the {} made at {}", source.ty, source.origin),
    }
}
