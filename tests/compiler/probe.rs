//! Flawed drivers. The probe must find each flaw, and the chain must give right answers in spite of
//! it.

use super::{
    assert_passes, eager, function, gpu, is_on_gpu, links, named, normal, product, reason,
};
use gradloom::{
    Attention, DType, Device, DeviceBuilder, Graph, Keep, Limits, Numerics, Plan, Tensor, trace,
};

fn open(builder: DeviceBuilder, fault: &str) -> Device {
    builder.tuning(Default::default()).fault(fault.parse().unwrap()).open().unwrap()
}

/// The finding on the assumption that has these words, unless the GPU lacks that feature.
fn finding(device: &Device, words: &str) -> Option<String> {
    device.findings().into_iter().find(|line| line.contains(words))
}

/// Whether an assumption holds on the real driver.
fn holds(words: &str) -> bool {
    let found = finding(&gpu().open().unwrap(), words);
    let holds = found.is_some_and(|line| line.starts_with("holds"));
    let is_expected = std::env::var_os("GRADLOOM_EXPECT_MATRIX_UNITS").is_some();
    assert!(holds || !is_expected, "it does not hold that {words}");
    holds
}

#[track_caller]
fn assert_fails(device: &Device, words: &str) {
    let line = finding(device, words).unwrap();
    assert!(line.starts_with("FAILS"), "{line}");
}

/// The plan of a graph whose results are right on `device`.
#[track_caller]
fn checked(graph: &Graph, inputs: &[Tensor], device: &Device) -> Plan {
    let program = graph.compile(device, Numerics::default()).unwrap();
    assert_passes(program.check(named(graph, inputs)).unwrap());
    Plan::clone(&program.plan())
}

/// The same for a driver with a `flaw`, which the probe must find as a failure of the assumption
/// with these `words`. Were the probe to miss it, the results would be wrong.
#[track_caller]
fn despite(
    flaw: &str,
    words: &str,
    builder: DeviceBuilder,
    graph: &Graph,
    inputs: &[Tensor],
) -> Plan {
    let misled = open(builder.clone(), &format!("hidden-flaw:{flaw}"));
    let program = graph.compile(&misled, Numerics::default()).unwrap();
    let check = program.check(named(graph, inputs)).unwrap();
    assert!(!check.passed(), "the flaw does no harm:\n{check}");

    let device = open(builder, &format!("flaw:{flaw}"));
    assert_fails(&device, words);
    checked(graph, inputs, &device)
}

fn floats(values: &[f32]) -> [Tensor; 1] {
    [Tensor::new(values, [values.len()]).unwrap()]
}

fn softmax() -> Graph {
    function([&[8, 512]], |[x]| x.softmax(-1))
}

fn attention() -> Graph {
    function([&[32, 16]; 3], |[q, k, v]| q.attention(k, v, Attention::new()))
}

fn integer_division() -> (Graph, [Tensor; 1]) {
    let graph = trace(|t| t.output("y", t.input("x", DType::I32, [4]) / 7)).unwrap();
    (graph, [Tensor::new(&[-20, -1, 6, 700], [4]).unwrap()])
}

#[test]
fn what_most_links_assume_holds_here_within_either_limits() {
    for limits in [Limits::Adapter, Limits::WebGpu] {
        let device = gpu().limits(limits).open().unwrap();
        for words in ["integer arithmetic", "nearest even", "guards", "NaN and infinity"] {
            let line = finding(&device, words).unwrap();
            assert!(line.starts_with("holds"), "{line}");
        }
        assert_eq!(device.counters(), Default::default(), "the probe is no program's work");
    }
    assert!(Device::reference().findings().is_empty());
}

