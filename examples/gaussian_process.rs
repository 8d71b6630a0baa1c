//! Fits a Gaussian process to noisy samples of a curve, by gradient descent on the marginal likelihood,
//! and plots what it then predicts.

#[path = "support/plot.rs"]
mod plot;

use gradloom::nn::{Init, Weights};
use gradloom::optim::{Optimiser, Schedule};
use gradloom::{DType::F32, Device, Numerics, Tensor, Value, trace};
use plot::Chart;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SAMPLES: usize = 150;
const PREDICTIONS: usize = 200;
const NOISE: f32 = 0.2;
const STEPS: usize = 150;
const PLOT: &str = "target/gaussian_process.svg";

/// The squared-exponential covariance between two sets of points.
fn covariance<'t>(x: Value<'t>, y: Value<'t>, scale: Value<'t>, length: Value<'t>) -> Value<'t> {
    let distance = (x.unsqueeze(1) - y) / length;
    scale * scale * (-0.5 * distance * distance).exp()
}

fn main() -> Result<()> {
    let xs: Vec<f32> = Tensor::uniform([SAMPLES], -4.0..4.0, 0)?.to_vec()?;
    let errors: Vec<f32> = Tensor::normal([SAMPLES], NOISE, 1)?.to_vec()?;
    let ys =
        Vec::from_iter(xs.iter().zip(errors).map(|(x, error)| (2.0 * x).sin() + x / 3.0 + error));
    let (x, y) = (Tensor::new(&xs, [SAMPLES])?, Tensor::new(&ys, [SAMPLES])?);

    let weights = Weights::seeded(0);
    let logarithms = weights.parameter("logarithms", [3], Init::Constant(0.0))?;
    let optimiser = Optimiser::adam(Schedule::cosine(0.1, 0.0, STEPS)).build(&weights)?;
    let step = trace(|t| {
        let (x, y) = (t.constant(&x), t.constant(&y));
        let [scale, length, noise] = t.parameter(&logarithms).exp().split(0);
        let factor =
            (covariance(x, x, scale, length) + noise * noise * t.identity(F32, SAMPLES)).cholesky();
        let whitened = factor.solve_lower(y);
        optimiser.minimise(0.5 * (whitened * whitened).sum(..) + factor.diagonal().log().sum(..));

        let grid = t.arange(PREDICTIONS).cast(F32) * (12.0 / PREDICTIONS as f64) - 6.0;
        let reach = factor.solve_lower(covariance(x, grid, scale, length));
        t.output("grid", grid);
        t.output("mean", whitened.matmul(reach));
        t.output("deviation", (scale * scale - (reach * reach).sum(0)).relu().sqrt());
        t.output("noise", noise.squeeze(0));
    })?;
    let program = step.compile(&Device::auto()?, Numerics::default())?;
    (1..STEPS).try_for_each(|_| program.run([]).map(drop))?;
    let fit = program.run([])?;

    let read = |name| fit.get(name)?.to_vec::<f32>();
    let (grid, mean, deviation) = (read("grid")?, read("mean")?, read("deviation")?);
    let curve =
        |by: f32| (0..PREDICTIONS).map(|at| (grid[at], mean[at] + by * deviation[at])).collect();
    let chart = Chart::new("A Gaussian process", "x")
        .line("mean", curve(0.0))
        .line("two deviations above", curve(2.0))
        .dots("samples", xs.into_iter().zip(ys).collect())
        .line("two deviations below", curve(-2.0));
    std::fs::create_dir_all("target")?;
    plot::save(PLOT, &[chart])?;

    let noise: f32 = fit.scalar("noise")?;
    println!(
        "the fit is plotted in {PLOT}\nthe noise is {noise:.3}, and that of the samples {NOISE}"
    );
    if (noise - NOISE).abs() < 0.03 { Ok(()) } else { Err("they differ by more than 0.03".into()) }
}
