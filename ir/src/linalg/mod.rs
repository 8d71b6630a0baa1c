//! Dense linear algebra: a few opaque routines on batches of matrices, in f32 or f64.
//!
//! Each has one algorithm, which fixes Exact's bits and so must never change.
//!
//! | File | Holds |
//! |---|---|
//! | `blocks` | A wide factorisation or solve, as products and narrow *panels* |
//! | `panels` | The algorithms for those panels |
//! | `eigen`, `singular` | The two iterations, over the reflections and rotations of `orthogonal` |
//!
//! A routine's results are packed into one matrix. No routine fails: a bad matrix gives zeros,
//! infinities or NaNs, which the tensor language then asserts against.

mod blocks;
mod eigen;
mod orthogonal;
mod panels;
mod singular;

pub use blocks::Reflectors;
pub use panels::Real;

use crate::infer::require;
use crate::{Array, DType, Expr, Type};

/// A routine on `[.., m, n]` matrices with `m >= n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Linalg {
    /// `(a)`: the first `n` columns of the lower Cholesky factor of a matrix that begins with these.
    /// It reads nothing above the diagonal.
    Cholesky,
    /// `(a, b)`: `X` in `L X = B`, where `L` is the lower triangle of the square `a`.
    Solve,
    /// `(a)`: `P A = L U` with partial pivoting. `L` lies below the diagonal without its ones, and `U`
    /// on and above it. One more column has the row of `a` that each row came from.
    Lu,
    /// `(a)`: `A = Q R`. `R` lies on and above the diagonal, and below it the [`Reflectors`] whose
    /// product is `Q`. It expects columns of moderate size, and has no derivative.
    Householder,
    /// `(a)`: the eigenvectors as columns, and below them a row of the eigenvalues in ascending order.
    /// It reads only the lower triangle of the square `a`.
    Eigh,
    /// `(a)`: `A = U S V'`. `U` lies above `V`, and that above a row of the singular values in
    /// descending order.
    Svd,
}

impl Linalg {
    /// Every routine.
    pub const ALL: [Linalg; 6] = {
        use Linalg::*;
        [Cholesky, Solve, Lu, Householder, Eigh, Svd]
    };
    /// The partial sums of a dot in a Householder panel, unless it has fewer rows.
    pub const MOST_LANES: usize = 256;
    /// 2^-100. A Householder panel takes a column with a smaller sum of squares to be zero below its
    /// diagonal, as those squares have lost bits.
    pub const LEAST_SQUARES: f32 = f32::from_bits(27 << 23);

