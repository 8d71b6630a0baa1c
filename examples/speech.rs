//! Writes `speech.wav` with a Piper voice from the hub, from the ids of phonemes.
//!
//! usage: speech [ID...]
//!
//! The voice's `.onnx.json` has the id of each of espeak-ng's phonemes. Without any, it says "hello world".

use gradloom::import::Onnx;
use gradloom::{Device, Numerics, Tensor};
use hound::{SampleFormat, WavSpec, WavWriter};

const VOICE: &str = "rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx";
/// That of every voice of medium quality.
const SAMPLE_RATE: u32 = 22_050;
/// The sound's noise, the phonemes' length, and that length's noise, as the voice's `.onnx.json` has them.
const SCALES: [f32; 3] = [0.667, 1.0, 0.333];
/// 1 begins a sentence, 2 ends it, and 0 parts its phonemes.
const HELLO_WORLD: [i64; 31] = [
    1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 3, 0, 35, 0, 120, 0, 62, 0, 122, 0, 24, 0,
    17, 0, 10, 0, 2,
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let given: Vec<i64> =
        std::env::args().skip(1).map(|id| id.parse()).collect::<Result<_, _>>()?;
    let ids = if given.is_empty() { &HELLO_WORLD[..] } else { &given };

    // How long the sound is depends on the phonemes, so the model runs as a function.
    let speak = Onnx::from_hub(VOICE)?.function(&Device::auto()?, Numerics::default());
    let outputs = speak.run([
        ("input", &Tensor::new(ids, [1, ids.len()])?),
        ("input_lengths", &Tensor::new(&[ids.len() as i64], [1])?),
        ("scales", &Tensor::new(&SCALES, [3])?),
    ])?;
    let samples = outputs.get("output")?.to_vec::<f32>()?;

    let format = WavSpec {
        channels: 1,
        sample_rate: SAMPLE_RATE,
        bits_per_sample: 32,
        sample_format: SampleFormat::Float,
    };
    let mut file = WavWriter::create("speech.wav", format)?;
    samples.iter().try_for_each(|&sample| file.write_sample(sample))?;
    file.finalize()?;
    println!("speech.wav has {:.2} s of speech", samples.len() as f64 / f64::from(SAMPLE_RATE));
    Ok(())
}
