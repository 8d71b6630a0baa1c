//! Derivatives that the user chooses: rules of their own, and recomputation.

use super::derivatives::exprs;
use super::{Group, Tracer, Value};
use gradloom_ir::{Body, Mode, Op};
use gradloom_passes::autodiff;

impl<'t> Value<'t> {
    /// This value, whose derivative flows only to `inputs`, by `rule(value, inputs, tangents)`.
    ///
    /// The rule must be linear in the tangents. It then serves forward mode, reverse mode and
    /// higher orders. It is a trace of its own, so it can use only its arguments. A derivative by
    /// anything that reaches this value around `inputs` is a mistake, unless
    /// [`stop_gradient`](Value::stop_gradient) cuts it off.
    ///
    /// ```
    /// # gradloom::trace(|t| {
    /// let x = t.input("x", gradloom::DType::F32, [4]);
    /// let straight_through = x.round().with_jvp([x], |_, _, [dx]| dx);
    /// # t.output("y", gradloom::grad(straight_through.sum(..), x));
    /// # }).unwrap();
    /// ```
    #[track_caller]
    pub fn with_jvp<const N: usize>(
        self,
        inputs: [Value<'t>; N],
        rule: impl for<'r> FnOnce(Value<'r>, [Value<'r>; N], [Value<'r>; N]) -> Value<'r>,
    ) -> Value<'t> {
        self.with_rule("with_jvp", Mode::Forward, &inputs, |args| {
            vec![rule(args[0], first(&args[1..]), first(&args[1 + N..]))]
        })
    }

    /// This value, whose gradient flows only to `inputs`, by `rule(value, inputs, cotangent)`.
    ///
    /// The rule need not be linear, so it can clip a gradient, but forward mode cannot pass through
    /// it. Otherwise it is as for [`with_jvp`](Value::with_jvp).
    #[track_caller]
    pub fn with_vjp<const N: usize>(
        self,
        inputs: [Value<'t>; N],
        rule: impl for<'r> FnOnce(Value<'r>, [Value<'r>; N], Value<'r>) -> [Value<'r>; N],
    ) -> Value<'t> {
        self.with_rule("with_vjp", Mode::Reverse, &inputs, |args| {
            rule(args[0], first(&args[1..]), args[1 + N]).to_vec()
        })
    }

    #[track_caller]
    fn with_rule(
        self,
        name: &str,
        mode: Mode,
        inputs: &[Value<'t>],
        rule: impl for<'r> FnOnce(&[Value<'r>]) -> Vec<Value<'r>>,
    ) -> Value<'t> {
        let operands = [&[self], inputs].concat();
        self.tracer.op(name, &operands, || {
            self.tracer.check_floats(&[self])?;
            let seeds = if mode == Mode::Forward { inputs } else { &[self] };
            let graph = crate::trace(|t| {
                let input = |(position, x): (usize, &Value<'t>)| {
                    t.input(&position.to_string(), x.dtype(), x.shape())
                };
                let args: Vec<Value<'_>> =
                    operands.iter().chain(seeds).enumerate().map(input).collect();
                rule(&args)
                    .into_iter()
                    .enumerate()
                    .for_each(|(position, result)| t.output(&position.to_string(), result));
            });
            let graph = graph.map_err(|error| format!("in the rule, {error}"))?;
            if mode == Mode::Forward {
                autodiff::check_linear(&graph.ir, operands.len())?;
            }
            Ok(self.tracer.builder.add(Op::Custom(mode, Body::new(graph.ir)?), &exprs(&operands)))
        })
    }
}

fn first<'r, const N: usize>(values: &[Value<'r>]) -> [Value<'r>; N] {
    std::array::from_fn(|position| values[position])
}

impl Tracer {
    /// `block(inputs)`, which derivatives compute again from `inputs` instead of keeping its
    /// intermediate values.
    ///
    /// The block may use parameters and other values of the trace, and they get their gradients as
    /// usual. Derivatives pass through its results only, so one by a value inside it is a mistake.
    #[track_caller]
    pub fn recompute<'t, G: Group<'t>, R: Group<'t>>(
        &'t self,
        inputs: G,
        block: impl FnOnce(G::Values) -> R,
    ) -> R::Values {
        let given = self.members(&inputs);
        let start = self.builder.next_id();
        let results = block(self.shaped_like(&inputs, Some(given.clone())));
        let members = self.members(&results);
        let marked = self.attempt("recompute", &[&given[..], &members].concat(), || {
            let mark = |&y: &Value<'t>| match y.dtype().is_float() && y.id >= start {
                true => self.value(autodiff::recompute(start, &exprs(&given), y.expr())),
                false => y,
            };
            Ok(members.iter().map(mark).collect())
        });
        self.shaped_like(&results, marked)
    }
}
