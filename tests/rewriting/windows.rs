//! The forms of transposed convolutions, and the memory of gradients over windows.

use super::{Leaves, graph, leaves, public, run};
use gradloom::DType::{self, F16, F32};
use gradloom::{Conv, Numerics, Pool, Target, Value, grad, jvp};
use gradloom_ir::{Array, Contraction, Graph, Op, Scalar, Type, Window};
use gradloom_passes::rewrite::rewrite;

/// One spatial axis of a convolution.
#[derive(Clone, Copy, Debug)]
struct Axis {
    length: usize,
    size: usize,
    stride: usize,
    dilation: usize,
    padding: usize,
}

const fn axis(length: usize, size: usize, stride: usize) -> Axis {
    Axis { length, size, stride, dilation: 1, padding: size / 2 }
}

fn options(axes: &[Axis], groups: usize) -> Conv {
    let each = |field: fn(&Axis) -> usize| Vec::from_iter(axes.iter().map(field));
    let sliding = Conv::new().stride(each(|a| a.stride)).dilation(each(|a| a.dilation));
    sliding.padding(each(|a| a.padding)).groups(groups)
}

fn operands<'t>(
    l: &Leaves<'t>,
    dtype: DType,
    image: [usize; 2],
    filters: [usize; 2],
    axes: &[Axis],
) -> [Value<'t>; 2] {
    let shape = |start: [usize; 2], field: fn(&Axis) -> usize| {
        Vec::from_iter(start.into_iter().chain(axes.iter().map(field)))
    };
    [l.of(dtype, shape(image, |a| a.length)), l.of(dtype, shape(filters, |a| a.size))]
}

/// The gradient of a convolution of `channels` into as many, by its image (0) or its filters (1).
fn gradient(dtype: DType, channels: usize, groups: usize, axes: &[Axis], by: usize) -> Graph {
    graph(|l| {
        let [x, filters] = operands(l, dtype, [2, channels], [channels, channels / groups], axes);
        let y = x.conv(filters, options(axes, groups));
        grad((y * l.of(dtype, y.shape())).sum(..), [x, filters][by])
    })
}

/// Small whole numbers, whose sums are exact in any order.
fn whole_numbers(graph: &Graph) -> Vec<Array> {
    let rounded = |array: Array| {
        let whole = |x: Scalar| Scalar::float(x.dtype(), (3.0 * x.to_f64()).round() + 0.0);
        Array::from_scalars(array.ty().clone(), array.scalars().map(whole))
    };
    leaves(graph).into_iter().map(rounded).collect()
}

/// Whether `form` fires on the graph, which must keep its values.
fn takes(form: &str, graph: &Graph, numerics: Numerics) -> bool {
    let leaves = if numerics == Numerics::Exact { leaves(graph) } else { whole_numbers(graph) };
    let rewritten = rewrite(graph, numerics);
    assert!(run(&rewritten.graph, &leaves) == run(graph, &leaves), "{graph}\n{}", rewritten.graph);
    rewritten.fired.iter().any(|&(name, _)| name == form)
}

fn every_axis() -> impl Iterator<Item = Axis> {
    let all = |limit| 1..=limit;
    all(7).flat_map(move |size| {
        all(4).flat_map(move |stride| {
            all(3).flat_map(move |dilation| {
                [0, 1, size * dilation + 1].map(|padding| Axis {
                    length: 20,
                    size,
                    stride,
                    dilation,
                    padding,
                })
            })
        })
    })
}

#[test]
fn an_input_gradient_is_a_convolution_at_every_size_stride_dilation_and_padding() {
    let mut converted = 0;
    for across in every_axis() {
        // The second axis makes the windows overlap too much to be stored.
        let graph = gradient(F32, 2, 1, &[across, axis(48, 47, 1)], 0);
        converted += usize::from(takes("transposed-convolution", &graph, Numerics::default()));
    }
    // The others are so nearly all padding that their few windows are stored.
    assert!(converted > 200, "{converted} of {}", every_axis().count());
}

#[test]
fn its_bands_read_back_from_the_text_form() {
    let axes = [axis(24, 5, 2), Axis { dilation: 2, ..axis(24, 3, 1) }];
    let banded = rewrite(&gradient(F32, 2, 1, &axes, 0), Numerics::default()).graph;
    assert!(banded.to_string().contains("+2"), "{banded}");
    let ops = |graph: &Graph| Vec::from_iter(graph.nodes.iter().map(|node| node.op.clone()));
    assert_eq!(ops(&super::parse(&banded.to_string())), ops(&banded));
}

#[test]
fn so_is_one_in_groups_or_in_three_dimensions() {
    let axes = [axis(7, 5, 2), axis(6, 3, 1), axis(9, 4, 3)];
    for groups in [1, 2, 4] {
        let graph = gradient(F32, 4, groups, &axes, 0);
        assert!(takes("transposed-convolution", &graph, Numerics::default()));
    }
}

#[test]
fn so_are_a_transposed_convolution_and_its_tangent() {
    for extra in [0, 1, 4] {
        let axes = [axis(25, 7, 2), Axis { dilation: 2, padding: 0, ..axis(24, 6, 3) }];
        let graph = graph(|l| {
            let [x, filters] = operands(l, F32, [2, 3], [3, 2], &axes);
            let [dx, dfilters] = operands(l, F32, [2, 3], [3, 2], &axes);
            let y = x.conv_transpose(filters, options(&axes, 1).output_padding([extra]));
            y + jvp(y, [x, filters], [dx, dfilters])
        });
        let fired = rewrite(&graph, Numerics::default()).fired;
        assert!(fired.contains(&("transposed-convolution", 2)), "{fired:?}");
        assert!(takes("transposed-convolution", &graph, Numerics::default()));
    }
}

