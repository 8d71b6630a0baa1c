//! A program against the reference interpreter, kernel by kernel and end to end.

use super::difference::{Difference, index};
use crate::backend::waiting::block;
use crate::{Error, Kernel, Processor, Program, Result, Tensor};
use gradloom_ir::envelope::compare;
use gradloom_ir::{Array, Graph, Id, Op, Output, Port, interpreter};
use std::fmt;

/// How far a program's kernels and outputs are from the reference. It prints as a report.
#[derive(Clone, Debug)]
pub struct Check {
    /// For each kernel that is not the reference's own, how much of its bound it uses, and where.
    kernels: Vec<(f64, Finding)>,
    first_nan: Option<Finding>,
    outputs: Vec<Difference>,
}

/// An element of a kernel's results that deserves a look.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The kernel's position in the plan.
    pub step: usize,
    /// Where the op comes from: a file and line, or a node of an imported model.
    pub origin: String,
    /// The element's position along each axis.
    pub index: Vec<usize>,
    /// The kernel's name and link.
    kernel: String,
    remark: String,
}

impl Program {
    /// Runs the program, and compares each kernel with the interpreter on that kernel's own inputs.
    ///
    /// No parameter changes. It takes several times as long as the interpreter.
    pub fn check<'a>(&self, inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>) -> Result<Check> {
        block(self.check_async(inputs))
    }

    /// [`Program::check`] without blocking on the GPU. The interpreter is still this thread's work.
    pub async fn check_async<'a>(&self, inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>) -> Result<Check> {
        let inputs = self.ordered(inputs)?;
        let edition = self.edition(&inputs).await?;
        let (mut stepper, parameters) = edition.rehearse(&inputs, &[]).await?;
        let (mut kernels, mut first_nan) = (Vec::new(), None);
        for (step, kernel) in edition.plan.kernels.iter().enumerate() {
            let [inputs, outputs] = stepper.inspect().await?;
            let witness = Witness { step, kernel, inputs, outputs };
            if kernel.processor() != Processor::Reference {
                kernels.extend(witness.worst_element()?);
            }
            if first_nan.is_none() {
                first_nan = witness.new_nan()?;
            }
        }

        let results = stepper.finish()?;
        Tensor::download_all(&Vec::from_iter(inputs.iter().copied().chain(&parameters))).await?;
        let (graph, mut inputs) = (&self.graph.ir, inputs.into_iter());
        let leaves = graph.nodes.iter().filter_map(|node| match &node.op {
            Op::Input(..) => inputs.next(),
            Op::Parameter(name, _) => self.graph.parameters.get_index_of(name).map(|at| &parameters[at]),
            _ => None,
        });
        let leaves: Vec<Array> = leaves.map(Tensor::array).collect::<Result<_>>()?;
        let (expected, mut outputs) = (interpreter::run(graph, &leaves).map_err(Error::graph)?, Vec::new());
        for ((output, got), expected) in graph.outputs.iter().zip(results).zip(expected) {
            if let Port::Result(name) = &output.port {
                outputs.push(Difference::new(name, &got.download_async().await?.array()?, &expected));
            }
        }
        Ok(Check { kernels, first_nan, outputs })
    }
}

/// What one kernel read and wrote.
struct Witness<'k> {
    step: usize,
    kernel: &'k Kernel,
    inputs: Vec<Array>,
    outputs: Vec<Array>,
}

