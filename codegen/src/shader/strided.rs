//! Strided views: maps from row-major positions to offsets in memory.

use super::Index;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Axis {
    length: usize,
    stride: usize,
}

/// A map from row-major positions in some axes to offsets in memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Strided {
    /// The outermost comes first.
    axes: Vec<Axis>,
}

impl Strided {
    /// From each axis's length and stride. Axes that are contiguous with each other become one.
    pub fn new(axes: impl IntoIterator<Item = (usize, usize)>) -> Strided {
        let mut merged: Vec<Axis> = Vec::new();
        for (length, stride) in axes.into_iter().filter(|&(length, _)| length != 1) {
            match merged.last_mut() {
                Some(outer) if outer.stride == length * stride => {
                    *outer = Axis { length: outer.length * length, stride };
                }
                _ => merged.push(Axis { length, stride }),
            }
        }
        Strided { axes: merged }
    }

    /// Some of the axes of a row-major tensor.
    pub fn of(shape: &[usize], axes: impl IntoIterator<Item = usize>) -> Strided {
        let strides = gradloom_ir::strides(shape);
        Strided::new(axes.into_iter().map(|axis| (shape[axis], strides[axis])))
    }

    /// The number of positions.
    pub fn length(&self) -> usize {
        self.axes.iter().map(|axis| axis.length).product()
    }

    /// The offset of the position that is in the middle of every axis.
    pub fn middle(&self) -> usize {
        self.axes.iter().map(|axis| axis.length / 2 * axis.stride).sum()
    }

    pub fn offset<'s>(&self, position: Index<'s>) -> Index<'s> {
        let mut offset = position.shader().index(0);
        let mut outer = position;
        for axis in self.axes.iter().rev() {
            let division = outer.divided(axis.length.max(1));
            offset = offset + division.remainder * axis.stride;
            outer = division.quotient;
        }
        offset
    }
}
