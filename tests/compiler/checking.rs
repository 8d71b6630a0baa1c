//! What `check` finds.

use super::{cpu, function, gpu, named, normal};
use gradloom::DType::F32;
use gradloom::{Device, Numerics, Tensor, trace};

#[test]
fn the_first_nan_is_traced_to_the_line_that_makes_it() {
    let mut line = 0;
    let graph = function([&[2, 3]], |[x]| {
        let harmless = x.greater(0.0).select(x.log(), x).cumsum(1);
        line = line!() + 1;
        let root = (harmless + 0.5).sqrt();
        (root * 2.0).cumsum(0).exp()
    });
    let (sound, negative) = ([1f32, 1.0, 1.0, 1.0, 1.0, 1.0], [1f32, 1.0, 1.0, 1.0, -9.0, 1.0]);
    for device in [gpu().open().unwrap(), cpu().open().unwrap(), Device::reference()] {
        let program = graph.compile(&device, Numerics::default()).unwrap();
        let check = |x: [f32; 6]| program.check([("0", &Tensor::new(&x, [2, 3]).unwrap())]).unwrap();
        assert_eq!(check(sound).first_nan(), None);
        let check = check(negative);
        let nan = check.first_nan().unwrap();
        assert_eq!((&nan.origin, &nan.index[..]), (&format!("{}:{line}", file!()), &[1, 1][..]));
        assert!(check.passed() && check.to_string().contains("which `sqrt` makes in the reference too"), "{check}");
    }
}

#[test]
fn the_first_kernel_that_leaves_its_bound_is_named() {
    // Tiles rely on roundings that cancel, and those of equal terms do not.
    let line = line!() + 3;
    let graph = trace(|t| {
        let (a, b) = (t.input("a", F32, [256, 5, 4096]), t.input("b", F32, [256, 4096, 6]));
        t.output("y", a.cumsum(1).matmul(b).cumsum(2));
    });
    let (graph, device) =
        (graph.unwrap(), gpu().chain(["gpu tiles", "cpu exact"]).tuning(Default::default()).open().unwrap());
    let tenths = Vec::from_iter(graph.inputs().map(|(.., shape)| Tensor::full(F32, shape, 0.1).unwrap()));
    let check = graph.compile(&device, Numerics::default()).unwrap().check(named(&graph, &tenths)).unwrap();
    let first = check.failures().next().unwrap_or_else(|| panic!("{check}"));
    assert_eq!((first.step, &first.origin), (1, &format!("{}:{line}", file!())));
    assert!(!check.passed() && check.to_string().starts_with("1 of 1 kernels leave their bounds"), "{check}");
}

#[test]
fn each_output_has_its_largest_errors_and_its_worst_index() {
    let graph = function([&[7, 300], &[300, 9]], |[a, b]| a.matmul(b).tanh());
    let (device, inputs) = (gpu().open().unwrap(), normal(&graph));
    let (got, expected) = (super::run(&graph, &device, &inputs), super::run(&graph, &Device::reference(), &inputs));
    let errors = Vec::from_iter(got.iter().zip(&expected).map(|(&got, &own)| (f64::from(got) - f64::from(own)).abs()));
    let relative = errors.iter().zip(&expected).map(|(error, own)| error / f64::from(own.abs())).fold(0.0, f64::max);

    let check = graph.compile(&device, Numerics::default()).unwrap().check(named(&graph, &inputs)).unwrap();
    let [y] = check.outputs() else { panic!("{check}") };
    assert!(y.absolute > 0.0 && errors.iter().all(|&error| error <= y.absolute), "{check}");
    assert_eq!((&*y.name, errors[y.worst_index[0] * 9 + y.worst_index[1]], y.relative), ("y", y.absolute, relative));
}
