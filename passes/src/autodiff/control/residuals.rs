//! What a scan keeps of each step for its gradient.
//!
//! The forward scan stacks the *residuals* that the backward one reads: its state, and the results
//! of its products, their activations and its reductions. Other elementwise work is done again from
//! those, which costs less than storing it. Inner loops and branches run again too, so that no
//! stack holds stacks.

use gradloom_ir::{Body, Control, Elementwise, Expr, Formula, Graph, Id, Op, Scan, Unary};

/// The nodes of a body that, like its state, are residuals if the backward pass reads them.
pub(super) fn worth_keeping(scan: Scan, body: &Graph) -> Vec<Id> {
    let mut varies = vec![false; body.nodes.len()];
    body.inputs().take(scan.carried + scan.scanned).for_each(|(id, ..)| varies[id.index()] = true);
    let mut follows_product = vec![false; body.nodes.len()];
    let mut kept = Vec::new();
    for (id, node) in body.iter().filter(|(_, node)| !node.args.is_empty()) {
        let any = |marks: &[bool]| node.args.iter().any(|arg| marks[arg.index()]);
        let formula = Formula::of(body, node);
        varies[id.index()] = any(&varies);
        follows_product[id.index()] = formula.is_product() || any(&follows_product);
        let is_kept = match node.op {
            // Behind it may lie a block whose values are not to be kept.
            Op::Custom(..) => true,
            // Its derivative reads only its result, so it usually takes the product's place.
            Op::Map(Elementwise::Unary(Unary::Sigmoid | Unary::Tanh | Unary::Relu)) => {
                follows_product[id.index()]
            }
            _ => formula != Formula::Map,
        };
        if varies[id.index()] && is_kept {
            kept.push(id);
        }
    }
    kept
}

/// Every step's value of some nodes of the body of the scan `y`.
///
/// `y` itself gains the results that it lacks, so that the forward steps are taken only once.
pub(super) fn stacks<'b>(y: Expr<'b>, values: &[Id]) -> Vec<Expr<'b>> {
    let Op::Control(Control::Scan(scan, body)) = y.op() else { unreachable!("it is a scan") };
    let position = |body: &Body, id: Id| {
        (scan.carried..body.outputs.len()).find(|&row| body.outputs[row].value == id)
    };
    let lacking =
        Vec::from_iter(values.iter().copied().filter(|&id| position(&body, id).is_none()));
    let body = body.with_outputs(&lacking);
    y.builder.overwrite(y.id, Op::Control(Control::Scan(scan, body.clone())), &y.node().args);
    let stack = |&id: &Id| {
        let index = position(&body, id).expect("the body now gives it");
        y.apply(Op::Result(index, body[id].ty.stacked(scan.length)))
    };
    values.iter().map(stack).collect()
}
