//! Each kind of stage, at sizes that are shared among threads and that end in ragged tiles.

use super::{CPUS, assert_within_envelope, exact_bytes, seeded};
use gradloom::DType::{self, BF16, Bool, F16, F32, F64, I8, I32};
use gradloom::{
    Attention, Conv, Device, Graph, Numerics, Pool, Processor, Tensor, Value, trace, vjp,
};

/// A function of inputs of one dtype.
pub fn function<const N: usize>(
    dtype: DType,
    shapes: [&[usize]; N],
    body: impl for<'t> FnOnce([Value<'t>; N]) -> Value<'t>,
) -> Graph {
    trace(|t| {
        t.output("y", body(std::array::from_fn(|at| t.input(&at.to_string(), dtype, shapes[at]))))
    })
    .unwrap()
}

#[track_caller]
pub fn assert_exact(graph: &Graph) {
    assert_exact_on(graph, &seeded(graph));
}

/// Asserts that the CPU's kernels give the reference's bits, at each SIMD level and thread count.
#[track_caller]
pub fn assert_exact_on(graph: &Graph, inputs: &[Tensor]) {
    let expected = exact_bytes(graph, &Device::reference(), inputs);
    for (name, device) in CPUS.iter() {
        let plan = device.plan(graph, Numerics::Exact).unwrap();
        assert!(plan.kernels().iter().all(|kernel| kernel.processor() == Processor::Cpu), "{plan}");
        assert!(exact_bytes(graph, device, inputs) == expected, "{name} differs on\n{graph}");
    }
}

#[test]
fn products_keep_the_order_in_every_layout() {
    // The depths take one block, an uneven tree, and several packings.
    for [rows, columns, depth] in [[353, 175, 40], [9, 300, 700], [71, 19, 1801], [4100, 3, 60]] {
        let (left, right) = ([rows, depth], [depth, columns]);
        let (turned_left, turned_right) = ([depth, rows], [columns, depth]);
        assert_exact(&function(F32, [&left, &right], |[a, b]| a.matmul(b)));
        assert_exact(&function(F32, [&turned_left, &turned_right], |[a, b]| {
            a.transpose(0, 1).linear(b)
        }));
    }
    assert_exact(&function(F32, [&[3, 5, 21, 33], &[5, 33, 18]], |[a, b]| {
        a.matmul(b.flip(1)).permute([2, 0, 3, 1])
    }));
}

#[test]
fn products_take_every_numeric_dtype_and_an_epilogue() {
    for dtype in [F16, BF16, F64, I32, I8] {
        assert_exact(&function(dtype, [&[67, 300], &[117, 300], &[117]], |[x, w, bias]| {
            (x.linear(w) + bias).relu()
        }));
    }
}

#[test]
fn matrices_times_vectors_are_exact_or_within_their_error() {
    for dtype in [F32, F16, BF16] {
        let by_columns = function(dtype, [&[2, 515], &[515, 777]], |[x, w]| x.matmul(w));
        let by_rows = function(dtype, [&[117, 4201], &[4201]], |[w, x]| w.matmul(x));
        assert_exact(&by_columns);
        assert_exact(&by_rows);
        assert_within_envelope(&by_rows, &seeded(&by_rows));
    }
}

#[test]
fn convolutions_pools_and_their_gradients_are_exact() {
    for options in [Conv::new().padding([1]), Conv::new().stride([2]).dilation([1, 2]).padding([2])]
    {
        assert_exact(&function(F32, [&[11, 5, 18, 37], &[7, 5, 3, 3]], |[x, filters]| {
            let y = x.conv(filters, options).relu().max_pool(Pool::new([2, 2]));
            let [by_x, by_filters] = vjp(y, [x, filters], y);
            x.tracer().output("by_filters", by_filters);
            by_x
        }));
    }
}

#[test]
fn attention_and_its_gradients_are_exact_across_blocks() {
    let shapes: [&[usize]; 4] = [&[2, 97, 3], &[1, 700, 3], &[1, 700, 2], &[700]];
    assert_exact(&function(F32, shapes, |[query, key, value, hidden]| {
        let y = query.attention(
            key,
            value,
            Attention::new().causal().mask(hidden.less(1.0)).bias(hidden),
        );
        for (name, gradient) in
            ["query", "key", "value"].into_iter().zip(vjp(y, [query, key, value], y))
        {
            y.tracer().output(name, gradient);
        }
        y
    }));
}

