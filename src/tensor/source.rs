//! Where a tensor's elements come from, if they are made only when they are needed.

use crate::backend::host::zeros;
use crate::{DType, Result};
use gradloom_ir::{Array, Type};
use rayon::prelude::*;
use std::ops::Range;
use std::sync::Arc;

/// The most elements that are asked of [`Pieces`] at once.
const PIECE: usize = 1 << 21;

/// Gives any range of a tensor's elements, in row-major order.
pub(crate) type Pieces = Arc<dyn Fn(Range<usize>) -> Result<Array> + Send + Sync>;

/// Makes a tensor's elements, the same each time: from a file, say, or from a seed.
#[derive(Clone)]
pub(super) enum Source {
    Whole(Arc<dyn Fn() -> Result<Array> + Send + Sync>),
    Pieces(Pieces),
}

impl Source {
    pub fn cast(self, dtype: DType) -> Source {
        match self {
            Source::Whole(whole) => Source::Whole(Arc::new(move || Ok(cast(&whole()?, dtype)))),
            Source::Pieces(pieces) => Source::Pieces(Arc::new(move |range| Ok(cast(&pieces(range)?, dtype)))),
        }
    }

    pub fn whole(&self, ty: &Type) -> Result<Array> {
        let pieces = match self {
            Source::Whole(whole) => return whole(),
            Source::Pieces(pieces) => pieces,
        };
        let mut array = zeros(ty)?;
        let bytes = array.bytes_mut().expect("it is new");
        each_piece(pieces, 0..ty.elements(), |at, piece| {
            bytes[at..][..piece.len()].copy_from_slice(piece);
            Ok(())
        })?;
        Ok(array)
    }
}

/// Hands `take` these elements a piece at a time, each with the number of bytes before it.
pub(crate) fn each_piece(
    pieces: &Pieces,
    elements: Range<usize>,
    mut take: impl FnMut(usize, &[u8]) -> Result<()>,
) -> Result<()> {
    elements.clone().step_by(PIECE).try_for_each(|start| {
        let piece = pieces(start..elements.end.min(start + PIECE))?;
        take((start - elements.start) * piece.ty().dtype.size(), piece.view())
    })
}

/// In parallel, since a model's table of tokens can have half a billion elements.
pub(super) fn cast(array: &Array, dtype: DType) -> Array {
    const CHUNK: usize = 1 << 16;
    Array::build(array.ty().with_dtype(dtype), |bytes: &mut [u8]| {
        bytes.par_chunks_mut(CHUNK * dtype.size()).enumerate().for_each(|(number, chunk)| {
            let count = chunk.len() / dtype.size();
            let scalars = (0..count).map(|at| array.get(number * CHUNK + at).cast(dtype));
            chunk.copy_from_slice(Array::from_scalars(Type::new(dtype, &[count]), scalars).view());
        });
    })
}
