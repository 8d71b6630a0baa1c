//! Who gets each kernel, and why.

use super::kernels::width_for_matrices;
use super::{
    assert_passes, auto, cpu, eager, function, gpu, is_on_gpu, links, named, normal, product,
    reason, run,
};
use gradloom::{
    Attention, Backend, Combine, DType, Device, DeviceBuilder, Fault, Graph, Numerics, Target,
};

/// A graph of one kernel for a link, its flops, and the least tolerance that admits the link.
fn case(link: &str) -> (Graph, f64, f64) {
    let width = width_for_matrices();
    let attention = |error| {
        let graph = function([&[64, width]; 3], |[q, k, v]| q.attention(k, v, Attention::new()));
        (graph, (4 * 64 * 64 * width) as f64, error)
    };
    if let Some(family) = link.strip_prefix("gpu exact ") {
        let (graph, flops, _) = case(&format!("gpu {}", family.replace("chains", "vector")));
        return (graph, flops, 0.0);
    }
    match link {
        "gpu f16 matrices" => (product(32), 65_536.0, 1.1e-3),
        "gpu sliced tiles" | "gpu matrices" | "gpu tiles" => (product(32), 65_536.0, 8e-6),
        "gpu matvec" | "cpu simd" => (product(32), 65_536.0, 5e-6),
        "cpu exact" => (product(32), 65_536.0, 0.0),
        "gpu byte tiles" => {
            // Without floats it would have no error.
            let graph = function([&[32, 32]], |[y]| {
                let bytes = y.tracer().input("bytes", DType::I8, [32, 32]).cast(DType::I32);
                bytes.matmul(bytes).cast(DType::F32) * y
            });
            (graph, 68_608.0, 5e-6)
        }
        "gpu stencil" => (product(8), 1024.0, 5e-6),
        "gpu flash f16 matrices" => attention(1.1e-3),
        "gpu flash" | "gpu flash matrices" => attention(8e-6),
        "gpu vector" | "gpu split vector" => {
            (function([&[64], &[64, 8]], |[x, w]| x.matmul(w)), 1024.0, 5e-6)
        }
        "gpu flash decode" => (
            function([&[1, 8], &[20, 8]], |[q, k]| q.attention(k, k, Attention::new())),
            640.0,
            8e-6,
        ),
        "gpu delta rule" => (
            function([&[4, 4], &[4]], |[x, gate]| x.delta_rule(x, x, gate, gate, x).0),
            256.0,
            5e-6,
        ),
        "gpu map" => (function([&[50]], |[x]| x.exp()), 50.0, 5e-6),
        "gpu rows" => (function([&[5, 10]], |[x]| x.sum(1)), 50.0, 5e-6),
        "gpu reduce" => (function([&[5, 10]], |[x]| x.sum(0)), 50.0, 5e-6),
        "gpu cumsum" => (function([&[50]], |[x]| x.cumsum(0)), 50.0, 5e-6),
        "gpu sort" => (function([&[50]], |[x]| x.sort(0).1), 50.0, 5e-6),
        "gpu scatter" => {
            let scatter = function([&[50]], |[x]| {
                x.put(0, x.tracer().input("at", DType::I32, [50]), x, Combine::Add)
            });
            (scatter, 50.0, 5e-6)
        }
        _ => panic!("{link} needs a case"),
    }
}

#[test]
fn every_link_has_a_kernel_and_accepts_just_when_it_is_available_admitted_and_above_its_threshold()
{
    let table = Device::links();
    assert_eq!(table.last(), Some(&"reference"));
    // Strips and panels have other kernels around them, and a transform or a user's shader that no
    // link takes is decomposed. So `strips.rs` and `tests/science` have those links' tests.
    let is_alone =
        |link: &str| ![" strip", " panel", " fft", " own"].iter().any(|end| link.ends_with(end));
    for &link in table[..table.len() - 1].iter().filter(|link| is_alone(link)) {
        let (graph, flops, error) = case(link);
        let open = |builder: DeviceBuilder, threshold| {
            builder.chain([link]).threshold(link, threshold).open().unwrap()
        };
        let widest = if error == 0.0 { Numerics::Exact } else { Numerics::Envelope(error) };
        let program = graph.compile(&open(auto(), flops), widest).unwrap();
        let lacks_units =
            link.contains("matrices") && std::env::var_os("GRADLOOM_EXPECT_MATRIX_UNITS").is_none();
        if lacks_units && links(&program.plan()) != [link] {
            assert!(reason(&program.plan(), link).contains("matrix"), "{}", program.plan());
            continue;
        }
        assert_eq!(links(&program.plan()), [link], "{}", program.plan());
        assert_passes(program.check(named(&graph, &normal(&graph))).unwrap());

        let mut refusals = vec![
            (
                open(auto(), flops + 1.0),
                widest,
                format!("{flops} flops are under its threshold of {}", flops + 1.0),
            ),
            (
                open(auto().backend(Backend::Reference), 0.0),
                widest,
                "the backend is reference".into(),
            ),
        ];
        if error > 0.0 {
            refusals.push((
                open(auto(), 0.0),
                Numerics::Exact,
                format!("does not admit its error of {error:e}"),
            ));
        }
        if link.starts_with("gpu") {
            refusals.push((open(cpu(), 0.0), widest, "the backend is cpu".into()));
            refusals.push((
                open(auto().fault(Fault::Compilation(0)), 0.0),
                widest,
                "cannot compile".into(),
            ));
        }
        for (device, numerics, cause) in refusals {
            let plan = graph.compile(&device, numerics).unwrap().plan();
            assert!(
                links(&plan) == ["reference"] && reason(&plan, link).contains(&cause),
                "not {cause:?}: {plan}"
            );
        }
        let narrower = open(auto(), 0.0).plan(&graph, Numerics::Envelope(error * 0.99)).unwrap();
        assert_eq!(links(&narrower).contains(&link), error == 0.0, "{narrower}");
    }
}

