//! Timing a case from its smallest size up, for as long as that is bearable.

use super::ladder::{Roofline, Rung};
use super::probe::Operand;
use crate::Outcome;
use crate::bench::host_kernels;
use crate::inputs::{Inputs, named};
use gradloom::suite::{block, ceilings};
use gradloom::{DType, Device, Numerics, Program, Tensor, trace};
use indexmap::IndexMap;
use std::panic::resume_unwind;
use std::thread;
use std::time::{Duration, Instant};

/// An idle GPU takes about this long to raise its clock.
const WARM_UP: Duration = Duration::from_millis(500);
/// How long a size is timed, if that allows `LEAST_RUNS`.
const TIMED: Duration = Duration::from_millis(4);
const LEAST_RUNS: usize = 3;
/// A first run that takes this long is not repeated: allocating is then a small part of it.
const ONE_RUN: Duration = Duration::from_millis(400);
/// A size is not run if it is expected to take more seconds than this.
const PATIENCE: f64 = 0.5;
/// Nor if its plan needs more bytes than this, which is sixteen times the largest operands.
const MOST_MEMORY: usize = 4 << 30;
/// The most bytes of operands that stay on the device for later cases.
const MOST_KEPT: usize = 1 << 30;

/// One size of a case, as it ran.
pub struct Reading {
    pub length: usize,
    pub seconds: f64,
    /// The seconds at the roofline, without the floor.
    pub least: f64,
    /// The time as a multiple of the roofline's, with the floor.
    pub distance: f64,
    /// The plan's peak of memory as a multiple of the operands and results.
    pub memory: f64,
    pub kernels: usize,
    pub host_kernels: usize,
}

/// The sizes of a case that ran, of which there is at least one.
pub struct Climb {
    pub readings: Vec<Reading>,
    /// Why the next did not.
    pub stop: Option<String>,
}

pub struct Timer {
    device: Device,
    pub roofline: Roofline,
    /// A program that keeps the device busy, and its inputs.
    busy: (Program, Inputs),
    /// Operands on the device, the least recently used first.
    kept: IndexMap<Operand, Tensor>,
}

impl Timer {
    pub fn new(device: &Device) -> Outcome<Timer> {
        let [bytes_per_second, flops_per_second] = block(ceilings(device))?
            .ok_or("the roofline cannot be measured, as the chain keeps its work off the GPU")?;
        let square = |side: usize| -> Outcome<(Program, Inputs)> {
            let graph = trace(|t| {
                let x = t.input("x", DType::F32, [side; 2]);
                t.output("y", x.matmul(x));
            })?;
            let x = device.upload(&Tensor::uniform([side; 2], -1.0..1.0, 0)?)?;
            Ok((graph.compile(device, Numerics::default())?, [("x".into(), x)].into()))
        };
        // A product of about a millisecond.
        let busy = square(((flops_per_second / 2e3).cbrt() as usize).next_multiple_of(64))?;
        let (trifle, inputs) = square(1)?;
        let roofline = Roofline { bytes_per_second, flops_per_second, floor: 0.0 };
        let mut timer = Timer { device: device.clone(), roofline, busy, kept: IndexMap::new() };
        timer.warm_up()?;
        timer.roofline.floor = timer.seconds(&trifle, &inputs)?;
        Ok(timer)
    }

    pub fn warm_up(&self) -> Outcome {
        let began = Instant::now();
        self.keep_busy(|| began.elapsed() >= WARM_UP)
    }

    /// Keeps a GPU's clock up until `is_done`.
    fn keep_busy(&self, is_done: impl Fn() -> bool) -> Outcome {
        let (program, inputs) = &self.busy;
        while self.device.has_gpu() && !is_done() {
            self.run(program, inputs)?;
        }
        Ok(())
    }

    /// The result of work on the host, during which an idle GPU would lower its clock.
    fn meanwhile<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Outcome<T> {
        thread::scope(|scope| {
            let worker = scope.spawn(work);
            self.keep_busy(|| worker.is_finished())?;
            Ok(worker.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }

    pub fn climb(&mut self, ladder: Vec<Rung>) -> Outcome<Climb> {
        let mut readings = Vec::new();
        for Rung { size, program } in ladder {
            let work = size.traced.work;
            let least = self.roofline.seconds(work);
            let peak = program.plan().peak_bytes();
            if let Some(expected) = extrapolate(&readings, least, self.roofline.floor)
                && (expected > PATIENCE || peak > MOST_MEMORY)
            {
                let length = size.length;
                let stop = format!("N={length} might take {expected:.1} s and {} MiB", peak >> 20);
                return Ok(Climb { readings, stop: Some(stop) });
            }
            let inputs = (size.traced.operands.iter())
                .map(|operand| Ok((operand.name.clone(), self.resident(operand)?)))
                .collect::<Outcome<Inputs>>()?;
            let seconds = self.seconds(&program, &inputs)?;
            let plan = program.plan();
            readings.push(Reading {
                length: size.length,
                seconds,
                least,
                distance: seconds / (least + self.roofline.floor),
                memory: plan.peak_bytes() as f64 / work.held as f64,
                kernels: plan.kernels().len(),
                host_kernels: host_kernels(&plan),
            });
        }
        Ok(Climb { readings, stop: None })
    }

    /// The time of the quickest run, which a busy machine disturbs least.
    fn seconds(&self, program: &Program, inputs: &Inputs) -> Outcome<f64> {
        self.device.wait()?;
        let mut times = vec![self.run(program, inputs)?];
        let began = Instant::now();
        while times[0] < ONE_RUN && (times.len() <= LEAST_RUNS || began.elapsed() < TIMED) {
            times.push(self.run(program, inputs)?);
        }
        Ok(times.into_iter().min().unwrap_or_default().as_secs_f64())
    }

    fn run(&self, program: &Program, inputs: &Inputs) -> Outcome<Duration> {
        let began = Instant::now();
        let _outputs = program.run(named(inputs))?;
        self.device.wait()?;
        Ok(began.elapsed())
    }

    fn resident(&mut self, operand: &Operand) -> Outcome<Tensor> {
        let tensor = match self.kept.shift_remove(operand) {
            Some(tensor) => tensor,
            None => self.meanwhile(|| self.device.upload(&seeded(operand)?))??,
        };
        self.kept.insert(operand.clone(), tensor.clone());
        while self.kept.keys().map(Operand::bytes).sum::<usize>() > MOST_KEPT {
            self.kept.shift_remove_index(0);
        }
        Ok(tensor)
    }
}

/// The seconds that a size will take which needs `least` at the roofline, if its time grows with
/// the same power of its work as it has so far. After one reading, that may be the square.
pub fn extrapolate(readings: &[Reading], least: f64, floor: f64) -> Option<f64> {
    let (last, earlier) = readings.split_last()?;
    let busy = |reading: &Reading| (reading.seconds - floor).max(reading.least);
    let power = earlier
        .last()
        .map_or(2.0, |before| (busy(last) / busy(before)).log(last.least / before.least));
    Some(floor + busy(last) * (least / last.least).powf(power.max(1.0)))
}

fn seeded(operand: &Operand) -> gradloom::Result<Tensor> {
    let Operand { name, dtype, shape, bound } = operand;
    let seed = name.bytes().map(u64::from).sum();
    let tensor = if dtype.is_float() {
        Tensor::uniform(shape, -1.0..1.0, seed)?
    } else {
        Tensor::integers(shape, 0..i32::try_from(*bound).unwrap_or(i32::MAX), seed)?
    };
    Ok(if tensor.dtype() == *dtype { tensor } else { tensor.cast(*dtype)? })
}
