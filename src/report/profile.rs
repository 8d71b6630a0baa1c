//! Where a run's time goes, against what the device can do.

use super::ceilings::ceilings;
use super::parameters::parameters_read;
use crate::backend::waiting::{IS_BROWSER, block};
use crate::program::Stepper;
use crate::tune::WARM_UP;
use crate::{Kernel, Plan, Program, Result, Tensor};
use indexmap::IndexMap;
use serde_json::json;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;
use web_time::Instant;

const RUNS: usize = 5;
/// How many of its steps a kernel in a loop is timed in. Each timing on a GPU is a wait.
const TIMED_STEPS: usize = 8;
/// How many of the slowest kernels are listed.
const SHOWN: usize = 20;

/// The time of each kernel of a program. It prints as a report.
#[derive(Clone, Debug)]
pub struct Profile {
    pub(super) plan: Arc<Plan>,
    pub(super) device: String,
    /// The time of each kernel in one run, and how often it ran for that.
    times: Vec<Duration>,
    counts: Vec<usize>,
    /// The time of the prepared kernels together, which is no part of a run's.
    preparation: Duration,
    /// The bytes a second of a copy, and the flops a second of a large f32 product, if there is a
    /// GPU.
    pub(super) ceilings: Option<[f64; 2]>,
}

/// Kernels that have something in common, and their time together.
pub(super) struct Group<'p> {
    /// The first of them, and its position in the plan.
    pub kernel: &'p Kernel,
    pub step: usize,
    pub count: usize,
    pub seconds: f64,
}

impl Program {
    /// Times each kernel: on the GPU by timestamps, as the median of a few runs. No parameter
    /// changes.
    ///
    /// Each kernel is submitted alone, which adds a few microseconds to it. One in a loop is timed
    /// in its first few steps, and counts for all. The device's ceilings are measured too.
    pub fn profile<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Profile> {
        block(self.profile_async(inputs))
    }

    /// [`Program::profile`] without blocking on the GPU.
    pub async fn profile_async<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Profile> {
        let inputs = self.ordered(inputs)?;
        let mut profile = self.times(&inputs, WARM_UP).await?;
        if profile.plan.uses_gpu() {
            profile.ceilings = ceilings(&self.device).await?;
        }
        Ok(profile)
    }

    pub(crate) async fn times(&self, inputs: &[&Tensor], warm_up: Duration) -> Result<Profile> {
        let compiled = self.compiled_plan(inputs).await?;
        let began = Instant::now();
        let mut times = vec![Vec::new(); compiled.plan.kernels.len()];
        let mut counts = Vec::new();
        while times.first().is_some_and(|times| times.len() < RUNS || began.elapsed() < warm_up) {
            let parameters = compiled.snapshot(inputs).await?;
            let mut stepper = compiled.rehearse(inputs, &parameters, &[]).await?;
            let totals;
            (totals, counts) = time_run(&mut stepper, times.len()).await?;
            times.iter_mut().zip(totals).for_each(|(times, total)| times.push(total));
            stepper.finish()?;
        }
        let mut preparation = Duration::ZERO;
        let parameters = compiled.snapshot(inputs).await?;
        if let Some(mut stepper) = compiled.rehearse_preparation(&parameters)? {
            let kernels = compiled.plan.prepared_kernels().len();
            preparation = time_run(&mut stepper, kernels).await?.0.into_iter().sum();
        }
        Ok(Profile {
            preparation,
            plan: compiled.plan.clone(),
            device: self.device.to_string(),
            times: times.iter_mut().filter_map(|times| typical(times)).collect(),
            counts,
            ceilings: None,
        })
    }
}

/// The time of each of so many kernels in the run of `stepper`, and how often each ran.
async fn time_run(
    stepper: &mut Stepper<'_>,
    kernels: usize,
) -> Result<(Vec<Duration>, Vec<usize>)> {
    let mut times = vec![Duration::ZERO; kernels];
    let mut counts = vec![0; kernels];
    stepper.may_idle = false;
    while let Some(step) = stepper.next_kernel().await? {
        match counts[step] < TIMED_STEPS {
            true => times[step] += stepper.time(step).await?,
            false => stepper.take().await?,
        }
        counts[step] += 1;
    }
    for (time, &count) in times.iter_mut().zip(&counts).filter(|(_, count)| **count > TIMED_STEPS) {
        *time = time.mul_f64(count as f64 / TIMED_STEPS as f64);
    }
    Ok((times, counts))
}

/// The median of the last runs. A browser rounds its clock, so that most runs may take no time, and
/// there it is the mean of all.
fn typical(times: &mut [Duration]) -> Option<Duration> {
    match IS_BROWSER {
        true => times.iter().sum::<Duration>().checked_div(times.len() as u32),
        false => Some(*times.last_chunk_mut::<RUNS>()?.select_nth_unstable(RUNS / 2).1),
    }
}

impl Profile {
    /// Each kernel of a run with its time, in the order in which they run. That of a kernel in a
    /// loop is for all its steps.
    pub fn kernels(&self) -> impl Iterator<Item = (&Kernel, Duration)> {
        self.plan.kernels.iter().zip(self.times.iter().copied())
    }