#[test]
fn a_chain_of_the_users_is_asked_in_its_order() {
    let link = |builder: DeviceBuilder| {
        builder.open().unwrap().plan(&product(64), Numerics::default()).unwrap().kernels()[0]
            .link()
            .to_string()
    };
    assert_eq!(link(eager().chain(["gpu map", "gpu matvec", "gpu tiles"])), "gpu matvec");
    assert_eq!(link(eager().chain(["cpu exact", "gpu tiles"])), "cpu exact");
    assert_eq!(link(eager().chain(["reference", "gpu tiles"])), "reference");
    assert_eq!(
        link(eager().chain(["gpu tiles", "gpu matvec"]).threshold("gpu tiles", 1e9)),
        "gpu matvec"
    );
    assert_eq!(link(gpu().chain(["gpu tiles"]).threshold("gpu tiles", 1e9)), "gpu tiles");
}

#[test]
fn options_that_name_nothing_are_refused() {
    let refusals = [
        (auto().chain(["gpu tile"]), "there is no link \"gpu tile\", only [\"gpu stencil\""),
        (auto().threshold("tpu", 1.0), "there is no link \"tpu\""),
        (auto().threshold("reference", 1.0), "it has no threshold"),
        (auto().threshold("gpu map", f64::NAN), "a number of flops"),
        (auto().adapter(99), "there is no GPU adapter 99"),
        (auto().simd("mmx"), "SIMD levels are"),
    ];
    for (builder, cause) in refusals {
        let error = builder.open().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(Device::builder().adapter(0).open().unwrap().to_string(), Device::adapters()[0]);
}

#[test]
fn the_tolerance_and_the_target_choose_the_link() {
    let link = |target, numerics| {
        product(1024).plan(target, numerics).unwrap().kernels()[0].link().to_string()
    };
    assert_eq!(link(Target::Matrix16, Numerics::RELAXED), "gpu f16 matrices");
    assert_eq!(link(Target::Matrix16, Numerics::default()), "gpu matrices");
    assert_eq!(link(Target::Subgroups, Numerics::RELAXED), "gpu tiles");
    assert_eq!(link(Target::Matrix16, Numerics::Envelope(1e-7)), "gpu exact tiles");
}

#[test]
fn a_small_product_takes_one_dispatch_of_sliced_tiles_unless_another_link_is_faster() {
    let plan = |target, [rows, columns, depth]: [usize; 3]| {
        let graph = function([&[rows, depth], &[columns, depth]], |[x, w]| x.linear(w));
        graph.plan(target, Numerics::default()).unwrap()
    };
    for sizes in [[32, 2048, 512], [32, 512, 2048], [49, 512, 4608], [20, 20, 40]] {
        let plan = plan(Target::Matrix16, sizes);
        assert_eq!((links(&plan), plan.kernels()[0].dispatches()), (vec!["gpu sliced tiles"], 1));
    }
    for (target, sizes, cause) in [
        (Target::Matrix16, [512, 512, 1024], "multiply-adds"),
        (Target::Matrix16, [512, 512, 31], "at a depth of 32"),
        (Target::Matrix16, [32, 32, 10_000], "split-K is faster"),
        (Target::Matrix16, [128, 1536, 384], "matrix units are faster"),
        (Target::WebGpu, [32, 2048, 512], "workgroup memory"),
    ] {
        let plan = plan(target, sizes);
        assert!(reason(&plan, "gpu sliced tiles").contains(cause), "{plan}");
    }
}

#[test]
fn f64_goes_to_the_host_and_comes_back() {
    let graph = function([&[9, 31]], |[x]| {
        let wide = x.tanh().cast(DType::F64).cumsum(1).cast(DType::F32).softmax(1);
        x.tracer().with_numerics(Numerics::Exact, || wide.sum(0)).sin() + x
    });
    let (device, inputs) = (gpu().open().unwrap(), normal(&graph));
    let mut sides = is_on_gpu(&device.plan(&graph, Numerics::default()).unwrap());
    sides.dedup();
    assert_eq!(sides, [true, false, true]);
    let (got, expected) =
        (run(&graph, &device, &inputs), run(&graph, &Device::reference(), &inputs));
    assert!(got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 1e-5));
}

#[test]
fn a_tolerance_that_is_no_number_is_refused() {
    let error = product(8).compile(&Device::reference(), Numerics::Envelope(f64::NAN)).unwrap_err();
    assert_eq!(error.to_string(), "a tolerance must be finite and not negative, and NaN is not");
}

#[test]
fn loops_within_functions_count_towards_a_threads_limit() {
    let graph = gradloom::trace(|t| {
        let x = t.input("x", gradloom::DType::I64, [128, 1 << 16]);
        t.output(
            "y",
            (2..7).fold(x - x.max(gradloom::Keep(1)), |rest, divisor| rest % (1000 / divisor)),
        );
    });
    let plan = graph.unwrap().plan(gradloom::Target::WebGpu, Numerics::default()).unwrap();
    assert!(plan.to_string().contains("one thread would loop"), "{plan}");
}
