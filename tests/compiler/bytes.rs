//! Products of bytes with i32 sums, which have kernels of their own.

use super::{gpu, links, named};
use crate::cpu::CPUS;
use gradloom::DType::{self, I8, I32, U8};
use gradloom::{Conv, Device, Graph, Numerics, Target, Tensor, Value, trace};

type Product = for<'t> fn(Value<'t>, Value<'t>) -> Value<'t>;

/// The product of two inputs of bytes, and values for them that cover their whole range.
fn case(dtypes: [DType; 2], shapes: [&[usize]; 2], product: Product) -> (Graph, [Tensor; 2]) {
    let graph = trace(|t| {
        let [a, b] = [0, 1].map(|at| t.input(["a", "b"][at], dtypes[at], shapes[at]).cast(I32));
        t.output("y", product(a, b));
    });
    let values = |at: usize| Tensor::integers(shapes[at], 0..256, at as u64)?.cast(dtypes[at]);
    (graph.unwrap(), [0, 1].map(|at| values(at).unwrap()))
}

fn sums((graph, inputs): &(Graph, [Tensor; 2]), device: &Device) -> Vec<i32> {
    let program = graph.compile(device, Numerics::default()).unwrap();
    program.run(named(graph, inputs)).unwrap().get("y").unwrap().to_vec().unwrap()
}

#[test]
fn bytes_of_any_sign_and_layout_give_the_reference_sums() {
    let convolve: Product = |x, filters| x.conv(filters, Conv::new().padding([1]).stride([1, 2]));
    let cases = [
        case([U8, I8], [&[55, 521], &[521, 273]], |a, b| a.matmul(b)),
        case([I8, U8], [&[2, 9, 70], &[33, 70]], |a, b| a.linear(b)),
        case([U8, U8], [&[3, 13, 199], &[3, 13, 20]], |a, b| a.transpose(1, 2).matmul(b)),
        case([I8, I8], [&[301], &[301, 40]], |a, b| a.matmul(b)),
        case([U8, I8], [&[2, 5, 9, 11], &[7, 5, 3, 3]], convolve),
    ];
    let gpu = gpu().open().unwrap();
    for (number, case) in cases.iter().enumerate() {
        let expected = sums(case, &Device::reference());
        assert!(sums(case, &gpu) == expected, "case {number} on the GPU");
        for (name, cpu) in &*CPUS {
            assert!(sums(case, cpu) == expected, "case {number} with {name}");
        }
    }
}

#[test]
fn the_largest_products_do_not_saturate() {
    const DEPTH: usize = 600;
    let (graph, _) = case([U8, I8], [&[8, DEPTH], &[DEPTH, 16]], |a, b| a.matmul(b));
    let inputs = [Tensor::full(U8, [8, DEPTH], 255.0), Tensor::full(I8, [DEPTH, 16], -128.0)];
    let case = (graph, inputs.map(Result::unwrap));
    for device in CPUS.iter().map(|(_, cpu)| cpu).chain([&gpu().open().unwrap()]) {
        assert_eq!(sums(&case, device), [255 * -128 * DEPTH as i32; 8 * 16], "on {device}");
    }
}

#[test]
fn computed_bytes_reach_packed_dots_unwidened() {
    let product: Product = |a, b| (a + 1).cast(U8).cast(I32).matmul(b);
    let (graph, _) = case([U8, I8], [&[64, 64], &[64, 64]], product);
    let plan = graph.plan(Target::WebGpu, Numerics::Exact).unwrap();
    assert_eq!(links(&plan).last(), Some(&"gpu byte tiles"), "{plan}");
    assert!(plan.to_wgsl().contains("dot4I8Packed"));
}
