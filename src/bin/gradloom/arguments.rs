//! The command line's grammar.

use crate::Outcome;
use crate::adapting::Adaptation;
use crate::bench::{self, Subject};
use crate::tensors::Source;
use clap::{Args, Parser, Subcommand, ValueEnum};
use gradloom::{Backend, Device, DeviceBuilder, Fault, Limits, Numerics, Target};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

/// Compiles tensor programs and their gradients for any GPU.
#[derive(Parser)]
#[command(name = "gradloom", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a model
    Run(Job),
    /// Write the gradients of the sum of a model's first output
    Grad {
        #[command(flatten)]
        job: Job,
        /// The inputs and weights to differentiate by
        #[arg(long, required = true, value_delimiter = ',', value_name = "NAMES")]
        wrt: Vec<String>,
    },
    /// Continue a prompt with a language model
    Generate(crate::generate::Request),
    /// Make a vector of each text
    Embed(crate::answering::Embed),
    /// Score the labels of each text, or of each pair
    Classify(crate::answering::Classify),
    /// Find the entities in each text, or label its tokens
    Tag(crate::answering::Tag),
    /// Print the token ids of each text
    Tokenize(crate::answering::Tokenize),
    /// Show each kernel of a model, where it runs, and which links declined it
    Explain {
        #[arg(help = MODEL)]
        model: PathBuf,
        #[command(flatten)]
        sample: Sample,
        #[arg(long, help = TRAIN)]
        train: bool,
        /// How to show the plan
        #[arg(long, default_value = "text")]
        format: Report,
    },
    /// Print a model's code
    Emit {
        #[arg(help = MODEL)]
        model: PathBuf,
        #[command(flatten)]
        sample: Sample,
        /// Which code to print
        #[arg(long, default_value = "wgsl")]
        format: Code,
        /// With `--format stablehlo`: a safetensors file to write the parameters to, under their
        /// names in the module
        #[arg(long, value_name = "FILE")]
        weights: Option<PathBuf>,
    },
    /// Compare a model's kernels with the reference interpreter, or with no model, every kernel
    /// family
    Check {
        #[arg(help = MODEL)]
        model: Option<PathBuf>,
        #[command(flatten)]
        sample: Sample,
        /// Only the kernel families whose names contain this
        #[arg(long, value_name = "TEXT", conflicts_with = "model")]
        only: Option<String>,
        /// Instead, compare the bits of these float functions under Exact, or of all of them, on
        /// every operand or on a billion pairs
        #[arg(long, value_name = "FUNCTION", num_args = 0.., value_delimiter = ',')]
        #[arg(conflicts_with_all = ["model", "only"])]
        exhaustive: Option<Vec<String>>,
    },
    /// Time each kernel of a model, against what the device can do
    Profile {
        #[arg(help = MODEL)]
        model: PathBuf,
        #[command(flatten)]
        sample: Sample,
        #[arg(long, help = TRAIN)]
        train: bool,
        /// How to show the times
        #[arg(long, default_value = "text")]
        format: Times,
    },
    /// Time a model, or rows of the benchmark suite
    #[command(after_help = bench::list_of_rows())]
    Bench(Bench),
    /// Time each op and its gradient over many shapes, and list those that are slow for their size
    Cliffs {
        /// Only the cases whose names contain one of these [default: all]
        #[arg(value_name = "TEXT")]
        only: Vec<String>,
    },
    /// Time the CPU, the GPU and `auto` over a range of sizes, transfers included
    Sweep,
    /// List the GPU adapters, and the device that the options select
    Devices,
}

const MODEL: &str = "An .onnx or .gguf file, a saved graph, a Hugging Face checkpoint folder, a \
                     hub id, or such a file on the hub as owner/name/FILE";
const TRAIN: &str = "Take a step of SGD on the mean square of the model's first float output";

#[derive(Args)]
pub struct Bench {
    /// Rows of the suite, or one model: an .onnx or .gguf file, a saved graph, a Hugging Face
    /// checkpoint folder or a hub id [default: all rows]
    #[arg(id = "model", value_name = "NAME|MODEL", value_parser = Subject::parse)]
    pub subjects: Vec<Subject>,
    #[command(flatten)]
    pub sample: Sample,
    #[arg(long, help = TRAIN)]
    pub train: bool,
    /// A safetensors, .npz or .npy file to write the results of the model's first run to
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Print a JSON list
    #[arg(long)]
    pub json: bool,
    /// Also print each profile, to stderr
    #[arg(long)]
    pub profile: bool,
    /// Also time the model without each group of the planner's choices
    #[arg(long)]
    pub ablate: bool,
}

#[derive(Args)]
pub struct Job {
    #[arg(help = MODEL)]
    pub model: PathBuf,
    #[command(flatten)]
    pub adaptation: Adaptation,
    /// A safetensors, .npz or .npy file with inputs. Give it once for each file
    #[arg(long, value_name = "[NAME=]FILE", required = true)]
    pub input: Vec<Source>,
    /// The safetensors, .npz or .npy file to write
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
}

