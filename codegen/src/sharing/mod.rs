//! Shaders that serve many shapes.
//!
//! Shapes stay static: a generator sees one shape, and writes a shader whose positions are in range
//! for it. Two things let another shape use the same pipeline.
//!
//! 1. **One structure for many lengths.** A family asks [`Work`](crate::work::Work) which of its
//!    lengths vary, and gets each as a [`Length`](crate::shader::Length). It chooses tilings by that
//!    length's size class, and guards its ragged edge whether or not there is one.
//! 2. **Numbers as data.** The printer leaves a hole for each number. Shaders with the same text
//!    around their holes share a [template](Templates), which reads the numbers that differ from a
//!    uniform buffer.
//!
//! A template with one shape's numbers is the very shader that was generated for that shape. So
//! sharing can put no position out of range, and a wrong guess at what varies costs only time.

mod forecast;
mod pattern;
mod templates;

pub(crate) use forecast::Forecast;
pub(crate) use pattern::{Hole, Pattern, SIZES, sizes_declaration};
pub use templates::Templates;

use crate::shader::size_class;
use gradloom_ir::Graph;
use std::collections::BTreeSet;

/// The lengths in which a graph differs from the first that was traced from the same function.
#[derive(Clone, Debug)]
pub struct Varying {
    /// Those that the first graph has nowhere.
    new: BTreeSet<usize>,
    /// Those of the inputs' axes that have changed. Some may equal a fixed length by chance, as 384
    /// tokens do in a model that is 384 wide.
    changed: BTreeSet<usize>,
}

impl Varying {
    /// How `graph` differs from `first`, unless their lengths are the same.
    pub fn between(first: &Graph, graph: &Graph) -> Option<Varying> {
        let new = &lengths(graph) - &lengths(first);
        let mut changed = BTreeSet::new();
        for (_, name, ty) in graph.inputs() {
            let earlier = first.inputs().find(|&(_, own, _)| own == name);
            let before = earlier.map_or(&[][..], |(.., ty)| &ty.shape);
            let axes = ty.shape.iter().enumerate();
            let differing = axes.filter(|&(axis, length)| before.get(axis) != Some(length));
            changed.extend(differing.map(|(_, &length)| length).filter(|&length| length > 1));
        }
        (!new.is_empty() || !changed.is_empty()).then_some(Varying { new, changed })
    }

    /// Whether an axis of this length is sure to be one that varies.
    pub fn must_vary(&self, length: usize) -> bool {
        self.new.contains(&length)
    }

    /// Whether it could be.
    pub fn may_vary(&self, length: usize) -> bool {
        self.must_vary(length) || self.changed.contains(&length)
    }

    /// The size classes of the lengths that may vary, each by its greatest length.
    pub fn size_classes(&self) -> BTreeSet<usize> {
        let all = self.new.iter().chain(&self.changed);
        all.map(|&length| size_class(length)).collect()
    }

    /// Whether a length that may vary divides `number`.
    fn may_divide(&self, number: usize) -> bool {
        self.new.iter().chain(&self.changed).any(|&length| number.is_multiple_of(length))
    }
}

/// The lengths of all axes. Those of zero and one are left out, as they give graphs of other forms.
fn lengths(graph: &Graph) -> BTreeSet<usize> {
    let all = graph.nested_nodes().into_iter().flat_map(|node| node.ty.shape.iter().copied());
    all.filter(|&length| length > 1).collect()
}
