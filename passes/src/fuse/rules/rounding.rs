//! Storing a product's factors in f16, where the posture lets it round them.
//!
//! Matrix units multiply f16s, so such a product must scale and round its factors anyway. In the
//! graph, that work can join the kernel that makes a factor, serve several products, and be
//! prepared for fixed weights. The product then reads half the bytes, and converts nothing.
//!
//! ```text
//! peak = the greatest finite magnitude in each line (a row of A or a column of B)
//! halves = f16(factor / peak * TOP)
//! product = halves_a . halves_b / TOP^2 * peak_a * peak_b
//! ```

use super::product::{Factor, Product};
use crate::fuse::moves::{Edit, Proposals};
use crate::partition::Placement;
use gradloom_ir::{
    Axes, Binary, Compare, Composite, DType, Elementwise, Expr, Graph, Id, Op, Reduction, Shape,
    Type, Unary,
};

/// What a line's peak is scaled to: the greatest power of two in f16, which leaves most room below.
const TOP: f64 = 32768.0;
/// The peak of a line of zeros or of smaller numbers. `TOP` over it is still finite.
const LEAST_PEAK: f64 = 1e-33;
/// The least f16 above zero. Nothing else is rounded to zero, which times an infinity would be NaN.
const LEAST_HALF: f64 = 1.0 / (1 << 24) as f64;

pub fn round_factors(proposals: &mut Proposals<'_>) {
    let fusion = proposals.fusion;
    let graph = &fusion.graph;
    for (_, product) in Product::all(fusion) {
        let node = &graph[product.id];
        // Windows and broadcasts would be stored whole.
        let is_storable = |&factor: &Id| {
            graph[factor].ty.elements() <= graph[graph.behind_views(factor)].ty.elements()
        };
        let factors = &node.args[..2];
        if node.ty.dtype == DType::F32
            && factors.iter().all(is_storable)
            && !factors.iter().all(|&factor| is_widened(graph, factor))
        {
            proposals.add(product.id, |edit| {
                edit.switch(product.id, rounded(edit, product));
                Some(())
            });
        }
    }
}

/// Whether a value is an f16 that has been cast.
fn is_widened(graph: &Graph, value: Id) -> bool {
    let source = &graph[graph.behind_views(value)];
    matches!(source.op, Op::Map(Elementwise::Cast(_)))
        && graph[source.args[0]].ty.dtype == DType::F16
}

fn rounded<'e>(edit: &'e Edit<'_>, product: Product<'_>) -> Expr<'e> {
    let rank = product.contraction.rank;
    let graph = &edit.fusion.graph;
    let factors = product.factors(edit);
    let [(a, root_a), (b, root_b)] = [0, 1].map(|side| {
        let Factor { value, labels } = &factors[side];
        match is_widened(graph, graph[product.id].args[side]) {
            true => (*value, value.builder.fill(TOP.sqrt(), &Type::new(DType::F32, &[]))),
            false => in_halves(edit, *value, labels, rank),
        }
    });
    // The product of the peaks could overflow or vanish where the result does not.
    let root = root_a * root_b;
    let mut result = a.dot(product.contraction.clone(), b) * (1.0 / (TOP * TOP)) * root * root;
    if let Some(bias) = product.bias(edit.fusion) {
        result = result + edit.value(bias);
    }
    match product.op {
        Op::Composite(Composite::Dense(_, Some(activation))) => {
            result.apply((**activation).clone())
        }
        _ => result,
    }
}

/// A factor as it is read from its scaled f16 copy, and the square root of each line's peak along
/// the axes of a result of `rank`.
fn in_halves<'e>(
    edit: &'e Edit<'_>,
    value: Expr<'e>,
    labels: &Axes,
    rank: usize,
) -> (Expr<'e>, Expr<'e>) {
    let summed = Axes::from_iter((0..labels.len()).filter(|&axis| labels[axis] >= rank));
    let magnitudes = value.unary(Unary::Abs);
    let is_finite = magnitudes.compare(Compare::Le, value.like(f32::MAX.into()));
    let peak = magnitudes.only_where(is_finite).reduce(Reduction::Max, &summed);
    let peak = peak.binary(Binary::Max, peak.like(LEAST_PEAK));
    let scaled =
        (value * (TOP / peak)).unary(Unary::Abs).binary(Binary::Max, value.like(LEAST_HALF));
    let halves = (value.unary(Unary::Sign) * scaled).cast(DType::F16);

    let mut order = Axes::from_iter(0..labels.len());
    order.sort_by_key(|&axis| labels[axis]);
    let length =
        |label| labels.iter().position(|&own| own == label).map_or(1, |axis| value.shape()[axis]);
    let root =
        peak.unary(Unary::Sqrt).transpose(&order).reshape(&Shape::from_iter((0..rank).map(length)));
    (edit.place(halves.cast(DType::F32), Placement::Inlined), root)
}
