//! Graphs: nodes in an order in which they can run, and the outputs.

use crate::infer::require;
use crate::{DType, Numerics, Op, Scalar, Type};
use indexmap::IndexSet;
use smallvec::SmallVec;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::panic::Location;
use std::sync::Arc;

/// The most nodes that a trace, a file or a decomposition may make. GPT-2's training step has under
/// 4,000.
pub(crate) const MAX_NODES: usize = 1 << 20;

pub(crate) fn check_count(nodes: usize) -> Result<(), String> {
    require!(nodes <= MAX_NODES, "the graph has more than the limit of {MAX_NODES} nodes");
    Ok(())
}

/// A node's position in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(u32);

impl Id {
    /// The node at `index`.
    pub fn new(index: usize) -> Id {
        Id(index as u32)
    }

    /// The position.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

/// Where a node came from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    /// Nothing is recorded.
    #[default]
    Unknown,
    /// A line of the user's program.
    Source(&'static Location<'static>),
    /// A place in an imported model.
    Label(Arc<str>),
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Origin::Unknown => f.write_str("an unknown place"),
            Origin::Source(location) => write!(f, "{}:{}", location.file(), location.line()),
            Origin::Label(label) => f.write_str(label),
        }
    }
}

/// A mistake in a graph.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Error {
    /// The op, its operands and what is wrong.
    pub message: String,
    /// Where the mistake was made.
    pub origin: Origin,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.origin {
            Origin::Unknown => f.write_str(&self.message),
            origin => write!(f, "{} (at {origin})", self.message),
        }
    }
}

impl Error {
    /// A mistake with no known place.
    pub fn new(message: impl Into<String>) -> Error {
        Error { message: message.into(), origin: Origin::Unknown }
    }

    /// An [`Op::Assert`] with `message` does not hold for `value`, the element at `index`.
    pub fn failed_assertion(message: &str, value: Scalar, index: &[usize]) -> Error {
        let place = if index.is_empty() { String::new() } else { format!(" at index {index:?}") };
        Error::new(format!("{message}: found {value}{place}"))
    }

    /// `op` refuses `operands` because of `cause`.
    pub fn refusal(op: &str, operands: &[&Type], cause: &str, origin: Origin) -> Error {
        let types: Vec<String> = operands.iter().map(|ty| ty.to_string()).collect();
        let of = if types.is_empty() { "" } else { " of " };
        Error { message: format!("{op}{of}{}: {cause}", types.join(" and ")), origin }
    }
}

/// An op applied to earlier nodes. Nodes compare by all but their origins.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// Its operands.
    pub args: SmallVec<[Id; 3]>,
    /// Its result's type.
    pub ty: Type,
    /// Its own posture, or `None` for the program's.
    pub numerics: Option<Numerics>,
    /// Where it came from.
    pub origin: Origin,
}

/// Where an output goes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Port {
    /// To the caller, under this name.
    Result(Arc<str>),
    /// Into this parameter, once the run has read its old value.
    Update(Arc<str>),
    /// To the caller, as the value of an [`Op::Watch`], by its number in the graph and its name.
    ///
    /// This port and the two below exist only once the ops with effects have been lowered.
    Watch(usize, Arc<str>),
    /// To the runtime: an i64 that says which assertion failed first, and at which element.
    Failure,
    /// To the runtime: the value of that element, if it has this dtype.
    Offender(DType),
}

impl Port {
    /// Whether it is part of what a run says of its assertions.
    pub fn is_status(&self) -> bool {
        matches!(self, Port::Failure | Port::Offender(_))
    }
}

/// A value that leaves the graph.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Output {
    /// Where it goes.
    pub port: Port,
    /// What goes there.
    pub value: Id,
}

impl Output {
    /// The output at `position` of a graph whose outputs go by position.
    pub fn at(position: usize, value: Id) -> Output {
        Output { port: Port::Result(position.to_string().into()), value }
    }
}

/// A tensor program.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Graph {
    /// The nodes, each after its operands.
    pub nodes: Vec<Node>,
    /// The outputs.
    pub outputs: Vec<Output>,
}

impl std::ops::Index<Id> for Graph {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[id.index()]
    }
}

