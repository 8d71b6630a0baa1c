//! Parting the initializers that an exporter has merged only because they were equal.
//!
//! A new norm's scale is all ones, and so is its variance and every other norm's scale. Stored as one
//! tensor, they would be trained as one.

use super::node::Outcome;
use super::steps::{self, Step};
use super::{dynamo, proto};
use gradloom_ir::Type;
use std::collections::{HashMap, HashSet};
use std::mem::take;

/// The position of a `BatchNormalization`'s mean among its inputs. Its variance follows.
pub const FIRST_STATISTIC: usize = 3;

/// An initializer that the file stores under another's name.
pub struct Untied {
    pub name: String,
    pub stored_as: String,
}

/// How a model's weights differ from the initializers in its file.
#[derive(Default)]
pub struct Repairs {
    pub untied: Vec<Untied>,
    /// The parameters that the file leaves out for being zero.
    pub zeros: Vec<(String, Type)>,
    /// For some initializers, why training them might not be training the module's parameters.
    pub doubts: HashMap<String, String>,
}

/// The steps of `graph`, whose wiring has been checked. Each initializer that can be told apart
/// gets its own entry in `graph`.
pub fn untied_steps(graph: &mut proto::Graph, producer: &str) -> Outcome<(Vec<Step>, Repairs)> {
    let mut repairs = Repairs::default();
    // Only the dynamo exporter leaves notes.
    if producer == "pytorch" && graph.metadata_props.is_empty() {
        repairs.untied = aliases(graph, &stored(graph));
        add_copies(graph, &repairs.untied);
    }
    let mut steps = steps::flatten(graph)?;
    let aliased = repairs.untied.len();
    dynamo::recover(graph, &mut steps, &mut repairs);
    repairs.untied.extend(statistics(&mut steps, &stored(graph)));
    add_copies(graph, &repairs.untied[aliased..]);
    Ok((steps, repairs))
}

/// The position of each initializer that may be parted. What a run may give in place of one must
/// reach all its readers.
fn stored(graph: &proto::Graph) -> HashMap<String, usize> {
    let inputs = HashSet::<&String>::from_iter(graph.input.iter().map(|input| &input.name));
    let positions = graph.initializer.iter().enumerate();
    let fixed = positions.filter(|(_, tensor)| !inputs.contains(&tensor.name));
    fixed.map(|(at, tensor)| (tensor.name.clone(), at)).collect()
}

fn add_copies(graph: &mut proto::Graph, untied: &[Untied]) {
    let stored = stored(graph);
    for Untied { name, stored_as } in untied {
        let tensor = graph.initializer[stored[stored_as]].clone();
        graph.initializer.push(proto::Tensor { name: name.clone(), ..tensor });
    }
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
fn statistics(steps: &mut [Step], stored: &HashMap<String, usize>) -> Vec<Untied> {
    let before_statistics = |node: &proto::Node| match &*node.op_type {
        "BatchNormalization" => FIRST_STATISTIC,
        _ => node.input.len(),
    };
    let nodes = steps.iter().map(|step| &step.node);
    let others = nodes.flat_map(|node| node.input.iter().take(before_statistics(node)));
    let others = HashSet::<String>::from_iter(others.cloned());
    let mut untied: Vec<Untied> = Vec::new();
    for Step { node, .. } in steps {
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
