//! Replacing the ops that no single region can hold. Bits do not change.

use crate::slabs::in_slabs;
use gradloom_ir::{AttentionPart, Builder, Composite, Error, Expr, Formula, Graph, Id, Node, Op};
use std::collections::{BTreeSet, HashMap, HashSet};

/// The most operands of one concat. A kernel reads all of them for each element, and each takes a
/// binding.
const CONCAT_OPERANDS: usize = 4;

/// The graph with narrow concats and panels, and with only the composites that `keep` accepts and one kernel
/// can compute.
pub fn expand(graph: &Graph, keep: impl Fn(&Graph, &Node) -> bool) -> Result<Graph, Error> {
    let must_go = |graph: &Graph, node: &Node| {
        graph.as_composite(node).is_some()
            && (Formula::of(graph, node) == Formula::Reduce || !keep(graph, node))
    };
    let step = |graph: &Graph| {
        let mut branches = Branches::new();
        let mut attentions = Attentions::of(graph, must_go);
        let mut transforms: HashMap<Id, [Id; 2]> = HashMap::new();
        graph.rebuild(|builder, node, args| match &node.op {
            Op::Composite(_) | Op::Result(..) if builder.error().is_some() => args[0],
            _ if must_go(graph, node) => match builder.check_size() {
                Ok(()) if graph.as_attention(node).is_some() => attentions.part(node, args),
                Ok(()) => match graph.as_composite(node) {
                    // The two parts share nearly all their work.
                    Some((Composite::Fourier(op), index)) => {
                        let both = || op.decompose(&args[0].args()).map(|part| part.id);
                        builder.expr(transforms.entry(node.args[0]).or_insert_with(both)[index])
                    }
                    _ => graph.decompose(node, args).expect("only a composite must go"),
                },
                Err(cause) => builder.fail(cause),
            },
            Op::Linalg(op) if builder.error().is_none() => op.in_panels(args),
            &Op::Concat(axis) => tree(builder, axis, args, &mut branches),
            op => builder.add(op.clone(), args),
        })
    };
    let mut graph = step(graph)?;
    let is_wide = |graph: &Graph, node: &Node| match node.op {
        Op::Concat(_) => node.args.len() > CONCAT_OPERANDS,
        Op::Linalg(op) => op.is_blocked(&graph[node.args[0]].ty),
        _ => false,
    };
    while graph.nodes.iter().any(|node| must_go(&graph, node) || is_wide(&graph, node)) {
        graph = step(&graph)?;
    }
    Ok(graph)
}

/// Decomposes all the parts of one attention together, so that they share their scores.
struct Attentions<'g> {
    graph: &'g Graph,
    /// For each node with several results, the parts that are to be decomposed, in order.
    wanted: HashMap<Id, BTreeSet<AttentionPart>>,
    /// Those that have been, in the new graph.
    built: HashMap<(Id, AttentionPart), Id>,
}

impl<'g> Attentions<'g> {
    fn of(graph: &'g Graph, must_go: impl Fn(&Graph, &Node) -> bool) -> Attentions<'g> {
        let mut wanted: HashMap<Id, BTreeSet<AttentionPart>> = HashMap::new();
        for node in graph.nodes.iter().filter(|node| matches!(node.op, Op::Result(..))) {
            if let Some((_, part)) = graph.as_attention(node).filter(|_| must_go(graph, node)) {
                wanted.entry(node.args[0]).or_default().insert(part);
            }
        }
        Attentions { graph, wanted, built: HashMap::new() }
    }

    /// The decomposition of `node`, given what stands for its `args` in the new graph.
    fn part<'b>(&mut self, node: &Node, args: &[Expr<'b>]) -> Expr<'b> {
        let (attention, part) = self.graph.as_attention(node).expect("it is a part of attention");
        if !matches!(node.op, Op::Result(..)) {
            return in_slabs(attention, &[part], args)[0];
        }
        let owner = node.args[0];
        if let Some(parts) = self.wanted.remove(&owner).map(Vec::from_iter) {
            let results = parts.iter().zip(in_slabs(attention, &parts, &args[0].args()));
            self.built.extend(results.map(|(&part, result)| ((owner, part), result.id)));
        }
        args[0].builder.expr(self.built[&(owner, part)])
    }
}

/// `parts` joined along `axis`, as a tree of narrow concats.
pub(crate) fn concat<'b>(builder: &'b Builder, axis: usize, parts: &[Expr<'b>]) -> Expr<'b> {
    tree(builder, axis, parts, &mut Branches::new())
}

/// The lower concats of trees, by their axis and operands.
type Branches = HashMap<(usize, Vec<Id>), Id>;

/// The same, with the `branches` of earlier trees shared. The steps of a loop are often stacked
/// both whole and a few at a time.
fn tree<'b>(
    builder: &'b Builder,
    axis: usize,
    parts: &[Expr<'b>],
    branches: &mut Branches,
) -> Expr<'b> {
    match parts {
        [only] => *only,
        _ if parts.len() <= CONCAT_OPERANDS => builder.add(Op::Concat(axis), parts),
        _ => {
            let mut level = parts.to_vec();
            while level.len() > 1 {
                let branch = |few: &[Expr<'b>]| {
                    let known = branches.entry((axis, few.iter().map(|part| part.id).collect()));
                    builder.expr(*known.or_insert_with(|| concat(builder, axis, few).id))
                };
                level = level.chunks(CONCAT_OPERANDS).map(branch).collect();
            }
            level[0]
        }
    }
}

/// The graph with a node of its own behind each output, so that each gets a buffer of its own.
pub fn separate_outputs(graph: Graph) -> Graph {
    with_copies(graph, |_| Op::Barrier)
}

/// The same with copies that may join other kernels. A loop's body often gives one value twice, and
/// a kernel for the copy would run in every step.
pub fn separate_outputs_fusibly(graph: Graph) -> Graph {
    with_copies(graph, |node| Op::Reshape(node.ty.shape.clone()))
}

fn with_copies(mut graph: Graph, copy: fn(&Node) -> Op) -> Graph {
    let mut seen = HashSet::new();
    for position in 0..graph.outputs.len() {
        let value = graph.outputs[position].value;
        if graph[value].op.is_stored() || !seen.insert(value) {
            graph.outputs[position].value = Id::new(graph.nodes.len());
            graph.nodes.push(Node {
                op: copy(&graph[value]),
                args: [value][..].into(),
                ..graph[value].clone()
            });
        }
    }
    graph
}
