//! Times prompts and decoding on seeded Llama shapes, in tokens a second.
//!
//! `cargo bench --bench language -- [--profile] [--tune] [ROW..]` runs the rows whose names contain
//! any of these, or all. `--tune` tunes each program first, and logs the time of each layout.
//! `benches/peers/llama_cpp.py` gives llama.cpp the same work.

use gradloom::models::{Decoder, Generation, Model};
use gradloom::{Device, Numerics, Profile, Result, Tensor};
use std::time::{Duration, Instant};

/// The steps that are timed, as in llama.cpp's own benchmark.
const STEPS: usize = 64;
/// A row keeps the median of so many runs.
const RUNS: usize = 3;
/// An idle GPU takes about half a second of work to raise its clock.
const WARM_UP: Duration = Duration::from_secs(1);
/// Enough for the few distinct kernels of a program.
const TUNING: Duration = Duration::from_secs(20);

const HALVES: &str = r#""dtype": "float16""#;
/// As large as Q4_0, but for a zero point in each group.
const NIBBLES: &str = r#""dtype": "float16",
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32, "lm_head": true}"#;

#[derive(Clone, Copy)]
enum Work {
    /// Reading a prompt of this length.
    Prompt(u32),
    /// Steps after one.
    Steps(u32),
    /// Steps of so many sequences at once.
    Batch(u32),
}

/// A name, the layers, width, inner width, heads, groups and vocabulary, the storage, and the work.
type Shape = (&'static str, [usize; 6], &'static str, &'static [Work]);

const SHORT: u32 = 32;
const SHAPES: [Shape; 3] = [
    ("135m_f16", [30, 576, 1536, 9, 3, 49152], HALVES, &[Work::Steps(SHORT)]),
    ("1b_q4", [16, 2048, 8192, 32, 8, 128256], NIBBLES, &[Work::Steps(SHORT)]),
    (
        "8b_q4",
        [32, 4096, 14336, 32, 8, 128256],
        NIBBLES,
        &[Work::Steps(SHORT), Work::Steps(8192), Work::Prompt(512), Work::Batch(32)],
    ),
];

fn main() -> Result<()> {
    let (flags, filters): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|argument| argument.starts_with("--"));
    let [profiles, tunes] = ["--profile", "--tune"].map(|name| flags.iter().any(|own| own == name));
    let device = if tunes {
        tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).without_time().init();
        Device::builder().tuning(TUNING).open()?
    } else {
        Device::auto()?
    };
    for (shape, [layers, width, inner, heads, groups, vocabulary], storage, works) in SHAPES {
        let config = format!(
            r#"{{"model_type": "llama", "num_hidden_layers": {layers}, "hidden_size": {width},
            "intermediate_size": {inner}, "num_attention_heads": {heads}, "num_key_value_heads": {groups},
            "vocab_size": {vocabulary}, "max_position_embeddings": 32768, {storage}}}"#
        );
        let model = Model::seeded(&config, 0)?;
        for &work in works {
            for (posture, numerics) in
                [("envelope", Numerics::default()), ("relaxed", Numerics::RELAXED)]
            {
                let name = match work {
                    Work::Prompt(length) => format!("{shape}_prompt_{length}_{posture}"),
                    Work::Steps(length) => format!("{shape}_steps_after_{length}_{posture}"),
                    Work::Batch(count) => format!("{shape}_batch_of_{count}_{posture}"),
                };
                if !filters.is_empty() && !filters.iter().any(|filter| name.contains(filter)) {
                    continue;
                }
                let mut decoder = model.decoder(&device, numerics)?;
                println!("{name}: {:.0}", median_rate(&mut decoder, work)?);
                if profiles {
                    println!("{}", profile(&model, &mut decoder, work, &device, numerics)?);
                }
            }
        }
    }
    Ok(())
}

fn median_rate(decoder: &mut Decoder, work: Work) -> Result<f64> {
    // The first run compiles.
    rate(decoder, work)?;
    let start = Instant::now();
    while start.elapsed() < WARM_UP {
        rate(decoder, work)?;
    }
    let mut rates = (0..RUNS).map(|_| rate(decoder, work)).collect::<Result<Vec<_>>>()?;
    rates.sort_by(f64::total_cmp);
    Ok(rates[RUNS / 2])
}

/// The tokens a second of one run.
fn rate(decoder: &mut Decoder, work: Work) -> Result<f64> {
    let generation = Generation::new(1 + STEPS);
    let per_second = |count: usize, start: Instant| count as f64 / start.elapsed().as_secs_f64();
    match work {
        Work::Prompt(length) => {
            let start = Instant::now();
            decoder
                .generate(&Vec::from_iter(0..length), &Generation::new(1))?
                .next()
                .transpose()?;
            Ok(per_second(length as usize, start))
        }
        Work::Steps(length) => {
            let mut tokens = decoder.generate(&Vec::from_iter(0..length), &generation)?;
            tokens.next().transpose()?;
            let start = Instant::now();
            Ok(per_second(tokens.collect::<Result<Vec<_>>>()?.len(), start))
        }
        Work::Batch(count) => {
            let prompts =
                Vec::from_iter((0..count).map(|first| Vec::from_iter(first..first + SHORT)));
            let mut batch =
                decoder.generate_batch(prompts.iter().map(|prompt| (prompt, &generation)))?;
            // Every prompt is read before the first step.
            batch.by_ref().take(prompts.len()).try_for_each(|token| token.map(drop))?;
            let start = Instant::now();
            Ok(per_second(batch.collect::<Result<Vec<_>>>()?.len(), start))
        }
    }
}

/// The times of a step's kernels. For other work it is those of a whole pass with the same
/// products.
fn profile(
    model: &Model,
    decoder: &mut Decoder,
    work: Work,
    device: &Device,
    numerics: Numerics,
) -> Result<Profile> {
    let shape = match work {
        Work::Steps(length) => {
            let mut tokens =
                decoder.generate(&Vec::from_iter(0..length), &Generation::new(1 + STEPS))?;
            tokens.next().transpose()?;
            return tokens.program()?.profile([]);
        }
        Work::Prompt(length) => [1, length as usize],
        Work::Batch(count) => [count as usize, 1],
    };
    let inputs = [("input_ids", &Tensor::integers(shape, 0..1000, 0)?)];
    model.graph(inputs)?.compile(device, numerics)?.profile(inputs)
}
