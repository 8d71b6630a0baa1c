//! Values and gradients against those that `scripts/scientific_fixtures.py` stored.

use super::{DEVICES, run};
use crate::language::support::{numbers, tensor};
use gradloom::DType::{self, F32, F64};
use gradloom::Interpolation::{Cubic, Linear, Nearest};
use gradloom::fft::{fft, ifft, irfft, rfft};
use gradloom::files::read_tensors;
use gradloom::nn::{TransposedConvolution, Weights, loss};
use gradloom::{Conv, Grid, Numerics, Tensor, Value, grad, trace};
use std::collections::HashMap;
use std::sync::LazyLock;

static ANSWERS: LazyLock<HashMap<String, Tensor>> = LazyLock::new(|| {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/science/fixtures/answers.safetensors");
    read_tensors(file).unwrap().into_iter().collect()
});

/// What an error is a share of.
#[derive(Clone, Copy)]
enum Scale {
    /// The tensor's greatest element.
    Whole,
    /// The element, or one if that is more.
    Element,
    /// The element, unless it is subnormal.
    Relative,
}

/// The errors that a case may have. One that f32 cannot solve has none for that.
#[derive(Clone, Copy)]
struct Bounds {
    double: f64,
    single: Option<f64>,
    scale: Scale,
}

const WELL_CONDITIONED: Bounds = Bounds { double: 1e-12, single: Some(2e-4), scale: Scale::Whole };
const STABLE: Bounds = Bounds { double: 1e-14, single: Some(2e-6), scale: Scale::Whole };
/// Two stable methods differ by about the condition number times 1e-16.
const fn conditioned(condition: f64) -> Bounds {
    Bounds { double: condition * 1e-15, single: None, scale: Scale::Whole }
}

fn stored(name: &str, letter: char) -> Vec<Tensor> {
    (0..).map_while(|number| ANSWERS.get(&format!("{name}/{letter}{number}")).cloned()).collect()
}

#[track_caller]
fn agrees(name: &str, bounds: Bounds, function: impl for<'t> Fn(&[Value<'t>]) -> Vec<Value<'t>>) {
    let (operands, gradients) = (stored(name, 'x'), stored(name, 'd'));
    let expected = [stored(name, 'y'), gradients.clone()].concat();
    assert!(!expected.is_empty(), "there is no case {name}");
    let graph = |dtype: DType| {
        trace(|t| {
            let input =
                |(number, x): (usize, &Tensor)| t.input(&number.to_string(), dtype, x.shape());
            let xs = Vec::from_iter(operands.iter().enumerate().map(input));
            let mut outputs = function(&xs);
            if !gradients.is_empty() {
                let weighted = |y: &Value<'_>| {
                    let count = y.shape().iter().product::<usize>();
                    let weights = Vec::from_iter((0..count).map(|at| (at as f64).cos()));
                    tensor(&weights, &y.shape()).cast(dtype).unwrap()
                };
                let loss = outputs.iter().map(|y| (*y * &weighted(y)).sum(..)).reduce(|a, b| a + b);
                outputs.extend(grad(loss.unwrap(), xs));
            }
            outputs.iter().enumerate().for_each(|(number, &y)| t.output(&number.to_string(), y));
        })
    };
    let [reference, cpu, gpu, _] = &*DEVICES;
    let doubles = [reference, cpu].map(|device| (F64, device, bounds.double));
    let singles = bounds.single.map(|bound| [cpu, gpu].map(|device| (F32, device, bound)));
    for (dtype, device, bound) in doubles.into_iter().chain(singles.into_iter().flatten()) {
        let inputs = Vec::from_iter(operands.iter().map(|x| x.cast(dtype).unwrap()));
        let results = run(&graph(dtype).unwrap(), device, Numerics::default(), &inputs);
        let results =
            results.unwrap_or_else(|error| panic!("{name} in {dtype} on {device}: {error}"));
        assert_eq!(results.len(), expected.len(), "{name}");
        for (number, (result, wanted)) in results.iter().zip(&expected).enumerate() {
            assert_eq!(result.shape(), wanted.shape(), "{name}");
            let wanted = numbers(wanted);
            let greatest = wanted.iter().fold(0.0, |most, x| x.abs().max(most));
            for (at, (got, wanted)) in numbers(result).into_iter().zip(wanted).enumerate() {
                let allowed = match bounds.scale {
                    Scale::Whole => bound * greatest,
                    Scale::Element => bound * wanted.abs().max(1.0),
                    Scale::Relative => bound * wanted.abs() + 4.0 * dtype.least_normal(),
                };
                assert!(
                    (got - wanted).abs() <= allowed,
                    "{name} in {dtype} on {device}: output {number} at {at} is {got:e}, not {wanted:e}"
                );
            }
        }
    }
}

