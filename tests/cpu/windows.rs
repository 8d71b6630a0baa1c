//! Convolutions, pools and their gradients: their bits, and the memory that they need.

use super::kernels::{assert_exact, function};
use super::{assert_within_envelope, cpu, seeded};
use gradloom::DType::{self, BF16, F16, F32, F64};
use gradloom::{Conv, Device, Graph, Numerics, Pool, Value, trace, vjp};

/// A convolution with both its gradients.
fn convolution(dtype: DType, image: &[usize], filters: &[usize], options: Conv) -> Graph {
    function(dtype, [image, filters], |[x, filters]| {
        with_gradients(x.conv(filters, options), [x, filters])
    })
}

fn with_gradients<'t, const N: usize>(y: Value<'t>, operands: [Value<'t>; N]) -> Value<'t> {
    let cotangent = y.tracer().input("cotangent", y.dtype(), y.shape());
    for (number, gradient) in vjp(y, operands, cotangent).into_iter().enumerate() {
        y.tracer().output(&format!("gradient {number}"), gradient);
    }
    y
}

#[track_caller]
fn assert_right(graph: &Graph) {
    assert_exact(graph);
    assert_within_envelope(graph, &seeded(graph));
}

#[test]
fn depthwise_convolutions_take_any_window() {
    let options = |channels: usize| Conv::new().groups(channels);
    // Many small planes in a task, and one plane in several bands.
    assert_right(&convolution(F32, &[2, 53, 7, 7], &[53, 1, 5, 5], options(53).padding([2])));
    assert_right(&convolution(F32, &[1, 2, 70, 45], &[2, 1, 3, 3], options(2).padding([1])));
    // More taps than one block of a sum, and a row that is longer than a band.
    assert_right(&convolution(F32, &[1, 2, 12, 13], &[2, 1, 19, 17], options(2).padding([9])));
    assert_right(&convolution(F32, &[2, 2, 1400], &[2, 1, 5], options(2).dilation([40])));
    for stride in [2, 3, 17] {
        let strided = options(3).stride([2, stride]).uneven_padding([0, 3], [2, 1]);
        assert_right(&convolution(F32, &[2, 3, 11, 60], &[6, 1, 4, 5], strided));
    }
    assert_right(&convolution(F32, &[2, 4, 5, 6, 7], &[2, 2, 2, 3, 2], options(2).padding([1])));
    for dtype in [F16, BF16, F64] {
        assert_exact(&convolution(dtype, &[2, 3, 9, 19], &[3, 1, 3, 3], options(3).padding([1])));
    }
}

#[test]
fn channels_may_come_last() {
    for groups in [1, 18] {
        assert_right(&function(F32, [&[2, 9, 8, 18], &[18, 18 / groups, 3, 3]], |[x, filters]| {
            let options = Conv::new().padding([1]).groups(groups);
            let y = x.permute([0, 3, 1, 2]).conv(filters, options).permute([0, 2, 3, 1]);
            with_gradients(y, [x, filters])
        }));
    }
}

#[test]
fn windows_are_packed_from_rows_of_any_length() {
    for (side, stride) in [(2, 1), (7, 1), (14, 2), (21, 4)] {
        let options = Conv::new().stride([stride]).padding([1]);
        assert_right(&convolution(F32, &[2, 30, side, side], &[7, 30, 3, 3], options));
    }
    // The image is smaller than a vector.
    assert_exact(&convolution(F32, &[1, 1, 3, 3], &[7, 1, 2, 2], Conv::new()));
    assert_exact(&convolution(F16, &[1, 5, 9, 9], &[7, 5, 3, 3], Conv::new().padding([1])));
}

#[test]
fn padding_that_dwarfs_the_image_is_made_on_demand() {
    for stride in [1, 2] {
        let options = Conv::new().stride([stride]).dilation([20]).padding([21]);
        assert_right(&convolution(F32, &[6, 6, 3, 4], &[5, 6, 3, 3], options));
        assert_exact(&function(F32, [&[37, 3, 4]], |[x]| {
            let pool = Pool::new([3, 3]).stride([stride]).dilation([20]).padding([21]);
            with_gradients(x.max_pool(pool), [x])
        }));
    }
}

#[test]
fn pools_and_their_gradients_take_any_window() {
    let cases: [(&[usize], Pool); 5] = [
        // In slabs, and in bands of one plane.
        (&[2, 48, 36, 37], Pool::new([3, 3]).stride([3]).padding([1])),
        (&[1, 1, 90, 71], Pool::new([3, 2]).stride([2, 1]).dilation([2]).padding([1])),
        (&[2, 3, 20, 19], Pool::new([17, 16]).stride([1]).padding([1])),
        (&[2, 3, 500], Pool::new([4]).stride([3]).ceil()),
        (&[2, 5, 6, 7], Pool::new([2, 3, 2]).stride([1, 2, 3]).padding([1])),
    ];
    for (shape, pool) in cases {
        assert_exact(&function(F32, [shape], |[x]| {
            with_gradients(x.max_pool(pool.clone()) + x.average_pool(pool), [x])
        }));
    }
    // A half type is rounded after each axis is folded.
    assert_exact(&function(F16, [&[3, 9, 11]], |[x]| {
        with_gradients(x.max_pool(Pool::new([3, 3]).stride([1]).padding([1])), [x])
    }));
}

#[test]
fn transposed_convolutions_fold_all_axes_at_once() {
    for (groups, extra) in [(1, 0), (1, 2), (4, 0), (4, 2)] {
        let options =
            Conv::new().stride([3, 2]).padding([1]).output_padding([extra]).groups(groups);
        assert_right(&function(F32, [&[2, 4, 9, 20], &[4, 2, 4, 5]], |[x, filters]| {
            x.conv_transpose(filters, options)
        }));
    }
}

/// Windows of one size, stride and dilation along each axis of an image.
#[derive(Clone, Copy, Debug)]
struct Case {
    image: &'static [usize],
    size: usize,
    stride: usize,
    dilation: usize,
}

const fn case(image: &'static [usize], size: usize, stride: usize, dilation: usize) -> Case {
    Case { image, size, stride, dilation }
}

const IMAGES: &[usize] = &[8, 32, 64, 64];
const CASES: [Case; 13] = [
    case(IMAGES, 3, 1, 1),
    case(IMAGES, 3, 2, 1),
    case(IMAGES, 7, 1, 1),
    case(IMAGES, 31, 1, 1),
    case(IMAGES, 5, 2, 3),
    case(&[32, 32, 33, 33], 3, 1, 36),
    case(&[1, 1, 1024, 1024], 31, 1, 1),
    case(&[8, 16, 8000], 1000, 1, 1),
    case(&[8, 16, 8000], 1000, 7, 1),
    case(&[2, 16, 32, 32, 32], 5, 2, 1),
    // In these the results are most of the memory, or the folds are nested deeply.
    case(IMAGES, 7, 2, 1),
    case(IMAGES, 31, 4, 1),
    case(&[2, 16, 32, 32, 32], 3, 1, 1),
];

impl Case {
    fn window(self) -> Vec<usize> {
        vec![self.size; self.image.len() - 2]
    }

    fn padding(self) -> [usize; 1] {
        [(self.size - 1) * self.dilation / 2]
    }

    fn filters<'t>(self, x: Value<'t>, groups: usize) -> (Value<'t>, Conv) {
        let channels = self.image[1];
        let shape = [&[channels, channels / groups], &self.window()[..]].concat();
        let options = Conv::new().stride([self.stride]).dilation([self.dilation]);
        (x.tracer().input("filters", F32, shape), options.padding(self.padding()).groups(groups))
    }

    /// Dense, grouped and depthwise.
    fn groups(self) -> [usize; 3] {
        [1, self.image[1].min(4), self.image[1]]
    }

    /// Asserts the bound for the results that `body` makes of the image.
    #[track_caller]
    fn assert_needs_little(
        self,
        numerics: Numerics,
        body: impl for<'t> FnOnce(Value<'t>) -> Vec<Value<'t>>,
    ) {
        let mut elements = 0;
        let graph = trace(|t| {
            for (number, y) in body(t.input("x", F32, self.image)).into_iter().enumerate() {
                elements += y.shape().iter().product::<usize>();
                t.output(&format!("y{number}"), y);
            }
        });
        let graph = graph.unwrap();
        elements +=
            graph.inputs().map(|(.., shape)| shape.iter().product::<usize>()).sum::<usize>();
        let device = cpu(&Device::simd_levels()[0], 2);
        let plan = device.plan(&graph, numerics).unwrap();
        let times = plan.peak_bytes() as f64 / (4 * elements) as f64;
        assert!(times <= 4.0, "{self:?} takes {times:.1} times under {numerics}:\n{plan}");
    }

    /// The same for a convolution's two gradients, and for a transposed convolution.
    #[track_caller]
    fn assert_convolutions_need_little(self, numerics: Numerics, groups: usize) {
        self.assert_needs_little(numerics, |x| {
            let (filters, options) = self.filters(x, groups);
            let y = x.conv(filters, options);
            vjp(y, [x, filters], cotangent(y)).into()
        });
        self.assert_needs_little(numerics, |x| {
            let (filters, options) = self.filters(x, groups);
            vec![x.conv_transpose(filters, options)]
        });
    }
}

fn cotangent(y: Value<'_>) -> Value<'_> {
    y.tracer().input("cotangent", F32, y.shape())
}

#[test]
fn a_convolutions_gradients_need_at_most_four_times_their_operands_and_results() {
    for case in CASES {
        for groups in case.groups() {
            case.assert_convolutions_need_little(Numerics::default(), groups);
            case.assert_convolutions_need_little(Numerics::Exact, groups);
        }
    }
}

#[test]
fn so_does_a_pools_gradient() {
    for case in CASES.into_iter().chain([case(&[128, 32, 14, 14], 31, 1, 1)]) {
        let pool = Pool::new(case.window()).stride([case.stride]).dilation([case.dilation]);
        let pool = pool.padding(case.padding());
        for numerics in [Numerics::default(), Numerics::Exact] {
            for is_max in [true, false] {
                case.assert_needs_little(numerics, |x| {
                    let pool = pool.clone();
                    let y = if is_max { x.max_pool(pool) } else { x.average_pool(pool) };
                    vec![vjp(y, x, cotangent(y))]
                });
            }
        }
    }
}
