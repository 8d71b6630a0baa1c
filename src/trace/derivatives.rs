//! Derivatives of one traced value with respect to others. They are values too, so they nest to any
//! order.

use super::{Group, Tracer, Value};
use gradloom_ir::Expr;
use gradloom_passes::autodiff;

/// The gradient of the single number `loss` with respect to each of `wrt`. One that it does not
/// depend on gets zeros.
///
/// It is a mistake to ask for one whose effect on `loss` a derivative cannot see: a value from
/// inside [`vmap`](Tracer::vmap) or [`recompute`](Tracer::recompute), a view that `loss` goes
/// around, or a value that reaches [a custom derivative](Value::with_vjp) without being among its
/// inputs.
///
/// ```
/// use gradloom::{DType::F32, Parameter, Tensor, grad, trace};
///
/// let weights = [
///     Parameter::new("w", Tensor::normal([3, 4], 0.5, 1)?),
///     Parameter::new("b", Tensor::full(F32, [3], 0.0)?),
/// ];
/// let step = trace(|t| {
///     let logits = t.input("x", F32, [8, 4]).linear(&weights[0]) + &weights[1];
///     let loss = logits.cross_entropy(t.input("labels", gradloom::DType::I32, [8])).mean(..);
///     for (weight, gradient) in weights.iter().zip(grad(loss, &weights)) {
///         t.update(weight, weight - 0.1 * gradient);
///     }
/// })?;
/// # Ok::<(), gradloom::Error>(())
/// ```
#[track_caller]
pub fn grad<'t, G: Group<'t>>(loss: Value<'t>, wrt: G) -> G::Values {
    let t = loss.tracer;
    let sources = loss.tracer.members(&wrt);
    let gradients =
        t.attempt("grad", &[loss], || Ok(t.or_zeros(reached(loss, &sources)?, &sources)));
    t.shaped_like(&wrt, gradients)
}

/// The gradient with respect to each of `sources` that `loss` depends on.
pub(crate) fn reached<'t>(
    loss: Value<'t>,
    sources: &[Value<'t>],
) -> Result<Vec<Option<Expr<'t>>>, String> {
    require!(loss.ty().elements() == 1, "it is not a single number; reduce it, or use vjp");
    loss.tracer.check_floats(&[&[loss], sources].concat())?;
    loss.tracer.check_sources(sources, &[loss])?;
    Ok(autodiff::vjp(&[(loss.expr(), loss.expr().like(1.0))], &exprs(sources)))
}

/// Reverse mode: the gradient of `(y * cotangent).sum(..)` with respect to each of `wrt`, for a
/// fixed `cotangent`.
#[track_caller]
pub fn vjp<'t, G: Group<'t>>(y: Value<'t>, wrt: G, cotangent: Value<'t>) -> G::Values {
    let t = y.tracer;
    let sources = y.tracer.members(&wrt);
    let cotangents = t.attempt("vjp", &[y, cotangent], || {
        t.check_floats(&sources)?;
        let seeds = t.seeds(&[y], &[cotangent])?;
        t.check_sources(&sources, &[y])?;
        Ok(t.or_zeros(autodiff::vjp(&seeds, &exprs(&sources)), &sources))
    });
    t.shaped_like(&wrt, cotangents)
}

/// Forward mode: the derivative of `y` as each of `wrt` moves along its tangent.
#[track_caller]
pub fn jvp<'t, G: Group<'t>>(y: Value<'t>, wrt: G, tangents: G::Values) -> Value<'t> {
    let t = y.tracer;
    let sources = t.members(&wrt);
    let tangents = t.members(&tangents);
    t.op("jvp", &[y], || {
        t.check_floats(&[y])?;
        let seeds = t.seeds(&sources, &tangents)?;
        t.check_sources(&sources, &[y])?;
        Ok(t.or_zeros(autodiff::jvp(&seeds, &[y.expr()]), &[y])[0])
    })
}

/// The Hessian of the single number `loss` with respect to `wrt`, times `vectors`, without forming
/// the Hessian.
#[track_caller]
pub fn hvp<'t, G: Group<'t>>(loss: Value<'t>, wrt: G, vectors: G::Values) -> G::Values {
    let t = loss.tracer;
    let sources = t.members(&wrt);
    let vectors = t.members(&vectors);
    // Reverse mode twice, because it passes through both kinds of custom derivative.
    let products = t.attempt("hvp", &[loss], || {
        // Through a loop that would add its terms in another order, and a scan has its steps' bits.
        let loss = t.value(t.scans.unroll_behind(loss.expr()));
        let seeds = t.seeds(&grad(loss, &sources), &vectors)?;
        Ok(t.or_zeros(autodiff::vjp(&seeds, &exprs(&sources)), &sources))
    });
    t.shaped_like(&wrt, products)
}

/// The derivative of each element of `y` by each element of `x`: the axes of `y`, then those of
/// `x`.
///
/// It takes one batched backward pass with a row for each element of `y`.
/// `jacobian(grad(loss, x), x)` is the Hessian.
#[track_caller]
pub fn jacobian<'t>(y: Value<'t>, x: impl Group<'t, Values = Value<'t>>) -> Value<'t> {
    let t = y.tracer;
    let x = y.tracer.members(&x)[0];
    t.op("jacobian", &[y, x], || {
        Ok(t.vmap(basis(y), |row| vjp(y, x, row)).reshape([y.shape(), x.shape()].concat()))
    })
}

