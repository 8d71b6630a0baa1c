//! A transposed convolution has no terms in the padding that its kernels multiply, so an infinite
//! or NaN factor reaches only the positions that it does under Exact.

use super::{assert_passes, cpu, function, gpu, gpus, links, named};
use gradloom::DType::{self, F16, F32, F64};
use gradloom::{Conv, Device, Graph, Numerics, Tensor, grad, trace};
use std::collections::BTreeSet;

const INF: f32 = f32::INFINITY;

fn results(graph: &Graph, device: &Device, numerics: Numerics, inputs: &[Tensor]) -> Vec<f32> {
    let outputs = graph.compile(device, numerics).unwrap().run(named(graph, inputs)).unwrap();
    outputs.get("y").unwrap().cast(F32).unwrap().to_vec().unwrap()
}

/// Small whole numbers, whose sums are exact in any order. Those of the input `spoilt` begin with
/// an infinity, and have another and a NaN further on.
fn inputs(graph: &Graph, spoilt: usize) -> Vec<Tensor> {
    let input = |(number, (_, dtype, shape)): (usize, (_, DType, &[usize]))| {
        let mut values =
            Tensor::normal(shape, 1.5, number as u64).unwrap().to_vec::<f32>().unwrap();
        values.iter_mut().for_each(|value| *value = value.round());
        let count = values.len();
        if number == spoilt {
            [values[0], values[count / 2 + 1], values[count - 1]] = [INF, f32::NAN, -INF];
        }
        Tensor::new(&values, shape).unwrap().cast(dtype).unwrap()
    };
    graph.inputs().enumerate().map(input).collect()
}

/// Holds each device to Exact, with each operand spoilt in turn. Gives the links that were used.
#[track_caller]
fn assert_as_exact(graph: &Graph, devices: &[Device]) -> BTreeSet<String> {
    let mut used = BTreeSet::new();
    for device in devices {
        let plan = device.plan(graph, Numerics::default()).unwrap();
        assert!(plan.to_string().contains("transposed-convolution"), "{plan}");
        used.extend(links(&plan).into_iter().map(String::from));
        for spoilt in [0, 1] {
            let inputs = inputs(graph, spoilt);
            let exact = results(graph, &Device::reference(), Numerics::Exact, &inputs);
            let got = results(graph, device, Numerics::default(), &inputs);
            assert!(exact.iter().any(|x| x.is_infinite()));
            let differs =
                |at: &usize| got[*at] != exact[*at] && !(got[*at].is_nan() && exact[*at].is_nan());
            if let Some(at) = (0..exact.len()).find(differs) {
                panic!("element {at} is {}, not {}, on {device}\n{plan}", got[at], exact[at]);
            }
        }
    }
    used
}

fn hosts() -> [Device; 2] {
    [Device::reference(), cpu().open().unwrap()]
}

fn transposed(dtype: DType, image: &[usize], filters: &[usize], options: Conv) -> Graph {
    trace(|t| {
        let [image, filters] = [t.input("image", dtype, image), t.input("filters", dtype, filters)];
        t.output("y", image.conv_transpose(filters, options));
    })
    .unwrap()
}

#[test]
fn an_infinite_tap_reaches_only_its_own_positions() {
    let graph = function([&[1, 1, 2], &[1, 1, 3]], |[x, w]| x.conv_transpose(w, Conv::new()));
    let inputs = [Tensor::new(&[1f32, 2.], [1, 1, 2]), Tensor::new(&[INF, 1., 1.], [1, 1, 3])];
    let inputs = inputs.map(Result::unwrap);
    for device in hosts().into_iter().chain(gpus()) {
        assert_eq!(results(&graph, &device, Numerics::default(), &inputs), [INF, INF, 3., 2.]);
    }
}

#[test]
fn that_holds_at_strides_in_groups_in_every_dtype_and_for_a_long_filter() {
    let devices = [hosts(), gpus()].concat();
    let padded = || Conv::new().padding([1]);
    for graph in [
        transposed(F32, &[2, 3, 13, 12], &[3, 2, 5, 4], padded().stride([2])),
        transposed(F32, &[1, 4, 20], &[4, 1, 3], Conv::new().padding([2]).dilation([2]).groups(4)),
        transposed(F16, &[1, 4, 12, 12], &[4, 3, 3, 3], padded()),
        transposed(F32, &[1, 2, 30], &[2, 2, 700], Conv::new()),
    ] {
        assert_as_exact(&graph, &devices);
    }
    assert_as_exact(&transposed(F64, &[1, 3, 14], &[3, 2, 3], padded()), &hosts());
}

/// The gradient of a convolution by its image, with an epilogue that transposes it.
fn input_gradient(channels: usize) -> Graph {
    let image: &[usize] = &[1, channels, 12, 12];
    function([image, &[channels, channels, 3, 3], image], |[cotangent, filters, x]| {
        let y = x.conv(filters, Conv::new().padding([1]));
        (grad((y * cotangent).sum(..), x) + x).permute([0, 2, 3, 1])
    })
}

#[test]
fn it_holds_in_each_family_of_products() {
    let graph = input_gradient(20);
    assert_as_exact(&graph, &hosts());
    for link in ["gpu sliced tiles", "gpu matrices", "gpu tiles", "gpu matvec"] {
        let mut chain = vec![link, "gpu tiles", "gpu map"];
        chain.dedup();
        let device = gpu().chain(chain).open().unwrap();
        // Not every driver has matrix units.
        assert!(assert_as_exact(&graph, &[device]).contains(link) || link == "gpu matrices");
    }
    assert!(assert_as_exact(&input_gradient(4), &gpus()).contains("gpu stencil"));
}

#[test]
fn it_holds_where_the_windows_are_cut_and_check_agrees() {
    let graph = transposed(F32, &[1, 2, 40, 40], &[2, 2, 3, 3], Conv::new().padding([1]));
    let device = gpu().binding_limit(4096).open().unwrap();
    assert_as_exact(&graph, std::slice::from_ref(&device));
    let program = graph.compile(&device, Numerics::default()).unwrap();
    assert_passes(program.check(named(&graph, &inputs(&graph, 1))).unwrap());
}