impl Graph {
    /// The nodes in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Id, &Node)> {
        self.nodes.iter().enumerate().map(|(index, node)| (Id::new(index), node))
    }

    /// The first node from `id` down that is no view.
    pub fn behind_views(&self, mut id: Id) -> Id {
        while self[id].op.is_view() {
            id = self[id].args[0];
        }
        id
    }

    /// The inputs in order.
    pub fn inputs(&self) -> impl Iterator<Item = (Id, &Arc<str>, &Type)> {
        self.iter().filter_map(|(id, node)| {
            if let Op::Input(name, ty) = &node.op { Some((id, name, ty)) } else { None }
        })
    }

    /// The parameters in order.
    pub fn parameters(&self) -> impl Iterator<Item = (Id, &Arc<str>, &Type)> {
        self.iter().filter_map(|(id, node)| {
            if let Op::Parameter(name, ty) = &node.op { Some((id, name, ty)) } else { None }
        })
    }

    /// The types of a node's operands.
    pub fn operand_types(&self, node: &Node) -> SmallVec<[&Type; 4]> {
        node.args.iter().map(|&arg| &self[arg].ty).collect()
    }

    /// The arithmetic operations that a node needs, roughly.
    pub fn flops(&self, node: &Node) -> f64 {
        let owner = self.owner(node);
        match &node.op {
            // Its results count instead, since only those that are read are computed.
            op @ Op::Composite(_) if op.has_results() => 0.0,
            _ => owner.op.flops(&self.operand_types(owner), &node.ty),
        }
    }

    /// Those of all nodes together.
    pub fn total_flops(&self) -> f64 {
        self.nodes.iter().map(|node| self.flops(node)).sum()
    }

    /// The graph with only its effects, the nodes that `keep` names, and what they or outputs need.
    pub fn prune(&self, keep: impl Fn(Id) -> bool) -> Graph {
        let mut live: Vec<bool> =
            self.iter().map(|(id, node)| node.op.has_effect() || keep(id)).collect();
        self.outputs.iter().for_each(|output| live[output.value.index()] = true);
        for (id, node) in self.iter().rev() {
            if live[id.index()] {
                node.args.iter().for_each(|arg| live[arg.index()] = true);
            }
        }
        let mut nodes = Vec::new();
        let mut renamed = Vec::<Id>::with_capacity(live.len());
        for (node, live) in self.nodes.iter().zip(live) {
            renamed.push(Id::new(nodes.len()));
            if live {
                nodes.push(Node {
                    args: node.args.iter().map(|arg| renamed[arg.index()]).collect(),
                    ..node.clone()
                });
            }
        }
        let rename = |output: &Output| Output {
            port: output.port.clone(),
            value: renamed[output.value.index()],
        };
        Graph { nodes, outputs: self.outputs.iter().map(rename).collect() }
    }

    /// Checks the limit on nodes.
    pub fn check_size(&self) -> Result<(), String> {
        check_count(self.nodes.len())
    }

    /// Checks that operands come first, that each node has the type its op gives, and that names
    /// are unique.
    pub fn verify(&self) -> Result<(), Error> {
        let mut leaves = IndexSet::new();
        for (id, node) in self.iter() {
            let fail = |cause: String| Error {
                message: format!("{id}: {cause}"),
                origin: node.origin.clone(),
            };
            if let Some(arg) = node.args.iter().find(|&&arg| arg >= id) {
                return Err(fail(format!("its operand {arg} does not come before it")));
            }
            let operands = self.operand_types(node);
            match node.op.infer(&operands) {
                Ok(ty) if ty == node.ty => {}
                Ok(ty) => {
                    return Err(fail(format!("{} gives {ty}, not {}", node.op.name(), node.ty)));
                }
                Err(cause) => {
                    return Err(fail(
                        Error::refusal(node.op.name(), &operands, &cause, Origin::Unknown).message,
                    ));
                }
            }
            self.check_results(node).map_err(fail)?;
            if let Op::Input(name, _) | Op::Parameter(name, _) = &node.op
                && !leaves.insert((node.op.name(), name))
            {
                return Err(fail(format!("there is already a {} called {name:?}", node.op.name())));
            }
            node.op.bodies().iter().try_for_each(|body| body.verify())?;
        }
        for Output { value, .. } in &self.outputs {
            let cause = match self.nodes.get(value.index()).map(|node| &node.op) {
                None => "is not a node",
                Some(op) if op.has_results() => "has several results; name one with `result`",
                Some(_) => continue,
            };
            return Err(Error::new(format!("the output {value} {cause}")));
        }
        Ok(())
    }
}

impl Node {
    fn identity(&self) -> impl Ord + Hash + '_ {
        let tolerance = |numerics| match numerics {
            Numerics::Exact => None,
            Numerics::Envelope(tolerance) => Some(f64::to_bits(tolerance)),
        };
        (&self.op, &self.args, &self.ty, self.numerics.map(tolerance))
    }
}

impl Ord for Node {
    fn cmp(&self, other: &Node) -> Ordering {
        self.identity().cmp(&other.identity())
    }
}

impl PartialOrd for Node {
    fn partial_cmp(&self, other: &Node) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Node) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Node {}

impl Hash for Node {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}
