//! How a loop's sequences and stacks are stored, so that a GPU can reach each row.

use super::Held;
use crate::plan::offsets::ALIGNMENT;
use crate::plan::schedule::Window;
use gradloom_ir::{Control, Edge, Expr, Graph, Scalar, Span, Type};
use gradloom_passes::control::streamed_bytes;
use gradloom_passes::cut::Pages;

/// A GPU copies between buffers in words of so many bytes.
const WORD: usize = 4;

/// A loop that reads and writes so many bytes of rows in each step hardly grows by padding one
/// more.
const WIDE_STEP: usize = 8 * ALIGNMENT;

/// How one loop stores its rows.
///
/// A row is padded so that a GPU can bind it where it lies, unless that would multiply the loop's
/// memory. It is then copied in each step instead, and padded only to whole words.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// The bytes of the GPU's largest binding, if there is a GPU.
    limit: Option<usize>,
    is_wide: bool,
}

impl Layout {
    pub fn of(control: &Control, limit: Option<usize>) -> Layout {
        let Control::Scan(scan, body) = control else { return Layout { limit, is_wide: false } };
        let is_wide = streamed_bytes(*scan, body) >= WIDE_STEP;
        Layout { limit, is_wide }
    }

    /// The type in which a sequence of `ty` is stored.
    pub fn padded(self, ty: &Type) -> Type {
        let Some(limit) = self.limit else { return ty.clone() };
        let bytes = ty.row().bytes();
        let unit = if self.is_wide || bytes >= ALIGNMENT { ALIGNMENT } else { WORD };
        let row = |unit| Type::new(ty.dtype, &[bytes.next_multiple_of(unit) / ty.dtype.size()]);
        // A row that fits no page when padded has its pages to itself, so each starts a buffer.
        match [unit, WORD].map(row).into_iter().find(|row| Pages::of(row, limit).is_none()) {
            Some(row) if row.bytes() > bytes => row.stacked(ty.shape[0]),
            _ => ty.clone(),
        }
    }
}

/// A sequence in the type that it is `stored` as.
pub(super) fn pad<'b>(sequence: Expr<'b>, stored: &Type) -> Expr<'b> {
    if sequence.ty() == *stored {
        return sequence;
    }
    let width = sequence.ty().row().elements();
    let edge = Edge { after: stored.shape[1] - width, ..Edge::default() };
    sequence.reshape(&[stored.shape[0], width]).pad(1, edge, Scalar::integer(stored.dtype, 0))
}

/// The sequence of `ty` in one that is `stored`.
pub(super) fn unpad<'b>(stored: Expr<'b>, ty: &Type) -> Expr<'b> {
    if stored.ty() == *ty {
        return stored;
    }
    stored.slice(1, Span::new(0, ty.row().elements())).reshape(&ty.shape)
}

/// A window into `sequence` for each page of `row`. Both are in the `linked` graph.
pub(super) fn windows(linked: &Graph, sequence: &Held, row: &Held) -> Vec<Window> {
    let stride = sequence.ty.row().bytes();
    let rows_in_a_page = match sequence.pages[..] {
        [first, _, ..] => linked[first].ty.bytes() / stride,
        _ => sequence.ty.shape[0],
    };
    let window = |(part, &value)| Window {
        value,
        pages: sequence.pages.iter().skip(part).step_by(row.pages.len()).copied().collect(),
        rows_in_a_page: rows_in_a_page.max(1),
        stride,
    };
    row.pages.iter().enumerate().map(window).collect()
}
