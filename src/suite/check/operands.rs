//! The kinds of operand on which kernels go wrong.

use crate::suite::Outcome;
use crate::suite::inputs::Inputs;
use crate::{DType, Graph, Numerics, Tensor};

#[derive(Clone, Copy, Debug)]
pub enum Operands {
    Normal,
    /// Errors that share a sign add up.
    Positive,
    /// Roundings that are all alike do too.
    Equal,
    /// Near 1e-12, where f16 has only zero.
    Tiny,
    /// Near 1e6, where f16 has only infinity.
    Huge,
    /// Rows that span twelve orders of magnitude.
    UnevenRows,
    /// Columns that do.
    UnevenColumns,
    /// A few infinities and NaNs.
    NonFinite,
    /// Near 1e-21, so that products are subnormal.
    Vanishing,
    /// Ordinary ones, with runs of subnormals and of zeros of both signs.
    Speckled,
}

use Operands::*;

impl Operands {
    /// The kinds on which a posture promises something. An envelope lets subnormals flush.
    pub fn under(numerics: Numerics) -> Vec<Operands> {
        let common = [Normal, Positive, Equal, Tiny, Huge, UnevenRows, UnevenColumns, NonFinite];
        let subnormal = [Vanishing, Speckled].into_iter().filter(|_| numerics == Numerics::Exact);
        common.into_iter().chain(subnormal).collect()
    }

    /// Seeded inputs for `graph`. Its integers include indices that are negative, repeated and out
    /// of range.
    pub fn inputs(self, graph: &Graph) -> Outcome<Inputs> {
        let mut inputs = Inputs::new();
        for ((name, dtype, shape), seed) in graph.inputs().zip(0..) {
            let tensor = match dtype {
                DType::Bool => Tensor::integers(shape, 0..3, seed)?,
                _ if dtype.is_integer() => Tensor::integers(shape, -9..45, seed)?,
                _ => self.floats(shape, seed)?,
            };
            inputs.insert(name.into(), tensor.cast(dtype)?);
        }
        Ok(inputs)
    }

    fn floats(self, shape: &[usize], seed: u64) -> Outcome<Tensor> {
        let mut values: Vec<f32> = Tensor::normal(shape, 1.0, seed)?.to_vec()?;
        let count = values.len();
        let columns = shape.last().copied().unwrap_or(1);
        let uneven = |position: usize| 10f32.powi((position * 5 % 13) as i32 - 6);
        for (at, value) in values.iter_mut().enumerate() {
            *value = match self {
                Normal | NonFinite => *value,
                Positive => value.abs(),
                Equal => 0.1,
                Tiny => *value * 1e-12,
                Huge => *value * 1e6,
                Vanishing => *value * 1e-21,
                Speckled if at % 97 < 9 => *value * [1e-40, 1e-40, 0.0][at % 3],
                Speckled => *value,
                UnevenRows => *value * uneven(at / columns),
                UnevenColumns => *value * uneven(at % columns),
            };
        }
        if matches!(self, NonFinite) && count > 0 {
            let places: Vec<i32> = Tensor::integers([3], 0..count as i32, seed)?.to_vec()?;
            for (place, special) in
                places.into_iter().zip([f32::INFINITY, f32::NEG_INFINITY, f32::NAN])
            {
                values[place as usize] = special;
            }
        }
        Ok(Tensor::new(&values, shape)?)
    }
}
