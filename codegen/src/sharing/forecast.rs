//! Which of a shader's numbers are likely to differ in other shapes.
//!
//! Those are data from the start. One that is missed costs a second compilation, when a template is
//! widened. One that is taken in vain costs a load, and hides a constant from the driver.

use super::Varying;
use crate::{Job, Slot};
use gradloom_ir::{Graph, Id};

/// The most elements that an address counts as one: a quad, or the bytes of a word.
const WIDEST_ELEMENT: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Forecast<'a> {
    varying: &'a Varying,
    region: &'a Graph,
}

impl<'a> Forecast<'a> {
    /// There is none for a job whose shaders serve one shape.
    pub fn of(job: Job<'a>) -> Option<Forecast<'a>> {
        Some(Forecast { varying: job.varying?, region: job.region })
    }

    /// Whether a factor or a constant in an address of `buffer` steps across an axis that varies.
    pub fn stride_varies(self, buffer: Slot, stride: u32) -> bool {
        let id = match buffer {
            Slot::Input(position) => Id::new(position),
            Slot::Output(position) => self.region.outputs[position].value,
            Slot::Scratch(_) => return self.varying.may_divide(stride as usize),
        };
        let shape = &self.region[id].ty.shape;
        let innermost = shape.iter().rposition(|&length| self.varying.may_vary(length));
        innermost.is_some_and(|axis| {
            let across: usize = shape[axis..].iter().product();
            let has_outer_axes = shape[..axis].iter().any(|&length| length > 1);
            has_outer_axes
                && (stride as usize).saturating_mul(WIDEST_ELEMENT).is_multiple_of(across)
        })
    }

    /// Whether a divisor of positions does. A power of two stays a literal until it is seen to vary,
    /// as it makes the division a shift.
    pub fn divisor_varies(self, divisor: u32) -> bool {
        !divisor.is_power_of_two() && self.varying.may_divide(divisor as usize)
    }
}
