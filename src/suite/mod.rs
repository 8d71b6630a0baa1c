//! For Gradloom's own command line and web page: the benchmarks, and the checks of every kernel
//! family.

mod bench;
mod check;
mod inputs;

pub use crate::backend::waiting::block;
pub use crate::plan::choice_groups;
pub use crate::report::ceilings::ceilings;
pub use crate::report::measurements::measurements;
pub use bench::{Compared, Lengths, Memory, ROWS, Row, Steady, Timing, time_runs};
pub use check::{Coverage, Passed, Tally, Trial, check_functions};
pub use inputs::{Inputs, named, seeded};

/// A result whose error is shown to the user as it is.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
