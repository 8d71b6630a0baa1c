//! Panels and iterations of linear algebra. They are the interpreter's own loops, compiled for this
//! machine's instructions, with a batch shared among the threads.

use super::Simd;
use super::memory::{Memory, View, carve, carved};
use super::stage::{Crew, Stage, TASK};
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::{DType, Linalg, Real};
use std::ops::Range;

/// All views are dense.
pub struct Matrices {
    pub op: Linalg,
    /// The first and the last.
    pub operands: [View; 2],
    /// How many matrices there are, and the rows and columns of the first operand's.
    pub shape: [usize; 3],
    pub result: View,
    pub simd: Simd,
}

impl Matrices {
    fn work_bytes(&self) -> [usize; 1] {
        [self.op.work_elements([self.shape[1], self.shape[2]]) * self.result.dtype.size()]
    }

    fn compute<T: Real>(&self, memory: &Memory<'_>, matrices: Range<usize>, scratch: &mut [u8]) {
        let [count, rows, columns] = self.shape;
        let [work] = carve(scratch, self.work_bytes()).map(cast_slice_mut::<u8, T>);
        for matrix in matrices {
            let own = |view: &View| {
                let size = view.layout.elements() / count;
                matrix * size..(matrix + 1) * size
            };
            let operands =
                self.operands.each_ref().map(|view| cast_slice(memory.slice(view, own(view))));
            // SAFETY: each matrix is in one task.
            let result =
                cast_slice_mut(unsafe { memory.slice_mut(&self.result, own(&self.result)) });
            self.simd.run(
                #[inline(always)]
                || self.op.compute([rows, columns], operands, work, result),
            );
        }
    }
}

impl Stage for Matrices {
    fn scratch_bytes(&self) -> usize {
        carved(&self.work_bytes())
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        let [count, rows, columns] = self.shape;
        crew.share_pieces(count, TASK.div_ceil(rows * columns), &|matrices, scratch| match self
            .result
            .dtype
        {
            DType::F64 => self.compute::<f64>(memory, matrices, scratch),
            _ => self.compute::<f32>(memory, matrices, scratch),
        });
    }
}
