//! A program against the reference interpreter, kernel by kernel and end to end.

use super::difference::Difference;
use super::non_finite::{Overflow, Replay, first_nan, is_finite};
use crate::backend::waiting::block;
use crate::program::Stepper;
use crate::{Error, Kernel, Plan, Processor, Program, Result, Tensor};
use gradloom_ir::envelope::compare;
use gradloom_ir::{Array, DType, Graph, Id, Op, Port, interpreter};
use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

/// How far a program's kernels and outputs are from the reference. It prints as a report.
#[derive(Clone, Debug)]
pub struct Check {
    /// For each kernel that is not the reference's own, how much of its bound it uses, and where.
    kernels: Vec<(f64, Finding)>,
    first_nan: Option<Finding>,
    first_overflow: Option<Finding>,
    outputs: Vec<Difference>,
    /// For each of the user's shaders that did not run, why not.
    unused_shaders: Vec<String>,
}

/// An element of a kernel's results that deserves a look.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The kernel's position in the plan. For a [prepared](crate::Plan::prepared_kernels) kernel,
    /// it is that of the first kernel that depends on it.
    pub step: usize,
    /// Where the op comes from: a file and line, or a node of an imported model. For a NaN that
    /// the run was given, it names the parameter or the input.
    pub origin: String,
    /// The element's position along each axis.
    pub index: Vec<usize>,
    /// The kernel's name and link.
    kernel: String,
    remark: String,
}

/// What a check compares.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    /// Each kernel with its bound, which decides whether it passes.
    Kernels,
    /// The outputs too, for which the interpreter runs the whole graph.
    Outputs,
}

impl Program {
    /// Runs the program, and compares each kernel with the interpreter on that kernel's own inputs.
    ///
    /// No parameter changes. It takes several times as long as the interpreter. A kernel in a loop
    /// is compared in every step.
    pub fn check<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Check> {
        block(self.check_async(inputs))
    }

    /// [`Program::check`] without blocking on the GPU. The interpreter is still this thread's work.
    pub async fn check_async<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Check> {
        self.check_as_far_as(Extent::Outputs, inputs).await
    }

    pub(crate) async fn check_as_far_as<'a>(
        &self,
        extent: Extent,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Check> {
        let inputs = self.ordered(inputs)?;
        let compiled = self.compiled_plan(&inputs).await?;
        let plan = &*compiled.plan;
        let parameters = compiled.snapshot(&inputs).await?;
        let mut check = Check {
            kernels: Vec::new(),
            first_nan: None,
            first_overflow: None,
            outputs: Vec::new(),
            unused_shaders: plan.unused_shaders.iter().map(|own| own.reason().into()).collect(),
        };
        if let Some((mut stepper, preparation)) =
            compiled.rehearse_preparation(&parameters)?.zip(plan.preparation.as_deref())
        {
            check.witness(&mut stepper, preparation, &first_dependants(plan)).await?;
        }
        let mut stepper = compiled.rehearse(&inputs, &parameters, &[]).await?;
        check.witness(&mut stepper, plan, &Vec::from_iter(0..plan.kernels.len())).await?;

        let parameters = parameters.values;
        let finished = stepper.finish()?;
        finished.standing.outcome().await?;
        if extent == Extent::Kernels {
            return Ok(check);
        }
        Tensor::download_all(&Vec::from_iter(inputs.iter().copied().chain(&parameters))).await?;
        let graph = &self.graph.ir;
        let mut inputs = inputs.into_iter();
        let leaves = graph.nodes.iter().filter_map(|node| match &node.op {
            Op::Input(..) => inputs.next(),
            Op::Parameter(name, _) => {
                self.graph.parameters.get_index_of(name).map(|at| &parameters[at])
            }
            _ => None,
        });
        let leaves: Vec<Array> = leaves.map(Tensor::array).collect::<Result<_>>()?;
        let expected = interpreter::run(graph, &leaves).map_err(Error::graph)?;
        for ((output, got), expected) in graph.outputs.iter().zip(finished.tensors).zip(expected) {
            if let Port::Result(name) = &output.port {
                check.outputs.push(Difference::new(
                    name,
                    &got.download_async().await?.array()?,
                    &expected,
                ));
            }
        }
        Ok(check)
    }
}

