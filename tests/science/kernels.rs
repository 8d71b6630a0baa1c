//! The kernels of linear algebra and Fourier transforms: their bits, their bounds and their number.

use super::{DEVICES, run};
use gradloom::DType::{F32, F64};
use gradloom::fft::{fft, rfft};
use gradloom::{Device, Graph, Numerics, Processor, Target, Tensor, Value, trace};

/// Every factorisation and solve of a batch of `[.., m, n]` matrices.
fn all_of(x: Value<'_>) -> Vec<Value<'_>> {
    let square = x.slice(-2, ..x.dim(-1));
    let gram = x.transpose(-2, -1).matmul(x) + x.tracer().identity(x.dtype(), x.dim(-1));
    vec![gram.cholesky(), square.solve(square.slice(-1, ..2).exp()), x.qr().0]
}

fn graph_of(x: &Tensor, function: for<'t> fn(Value<'t>) -> Vec<Value<'t>>) -> Graph {
    let graph = trace(|t| {
        let results = function(t.input("x", x.dtype(), x.shape()));
        results.into_iter().enumerate().for_each(|(number, y)| t.output(&number.to_string(), y));
    });
    graph.unwrap()
}

fn bytes(graph: &Graph, device: &Device, x: &Tensor) -> Vec<Vec<u8>> {
    let results = run(graph, device, Numerics::Exact, std::slice::from_ref(x)).unwrap();
    results.iter().map(|result| result.to_bytes().unwrap()).collect()
}

fn fnv(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

#[test]
fn exact_has_the_same_pinned_bits_on_every_backend() {
    let others: for<'t> fn(Value<'t>) -> Vec<Value<'t>> = |x| {
        let square = x.slice(1, ..5);
        let mut all =
            vec![square.eigh().1, x.slice(1, ..9).svd().0, x.cumprod(0), x.log_cumsum_exp(0)];
        all.extend([square.lgamma() + square.digamma(), square.erfc() + square.tanh().erfinv()]);
        all.extend([
            square.atan2(square.flip(0)),
            rfft(x, [1])[1],
            fft([x, x].map(|x| x.slice(1, ..96)), [1])[0],
        ]);
        all
    };
    let cases = [
        (
            Tensor::normal([37, 4, 3], 1.0, 0).unwrap(),
            all_of as for<'t> fn(Value<'t>) -> Vec<Value<'t>>,
            0xe3c4_a6bb_c452_9cad,
        ),
        (Tensor::normal([300, 67], 1.0, 1).unwrap(), all_of, 0xb654_8201_67ec_c1d1),
        (Tensor::normal([5, 257], 1.0, 2).unwrap(), others, 0xa7e2_1fb7_8b0f_fdc8),
    ];
    let mut digests = Vec::new();
    for (x, function, _) in &cases {
        let graph = graph_of(x, *function);
        let wanted = bytes(&graph, &DEVICES[0], x);
        for device in &DEVICES[1..3] {
            assert!(bytes(&graph, device, x) == wanted, "{:?} on {device}", x.shape());
        }
        let double = x.cast(F64).unwrap();
        let graph = graph_of(&double, *function);
        let in_f64 = bytes(&graph, &DEVICES[0], &double);
        assert!(bytes(&graph, &DEVICES[1], &double) == in_f64, "{:?} in f64", x.shape());
        digests.push(fnv(&[wanted, in_f64].concat().concat()));
    }
    assert_eq!(digests, cases.map(|(.., digest)| digest));
}

#[test]
fn a_batch_of_small_matrices_is_one_kernel_and_a_large_one_is_mostly_products() {
    let links = |shape: &[usize]| {
        let graph = trace(|t| t.output("y", t.input("x", F32, shape).cholesky())).unwrap();
        let plan = graph.plan(Target::Matrix16, Numerics::default()).unwrap();
        assert!(plan.kernels().iter().all(|kernel| kernel.processor() == Processor::Gpu), "{plan}");
        let count = |name| plan.kernels().iter().filter(|own| own.name().contains(name)).count();
        [count("cholesky"), count("dot")]
    };
    assert_eq!(links(&[1000, 32, 32]), [1, 0]);
    assert_eq!(links(&[512, 512]), [8, 7]);
}

#[test]
fn both_parts_of_a_transform_come_from_one_kernel_at_every_length_that_fits() {
    for length in (4..=11).map(|power| 1 << power) {
        let x = Tensor::normal([3, length], 1.0, 0).unwrap();
        let graph = graph_of(&x, |x| [rfft(x, [1]), fft([x, x.flip(0)], [1])].concat());
        for (device, link) in DEVICES[1..3].iter().zip(["cpu simd", "gpu fft"]) {
            let program = graph.compile(device, Numerics::default()).unwrap();
            let check = program.check([("x", &x)]).unwrap();
            assert!(check.passed(), "{length}: {check}");
            let plan = program.plan();
            if length >= 128 {
                assert_eq!(
                    Vec::from_iter(plan.kernels().iter().map(|own| own.link())),
                    [link; 2],
                    "{plan}"
                );
            }
        }
    }
}

#[test]
fn check_finds_a_panel_that_is_wrong() {
    let x = Tensor::normal([5, 5], 1.0, 0).unwrap();
    let graph = graph_of(&x, |x| vec![x.abs().solve_lower(x)]);
    let finds = |omitted| {
        let builder = Device::builder().backend(gradloom::Backend::Gpu);
        let device = builder.fault(gradloom::Fault::Omission(omitted)).open().unwrap();
        let check = graph.compile(&device, Numerics::default()).unwrap().check([("x", &x)]);
        check.is_ok_and(|check| {
            !check.passed() && check.to_string().contains("solve_lower f32[5, 5]")
        })
    };
    assert!((0..4).any(finds));
}

#[test]
fn a_saved_graph_keeps_these_ops() {
    let x = Tensor::normal([5, 4], 1.0, 0).unwrap();
    let graph = graph_of(&x, |x| [all_of(x), rfft(x, [0, 1]).into(), vec![x.svd().1]].concat());
    let folder = tempfile::tempdir().unwrap();
    graph.save(folder.path().join("graph")).unwrap();
    let loaded = Graph::load(folder.path().join("graph")).unwrap();
    assert!(bytes(&loaded, &DEVICES[0], &x) == bytes(&graph, &DEVICES[0], &x));
}
