//! The text form of graphs: a node or an output on each line.
//!
//! ```text
//! %0 = input name="x" : f32[2, 3]
//! %1 = reduce_sum %0 axes=[1] : f32[2, 1]
//! output "y" %1
//! ```

mod fields;
mod ops;
mod parse;
mod print;
mod version_1;

pub use parse::parse;

/// What a node with several results has in place of a type.
const RESULTS: &str = "results";
