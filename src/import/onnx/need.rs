//! What stops a trace: data that only a run can give.

use super::node::Outcome;
use gradloom_ir::Array;
use std::collections::{BTreeMap, HashMap};

/// Work on the host, from the elements of a node's operands to arrays whose shapes depend on them.
pub type Search = dyn Fn(&[Array]) -> Outcome<Vec<Array>> + Send + Sync;

/// What a node lacks.
pub enum Need {
    /// The elements of the value with this name, such as the limit of a `Range`. The rest of the
    /// trace depends on each of them.
    Elements(String),
    /// The results of a search through the values with these names, such as the positions that
    /// `NonZero` gives. The rest of the trace depends only on their shapes.
    Search(Vec<String>, Box<Search>),
}

/// A need, and why the trace cannot meet it.
pub struct Stop {
    pub need: Need,
    pub cause: String,
}

/// How one run met its needs.
#[derive(Default)]
pub struct Findings {
    /// Each value that it read, by name.
    pub values: HashMap<String, Array>,
    /// The results of each search, by the position of its step.
    pub searches: BTreeMap<usize, Vec<Array>>,
}
