//! A shader of one's own as an op. `check` holds it to its definition, and finds a mistake in a copy.
//!
//! `cargo test --example own_kernel` compares the plan's shaders with their snapshot.

use gradloom::{
    Backend, DType::F32, Device, Graph, Numerics, Result, Tensor, Value, Wgsl, grad, trace,
};

const SOURCE: &str = include_str!("distances.wgsl");
const POINTS: [usize; 2] = [100, 3];
const CENTRES: [usize; 2] = [7, 3];

fn distances<'t>(source: &str, points: Value<'t>, centres: Value<'t>) -> Value<'t> {
    let ([rows, axes], [columns, _]) = (points.dims(), centres.dims());
    let shader = Wgsl::new("distances.wgsl", source, (rows * columns).div_ceil(64))
        .constant("POINTS", rows)
        .constant("CENTRES", columns)
        .constant("AXES", axes)
        .error(1e-6);
    points.tracer().wgsl(&shader, [points, centres], |[points, centres]| {
        let offsets = points.unsqueeze(1) - centres;
        (offsets * offsets).sum(-1)
    })
}

/// The loss of k-means, and its gradient, which comes from the definition.
fn k_means(source: &str) -> Result<Graph> {
    trace(|t| {
        let centres = t.input("centres", F32, CENTRES);
        let loss = distances(source, t.input("points", F32, POINTS), centres).min(1).mean(..);
        t.output("loss", loss);
        t.output("gradient", grad(loss, centres));
    })
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let device = Device::builder().backend(Backend::Gpu).open()?;
    let (points, centres) = (Tensor::normal(POINTS, 1.0, 0)?, Tensor::normal(CENTRES, 1.0, 1)?);
    let check = |source: &str| {
        let program = k_means(source)?.compile(&device, Numerics::default())?;
        program.check([("points", &points), ("centres", &centres)])
    };

    let right = check(SOURCE)?;
    println!("The shader:\n{right}\n");
    let wrong = check(&SOURCE.replace("axis = 0u", "axis = 1u"))?;
    println!("A copy that skips the first axis:\n{wrong}");
    if right.passed() && !wrong.passed() { Ok(()) } else { Err("only the copy should fail".into()) }
}

#[test]
fn shaders() {
    let plan =
        k_means(SOURCE).unwrap().plan(gradloom::Target::WebGpu, Numerics::default()).unwrap();
    insta::assert_snapshot!(plan.to_wgsl());
}