#[test]
fn cholesky_and_triangular_solves() {
    for (case, bounds) in [("batch", STABLE), ("blocked", STABLE), ("hilbert", conditioned(1.5e10))]
    {
        agrees(&format!("cholesky_{case}"), bounds, |x| vec![x[0].cholesky()]);
    }
    agrees("solve_lower", STABLE, |x| vec![x[0].solve_lower(x[1])]);
    agrees("solve_upper", STABLE, |x| vec![x[0].solve_upper(x[1])]);
    agrees("cholesky_solve", STABLE, |x| vec![x[0].cholesky_solve(x[1])]);
}

#[test]
fn general_solves_inverses_and_determinants() {
    let scaled = Bounds { double: 1e-12, single: None, scale: Scale::Relative };
    let cases = [
        ("broadcast", WELL_CONDITIONED),
        ("blocked", WELL_CONDITIONED),
        ("hilbert", conditioned(1.5e10)),
        ("scaled", scaled),
    ];
    for (case, bounds) in cases {
        agrees(&format!("solve_{case}"), bounds, |x| vec![x[0].solve(x[1])]);
    }
    agrees("inverse", WELL_CONDITIONED, |x| vec![x[0].inverse()]);
    for name in ["log_determinant", "log_determinant_blocked"] {
        agrees(name, WELL_CONDITIONED, |x| <[_; 2]>::from(x[0].log_determinant()).into());
    }
}

#[test]
fn qr_and_least_squares() {
    let well = WELL_CONDITIONED;
    for (case, bounds) in
        [("batch", well), ("wide", well), ("blocked", well), ("hilbert", conditioned(1.5e10))]
    {
        agrees(&format!("qr_{case}"), bounds, |x| <[_; 2]>::from(x[0].qr()).into());
    }
    // With a residual, the gradient feels more than the condition number, which is 6e5.
    for (case, bounds) in [("tall", well), ("wide", well), ("vandermonde", conditioned(1e7))] {
        agrees(&format!("least_squares_{case}"), bounds, |x| vec![x[0].least_squares(x[1])]);
    }
}

#[test]
fn eigenvalues_and_singular_values() {
    for name in ["eigh_batch", "eigh_large"] {
        agrees(name, WELL_CONDITIONED, |x| <[_; 2]>::from(x[0].eigh()).into());
    }
    for name in ["eigh_repeated", "eigh_identity"] {
        agrees(name, STABLE, |x| vec![x[0].eigh().0.log().sum(..)]);
    }
    // In f32 the two values come out equal, which leaves the vectors no derivative.
    agrees("eigh_top_of_repeated", Bounds { single: None, ..STABLE }, |x| {
        let (values, vectors) = x[0].eigh();
        vec![values.at(0, -1), vectors.at(1, -1)]
    });
    for name in ["svd_batch", "svd_wide", "svd_large"] {
        agrees(name, WELL_CONDITIONED, |x| <[_; 3]>::from(x[0].svd()).into());
    }
    agrees("svd_repeated", STABLE, |x| vec![x[0].svd().1.sum(..)]);
    agrees("svd_hilbert", STABLE, |x| vec![x[0].svd().1]);
}

#[test]
fn fourier_transforms() {
    for length in [1, 12, 97, 256, 263, 360] {
        agrees(&format!("fft_{length}"), STABLE, |x| fft([x[0], x[1]], [-1]).into());
    }
    for length in [7, 257, 1024] {
        agrees(&format!("rfft_{length}"), STABLE, |x| rfft(x[0], [-1]).into());
    }
    agrees("ifft_axes", STABLE, |x| ifft([x[0], x[1]], [0, 2]).into());
    agrees("rfft_axes", STABLE, |x| rfft(x[0], [2, 0]).into());
    for length in [8, 9] {
        agrees(&format!("irfft_{length}"), STABLE, |x| vec![irfft([x[0], x[1]], [1, 0], length)]);
    }
}

