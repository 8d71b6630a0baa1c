//! That each value of a graph is given once, before it is used.

use super::node::Outcome;
use super::proto;
use crate::trace::require;
use std::collections::HashSet;

pub fn check(graph: &proto::Graph) -> Outcome<()> {
    check_within(graph, &[])?;
    distinct("output", graph.output.iter().map(|output| &output.name)).map(drop)
}

/// `outer` has the names that each enclosing graph has given so far. The decoder's limit on nested
/// messages bounds this recursion.
fn check_within(graph: &proto::Graph, outer: &[&HashSet<&String>]) -> Outcome<()> {
    // An initializer may share its name with an input, whose default it is.
    let mut known = distinct("input", graph.input.iter().map(|input| &input.name))?;
    known.extend(distinct("initializer", graph.initializer.iter().map(|tensor| &tensor.name))?);
    let is_outer = |name: &String| outer.iter().any(|names| names.contains(name));
    for (position, node) in graph.node.iter().enumerate() {
        let is_missing =
            |name: &&String| !name.is_empty() && !known.contains(name) && !is_outer(name);
        if let Some(name) = node.input.iter().find(is_missing) {
            let cause = match graph.node[position..].iter().any(|later| later.output.contains(name))
            {
                true => " before it is computed: the nodes form a cycle or are out of order",
                false => ", which nothing gives",
            };
            return Err(format!("{} reads {name:?}{cause}", node.label(position)));
        }
        for attribute in &node.attribute {
            if let Some(inner) = &attribute.g {
                check_within(inner, &[outer, &[&known]].concat()).map_err(|cause| {
                    format!("in the {} of {}, {cause}", attribute.name, node.label(position))
                })?;
            }
        }
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            require!(
                known.insert(name),
                "{} gives {name:?}, which has a value already",
                node.label(position)
            );
        }
    }
    let mut outputs = graph.output.iter().map(|output| &output.name);
    match outputs.find(|name| !known.contains(name) && !is_outer(name)) {
        Some(name) => Err(format!("nothing gives the output {name:?}")),
        None => Ok(()),
    }
}

pub fn distinct<'g>(
    kind: &str,
    names: impl Iterator<Item = &'g String>,
) -> Outcome<HashSet<&'g String>> {
    let mut seen = HashSet::new();
    for name in names {
        require!(seen.insert(name), "the {kind} {name:?} is listed twice");
    }
    Ok(seen)
}
