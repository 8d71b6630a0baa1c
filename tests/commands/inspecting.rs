//! `explain`, `emit`, `check`, `bench`, `cliffs` and `devices`.

use super::{Folder, exits_with};
use serde_json::Value;

fn json(text: String) -> Value {
    serde_json::from_str(&text).unwrap()
}

#[test]
fn explain_says_where_each_kernel_runs_and_who_declined_it() {
    let folder = Folder::with_model();
    let kernel = |flags: &str| {
        json(folder.succeeds(&format!("explain model --format json {flags}")))["kernels"][0].clone()
    };
    assert_eq!(kernel("--backend gpu")["backend"], "gpu");
    assert_eq!(kernel("--backend reference")["backend"], "reference");

    let exact = kernel("--backend gpu --numerics exact");
    assert!(exact["link"].as_str().unwrap().starts_with("gpu exact"), "{exact}");
    let text = folder.succeeds("explain model --backend gpu --numerics exact");
    let refusals = exact["declined"].as_array().unwrap();
    assert!(!refusals.is_empty());
    for word in refusals
        .iter()
        .flat_map(|refusal| [&refusal["link"], &refusal["reason"]])
        .chain([&exact["kernel"]])
    {
        assert!(text.contains(word.as_str().unwrap()), "{word} is not in\n{text}");
    }
}

#[test]
fn explain_and_profile_write_pages_graphs_and_traces() {
    let folder = Folder::with_model();
    assert!(folder.succeeds("explain model --format dot").starts_with("digraph plan {"));
    let page = folder.succeeds("explain model --format html --target webgpu");
    assert!(page.contains("<h1>model</h1>") && page.contains("@compute"));
    assert!(
        folder.succeeds("profile model --format html --backend cpu").contains("Time by category")
    );
    let times = json(folder.succeeds("profile model --format json --backend cpu"));
    assert_eq!(times["kernels"][0]["runs"], 1, "{times}");
    let trace = json(folder.succeeds("profile model --format perfetto --backend cpu"));
    assert!(
        trace["traceEvents"].as_array().unwrap().iter().any(|event| event["cat"] == "matmul"),
        "{trace}"
    );
}

#[test]
fn the_chain_its_thresholds_and_the_adapter_are_options() {
    let folder = Folder::with_model();
    let link = |flags: &[&str]| {
        let output = exits_with(0, folder.command("explain model --format json").args(flags));
        json(String::from_utf8(output.stdout).unwrap())["kernels"][0]["link"].clone()
    };
    assert_eq!(link(&["--chain", "cpu exact,cpu simd"]), "cpu exact");
    assert_eq!(link(&["--adapter", "0"]), "cpu simd");
    assert_eq!(
        link(&["--adapter", "0", "--chain", "gpu matvec", "--threshold", "gpu matvec=0"]),
        "gpu matvec"
    );
    folder.fails("explain model --adapter 99", 1, "there is no GPU adapter 99");
}

#[test]
fn emit_prints_shaders_and_the_rewritten_graph() {
    let folder = Folder::with_model();
    let wgsl = folder.succeeds("emit model");
    assert!(wgsl.contains("@compute"), "{wgsl}");
    assert_eq!(wgsl, folder.succeeds("emit model --format wgsl --target webgpu"));
    let ir = folder.succeeds("emit model --format ir");
    assert!(ir.contains("dot") && !ir.contains("reshape"), "{ir}");
}

#[test]
fn emit_prints_stablehlo_and_writes_the_weights_that_it_takes() {
    let folder = Folder::with_model();
    let module = folder.succeeds("emit model --format stablehlo --weights out");
    assert_eq!(module, super::affine().to_stablehlo().unwrap());
    assert!(module.contains("\"parameter/weight\""), "{module}");
    assert_eq!(folder.read("out", "parameter/weight"), [1.0, 2.0, 3.0, 4.0, -5.0, -6.0]);
    folder.fails(
        "emit model --format stablehlo --weights model.safetensors",
        1,
        "one of the model's own files",
    );
}

