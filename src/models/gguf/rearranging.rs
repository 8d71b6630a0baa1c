//! Undoing what llama.cpp's converter does to a tensor.

use super::names::Change;
use super::stored::unfit;
use crate::backend::arrays::written;
use crate::models::checkpoint::Quantised;
use crate::trace::require;
use crate::{DType, Error, Result, Tensor};
use gradloom_ir::interpreter::Number;
use gradloom_ir::{Type, Unary};
use rayon::prelude::*;

/// An order of the positions along an axis. From `start` on, they are `[.., outer, inner, run]` in
/// transformers, and `[.., inner, outer, run]` in the file.
#[derive(Clone, Copy)]
pub(super) struct Swap {
    pub start: usize,
    pub outer: usize,
    pub inner: usize,
    pub run: usize,
}

impl Swap {
    fn check(self, length: usize) -> Result<(), String> {
        let period = self.outer.saturating_mul(self.inner).saturating_mul(self.run);
        let rest = length.checked_sub(self.start).filter(|&rest| rest > 0);
        require!(
            rest.is_some_and(|rest| rest.is_multiple_of(period)),
            "has a length of {length}, which does not fit the heads in the settings"
        );
        Ok(())
    }

    /// Where the file has transformers' `position`.
    fn source(self, position: usize) -> usize {
        let Swap { start, outer, inner, run } = self;
        let Some(own) = position.checked_sub(start) else { return position };
        let number = own / run % (outer * inner);
        position - number * run + (number % inner * outer + number / inner) * run
    }

    /// A tensor of the file, in transformers' order along `axis`.
    fn undo(self, tensor: &Tensor, axis: usize) -> Result<Tensor, String> {
        require!(axis < tensor.shape().len(), "has too few axes");
        let [_, length, after] = tensor.ty().around(axis);
        self.check(length)?;
        let (own, size) = (tensor.clone(), after * tensor.dtype().size());
        let reordered = move || {
            let stored = own.passing_array()?;
            written(own.ty(), |bytes| {
                bytes.par_chunks_mut(size).enumerate().for_each(|(number, slice)| {
                    let position = number % length;
                    let source = number - position + self.source(position);
                    slice.copy_from_slice(&stored.view()[source * size..][..size]);
                });
                Ok(())
            })
        };
        Tensor::deferred(tensor.dtype(), tensor.shape(), reordered).map_err(unfit)
    }

    /// transformers' position for each of the file's `length`.
    fn destinations(self, length: usize) -> Result<Tensor, String> {
        self.check(length)?;
        let inverse = Swap { outer: self.inner, inner: self.outer, ..self };
        let positions = move || {
            let positions = Vec::from_iter((0..length).map(|at| inverse.source(at) as i32));
            Tensor::new(&positions, [length])?.array()
        };
        Tensor::deferred(DType::I32, &[length], positions).map_err(unfit)
    }
}

impl Change {
    /// The floats that the converter was given.
    pub(super) fn apply(self, tensor: Tensor) -> Result<Tensor, String> {
        match (self, tensor.shape()) {
            (Change::None | Change::Stacked, _) => Ok(tensor),
            (Change::Outputs(swap), _) => swap.undo(&tensor, 0),
            (Change::Inputs(swap), _) => swap.undo(&tensor, 1),
            (Change::PlusOne, _) => mapped(&tensor, |weight| Ok(weight - 1.0)),
            (Change::Rates(swap), _) => mapped(&swap.undo(&tensor, 0)?, log_rate),
            (Change::Filters(swap), &[features, taps]) => {
                reshaped(&swap.undo(&tensor, 0)?, &[features, 1, taps])
            }
            (Change::Transposed, &[outputs, inputs]) => {
                let swap = Swap { start: 0, outer: inputs, inner: outputs, run: 1 };
                let flat = reshaped(&tensor, &[inputs * outputs])?;
                reshaped(&swap.undo(&flat, 0)?, &[inputs, outputs])
            }
            (Change::Filters(_) | Change::Transposed, _) => Err("is not a matrix".into()),
        }
    }

    /// The same for a layer's quantised matrix. None if the tensor is only ever read as floats.
    pub(super) fn apply_to_quantised(
        self,
        mut matrix: Quantised,
    ) -> Result<Option<Quantised>, String> {
        match self {
            Change::None | Change::Stacked | Change::Transposed => {}
            Change::Outputs(swap) => {
                for (_, part) in &mut matrix.parts {
                    *part = swap.undo(part, 1)?;
                }
            }
            // Inputs that share coefficients must stay together, so the layer reorders its input.
            Change::Inputs(swap) => {
                let depth = matrix.format.depth(matrix.parts[0].1.shape()[0]);
                matrix.order = Some(swap.destinations(depth)?);
            }
            Change::PlusOne | Change::Rates(_) | Change::Filters(_) => return Ok(None),
        }
        Ok(Some(matrix))
    }
}

/// Qwen3.5's `A_log`, of which the file has `-exp(A_log)`.
fn log_rate(stored: f32) -> Result<f32> {
    match stored <= 0.0 {
        true => Ok(f64::from(-stored).unary(Unary::Log) as f32),
        false => Err(Error::Input(format!("a tensor ssm_a has {stored}, and must be negative"))),
    }
}

fn mapped(tensor: &Tensor, function: fn(f32) -> Result<f32>) -> Result<Tensor, String> {
    let own = tensor.cast(DType::F32).map_err(unfit)?;
    let values = move || {
        let stored = own.passing_array()?;
        let values = stored.view().iter().copied().map(function).collect::<Result<Vec<_>>>()?;
        Tensor::new(&values, own.shape())?.array()
    };
    Tensor::deferred(DType::F32, tensor.shape(), values).map_err(unfit)
}

fn reshaped(tensor: &Tensor, shape: &[usize]) -> Result<Tensor, String> {
    let (own, ty) = (tensor.clone(), Type::new(tensor.dtype(), shape));
    Tensor::deferred(ty.dtype, shape, move || Ok(own.passing_array()?.reshape(&ty.shape)))
        .map_err(unfit)
}
