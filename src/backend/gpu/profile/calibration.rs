//! Timing a GPU on two small kernels, by the host's clock, for about a fifth of a second.
//!
//! Each time is the least of a few samples, as whatever else the machine does can only add to one.

use super::readings::Readings;
use crate::Result;
use crate::backend::gpu::{Buffer, Gpu};
use crate::backend::waiting::block;
use std::time::Instant;

const WHAT: &str = "time a kernel";
/// As in the shader.
const THREADS: usize = 256;
const FLOPS_A_TRIP: f64 = (2 * 128 * THREADS) as f64;
/// A copy between two buffers of this size overflows the caches of most GPUs.
const COPY_BYTES: usize = 64 << 20;
const COPY_GROUPS: usize = COPY_BYTES / size_of::<[f32; 4]>() / THREADS;
/// A few chunks of staging memory.
const TRANSFER_BYTES: usize = 8 << 20;
/// Dispatches that together take well over a round trip.
const CHAIN: usize = 256;

/// The seconds of a sample: several times the jitter of a wait.
const SAMPLE: f64 = 1e-3;
/// The same for one that fills the GPU. With so many waves of workgroups, a ragged last one loses
/// little.
const WIDE_SAMPLE: f64 = 8.0 * SAMPLE;
/// How many of those come first, so that the GPU raises its clock.
const WARM_UP_SAMPLES: usize = 5;
const SAMPLES: usize = 2;
/// A round trip is short, and varies most.
const ROUND_TRIP_SAMPLES: usize = 16;
/// The workgroups that WebGPU allows along an axis, and the trips after which some drivers end a
/// loop.
const MOST: usize = 65_535;

/// Two rates that differ by more than this factor are not of one state of the GPU.
const AGREEMENT: f64 = 1.25;

/// The kernels, and what they work on.
struct Bench<'g> {
    gpu: &'g Gpu,
    multiply: wgpu::ComputePipeline,
    copy: wgpu::ComputePipeline,
    buffers: [Buffer; 2],
    /// The seconds of a submit with next to no work, which each sample is reduced by.
    round_trip: f64,
}

pub(super) fn measure(gpu: &Gpu) -> Result<Readings> {
    let mut bench = Bench::new(gpu)?;
    bench.round_trip = least(ROUND_TRIP_SAMPLES, || bench.copying(1, 1))?;

    let trips = lasting(SAMPLE, |trips| bench.multiplying(1, trips))?;
    let groups = lasting(WIDE_SAMPLE, |groups| bench.multiplying(groups, trips))?;
    least(WARM_UP_SAMPLES, || bench.multiplying(groups, trips))?;
    // The clock may have risen.
    let trips = lasting(SAMPLE, |trips| bench.multiplying(1, trips))?;
    let flops = |groups: usize| {
        let seconds = least(SAMPLES, || bench.multiplying(groups, trips))?;
        Result::<_>::Ok((groups * trips) as f64 * FLOPS_A_TRIP / seconds)
    };

    let first_flops = flops(groups)?;
    let speedup = first_flops / flops(1)?;
    let step = first_step(speedup, |groups| Ok(flops(1)? * groups as f64 / flops(groups)?))?;
    let copies = lasting(SAMPLE, |copies| bench.copying(COPY_GROUPS, copies))?;
    let copying = least(SAMPLES, || bench.copying(COPY_GROUPS, copies))?;
    let dispatching = least(SAMPLES, || bench.copying(1, CHAIN))?;
    let last_flops = flops(groups)?;
    let round_trip = bench.round_trip + least(ROUND_TRIP_SAMPLES, || bench.copying(1, 1))?;
    // The first sample of each allocates staging memory.
    let uploading = least(1 + SAMPLES, || bench.uploading())?;
    let downloading = least(1 + SAMPLES, || bench.downloading())?;

    tracing::debug!(
        "calibration: {first_flops:.3e} and then {last_flops:.3e} flops a second, which is \
         {speedup:.1} times one workgroup's; the time steps up after {step} workgroups"
    );
    let has_step = agree(step as f64, speedup);
    Ok(Readings {
        cores: if has_step {
            step
        } else {
            speedup.clamp(1.0, MOST as f64).log2().round().exp2() as usize
        },
        flops: first_flops.max(last_flops),
        bandwidth: (2 * COPY_BYTES) as f64 * copies as f64 / copying,
        dispatch: dispatching / CHAIN as f64,
        round_trip,
        upload: TRANSFER_BYTES as f64 / uploading,
        download: TRANSFER_BYTES as f64 / downloading,
        is_steady: agree(first_flops, last_flops),
        has_step,
    })
}