/// The inputs of a model that is only inspected.
#[derive(Args)]
pub struct Sample {
    /// A safetensors, .npz or .npy file with inputs. Give it once for each file [default: seeded
    /// inputs]
    #[arg(long, value_name = "[NAME=]FILE", requires = "model")]
    pub input: Vec<Source>,
    /// The length of a named axis in the seeded inputs
    #[arg(long = "dim", value_name = "NAME=N", value_parser = dim, requires = "model", conflicts_with = "input")]
    pub dims: Vec<(String, usize)>,
}

fn dim(text: &str) -> Result<(String, usize), String> {
    let (name, length) = text.rsplit_once('=').ok_or("write NAME=N, such as batch_size=8")?;
    Ok((name.into(), length.parse().map_err(|_| format!("`{length}` is not a length"))?))
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Report {
    Text,
    Json,
    /// The kernels as a graph for Graphviz
    Dot,
    /// One self-contained page
    Html,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Times {
    Text,
    /// The plan's JSON, with the time of each kernel
    Json,
    /// One self-contained page, with the plan too
    Html,
    /// JSON that Perfetto opens
    Perfetto,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Code {
    /// Each distinct shader
    Wgsl,
    /// The graph that the kernels are made from
    Ir,
    /// A module for XLA and other compilers
    Stablehlo,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Options {
    /// The error to accept: exact, envelope, relaxed or a tolerance
    #[arg(long, global = true, default_value = "envelope")]
    pub numerics: Numerics,
    /// Where to run
    #[arg(long, global = true, default_value = "auto")]
    backend: BackendName,
    /// For `emit` and `explain`: plan for a described device, and open none
    #[arg(long, global = true)]
    target: Option<TargetName>,
    /// The GPU to use, by its number in `gradloom devices` [default: the best one that suits
    /// --backend]
    #[arg(long, global = true, value_name = "N")]
    adapter: Option<usize>,
    /// The links to ask before the reference, in order [default: all, as in `gradloom devices`]
    #[arg(long, global = true, value_name = "LINKS", value_delimiter = ',', value_parser = link)]
    chain: Option<Vec<String>>,
    /// The flops from which a link accepts a kernel, in place of the cost model's crossover
    #[arg(long = "threshold", global = true, value_name = "LINK=FLOPS", value_parser = threshold)]
    thresholds: Vec<(String, f64)>,
    /// The GPU limits and features to use
    #[arg(long, global = true, default_value = "adapter")]
    limits: LimitsName,
    /// The CPU threads to use [default: one for each core]
    #[arg(long, global = true, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Tune before the first run, and start no further kernel after so long. 0 never tunes
    /// [default: tune a long run in the background, for the next compilation]
    #[arg(long, global = true, value_name = "SECONDS")]
    tune: Option<u64>,
    /// Log the time of each stage of starting, and of each layout that is tried
    #[arg(long, global = true)]
    pub verbose: bool,
    #[arg(long, global = true, hide = true, value_delimiter = ',')]
    without: Vec<String>,
    #[arg(long, global = true, hide = true)]
    simd: Option<String>,
    #[arg(long, global = true, hide = true)]
    fault: Option<Fault>,
    /// Whether runs are timed, so that nothing else may use the GPU.
    #[arg(skip)]
    is_timing: bool,
}

fn link(name: &str) -> Result<String, String> {
    let name = name.trim();
    let links = Device::links();
    if links.contains(&name) {
        Ok(name.into())
    } else {
        Err(format!("the links are {}", links.join(", ")))
    }
}

fn threshold(text: &str) -> Result<(String, f64), String> {
    let (name, flops) = text.rsplit_once('=').ok_or("write LINK=FLOPS, such as 'gpu tiles=1e6'")?;
    let number = flops.parse().ok().filter(|&flops| flops >= 0.0);
    Ok((link(name)?, number.ok_or_else(|| format!("`{flops}` is not a number of flops"))?))
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum BackendName {
    /// The first link of the chain that is worth using
    Auto,
    /// The GPU, even a software one, however small the work; fail without it
    Gpu,
    /// The CPU alone
    Cpu,
    /// The reference interpreter alone
    Reference,
}

#[derive(Clone, Copy, ValueEnum)]
enum TargetName {
    /// The standard's default limits, and no optional features
    Webgpu,
    /// A desktop GPU with subgroups
    Subgroups,
    /// The same, with 16x16 matrix units
    Matrix16,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LimitsName {
    /// All that the adapter has
    Adapter,
    /// The standard's default limits, and no optional features
    Webgpu,
}

impl Arguments {
    /// What is wrong with options that each make sense alone.
    pub fn conflict(&self) -> Option<&'static str> {
        let Options { target, backend, adapter, limits, ref chain, ref thresholds, .. } =
            self.options;
        let is_described = target.is_some() || matches!(self.command, Command::Emit { .. });
        let is_host = matches!(backend, BackendName::Cpu | BackendName::Reference);
        let shapes_device = adapter.is_some()
            || chain.is_some()
            || !thresholds.is_empty()
            || limits != LimitsName::Adapter;
        if let Command::Bench(request) = &self.command
            && let Some(conflict) = request.conflict()
        {
            return Some(conflict);
        }
        match self.command {
            _ if is_host && adapter.is_some() => {
                Some("--adapter picks a GPU, so --backend must be auto or gpu")
            }
            Command::Emit { format: Code::Wgsl | Code::Ir, weights: Some(_), .. } => {
                Some("--weights goes with --format stablehlo")
            }
            Command::Emit { format: Code::Stablehlo, .. }
                if self.options.numerics == Numerics::Exact =>
            {
                Some(
                    "StableHLO leaves the order of sums to its compiler, so --numerics cannot be \
                     exact",
                )
            }
            Command::Explain { .. } | Command::Emit { .. } if !is_described => None,
            Command::Explain { .. } | Command::Emit { .. } if is_host => {
                Some("`emit` and --target plan for a GPU, so --backend must be auto or gpu")
            }
            Command::Explain { .. } | Command::Emit { .. } => shapes_device.then_some(
                "`emit` and --target open no device, so --adapter, --chain, --limits and \
                 --threshold do not apply",
            ),
            _ => is_described.then_some(
                "--target describes a device for `emit` and `explain`; nothing can run on it",
            ),
        }
    }
}

impl Bench {
    fn conflict(&self) -> Option<&'static str> {
        let has_model = self.subjects.iter().any(|subject| matches!(subject, Subject::Model(_)));
        let Sample { input, dims } = &self.sample;
        let has_sample = !input.is_empty() || !dims.is_empty();
        let needs_model = self.train || self.ablate || self.output.is_some() || has_sample;
        if self.subjects.len() > 1 && self.subjects.contains(&Subject::Lengths) {
            Some("minilm_lengths is timed alone, as it measures the whole process's memory")
        } else if has_model {
            (self.subjects.len() > 1).then_some("a MODEL is timed alone, with no other and no row")
        } else {
            needs_model.then_some("--train, --ablate, --input, --dim and --output go with a MODEL")
        }
    }
}

impl Options {
    /// The same options, with every kernel at its default layout.
    pub fn untuned(self) -> Options {
        Options { tune: Some(0), ..self }
    }

    /// The same options, with no tuning in the background.
    pub fn for_timing(self) -> Options {
        Options { is_timing: true, ..self }
    }

    pub fn target(&self) -> Option<Target> {
        self.target.map(|target| match target {
            TargetName::Webgpu => Target::WebGpu,
            TargetName::Subgroups => Target::Subgroups,
            TargetName::Matrix16 => Target::Matrix16,
        })
    }

    pub fn threads(&self) -> usize {
        self.threads.or(std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get)
    }

    pub fn backend(&self) -> Backend {
        match self.backend {
            BackendName::Auto => Backend::Auto,
            BackendName::Gpu => Backend::Gpu,
            BackendName::Cpu => Backend::Cpu,
            BackendName::Reference => Backend::Reference,
        }
    }

    pub fn device(&self) -> gradloom::Result<Device> {
        self.open(self.backend())
    }

    /// The device and what `load` gives. A driver is slow to start, so it does that meanwhile.
    pub fn device_during<T>(&self, load: impl FnOnce() -> Outcome<T>) -> Outcome<(Device, T)> {
        std::thread::scope(|scope| {
            let opening = std::thread::Builder::new().spawn_scoped(scope, || self.device());
            let loaded = load()?;
            let device = match opening {
                Ok(thread) => {
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                }
                Err(_) => self.device(),
            };
            Ok((device?, loaded))
        })
    }

    /// `device`, but without the thresholds that would keep a small check off its GPU.
    pub fn without_thresholds(&self, device: &Device) -> gradloom::Result<Device> {
        if self.backend == BackendName::Auto && device.has_gpu() {
            self.open(Backend::Gpu)
        } else {
            Ok(device.clone())
        }
    }

    fn open(&self, backend: Backend) -> gradloom::Result<Device> {
        self.builder().backend(backend).open()
    }

    /// All options but the backend.
    pub fn builder(&self) -> DeviceBuilder {
        let limits = match self.limits {
            LimitsName::Adapter => Limits::Adapter,
            LimitsName::Webgpu => Limits::WebGpu,
        };
        let mut builder = Device::builder().limits(limits).threads(self.threads());
        builder = self.adapter.into_iter().fold(builder, DeviceBuilder::adapter);
        builder = self.chain.iter().fold(builder, DeviceBuilder::chain);
        builder = self
            .thresholds
            .iter()
            .fold(builder, |builder, (link, flops)| builder.threshold(link, *flops));
        builder =
            self.tune.map(Duration::from_secs).into_iter().fold(builder, DeviceBuilder::tuning);
        if self.is_timing {
            builder = builder.tuning_interval(Duration::MAX);
        }
        builder =
            self.without.iter().fold(builder, |builder, group| builder.without_choices(group));
        builder = self.simd.as_deref().into_iter().fold(builder, DeviceBuilder::simd);
        self.fault.into_iter().fold(builder, DeviceBuilder::fault)
    }
}