/// [`jacobian`] by forward mode, with a column for each element of `x`. It costs less when `x` is
/// smaller than `y`.
#[track_caller]
pub fn jacobian_forward<'t>(y: Value<'t>, x: impl Group<'t, Values = Value<'t>>) -> Value<'t> {
    let t = y.tracer;
    let x = y.tracer.members(&x)[0];
    t.op("jacobian_forward", &[y, x], || {
        let columns = t
            .vmap(basis(x), |column| jvp(y, x, column))
            .reshape([x.ty().elements(), y.ty().elements()]);
        Ok(columns.transpose(0, 1).reshape([y.shape(), x.shape()].concat()))
    })
}

/// Every tensor like `x` with a single one, along a new leading axis.
fn basis(x: Value<'_>) -> Value<'_> {
    let count = x.ty().elements();
    x.tracer.arange(count).one_hot(count).cast(x.dtype()).reshape([vec![count], x.shape()].concat())
}

impl Tracer {
    /// The number that `function` gives at `point`, and its gradient there.
    ///
    /// Unlike [`grad`], it leaves out any use of `point` that `function` captures instead of taking
    /// as its argument.
    #[track_caller]
    pub fn value_and_grad<'t, G: Group<'t>>(
        &'t self,
        point: G,
        function: impl FnOnce(G::Values) -> Value<'t>,
    ) -> (Value<'t>, G::Values) {
        let given = self.members(&point);
        let own = self.attempt("value_and_grad", &given, || {
            Ok(given.iter().map(|x| self.value(autodiff::alias(x.expr()))).collect::<Vec<_>>())
        });
        let value = function(self.shaped_like(&point, own.clone()));
        let gradients =
            self.attempt("value_and_grad", &[value], || Ok(grad(value, own.unwrap_or_default())));
        (value, self.shaped_like(&point, gradients))
    }

    pub(super) fn check_floats(&self, values: &[Value<'_>]) -> Result<(), String> {
        for value in values {
            require!(std::ptr::eq(value.tracer, self), "a value belongs to another trace");
            require!(value.dtype().is_float(), "{} has no derivative", value.ty());
        }
        Ok(())
    }

    fn check_sources(&self, sources: &[Value<'_>], results: &[Value<'_>]) -> Result<(), String> {
        let [sources, results] = [sources, results].map(exprs);
        self.scans.check_sources(&sources, &results)?;
        autodiff::check_sources(&sources, &results, &self.open_examples())
    }

    /// Each value with its direction, which must be of its type.
    fn seeds<'t>(
        &self,
        values: &[Value<'t>],
        directions: &[Value<'t>],
    ) -> Result<Vec<(Expr<'t>, Expr<'t>)>, String> {
        self.check_floats(&[values, directions].concat())?;
        require!(
            values.len() == directions.len(),
            "{} values have {} directions",
            values.len(),
            directions.len()
        );
        for (value, direction) in values.iter().zip(directions) {
            require!(
                value.ty() == direction.ty(),
                "the direction of {} is {}",
                value.ty(),
                direction.ty()
            );
        }
        Ok(exprs(values).into_iter().zip(exprs(directions)).collect())
    }

    fn or_zeros<'t>(
        &'t self,
        derivatives: Vec<Option<Expr<'t>>>,
        primals: &[Value<'t>],
    ) -> Vec<Value<'t>> {
        let or_zeros = |(derivative, primal): (Option<Expr<'t>>, &Value<'t>)| {
            derivative.unwrap_or_else(|| primal.expr().like(0.0))
        };
        derivatives
            .into_iter()
            .zip(primals)
            .map(or_zeros)
            .map(|derivative| self.value(derivative))
            .collect()
    }
}

pub(super) fn exprs<'t>(values: &[Value<'t>]) -> Vec<Expr<'t>> {
    values.iter().map(|value| value.expr()).collect()
}
