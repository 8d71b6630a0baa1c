//! The panels of factorisations and solves, each in one dispatch for a whole batch.
//!
//! They follow the interpreter's algorithms step by step, so an exact shader has its bits.
//!
//! | Panel | A thread holds | Threads share |
//! |---|---|---|
//! | `cholesky` | One row, in registers | The current column of the top square |
//! | `solve` | One right-hand side, in registers | Nothing |
//! | `lu`, `householder` | Every 256th row, in scratch memory (`columns`) | Reductions down a column |

mod cholesky;
mod columns;
mod householder;
mod lu;
mod real;
mod solve;

use crate::Refusal;
use crate::work::Work;
use gradloom_ir::{Id, Linalg, Op};

/// A batch of panels.
#[derive(Clone, Copy)]
struct Panels {
    /// Their node.
    a: Id,
    count: usize,
    rows: usize,
    columns: usize,
}

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let (_, node) = work.anchor()?;
    let a = &work.graph[node.args[0]].ty;
    let [count, rows, columns] = a.around(a.rank() - 2);
    let panels = Panels { a: node.args[0], count, rows, columns };
    match node.op {
        Op::Linalg(Linalg::Cholesky) => cholesky::lower(work, panels),
        Op::Linalg(Linalg::Solve) => solve::lower(work, panels, node.args[1]),
        Op::Linalg(Linalg::Lu) => lu::lower(work, panels),
        Op::Linalg(Linalg::Householder) => householder::lower(work, panels),
        _ => Err(Refusal::Unsupported("the region has no panel".into())),
    }
}

impl std::fmt::Display for Panels {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} panels of {}x{}", self.count, self.rows, self.columns)
    }
}
