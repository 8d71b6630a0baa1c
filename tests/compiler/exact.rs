//! What Exact lets a GPU do, and where a posture applies.

use super::{function, gpu, gpus, is_on_gpu, links, named, normal, reason};
use gradloom::DType::{BF16, Bool, F16, F32, I8, I32, I64, U8, U32};
use gradloom::{Combine, Device, Graph, Numerics, Plan, Tensor, Value, grad, trace};
use std::sync::Arc;

/// Asserts that the GPU computes all of `graph`, with the reference's bytes on each set of inputs.
#[track_caller]
pub(super) fn assert_exact_on_gpu(
    graph: &Graph,
    device: &Device,
    cases: &[Vec<Tensor>],
) -> Arc<Plan> {
    let programs = [device, &Device::reference()]
        .map(|device| graph.compile(device, Numerics::Exact).unwrap());
    let plan = programs[0].plan();
    assert!(!is_on_gpu(&plan).contains(&false), "{plan}");
    for (case, inputs) in cases.iter().enumerate() {
        let [got, expected] = programs.each_ref().map(|own| own.run(named(graph, inputs)).unwrap());
        for ((name, got), (_, expected)) in got.iter().zip(expected.iter()) {
            let [got, expected] = [got, expected].map(|tensor| tensor.to_bytes().unwrap());
            let differs = got.iter().zip(&expected).position(|(own, others)| own != others);
            assert_eq!(differs, None, "a byte of {name} differs in case {case} of\n{plan}");
        }
    }
    plan
}

#[test]
fn exact_gives_floats_to_the_exact_links() {
    let graph = function([&[64, 64]], |[x]| (-x.matmul(x).softmax(-1).sum(0)).cast(F16));
    let plan = assert_exact_on_gpu(&graph, &gpu().open().unwrap(), &[normal(&graph)]);
    assert_eq!(links(&plan), ["gpu exact tiles", "gpu exact rows", "gpu exact reduce"]);
    assert_eq!(reason(&plan, "gpu tiles"), "the posture (exact) does not admit its error of 8e-6");
}

#[test]
fn the_gpu_moves_every_float_bit_for_bit() {
    // Every half, and f32s with every sign, exponent and kind of NaN.
    let halves = Vec::from_iter((0..=u16::MAX).flat_map(u16::to_le_bytes));
    let singles = Vec::from_iter(
        (0..=u32::from(u16::MAX)).flat_map(|top| ((top << 16) | (top % 3)).to_le_bytes()),
    );
    let rows = Tensor::integers([259], -300..300, 0).unwrap();
    let picks = Tensor::integers([256, 256], 0..2, 1).unwrap().cast(Bool).unwrap();
    let [adapter, webgpu] = gpus();
    for (dtype, patterns, device) in
        [(F32, &singles, &adapter), (F16, &halves, &adapter), (BF16, &halves, &webgpu)]
    {
        let graph = trace(|t| {
            let (x, rows) = (t.input("x", dtype, [256, 256]), t.input("rows", I32, [259]));
            let ragged = t
                .concat(&[x.flip(0), x.slice(1, ..3)], 1)
                .pad(0, 1, 2, f64::NEG_INFINITY)
                .pad(1, 2, 0, -0.0);
            t.output("selected", t.input("picks", Bool, [256, 256]).select(x, x.transpose(0, 1)));
            t.output("ragged", ragged);
            t.output("scattered", x.put(0, rows, x.take(0, rows.flip(0)), Combine::Replace));
        });
        let inputs =
            [Tensor::from_bytes(dtype, [256, 256], patterns).unwrap(), rows.clone(), picks.clone()];
        assert_exact_on_gpu(&graph.unwrap(), device, &[inputs.into()]);
    }
}

#[test]
fn the_gpu_computes_integers_under_exact() {
    let device = gpu().open().unwrap();
    let every_family: for<'t> fn(Value<'t>) -> Value<'t> =
        |x| x.matmul(x * x).cumsum(1).sort(1).0.sum(0) + x.max(1);
    for (dtypes, function) in
        [(&[I32][..], every_family), (&[I64, U32, I8, U8], |x| (x * x / (x + 3)).sum(1))]
    {
        for &dtype in dtypes {
            let graph = trace(|t| t.output("y", function(t.input("x", dtype, [19, 19])))).unwrap();
            let x = Tensor::integers([19, 19], -1_000_000_000..1_000_000_000, 0)
                .unwrap()
                .cast(dtype)
                .unwrap();
            assert_exact_on_gpu(&graph, &device, &[vec![x]]);
        }
    }
}

#[test]
fn scopes_nest_and_gradients_inherit_them() {
    // Each product has a size of its own, by which its kernel and those of its gradients are known.
    let graph = trace(|t| {
        let square = |side: usize| {
            let x = t.input(&side.to_string(), F32, [side; 2]);
            (x, x.matmul(x).matmul(x))
        };
        let outer = square(16);
        let (exact, inner, after) = t.with_numerics(Numerics::Exact, || {
            (square(24), t.with_numerics(Numerics::default(), || square(32)), square(40))
        });
        for (x, y) in [outer, exact, inner, after, square(48)] {
            t.output(&format!("d{}", x.dim(0)), grad((y * y).sum(..), x));
        }
    });
    let (graph, device) = (graph.unwrap(), gpu().open().unwrap());
    for (numerics, sides) in [(Numerics::default(), &[16, 32, 48][..]), (Numerics::Exact, &[32])] {
        let plan = device.plan(&graph, numerics).unwrap();
        let products =
            Vec::from_iter(plan.kernels().iter().filter(|kernel| kernel.name().contains("dot")));
        assert!(products.len() >= 5 * 5, "{plan}");
        for kernel in products {
            let is_enveloped =
                sides.iter().any(|side| kernel.name().ends_with(&format!("[{side}, {side}]")));
            assert_eq!(kernel.link() == "gpu exact tiles", !is_enveloped, "{kernel:?} in {plan}");
        }
    }
}