    /// The object of [`Plan::to_json`], with the `device`, its `ceilings`, and the `nanoseconds` of
    /// a run. Each of its `kernels` also has its `nanoseconds` for all its `runs`, the `flops` and
    /// `bytes` of one, and the lists `parameters` and `sources`.
    pub fn to_json(&self) -> String {
        let nanoseconds = |time: Duration| json!(time.as_nanos() as u64);
        let rates = |[bytes, flops]: [f64; 2]| {
            json!({
                "bytes_per_second": bytes,
                "flops_per_second": flops,
            })
        };
        let mut report = self.plan.json();
        report["device"] = json!(self.device);
        report["ceilings"] = json!(self.ceilings.map(rates));
        report["nanoseconds"] = nanoseconds(self.times.iter().sum());
        report["prepared_nanoseconds"] = nanoseconds(self.preparation);
        let parameters = parameters_read(&self.plan);
        for (step, (kernel, time)) in self.kernels().enumerate() {
            let entry = &mut report["kernels"][step];
            entry["nanoseconds"] = nanoseconds(time);
            entry["runs"] = json!(self.counts[step]);
            entry["flops"] = json!(kernel.flops());
            entry["bytes"] = json!(kernel.traffic());
            entry["parameters"] = json!(parameters[step]);
            entry["sources"] = json!(kernel.sources());
        }
        format!("{report:#}")
    }

    pub(super) fn seconds(&self) -> f64 {
        self.times.iter().sum::<Duration>().as_secs_f64()
    }

    /// The distinct kernels that take longest.
    pub(super) fn slowest(&self) -> Vec<Group<'_>> {
        self.grouped(Kernel::identity).into_iter().take(SHOWN).collect()
    }

    /// The kernels that share a `key`, the slowest first.
    pub(super) fn grouped(&self, key: fn(&Kernel) -> String) -> Vec<Group<'_>> {
        let mut groups = IndexMap::new();
        for (step, (kernel, time)) in self.kernels().enumerate() {
            let group =
                groups.entry(key(kernel)).or_insert(Group { kernel, step, count: 0, seconds: 0.0 });
            group.count += self.counts[step];
            group.seconds += time.as_secs_f64();
        }
        groups
            .sorted_by(|_, a, _, b| b.seconds.total_cmp(&a.seconds))
            .map(|(_, group)| group)
            .collect()
    }

    /// How near equal kernels come to the ceiling that they are nearest to, as a percentage.
    pub(super) fn attainment(&self, group: &Group<'_>) -> String {
        match self.ceilings.zip(group.rates()).filter(|_| group.kernel.is_on_gpu()) {
            Some((most, own)) => {
                format!("{:.0}%", 100.0 * (own[0] / most[0]).max(own[1] / most[1]))
            }
            None => String::new(),
        }
    }
}

impl Group<'_> {
    /// The bytes and the flops a second of equal kernels, unless they were too quick for the clock.
    pub fn rates(&self) -> Option<[f64; 2]> {
        let amounts = [self.kernel.traffic() as f64, self.kernel.flops()];
        (self.seconds > 0.0)
            .then(|| amounts.map(|amount| amount * self.count as f64 / self.seconds))
    }

    pub fn percentage(&self, profile: &Profile) -> f64 {
        if self.seconds > 0.0 { 100.0 * self.seconds / profile.seconds() } else { 0.0 }
    }
}

fn category(kernel: &Kernel) -> String {
    format!("{} on {}", kernel.region.graph.formula(), kernel.processor())
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = |group: &Group<'_>| {
            format!("{:9.3}{:6.1}%{:7}", group.seconds * 1e3, group.percentage(self), group.count)
        };
        writeln!(f, "{:.3} ms in {} kernels", self.seconds() * 1e3, self.times.len())?;
        if let count @ 1.. = self.plan.prepared_kernels().len() {
            let time = self.preparation.as_secs_f64() * 1e3;
            writeln!(f, "prepared, and not in each run: {time:.3} ms in {count} kernels")?;
        }
        if let Some([bytes, flops]) = self.ceilings {
            writeln!(
                f,
                "ceilings: {:.0} GB/s in a copy, {:.2} TFLOP/s in an f32 product",
                bytes / 1e9,
                flops / 1e12
            )?;
        }
        write!(f, "\n       ms  share  count  category")?;
        for group in self.grouped(category) {
            write!(f, "\n{}  {}", columns(&group), category(group.kernel))?;
        }
        write!(f, "\n\n       ms  share  count     GB/s  TFLOP/s  ceiling  kernel")?;
        for group in self.slowest() {
            let rates = group
                .rates()
                .map(|[bytes, flops]| format!("{:9.0}{:9.2}", bytes / 1e9, flops / 1e12));
            let rates = rates.unwrap_or_default();
            let share = self.attainment(&group);
            let kernel = group.kernel;
            write!(
                f,
                "\n{}{rates:18}{share:>9}  {} ({})",
                columns(&group),
                kernel.name(),
                kernel.link()
            )?;
        }
        Ok(())
    }
}
