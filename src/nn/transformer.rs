//! Attention layers, with the parameters of PyTorch's `MultiheadAttention` and
//! `TransformerEncoderLayer`.

use super::{Init, LayerNorm, Linear, Rotary, Weights, dropout};
use crate::{Attention, Error, Parameter, Result, Value};
use std::fmt;
use std::sync::Arc;

/// Projections to queries, keys and values, attention in each head, and a projection of the result.
#[derive(Clone, Debug)]
pub struct MultiHeadAttention {
    heads: usize,
    /// All three projections, one above another.
    weight: Parameter,
    bias: Parameter,
    output: Linear,
    rotary: Option<Rotary>,
}

impl MultiHeadAttention {
    /// A layer whose `width` is shared out among `heads`.
    pub fn new(weights: &Weights, width: usize, heads: usize) -> Result<MultiHeadAttention> {
        if width.checked_rem(heads) != Some(0) {
            return Err(Error::Input(format!(
                "{weights:?}: a width of {width} does not divide into {heads} heads"
            )));
        }
        let all = width.saturating_mul(3);
        let output = weights.at("out_proj");
        Ok(MultiHeadAttention {
            heads,
            weight: weights.parameter("in_proj_weight", [all, width], Init::Xavier)?,
            bias: weights.parameter("in_proj_bias", [all], Init::Constant(0.0))?,
            output: Linear::from_parameters(
                output.parameter("weight", [width, width], Init::for_inputs(width))?,
                Some(output.parameter("bias", [width], Init::Constant(0.0))?),
            ),
            rotary: None,
        })
    }

    /// With queries and keys turned by their positions, which count from zero.
    #[must_use]
    pub fn rotary(self, rotary: Rotary) -> MultiHeadAttention {
        MultiHeadAttention { rotary: Some(rotary), ..self }
    }

    /// Self-attention, from `[batch, length, width]` to the same.
    #[track_caller]
    pub fn forward<'t>(&self, x: Value<'t>, options: Attention<'t>) -> Value<'t> {
        x.tracer().op("multi-head attention", &[x], || {
            Ok(self.attend((x.linear(&self.weight) + &self.bias).split(-1), options))
        })
    }

    /// Attention of `x` over a `[batch, any length, width]` `memory`.
    #[track_caller]
    pub fn across<'t>(&self, x: Value<'t>, memory: Value<'t>, options: Attention<'t>) -> Value<'t> {
        let t = x.tracer();
        t.op("multi-head attention", &[x, memory], || {
            let [weights, biases] =
                [&self.weight, &self.bias].map(|all| t.parameter(all).split::<3>(0));
            let project = |(part, x): (usize, Value<'t>)| x.linear(weights[part]) + biases[part];
            Ok(self.attend([(0, x), (1, memory), (2, memory)].map(project), options))
        })
    }

    fn attend<'t>(&self, projected: [Value<'t>; 3], options: Attention<'t>) -> Value<'t> {
        let [query, key, value] = projected.map(|x| by_head(x, self.heads));
        let turn = |x: Value<'t>| {
            self.rotary.map_or(x, |rotary| rotary.forward(x, x.tracer().arange(x.dim(-2))))
        };
        self.output
            .forward(turn(query).attention(turn(key), value, options).transpose(1, 2).flatten(2))
    }
}

/// From `[batch, length, width]` to `[batch, heads, length, width / heads]`.
pub(crate) fn by_head(x: Value<'_>, heads: usize) -> Value<'_> {
    let [batch, length, width] = x.dims();
    x.reshape([batch, length, heads, width / heads]).transpose(1, 2)
}

/// Self-attention and then a perceptron, each with a layer norm and a residual connection.
#[derive(Clone)]
pub struct TransformerBlock {
    attention: MultiHeadAttention,
    widen: Linear,
    narrow: Linear,
    norms: [LayerNorm; 2],
    activation: Arc<dyn Fn(Value<'_>) -> Value<'_> + Send + Sync>,
    dropout: f64,
    norms_first: bool,
}

impl TransformerBlock {
    /// A block whose perceptron is `inner` wide. It has GELU and no dropout, and each norm comes
    /// before its layer.
    pub fn new(
        weights: &Weights,
        width: usize,
        heads: usize,
        inner: usize,
    ) -> Result<TransformerBlock> {
        Ok(TransformerBlock {
            attention: MultiHeadAttention::new(&weights.at("self_attn"), width, heads)?,
            widen: Linear::new(&weights.at("linear1"), width, inner)?,
            narrow: Linear::new(&weights.at("linear2"), inner, width)?,
            norms: [
                LayerNorm::new(&weights.at("norm1"), width)?,
                LayerNorm::new(&weights.at("norm2"), width)?,
            ],
            activation: Arc::new(|x| x.gelu()),
            dropout: 0.0,
            norms_first: true,
        })
    }

    /// With another activation, such as `|x| x.relu()`.
    #[must_use]
    pub fn activation(
        self,
        activation: impl Fn(Value<'_>) -> Value<'_> + Send + Sync + 'static,
    ) -> TransformerBlock {
        TransformerBlock { activation: Arc::new(activation), ..self }
    }

    /// With dropout after the activation and after each layer. That of attention's weights is
    /// [one of its options](Attention::dropout).
    #[must_use]
    pub fn dropout(self, rate: f64) -> TransformerBlock {
        TransformerBlock { dropout: rate, ..self }
    }

    /// With each norm after its residual connection, as in BERT.
    #[must_use]
    pub fn norms_last(self) -> TransformerBlock {
        TransformerBlock { norms_first: false, ..self }
    }

    /// With [`MultiHeadAttention::rotary`].
    #[must_use]
    pub fn rotary(self, rotary: Rotary) -> TransformerBlock {
        TransformerBlock { attention: self.attention.rotary(rotary), ..self }
    }

    /// From `[batch, length, width]` to the same.
    #[track_caller]
    pub fn forward<'t>(&self, x: Value<'t>, options: Attention<'t>) -> Value<'t> {
        let residual =
            |x: Value<'t>, norm: &LayerNorm, layer: &dyn Fn(Value<'t>) -> Value<'t>| match self
                .norms_first
            {
                true => x + dropout(layer(norm.forward(x)), self.dropout),
                false => norm.forward(x + dropout(layer(x), self.dropout)),
            };
        let perceptron = |x| {
            self.narrow.forward(dropout((self.activation)(self.widen.forward(x)), self.dropout))
        };
        x.tracer().op("transformer block", &[x], || {
            Ok(residual(
                residual(x, &self.norms[0], &|x| self.attention.forward(x, options)),
                &self.norms[1],
                &perceptron,
            ))
        })
    }
}

impl fmt::Debug for TransformerBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransformerBlock")
            .field("attention", &self.attention)
            .finish_non_exhaustive()
    }
}
