//! Causal attention skips the scores that it hides, and still has the reference's bits.

use super::kernels::{assert_exact, assert_exact_on, function};
use super::{assert_within_envelope, exact_bytes, seeded};
use gradloom::DType::{self, F16, F32};
use gradloom::{Attention, Device, Graph, Tensor, vjp};

/// Attention and its three gradients. The inputs are the queries, keys, values and cotangent.
fn with_gradients(dtype: DType, [queries, keys]: [usize; 2], offset: i32) -> Graph {
    let shapes: [&[usize]; 4] = [&[queries, 2], &[keys, 2], &[keys, 2], &[queries, 2]];
    function(dtype, shapes, |[query, key, value, cotangent]| {
        let y = query.attention(key, value, Attention::new().causal_offset(offset));
        let gradients = vjp(y, [query, key, value], cotangent);
        for (name, gradient) in ["query", "key", "value"].into_iter().zip(gradients) {
            y.tracer().output(name, gradient);
        }
        y
    })
}

#[test]
fn any_offset_keeps_the_order_of_sums() {
    // With 900 queries, the keys' gradients skip one, two and three of the order's four blocks.
    assert_exact(&with_gradients(F32, [900, 130], -750));
    assert_exact(&with_gradients(F32, [900, 200], -300));
    assert_exact(&with_gradients(F32, [131, 600], 200));
    assert_exact(&with_gradients(F32, [140, 70], -1000));
    assert_exact(&with_gradients(F16, [200, 200], 0));
}

#[test]
fn a_hidden_infinity_spoils_what_it_does_in_the_reference() {
    let graph = with_gradients(F32, [150, 150], 0);
    // The first query and the last key are hidden from most.
    for (input, position) in [(0, 0), (1, 299), (2, 299), (3, 0)] {
        let mut inputs = seeded(&graph);
        let mut values = inputs[input].to_vec::<f32>().unwrap();
        values[position] = f32::INFINITY;
        inputs[input] = Tensor::new(&values, [150, 2]).unwrap();
        assert_exact_on(&graph, &inputs);
        assert_within_envelope(&graph, &inputs);
    }
}

#[test]
fn a_hidden_term_turns_a_negative_zero_positive() {
    let graph = function(F32, [&[150, 1], &[150, 1]], |[zeros, value]| {
        zeros.attention(zeros, value, Attention::new().causal())
    });
    // The third query's sum underflows to -0 over the keys that it sees and the first hidden ones.
    // Only the last key is positive.
    let mut values = [-f32::from_bits(1); 150];
    values[149] = 1.0;
    let inputs =
        [Tensor::full(F32, [150, 1], 0.0).unwrap(), Tensor::new(&values, [150, 1]).unwrap()];
    assert_eq!(exact_bytes(&graph, &Device::reference(), &inputs)[8..12], [0; 4]);
    assert_exact_on(&graph, &inputs);
}
