//! What the compiler did, and how well, for people to read.

pub(crate) mod ceilings;
mod check;
mod difference;
mod dot;
mod explain;
mod html;
#[cfg(feature = "suite")]
pub(crate) mod measurements;
mod names;
mod non_finite;
mod occupancy;
mod parameters;
mod perfetto;
mod profile;

#[cfg(feature = "suite")]
pub(crate) use check::Extent;
pub use check::{Check, Finding};
pub use difference::Difference;
pub use profile::Profile;
