//! Rotary positions (Su et al., 2021).

use crate::trace::require;
use crate::{DType, Tensor, Value};
use gradloom_ir::Binary;
use gradloom_ir::interpreter::Number;

/// Turns pairs of features by angles that grow with the position. Feature `i` pairs with `i + width / 2`, as in Llama.
#[derive(Clone, Copy, Debug)]
pub struct Rotary {
    width: usize,
    base: f64,
}

impl Rotary {
    /// Turns the first `width` features, and leaves any others. The usual `base` is 10,000.
    pub fn new(width: usize, base: f64) -> Rotary {
        Rotary { width, base }
    }

    /// From `[.., length, features]` to the same. The integer `positions` broadcast to `[.., length]`.
    #[track_caller]
    pub fn forward<'t>(&self, x: Value<'t>, positions: Value<'t>) -> Value<'t> {
        let (t, Rotary { width, base }, pairs) = (x.tracer(), *self, self.width / 2);
        t.op("rotary", &[x, positions], || {
            require!(width % 2 == 0 && width <= x.dim(-1), "it cannot turn {width} features in pairs");
            require!(base > 0.0, "the base must be positive, unlike {base}");
            let frequency = |pair| base.binary(Binary::Pow, -(pair as f64) / pairs as f64, DType::F64) as f32;
            let frequencies = Vec::from_iter((0..pairs).map(frequency));
            let frequencies = Tensor::new(&frequencies, [pairs]).map_err(|error| error.to_string())?;
            let angles = positions.cast(DType::F32).unsqueeze(-1) * &frequencies;
            let [cos, sin] = [angles.cos(), angles.sin()].map(|factor| factor.cast(x.dtype()));
            let (first, second) = (x.slice(-1, ..pairs), x.slice(-1, pairs..width));
            Ok(t.concat(&[first * cos - second * sin, second * cos + first * sin, x.slice(-1, width..)], -1))
        })
    }
}
