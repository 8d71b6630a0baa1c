//! Recovers a simulation's parameter from where it ends, by differentiating through 100,000 steps
//! and through a conjugate-gradient solve.
//!
//! A chain of masses hangs between two walls. A load bends it into the shape that solves `K u = f`.
//! It is then let go, and swings with friction. The springs' stiffness sets both the shape and the
//! swing, and the fit finds it from the last positions alone.

#[path = "support/progress.rs"]
mod progress;

use gradloom::{DType::F32, Device, Numerics, Steps, Tensor, Value, grad, trace};
use progress::Progress;
use progress::plot::{self, Chart, numbered};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const MASSES: usize = 16;
const STEPS: usize = 100_000;
/// The steps together last about a sixth of the slowest swing, so the loss has one minimum.
const TIME_STEP: f64 = 5e-5;
const FRICTION: f64 = 0.05;
const TRUE_STIFFNESS: f32 = 1.5;
const FIRST_GUESS: f32 = 1.0;
const ROUNDS: usize = 8;
const PLOT: &str = "target/simulation/fit.svg";

/// `K u`: the force with which the springs resist the displacements `u`.
fn resistance<'t>(u: Value<'t>, stiffness: Value<'t>) -> Value<'t> {
    let walled = u.pad(0, 1, 1, 0.0);
    stiffness * (2.0 * u - walled.slice(0, ..MASSES) - walled.slice(0, 2..))
}

/// The displacements at which the springs carry `load`, by conjugate gradients.
fn at_rest<'t>(load: Value<'t>, stiffness: Value<'t>) -> Value<'t> {
    let dot = |a: Value<'t>, b: Value<'t>| (a * b).sum(..);
    let is_far =
        |[_, residual, _]: [Value<'t>; 3]| dot(residual, residual).greater(1e-10 * dot(load, load));
    let improve = |[u, residual, direction]: [Value<'t>; 3]| {
        let force = resistance(direction, stiffness);
        let length = dot(residual, residual) / dot(direction, force);
        let next = residual - length * force;
        let turn = dot(next, next) / dot(residual, residual);
        [u + length * direction, next, next + turn * direction]
    };
    // Without rounding, the method ends within as many steps as there are unknowns.
    load.tracer().while_loop(Some(2 * MASSES), [load * 0.0, load, load], is_far, improve)[0]
}

/// Where the masses are after all the steps.
fn simulate(stiffness: Value<'_>) -> Value<'_> {
    let t = stiffness.tracer();
    let start = at_rest(t.arange(MASSES).cast(F32) * 0.01, stiffness);
    let steps = Steps::new(STEPS).checkpointed();
    // In f32, rounding a position would lose much of what one step adds, so the swing is in f64.
    let [start, stiffness] = [start, stiffness].map(|x| x.cast(gradloom::DType::F64));
    let ([last, _], ()) = t.for_loop(steps, [start, start * 0.0], (), |[u, speed], ()| {
        let speed = speed - TIME_STEP * (resistance(u, stiffness) + FRICTION * speed);
        ([u + TIME_STEP * speed, speed], ())
    });
    last.cast(F32)
}

fn main() -> Result<()> {
    let graph = trace(|t| {
        let stiffness = t.input("stiffness", F32, []);
        let last = simulate(stiffness);
        let miss = last - t.input("observed", F32, [MASSES]);
        let loss = (miss * miss).sum(..);
        t.output("last", last);
        t.output("loss", loss);
        t.output("slope", grad(loss, stiffness));
    })?;
    let program = graph.compile(&Device::auto()?, Numerics::default())?;
    let run = |stiffness: f32, observed: &Tensor| {
        program.run([("stiffness", &Tensor::scalar(stiffness)), ("observed", observed)])
    };
    let observed = run(TRUE_STIFFNESS, &Tensor::full(F32, [MASSES], 0.0)?)?.get("last")?.clone();

    let mut stiffness = FIRST_GUESS;
    let mut estimates = vec![stiffness];
    let mut progress = Progress::new("target/simulation", 0, ROUNDS)?;
    for _ in 0..ROUNDS {
        let outputs = run(stiffness, &observed)?;
        let (loss, slope): (f32, f32) = (outputs.scalar("loss")?, outputs.scalar("slope")?);
        progress.record(loss);
        // Newton's step toward the zero of the loss's square root, which is the distance.
        if slope != 0.0 {
            stiffness -= 2.0 * loss / slope;
        }
        estimates.push(stiffness);
    }
    progress.finish()?;

    let ends = |stiffness| -> Result<_> {
        Ok(numbered(1, &run(stiffness, &observed)?.get("last")?.to_vec()?))
    };
    let fit = Chart::new("Last displacement", "mass")
        .line("fitted", ends(stiffness)?)
        .line("first guess", ends(FIRST_GUESS)?)
        .dots("observed", numbered(1, &observed.to_vec()?));
    let search = Chart::new("Stiffness", "round")
        .line("estimate", numbered(0, &estimates))
        .dots("true", numbered(0, &[TRUE_STIFFNESS; ROUNDS + 1]));
    plot::save(PLOT, &[fit, search])?;
    println!("the fit is plotted in {PLOT}");
    println!("the stiffness is {stiffness:.5}, and that of the observed chain {TRUE_STIFFNESS}");
    let is_found = (stiffness - TRUE_STIFFNESS).abs() < 1e-3;
    if is_found { Ok(()) } else { Err("they differ by more than 0.001".into()) }
}
