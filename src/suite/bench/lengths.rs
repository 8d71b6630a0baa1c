//! One encoder at every length, as a server meets it: what sharing shaders and scratch memory among
//! shapes costs and saves.

use super::{LEAST_RUNS, TIMED, WARM_UP, encoders, median, repeat};
use crate::backend::waiting::block;
use crate::models::{Model, Tokens};
use crate::suite::Outcome;
use crate::{Device, Function, Numerics, Tensor};
use serde::Serialize;
use std::time::Duration;
use web_time::Instant;

/// The lengths at which shared shaders are held against a length's own: ragged and whole ones, at
/// both ends of their size classes.
const COMPARED: [usize; 7] = [7, 40, 100, 128, 257, 400, 511];
/// The first pass plans each length, the second plans it again to keep it, and the third only runs.
const PASSES: usize = 3;
/// How far shared shaders may be from a length's own. The hidden state is normalised, so its
/// elements are near one, and two plans within the default envelope differ by about 1e-5.
const TOLERANCE: f32 = 1e-3;

/// An encoder at each length from 1 to its longest, in turn.
#[derive(Serialize)]
pub struct Lengths {
    pub longest: usize,
    /// Those that the first pass compiled.
    pub shaders: u64,
    /// The time of each pass, with every result read back.
    pub pass_seconds: Vec<f64>,
    /// The most that was held after any run of the first pass.
    pub peak: Memory,
    /// What was held after a run of the longest alone.
    pub alone: Memory,
    /// What was held after the last pass, when every length has its plan.
    pub in_the_end: Memory,
    pub compared: Vec<Compared>,
}

/// Bytes in use, where the system tells.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Memory {
    pub gpu: Option<u64>,
    /// The resident memory of the whole process.
    pub host: Option<u64>,
}

/// One length's median times, once the device is warm.
#[derive(Serialize)]
pub struct Compared {
    pub length: usize,
    pub shared_ms: f64,
    pub own_ms: f64,
}

impl Lengths {
    /// The name by which `gradloom bench` knows it.
    pub const NAME: &str = "minilm_lengths";

    /// The config of the model that it has there.
    pub fn minilm() -> String {
        encoders::minilm_config(6, 30522).to_string()
    }

    /// Measures the model of `config` on devices from `open`, each of which starts with no shaders.
    pub fn measure(
        config: &str,
        open: impl Fn() -> crate::Result<Device>,
        numerics: Numerics,
    ) -> Outcome<Lengths> {
        // The host's memory does not always shrink, so the longest goes first, on a device of its own.
        let alone = {
            let encoder = Encoder::new(config, open()?, numerics)?;
            let function = encoder.function();
            encoder.run(&function, encoder.model.max_length())?;
            Memory::held(&encoder.device)
        };

        let encoder = Encoder::new(config, open()?, numerics)?;
        let Encoder { device, model, .. } = &encoder;
        let longest = model.max_length();
        let function = encoder.function();
        let mut peak = Memory::default();
        let mut pass_seconds = Vec::new();
        let mut shaders = 0;
        for pass in 0..PASSES {
            let mut time = Duration::ZERO;
            for length in 1..=longest {
                let began = Instant::now();
                encoder.run(&function, length)?;
                time += began.elapsed();
                if pass == 0 {
                    peak = peak.max(Memory::held(device));
                    shaders = device.counters().compilations;
                }
            }
            pass_seconds.push(time.as_secs_f64());
        }
        let in_the_end = Memory::held(device);
        let compared = COMPARED.into_iter().filter(|&length| length <= longest);
        let compared = compared.map(|length| encoder.compare(&function, length));
        let compared = compared.collect::<Outcome<_>>()?;
        Ok(Lengths { longest, shaders, pass_seconds, peak, alone, in_the_end, compared })
    }
}

impl Memory {
    fn held(device: &Device) -> Memory {
        let resident = || {
            let status = std::fs::read_to_string("/proc/self/status").ok()?;
            let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
            Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
        };
        Memory { gpu: device.gpu().ok().and_then(|gpu| gpu.allocated_bytes()), host: resident() }
    }

    fn max(self, other: Memory) -> Memory {
        Memory { gpu: self.gpu.max(other.gpu), host: self.host.max(other.host) }
    }
}

/// The model on one device.
struct Encoder {
    device: Device,
    numerics: Numerics,
    model: Model,
}

impl Encoder {
    fn new(config: &str, device: Device, numerics: Numerics) -> Outcome<Encoder> {
        let model = Model::seeded(config, 0)?;
        Ok(Encoder { device, numerics, model })
    }

    fn function(&self) -> Function<'_> {
        Function::new(&self.device, self.numerics, |t, inputs| {
            t.output("hidden", self.model.hidden(Tokens::new(inputs.get("ids"))));
        })
    }

    fn ids(&self, length: usize) -> Outcome<Tensor> {
        Ok(Tensor::integers([1, length], 0..self.model.vocabulary_size() as i32, length as u64)?)
    }

    /// The hidden state of so many seeded tokens.
    fn run(&self, function: &Function<'_>, length: usize) -> Outcome<Vec<f32>> {
        Ok(function.run([("ids", &self.ids(length)?)])?.get("hidden")?.to_vec()?)
    }

    /// Checks and times one length of `shared` against a function that has no other.
    fn compare(&self, shared: &Function<'_>, length: usize) -> Outcome<Compared> {
        let own = self.function();
        let (got, expected) = (self.run(shared, length)?, self.run(&own, length)?);
        if !got.iter().zip(&expected).all(|(got, expected)| (got - expected).abs() <= TOLERANCE) {
            return Err(
                format!("at a length of {length}, shared shaders give other results").into()
            );
        }
        let ids = self.ids(length)?;
        let time = |function: &Function<'_>| {
            let run = async || {
                let began = Instant::now();
                function.run([("ids", &ids)])?;
                self.device.wait()?;
                Ok(began.elapsed())
            };
            block(repeat(1, WARM_UP / 2, run))?;
            block(repeat(LEAST_RUNS, TIMED, run)).map(median)
        };
        Ok(Compared { length, shared_ms: time(shared)?, own_ms: time(&own)? })
    }
}