#[test]
fn reductions_keep_the_order_along_any_axes() {
    assert_exact(&function(F32, [&[90_001]], |[x]| (x * x).sum(..)));
    assert_exact(&function(F32, [&[20_011, 3]], |[x]| x.sum(0) + x.max(0)));
    assert_exact(&function(F32, [&[35, 2100]], |[x]| x.sum(0)));
    assert_exact(&function(F16, [&[30, 7, 300]], |[x]| x.sum([0, 2])));
    assert_exact(&function(F32, [&[700, 50]], |[x]| x.softmax(-1).layer_norm(1e-5)));
    assert_exact(&function(F32, [&[13, 2900]], |[x]| x.log_softmax(-1) + x.rms_norm(1e-5)));
}

#[test]
fn maps_read_through_any_view() {
    assert_exact(&function(F32, [&[1030, 41], &[41, 1030]], |[a, b]| a.transpose(0, 1) * b));
    assert_exact(&function(F16, [&[100, 333], &[400]], |[table, ids]| {
        let rows = table.cast(F32).take(0, (ids * 60.0).cast(I32));
        table
            .tracer()
            .concat(&[rows.flip(1), rows.cast(Bool).cast(F32).step_by(1, 2)], 1)
            .pad(1, 3, 2, 7.0)
    }));
}

#[test]
fn transposes_go_by_squares_at_any_size() {
    for shape in [[16, 16], [49, 70], [196, 33], [17, 1100]] {
        assert_exact(&function(F32, [&shape], |[x]| x.transpose(0, 1)));
        assert_exact(&function(I32, [&shape], |[x]| x.transpose(0, 1) + 1));
        assert_exact(&function(F32, [&shape], |[x]| x.transpose(0, 1).layer_norm(1e-5)));
    }
}

/// Each pair of these meets in the tests below.
const SPECIAL: [f32; 8] =
    [0.0, -0.0, 1.0, -2.5, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::from_bits(0xffc0_0123)];

fn special(shape: [usize; 2], position: fn(usize, usize) -> usize) -> Tensor {
    let value = |at: usize| SPECIAL[position(at / shape[1], at % shape[1]) % SPECIAL.len()];
    Tensor::new(&Vec::from_iter((0..shape[0] * shape[1]).map(value)), shape).unwrap()
}

#[test]
fn extremes_order_zeros_and_keep_nans() {
    let shape = [8, 43];
    let inputs = [special(shape, |row, _| row), special(shape, |_, column| column)];
    let graph = function(F32, [&shape, &shape], |[a, b]| {
        let pairs = a.tracer().concat(&[a, b], 0).reshape([2, 8 * 43]);
        let bounded = SPECIAL.into_iter().flat_map(|bound| [b.maximum(bound), b.minimum(bound)]);
        let others = [a.maximum(b), a.minimum(b), b.relu(), pairs.max(0), pairs.min(0)];
        for (number, y) in bounded.chain(others).enumerate() {
            a.tracer().output(&format!("y{number}"), y);
        }
        a
    });
    assert_exact_on(&graph, &inputs);
}

#[test]
fn epilogues_in_registers_have_the_bits_of_their_ops() {
    // A product of depth one passes the special values on. Its columns fill a ragged last vector.
    let shape = [8, 141];
    let ones = Tensor::full(F32, [8, 1], 1.0).unwrap();
    let inputs = [ones, special([1, 141], |_, column| column), special(shape, |row, _| row)];
    let epilogues: [for<'t> fn(Value<'t>, Value<'t>) -> Value<'t>; 6] = [
        |y, _| y,
        |y, other| (y * other).relu(),
        |y, other| (y * other).maximum(0.0).minimum(-0.0),
        |y, other| (y * other).maximum(-0.0).minimum(0.0),
        |y, other| (other - y) / other.slice(1, ..1) - y,
        |y, other| {
            let sum = y + other;
            y.tracer().output("sum", sum);
            sum * (sum / 6.0 + 0.5).maximum(0.0).minimum(1.0) + sum * sum
        },
    ];
    for epilogue in epilogues {
        let shapes: [&[usize]; 3] = [&[8, 1], &[1, 141], &shape];
        let graph = function(F32, shapes, |[a, b, other]| epilogue(a.matmul(b), other));
        assert_exact_on(&graph, &inputs);
    }
}

#[test]
fn a_products_last_columns_are_exact_or_within_their_error() {
    for (dtype, [rows, columns, depth]) in
        [(F32, [53, 49, 1301]), (F32, [7, 258, 130]), (F16, [19, 18, 300])]
    {
        let graph = function(dtype, [&[rows, depth], &[depth, columns]], |[a, b]| a.matmul(b));
        assert_exact(&graph);
        assert_within_envelope(&graph, &seeded(&graph));
    }
}