#[test]
fn special_functions() {
    let relative = Bounds { double: 4e-15, single: Some(2e-6), scale: Scale::Relative };
    agrees("atan2", relative, |x| vec![x[0].atan2(x[1])]);
    agrees("erfinv_near_one", Bounds { single: None, ..relative }, |x| vec![x[0].erfinv()]);
    // Their derivatives are exponentials of squares, which magnify a rounding by up to 700 and 80.
    let magnified = Bounds { double: 2e-13, single: Some(2e-5), ..relative };
    agrees("erfc", magnified, |x| vec![x[0].erfc()]);
    agrees("erfinv", magnified, |x| vec![x[0].erfinv()]);
    let near_zeros = Bounds { double: 2e-14, single: Some(4e-6), scale: Scale::Element };
    agrees("lgamma", near_zeros, |x| vec![x[0].lgamma()]);
    agrees("digamma", near_zeros, |x| vec![x[0].digamma()]);
}

#[test]
fn running_reductions_searches_and_segments() {
    agrees("cumprod", STABLE, |x| vec![x[0].cumprod(0)]);
    agrees("cummax", STABLE, |x| vec![x[0].cummax(1)]);
    agrees("log_cumsum_exp", WELL_CONDITIONED, |x| vec![x[0].log_cumsum_exp(-1)]);
    agrees("searchsorted", STABLE, |x| {
        vec![x[0].searchsorted(x[1]), x[0].searchsorted_right(x[1])]
    });
    agrees("segment_sum", STABLE, |x| vec![x[0].segment_sum(&tensor(&[3, 0, -1, 3, 1], &[5]), 5)]);
}

#[test]
fn sampling_from_a_grid() {
    for (mode, interpolation) in [("nearest", Nearest), ("bilinear", Linear), ("bicubic", Cubic)] {
        let zeros = Grid::new().interpolation(interpolation);
        for (outside, grid) in
            [("zeros", zeros), ("border", zeros.border()), ("reflection", zeros.reflect())]
        {
            for (corners, grid) in [grid, grid.align_corners()].into_iter().enumerate() {
                // The options differ in f64 too, and each graph takes a software GPU a second.
                let single =
                    WELL_CONDITIONED.single.filter(|_| corners == 0 && outside == "reflection");
                let name = format!("grid_{mode}_{outside}_{corners}");
                agrees(&name, Bounds { single, ..WELL_CONDITIONED }, |x| {
                    vec![x[0].grid_sample(x[1], grid)]
                });
            }
        }
    }
    agrees("grid_volume", STABLE, |x| vec![x[0].grid_sample(x[1], Grid::new())]);
}

#[test]
fn smoothed_and_soft_labels() {
    agrees("smoothed", STABLE, |x| {
        let labels = x[0].tracer().constant(&tensor(&[2, -100, 0, 4], &[4]));
        vec![loss::smoothed_cross_entropy(x[0], labels, 0.2)]
    });
    agrees("soft", STABLE, |x| vec![loss::soft_cross_entropy(x[0], x[1])]);
}

#[test]
fn the_transposed_convolution_layer_has_pytorchs_parameters() {
    let weights = Weights::seeded(0);
    let options = Conv::new().stride([2]).padding([1]).output_padding([1]).groups(2);
    let layer = TransposedConvolution::new(&weights, 4, 6, [3, 2], options).unwrap();
    let single = |x: &Tensor| x.cast(F32).unwrap();
    let operands = Vec::from_iter(stored("transposed_convolution", 'x').iter().map(single));
    for (name, value) in ["weight", "bias"].into_iter().zip(&operands[1..]) {
        let parameter = weights.get(name).unwrap();
        let greatest = numbers(&parameter.get().unwrap()).into_iter().fold(0.0, f64::max);
        assert!(greatest <= 18f64.sqrt().recip(), "a filter has 3 x 3 x 2 elements");
        parameter.set(value.clone()).unwrap();
    }
    let graph = trace(|t| t.output("y", layer.forward(t.input("x", F32, [1, 4, 3, 2])))).unwrap();
    let got = run(&graph, &DEVICES[1], Numerics::default(), &operands[..1]).unwrap();
    let wanted = numbers(&stored("transposed_convolution", 'y')[0]);
    crate::language::support::assert_close(&numbers(&got[0]), &wanted, 1e-5, "the layer");
}
