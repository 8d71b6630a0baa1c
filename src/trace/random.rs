//! Counter-based random numbers: each element is Threefry of a key and its position.
//!
//! Users pin these bits, so the counters must never change.

use super::{Operand, Value};
use crate::DType::{F32, I64, U32};
use gradloom_ir::{Elementwise, Type};

/// The first word of the counter, which keeps the uses of one key apart. The second is a position
/// or a number.
#[derive(Clone, Copy)]
enum Stream {
    Bits = 0,
    FirstKeyWord = 1,
    SecondKeyWord = 2,
    Angles = 3,
    Ties = 4,
}

impl<'t> Value<'t> {
    /// A new key from this one and a u32 `number`, such as a step's or a layer's. A key is any
    /// `u32[2]`.
    ///
    /// A key always gives the same numbers, so each draw needs one of its own.
    #[track_caller]
    pub fn fold_in(self, number: impl Operand<'t>) -> Value<'t> {
        let number = self.beside(number);
        self.tracer.op("fold_in", &[self, number], || {
            require!(number.ty() == Type::new(U32, &[]), "the number must be u32[]");
            let words = [
                self.threefry(Stream::FirstKeyWord, number)?,
                self.threefry(Stream::SecondKeyWord, number)?,
            ];
            Ok(self.tracer.stack(&words, 0))
        })
    }

    /// Random u32 words from this key, the same on every backend.
    #[track_caller]
    pub fn random_bits(self, shape: impl AsRef<[usize]>) -> Value<'t> {
        self.tracer.op("random_bits", &[self], || self.words(Stream::Bits, shape.as_ref()))
    }

    /// f32 values from this key, spread evenly over `0..1`, the same on every backend.
    #[track_caller]
    pub fn random_uniform(self, shape: impl AsRef<[usize]>) -> Value<'t> {
        self.tracer.op("random_uniform", &[self], || self.unit(Stream::Bits, shape.as_ref()))
    }

    /// Standard normal f32 values from this key. Outside Exact, backends may round them
    /// differently.
    #[track_caller]
    pub fn random_normal(self, shape: impl AsRef<[usize]>) -> Value<'t> {
        self.tracer.op("random_normal", &[self], || {
            // Box and Muller's transform, with an angle in the range where every GPU's cosine is
            // accurate.
            let radius = (-2.0 * (1.0 - self.unit(Stream::Bits, shape.as_ref())?).log()).sqrt();
            Ok(radius * (self.unit(Stream::Angles, shape.as_ref())? * std::f64::consts::PI).cos())
        })
    }

    /// An i32 class for each row of `[.., classes]` `logits`, drawn from this key with the probabilities
    /// of their softmax. A row without a finite greatest logit [fails the run](super::Tracer::assert).
    #[track_caller]
    pub fn random_categorical(self, logits: Value<'t>) -> Value<'t> {
        self.tracer.op("random_categorical", &[self, logits], || {
            let logits = logits.widened()?.stop_gradient();
            let greatest = logits.max(super::Keep(-1));
            let message = "a row of logits gives no probabilities, by its greatest";
            self.tracer.assert(greatest.is_finite().squeeze(-1), greatest.squeeze(-1), message);
            // Gumbel's trick. A zero would rule its class out, so it becomes half of the next number.
            let uniform =
                self.unit(Stream::Bits, &logits.shape())?.maximum(0.5 / f64::from(1 << 24));
            Ok((logits - greatest - (-uniform.cast(logits.dtype()).log()).log()).argmax(-1))
        })
    }

    /// The i32s below `count` in a random order from this key, the same on every backend.
    #[track_caller]
    pub fn random_permutation(self, count: usize) -> Value<'t> {
        self.tracer.op("random_permutation", &[self], || {
            // Keys of one word would often be equal, and equal ones keep their order.
            let word = |stream| Ok::<_, String>(self.words(stream, &[count])?.cast(I64));
            Ok(((word(Stream::Bits)? << 32) | word(Stream::Ties)?).sort(0).1)
        })
    }

    /// With each element zeroed at this `rate`, and the others scaled up to keep the mean.
    #[track_caller]
    pub fn dropout(self, key: impl Operand<'t>, rate: f64) -> Value<'t> {
        let key = key.traced(self.tracer, None);
        self.tracer.op("dropout", &[self, key], || {
            require!((0.0..1.0).contains(&rate), "the rate {rate} is not in 0..1");
            let is_kept = key.random_uniform(self.shape()).greater_equal(rate);
            Ok(is_kept.select(self.widened()? * (1.0 / (1.0 - rate)), 0.0).cast(self.dtype()))
        })
    }

    /// The high 24 bits of each word, which an f32 holds exactly.
    fn unit(self, stream: Stream, shape: &[usize]) -> Result<Value<'t>, String> {
        Ok((self.words(stream, shape)? >> 8).cast(F32) * (1.0 / f64::from(1 << 24)))
    }

    fn words(self, stream: Stream, shape: &[usize]) -> Result<Value<'t>, String> {
        let ty = Type::new(U32, shape);
        ty.check()?;
        self.threefry(stream, self.tracer.arange(ty.elements()).reshape(shape).cast(U32))
    }

    fn threefry(self, stream: Stream, counters: Value<'t>) -> Result<Value<'t>, String> {
        require!(self.ty() == Type::new(U32, &[2]), "a key must be u32[2]");
        let others = [self.at(0, 1), self.beside(stream as u32), counters].map(Value::expr);
        Ok(self.tracer.value(self.at(0, 0).expr().map(Elementwise::Threefry, &others)))
    }
}
