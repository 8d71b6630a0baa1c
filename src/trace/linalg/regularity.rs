//! Asserting that a factored matrix can be told from a singular one.
//!
//! A pivot that has cancelled is proof, and names a row. But earlier roundings can grow into a pivot that
//! looks sound. So one solve also estimates the condition number, in a form that the scales of the rows
//! and the columns do not change.

use crate::Value;
use crate::trace::Keep;
use gradloom_ir::Expr;

/// A pivot within so many roundings of the terms that cancelled in it cannot be told from zero.
const ROUNDINGS: f64 = 2.0;

/// The share by which one rounding of a matrix may move a solution. Beyond it, hardly a digit is right.
/// About one in 200 singular matrices of small integers stays under it.
const MOST_DRIFT: f64 = 0.05;

impl<'t> Value<'t> {
    /// Asserts that this has a Cholesky `factor`.
    pub(super) fn assert_positive_definite(self, factor: Value<'t>) {
        let roots = factor.diagonal();
        let is_positive = (roots * roots).greater(self.diagonal() * self.rounding_share());
        let message = "cholesky: a matrix is not positive definite, by the root of its pivot";
        self.tracer.assert(is_positive & roots.is_finite(), roots, message);
    }

    /// Asserts that this is regular, given its packed `lu`.
    pub(super) fn assert_regular(self, op: &str, lu: Value<'t>) {
        let (factors, _) = lu.parts_of_lu();
        let terms = factors.map_matrix(Expr::strictly_lower)
            * factors.transpose(-2, -1).map_matrix(Expr::strictly_lower);
        let pivots = factors.diagonal();
        let stands_out = pivots.abs().greater(terms.abs().sum(-1) * self.rounding_share());
        let message = format!("{op}: a matrix is singular or not finite, by its pivot");
        self.tracer.assert(stands_out & pivots.is_finite(), pivots, &message);

        let sizes = self.stop_gradient().abs();
        let row_sizes = (sizes / sizes.max(Keep(-2))).sum(Keep(-1));
        let solution = lu.stop_gradient().solve_from_lu(row_sizes * self.probe());
        let condition = (sizes.matmul(solution.abs()) / row_sizes).max([-2, -1]);
        condition.assert_well_conditioned(&format!("{op}: a matrix is singular"));
    }

    /// Asserts that the matrix of so many `rows` whose `R` this is has independent columns.
    pub(super) fn assert_full_rank(self, rows: usize) {
        let fault = "least_squares: a matrix does not have full rank";
        let r = self.stop_gradient();
        let column_sizes = r.abs().sum(-2);
        // The roundings of a column's elements add up as a random walk does.
        let rounding = column_sizes * (r.rounding_share() * (rows as f64).sqrt());
        let stands_out = r.diagonal().greater(rounding);
        self.tracer.assert(stands_out, r.diagonal(), &format!("{fault}, by its pivot"));

        let probe = r.probe().broadcast(column_sizes.unsqueeze(-1).shape());
        let solution = r.map_matrices(probe, Expr::solve_upper).squeeze(-1);
        (solution.abs() * column_sizes).max(-1).assert_well_conditioned(fault);
    }

    /// Asserts that these condition numbers leave a solution some digits.
    fn assert_well_conditioned(self, fault: &str) {
        let dtype = self.dtype();
        let message = format!("{fault} as far as {dtype} can tell, by its condition number");
        self.tracer.assert(self.less(MOST_DRIFT / dtype.epsilon()), self, &message);
    }

    /// A column for this matrix, of either sign and of sizes from a half to one. It follows the golden
    /// ratio, so that no pattern in a matrix is likely to cancel it.
    fn probe(self) -> Value<'t> {
        let golden = (5f64.sqrt() - 1.0) / 2.0;
        let steps = (self.tracer.arange(self.dim(-1)) + 1).cast(self.dtype()) * golden;
        let centred = steps - steps.floor() - 0.5;
        centred.less(0.0).select(centred - 0.5, centred + 0.5).unsqueeze(-1)
    }

    /// The share of a sum's terms that may be left of it by rounding alone.
    fn rounding_share(self) -> f64 {
        ROUNDINGS * self.dtype().epsilon()
    }
}
