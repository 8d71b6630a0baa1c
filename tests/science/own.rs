//! A user's own WGSL as an op.

use super::{DEVICES, run};
use crate::language::support::{numbers, vector};
use crate::training::assert_refused;
use gradloom::DType::F32;
use gradloom::{
    Backend, Device, Fault, Graph, Numerics, Result, Target, Tensor, Value, Wgsl, grad, trace,
};

/// It is not its definition, `x * x`, so a result shows which of the two has run.
const PLUS_ONE: &str = "\
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(4)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    y[id.x] = x[id.x] * x[id.x] + 1.0;
}";
const BY_SHADER: [f64; 4] = [2.0, 5.0, 10.0, 17.0];
const BY_DEFINITION: [f64; 4] = [1.0, 4.0, 9.0, 16.0];

fn shader(source: &str) -> Wgsl {
    Wgsl::new("square.wgsl", source, 1)
}

fn square<'t>(shader: &Wgsl, x: Value<'t>) -> Value<'t> {
    x.tracer().wgsl(shader, [x], |[x]| x * x)
}

fn graph(body: impl for<'t> FnOnce(Value<'t>) -> Value<'t>) -> Result<Graph> {
    trace(|t| t.output("y", body(t.input("x", F32, [4]))))
}

fn input() -> [Tensor; 1] {
    [vector(&[1.0f32, 2.0, 3.0, 4.0])]
}

fn result(graph: &Graph, device: &Device, numerics: Numerics) -> Vec<f64> {
    numbers(&run(graph, device, numerics, &input()).unwrap()[0])
}

#[test]
fn it_runs_on_a_gpu_that_its_posture_allows_and_otherwise_the_plan_says_why_not() {
    let [reference, cpu, gpu, webgpu] = &*DEVICES;
    let plain = graph(|x| square(&shader(PLUS_ONE), x)).unwrap();
    let rough = graph(|x| square(&shader(PLUS_ONE).error(1e-3), x)).unwrap();
    assert_eq!(result(&plain, webgpu, Numerics::default()), BY_SHADER);
    assert_eq!(result(&rough, gpu, Numerics::RELAXED), BY_SHADER);

    let large = graph(|x| square(&shader(&PLUS_ONE.replace("size(4)", "size(512)")), x)).unwrap();
    let in_halves =
        graph(|x| square(&shader(&format!("enable f16;\n{PLUS_ONE}\nvar<private> h: f16;")), x))
            .unwrap();
    let failing =
        Device::builder().allow_software().fault(Fault::Compilation(0)).threshold("gpu own", 0.0);
    let cases = [
        (&plain, reference, Numerics::default(), "the backend is reference"),
        (&plain, cpu, Numerics::default(), "the backend is cpu"),
        (&plain, gpu, Numerics::Exact, "the posture (exact) does not admit"),
        (&rough, gpu, Numerics::default(), "does not admit its error of 1e-3"),
        (
            &large,
            webgpu,
            Numerics::default(),
            "it needs 512 threads in a workgroup, and this GPU has 256",
        ),
        (&in_halves, webgpu, Numerics::default(), "it needs what this GPU lacks"),
        (&plain, &failing.open().unwrap(), Numerics::default(), "cannot compile"),
    ];
    for (graph, device, numerics, cause) in cases {
        assert_eq!(result(graph, device, numerics), BY_DEFINITION, "{cause}");
        let plan = device.plan(graph, numerics).unwrap().to_string();
        assert!(
            plan.contains("square.wgsl runs as its definition") && plan.contains(cause),
            "{plan}"
        );
    }
}

#[test]
fn it_takes_views_and_computed_operands_and_runs_in_loops() {
    let own = shader(PLUS_ONE);
    let on_gpu = |graph: Result<Graph>| result(&graph.unwrap(), &DEVICES[2], Numerics::default());
    assert_eq!(on_gpu(graph(|x| square(&own, x.flip(0) - 1.0) * 2.0)), [20.0, 10.0, 4.0, 2.0]);
    let twice = graph(|x| x.tracer().for_loop(2, x, (), |x, ()| (square(&own, x), ())).0);
    assert_eq!(on_gpu(twice), [5.0, 26.0, 101.0, 290.0]);
}

