//! Having a pipeline tell whether it has the subgroups that its shader was written for.
//!
//! Where an adapter reports a range of sizes, the driver chooses one as it compiles each pipeline.
//! wgpu cannot pin that size, and can ask for it only on Metal. So a shader that relies on it starts
//! with a branch that only a grid of a special depth takes. There it counts the threads of each
//! subgroup, writes the outcome, and returns.

use super::Printer;
use crate::Kernel;
use crate::shader::memory::{AddressSpace, Declaration};
use crate::shader::{Expr, Id, Operator, Ty};

const COMMENT: &str = "// The self-test: whether this pipeline has the subgroups that it needs.";
/// The element that a thread marks if its subgroup has a wrong size. Each marks the first, to show
/// that the test ran.
const ALARM: usize = 8;
/// The bytes of the widest element, and of `ALARM` of the narrowest.
const FIRST_ELEMENT_BYTES: usize = 16;

/// How to run a shader's self-test, and to read its outcome.
pub struct SelfTest;

impl SelfTest {
    /// The grid to dispatch. With a depth of two, a driver could tell that the branch leaves a
    /// depth of one, and so see through `hidden_zero`.
    pub const GRID: [u32; 3] = [1, 1, 3];
    /// The bytes of each storage buffer to bind, all zeros.
    pub const BYTES: usize = (ALARM + 1) * FIRST_ELEMENT_BYTES;

    /// Whether the pipeline of `kernel` must pass one before it is used.
    pub fn is_in(kernel: &Kernel) -> bool {
        kernel.wgsl.contains(COMMENT)
    }

    /// The verdict, from the first buffer that the shader binds for writing.
    pub fn has_passed(buffer: &[u8]) -> bool {
        let (first, rest) = buffer.split_at(FIRST_ELEMENT_BYTES);
        first.iter().any(|&byte| byte != 0) && rest.iter().all(|&byte| byte == 0)
    }
}

impl Printer<'_> {
    /// The first statement of the entry point, if the shader needs a self-test.
    pub(super) fn self_test(&self, threads: usize) -> Option<String> {
        let is_wrong = self.wrong_subgroups(threads)?;
        let memories = self.shader.memories.borrow();
        let is_output =
            |own: &&Declaration| matches!(own.space, AddressSpace::Storage(_)) && own.is_written();
        let output = memories.iter().find(is_output)?;
        let mark = |at: usize| {
            let Declaration { name, kind, is_atomic, .. } = output;
            let one = format!("{}(1)", kind.wide(output.width()));
            match is_atomic {
                true => format!("atomicStore(&{name}[{at}], {one});"),
                false => format!("{name}[{at}] = {one};"),
            }
        };
        let (depth, has_run, alarm) = (SelfTest::GRID[2], mark(0), mark(ALARM));
        Some(format!(
            "    {COMMENT}
    if grid.z >= {depth}u {{
        {has_run}
        if subgroupAdd(1u) {is_wrong} {{
            {alarm}
        }}
        return;
    }}
"
        ))
    }

    /// The comparison that finds a size which the driver may choose, and the shader cannot use.
    fn wrong_subgroups(&self, threads: usize) -> Option<String> {
        let (least, size) = (self.target.least_subgroup?, self.target.subgroup?);
        let used = || self.uses.counts.keys().copied();
        if used().any(|id| matches!(self.shader.ty(id), Ty::Matrix(..))) {
            return Some(format!("!= {}u", size.min(threads)));
        }
        let reach = used().filter_map(|id| self.shuffle_reach(id, size)).max()?;
        (reach > least).then(|| format!("< {reach}u"))
    }

    /// The threads that a subgroup needs for this expression, if it is a subgroup's operation.
    fn shuffle_reach(&self, id: Id, size: usize) -> Option<usize> {
        let Expr::Apply(Operator::Builtin(name) | Operator::Intrinsic(name), args) =
            self.shader.expr(id)
        else {
            return None;
        };
        let distance = args.last().and_then(|&last| self.shader.val(last).bits());
        match (name, distance) {
            ("subgroupShuffleXor", Some(distance)) => {
                Some((distance as usize + 1).next_power_of_two())
            }
            _ => name.starts_with("subgroup").then_some(size),
        }
    }
}
