//! Assertions and watches: ops that count although no output needs them.

use super::{Operand, Tracer, Value};
use crate::DType;
use gradloom_ir::Op;

impl Tracer {
    /// Makes a run fail with `message` unless every bool of `condition` is true.
    ///
    /// The [error](crate::Error::Assertion) has this line, and the element of `shown` at the first
    /// bool that is false. `shown` is broadcast to the condition's shape. A run that fails changes
    /// no parameter.
    ///
    /// ```
    /// use gradloom::{DType::F32, Device, Numerics, Tensor, trace};
    ///
    /// let graph = trace(|t| {
    ///     let variance = t.input("variance", F32, [3]);
    ///     t.assert(variance.greater_equal(0.0), variance, "a variance is negative");
    ///     t.output("deviation", variance.sqrt());
    /// })?;
    /// let program = graph.compile(&Device::reference(), Numerics::default())?;
    /// let error = program.run([("variance", &Tensor::new(&[4.0f32, -2.5, 1.0], [3])?)]).unwrap_err();
    /// assert!(error.to_string().starts_with("a variance is negative: found -2.5 at index [1]"));
    /// # Ok::<(), gradloom::Error>(())
    /// ```
    #[track_caller]
    pub fn assert<'t>(&'t self, condition: Value<'t>, shown: impl Operand<'t>, message: &str) {
        let shown = shown.traced(self, None);
        self.attempt("assert", &[condition, shown], || {
            require!(condition.dtype() == DType::Bool, "the condition must be bool");
            let shape = condition.select(shown, shown).shape();
            require!(
                shape.iter().product::<usize>() == condition.ty().elements(),
                "what is shown is larger than the condition, so no one element of it would be at \
                 fault"
            );
            let operands = [shown, condition].map(|operand| operand.broadcast(&shape).expr());
            self.builder.add(Op::Assert(message.into()), &operands);
            Ok(())
        });
    }

    /// Asserts that each of `indices` names one of `length` places, from the start or, if negative,
    /// from the end.
    #[track_caller]
    pub(crate) fn assert_in_range<'t>(&'t self, indices: Value<'t>, length: usize, message: &str) {
        self.assert(indices.is_in_range(length), indices, message);
    }

    /// Asserts that each of the sequences' `lengths` is from zero to `most`.
    #[track_caller]
    pub(crate) fn assert_lengths<'t>(&'t self, lengths: Value<'t>, most: usize) {
        let fits = lengths.greater_equal(0) & lengths.less_equal(most as i64);
        self.assert(fits, lengths, &format!("a sequence's length is outside 0 to {most}"));
    }
}

impl<'t> Value<'t> {
    /// This value, which [`Outputs::watched`](crate::Outputs::watched) also gives under `name`
    /// after each run.
    ///
    /// It works anywhere but in a `while_loop`, a `fixed_point`, a `cond` or a shader's definition.
    /// A name may be used many times.
    ///
    /// A [`scan`](Tracer::scan) or a [`for_loop`](Tracer::for_loop) around it adds a first axis
    /// for the steps, and a [`vmap`](Tracer::vmap) one for the examples, unless they share the value.
    #[track_caller]
    pub fn watch(self, name: &str) -> Value<'t> {
        self.tracer.op("watch", &[self], || {
            self.expr().apply(Op::Watch(name.into()));
            Ok(self)
        })
    }

    /// Whether each of these indices names one of `length` places, from the start or, if negative,
    /// from the end.
    #[track_caller]
    pub(crate) fn is_in_range(self, length: usize) -> Value<'t> {
        let wide = if i32::try_from(length).is_ok() { self } else { self.cast(DType::I64) };
        wide.greater_equal(-(length as i64)) & wide.less(length as i64)
    }
}
