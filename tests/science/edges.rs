//! Matrices that cannot be factored, operands at the ends of their range, mistakes, and random draws.

use super::{DEVICES, run};
use crate::language::support::{assert_close, exactly, numbers, tensor, vector};
use crate::training::assert_refused;
use gradloom::DType::{F16, F32, F64};
use gradloom::fft::{fft, ifft, irfft, rfft};
use gradloom::{Device, Error, Grid, Numerics, Tensor, Value, grad, trace};
use std::f64::consts::{FRAC_PI_2, FRAC_PI_4, PI};

const INFINITY: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

type Function = for<'t> fn(Value<'t>) -> Value<'t>;

fn on(device: &Device, x: &Tensor, function: Function) -> gradloom::Result<Vec<f64>> {
    let graph = trace(|t| t.output("y", function(t.input("x", x.dtype(), x.shape()))))?;
    Ok(numbers(&run(&graph, device, Numerics::default(), std::slice::from_ref(x))?[0]))
}

#[track_caller]
fn gives(x: &Tensor, function: Function, expected: &[f64]) {
    for (device, dtype) in DEVICES[..3].iter().zip([F64, F32, F32]) {
        let got = on(device, &x.cast(dtype).unwrap(), function).unwrap();
        assert_close(&got, expected, 2e-6, &format!("on {device}"));
    }
}

#[test]
fn a_matrix_that_cannot_be_factored_is_named_by_its_place_in_the_batch() {
    let identity = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0];
    // Elimination leaves a rounding error in its last pivot, and no zero.
    let singular = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9];
    let indefinite = [1.0, 2.0, 0.0, 2.0, 1.0, 0.0, 0.0, 0.0, 1.0];
    let mut with_nan = identity;
    with_nan[4] = NAN;
    let cases: [(Function, [f64; 9], &str, &str); 10] = [
        (|a| a.cholesky(), indefinite, "not positive definite", "[2, 1]"),
        (|a| a.cholesky(), with_nan, "not positive definite", "[2, 1]"),
        (|a| a.solve(a), singular, "solve: a matrix is singular", "[2, 2]"),
        (|a| a.inverse(), [0.0; 9], "inverse: a matrix is singular", "[2, 0]"),
        (|a| a.log_determinant().1, singular, "singular", "[2, 2]"),
        (|a| a.solve_upper(a), [0.0; 9], "singular, by its diagonal", "[2, 0]"),
        (|a| a.least_squares(a), singular, "full rank", "[2, 2]"),
        (|a| a.qr().1, with_nan, "qr: a matrix is not finite", "[2, 1, 1]"),
        (|a| a.eigh().0, with_nan, "eigh: a matrix is not finite", "[2, 1, 1]"),
        (|a| a.svd().1, with_nan, "svd: a matrix is not finite", "[2, 1, 1]"),
    ];
    for (function, bad, cause, place) in cases {
        let batch = tensor(&[identity, identity, bad, identity].concat(), &[4, 3, 3]);
        for (device, dtype) in DEVICES[..3].iter().zip([F64, F32, F32]) {
            let error = on(device, &batch.cast(dtype).unwrap(), function).unwrap_err();
            assert!(matches!(error, Error::Assertion { .. }), "{error}");
            let message = error.to_string();
            assert!(message.contains(cause) && message.contains(place), "{message} on {device}");
            assert!(message.contains("edges.rs"), "{message}");
        }
    }
}

#[test]
fn decompositions_take_matrices_without_full_rank_and_of_any_size() {
    let rank_one = Vec::from_iter((0..20).map(|at| f64::from((at / 4 - 2) * (at % 4))));
    for scale in [0.0, 1.0, 1e-200, 1e200] {
        let a = tensor(&Vec::from_iter(rank_one.iter().map(|x| x * scale)), &[5, 4]);
        let results = exactly([&a], |t, [a]| {
            let ((q, r), (u, values, vt)) = (a.qr(), a.svd());
            let square = a.slice(0, ..4) + a.slice(0, ..4).transpose(0, 1);
            let (eigenvalues, vectors) = square.eigh();
            let size = if scale == 0.0 { 1.0 } else { scale };
            let restored = [
                q.matmul(r) - a,
                (u * values).matmul(vt) - a,
                (vectors * eigenvalues).linear(vectors) - square,
            ];
            let gram =
                [q, u, vt, vectors].map(|x| x.transpose(0, 1).matmul(x) - t.identity(F64, 4));
            [t.concat(&restored, 0) / size, t.concat(&gram, 0)]
        });
        for residual in results.iter().map(numbers) {
            assert_close(&residual, &vec![0.0; residual.len()], 2e-14, &format!("at {scale}"));
        }
    }
}

