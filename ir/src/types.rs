//! Shapes and tensor types. Every tensor is dense and row-major.

use crate::DType;
use smallvec::SmallVec;
use std::fmt;

/// The length of each axis.
pub type Shape = SmallVec<[usize; 4]>;
/// A list of axis numbers.
pub type Axes = SmallVec<[usize; 4]>;

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 24;
/// Far above any memory, and low enough that products of sizes and strides cannot overflow.
const MAX_ELEMENTS: u64 = 1 << 44;

/// A dtype and a shape.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Type {
    /// The elements' type.
    pub dtype: DType,
    /// The axes' lengths.
    pub shape: Shape,
}

impl Type {
    /// A type from its parts.
    pub fn new(dtype: DType, shape: &[usize]) -> Type {
        Type { dtype, shape: shape.into() }
    }

    /// The type of a node with several results, which has no elements. Its results have theirs.
    pub fn of_results() -> Type {
        Type::new(DType::Bool, &[0])
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size in memory. One that a `usize` cannot hold saturates, so that allocating it fails.
    pub fn bytes(&self) -> usize {
        self.elements().saturating_mul(self.dtype.size())
    }

    /// The product of the lengths of `axes`.
    pub fn extent(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.shape[axis]).product()
    }

    /// The position along each axis of the element at a row-major `offset`.
    pub fn index_of(&self, offset: usize) -> Vec<usize> {
        let along = |(&length, stride): (&usize, usize)| offset / stride.max(1) % length.max(1);
        self.shape.iter().zip(strides(&self.shape)).map(along).collect()
    }

    /// The axes that are not in `axes`, in order.
    pub fn other_axes(&self, axes: &[usize]) -> Axes {
        (0..self.rank()).filter(|axis| !axes.contains(axis)).collect()
    }

    /// The elements before, along and after `axis`.
    pub fn around(&self, axis: usize) -> [usize; 3] {
        let before = &self.shape[..axis];
        let after = &self.shape[axis + 1..];
        [before.iter().product(), self.shape[axis], after.iter().product()]
    }

    /// This shape with another dtype.
    pub fn with_dtype(&self, dtype: DType) -> Type {
        Type::new(dtype, &self.shape)
    }

    /// Whether each axis, counted from the last, has length one or that of `shape`.
    pub fn broadcasts_to(&self, shape: &[usize]) -> bool {
        let mut lengths = self.shape.iter().rev().zip(shape.iter().rev());
        self.rank() <= shape.len() && lengths.all(|(from, to)| *from == 1 || from == to)
    }

    /// This type with another length along `axis`.
    pub fn with_length(&self, axis: usize, length: usize) -> Type {
        let mut ty = self.clone();
        ty.shape[axis] = length;
        ty
    }

    /// The type of so many of these along a new first axis.
    pub fn stacked(&self, count: usize) -> Type {
        Type { dtype: self.dtype, shape: [count].iter().chain(&self.shape).copied().collect() }
    }

    /// The type of one slice along the first axis.
    pub fn row(&self) -> Type {
        Type { dtype: self.dtype, shape: self.shape.iter().skip(1).copied().collect() }
    }

    /// Checks the limits on rank and size, on which the other methods rely.
    pub fn check(&self) -> Result<(), String> {
        if self.rank() > MAX_RANK {
            return Err(format!("{} axes are more than the limit of {MAX_RANK}", self.rank()));
        }
        // In a browser, the bytes must fit in 32 bits, even once a narrow dtype is widened to f32.
        let size = self.dtype.size().max(DType::F32.size());
        let most = MAX_ELEMENTS.min((usize::MAX / size) as u64);
        match self
            .shape
            .iter()
            .try_fold(1u64, |count, &length| count.checked_mul(length.max(1) as u64))
        {
            Some(count) if count <= most => Ok(()),
            _ => Err(format!("{self} has more than the limit of {most} elements")),
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// The sum of `sizes`. It saturates as [`Type::bytes`] does: in a browser a `usize` has 32 bits,
/// which a few tensors can exceed.
pub fn total_bytes(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(0, usize::saturating_add)
}

/// The row-major distance between neighbours along each axis.
pub fn strides(shape: &[usize]) -> Shape {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// The permutation that undoes `permutation`.
pub fn inverse(permutation: &[usize]) -> Axes {
    let mut inverse = Axes::from_elem(0, permutation.len());
    for (position, &axis) in permutation.iter().enumerate() {
        inverse[axis] = position;
    }
    inverse
}
