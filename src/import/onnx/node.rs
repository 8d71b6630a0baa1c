//! One node's operands and attributes, as an operator sees them.

use super::constants::{Constants, Obstacle, Purpose};
use super::need::{Need, Stop};
use super::network::Network;
use super::{proto, tensors};
use crate::trace::require;
use crate::{DType, Tracer, Value};
use gradloom_ir::{Array, MAX_RANK, Scalar};
use std::cell::RefCell;

/// A result whose failure is a cause. The trace adds the operator, its operands and the node's
/// name.
pub type Outcome<T> = Result<T, String>;

/// The most numbers in an input that determines a shape.
const LONGEST_LIST: usize = 1 << 16;

/// A node that is being imported.
pub struct Node<'a, 't> {
    pub t: &'t Tracer,
    pub opset: i64,
    pub proto: &'a proto::Node,
    pub inputs: Vec<Option<Value<'t>>>,
    /// The results of its [search](Node::search), if a run has made that.
    pub found: Option<Vec<Value<'t>>>,
    pub constants: &'a RefCell<Constants<'a>>,
    pub network: &'a Network,
    /// That of its step.
    pub position: usize,
    /// Whether it is in a loop or a `cond`.
    pub is_in_body: bool,
}

/// What an attribute can hold.
pub trait Attribute<'a>: Sized {
    /// Its `AttributeType`, by code and by name.
    const KIND: (i32, &'static str);

    fn read(attribute: &'a proto::Attribute) -> Option<Self>;
}

macro_rules! attributes {
    ($($rust:ty: $code:literal $name:literal, |$attribute:ident| $value:expr;)*) => {$(
        impl<'a> Attribute<'a> for $rust {
            const KIND: (i32, &'static str) = ($code, $name);

            fn read($attribute: &'a proto::Attribute) -> Option<Self> {
                $value
            }
        }
    )*};
}

attributes! {
    f64: 1 "a float", |a| Some(a.f.into());
    i64: 2 "an integer", |a| Some(a.i);
    isize: 2 "an integer", |a| a.i.try_into().ok();
    usize: 2 "a count", |a| count(a.i).ok();
    bool: 2 "an integer", |a| Some(a.i != 0);
    &'a str: 3 "a string", |a| str::from_utf8(&a.s).ok();
    &'a proto::Tensor: 4 "a tensor", |a| a.t.as_deref();
    Vec<f64>: 6 "a list of floats", |a| Some(a.floats.iter().map(|&float| float.into()).collect());
    Vec<i64>: 7 "a list of integers", |a| Some(a.ints.clone());
    Vec<usize>: 7 "a list of counts", |a| counts(&a.ints).ok();
    Vec<&'a str>: 8 "a list of strings",
        |a| a.strings.iter().map(|text| str::from_utf8(text).ok()).collect();
}

/// A length or a number of things, small enough that the product of two cannot overflow.
pub fn count(number: i64) -> Outcome<usize> {
    require!(
        (0..=i32::MAX.into()).contains(&number),
        "{number} is not a count from 0 to {}",
        i32::MAX
    );
    Ok(number as usize)
}

pub fn counts(numbers: &[i64]) -> Outcome<Vec<usize>> {
    numbers.iter().map(|&number| count(number)).collect()
}

/// The position of an axis that may count from the last of `rank`.
pub fn axis(number: i64, rank: usize) -> Outcome<usize> {
    let position = number.try_into().ok().and_then(|number| crate::trace::position(number, rank));
    position.ok_or_else(|| format!("there is no axis {number}"))
}

/// The positions of distinct axes.
pub fn axes(numbers: &[i64], rank: usize) -> Outcome<Vec<usize>> {
    require!(
        numbers.len() <= MAX_RANK,
        "{} axes are more than the limit of {MAX_RANK}",
        numbers.len()
    );
    let axes: Vec<usize> =
        numbers.iter().map(|&number| axis(number, rank)).collect::<Outcome<_>>()?;
    require!(
        (0..axes.len()).all(|at| !axes[..at].contains(&axes[at])),
        "an axis is named twice in {numbers:?}"
    );
    Ok(axes)
}

impl<'a, 't> Node<'a, 't> {
    pub fn optional(&self, position: usize) -> Option<Value<'t>> {
        self.inputs.get(position).copied().flatten()
    }

    pub fn input(&self, position: usize) -> Outcome<Value<'t>> {
        self.optional(position).ok_or_else(|| format!("input {position} is missing"))
    }

    /// Every input of an operator that takes any number.
    pub fn all(&self) -> Outcome<Vec<Value<'t>>> {
        (0..self.inputs.len()).map(|position| self.input(position)).collect()
    }

    /// Whether the model names this optional output.
    pub fn wants(&self, output: usize) -> bool {
        self.proto.output.get(output).is_some_and(|name| !name.is_empty())
    }

    pub fn attribute<T: Attribute<'a>>(&self, name: &str) -> Outcome<Option<T>> {
        let Some(found) = self.proto.attribute.iter().find(|attribute| attribute.name == name)
        else {
            return Ok(None);
        };
        let (code, kind) = T::KIND;
        let value = T::read(found).filter(|_| found.kind == code);
        value.map(Some).ok_or_else(|| format!("the attribute {name} is not {kind}"))
    }

    pub fn or<T: Attribute<'a>>(&self, name: &str, default: T) -> Outcome<T> {
        Ok(self.attribute(name)?.unwrap_or(default))
    }

    pub fn required<T: Attribute<'a>>(&self, name: &str) -> Outcome<T> {
        self.attribute(name)?.ok_or_else(|| format!("the attribute {name} is missing"))
    }

    /// The option that a string attribute names. The first is the default.
    pub fn choice<T: Copy>(&self, name: &str, options: &[(&str, T)]) -> Outcome<T> {
        let chosen = self.attribute::<&str>(name)?.unwrap_or(options[0].0);
        let option = options.iter().find(|option| option.0 == chosen);
        option
            .map(|option| option.1)
            .ok_or_else(|| format!("the {name} {chosen:?} is not supported"))
    }

    /// The `axis` attribute, as an axis of `x` that counts from the first.
    pub fn axis(&self, x: Value<'t>, default: i64) -> Outcome<isize> {
        Ok(axis(self.or("axis", default)?, x.rank())? as isize)
    }

    pub fn dtype(&self, name: &str) -> Outcome<Option<DType>> {
        self.attribute(name)?.filter(|&code: &i64| code != 0).map(tensors::dtype).transpose()
    }

    pub fn tensor(&self, name: &str) -> Outcome<Option<Array>> {
        self.attribute(name)?.map(|tensor| tensors::read(tensor, &self.network.path)).transpose()
    }

    /// The elements of `value`, if it is a small constant.
    pub fn folded(&self, value: Value<'t>) -> Option<Array> {
        self.constants.borrow_mut().folded(value)
    }

    /// The elements of an input that determines a shape. Whatever it depends on becomes static, or
    /// else the trace stops until a run has read it.
    pub fn fixed(&self, position: usize) -> Outcome<Option<Vec<Scalar>>> {
        let elements = |value: Value<'t>| {
            require!(
                value.ty().elements() <= LONGEST_LIST,
                "input {position} has more than the limit of {LONGEST_LIST} numbers"
            );
            Ok(self.elements(position, Purpose::Setting)?.scalars().collect())
        };
        self.optional(position).map(elements).transpose()
    }

    /// Whether the condition of an `If` holds.
    pub fn condition(&self) -> Outcome<bool> {
        let ty = self.input(0)?.ty();
        require!(
            ty.dtype == DType::Bool && ty.elements() == 1,
            "the condition must be a single bool"
        );
        Ok(self.elements(0, Purpose::Branch)?.get(0).to_i64() != 0)
    }

    /// What `search` finds in the inputs at `positions`. Unless they are constants, the trace stops
    /// until a run has made the search.
    pub fn search(
        &self,
        positions: &[usize],
        search: impl Fn(&[Array]) -> Outcome<Vec<Array>> + Send + Sync + 'static,
    ) -> Outcome<Vec<Value<'t>>> {
        if let Some(found) = &self.found {
            return Ok(found.clone());
        }
        let mut operands = Vec::new();
        for &position in positions {
            let known =
                self.constants.borrow_mut().evaluate(self.input(position)?, Purpose::Search);
            match known {
                Ok(array) => operands.push(array),
                Err(obstacle) => {
                    let names = positions.iter().map(|&own| self.proto.input[own].clone());
                    return Err(
                        self.stop(obstacle, Need::Search(names.collect(), Box::new(search)))
                    );
                }
            }
        }
        Ok(search(&operands)?.into_iter().map(|array| self.t.array(array)).collect())
    }

    fn elements(&self, position: usize, purpose: Purpose) -> Outcome<Array> {
        let known = self.constants.borrow_mut().evaluate(self.input(position)?, purpose);
        let need = || Need::Elements(self.proto.input[position].clone());
        known.map_err(|obstacle| self.stop(obstacle, need()))
    }

    /// The cause to leave the operator with. If a run can help, the trace is told of the `need`.
    fn stop(&self, obstacle: Obstacle, need: Need) -> String {
        match obstacle {
            Obstacle::Failure(cause) => cause,
            Obstacle::NeedsRun(cause) => {
                self.constants.borrow_mut().stop = Some(Stop { need, cause: cause.clone() });
                cause
            }
        }
    }

    /// The only element of a [fixed](Node::fixed) input.
    pub fn scalar(&self, position: usize) -> Outcome<Scalar> {
        match self.fixed(position)?.as_deref() {
            Some(&[only]) => Ok(only),
            _ => Err(format!("input {position} must be a single number")),
        }
    }

    /// Integers that are a [fixed](Node::fixed) input or, in earlier opsets, an attribute.
    pub fn list(&self, position: usize, name: &str) -> Outcome<Option<Vec<i64>>> {
        let Some(scalars) = self.fixed(position)? else { return self.attribute(name) };
        require!(
            scalars.iter().all(|scalar| scalar.dtype().is_integer()),
            "the {name} must be integers"
        );
        Ok(Some(scalars.into_iter().map(Scalar::to_i64).collect()))
    }

    pub fn required_list(&self, position: usize, name: &str) -> Outcome<Vec<i64>> {
        self.list(position, name)?.ok_or_else(|| format!("input {position} ({name}) is missing"))
    }

    /// A constant vector.
    pub fn vector(
        &self,
        dtype: DType,
        scalars: impl ExactSizeIterator<Item = Scalar>,
    ) -> Value<'t> {
        self.t.array(Array::from_scalars(gradloom_ir::Type::new(dtype, &[scalars.len()]), scalars))
    }
}