#[test]
fn the_vectors_of_equal_values_have_no_finite_derivative() {
    let identity = tensor(&[1.0, 0.0, 0.0, 1.0], &[2, 2]);
    let slopes = exactly([&identity], |_, [a]| {
        let ((values, vectors), (u, _, vt)) = (a.eigh(), a.svd());
        let logarithm = (vectors * values.log()).linear(vectors);
        [vectors, logarithm, u.matmul(vt)].map(|y| grad(y.sum(..), a))
    });
    for slopes in slopes.iter().map(numbers) {
        assert!(slopes.iter().all(|slope| !slope.is_finite()), "{slopes:?}");
    }
}

#[test]
fn a_singular_matrix_whose_pivots_look_sound_is_found_by_its_condition_number() {
    const COUNT: usize = 200;
    let factor = |shape, seed| Tensor::integers(shape, -3..4, seed).unwrap().cast(F32).unwrap();
    let [products] =
        exactly([&factor([COUNT, 6, 5], 1), &factor([COUNT, 5, 6], 2)], |_, [a, b]| [a.matmul(b)]);
    let functions: [Function; 2] = [|a| a.inverse(), |a| a.least_squares(a)];
    for function in functions {
        let graph = trace(|t| t.output("y", function(t.input("x", F32, [6, 6])))).unwrap();
        let program = graph.compile(&DEVICES[1], Numerics::Exact).unwrap();
        let error = |matrix: &[f64]| {
            let matrix = tensor(matrix, &[6, 6]).cast(F32).unwrap();
            program.run([("x", &matrix)]).err().map(|error| error.to_string())
        };
        let errors = Vec::from_iter(numbers(&products).chunks(36).filter_map(error));
        assert!(errors.len() >= COUNT - 2, "only {} were refused", errors.len());
        assert!(errors.iter().any(|error| error.contains("by its condition number")));
    }
    let badly_scaled = tensor(&[1.0, 1e-30, 1e10, 2e-20], &[2, 2]);
    gives(&badly_scaled, |a| a.inverse().at(0, 0).at(0, 0), &[2.0]);
}

#[test]
fn special_functions_have_their_limits() {
    let x = vector(&[0.0, -0.0, 1.0, 2.0, -1.0, INFINITY, -INFINITY, NAN]);
    gives(&x, |x| x.lgamma(), &[INFINITY, INFINITY, 0.0, 0.0, INFINITY, INFINITY, INFINITY, NAN]);
    let [one, two] = [-0.577_215_664_9, 0.422_784_335_1];
    gives(&x, |x| x.digamma().abs(), &[INFINITY, INFINITY, -one, two, NAN, INFINITY, NAN, NAN]);
    gives(
        &x,
        |x| x.erfc(),
        &[1.0, 1.0, 0.157_299_207, 0.004_677_735, 1.842_700_793, 0.0, 2.0, NAN],
    );
    gives(&x, |x| x.erfinv(), &[0.0, 0.0, INFINITY, NAN, -INFINITY, NAN, NAN, NAN]);
    let points =
        [0.0, 0.0, 0.0, -0.0, -0.0, -1.0, 1.0, 0.0, INFINITY, INFINITY, -1.0, -INFINITY, NAN, 1.0];
    let angles = [0.0, PI, -PI, FRAC_PI_2, FRAC_PI_4, -PI, NAN];
    gives(&tensor(&points, &[7, 2]), |p| p.at(1, 0).atan2(p.at(1, 1)), &angles);
}

#[test]
fn running_reductions_pass_on_what_is_not_finite() {
    let x = vector(&[-INFINITY, -INFINITY, 0.0, 0.0, INFINITY, NAN, 1.0]);
    gives(&x, |x| x.log_cumsum_exp(0), &[-INFINITY, -INFINITY, 0.0, 2f64.ln(), INFINITY, NAN, NAN]);
    gives(&x, |x| x.cummax(0), &[-INFINITY, -INFINITY, 0.0, 0.0, INFINITY, NAN, NAN]);
    let masked = vector(&[-INFINITY, -INFINITY, 0.0, 0.0]);
    gives(&masked, |x| grad(x.log_cumsum_exp(0).at(0, -1), x), &[0.0, 0.0, 0.5, 0.5]);
    gives(&vector::<f64>(&[]), |x| x.cumprod(0), &[]);
    gives(&vector(&[1.0, 2.0, NAN]), |x| x.searchsorted(x + 0.5), &[1.0, 2.0, 2.0]);
}

