//! GPUs of other sizes and speeds than the one that the layouts were measured on.

use super::{assert_passes, auto, function, gpu, is_on_gpu, named, normal, product, run};
use gradloom::{Attention, Conv, Device, DeviceProfile, Function, Graph, Numerics, Tensor};

const TINY: DeviceProfile = DeviceProfile { cores: 2, ..DeviceProfile::SMALL };
/// So slow that no dispatch would end in time. Layouts do not depend on that.
const CRAWLING: DeviceProfile = DeviceProfile { flops: 1000, ..TINY };

fn device(profile: DeviceProfile) -> Device {
    gpu().profile(profile).tuning(Default::default()).open().unwrap()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[test]
fn a_small_gpu_gets_other_layouts_and_the_right_answers() {
    let graphs = [
        function([&[96, 1500], &[1500, 80]], |[a, b]| a.matmul(b)),
        function([&[1, 2048], &[2048, 96]], |[x, weight]| x.matmul(weight)),
        function([&[1, 512], &[600, 512]], |[x, weight]| x.linear(weight)),
        function([&[3, 100_000]], |[x]| x.abs().sum(1)),
        function([&[3000, 256]], |[x]| x.abs().sum(0)),
        function([&[128, 512]], |[x]| x.softmax(1)),
        function([&[2, 8, 24, 24], &[8, 1, 3, 3]], |[x, w]| x.conv(w, Conv::new().groups(8))),
    ];
    let large = device(DeviceProfile::LARGE);
    let small = [TINY, DeviceProfile::SMALL.with_cores(7)].map(device);
    for graph in &graphs {
        let source = |device: &Device| device.plan(graph, Numerics::default()).unwrap().to_wgsl();
        assert!(source(&small[0]) != source(&large), "{}", source(&large));
        for device in &small {
            let program = graph.compile(device, Numerics::default()).unwrap();
            assert_passes(program.check(named(graph, &normal(graph))).unwrap());
        }
    }
}

#[test]
fn a_slow_gpu_gets_only_larger_work() {
    let takes = |profile, side| {
        let device = auto().threads(2).profile(profile).open().unwrap();
        is_on_gpu(&device.plan(&product(side), Numerics::default()).unwrap()) == [true]
    };
    let distant = DeviceProfile { round_trip_nanoseconds: 2_000_000, ..DeviceProfile::SMALL };
    assert!(takes(DeviceProfile::LARGE, 320) && !takes(distant, 320) && takes(distant, 2048));
    assert!(!takes(DeviceProfile { flops: 10_000_000_000, ..distant }, 2048));
}

/// The bits of a run, and its dispatches and submits.
fn counted(graph: &Graph, device: &Device) -> (Vec<u32>, u64, u64) {
    let before = device.counters();
    let result = bits(&run(graph, device, &normal(graph)));
    let after = device.counters();
    (result, after.dispatches - before.dispatches, after.submits - before.submits)
}

#[test]
fn a_long_dispatch_runs_in_parts_with_the_same_bits() {
    let [quick, slow] = [TINY, CRAWLING].map(device);
    let heads: &[usize] = &[3, 4, 70, 16];
    for graph in [
        function([&[5, 200, 40], &[5, 40, 260]], |[a, b]| a.matmul(b)),
        function([&[70_001]], |[x]| x.sin() * x),
        function([&[300, 1000]], |[x]| x.sum(1)),
        function([&[300, 500]], |[x]| x.softmax(1)),
        function([heads; 3], |[q, k, v]| q.attention(k, v, Attention::new())),
    ] {
        let (whole, whole_dispatches, _) = counted(&graph, &quick);
        let (in_parts, dispatches, submits) = counted(&graph, &slow);
        let plan = slow.plan(&graph, Numerics::default()).unwrap();
        assert!(in_parts == whole, "{plan}");
        assert!(dispatches > whole_dispatches && submits > dispatches, "{plan}");
        assert_eq!(plan.kernels()[0].dispatches() as u64, dispatches);
    }
}

#[test]
fn shaders_that_shapes_share_run_in_parts_too() {
    let results = |profile| {
        let function = Function::new(&device(profile), Numerics::default(), |t, inputs| {
            t.output("y", inputs.get("x").softmax(1))
        });
        Vec::from_iter((200..206).map(|rows| {
            let x = Tensor::normal([rows, 300], 1.0, 0).unwrap();
            bits(&function.run([("x", &x)]).unwrap().get("y").unwrap().to_vec().unwrap())
        }))
    };
    assert!(results(CRAWLING) == results(TINY));
}
