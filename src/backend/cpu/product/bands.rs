//! Taking a product's sums again without their padding, where they have come out NaN. See
//! [`Band`](gradloom_ir::Band).

use super::Product;
use super::matrix::Matrix;
use crate::backend::cpu::Simd;
use crate::backend::cpu::memory::{Memory, View};
use crate::backend::cpu::tape::Tile;
use bytemuck::{Pod, cast_slice};
use gradloom_ir::{Array, Contraction, DType, Scalar, Type};

/// The terms that are loaded at once. A sum often turns NaN within the first few.
const LOADED_TERMS: usize = 64;

/// A contraction that has bands, with its iteration space.
pub struct Banded {
    pub contraction: Contraction,
    pub space: Type,
}

/// Where a tile's sums lie in the product.
pub(super) struct Origin {
    /// The first row, among those of all batches.
    pub line: usize,
    pub column: usize,
}

impl Product {
    /// The sums of `tile`, one row after another, if any of them had to be taken again.
    pub(super) fn within_bands(
        &self,
        tile: Tile<'_>,
        origin: Origin,
        memory: &Memory<'_>,
    ) -> Option<Array> {
        let Banded { contraction, space } = self.banded.as_ref()?;
        let dtype = self.dtype();
        let simd = self.setting.simd;
        let (sums, pitch) = tile.seed;
        let row = |number: usize| &sums[number * pitch..][..tile.length * dtype.size()];
        let has_nan = |number| match dtype {
            DType::F64 => any(simd, row(number), f64::is_nan),
            _ => any(simd, row(number), f32::is_nan),
        };
        if !(0..tile.starts.len()).any(has_nan) {
            return None;
        }

        let rows = self.left.lines.elements();
        let sum = |number: usize, along: usize| {
            let first = match dtype {
                DType::F64 => cast_slice::<_, f64>(row(number))[along],
                _ => cast_slice::<_, f32>(row(number))[along].into(),
            };
            let element = tile.starts[number] + along;
            if !first.is_nan() || !contraction.reaches_padding(space, element) {
                return first;
            }
            let (batch, line) = ((origin.line + number) / rows, (origin.line + number) % rows);
            let mut left = self.left.line(batch, line, simd, memory);
            let mut right = self.right.line(batch, origin.column + along, simd, memory);
            contraction.sum_in_bands(space, element, |term| left(term) * right(term))
        };
        let all = (0..).map(|at| Scalar::float(dtype, sum(at / tile.length, at % tile.length)));
        let count = tile.starts.len() * tile.length;
        Some(Array::from_scalars(Type::new(dtype, &[count]), all.take(count)))
    }
}

/// Whether `test` holds of any float in `bytes`. It has no early exit, and so runs on vectors.
fn any<T: Pod>(simd: Simd, bytes: &[u8], test: impl Fn(T) -> bool) -> bool {
    simd.run(
        #[inline(always)]
        || cast_slice(bytes).iter().fold(false, |found, &x| found | test(x)),
    )
}

impl Matrix {
    /// The element of one line at each depth.
    fn line<'m>(
        &'m self,
        batch: usize,
        line: usize,
        simd: Simd,
        memory: &'m Memory<'_>,
    ) -> impl FnMut(usize) -> f64 + 'm {
        let mut layout = self.depth.clone();
        layout.start += self.batch.offset(batch) + self.lines.offset(line);
        let view = View { buffer: self.buffer.clone(), dtype: self.dtype, layout };
        let mut loaded: Option<(usize, Array)> = None;
        move |term| {
            let first = term - term % LOADED_TERMS;
            let load = || {
                let terms = first..self.depth.elements().min(first + LOADED_TERMS);
                let ty = Type::new(self.dtype, &[terms.len()]);
                let fill = |bytes: &mut [u8]| memory.load(simd, &view, [terms].into_iter(), bytes);
                (first, Array::build(ty, fill))
            };
            loaded.take_if(|(start, _)| *start != first);
            loaded.get_or_insert_with(load).1.get(term - first).to_f64()
        }
    }
}