#[test]
fn a_gpu_with_wrong_integers_gets_no_work() {
    let (graph, inputs) = integer_division();
    let plan = despite("integers", "integer arithmetic", eager(), &graph, &inputs);
    assert_eq!(is_on_gpu(&plan), [false]);
    assert!(reason(&plan, "gpu map").contains("signed_divide gave"), "{plan}");

    let refusal = graph.compile(&open(gpu(), "flaw:integers"), Numerics::default()).unwrap_err();
    assert!(refusal.to_string().contains("assumes that integer arithmetic"), "{refusal}");
}

#[test]
fn floats_go_to_the_exact_links_where_nan_is_lost() {
    let graph = function([&[4]], |[x]| (x - 1.0).relu());
    let inputs = floats(&[f32::NAN, -1.0, 2.0, f32::INFINITY]);
    let plan = despite("nan", "NaN and infinity", gpu(), &graph, &inputs);
    assert_eq!(links(&plan), ["gpu exact map"]);
    assert!(reason(&plan, "gpu map").contains("assumes that NaN and infinity"), "{plan}");

    let device = open(gpu(), "flaw:nan");
    for graph in [softmax(), product(32), attention()] {
        let plan = checked(&graph, &normal(&graph), &device);
        assert!(links(&plan).iter().all(|link| link.starts_with("gpu exact")), "{plan}");
    }
}

#[test]
fn floats_go_to_the_host_where_the_guards_are_folded() {
    let graph = function([&[4]], |[x]| x.sin() * 0.0);
    let inputs = floats(&[f32::NAN, -1.0, 2.0, f32::INFINITY]);
    let device = open(eager(), "flaw:guards");
    assert_fails(&device, "guards");
    let plan = checked(&graph, &inputs, &device);
    assert_eq!(is_on_gpu(&plan), [false]);
    assert!(reason(&plan, "gpu map").contains("assumes that the guards"), "{plan}");
    assert_eq!(reason(&plan, "gpu exact map"), reason(&plan, "gpu map"));
}

#[test]
fn a_gpu_that_rounds_wrongly_keeps_only_integers_and_moves() {
    let device = open(eager(), "flaw:rounding");
    assert_fails(&device, "nearest even");
    for (graph, link) in [(softmax(), "gpu rows"), (product(32), "gpu tiles")] {
        let plan = checked(&graph, &normal(&graph), &device);
        assert_eq!(is_on_gpu(&plan), [false]);
        assert!(reason(&plan, link).contains("round to nearest even, which fails"), "{plan}");
    }
    let (graph, inputs) = integer_division();
    assert_eq!(is_on_gpu(&checked(&graph, &inputs, &device)), [true]);
    let moved = function([&[8, 4]], |[x]| x.transpose(0, 1));
    assert_eq!(is_on_gpu(&checked(&moved, &normal(&moved), &device)), [true]);
}

#[test]
fn kernels_keep_their_envelope_where_fma_is_not_fused() {
    let device = open(gpu(), "flaw:fma");
    assert_fails(&device, "fma is fused");
    let functions = function([&[512]; 2], |[x, y]| x.abs().sqrt() / y + y.abs().log());
    for graph in [functions, product(48), softmax(), attention()] {
        checked(&graph, &normal(&graph), &device);
    }
    // An unfused Newton step overflows here.
    let greatest = floats(&[f32::MAX, f32::MAX.next_down(), 3.39e38, 1.0]);
    checked(&function([&[4]], |[x]| x.sqrt()), &greatest, &device);
    checked(&function([&[4]], |[x]| x / 25.0), &greatest, &device);
}

#[test]
fn exact_keeps_its_bits_where_fma_is_not_fused() {
    let (graph, inputs) = (product(48), normal(&product(48)));
    let bytes = |device: &Device| {
        let program = graph.compile(device, Numerics::Exact).unwrap();
        program.run(named(&graph, &inputs)).unwrap().get("y").unwrap().to_bytes().unwrap()
    };
    let wanted = bytes(&Device::reference());
    assert!(bytes(&open(gpu(), "flaw:fma")) == wanted);
    if holds("fma is fused") {
        assert!(bytes(&open(gpu(), "hidden-flaw:fma")) != wanted, "the flaw does no harm");
    }
}

