//! Where a run's time goes, against what the device can do.

use crate::tune::WARM_UP;
use crate::{DType, Device, Kernel, Numerics, Program, Result, Tensor, Tracer, Value, trace};
use indexmap::IndexMap;
use std::fmt;
use std::time::{Duration, Instant};

const RUNS: usize = 5;
/// How many of the slowest kernels are listed.
const SHOWN: usize = 20;
/// A ceiling is measured on work that takes at least this long, unless that would be too large.
const LONG_ENOUGH: Duration = Duration::from_millis(1);

/// The time of each kernel of a program. It prints as a report.
#[derive(Clone, Debug)]
pub struct Profile {
    kernels: Vec<(Kernel, Duration)>,
    /// The bytes a second of a copy, and the flops a second of a large f32 product, if there is a GPU.
    ceilings: Option<[f64; 2]>,
}

impl Program {
    /// Times each kernel: on the GPU by timestamps, as the median of a few runs. No parameter changes.
    ///
    /// Each kernel is submitted alone, which adds a few microseconds to it. The device's ceilings are measured too.
    pub fn profile<'a>(&self, inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>) -> Result<Profile> {
        let kernels = self.times(&self.ordered(inputs)?, WARM_UP)?;
        let ceilings = match kernels.iter().any(|(kernel, _)| kernel.is_on_gpu()) {
            true => {
                let copy = ceiling(&self.device, 8192, |x| x, |kernel| kernel.traffic() as f64)?;
                copy.zip(ceiling(&self.device, 4096, |x| x.matmul(x), Kernel::flops)?).map(Into::into)
            }
            false => None,
        };
        Ok(Profile { kernels, ceilings })
    }

    fn times(&self, inputs: &[&Tensor], warm_up: Duration) -> Result<Vec<(Kernel, Duration)>> {
        let edition = self.edition(inputs)?;
        let (began, mut times) = (Instant::now(), vec![Vec::new(); edition.plan.kernels.len()]);
        while times.first().is_some_and(|times| times.len() < RUNS || began.elapsed() < warm_up) {
            let (mut stepper, _) = edition.rehearse(inputs)?;
            times.iter_mut().try_for_each(|times| stepper.time().map(|time| times.push(time)))?;
            stepper.finish()?;
        }
        let median = |times: &mut Vec<Duration>| Some(*times.last_chunk_mut::<RUNS>()?.select_nth_unstable(RUNS / 2).1);
        Ok(edition.plan.kernels.iter().cloned().zip(times.iter_mut().filter_map(median)).collect())
    }
}

/// The rate at which `function` of a square matrix gets its `amount` done, at the first size that takes long enough.
///
/// There is none if the chain keeps that work off the GPU.
fn ceiling(
    device: &Device,
    largest: usize,
    function: fn(Value<'_>) -> Value<'_>,
    amount: fn(&Kernel) -> f64,
) -> Result<Option<f64>> {
    let mut rate = None;
    for side in [512, largest / 2, largest] {
        let graph = trace(|t: &Tracer| t.output("y", function(t.input("x", DType::F32, [side; 2]))))?;
        let (program, x) =
            (graph.compile(device, Numerics::default())?, device.upload(&Tensor::uniform([side; 2], -1.0..1.0, 0)?)?);
        if !program.edition(&[&x])?.plan.kernels.iter().all(Kernel::is_on_gpu) {
            continue;
        }
        let kernels = program.times(&[&x], if side > 512 { WARM_UP } else { Duration::ZERO })?;
        let time: Duration = kernels.iter().map(|(_, time)| time).sum();
        rate = Some(kernels.iter().map(|(kernel, _)| amount(kernel)).sum::<f64>() / time.as_secs_f64());
        if time >= LONG_ENOUGH {
            break;
        }
    }
    Ok(rate)
}

impl Profile {
    /// Each kernel with its time, in the order in which they run.
    pub fn kernels(&self) -> impl Iterator<Item = (&Kernel, Duration)> {
        self.kernels.iter().map(|(kernel, time)| (kernel, *time))
    }

    /// The kernels that share a `key`, with their count and total time, the slowest first.
    fn grouped(&self, key: impl Fn(&Kernel) -> String) -> Vec<(&Kernel, usize, f64)> {
        let mut groups = IndexMap::new();
        for (kernel, time) in self.kernels() {
            let group = groups.entry(key(kernel)).or_insert((kernel, 0, 0.0));
            (group.1, group.2) = (group.1 + 1, group.2 + time.as_secs_f64());
        }
        groups.sorted_by(|_, a, _, b| b.2.total_cmp(&a.2)).map(|(_, group)| group).collect()
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total: f64 = self.kernels().map(|(_, time)| time.as_secs_f64()).sum();
        let columns = |count: usize, time: f64| format!("{:9.3}{:6.1}%{count:7}", time * 1e3, 100.0 * time / total);
        writeln!(f, "{:.3} ms in {} kernels", total * 1e3, self.kernels.len())?;
        if let Some([bytes, flops]) = self.ceilings {
            writeln!(f, "ceilings: {:.0} GB/s in a copy, {:.2} TFLOP/s in an f32 product", bytes / 1e9, flops / 1e12)?;
        }
        write!(f, "\n       ms  share  count  category")?;
        let category = |kernel: &Kernel| format!("{} on {}", kernel.region.graph.formula(), kernel.backend());
        for (kernel, count, time) in self.grouped(category) {
            write!(f, "\n{}  {}", columns(count, time), category(kernel))?;
        }
        write!(f, "\n\n       ms  share  count     GB/s  TFLOP/s  ceiling  kernel")?;
        for (kernel, count, time) in self.grouped(|kernel| kernel.region.graph.to_string()).into_iter().take(SHOWN) {
            let [bytes, flops] = [kernel.traffic() as f64, kernel.flops()].map(|amount| amount * count as f64 / time);
            let share = match self.ceilings.filter(|_| kernel.is_on_gpu()) {
                Some([most_bytes, most_flops]) => {
                    format!("{:.0}%", 100.0 * (bytes / most_bytes).max(flops / most_flops))
                }
                None => String::new(),
            };
            let (name, link) = (kernel.name(), kernel.link());
            write!(f, "\n{}{:9.0}{:9.2}{share:>9}  {name} ({link})", columns(count, time), bytes / 1e9, flops / 1e12)?;
        }
        Ok(())
    }
}