    /// The name in the text form.
    pub fn name(self) -> &'static str {
        match self {
            Linalg::Cholesky => "cholesky",
            Linalg::Solve => "solve_lower",
            Linalg::Lu => "lu",
            Linalg::Householder => "householder",
            Linalg::Eigh => "eigh",
            Linalg::Svd => "svd",
        }
    }

    /// The most columns of a panel, or `None` for an iteration, which is not cut into any.
    pub fn panel_width(self) -> Option<usize> {
        match self {
            // A thread of a GPU holds so many in registers.
            Linalg::Cholesky | Linalg::Solve => Some(64),
            // One workgroup has the whole panel, so more is left to the products.
            Linalg::Lu | Linalg::Householder => Some(32),
            Linalg::Eigh | Linalg::Svd => None,
        }
    }

    /// Whether its first operand is too wide for one panel.
    pub fn is_blocked(self, a: &Type) -> bool {
        self.panel_width().is_some_and(|width| sides(a)[1] > width)
    }

    pub(crate) fn infer(self, operands: &[&Type]) -> Result<Type, String> {
        let arity = 1 + usize::from(self == Linalg::Solve);
        require!(operands.len() == arity, "it does not take {} operands", operands.len());
        let a = operands[0];
        require!(matches!(a.dtype, DType::F32 | DType::F64), "it is not defined for {}", a.dtype);
        require!(a.rank() >= 2, "a matrix needs two axes");
        let [m, n] = sides(a);
        let (rows, columns) = (a.rank() - 2, a.rank() - 1);
        require!(m >= n, "the matrix has more columns than rows");
        require!(m == n || !matches!(self, Linalg::Solve | Linalg::Eigh), "it is not square");
        Ok(match self {
            Linalg::Cholesky | Linalg::Householder => a.clone(),
            Linalg::Solve => {
                let expected = a.with_length(columns, operands[1].shape.last().map_or(0, |&r| r));
                require!(*operands[1] == expected, "the right-hand sides must be {expected}");
                expected
            }
            Linalg::Lu => {
                require!(m <= 1 << f32::MANTISSA_DIGITS, "an f32 cannot number so many rows");
                a.with_length(columns, n + 1)
            }
            Linalg::Eigh => a.with_length(rows, n + 1),
            Linalg::Svd => a.with_length(rows, m + n + 1),
        })
    }

    /// The usual counts, from Golub and Van Loan's "Matrix Computations".
    pub(crate) fn flops(self, a: &Type, result: &Type) -> f64 {
        let for_each_element = match self {
            Linalg::Solve => sides(result)[1],
            Linalg::Cholesky | Linalg::Lu => sides(a)[1],
            Linalg::Householder => 2 * sides(a)[1],
            Linalg::Eigh => 9 * sides(a)[1],
            Linalg::Svd => 20 * sides(a)[1],
        };
        a.elements() as f64 * for_each_element as f64
    }

    /// The working memory, in elements, that [`Linalg::compute`] needs for a matrix of these sides.
    pub fn work_elements(self, [m, n]: [usize; 2]) -> usize {
        match self {
            Linalg::Cholesky => n * (n + panels::TILE),
            Linalg::Lu | Linalg::Householder => m * (n + 1),
            Linalg::Solve | Linalg::Eigh | Linalg::Svd => 0,
        }
    }

    /// The result for one matrix `a` of these `sides` that is not [blocked](Linalg::is_blocked).
    /// Only a solve reads `b`. It is inlined, to be compiled for its caller's instructions.
    #[inline(always)]
    pub fn compute<T: Real>(
        self,
        sides: [usize; 2],
        [a, b]: [&[T]; 2],
        work: &mut [T],
        result: &mut [T],
    ) {
        match self {
            Linalg::Cholesky => panels::cholesky(sides, a, work, result),
            Linalg::Solve => panels::solve(sides[0], a, b, result),
            Linalg::Lu => panels::lu(sides, a, work, result),
            Linalg::Householder => panels::householder(sides, a, work, result),
            Linalg::Eigh => eigen::decompose(sides[0], a, result),
            Linalg::Svd => singular::decompose(sides, a, result),
        }
        // Given a NaN that it can see, the compiler may keep the one that an instruction makes.
        let nan = std::hint::black_box(T::NAN);
        result.iter_mut().for_each(|x| *x = if x.to_f64().is_nan() { nan } else { *x });
    }

    /// The same for a batch, whose result has type `ty` and some elements.
    pub(crate) fn compute_all<T: Real>(self, args: &[Array], ty: Type) -> Array {
        let count = ty.around(ty.rank() - 2)[0];
        let sides = sides(args[0].ty());
        let mut work = vec![T::default(); self.work_elements(sides)];
        Array::build(ty, |results: &mut [T]| {
            let size = results.len() / count;
            for (number, result) in results.chunks_mut(size).enumerate() {
                let operands = [&args[0], &args[args.len() - 1]].map(|arg| {
                    let size = arg.ty().elements() / count;
                    &arg.view::<T>()[number * size..][..size]
                });
                self.compute(sides, operands, &mut work, result);
            }
        })
    }
}

fn sides(a: &Type) -> [usize; 2] {
    [a.shape[a.rank() - 2], a.shape[a.rank() - 1]]
}

impl<'b> Expr<'b> {
    /// The result of [`Linalg::Lu`] taken apart: `L` and `U` together, and a column of i32 rows.
    pub fn factors_and_order(self) -> (Expr<'b>, Expr<'b>) {
        let n = self.sides()[1] - 1;
        (self.columns(0..n), self.columns(n..n + 1).cast(DType::I32))
    }

    /// The rows that a column of i32s names.
    pub fn in_order(self, order: Expr<'b>) -> Expr<'b> {
        let shape = [vec![1; self.rank() - order.rank()], order.shape().to_vec()].concat();
        self.gather(self.rank() - 2, order.reshape(&shape))
    }
}