impl Witness<'_> {
    /// The element that uses most of its bound, and how much.
    fn worst_element(&self) -> Result<Option<(f64, Finding)>> {
        let graph = &self.kernel.region.graph;
        let deviations = compare(graph, &self.inputs, &self.outputs, self.kernel.link.error_on(graph));
        let deviations = deviations.map_err(Error::graph)?.into_iter().enumerate();
        Ok(deviations.max_by(|a, b| a.1.share_of_bound.total_cmp(&b.1.share_of_bound)).map(|(output, worst)| {
            let remark = format!("uses {:.3} of its bound; errors reach {:.1e}", worst.share_of_bound, worst.absolute);
            (worst.share_of_bound, self.finding(graph.outputs[output].value, output, worst.worst_index, remark))
        }))
    }

    /// The first NaN in its results, if its inputs hold none.
    fn new_nan(&self) -> Result<Option<Finding>> {
        let found = self.outputs.iter().enumerate().find_map(|(output, array)| Some((output, first_nan(array)?)));
        let Some((output, at)) = found.filter(|_| self.inputs.iter().all(|input| first_nan(input).is_none())) else {
            return Ok(None);
        };
        // The interpreter's values lead from the result back to the op that had no NaN among its operands.
        let graph = &self.kernel.region.graph;
        let every_node = graph.iter().map(|(value, _)| Output { port: Port::Result("".into()), value }).collect();
        let values = interpreter::run(&Graph { nodes: graph.nodes.clone(), outputs: every_node }, &self.inputs);
        let values = values.map_err(Error::graph)?;
        let has_nan = |id: &Id| first_nan(&values[id.index()]).is_some();
        let result = graph.outputs[output].value;
        let earlier = |&id: &Id| graph[id].args.iter().copied().find(has_nan);
        let (source, remark) = match std::iter::successors(Some(result).filter(has_nan), earlier).last() {
            Some(source) => (source, format!("is NaN, which `{}` makes in the reference too", graph[source].op.name())),
            None => (result, "is NaN, and the reference has none".into()),
        };
        Ok(Some(self.finding(source, output, at, remark)))
    }

    fn finding(&self, source: Id, output: usize, at: usize, remark: String) -> Finding {
        Finding {
            step: self.step,
            origin: self.kernel.region.graph[source].origin.to_string(),
            index: index(at, &self.outputs[output]),
            kernel: format!("{} on {}", self.kernel.name(), self.kernel.link()),
            remark,
        }
    }
}

fn first_nan(array: &Array) -> Option<usize> {
    array.ty().dtype.is_float().then(|| array.scalars().position(|element| element.to_f64().is_nan()))?
}

impl Check {
    /// Whether every kernel keeps the bound that its link declares.
    ///
    /// Bounds do not add up to one for a graph, so the outputs' differences are only reported. So is a NaN that
    /// the reference makes too.
    pub fn passed(&self) -> bool {
        self.failures().next().is_none()
    }

    /// The worst element of each kernel that leaves its bound, in the order in which they run.
    pub fn failures(&self) -> impl Iterator<Item = &Finding> {
        self.kernels.iter().filter(|(share, _)| *share > 1.0).map(|(_, finding)| finding)
    }

    /// The first kernel that gives a NaN without being given one, with the origin of the op that makes it.
    pub fn first_nan(&self) -> Option<&Finding> {
        self.first_nan.as_ref()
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
        let (count, closest) = (self.kernels.len(), self.kernels.iter().max_by(|a, b| a.0.total_cmp(&b.0)));
        match (self.failures().next(), closest) {
            (Some(first), _) => {
                write!(f, "{} of {count} kernels leave their bounds\nfirst: {first}", self.failures().count())?
            }
            (None, Some((0.0, _))) => write!(f, "all {count} kernels keep their bounds, with no error at all")?,
            (None, Some((_, closest))) => write!(f, "all {count} kernels keep their bounds\nclosest: {closest}")?,
            (None, None) => write!(f, "every kernel runs on the reference")?,
        }
        self.first_nan.iter().try_for_each(|finding| write!(f, "\nfirst NaN: {finding}"))?;
        self.outputs.iter().try_for_each(|difference| write!(f, "\n{difference}"))
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Finding { step, origin, index, kernel, remark } = self;
        write!(f, "kernel {step}, {kernel}, from {origin}: element {index:?} {remark}")
    }
}
