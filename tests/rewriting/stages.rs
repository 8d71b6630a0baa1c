//! The IR after each pass, for the loss and gradient of a small hand-written network.

use super::parse;
use gradloom::DType::{F32, I32};
use gradloom::{Keep, Numerics, grad, trace};
use gradloom_ir::Graph;
use gradloom_passes::cut::cut;
use gradloom_passes::effects::lower_effects;
use gradloom_passes::expand::expand;
use gradloom_passes::partition::{Constraints, Placement, partition};
use gradloom_passes::rewrite::{rewrite, simplify};

fn network(with_gradient: bool) -> Graph {
    let graph = trace(|t| {
        let (x, weight, bias) = (
            t.input("x", F32, [8, 16]),
            t.input("weight", F32, [4, 16]),
            t.input("bias", F32, [4]),
        );
        let centred = x - x.mean(Keep(1));
        let normed = centred / (centred.pow(2.0).mean(Keep(1)) + 1e-5).sqrt();
        let logits = (normed.matmul(weight.transpose(0, 1)) + bias).tanh();
        let loss = logits.cross_entropy(t.input("labels", I32, [8])).sum(..);
        t.output("loss", loss);
        if with_gradient {
            t.output("gradient", grad(loss, weight));
        }
    });
    parse(&graph.unwrap().to_string())
}

fn snapshot(name: &str, text: impl ToString) {
    insta::with_settings!({
        snapshot_path => "../../snapshots/ir",
        prepend_module_to_snapshot => false,
        omit_expression => true,
    }, {
        insta::assert_snapshot!(name, text.to_string());
    });
}

#[test]
fn each_pass_gives_its_snapshot() {
    let (differentiated, numerics) = (network(true), Numerics::default());
    snapshot("1_traced", network(false));
    snapshot("2_differentiated", &differentiated);
    let lowered = lower_effects(&differentiated).unwrap().graph;
    snapshot("2_effects_lowered", &lowered);
    snapshot("3_simplified", simplify(&lowered, numerics));
    snapshot("4_rewritten_exact", rewrite(&lowered, Numerics::Exact).graph);
    let rewritten = rewrite(&lowered, numerics).graph;
    snapshot("4_rewritten", &rewritten);
    snapshot("5_expanded", expand(&rewritten, |_, _| false).unwrap());
    snapshot("6_cut", cut(&rewritten, numerics, 256, 8).unwrap());
    let placements = vec![Placement::Greedy; rewritten.nodes.len()];
    let constraints = Constraints { numerics, buffers: 8, may_prepare: true };
    let regions = partition(&rewritten, &placements, constraints).into_iter().map(|region| {
        let list =
            |ids: &[gradloom_ir::Id]| Vec::from_iter(ids.iter().map(ToString::to_string)).join(" ");
        format!(
            "# {}: {} -> {}\n{}",
            region.graph.formula(),
            list(&region.inputs),
            list(&region.outputs),
            region.graph
        )
    });
    snapshot("7_partitioned", Vec::from_iter(regions).join("\n"));
}