/// For each prepared kernel, the first step of a run that depends on it.
fn first_dependants(plan: &Plan) -> Vec<usize> {
    let mut first: HashMap<Id, usize> = HashMap::new();
    for (step, kernel) in plan.kernels.iter().enumerate().rev() {
        first.extend(kernel.region.inputs.iter().map(|&id| (id, step)));
    }
    let mut steps = Vec::new();
    for Kernel { region, .. } in plan.prepared_kernels().iter().rev() {
        let step = region.outputs.iter().filter_map(|id| first.get(id).copied()).min().unwrap_or(0);
        for &id in &region.inputs {
            first.entry(id).and_modify(|known| *known = step.min(*known)).or_insert(step);
        }
        steps.push(step);
    }
    steps.reverse();
    steps
}

/// What one kernel read and wrote.
struct Witness<'k> {
    step: usize,
    kernel: &'k Kernel,
    /// Its region, with the steps of any loop written out.
    graph: Cow<'k, Graph>,
    inputs: Vec<Array>,
    outputs: Vec<Array>,
}

impl Witness<'_> {
    /// The element that uses most of its bound, and how much.
    fn worst_element(&self) -> Result<Option<(f64, Finding)>> {
        let graph = &*self.graph;
        let deviations =
            compare(graph, &self.inputs, &self.outputs, self.kernel.link.error_on(graph));
        let deviations = deviations.map_err(Error::graph)?.into_iter().enumerate();
        Ok(deviations.max_by(|a, b| a.1.share_of_bound.total_cmp(&b.1.share_of_bound)).map(
            |(output, worst)| {
                let remark = format!(
                    "uses {:.3} of its bound; errors reach {:.1e}",
                    worst.share_of_bound, worst.absolute
                );
                let result = graph.outputs[output].value;
                (
                    worst.share_of_bound,
                    self.finding(result, graph[result].ty.index_of(worst.worst_index), remark),
                )
            },
        ))
    }

    /// The first NaN in a parameter, an input or a constant that it reads. `whole` is the plan's
    /// graph.
    fn given_nan(&self, whole: &Graph) -> Option<Finding> {
        let stored = self.kernel.region.inputs.iter().zip(&self.inputs).enumerate();
        let mut stored = stored.filter(|(_, (id, _))| whole[**id].op.is_stored());
        let (input, id, at) =
            stored.find_map(|(input, (&id, array))| Some((input, id, first_nan(array)?)))?;
        let (leaf, at) = match whole[id].op {
            Op::Page { start, .. } => (&whole[whole[id].args[0]], start + at),
            _ => (&whole[id], at),
        };
        let finding =
            self.finding(Id::new(input), leaf.ty.index_of(at), "is NaN before the run".into());
        Some(match &leaf.op {
            Op::Input(name, _) | Op::Parameter(name, _) => {
                Finding { origin: format!("{} {name:?}", leaf.op.name()), ..finding }
            }
            _ => finding,
        })
    }

    /// The first NaN in its results, if its inputs hold none.
    fn new_nan(&self) -> Result<Option<Finding>> {
        let found = self
            .outputs
            .iter()
            .enumerate()
            .find_map(|(output, array)| Some((output, first_nan(array)?)));
        let Some((output, at)) =
            found.filter(|_| self.inputs.iter().all(|input| first_nan(input).is_none()))
        else {
            return Ok(None);
        };
        let graph = &*self.graph;
        let result = graph.outputs[output].value;
        let (source, remark) = match self.replay()?.maker_of_nan(result) {
            Some(source) => (
                source,
                format!(
                    "is NaN, which `{}` makes in the reference too",
                    graph.name_of(&graph[source])
                ),
            ),
            None => (result, "is NaN, and the reference has none".into()),
        };
        Ok(Some(self.finding(source, graph[result].ty.index_of(at), remark)))
    }

    /// The first op that overflows. In a half type it may do so on the way to results that are
    /// finite, but wrong.
    fn overflow(&self) -> Result<Option<Finding>> {
        let graph = &*self.graph;
        let is_half = |dtype: DType| dtype.accumulator() != dtype && dtype.is_float();
        let computes_halves = graph
            .nodes
            .iter()
            .any(|node| !node.op.is_stored() && !node.op.is_view() && is_half(node.ty.dtype));
        if !computes_halves && self.outputs.iter().all(is_finite) {
            return Ok(None);
        }
        Ok(self.replay()?.first_overflow().map(|Overflow { node, position, value }| {
            let op = graph.name_of(&graph[node]);
            let ty = &graph[node].ty;
            let remark = format!("of `{op}` is {value:.3e}, which overflows {}", ty.dtype);
            self.finding(node, ty.index_of(position), remark)
        }))
    }

    fn replay(&self) -> Result<Replay<'_>> {
        Replay::new(&self.graph, &self.inputs).map_err(Error::graph)
    }

    fn finding(&self, source: Id, index: Vec<usize>, remark: String) -> Finding {
        let role = if self.kernel.region.is_prepared { "prepared by " } else { "" };
        Finding {
            step: self.step,
            origin: self.graph[source].origin.to_string(),
            index,
            kernel: format!("{role}{} on {}", self.kernel.name(), self.kernel.link()),
            remark,
        }
    }
}