#[test]
fn a_filter_about_as_large_as_its_image_adds_little_work() {
    let valid =
        |length, size, stride, dilation| Axis { length, size, stride, dilation, padding: 0 };
    let cases: [&[Axis]; 5] = [
        &[valid(7, 7, 1, 1); 2],
        &[valid(1040, 2, 1, 1024)],
        &[valid(2055, 2000, 1, 1)],
        &[valid(4100, 2000, 3, 2)],
        &[valid(70, 65, 1, 1), valid(12, 3, 1, 1)],
    ];
    for axes in cases {
        let graph = gradient(F32, 2, 1, axes, 0);
        takes("transposed-convolution", &graph, Numerics::default());
        let flops = rewrite(&graph, Numerics::default()).graph.total_flops();
        assert!(flops <= 1.5 * graph.total_flops(), "{axes:?}");
    }
}

#[test]
fn exact_keeps_its_bits_in_pieces() {
    for (number, across) in every_axis().enumerate().step_by(5) {
        let dtype = [F32, F16][number % 2];
        let axes = [across, axis(40, 31, 1)];
        let is_large = across.size > 3 && across.stride < 3 && across.padding > 1;
        let is_cut = takes("folded-by-taps", &gradient(dtype, 2, 1, &axes, 0), Numerics::Exact);
        assert!(is_cut || !is_large, "{across:?}");
        assert!(takes("folded-product", &gradient(dtype, 2, 2, &axes, 0), Numerics::Exact));
    }
}

#[test]
fn windows_that_something_else_reads_stay() {
    let types = [Type::new(F32, &[9, 2]), Type::new(F32, &[2, 3])];
    let graph = Graph::function(&types, |_, x| {
        let windows = x[0].dot(Contraction::matmul(2, false), x[1]);
        let window = Window { axis: 0, size: 3, stride: 1, dilation: 1 };
        vec![windows.apply(Op::Fold(window, 11)), windows]
    });
    let graph = graph.unwrap();
    assert!(!takes("transposed-convolution", &graph, Numerics::default()));
}

fn assert_needs_little(graph: &Graph, what: &str) {
    let operands_and_results = bytes_in_and_out(graph);
    for numerics in [Numerics::default(), Numerics::Exact] {
        for target in [Target::WebGpu, Target::Matrix16] {
            let plan = public(graph).plan(target, numerics).unwrap();
            let times = plan.peak_bytes() as f64 / operands_and_results as f64;
            assert!(times <= 4.0, "{what} takes {times:.1} times on {target:?}:\n{plan}");
        }
    }
}

fn bytes_in_and_out(graph: &Graph) -> usize {
    let results = graph.outputs.iter().map(|output| &graph[output.value].ty);
    graph.inputs().map(|(.., ty)| ty).chain(results).map(|ty| ty.bytes()).sum()
}

#[test]
fn a_convolutions_gradients_need_at_most_four_times_their_operands_and_results() {
    let dilated = Axis { dilation: 3, ..axis(64, 5, 1) };
    let cases: [&[Axis]; 7] = [
        &[axis(64, 3, 1); 2],
        &[axis(64, 3, 2); 2],
        &[axis(64, 7, 2); 2],
        &[axis(48, 15, 1); 2],
        &[dilated; 2],
        &[axis(4000, 301, 1)],
        &[axis(16, 3, 1); 3],
    ];
    for axes in cases {
        for (groups, by) in [(1, 0), (1, 1), (16, 0), (16, 1)] {
            let graph = gradient(F32, 16, groups, axes, by);
            let what = format!("gradient {by} of {axes:?} in {groups} groups");
            assert_needs_little(&graph, &what);
        }
    }
}

#[test]
fn so_do_a_pools() {
    for (size, stride) in [(2, 2), (3, 2), (3, 1), (13, 1), (31, 4)] {
        for is_max in [true, false] {
            let graph = graph(|l| {
                let x = l.x([2, 16, 64, 64]);
                let pool = Pool::new([size, size]).stride([stride]).padding([size / 2]);
                let y = if is_max { x.max_pool(pool) } else { x.average_pool(pool) };
                grad((y * l.x(y.shape())).sum(..), x)
            });
            assert_needs_little(&graph, &format!("{size} by {stride}"));
        }
    }
}

#[test]
fn windows_that_no_binding_could_hold_are_still_not_stored() {
    let pooled = graph(|l| {
        let x = l.x([64, 32, 64, 64]);
        let y = x.max_pool(Pool::new([31, 31]).stride([1]).padding([15]));
        grad((y * l.x(y.shape())).sum(..), x)
    });
    assert_needs_little(&pooled, "a large max-pool");
    let depthwise = gradient(F32, 1024, 1024, &[axis(64, 31, 1); 2], 0);
    assert_needs_little(&depthwise, "a large depthwise convolution");
}

#[test]
fn a_pool_over_large_windows_goes_one_axis_at_a_time() {
    let pooled = |sizes: &[usize], is_max: bool| {
        graph(|l| {
            let x = l.x([2, 3, 23, 25, 21]);
            let pool = Pool::new(sizes).stride([1]).padding([1]);
            if is_max { x.max_pool(pool) } else { x.average_pool(pool) }
        })
    };
    for is_max in [true, false] {
        assert!(takes("separated-pools", &pooled(&[7, 5], is_max), Numerics::default()));
        assert!(takes("separated-pools", &pooled(&[3, 3, 3], is_max), Numerics::default()));
        assert!(!takes("separated-pools", &pooled(&[3, 3], is_max), Numerics::default()));
        assert!(!takes("separated-pools", &pooled(&[7, 5], is_max), Numerics::Exact));
    }
}
