//! Arrays in the host's memory, which may run out.

use crate::{DType, Error, Result};
use gradloom_ir::{Array, Type};
use std::ops::Range;
use std::sync::Arc;

/// The most elements that are asked of [`Pieces`] at once.
const PIECE: usize = 1 << 21;

/// Gives any range of a tensor's elements, in row-major order.
pub(crate) type Pieces = Arc<dyn Fn(Range<usize>) -> Result<Array> + Send + Sync>;

/// An array that nobody else holds.
pub(crate) fn zeros(ty: &Type) -> Result<Array> {
    let shortage =
        || Error::Memory(format!("the host cannot allocate the {} bytes of {ty}", ty.bytes()));
    Array::try_zeros(ty.clone()).ok_or_else(shortage)
}

/// Fails unless the host could allocate so many bytes for `user`, whose own allocations cannot fail
/// gently.
pub(crate) fn require_room(bytes: usize, user: &str) -> Result<()> {
    let mut room = Vec::<u8>::new();
    let outcome = room.try_reserve_exact(bytes);
    std::hint::black_box(room);
    outcome.map_err(|_| {
        Error::Memory(format!("the host cannot allocate the {bytes} bytes that {user} needs"))
    })
}

/// An array whose zeroed, aligned bytes `write` fills in. A bool is true unless its byte is zero.
pub(crate) fn written(ty: &Type, write: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Array> {
    let mut array = zeros(ty)?;
    write(array.bytes_mut().expect("it is new"))?;
    settle_bools(&mut array);
    Ok(array)
}

/// Makes each bool of a new array 0 or 1.
pub(crate) fn settle_bools(array: &mut Array) {
    if array.ty().dtype == DType::Bool {
        array.bytes_mut().expect("it is new").iter_mut().for_each(|byte| *byte = (*byte).min(1));
    }
}

pub(crate) fn pieces_of(elements: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    elements.clone().step_by(PIECE).map(move |start| start..elements.end.min(start + PIECE))
}

/// Hands `take` these elements a piece at a time, each with the number of bytes before it.
pub(crate) fn each_piece(
    pieces: &Pieces,
    elements: Range<usize>,
    mut take: impl FnMut(usize, &[u8]) -> Result<()>,
) -> Result<()> {
    pieces_of(elements.clone()).try_for_each(|range| {
        let piece = pieces(range.clone())?;
        take((range.start - elements.start) * piece.ty().dtype.size(), piece.view())
    })
}
