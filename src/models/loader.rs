//! Makes an architecture's parameters, by reading them from a checkpoint or drawing them from a
//! seed.
//!
//! A tensor that is missing or has the wrong shape does not stop the loading. It is noted, so that
//! one error can name all such tensors.

use super::Checkpoint;
use super::checkpoint::Quantised;
use super::gptq::Quantisation;
use super::inventory::Ledger;
use crate::nn::{Init, Packed, Weights};
use crate::{DType, Error, Parameter, Result, Tensor};
use std::cell::{Cell, RefCell};
use std::fmt::Display;

/// The standard deviation of an untrained weight in transformers.
pub(super) const DEVIATION: f64 = 0.02;

/// A config can ask for any number of layers, so the list of what is missing has to end somewhere.
const MOST_FAULTS: usize = 100;
const MOST_PARAMETERS: usize = 1 << 16;

pub(super) struct Supply<'c> {
    /// None if the weights are seeded.
    pub checkpoint: Option<&'c Checkpoint>,
    pub ledger: &'c Ledger,
    /// That of seeded matrices.
    pub dtype: DType,
    pub quantisation: Option<Quantisation>,
    /// Each tensor that did not fit. Loading goes on with a stand-in, so that one error names them
    /// all.
    pub faults: RefCell<Vec<String>>,
    /// The parameters so far.
    pub count: Cell<usize>,
}

impl Supply<'_> {
    /// The error for all faults so far, if there are any.
    pub fn verdict(&self) -> Result<()> {
        match (self.checkpoint, &self.faults.borrow()[..]) {
            (Some(checkpoint), faults @ [_, ..]) => {
                let more = if faults.len() < MOST_FAULTS { "" } else { "\n  and perhaps more" };
                Err(checkpoint.fault(format!(
                    "the weights do not fit the config:\n  {}{more}",
                    faults.join("\n  ")
                )))
            }
            _ => Ok(()),
        }
    }
}

/// Makes the parameters under one prefix.
#[derive(Clone)]
pub(super) struct Loader<'s> {
    pub weights: Weights,
    pub supply: &'s Supply<'s>,
}

impl<'s> Loader<'s> {
    pub fn at(&self, name: impl Display) -> Loader<'s> {
        Loader { weights: self.weights.at(name), supply: self.supply }
    }

    /// The whole name of a tensor here.
    pub fn name(&self, name: &str) -> String {
        format!("{}{name}", self.weights.prefix())
    }

    /// Whether a checkpoint has this tensor.
    pub fn has(&self, name: &str) -> bool {
        self.supply.checkpoint.is_some_and(|checkpoint| checkpoint.contains(&self.name(name)))
    }

    /// This tensor, if a checkpoint has it.
    pub fn stored(&self, name: &str) -> Option<Tensor> {
        self.supply.checkpoint?.tensor(&self.name(name)).ok()
    }

    /// The packed form of this layer's weights, if a checkpoint has one.
    pub fn quantised(&self) -> Option<&'s Quantised> {
        self.supply.checkpoint?.quantised(self.weights.prefix().trim_end_matches('.'))
    }

    /// The matrix called `weight`, whose floats would have `shape`, if it has a packed form.
    pub fn packed(&self, shape: [usize; 2]) -> Result<Option<Packed>> {
        let Some(quantised) = self.quantised() else { return Ok(None) };
        // This checks the shape and notes the tensor, and reads nothing.
        self.floats("weight", &shape, Init::Normal(DEVIATION), DType::F32)?;
        self.keep_packed(quantised).map(Some)
    }

    /// Parameters for its tensors, which cannot be trained.
    pub fn keep_packed(&self, Quantised { format, parts, order }: &Quantised) -> Result<Packed> {
        let keep = |name, tensor: &Tensor| self.keep(name, tensor.clone(), false);
        Ok(Packed {
            format: *format,
            parts: parts.iter().map(|(name, part)| keep(name, part)).collect::<Result<_>>()?,
            order: order.as_ref().map(|order| keep("order", order)).transpose()?,
        })
    }

    /// A small parameter, such as a bias, in f32.
    pub fn vector(&self, name: &str, shape: impl AsRef<[usize]>, init: Init) -> Result<Parameter> {
        self.keep(
            name,
            self.floats(name, shape.as_ref(), init, DType::F32)?.cast(DType::F32)?,
            true,
        )
    }

    /// The same in a fine-tuned head. Users may make a layer of their own over it.
    pub fn of_head(&self, name: &str, shape: impl AsRef<[usize]>, init: Init) -> Result<Parameter> {
        let parameter = self.vector(name, shape, init)?;
        self.weights.offer(&parameter);
        self.supply.ledger.note_head(parameter.name());
        Ok(parameter)
    }

    /// The matrix called `weight`, which stays half if it is stored so.
    pub fn matrix(&self, shape: [usize; 2], deviation: f64) -> Result<Parameter> {
        self.keep(
            "weight",
            self.floats("weight", &shape, Init::Normal(deviation), self.supply.dtype)?,
            true,
        )
    }

    /// Floats as they are stored, but no wider than f32. Seeded ones are of `dtype`.
    pub fn floats(&self, name: &str, shape: &[usize], init: Init, dtype: DType) -> Result<Tensor> {
        let own = shape.to_vec();
        let tensor = self.tensor(name, DType::F32, shape, move |seed| init.tensor(&own, seed))?;
        match self.supply.checkpoint {
            None => tensor.cast(dtype),
            Some(_) if tensor.dtype() == DType::F64 => tensor.cast(DType::F32),
            Some(_) => Ok(tensor),
        }
    }

    /// A tensor from the checkpoint, or else the one that `draw` makes from a seed when it is first
    /// used.
    pub fn tensor(
        &self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        draw: impl Fn(u64) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let name = self.name(name);
        match self.supply.checkpoint.map(|checkpoint| checkpoint.fitting(&name, dtype, shape)) {
            Some(Ok(tensor)) => {
                self.supply.ledger.note(&name);
                return Ok(tensor);
            }
            Some(Err(fault)) => self.complain(fault)?,
            None => {}
        }
        let seed = self.weights.seed_of(&name);
        Tensor::deferred(dtype, shape, move || draw(seed)?.array())
            .map_err(|cause| Error::Input(format!("parameter {name:?}: {cause}")))
    }

    pub fn keep(&self, name: &str, tensor: Tensor, is_trainable: bool) -> Result<Parameter> {
        if self.supply.count.replace(self.supply.count.get() + 1) >= MOST_PARAMETERS {
            return Err(Error::Input(format!(
                "the config asks for more than the limit of {MOST_PARAMETERS} parameters"
            )));
        }
        self.weights.insert(Parameter::new(&self.name(name), tensor), is_trainable)
    }

    /// Notes a fault of the checkpoint.
    pub fn complain(&self, fault: String) -> Result<()> {
        self.supply.faults.borrow_mut().push(fault);
        if self.supply.faults.borrow().len() < MOST_FAULTS { Ok(()) } else { self.supply.verdict() }
    }
}
