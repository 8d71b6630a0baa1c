//! What the compiler did, and how well, for people to read.

mod check;
mod difference;
mod explain;
mod profile;

pub use check::{Check, Finding};
pub use difference::Difference;
pub use profile::Profile;