#[test]
fn check_takes_a_model_or_the_kernel_families() {
    let folder = Folder::with_model();
    assert!(folder.succeeds("check model --backend gpu").contains("kernels keep their bounds"));
    let on_cpu = folder.succeeds("check model --backend cpu --input in");
    let errors = "output \"y\": largest absolute error 0.0e0, largest relative error 0.0e0, worst \
                  index [0, 0]";
    assert!(
        on_cpu.contains("all 1 kernels keep their bounds") && on_cpu.contains(errors),
        "{on_cpu}"
    );
    let families = folder.succeeds("check --backend gpu --only cumsum");
    assert!(families.contains("ok      cumsum") && !families.contains("matmul"), "{families}");
    folder.fails("check --only nothing", 1, "no kernel family's name contains \"nothing\"");
}

#[test]
fn check_names_the_line_of_a_saved_graph_that_makes_a_nan() {
    let folder = Folder::with_model();
    let graph = gradloom::trace(|t| {
        t.output("y", (-t.input("x", gradloom::DType::F32, [1, 2])).log() + 1.0)
    });
    graph.unwrap().save(folder.path("model")).unwrap();
    let text = std::fs::read_to_string(folder.path("model")).unwrap();
    let line = 1 + text.lines().position(|line| line.contains("= log")).unwrap();
    let report = folder.succeeds("check model --input in");
    assert!(
        report.contains(&format!("from line {line}: element [0, 0] is NaN, which `log` makes")),
        "{report}"
    );
}

#[test]
fn bench_prints_nothing_but_json_when_asked_to() {
    let rows =
        json(Folder::new().succeeds("bench gemm_f32_1024 --json --backend gpu --limits webgpu"));
    let [row] = &rows.as_array().unwrap()[..] else { panic!("{rows}") };
    assert_eq!(row["name"], "gemm_f32_1024");
    assert!(row["median_ms"].as_f64().unwrap() > 0.0);
}

#[test]
fn bench_times_a_model_forward_or_as_a_step() {
    let folder = Folder::with_model();
    let timing = |flags: &str| {
        json(folder.succeeds(&format!("bench model --json --input in --output out {flags}")))[0]
            .clone()
    };
    let forward = timing("--backend gpu");
    assert_eq!(folder.read("out", "y"), [15.0, 31.0, 0.0]);
    assert_eq!((&forward["kernels"], &forward["host_kernels"]), (&1.into(), &0.into()));
    for figure in ["median_ms", "first_ms", "planned_bytes"] {
        assert!(forward[figure].as_f64().unwrap() > 0.0, "{forward}");
    }

    let step = timing("--train --backend cpu");
    super::assert_close(&folder.read("out", "loss"), &[(225.0 + 961.0) / 3.0], 1e-3);
    assert_eq!(step["host_kernels"], step["kernels"]);
    let plan = json(folder.succeeds("explain model --train --backend cpu --format json"));
    assert_eq!(step["kernels"], plan["kernels"].as_array().unwrap().len());
    assert!(step["kernels"].as_u64().unwrap() > 1);

    folder.fails("bench model --output model.safetensors", 1, "one of the model's own files");
    folder.fails("bench missing.onnx", 1, "there is no such file");
}

#[test]
fn cliffs_lists_the_cases_that_it_is_asked_for() {
    let folder = Folder::new();
    let report = folder.succeeds("cliffs dropout --backend cpu");
    assert!(report.starts_with("2 cases on the host"), "{report}");
    assert!(
        report.contains("\ndropout NxN  ") && report.contains("\ndropout NxN grad"),
        "{report}"
    );
    folder.fails("cliffs nothing", 1, "no case's name contains");
}

#[test]
fn devices_lists_each_adapter() {
    let (listed, adapters) = (Folder::new().succeeds("devices"), gradloom::Device::adapters());
    assert!(
        !adapters.is_empty() && adapters.iter().all(|adapter| listed.contains(adapter)),
        "{listed}"
    );
}
