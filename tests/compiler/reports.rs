//! Plans and profiles as pages, graphs and traces.

use super::cpu;
use gradloom::DType::F32;
use gradloom::{Graph, Numerics, Parameter, Plan, Target, Tensor, trace};

/// `layers` equal layers between an input and an output that are both called `name`, as each weight
/// is too.
fn network(name: &str, layers: usize) -> Graph {
    let weight = |layer| {
        Parameter::new(
            &format!("{name}{layer}"),
            Tensor::normal([32, 32], 0.2, layer as u64).unwrap(),
        )
    };
    let weights = Vec::from_iter((0..layers).map(weight));
    let graph = trace(|t| {
        let x = weights
            .iter()
            .fold(t.input(name, F32, [24, 32]), |x, weight| x.linear(weight).relu().softmax(-1));
        t.output(name, x);
    });
    graph.unwrap()
}

fn plan(graph: &Graph) -> Plan {
    graph.plan(Target::WebGpu, Numerics::default()).unwrap()
}

#[test]
fn a_page_has_each_kernel_with_its_source_its_refusals_and_its_shader() {
    let plan = plan(&network("x", 1));
    let page = plan.to_html("A network");
    let (first, shader) = (&plan.kernels()[0], plan.to_wgsl());
    let parts = [
        &first.name(),
        first.link(),
        first.declined()[0].link(),
        file!(),
        shader.lines().next().unwrap(),
    ];
    for part in parts.into_iter().chain(["<h1>A network</h1>", "3 → 2"]) {
        assert!(page.contains(part), "{part:?} is not in\n{page}");
    }
}

#[test]
fn a_page_has_the_rules_that_fired() {
    let graph =
        super::function([&[8, 16], &[16, 16], &[16]], |[x, weight, bias]| x.linear(weight) + bias);
    assert!(
        plan(&graph)
            .to_html("")
            .contains("<code>bias</code></td><td class=\"number\">1</td><td>none")
    );
}

#[test]
fn repeated_layers_are_shown_once() {
    let [few, many] = [3, 40].map(|layers| plan(&network("x", layers)).to_html(""));
    assert_eq!(many.matches("<b>×40</b>").count(), 2, "once before fusion, and once after");
    assert_eq!([&few, &many].map(|page| page.matches("class=\"step\"").count()), [5, 5]);
    assert_eq!(many.matches("<details>").count(), 2);
}

#[test]
fn names_are_shown_as_text_and_never_as_markup() {
    let name = "\"'></a></style><script>alert(1)</script>&lt;\\N\n";
    let [odd, plain] = [name, "x"].map(|name| {
        let (graph, x) = (network(name, 1), Tensor::normal([24, 32], 1.0, 0).unwrap());
        let program = graph.compile(&cpu().open().unwrap(), Numerics::default()).unwrap();
        [plan(&graph).to_html(name), program.profile([(name, &x)]).unwrap().to_html(name)]
    });
    for page in &odd {
        assert!(page.contains(
            "&quot;'&gt;&lt;/a&gt;&lt;/style&gt;&lt;script&gt;alert(1)&lt;/script&gt;&amp;lt;"
        ));
        assert!(!page.contains("<script") && !page.contains("://"), "{page}");
    }
    let syntax = |page: &str| String::from_iter(page.matches(['<', '>', '"']));
    assert_eq!(syntax(&odd[0]), syntax(&plain[0]));

    let dot = plan(&network(name, 1)).to_dot();
    assert!(
        dot.contains(
            r#"[label="input \"'></a></style><script>alert(1)</script>&amp;lt;\\N\n\nf32[24, 32]"]"#
        ),
        "{dot}"
    );
}

#[test]
fn a_dot_graph_joins_leaves_kernels_and_outputs() {
    let dot = plan(&network("x", 2)).to_dot();
    let edges = Vec::from_iter(
        dot.lines().map(str::trim).filter(|line| line.starts_with('k') && line.contains("->")),
    );
    assert_eq!(edges, ["k0 -> k1", "k1 -> k2", "k2 -> k3", "k3 -> p0"]);
    assert_eq!(
        dot.lines().filter(|line| line.trim().starts_with('v') && line.contains("->")).count(),
        3
    );
}

#[test]
fn a_trace_lays_the_kernels_end_to_end_beside_the_memory_in_use() {
    let program = network("x", 2).compile(&cpu().open().unwrap(), Numerics::default()).unwrap();
    let profile = program.profile([("x", &Tensor::normal([24, 32], 1.0, 0).unwrap())]).unwrap();
    let trace: serde_json::Value = serde_json::from_str(&profile.to_perfetto()).unwrap();
    let events = |phase| {
        Vec::from_iter(
            trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == phase),
        )
    };
    assert_eq!(events("X").len(), 4);
    let mut clock = 0.0;
    for (event, (kernel, time)) in events("X").into_iter().zip(profile.kernels()) {
        assert_eq!(event["name"], kernel.name());
        assert!((event["ts"].as_f64().unwrap() - clock).abs() < 1e-3, "{event}");
        clock += time.as_secs_f64() * 1e6;
    }
    // Two weights and the input, and then one result, or a result and its operand.
    let (stored, result) = (4 * (2 * 32 * 32 + 24 * 32), 4 * 24 * 32);
    let memory = Vec::from_iter(
        events("C").into_iter().map(|event| event["args"]["bytes"].as_u64().unwrap()),
    );
    assert_eq!(memory, [1, 2, 2, 2].map(|results| stored + results * result));
}

#[test]
fn a_graph_without_kernels_has_reports_too() {
    let program =
        trace(|_| ()).unwrap().compile(&cpu().open().unwrap(), Numerics::default()).unwrap();
    let profile = program.profile([]).unwrap();
    for report in [profile.to_html(""), profile.to_perfetto(), program.plan().to_dot()] {
        assert!(!report.contains("NaN"), "{report}");
    }
}

#[test]
fn layers_of_unlike_depth_are_not_folded_together() {
    let graph = trace(|t| {
        for (number, depth) in [8, 8, 8, 8, 64].into_iter().enumerate() {
            let x = t.input(&format!("x{number}"), F32, [8, depth]);
            t.output(&format!("y{number}"), x.linear(x));
        }
    });
    assert_eq!(plan(&graph.unwrap()).to_html("").matches("<b>×4</b>").count(), 2);
}

#[test]
fn a_slice_counts_as_the_bytes_that_it_reads() {
    let graph = trace(|t| t.output("y", t.input("x", F32, [4096, 256]).at(0, 7).exp())).unwrap();
    assert!(plan(&graph).to_html("").contains("2.0 KiB read and written"));
}
