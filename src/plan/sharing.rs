//! Planning the shapes of one function so that they share their shaders.
//!
//! Each shape has its own graph and its own plan. The first is planned as any graph is. Each later
//! one is compared with it, to find the lengths that vary. It is fused as the first of its size
//! class was, and its shaders come from [`Templates`] that take those lengths as data.
//!
//! What is remembered is never changed, so a shape that is planned again gets the same plan.

use super::{Code, Plan};
use crate::sync::lock;
use gradloom_codegen::{Templates, Varying};
use gradloom_ir::{Graph, Op, total_bytes};
use gradloom_passes::fuse::{CostModel, Fused, Recipe, Rule, search};
use gradloom_passes::partition::{Constraints, Region};
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, OnceLock};

/// What the shapes of one function have in common.
#[derive(Debug, Default)]
pub(crate) struct Shapes {
    first: OnceLock<Graph>,
    common: Arc<Common>,
}

#[derive(Debug, Default)]
struct Common {
    templates: Mutex<Templates>,
    /// By a hash of a graph's ops and size classes, the oldest first.
    recipes: Mutex<HashMap<u64, Vec<Arc<Recipe>>>>,
}

/// How one shape shares shaders with the others.
#[derive(Clone, Debug)]
pub(crate) struct Sharing {
    pub(super) varying: Varying,
    common: Arc<Common>,
}

impl Shapes {
    /// How `graph` shares shaders, unless it is the first or has just that one's lengths.
    pub fn sharing(&self, graph: &Graph) -> Option<Sharing> {
        let varying = Varying::between(self.first.get_or_init(|| graph.clone()), graph)?;
        Some(Sharing { varying, common: self.common.clone() })
    }
}

impl Sharing {
    /// The kernels of `graph` by the oldest recipe of its size class that suits it. If none does, a
    /// search adds one.
    pub(super) fn fuse(
        &self,
        graph: &Graph,
        constraints: Constraints,
        rules: &[&Rule],
        model: CostModel,
    ) -> Fused {
        let mut hasher = DefaultHasher::new();
        self.varying.size_classes().hash(&mut hasher);
        graph.nodes.iter().for_each(|node| (node.op.name(), &node.args).hash(&mut hasher));
        let key = hasher.finish();
        // No lock is held while threads work, as they may take up another shape's planning.
        let follow = || {
            let known = lock(&self.common.recipes).get(&key).cloned()?;
            known.iter().find_map(|recipe| recipe.follow(graph, constraints, rules))
        };
        follow().unwrap_or_else(|| {
            let (found, recipe) = search(graph, constraints, rules, model);
            lock(&self.common.recipes).entry(key).or_default().push(Arc::new(recipe));
            // Another thread may have added one first, which this shape would take next time.
            follow().unwrap_or(found)
        })
    }

    /// The lengths that vary, if `region` has any. Work on parameters alone has none, so it keeps the
    /// first shape's shaders, and what it prepares is made once.
    pub(super) fn varying_in(&self, region: &Region) -> Option<&Varying> {
        let varies = if region.is_prepared { Varying::must_vary } else { Varying::may_vary };
        let mut lengths = region.graph.nodes.iter().flat_map(|node| &node.ty.shape);
        lengths.any(|&length| varies(&self.varying, length)).then_some(&self.varying)
    }

    /// The bytes of the constants and prepared values of `plan` that other shapes have no use for.
    pub fn own_bytes(&self, plan: &Plan) -> usize {
        let constants = plan.graph.nodes.iter().filter(|node| matches!(node.op, Op::Constant(_)));
        let types = constants.chain(plan.kept().map(|id| &plan.graph[id])).map(|node| &node.ty);
        let own = types.filter(|ty| ty.shape.iter().any(|&length| self.varying.must_vary(length)));
        total_bytes(own.map(|ty| ty.bytes()))
    }

    /// Gives the shaders in one plan's distinct `codes` the sources that other shapes have too.
    pub(super) fn share<'c>(&self, codes: impl Iterator<Item = &'c mut Code>) {
        let lowered = codes.filter_map(|code| match code {
            Code::Shaders(lowered) => Some(Arc::make_mut(lowered)),
            Code::Routine(_) | Code::Interpreter => None,
        });
        lock(&self.common.templates).share(lowered.flat_map(|own| &mut own.kernels));
    }
}
