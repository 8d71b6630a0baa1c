//! Rotary positions (Su et al., 2021).

use crate::trace::require;
use crate::{DType, Tensor, Value};
use gradloom_ir::Binary;
use gradloom_ir::interpreter::Number;

/// Turns pairs of features by angles that grow with the position. Feature `i` pairs with `i + width / 2`, as in Llama.
#[derive(Clone, Debug)]
pub struct Rotary {
    /// Each pair's angle for one position.
    frequencies: Vec<f32>,
}

impl Rotary {
    /// Turns the first `width` features, and leaves any others. The usual `base` is 10,000.
    pub fn new(width: usize, base: f64) -> Rotary {
        let frequency = |pair| base.binary(Binary::Pow, -2.0 * pair as f64 / width as f64, DType::F64) as f32;
        Rotary { frequencies: (0..width / 2).map(frequency).collect() }
    }

    /// From `[.., length, features]` to the same. The integer `positions` broadcast to `[.., length]`.
    #[track_caller]
    pub fn forward<'t>(&self, x: Value<'t>, positions: Value<'t>) -> Value<'t> {
        let (t, pairs) = (x.tracer(), self.frequencies.len());
        t.op("rotary", &[x, positions], || {
            require!(x.dim(-1) >= 2 * pairs, "it turns {} features", 2 * pairs);
            let frequencies = Tensor::new(&self.frequencies, [pairs]).map_err(|error| error.to_string())?;
            let angles = positions.cast(DType::F32).unsqueeze(-1) * &frequencies;
            let [cos, sin] = [angles.cos(), angles.sin()].map(|factor| factor.cast(x.dtype()));
            let (first, second) = (x.slice(-1, ..pairs), x.slice(-1, pairs..2 * pairs));
            Ok(t.concat(&[first * cos - second * sin, second * cos + first * sin, x.slice(-1, 2 * pairs..)], -1))
        })
    }
}
