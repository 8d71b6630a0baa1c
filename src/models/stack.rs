//! The matrices of a mixture of experts, stacked in one parameter for a product to gather.
//!
//! transformers holds them so too, but usually saves each expert's by themselves. Those are joined
//! as they are read, and parted again as they are saved.

use super::loader::{DEVIATION, Loader};
use crate::backend::arrays::written;
use crate::nn::{Init, Packed};
use crate::{DType, Error, Parameter, Result, Tensor, Value};
use gradloom_ir::Type;

/// An `[outputs, inputs]` matrix for each expert.
#[derive(Debug)]
pub(super) enum Stack {
    Floats(Parameter),
    /// The columns of one expert follow those of another, and each has so many.
    Packed(Box<Packed>, usize),
}

impl Stack {
    /// `[tokens, choices, outputs]`, from the `[tokens, choices]` `experts` of each token. `x` is
    /// `[tokens, inputs]`, or has a row for each choice.
    ///
    /// The compiler reads a few tokens' matrices where they lie, and sorts many tokens by expert.
    /// Packed matrices are copied for each token, so a loop takes one token at a time.
    pub fn forward<'t>(&self, x: Value<'t>, experts: Value<'t>) -> Value<'t> {
        let t = x.tracer();
        match self {
            Stack::Floats(stack) => {
                let matrices = t.parameter(stack).take(0, experts).cast(DType::F32);
                t.einsum(
                    if x.rank() == 2 { "ti,tcoi->tco" } else { "tci,tcoi->tco" },
                    &[x, matrices],
                )
            }
            Stack::Packed(packed, outputs) => {
                let step = |x, experts| of_one_token(packed, *outputs, x, experts);
                match x.dim(0) {
                    1 => step(x.squeeze(0), experts.squeeze(0)).unsqueeze(0),
                    tokens => {
                        t.for_loop(tokens, (), [x, experts], |(), [x, own]| ((), step(x, own))).1
                    }
                }
            }
        }
    }
}

/// `[choices, outputs]`, from one product with the matrices of all chosen `experts`.
fn of_one_token<'t>(
    packed: &Packed,
    outputs: usize,
    x: Value<'t>,
    experts: Value<'t>,
) -> Value<'t> {
    let choices = experts.dim(0);
    let products = packed.product_with_runs(x, experts, outputs);
    if x.rank() == 1 {
        return products.reshape([choices, outputs]);
    }
    // Each row has met every matrix, which costs less than decoding those apart. It keeps its own.
    let diagonal = x.tracer().arange(choices) * (choices as i64 + 1);
    products.reshape([choices * choices, outputs]).take(0, diagonal)
}

impl Loader<'_> {
    /// The `[outputs, inputs]` matrices of the layer called `name` in each of `count` experts.
    pub fn stack(&self, name: &str, count: usize, [outputs, inputs]: [usize; 2]) -> Result<Stack> {
        let shape = [count, outputs, inputs];
        let part = |expert: usize| format!("{expert}.{name}.weight");
        if self.supply.quantisation.is_some() && !self.has(name) && !self.has(&part(0)) {
            return Err(Error::Input("quantised experts are supported only in GGUF files".into()));
        }
        let floats = |name: &str, shape: &[usize]| {
            self.floats(name, shape, Init::Normal(DEVIATION), self.supply.dtype)
        };
        if self.supply.checkpoint.is_none() || self.has(name) {
            return self.keep(name, floats(name, &shape)?, true).map(Stack::Floats);
        }
        let (mut names, mut parts) = (Vec::new(), Vec::new());
        for own in (0..count).map(part) {
            parts.push(floats(&own, &[outputs, inputs])?);
            names.push(self.name(&own));
        }
        if let Some(quantised) = self.at(name).quantised() {
            return Ok(Stack::Packed(self.at(name).keep_packed(quantised)?.into(), outputs));
        }
        self.supply.ledger.note_parts(self.name(name), names);
        self.keep(name, joined(&parts, &shape)?, true).map(Stack::Floats)
    }
}

/// The elements of equally large `parts` in turn. None is read before it is needed.
fn joined(parts: &[Tensor], shape: &[usize]) -> Result<Tensor> {
    let size = parts[0].ty().elements();
    let is_uniform = parts.iter().all(|part| part.dtype() == parts[0].dtype());
    let dtype = if is_uniform { parts[0].dtype() } else { DType::F32 };
    let parts = parts.iter().map(|part| part.cast(dtype)).collect::<Result<Vec<_>>>()?;
    Tensor::in_pieces(dtype, shape, move |range| {
        written(&Type::new(dtype, &[range.len()]), |bytes| {
            let mut at = range.start;
            while at < range.end {
                let start = at % size;
                let length = (size - start).min(range.end - at);
                let part = parts[at / size].passing_array()?;
                bytes[(at - range.start) * dtype.size()..][..length * dtype.size()]
                    .copy_from_slice(&part.view()[start * dtype.size()..][..length * dtype.size()]);
                at += length;
            }
            Ok(())
        })
    })
}

/// The part with this `number` and `shape`, of those that `stack` was joined from.
pub(super) fn part_of(stack: &Tensor, number: usize, shape: &[usize]) -> Result<Tensor> {
    let ty = Type::new(stack.dtype(), shape);
    let stack = stack.clone();
    Tensor::deferred(ty.dtype, shape, move || {
        written(&ty, |bytes| {
            bytes.copy_from_slice(&stack.array()?.view()[number * ty.bytes()..][..ty.bytes()]);
            Ok(())
        })
    })
}
