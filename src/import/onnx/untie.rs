//! Parting the initializers that an exporter has merged only because they were equal.
//!
//! A new norm's scale is all ones, and so is its variance and every other norm's scale. Stored as one
//! tensor, they would be trained as one.

use super::proto;
use std::collections::{HashMap, HashSet};
use std::mem::take;

/// The position of a `BatchNormalization`'s mean among its inputs. Its variance follows.
pub const FIRST_STATISTIC: usize = 3;

/// An initializer that the file stores under another's name.
pub struct Untied {
    pub name: String,
    pub stored_as: String,
}

/// Gives each initializer that can be told apart its own entry in `graph`, whose wiring has been
/// checked.
pub fn untie(graph: &mut proto::Graph, producer: &str) -> Vec<Untied> {
    // What a run may give in place of an initializer must reach all its readers.
    let inputs = HashSet::<&String>::from_iter(graph.input.iter().map(|input| &input.name));
    let positions = graph.initializer.iter().enumerate();
    let fixed = positions.filter(|(_, tensor)| !inputs.contains(&tensor.name));
    let stored = HashMap::from_iter(fixed.map(|(at, tensor)| (tensor.name.clone(), at)));

    // Only the dynamo exporter leaves notes.
    let is_torchscript = producer == "pytorch" && graph.metadata_props.is_empty();
    let mut untied = if is_torchscript { aliases(graph, &stored) } else { Vec::new() };
    untied.extend(statistics(graph, &stored));
    for Untied { name, stored_as } in &untied {
        let tensor = graph.initializer[stored[stored_as]].clone();
        graph.initializer.push(proto::Tensor { name: name.clone(), ..tensor });
    }
    untied
}

/// Takes out the nodes by which the TorchScript exporter gives a merged initializer its own name.
/// Those of the module's code are named after their scope, with a slash.
fn aliases(graph: &mut proto::Graph, stored: &HashMap<String, usize>) -> Vec<Untied> {
    let mut untied = Vec::new();
    for node in take(&mut graph.node) {
        let is_alias = node.op_type == "Identity" && node.name.starts_with("Identity_");
        match (&node.input[..], &node.output[..]) {
            ([input], [output]) if is_alias && stored.contains_key(input) => {
                untied.push(Untied { name: output.clone(), stored_as: input.clone() });
            }
            _ => graph.node.push(node),
        }
    }
    untied
}

/// Renames the batch norms' statistics that are also something else, such as a norm's scale.
fn statistics(graph: &mut proto::Graph, stored: &HashMap<String, usize>) -> Vec<Untied> {
    let before_statistics = |node: &proto::Node| match &*node.op_type {
        "BatchNormalization" => FIRST_STATISTIC,
        _ => node.input.len(),
    };
    let others = graph.node.iter().flat_map(|node| node.input.iter().take(before_statistics(node)));
    let others = HashSet::<String>::from_iter(others.cloned());
    let mut untied: Vec<Untied> = Vec::new();
    for node in &mut graph.node {
        let skipped = before_statistics(node);
        let statistics = node.input.iter_mut().skip(skipped);
        for input in statistics.filter(|name| stored.contains_key(*name) && others.contains(*name))
        {
            let name = format!("{input}#statistic{}", untied.len());
            untied.push(Untied { stored_as: std::mem::replace(input, name.clone()), name });
        }
    }
    untied
}