#[test]
fn long_and_half_precision_transforms_are_undone_by_their_inverses() {
    // These are too long for one kernel, a product of primes, and a power of two times an odd number.
    for length in [1 << 17, 67 * 71, 3 << 10] {
        let x = Tensor::normal([2, length], 1.0, 0).unwrap();
        for device in &DEVICES[1..3] {
            let errors = on(device, &x, |x| {
                let [real, imaginary] = ifft(fft([x, x * 2.0], [1]), [1]);
                let again = irfft(rfft(x, [1]), [1], x.dim(1));
                ((real - x).abs() + (imaginary - x * 2.0).abs() + (again - x).abs()).max(..)
            });
            assert_close(&errors.unwrap(), &[0.0], 3e-5, &format!("{length} on {device}"));
        }
    }
    let half = tensor(&[1.0, 2.0, 3.0, 4.0], &[4]).cast(F16).unwrap();
    assert_eq!(on(&DEVICES[2], &half, |x| rfft(x, [0])[0]).unwrap(), [10.0, -2.0, -2.0]);
}

#[test]
fn bad_ids_orders_and_logits_fail_the_run() {
    let x = vector(&[1.0f32, 3.0, 2.0]);
    let device = &DEVICES[1];
    assert_refused(
        on(device, &x, |x| x.searchsorted(2.0)),
        "does not ascend after this element: found 3",
    );
    assert_refused(on(device, &x, |x| x.segment_sum(&vector(&[0, 2, 1]), 2)), "past the last of 2");
    let draw: Function =
        |x| x.tracer().constant(&vector(&[1u32, 2])).random_categorical(x / 0.0 * -1.0);
    assert_refused(on(device, &x, draw), "gives no probabilities");
}

#[test]
fn mistakes_name_the_op_and_the_cause() {
    let cases: [(&[usize], Function, &str); 14] = [
        (&[3], |x| x.cholesky(), "cholesky of f32[3]: a matrix needs two axes"),
        (&[3, 4], |x| x.inverse(), "not square"),
        (&[0, 0], |x| x.eigh().0, "no elements"),
        (&[3, 3], |x| x.cast(gradloom::DType::I32).qr().0, "not defined for i32"),
        (&[3, 3], |x| x.solve(x.slice(0, ..2)), "must be [.., 3, k], or one vector of 3"),
        (&[3, 3], |x| x.solve(x.cast(F64)), "the dtypes differ"),
        (&[3, 3], |x| x.solve(x.cast(F16)), "the dtypes differ"),
        (&[4, 1], |x| irfft([x, x], [1], 0), "the length is zero"),
        (&[3, 2, 2], |x| x.solve_lower(x.slice(0, ..2)), "do not broadcast"),
        (&[4, 5], |x| fft([x, x], [1, -1])[0], "an axis is named twice"),
        (&[4, 5], |x| fft([x, x.at(0, 0)], [1])[0], "the two parts differ"),
        (&[4, 5], |x| irfft([x, x], [1], 10), "5 frequencies come from a length of 8 or 9, not 10"),
        (&[4, 0], |x| rfft(x, [1])[0], "an axis is empty"),
        (&[1, 1, 3, 3], |x| x.grid_sample(x, Grid::new()), "the places must be [1, .., 2]"),
    ];
    for (shape, function, cause) in cases {
        assert_refused(trace(|t| t.output("y", function(t.input("x", F32, shape)))), cause);
    }
    let graph = trace(|t| t.output("y", t.input("x", F32, [3, 3]).inverse())).unwrap();
    assert_refused(graph.to_stablehlo(), "lu has no form in StableHLO");
}

#[test]
fn categorical_draws_follow_their_logits() {
    const DRAWS: usize = 20_000;
    let logits = vector(&[1000.0f32, f32::NEG_INFINITY, 1000.0 + 3f32.ln(), 0.0]);
    for device in &DEVICES[1..3] {
        let shares = on(device, &logits, |logits| {
            let key = logits.tracer().constant(&vector(&[7u32, 1]));
            key.random_categorical(logits.broadcast([DRAWS, 4])).one_hot(4).cast(F32).mean(0)
        });
        let shares = shares.unwrap();
        // That is four standard deviations.
        assert_close(&shares, &[0.25, 0.0, 0.75, 0.0], 0.0125, "the shares");
        assert_eq!([shares[1], shares[3]], [0.0; 2]);
    }
}

#[test]
fn permutations_are_even_and_the_same_on_every_backend() {
    let keys =
        Tensor::integers([6000, 2], 0..i32::MAX, 0).unwrap().cast(gradloom::DType::U32).unwrap();
    let draw: Function = |keys| keys.tracer().vmap(keys, |key| key.random_permutation(3));
    let [first, others @ ..] = [0, 1, 2].map(|device| on(&DEVICES[device], &keys, draw).unwrap());
    assert!(others.iter().all(|other| *other == first));
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let count = first.chunks(3).filter(|own| **own == order.map(f64::from)).count();
        assert!((880..1120).contains(&count), "{order:?} came {count} times");
    }
}