impl Check {
    /// Takes each step of `plan`, and notes what it finds of each kernel under its entry in
    /// `steps`.
    async fn witness(
        &mut self,
        stepper: &mut Stepper<'_>,
        plan: &Plan,
        steps: &[usize],
    ) -> Result<()> {
        // A step past a loop's end may make NaNs that never leave it.
        stepper.may_idle = false;
        let mut worst: Vec<Option<(f64, Finding)>> = vec![None; plan.kernels.len()];
        while let Some(at) = stepper.next_kernel().await? {
            let kernel = &plan.kernels[at];
            let [inputs, outputs] = stepper.inspect(at).await?;
            let graph = kernel.region.graph.unrolled().map_err(Error::graph)?;
            let witness = Witness { step: steps[at], kernel, graph, inputs, outputs };
            if kernel.processor() != Processor::Reference {
                let both = worst[at].take().into_iter().chain(witness.worst_element()?);
                worst[at] = both.max_by(|a, b| a.0.total_cmp(&b.0));
            }
            if self.first_nan.is_none() {
                self.first_nan = witness
                    .given_nan(&plan.graph)
                    .map_or_else(|| witness.new_nan(), |given| Ok(Some(given)))?;
            }
            if self.first_overflow.is_none() {
                self.first_overflow = witness.overflow()?;
            }
        }
        self.kernels.extend(worst.into_iter().flatten());
        Ok(())
    }

    /// Whether every kernel keeps the bound that its link declares.
    ///
    /// Bounds do not add up to one for a graph, so the outputs' differences are only reported. So
    /// are a NaN and an overflow that the reference has too.
    pub fn passed(&self) -> bool {
        self.failures().next().is_none()
    }

    /// The worst element of each kernel that leaves its bound, in the order in which they run.
    pub fn failures(&self) -> impl Iterator<Item = &Finding> {
        self.kernels.iter().filter(|(share, _)| *share > 1.0).map(|(_, finding)| finding)
    }

    /// The first NaN that a kernel meets: in a parameter or an input, or else from the op that
    /// makes it.
    pub fn first_nan(&self) -> Option<&Finding> {
        self.first_nan.as_ref()
    }

    /// The first op that gives an infinity because its dtype is too narrow for the result.
    pub fn first_overflow(&self) -> Option<&Finding> {
        self.first_overflow.as_ref()
    }

    /// For Gradloom's own suite: the most that any kernel uses of its bound.
    #[doc(hidden)]
    pub fn share_of_bound(&self) -> f64 {
        self.kernels.iter().map(|(share, _)| *share).fold(0.0, f64::max)
    }

    /// The errors in each output, in the graph's order.
    pub fn outputs(&self) -> &[Difference] {
        &self.outputs
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.kernels.len();
        let closest = self.kernels.iter().max_by(|a, b| a.0.total_cmp(&b.0));
        match (self.failures().next(), closest) {
            (Some(first), _) => write!(
                f,
                "{} of {count} kernels leave their bounds\nfirst: {first}",
                self.failures().count()
            )?,
            (None, Some((0.0, _))) => {
                write!(f, "all {count} kernels keep their bounds, with no error at all")?
            }
            (None, Some((_, closest))) => {
                write!(f, "all {count} kernels keep their bounds\nclosest: {closest}")?
            }
            (None, None) => write!(f, "every kernel runs on the reference")?,
        }
        self.unused_shaders.iter().try_for_each(|why| write!(f, "\nnot checked: {why}"))?;
        self.first_nan.iter().try_for_each(|finding| write!(f, "\nfirst NaN: {finding}"))?;
        self.first_overflow
            .iter()
            .try_for_each(|finding| write!(f, "\nfirst overflow: {finding}"))?;
        self.outputs.iter().try_for_each(|difference| write!(f, "\n{difference}"))
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Finding { step, origin, index, kernel, remark } = self;
        write!(f, "kernel {step}, {kernel}, from {origin}: element {index:?} {remark}")
    }
}