/// The most workgroups that take no longer than one, by bisection around a `guess`. That is the
/// number of cores, as with one more, some core has two.
///
/// `slowdown` is the time of so many over that of one. It times both, as the clock may drift.
fn first_step(guess: f64, slowdown: impl Fn(usize) -> Result<f64>) -> Result<usize> {
    /// Halfway between one workgroup on a core and two.
    const STEP: f64 = 1.5;
    let (mut fits, mut overflows) = (1, (2.0 * guess).min(MOST as f64) as usize + 2);
    while overflows - fits > 1 {
        let middle = fits.midpoint(overflows);
        if slowdown(middle)? < STEP { fits = middle } else { overflows = middle }
    }
    Ok(fits)
}

/// The count of something for which `time` is about so many `seconds`.
fn lasting(seconds: f64, time: impl Fn(usize) -> Result<f64>) -> Result<usize> {
    const GROWTH: usize = 4;
    let mut count = 1;
    loop {
        let taken = least(SAMPLES, || time(count))?;
        if taken * GROWTH as f64 >= seconds || count == MOST {
            return Ok(((count as f64 * seconds / taken).ceil() as usize).clamp(1, MOST));
        }
        count = MOST.min(count * GROWTH);
    }
}

fn least(samples: usize, time: impl Fn() -> Result<f64>) -> Result<f64> {
    (0..samples).try_fold(f64::INFINITY, |least, _| Ok(least.min(time()?)))
}

fn agree(first: f64, second: f64) -> bool {
    first.max(second) <= AGREEMENT * first.min(second)
}

impl<'g> Bench<'g> {
    fn new(gpu: &'g Gpu) -> Result<Bench<'g>> {
        let compile = || {
            let module = gpu.device.create_shader_module(wgpu::include_wgsl!("calibration.wgsl"));
            ["multiply", "copy"].map(|name| {
                gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                    label: Some(name),
                    layout: None,
                    module: &module,
                    entry_point: Some(name),
                    compilation_options: Default::default(),
                    cache: None,
                })
            })
        };
        let [multiply, copy] = gpu.attempt(|| "compile the calibration".into(), compile)?;
        let buffers = [gpu.allocate(COPY_BYTES)?, gpu.allocate(COPY_BYTES)?];
        Ok(Bench { gpu, multiply, copy, buffers, round_trip: 0.0 })
    }

    fn multiplying(&self, groups: usize, trips: usize) -> Result<f64> {
        let trips = self.gpu.uniform(&[trips as u32, 0, 0, 0])?;
        // The upload is no part of the time.
        self.gpu.submit(WHAT, |_| ())?;
        block(self.gpu.wait())?;
        self.dispatching(&self.multiply, Some(&trips), groups, 1)
    }

    fn copying(&self, groups: usize, times: usize) -> Result<f64> {
        self.dispatching(&self.copy, None, groups, times)
    }

    /// The seconds of so many dispatches, each of which waits for the last.
    fn dispatching(
        &self,
        pipeline: &wgpu::ComputePipeline,
        uniform: Option<&wgpu::Buffer>,
        groups: usize,
        times: usize,
    ) -> Result<f64> {
        /// What the clock cannot tell from no time at all.
        const SHORTEST: f64 = 1e-7;
        let gpu = self.gpu;
        let record = || {
            let bound = self.buffers.iter().map(|buffer| &**buffer).chain(uniform);
            let entries = Vec::from_iter((0..).zip(bound).map(|(binding, buffer)| {
                wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() }
            }));
            let group = gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.get_bind_group_layout(0),
                entries: &entries,
            });
            gpu.record(|encoder| {
                encoder.pass(|pass, _| {
                    pass.set_pipeline(pipeline);
                    pass.set_bind_group(0, &group, &[]);
                    (0..times).for_each(|_| pass.dispatch_workgroups(groups as u32, 1, 1));
                })
            })
        };
        let commands = gpu.attempt(|| WHAT.into(), record)?;
        let start = Instant::now();
        gpu.send(WHAT, || commands)?;
        block(gpu.wait())?;
        Ok((start.elapsed().as_secs_f64() - self.round_trip).max(SHORTEST))
    }

    fn uploading(&self) -> Result<f64> {
        // Untouched zeros would all be one page of the host's memory.
        let bytes = vec![1; TRANSFER_BYTES];
        let start = Instant::now();
        self.gpu.write(&self.buffers[1], 0, &bytes)?;
        block(self.gpu.wait()).map(|()| start.elapsed().as_secs_f64())
    }

    fn downloading(&self) -> Result<f64> {
        let start = Instant::now();
        let mut bytes = vec![0; TRANSFER_BYTES];
        block(self.gpu.read(vec![(&self.buffers[1], &mut bytes)], || ()))?;
        Ok(start.elapsed().as_secs_f64())
    }
}

#[test]
fn the_step_in_time_gives_the_cores_from_a_rough_guess() {
    for cores in [1, 2, 7, 10, 38, 132] {
        for error in [0.6, 1.0, 1.7] {
            let waves = |groups: usize| Ok(groups.div_ceil(cores) as f64);
            assert_eq!(first_step(cores as f64 * error, waves).unwrap(), cores);
        }
    }
}
