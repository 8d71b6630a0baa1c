//! Attention leaves out the keys that a mask hides, and nothing else changes.

use super::kernels::{assert_exact_on, function};
use super::{assert_within_envelope, seeded};
use gradloom::{Attention, Graph, Tensor};

const KEYS: usize = 530;

/// Two heads of three queries, of which query `i` sees the keys from `first` up to `last + i`.
fn between(first: i64, last: i64) -> Graph {
    function(gradloom::DType::F32, [&[2, 3, 4], &[2, KEYS, 4], &[2, KEYS, 5]], |[q, k, v]| {
        let t = q.tracer();
        let keys = t.arange(KEYS);
        let is_seen = keys.greater_equal(first) & keys.less_equal(t.arange(3).unsqueeze(1) + last);
        q.attention(k, v, Attention::new().mask(is_seen))
    })
}

#[test]
fn any_stretch_of_keys_gives_the_reference_result() {
    for (first, last) in [(0, 46), (0, 300), (100, 200), (500, 600), (0, 600), (7, -9)] {
        let graph = between(first, last);
        assert_exact_on(&graph, &seeded(&graph));
        assert_within_envelope(&graph, &seeded(&graph));
    }
}

#[test]
fn a_hidden_infinity_at_either_end_spoils_what_it_does_in_the_reference() {
    let graph = between(200, 250);
    for key in [3, KEYS - 1] {
        let mut inputs = seeded(&graph);
        let mut values = inputs[2].to_vec::<f32>().unwrap();
        values[key * 5] = f32::INFINITY;
        inputs[2] = Tensor::new(&values, [2, KEYS, 5]).unwrap();
        assert_exact_on(&graph, &inputs);
        assert_within_envelope(&graph, &inputs);
    }
}
