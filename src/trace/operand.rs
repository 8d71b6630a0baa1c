//! What an op accepts in place of a [`Value`].

use super::{Tracer, Value};
use crate::{DType, Parameter, Tensor};
use gradloom_ir::{Op, Scalar};

/// A [`Value`], a `&`[`Parameter`], a `&`[`Tensor`] or a number.
///
/// A number takes the dtype of the tensor that it meets. It may round to a float dtype, but one
/// that would overflow it, or that an integer dtype cannot hold exactly, is a mistake. A number
/// that meets no tensor is f32, i32 or bool.
pub trait Operand<'t>: Copy + sealed::Traced<'t> {}

impl<'t, T: Copy + sealed::Traced<'t>> Operand<'t> for T {}

pub(super) mod sealed {
    use super::{DType, Tracer, Value};

    pub trait Traced<'t> {
        /// The operand's own dtype. Numbers have none.
        fn own_dtype(&self) -> Option<DType> {
            None
        }

        /// The operand in a trace. A number takes `dtype`.
        #[track_caller]
        fn traced(self, tracer: &'t Tracer, dtype: Option<DType>) -> Value<'t>;
    }
}

macro_rules! tensors {
    ($($rust:ty: |$tracer:pat_param, $operand:ident| $value:expr;)*) => {$(
        impl<'t> sealed::Traced<'t> for $rust {
            fn own_dtype(&self) -> Option<DType> {
                Some(self.dtype())
            }

            fn traced(self, $tracer: &'t Tracer, _: Option<DType>) -> Value<'t> {
                let $operand = self;
                $value
            }
        }
    )*};
}

tensors! {
    Value<'t>: |_, value| value;
    &Parameter: |tracer, parameter| tracer.parameter(parameter);
    &Tensor: |tracer, tensor| tracer.constant(tensor);
}

macro_rules! numbers {
    ($($rust:ty: $alone:ident, $scalar:expr;)*) => {$(
        impl<'t> sealed::Traced<'t> for $rust {
            fn traced(self, tracer: &'t Tracer, dtype: Option<DType>) -> Value<'t> {
                number(tracer, $scalar(self.into()), dtype.unwrap_or(DType::$alone))
            }
        }
    )*};
}

numbers! {
    f64: F32, Scalar::real;
    f32: F32, Scalar::real;
    i32: I32, whole;
    i64: I32, whole;
    u32: I32, whole;
    bool: Bool, whole;
}

fn whole(value: i64) -> Scalar {
    Scalar::integer(DType::I64, value)
}

#[track_caller]
fn number(tracer: &Tracer, given: Scalar, dtype: DType) -> Value<'_> {
    let fill = tracer.attempt("scalar operand", &[], || {
        let taken = given.cast(dtype);
        let fits = match dtype.is_float() {
            true => taken.to_f64().is_finite() == given.to_f64().is_finite(),
            false => taken.to_f64() == given.to_f64(),
        };
        require!(fits, "{dtype} cannot hold {given}");
        Ok(tracer.builder.add(Op::Fill(taken, [][..].into()), &[]).id)
    });
    fill.map_or_else(|| tracer.stand_in(), |id| tracer.handle(id))
}
