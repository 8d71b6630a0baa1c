//! Tensors in host memory.

use crate::interpreter::Number;
use crate::{DType, Scalar, Type};
use bytemuck::Pod;
use half::{bf16, f16};
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// The words in a cache line. Vector loads are slower where they straddle two.
const LINE: usize = 8;

/// An immutable tensor in host memory, which starts a cache line. Clones share it, and arrays
/// compare by their bits.
#[derive(Clone)]
pub struct Array {
    ty: Type,
    /// All but the elements is zero. An aligned allocation would have to be zeroed at once, and a
    /// padded one is not.
    padded: Arc<Vec<u64>>,
}

impl Array {
    /// An array whose zeroed elements `write` fills in. `T` is the dtype's own type, or any of its
    /// size or smaller.
    pub fn build<T: Pod>(ty: Type, write: impl FnOnce(&mut [T])) -> Array {
        let mut padded = vec![0u64; padded_length(&ty)];
        let start = start(&padded);
        write(&mut bytemuck::cast_slice_mut(&mut padded[start..])[..ty.bytes() / size_of::<T>()]);
        Array { ty, padded: Arc::new(padded) }
    }

    /// An array of zeros, unless there is not enough memory.
    pub fn try_zeros(ty: Type) -> Option<Array> {
        Some(Array { padded: Arc::new(bytemuck::try_zeroed_vec(padded_length(&ty)).ok()?), ty })
    }

    /// An array of `ty` from scalars of its dtype.
    pub fn from_scalars(ty: Type, scalars: impl Iterator<Item = Scalar>) -> Array {
        if ty.dtype.is_float() {
            f64::write(ty, scalars.map(Scalar::to_f64))
        } else {
            i64::write(ty, scalars.map(Scalar::to_i64))
        }
    }

    /// An array with `value` everywhere.
    pub fn fill(value: Scalar, shape: &[usize]) -> Array {
        Array::from_scalars(Type::new(value.dtype(), shape), std::iter::repeat(value))
    }

    /// The array's type.
    pub fn ty(&self) -> &Type {
        &self.ty
    }

    /// The elements as `T`, which is the dtype's own type, or any of its size or smaller.
    pub fn view<T: Pod>(&self) -> &[T] {
        &bytemuck::cast_slice(self.words())[..self.ty.bytes() / size_of::<T>()]
    }

    /// The bytes to overwrite, unless another array shares them.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        let start = start(&self.padded);
        Some(
            &mut bytemuck::cast_slice_mut(&mut Arc::get_mut(&mut self.padded)?[start..])
                [..self.ty.bytes()],
        )
    }

    /// The element at a row-major position.
    pub fn get(&self, at: usize) -> Scalar {
        element(self.ty.dtype, self.view(), at)
    }

    /// The elements in row-major order.
    pub fn scalars(&self) -> impl Iterator<Item = Scalar> + '_ {
        let bytes = self.view();
        (0..self.ty.elements()).map(move |at| element(self.ty.dtype, bytes, at))
    }

    /// The same elements under a shape of the same size.
    pub fn reshape(&self, shape: &[usize]) -> Array {
        debug_assert_eq!(shape.iter().product::<usize>(), self.ty.elements());
        Array { ty: Type::new(self.ty.dtype, shape), padded: self.padded.clone() }
    }

    /// The elements cast to `dtype`, by the rules of [`Scalar::cast`].
    pub fn cast(&self, dtype: DType) -> Array {
        Array::from_scalars(
            self.ty.with_dtype(dtype),
            self.scalars().map(|scalar| scalar.cast(dtype)),
        )
    }

    fn words(&self) -> &[u64] {
        &self.padded[start(&self.padded)..][..self.padded.len() - (LINE - 1)]
    }
}

#[inline]
fn element(dtype: DType, bytes: &[u8], at: usize) -> Scalar {
    use bytemuck::cast_slice;
    match dtype {
        DType::F32 => Scalar::float(dtype, cast_slice::<_, f32>(bytes)[at].into()),
        DType::F16 => Scalar::float(dtype, cast_slice::<_, f16>(bytes)[at].into()),
        DType::BF16 => Scalar::float(dtype, cast_slice::<_, bf16>(bytes)[at].into()),
        DType::F64 => Scalar::float(dtype, cast_slice::<_, f64>(bytes)[at]),
        DType::I32 => Scalar::integer(dtype, cast_slice::<_, i32>(bytes)[at].into()),
        DType::I64 => Scalar::integer(dtype, cast_slice::<_, i64>(bytes)[at]),
        DType::U32 => Scalar::integer(dtype, cast_slice::<_, u32>(bytes)[at].into()),
        DType::I8 => Scalar::integer(dtype, cast_slice::<_, i8>(bytes)[at].into()),
        DType::U8 | DType::Bool => Scalar::integer(dtype, bytes[at].into()),
    }
}

fn padded_length(ty: &Type) -> usize {
    ty.bytes().div_ceil(8) + LINE - 1
}

/// The first word that starts a cache line.
fn start(padded: &[u64]) -> usize {
    (padded.as_ptr().addr() / 8).wrapping_neg() % LINE
}

impl PartialEq for Array {
    fn eq(&self, other: &Array) -> bool {
        (&self.ty, self.words()) == (&other.ty, other.words())
    }
}

impl Eq for Array {}

impl Ord for Array {
    fn cmp(&self, other: &Array) -> Ordering {
        (&self.ty, self.words()).cmp(&(&other.ty, other.words()))
    }
}

impl PartialOrd for Array {
    fn partial_cmp(&self, other: &Array) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Array {
    /// A prefix tells constants apart without reading megabytes.
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.ty, &self.words()[..self.words().len().min(16)]).hash(state);
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let shown: Vec<String> =
            self.scalars().take(SHOWN).map(|scalar| scalar.to_string()).collect();
        write!(
            f,
            "{} [{}{}]",
            self.ty,
            shown.join(", "),
            if self.ty.elements() > SHOWN { ", ..." } else { "" }
        )
    }
}
