//! Attention: scaled dot products, and the delta rule.

use super::Value;
use gradloom_ir::{self as ir, Composite, Delta, Op, Scalar};

/// The options of [`Value::attention`]. By default every query sees every key.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Attention<'t> {
    scale: Option<f64>,
    is_causal: bool,
    offset: Option<i32>,
    bias: Option<Value<'t>>,
    mask: Option<Value<'t>>,
    dropout: f64,
    is_finite: bool,
}

impl<'t> Attention<'t> {
    /// The defaults.
    pub fn new() -> Attention<'t> {
        Attention::default()
    }

    /// What multiplies the scores, in place of one over the square root of the queries' width.
    pub fn scale(self, scale: f64) -> Attention<'t> {
        Attention { scale: Some(scale), ..self }
    }

    /// Hides later keys. The last query lines up with the last key, as it does after a cache of
    /// earlier keys.
    pub fn causal(self) -> Attention<'t> {
        Attention { is_causal: true, offset: None, ..self }
    }

    /// Lets query `i` see only the keys up to `i + offset`. Of this and [`causal`](Self::causal),
    /// the later call holds.
    pub fn causal_offset(self, offset: i32) -> Attention<'t> {
        Attention { is_causal: true, offset: Some(offset), ..self }
    }

    /// Floats that are added to the scaled scores, `[.., heads, queries, keys]`, to which they
    /// broadcast.
    ///
    /// A further bias is added too.
    #[track_caller]
    pub fn bias(self, bias: Value<'t>) -> Attention<'t> {
        let bias = match self.bias {
            Some(earlier) => earlier + bias,
            None => bias,
        };
        Attention { bias: Some(bias), ..self }
    }

    /// Bools that broadcast to the scores, and hold where a query sees a key. A query that sees
    /// none gives zeros.
    ///
    /// Axes line up from the last, so a `[batch, keys]` mask of padding needs
    /// `.reshape([batch, 1, 1, keys])`. With a further mask, a query sees the keys that both allow.
    #[track_caller]
    pub fn mask(self, mask: Value<'t>) -> Attention<'t> {
        let mask = match self.mask {
            Some(earlier) => earlier & mask,
            None => mask,
        };
        Attention { mask: Some(mask), ..self }
    }

    /// In [training](super::Tracer::training), zeroes each weight at this `rate` and scales the
    /// others up. The weights are then stored, so memory grows with the square of the length.
    pub fn dropout(self, rate: f64) -> Attention<'t> {
        Attention { dropout: rate, ..self }
    }

    /// Promises that the values are finite, so that those which are hidden need not be read.
    pub(crate) fn over_finite_values(self) -> Attention<'t> {
        Attention { is_finite: true, ..self }
    }
}

impl<'t> Value<'t> {
    /// Attention of these `[.., heads, queries, width]` queries over `[.., groups, keys, width]`
    /// keys and their values.
    ///
    /// With fewer groups than heads, neighbouring heads share one group's keys and values.
    #[track_caller]
    pub fn attention(self, key: Value<'t>, value: Value<'t>, options: Attention<'t>) -> Value<'t> {
        let operands: Vec<Value<'t>> =
            [self, key, value].into_iter().chain(options.bias).chain(options.mask).collect();
        self.tracer.op("attention", &operands, || {
            let rank = self.rank();
            require!(
                rank >= 2 && [key.rank(), value.rank()] == [rank; 2],
                "all three need one rank, of two or more"
            );
            let queries = self.dim(-2);
            let keys = key.dim(-2);
            let width = self.dim(-1);
            let mut args = vec![self.expr()];
            for mut shared in [key, value] {
                if rank > 2 && shared.dim(-3) != self.dim(-3) {
                    let heads = self.dim(-3);
                    let groups = shared.dim(-3);
                    require!(
                        heads.checked_rem(groups) == Some(0),
                        "{heads} heads do not fall into {groups} groups"
                    );
                    shared = shared.repeat(-3, heads / groups);
                }
                args.push(
                    shared
                        .broadcast(
                            [&self.shape()[..rank - 2], &[shared.dim(-2), shared.dim(-1)]].concat(),
                        )
                        .expr(),
                );
            }
            let scores = self.ty().with_length(rank - 1, keys).shape;
            for (name, extra) in [("bias", options.bias), ("mask", options.mask)] {
                let Some(extra) = extra else { continue };
                require!(
                    extra.ty().broadcasts_to(&scores),
                    "the {name} does not broadcast to {scores:?}, which is [.., heads, queries, \
                     keys]"
                );
                args.push(extra.broadcast(&scores).expr());
            }
            let aligned = i32::try_from(keys as i64 - queries as i64)
                .map_err(|_| "positions do not fit in i32")?;
            let attention = ir::Attention {
                scale: Scalar::real(options.scale.unwrap_or(1.0 / (width as f64).sqrt())),
                causal: options.is_causal.then_some(options.offset.unwrap_or(aligned)),
                bias: options.bias.is_some(),
                mask: options.mask.is_some(),
                finite: options.is_finite,
            };
            let rate = options.dropout;
            require!((0.0..1.0).contains(&rate), "the dropout rate {rate} is not in 0..1");
            // This checks the operands, even where it is not used.
            let output = attention.output(&args);
            let t = self.tracer;
            if rate == 0.0 || !t.is_training() || t.builder.error().is_some() {
                return Ok(output);
            }
            let kept = t.value(attention.weights(&args)).dropout(t.random_key(), rate);
            Ok(kept.matmul(t.value(args[2]).widened()?).cast(self.dtype()).expr())
        })
    }

    /// The gated delta rule of these `[.., steps, width]` queries: the output of each step, and the
    /// last state.
    ///
    /// `key` has this shape, `value` is `[.., steps, features]` and `state` is
    /// `[.., width, features]`. `decay` and `strength` are `[.., steps]`. A step with decay one and
    /// strength zero leaves the state as it is. Each computes:
    ///
    /// ```text
    /// state = state * decay
    /// state = state + outer(key, (value - key . state) * strength)
    /// output = query . state
    /// ```
    #[track_caller]
    pub fn delta_rule(
        self,
        key: Value<'t>,
        value: Value<'t>,
        decay: Value<'t>,
        strength: Value<'t>,
        state: Value<'t>,
    ) -> (Value<'t>, Value<'t>) {
        let operands = [self, key, value, decay, strength, state];
        let [decay, strength] = [decay, strength].map(|gate| gate.unsqueeze(-1));
        let args = [self, key, value, decay, strength, state].map(Value::expr);
        let t = self.tracer;
        let rule = t.op("delta_rule", &operands, || {
            Ok(t.builder.add(Op::Composite(Composite::Delta), &args))
        });
        let result = |part: Delta| Ok(rule.expr().result(part as usize));
        let outputs = t.op("delta_rule", &operands, || result(Delta::Outputs));
        (outputs, t.op("delta_rule", &operands, || result(Delta::State)))
    }
}
