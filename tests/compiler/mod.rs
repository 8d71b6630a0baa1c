//! Plans, kernels and the runtime.

mod assertions;
mod attention;
mod bytes;
mod chain;
mod checking;
mod control;
mod decoding;
mod exact;
mod exact_functions;
mod exact_order;
mod failure;
mod indexing;
mod infinite_filters;
#[cfg(feature = "wgpu-31")]
mod interop;
mod kernels;
mod killed;
mod large;
mod loops;
mod memory;
mod overlap;
mod placement;
mod preparation;
mod probe;
mod profiles;
mod reports;
mod runtime;
mod shapes;
mod snapshots;
mod streaming;
mod strips;
mod translation;
mod tuning;
mod waiting;

use gradloom::{
    Backend, Check, DType, Device, DeviceBuilder, Graph, Limits, Numerics, Parameter, Plan,
    Processor, Tensor, Value, trace,
};

fn gpu() -> DeviceBuilder {
    Device::builder().backend(Backend::Gpu)
}

/// The same, with small products going where large ones do.
fn unsliced() -> DeviceBuilder {
    gpu().chain(Device::links().into_iter().filter(|&link| link != "gpu sliced tiles"))
}

/// `auto` as on a machine with a GPU.
fn auto() -> DeviceBuilder {
    Device::builder().allow_software().tuning(Default::default())
}

/// The same, with work of any size going to the GPU.
fn eager() -> DeviceBuilder {
    let on_gpu = Device::links().into_iter().filter(|link| link.starts_with("gpu"));
    on_gpu.fold(auto(), |builder, link| builder.threshold(link, 0.0))
}

fn cpu() -> DeviceBuilder {
    Device::builder().backend(Backend::Cpu)
}

/// The GPU as it is, and within WebGPU's default limits.
fn gpus() -> [Device; 2] {
    [Limits::Adapter, Limits::WebGpu]
        .map(|limits| gpu().limits(limits).tuning(Default::default()).open().unwrap())
}

/// The graph of a function of f32 inputs, which are named by their positions. Its output is `y`.
fn function<const N: usize>(
    shapes: [&[usize]; N],
    body: impl for<'t> FnOnce([Value<'t>; N]) -> Value<'t>,
) -> Graph {
    trace(|t| {
        t.output(
            "y",
            body(std::array::from_fn(|at| t.input(&at.to_string(), DType::F32, shapes[at]))),
        )
    })
    .unwrap()
}

fn normal(graph: &Graph) -> Vec<Tensor> {
    let input =
        |((_, dtype, shape), seed)| Tensor::normal(shape, 1.0, seed).unwrap().cast(dtype).unwrap();
    graph.inputs().zip(0..).map(input).collect()
}

fn named<'a>(
    graph: &'a Graph,
    inputs: &'a [Tensor],
) -> impl Iterator<Item = (&'a str, &'a Tensor)> {
    graph.inputs().map(|(name, ..)| name).zip(inputs)
}

fn run(graph: &Graph, device: &Device, inputs: &[Tensor]) -> Vec<f32> {
    let outputs =
        graph.compile(device, Numerics::default()).unwrap().run(named(graph, inputs)).unwrap();
    outputs.get("y").unwrap().to_vec().unwrap()
}

#[track_caller]
fn assert_passes(check: Check) {
    assert!(check.passed(), "{check}");
}

/// Why a link declined the first kernel.
#[track_caller]
fn reason<'p>(plan: &'p Plan, link: &str) -> &'p str {
    let declined = plan.kernels()[0].declined().iter().find(|declined| declined.link() == link);
    declined.unwrap_or_else(|| panic!("{link} did not decline in\n{plan}")).reason()
}

fn is_on_gpu(plan: &Plan) -> Vec<bool> {
    plan.kernels().iter().map(|kernel| kernel.processor() == Processor::Gpu).collect()
}

fn product(side: usize) -> Graph {
    function([&[side, side], &[side, side]], |[a, b]| a.matmul(b))
}

fn values(parameter: &Parameter) -> Vec<f32> {
    parameter.get().unwrap().to_vec().unwrap()
}

fn links(plan: &Plan) -> Vec<&str> {
    plan.kernels().iter().map(|kernel| kernel.link()).collect()
}
