//! Each op and its gradient as WGSL.

use super::{cases, loss};
use crate::language::support::{DEVICES, assert_close, exactly, graph, numbers, run, vector};
use gradloom::{DType, Kernel, Numerics, Processor, Value, grad};

pub(super) fn with_gradient<'t>(x: Value<'t>, y: Value<'t>) -> [Value<'t>; 2] {
    [y, grad(loss(y), x)]
}

#[test]
fn values_and_gradients_in_f32_on_the_gpu_are_those_of_f64() {
    let [.., gpu] = &*DEVICES;
    for case in cases::all() {
        let (function, point) = (case.of_all(), vector(&case.of_all().point(0)));
        let single = point.cast(DType::F32).unwrap();
        let graph = graph([&single], |_, [x]| with_gradient(x, function.at(x)));
        let plan = gpu.plan(&graph, Numerics::default()).unwrap();
        let is_in_place = |kernel: &Kernel| {
            let name = kernel.name();
            kernel.processor() == Processor::Gpu || name.contains("eigh") || name.contains("svd")
        };
        assert!(plan.kernels().iter().all(is_in_place), "{}: {plan}", case.name);
        let results = run(&graph, gpu, Numerics::default(), &[&single]);
        for (result, expected) in
            results.iter().zip(exactly([&point], |_, [x]| with_gradient(x, function.at(x))))
        {
            assert_close(&numbers(result), &numbers(&expected), 1e-4, case.name);
        }
    }
}