#[test]
fn exp_is_guarded_where_it_drops_a_nan() {
    let graph = function([&[4]], |[x]| x.exp());
    let inputs = floats(&[f32::NAN, -1.0, 2.0, f32::NEG_INFINITY]);
    if holds("exp keeps") {
        let plan = despite("exp", "exp keeps", gpu(), &graph, &inputs);
        assert!(links(&plan) == ["gpu map"] && plan.to_wgsl().contains("exponential("), "{plan}");
    }
}

#[test]
fn work_that_needs_a_long_loop_is_declined_where_those_end_early() {
    // Each remainder is a loop too, and such a driver counts the trips of all.
    let graph = function([&[128, 1 << 16]], |[x]| {
        let x = (x * 1000.0).cast(DType::I64);
        (2..7).fold(x - x.max(Keep(1)), |rest, divisor| rest % (1000 / divisor))
    });
    let is_declined = |plan: &Plan| plan.to_string().contains("one thread would loop");
    let builder = eager().limits(Limits::WebGpu);
    let device = open(builder.clone(), "flaw:loops");
    assert_fails(&device, "long loops");
    let plan = checked(&graph, &normal(&graph), &device);
    assert!(is_declined(&plan), "{plan}");
    if holds("long loops") {
        let plan = builder.open().unwrap().plan(&graph, Numerics::default()).unwrap();
        assert!(!is_declined(&plan), "{plan}");
    }
}

#[test]
fn f16_goes_by_its_bits_where_the_drivers_is_wrong() {
    let graph = trace(|t| t.output("y", t.input("x", DType::F16, [64]) * 3.0)).unwrap();
    if holds("f16 is loaded") {
        let plan = despite("f16", "f16 is loaded", gpu(), &graph, &normal(&graph));
        assert!(links(&plan) == ["gpu map"] && !plan.to_wgsl().contains("enable f16"), "{plan}");
    }
}

#[test]
fn teams_do_without_subgroups_that_are_out_of_order_or_of_an_unreported_size() {
    if !holds("consecutive") {
        return;
    }
    let graph = softmax();
    let plan = despite("subgroup-order", "consecutive", gpu(), &graph, &normal(&graph));
    assert!(links(&plan) == ["gpu rows"] && !plan.to_wgsl().contains("subgroup"), "{plan}");

    // That flaw gives subgroups of four.
    let real = gpu().open().unwrap();
    if subgroup_size(&real) > 4 && !finding(&real, "expected size").unwrap().contains("confirmed") {
        let device = open(gpu(), "flaw:subgroup-size");
        assert_fails(&device, "expected size");
        assert!(!checked(&graph, &normal(&graph), &device).to_wgsl().contains("subgroup"));
    }
}

fn on_matrix_units() -> DeviceBuilder {
    gpu().chain(["gpu matrices", "gpu tiles"])
}

#[test]
fn products_go_to_tiles_where_matrix_units_or_what_they_need_are_wrong() {
    if !holds("matrix units give") {
        return;
    }
    let graph = product(32);
    let plan = despite("matrices", "matrix units give", on_matrix_units(), &graph, &normal(&graph));
    assert_eq!(links(&plan), ["gpu tiles"]);
    assert!(reason(&plan, "gpu matrices").contains("assumes that matrix units"), "{plan}");

    for (flaw, words) in [("f16", "f16 is loaded"), ("subgroup-order", "consecutive threads")] {
        let device = open(on_matrix_units(), &format!("flaw:{flaw}"));
        let plan = checked(&graph, &normal(&graph), &device);
        assert!(links(&plan) == ["gpu tiles"] && reason(&plan, "gpu matrices").contains(words));
    }
}