#[test]
fn derivatives_batches_files_and_exports_take_the_definition() {
    let own = shader(PLUS_ONE);
    let on_gpu = |graph: &Graph| result(graph, &DEVICES[2], Numerics::default());
    let curvature = graph(|x| grad(grad(square(&own, x).sum(..), x).sum(..), x)).unwrap();
    assert_eq!(on_gpu(&curvature), [2.0; 4]);
    let batched = graph(|x| x.tracer().vmap(x.unsqueeze(0), |x| square(&own, x))).unwrap();
    assert_eq!(on_gpu(&batched), BY_DEFINITION);

    let (plain, folder) = (graph(|x| square(&own, x)).unwrap(), tempfile::tempdir().unwrap());
    let path = folder.path().join("graph");
    plain.save(&path).unwrap();
    assert!(!std::fs::read_to_string(&path).unwrap().contains("binding"));
    assert_eq!(on_gpu(&Graph::load(&path).unwrap()), BY_DEFINITION);
    assert!(plain.to_stablehlo().unwrap().contains("stablehlo.multiply"));
}

#[test]
fn check_profile_and_snapshots_show_it() {
    let [x] = input();
    let graph = graph(|x| square(&shader(PLUS_ONE), x)).unwrap();
    let program = graph.compile(&DEVICES[2], Numerics::default()).unwrap();
    let check = program.check([("x", &x)]).unwrap();
    assert!(!check.passed() && check.to_string().contains("square.wgsl f32[4]"), "{check}");
    assert!(
        program.profile([("x", &x)]).unwrap().to_string().contains("square.wgsl f32[4] (gpu own)")
    );
    assert!(graph.plan(Target::WebGpu, Numerics::default()).unwrap().to_wgsl().contains(PLUS_ONE));
}

#[test]
fn check_says_that_it_has_not_seen_a_shader_that_does_not_run() {
    let [x] = input();
    let graph = graph(|x| square(&shader(PLUS_ONE), x)).unwrap();
    let check = graph.compile(&DEVICES[1], Numerics::default()).unwrap().check([("x", &x)]);
    assert!(check.unwrap().to_string().contains("not checked: square.wgsl"));
}

#[test]
fn a_whole_float_stays_a_float_and_an_empty_result_needs_no_workgroup() {
    let own = shader(&PLUS_ONE.replace("1.0", "2 * (ONE / 2)")).constant("ONE", 1.0);
    let halved = graph(|x| square(&own, x)).unwrap();
    assert_eq!(result(&halved, &DEVICES[2], Numerics::default()), BY_SHADER);
    let empty = graph(|x| square(&Wgsl::new("none", PLUS_ONE, 0), x.slice(0, ..0))).unwrap();
    assert!(result(&empty, &DEVICES[2], Numerics::default()).is_empty());
}

#[test]
fn a_position_out_of_range_reaches_no_other_memory() {
    let wild =
        PLUS_ONE.replace("+ 1.0;", "+ 1.0;\n    y[100000000u + id.x * 1000u] = y[200000000u];");
    let graph =
        graph(|x| x.tracer().concat(&[square(&shader(&wild), x).slice(0, ..3), x], 0)).unwrap();
    let device = Device::builder().backend(Backend::Gpu).open().unwrap();
    assert_eq!(result(&graph, &device, Numerics::default()), [2.0, 5.0, 10.0, 1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn a_mistake_points_into_the_source() {
    let cases = [
        ("+ 1.0", "+ one", "square.wgsl:6:35"),
        ("x[id.x] * x[id.x] + 1.0", "id.x", "square.wgsl:6:"),
        ("fn main", "fn other", "no `@compute` function called `main`"),
        ("binding(1)", "binding(2)", "square.wgsl:2:23: the op has only bindings 0 to 1"),
        (
            "read> x",
            "read_write> x",
            "square.wgsl:1:23: binding 0 is an operand, f32[4], so it must be",
        ),
        ("x: array<f32>", "x: array<f32, 4>", "of `array<f32>`"),
        ("+ 1.0", "+ f32(arrayLength(&x))", "give the length by `constant`"),
        (
            "@group(0) @binding(0) var<storage, read> x: array<f32>",
            "var<private> x: array<f32, 4>",
            "lacks binding 0",
        ),
    ];
    for (right, wrong, cause) in cases {
        let own = shader(&PLUS_ONE.replace(right, wrong)).constant("UNUSED", 1);
        assert_refused(graph(|x| square(&own, x)), cause);
    }
    let own = shader(PLUS_ONE);
    assert_refused(graph(|x| square(&own.clone().error(0.0), x)), "must be above zero");
    assert_refused(
        graph(|x| square(&own.clone().workgroups_y(1 << 16), x)),
        "1 to 65535 workgroups",
    );
    assert_refused(
        graph(|x| x.tracer().wgsl(&own, [x], |[x]| x.watch("x"))),
        "an assertion or a watch",
    );
    assert_refused(
        graph(|x| x.tracer().wgsl(&own, [x], |[x]| x.matmul(x.slice(0, 1..)))),
        "in the definition, matmul",
    );
}
