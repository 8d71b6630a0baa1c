//! Factorisations and solves, on the last two axes. Each asserts that its matrix allows it.

mod regularity;

use super::{Tracer, Value};
use crate::DType;
use gradloom_ir::{Expr, Linalg, Reflectors};

impl Tracer {
    /// The identity matrix of this `side`.
    #[track_caller]
    pub fn identity(&self, dtype: DType, side: usize) -> Value<'_> {
        self.op("identity", &[], || {
            let positions = self.arange(side);
            Ok(positions.unsqueeze(1).equal(positions).cast(dtype))
        })
    }
}

impl<'t> Value<'t> {
    /// The diagonal of each matrix, as the last axis.
    #[track_caller]
    pub fn diagonal(self) -> Value<'t> {
        self.tracer.op("diagonal", &[self], || {
            require!(self.rank() >= 2, "a matrix needs two axes");
            Ok(self.map_matrix(Expr::diagonal).squeeze(-2))
        })
    }

    /// The lower triangle `L` with `L L' = A`, where `A` is the mean of this and its transpose.
    ///
    /// A matrix that is not positive definite [fails the run](Tracer::assert).
    #[track_caller]
    pub fn cholesky(self) -> Value<'t> {
        self.tracer.op("cholesky", &[self], || {
            let a = self.squares()?;
            let factor = a.symmetrised().routine(Linalg::Cholesky);
            a.assert_positive_definite(factor);
            Ok(factor.cast(self.dtype()))
        })
    }

    /// `X` in `L X = B`, where `L` is this lower triangle. Nothing above the diagonal is read.
    ///
    /// `b` is `[.., n, k]`, or one vector. Leading axes broadcast. A zero on the diagonal
    /// [fails the run](Tracer::assert).
    #[track_caller]
    pub fn solve_lower(self, b: Value<'t>) -> Value<'t> {
        self.solve_triangular("solve_lower", b, |a, b| a.solve_lower(b))
    }

    /// The same for the upper triangle.
    #[track_caller]
    pub fn solve_upper(self, b: Value<'t>) -> Value<'t> {
        self.solve_triangular("solve_upper", b, |a, b| a.solve_upper(b))
    }

    /// `X` in `L L' X = B`, where `L` is this [Cholesky factor](Value::cholesky).
    #[track_caller]
    pub fn cholesky_solve(self, b: Value<'t>) -> Value<'t> {
        self.solve_triangular("cholesky_solve", b, |a, b| {
            a.transposed().solve_upper(a.solve_lower(b))
        })
    }

    /// `X` in `A X = B`, by elimination with partial pivoting.
    ///
    /// `b` is `[.., n, k]`, or one vector. Leading axes broadcast. A singular matrix
    /// [fails the run](Tracer::assert).
    #[track_caller]
    pub fn solve(self, b: Value<'t>) -> Value<'t> {
        self.tracer.op("solve", &[self, b], || {
            self.shares_dtype_with(b)?;
            self.squares()?.solving(b, |a, b| {
                let lu = a.lu("solve");
                // This rule costs two more solves, where a derivative of the factors costs products.
                let x = lu.solve_from_lu(b);
                x.with_jvp([a, lu, b], |x, [_, lu, _], [da, _, db]| {
                    lu.solve_from_lu(db - da.matmul(x))
                })
            })
        })
    }

    /// The inverse of each matrix. A singular one [fails the run](Tracer::assert).
    #[track_caller]
    pub fn inverse(self) -> Value<'t> {
        self.tracer.op("inverse", &[self], || {
            let a = self.squares()?;
            let identity = self.tracer.identity(a.dtype(), a.dim(-1)).broadcast(a.shape());
            let inverse = a.lu("inverse").solve_from_lu(identity);
            Ok(inverse.with_jvp([a], |y, _, [da]| -y.matmul(da).matmul(y)).cast(self.dtype()))
        })
    }

    /// The sign of each determinant, and the logarithm of its magnitude. A singular matrix
    /// [fails the run](Tracer::assert).
    #[track_caller]
    pub fn log_determinant(self) -> (Value<'t>, Value<'t>) {
        let [sign, logarithm] = self.op_with_results("log_determinant", || {
            let (factors, order) = self.squares()?.lu("log_determinant").parts_of_lu();
            let pivots = factors.diagonal();
            let sign = pivots.sign().product(-1).stop_gradient();
            Ok([order.is_odd_permutation().select(-sign, sign), pivots.abs().log().sum(-1)])
        });
        (sign, logarithm)
    }

    /// The determinant of each matrix, which may be singular.
    #[cfg(feature = "onnx")]
    #[track_caller]
    pub(crate) fn determinant(self) -> Value<'t> {
        self.tracer.op("determinant", &[self], || {
            let (factors, order) = self.squares()?.routine(Linalg::Lu).parts_of_lu();
            let pivots = factors.diagonal();
            // The pivots that follow a zero mean nothing.
            let product = pivots.equal(0.0).max(-1).select(0.0, pivots.product(-1));
            Ok(order.is_odd_permutation().select(-product, product).cast(self.dtype()))
        })
    }

    /// `Q` with orthonormal columns and the upper triangle `R` with `Q R = A`, for `[.., m, n]`
    /// matrices. `Q` has the lesser of `m` and `n` columns, and `R` no negative diagonal.
    ///
    /// A derivative needs that many independent columns. A matrix that is not finite
    /// [fails the run](Tracer::assert).
    #[track_caller]
    pub fn qr(self) -> (Value<'t>, Value<'t>) {
        let [q, r] = self.op_with_results("qr", || {
            let a = self.matrices()?.finite("qr");
            let (m, n) = (a.dim(-2), a.dim(-1));
            let (q, r) = a.slice(-1, ..m.min(n)).thin_qr();
            let rest = (n > m).then(|| q.transpose(-2, -1).matmul(a.slice(-1, m..)));
            Ok([q, rest.map_or(r, |rest| self.tracer.concat(&[r, rest], -1))])
        });
        (q, r)
    }

    /// The `X` that makes `A X - B` least, by [`qr`](Value::qr). With fewer rows than columns, it is
    /// the least solution.
    ///
    /// `b` is `[.., m, k]`, or one vector. Leading axes broadcast. A matrix without full rank
    /// [fails the run](Tracer::assert).
    #[track_caller]
    pub fn least_squares(self, b: Value<'t>) -> Value<'t> {
        self.tracer.op("least_squares", &[self, b], || {
            self.shares_dtype_with(b)?;
            self.matrices()?.finite("least_squares").solving(b, |a, b| {
                let is_tall = a.dim(-2) >= a.dim(-1);
                let (q, r) = if is_tall { a } else { a.transpose(-2, -1) }.thin_qr();
                r.assert_full_rank(q.dim(-2));
                match is_tall {
                    true => r.map_matrices(q.transpose(-2, -1).matmul(b), Expr::solve_upper),
                    false => q.matmul(r.transpose(-2, -1).map_matrices(b, Expr::solve_lower)),
                }
            })
        })
    }

    /// The eigenvalues in ascending order, and the eigenvectors as columns, of the mean of this and
    /// its transpose. Each vector's element of the greatest magnitude is positive.
    ///
    /// It runs on the host. Where two eigenvalues are equal, the vectors' derivative is not finite. A
    /// matrix that is not finite [fails the run](Tracer::assert).
    #[track_caller]
    pub fn eigh(self) -> (Value<'t>, Value<'t>) {
        let [values, vectors] = self.op_with_results("eigh", || {
            let a = self.squares()?.finite("eigh").symmetrised();
            let packed = a.routine(Linalg::Eigh);
            let vectors = packed.slice(-2, ..a.dim(-1));
            Ok([packed.spectrum("eigh", [a, vectors, vectors]), vectors])
        });
        (values, vectors)
    }

    /// `U`, the singular values in descending order, and `V'`, for `[.., m, n]` matrices. There are
    /// the lesser of `m` and `n` of each.
    ///
    /// It runs on the host. Where two singular values are equal or one is zero, the vectors' derivative
    /// is not finite. A matrix that is not finite [fails the run](Tracer::assert).
    #[track_caller]
    pub fn svd(self) -> (Value<'t>, Value<'t>, Value<'t>) {
        let [u, values, v] = self.op_with_results("svd", || {
            let given = self.matrices()?.finite("svd");
            let is_tall = given.dim(-2) >= given.dim(-1);
            let a = if is_tall { given } else { given.transpose(-2, -1) };
            let (m, n) = (a.dim(-2), a.dim(-1));
            let packed = a.routine(Linalg::Svd);
            let (u, v) = (packed.slice(-2, ..m), packed.slice(-2, m..m + n));
            let values = packed.spectrum("svd", [a, u, v]);
            let [u, v] = if is_tall { [u, v] } else { [v, u] };
            Ok([u, values, v.transpose(-2, -1)])
        });
        (u, values, v)
    }

    /// The last row of a decomposition of `a`. Its own rule divides by no gap, so it serves for
    /// repeated values too.
    fn spectrum(self, op: &str, [a, left, right]: [Value<'t>; 3]) -> Value<'t> {
        let values = self.at(-2, -1);
        self.tracer.assert(!values.is_nan(), values, &format!("{op}: a matrix did not converge"));
        values.with_jvp([a, left, right], |_, [_, left, right], [da, ..]| {
            (left * da.matmul(right)).sum(-2)
        })
    }

    /// `Q` and `R` of matrices with no fewer rows than columns.
    fn thin_qr(self) -> (Value<'t>, Value<'t>) {
        let (m, n) = (self.dim(-2), self.dim(-1));
        let fixed = self.stop_gradient();
        // This keeps a column's squares in range.
        let sizes = fixed.abs().max(super::Keep(-2)).maximum(self.dtype().least_normal());
        let packed = (fixed / sizes).routine(Linalg::Householder);
        let ones = self.tracer.full(self.dtype(), [], 1.0);
        let signs = packed.diagonal().less(0.0).select(-ones, ones);
        let q = packed.map_matrix(|packed| Reflectors::of(packed).basis()) * signs.unsqueeze(-2);
        let r = (packed.slice(-2, ..n) * signs.unsqueeze(-1) * sizes).map_matrix(Expr::upper);

        // One rule gives both tangents, as each needs both factors.
        let both = self.tracer.concat(&[q, r], -2).with_jvp([self], |both, _, [da]| {
            let (q, r) = (both.expr().rows(0..m), both.expr().rows(m..m + n));
            let unscaled = r.solve_upper_from_right(da.expr());
            let rotated = q.transposed().times(unscaled);
            let stretch = rotated.upper() + rotated.strictly_lower().transposed();
            both.tracer.value((unscaled - q.times(stretch)).above(&[stretch.times(r).upper()]))
        });
        (both.slice(-2, ..m), both.slice(-2, m..))
    }

    /// The packed factors, which are asserted to be those of a regular matrix.
    fn lu(self, op: &str) -> Value<'t> {
        let lu = self.routine(Linalg::Lu);
        self.assert_regular(op, lu);
        lu
    }

    fn parts_of_lu(self) -> (Value<'t>, Value<'t>) {
        let (factors, order) = self.expr().factors_and_order();
        (self.tracer.value(factors), self.tracer.value(order))
    }

    /// Whether this column of row numbers is an odd number of swaps from ascending.
    fn is_odd_permutation(self) -> Value<'t> {
        let is_inverted = self.less(self.transpose(-2, -1)).map_matrix(Expr::strictly_lower);
        // The count may wrap, which keeps its parity.
        (is_inverted.cast(DType::I32).sum([-2, -1]) & 1).equal(1)
    }

    fn solve_from_lu(self, b: Value<'t>) -> Value<'t> {
        self.map_matrices(b, |lu, b| {
            let (factors, order) = lu.factors_and_order();
            factors.solve_upper(factors.unit_lower().solve_lower(b.in_order(order)))
        })
    }

    #[track_caller]
    fn solve_triangular(
        self,
        name: &str,
        b: Value<'t>,
        solve: fn(Expr<'t>, Expr<'t>) -> Expr<'t>,
    ) -> Value<'t> {
        self.tracer.op(name, &[self, b], || {
            self.shares_dtype_with(b)?;
            let a = self.squares()?;
            let message = format!("{name}: a matrix is singular, by its diagonal");
            self.tracer.assert(a.diagonal().abs().greater(0.0), a.diagonal(), &message);
            a.solving(b, |a, b| a.map_matrices(b, solve))
        })
    }

    /// What `solve` makes of these matrices and right-hand sides, once `b` has every leading axis that
    /// they have, and perhaps more. The result has `b`'s dtype, and is a vector if `b` is.
    fn solving(
        self,
        b: Value<'t>,
        solve: impl FnOnce(Value<'t>, Value<'t>) -> Value<'t>,
    ) -> Result<Value<'t>, String> {
        require!(b.rank() > 0, "the right-hand side needs an axis");
        let columns = if b.rank() == 1 { b.unsqueeze(-1) } else { b }.widened()?;
        let rows = self.dim(-2);
        require!(
            columns.dim(-2) == rows,
            "the right-hand side must be [.., {rows}, k], or one vector of {rows}; a batch of vectors \
             needs `unsqueeze(-1)`"
        );
        let one_per_matrix = |x: Value<'t>| x.sum([-2, -1]);
        let batch = (one_per_matrix(self) + one_per_matrix(columns)).shape();
        let spread =
            |x: Value<'t>, batch: &[usize]| x.broadcast([batch, &[x.dim(-2), x.dim(-1)]].concat());
        let own = &batch[batch.len().saturating_sub(self.rank() - 2)..];
        let (a, columns) = (spread(self, own), spread(columns, &batch));
        require!(!self.tracer.has_failed(), "the leading axes do not broadcast");
        let x = solve(a, columns).cast(b.dtype());
        Ok(if b.rank() == 1 { x.squeeze(-1) } else { x })
    }

    /// Records an op with several results, which take this dtype.
    #[track_caller]
    fn op_with_results<const N: usize>(
        self,
        name: &str,
        build: impl FnOnce() -> Result<[Value<'t>; N], String>,
    ) -> [Value<'t>; N] {
        let results =
            self.tracer.attempt(name, &[self], || Ok(build()?.map(|y| y.cast(self.dtype()))));
        results.unwrap_or_else(|| [self.tracer.stand_in(); N])
    }

    /// This in f32 or f64, if it is a batch of matrices.
    fn matrices(self) -> Result<Value<'t>, String> {
        require!(self.rank() >= 2, "a matrix needs two axes");
        require!(self.dim(-2) > 0 && self.dim(-1) > 0, "the matrix has no elements");
        self.widened()
    }

    fn squares(self) -> Result<Value<'t>, String> {
        let a = self.matrices()?;
        require!(a.dim(-2) == a.dim(-1), "the matrix is not square");
        Ok(a)
    }

    fn shares_dtype_with(self, b: Value<'t>) -> Result<(), String> {
        require!(self.dtype() == b.dtype(), "the dtypes differ; cast one operand");
        Ok(())
    }

    fn finite(self, op: &str) -> Value<'t> {
        self.tracer.assert(self.is_finite(), self, &format!("{op}: a matrix is not finite"));
        self
    }

    fn symmetrised(self) -> Value<'t> {
        // A sum of the two could overflow.
        self * 0.5 + self.transpose(-2, -1) * 0.5
    }

    fn routine(self, op: Linalg) -> Value<'t> {
        self.map_matrix(|a| a.linalg(op))
    }

    /// What `change` builds from this batch of matrices.
    fn map_matrix(self, change: impl FnOnce(Expr<'t>) -> Expr<'t>) -> Value<'t> {
        self.map_matrices(self, |a, _| change(a))
    }

    /// What `build` makes of this batch and another. It is skipped after a mistake in the trace, when
    /// neither need have the axes of a matrix.
    fn map_matrices(
        self,
        other: Value<'t>,
        build: impl FnOnce(Expr<'t>, Expr<'t>) -> Expr<'t>,
    ) -> Value<'t> {
        self.tracer.op("linear algebra", &[self, other], || Ok(build(self.expr(), other.expr())))
    }
}