#[test]
fn a_probe_that_cannot_run_has_failed_and_says_why() {
    let (graph, empty_cache) = (softmax(), tempfile::tempdir().unwrap());
    let device = open(eager().cache(empty_cache.path()), "probe:1");
    let plan = checked(&graph, &normal(&graph), &device);
    assert_eq!(is_on_gpu(&plan), [false]);
    assert!(reason(&plan, "gpu rows").contains("did not run, as the GPU cannot compile"), "{plan}");
}

fn subgroup_size(device: &Device) -> usize {
    let line = finding(device, "expected size").unwrap();
    let number = line.split(['(', ',', ')']).nth(1);
    number.and_then(|number| number.parse().ok()).unwrap_or_else(|| panic!("{line}"))
}

/// How far the shuffles of a plan reach.
fn shuffle_reach(plan: &Plan) -> usize {
    let wgsl = plan.to_wgsl();
    let distance = |call: &str| -> Option<usize> {
        call.split_once("u)")?.0.rsplit([' ', '\n']).next()?.parse().ok()
    };
    2 * wgsl.split("subgroupShuffleXor(").skip(1).filter_map(distance).max().unwrap_or(0)
}

#[test]
fn a_range_of_sizes_leaves_whole_subgroups_and_matrix_units_to_pipelines_that_confirm_theirs() {
    if !holds("expected size") {
        return;
    }
    let (graph, device) = (softmax(), open(gpu(), "subgroup-range"));
    let plan = checked(&graph, &normal(&graph), &device);
    let size = subgroup_size(&device);
    assert_eq!(shuffle_reach(&plan), size);
    assert_eq!(plan.to_wgsl().contains("self-test"), size > 4);

    if holds("matrix units give") {
        let graph = product(32);
        let plan = checked(&graph, &normal(&graph), &open(on_matrix_units(), "subgroup-range"));
        assert!(links(&plan) == ["gpu matrices"] && plan.to_wgsl().contains("self-test"), "{plan}");
    }
}

#[test]
fn a_program_is_planned_again_if_a_pipeline_gets_smaller_subgroups_than_the_probe() {
    if !holds("expected size") {
        return;
    }
    let (graph, device) = (softmax(), open(gpu(), "hidden-flaw:subgroup-size"));
    let plan = checked(&graph, &normal(&graph), &device);
    assert!(links(&plan) == ["gpu rows"] && shuffle_reach(&plan) == 4, "{}", plan.to_wgsl());

    if holds("matrix units give") {
        let (graph, device) = (product(32), open(on_matrix_units(), "hidden-flaw:subgroup-size"));
        let plan = checked(&graph, &normal(&graph), &device);
        assert_eq!(links(&plan), ["gpu tiles"]);
        assert!(reason(&plan, "gpu matrices").contains("the driver chose another size"), "{plan}");
    }
}

#[test]
fn finite_work_is_right_even_if_no_test_for_nan_or_infinity_is() {
    let device = open(gpu(), "hidden-flaw:nan");
    let zeros_and_ones = floats(&[0.0, -0.0, 1.0, 1.0]);
    let functions: [for<'t> fn(gradloom::Value<'t>) -> gradloom::Value<'t>; 7] = [
        |x| x.sqrt(),
        |x| x / (x + 2.0),
        |x| x.asin() + x.acos(),
        |x| (x + 1.0).acosh(),
        |x| (x * 400.0 - 200.0).sigmoid() + (x * 400.0 - 200.0).tanh(),
        |x| x.pow(x + 2.0),
        |x| (x - x.abs()).pow(2.0).sum(..).sqrt(),
    ];
    for body in functions {
        checked(&function([&[4]], |[x]| body(x)), &zeros_and_ones, &device);
    }
    for queries in [1, 24] {
        let causal = function([&[queries, 8], &[24, 8]], |[q, k]| {
            q.attention(k, k, Attention::new().causal())
        });
        checked(&causal, &normal(&causal), &device);
    }
}
