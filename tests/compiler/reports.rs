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
    for report in
        [profile.to_html(""), profile.to_json(), profile.to_perfetto(), program.plan().to_dot()]
    {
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

fn weight<const RANK: usize>(name: &str, shape: [usize; RANK]) -> Parameter {
    Parameter::new(name, Tensor::normal(shape, 0.2, 0).unwrap())
}

/// The text between each `start` and the next `end`.
fn between<'t>(text: &'t str, start: &str, end: &str) -> Vec<&'t str> {
    text.split(start).skip(1).map(|rest| rest.split(end).next().unwrap()).collect()
}

/// For the ops and for the kernels, the first word of each row, with brackets around the rows of
/// each repeat and braces around those of each body.
fn outlines(page: &str) -> Vec<String> {
    let outline = |flow: &str| {
        let mut rows = Vec::from_iter(between(flow, "title=\"", " ").into_iter().map(String::from));
        for frame in between(flow, "--first:", "</div>").into_iter().rev() {
            let number = |text: &str| text.split(';').next().unwrap().parse::<usize>().unwrap();
            let first = number(frame);
            let last = first + number(between(frame, "--rows:", ";")[0]) - 1;
            let (open, close) = match between(frame, "<b>", "</b>")[..] {
                [times] => ('[', format!("]{times}")),
                _ => ('{', "}".into()),
            };
            rows[first].insert(0, open);
            rows[last] += &close;
        }
        rows.join(" ")
    };
    between(page, "class=\"flow\"", "<h").into_iter().map(outline).collect()
}

#[test]
fn a_frame_leaves_out_a_step_that_only_looks_like_a_layers() {
    // By its place: the layers end as the start does.
    let graph = trace(|t| {
        let mut x = t.input("x", F32, [24, 32]).softmax(-1);
        for layer in 0..4 {
            x = x.linear(&weight(&format!("layer.{layer}"), [32, 32])).sin().softmax(-1);
        }
        t.output("y", x);
    });
    for outline in outlines(&plan(&graph.unwrap()).to_html("")) {
        assert_eq!(outline.replace('+', " "), "softmax [dot sin softmax]×4");
    }

    // By its weight's name: it comes from the layers' own line.
    let graph = trace(|t| {
        let weights = ["embedding", "h0", "h1", "h2"].map(|name| weight(name, [32, 32]));
        let x = t.input("x", F32, [24, 32]);
        t.output("y", weights.iter().fold(x, |x, own| x.softmax(-1).sin().linear(own)));
    });
    for outline in outlines(&plan(&graph.unwrap()).to_html("")) {
        assert_eq!(outline.replace('+', " "), "softmax sin dot [softmax sin dot]×3");
    }
}

#[test]
fn a_body_is_boxed_under_its_head_and_no_frame_cuts_it() {
    let graph = trace(|t| {
        let mut x = t.input("x", F32, [24, 32]).softmax(-1);
        for layer in 0..3 {
            let own = weight(&format!("layer.{layer}"), [32, 32]);
            (x, ()) = t.for_loop(100, x, (), |x, ()| (x.linear(&own).softmax(-1), ()));
        }
        t.output("y", x);
    });
    let page = plan(&graph.unwrap()).to_html("");
    let outlines = outlines(&page);
    assert_eq!(outlines[0], "softmax [{for dot softmax}]×3");
    assert!(outlines[1].contains("{for dot softmax}"), "{outlines:?}");
    assert!(page.contains("<dt>Within</dt><dd><div><code>for 100 steps<"));
    assert!(page.contains("<dt>Parameters</dt><dd><div><code>layer.{0..2}<"));
}

#[test]
fn a_card_names_the_parameters_behind_a_joined_copy() {
    let graph = trace(|t| {
        let mut x = t.input("x", F32, [128, 384]);
        for layer in 0..3 {
            let [query, key] = ["query", "key"]
                .map(|role| x.linear(&weight(&format!("layer.{layer}.{role}"), [384, 384])));
            x = (query.softmax(-1) * key).softmax(-1);
        }
        t.output("y", x);
    });
    let plan = plan(&graph.unwrap());
    assert!(!plan.prepared_kernels().is_empty(), "{plan}");
    let page = plan.to_html("");
    let [listed] = between(&page, "<dt>Parameters</dt>", "</dd>")[..] else { panic!("{plan}") };
    assert_eq!(between(listed, "<code>", "<"), ["layer.{0..2}.query", "layer.{0..2}.key"]);
}

#[test]
fn the_first_source_of_a_kernel_is_that_of_its_main_op() {
    let mut lines = [0; 2];
    let graph = trace(|t| {
        let x = t.input("x", F32, [24, 32]);
        let bias = t.input("bias", F32, [32]).broadcast([24, 32]);
        let (product, first) = (x.linear(&weight("w", [32, 32])), line!());
        let y = (product + bias).relu();
        t.output("y", y);
        let squares = x * x;
        let (sums, second) = (squares.sum(1), line!());
        t.output("sums", sums.exp());
        lines = [first, second];
    });
    let plan = plan(&graph.unwrap());
    assert!(plan.kernels().iter().any(|kernel| kernel.name().starts_with("dense")), "{plan}");
    let page = plan.to_html("");
    let mut firsts = between(&page, "<dt>Comes from</dt><dd><div><code>", "<");
    firsts.sort();
    assert_eq!(firsts, lines.map(|line| format!("{}:{line}", file!())));
}

#[test]
fn a_profile_has_the_json_of_its_plan_with_the_times() {
    let program = network("x", 2).compile(&cpu().open().unwrap(), Numerics::default()).unwrap();
    let profile = program.profile([("x", &Tensor::normal([24, 32], 1.0, 0).unwrap())]).unwrap();
    let [report, plan] = [profile.to_json(), program.plan().to_json()]
        .map(|text| serde_json::from_str::<serde_json::Value>(&text).unwrap());
    let times = Vec::from_iter(profile.kernels().map(|(_, time)| time.as_nanos() as u64));
    assert_eq!(report["nanoseconds"], times.iter().sum::<u64>());
    assert_eq!(report["peak_bytes"], plan["peak_bytes"]);
    assert!(report["ceilings"].is_null());
    for (step, time) in times.into_iter().enumerate() {
        assert_eq!(report["kernels"][step]["nanoseconds"], time);
        assert_eq!(report["kernels"][step]["kernel"], plan["kernels"][step]["kernel"]);
    }
    let product = &report["kernels"][2];
    assert_eq!(product["parameters"], serde_json::json!(["x1"]));
    assert_eq!(product["bytes"], 4 * (32 * 32 + 2 * 24 * 32));
    assert!(product["sources"][0].as_str().unwrap().starts_with(file!()), "{product}");
}
