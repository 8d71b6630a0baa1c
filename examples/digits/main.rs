//! Trains a classifier of handwritten digits. The README beside this file credits the data.

use gradloom::DType::{F32, I32};
use gradloom::{Backend, Device, Numerics, Parameter, Program, Tensor, Value, grad, trace};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PIXELS: usize = 64;
const HIDDEN: usize = 128;
const CLASSES: usize = 10;
const BATCH: usize = 128;
const EPOCHS: usize = 30;
const LEARNING_RATE: f64 = 0.1;
const MOMENTUM: f64 = 0.9;

fn main() -> Result<()> {
    let backend = match std::env::args().nth(1).as_deref() {
        None => Backend::Auto,
        Some("gpu") => Backend::Gpu,
        Some(other) => return Err(format!("the only argument is `gpu`, not `{other}`").into()),
    };
    let device = Device::builder().backend(backend).open()?;
    let images = images()?;
    let (held_out, training): (Vec<_>, Vec<_>) = images.iter().enumerate().partition(|(number, _)| number % 5 == 0);
    let held_out = Batch::new(&held_out)?;
    let batches = training.chunks_exact(BATCH).map(Batch::new).collect::<Result<Vec<_>>>()?;

    let mut results = Vec::new();
    for numerics in [Numerics::default(), Numerics::Exact] {
        let model = Classifier::new()?;
        let step = model.training_step(&device, numerics)?;
        if numerics != Numerics::Exact {
            println!("The training step on {device}:\n\n{}", step.plan());
        }
        let mut loss = f32::NAN;
        for batch in batches.iter().cycle().take(EPOCHS * batches.len()) {
            loss = step.run(batch.inputs())?.scalar("loss")?;
        }
        let (accuracy, logits) = model.evaluate(&held_out, &device, numerics)?;
        println!("numerics {numerics}: last loss {loss:.5}, held-out accuracy {:.1}%", 100.0 * accuracy);
        if accuracy < 0.95 {
            return Err("the accuracy is below 95%".into());
        }
        results.push(logits);
    }
    let difference = results[0].iter().zip(&results[1]).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    println!("after {EPOCHS} epochs, the held-out logits differ from Exact's by at most {difference:.1e}");
    Ok(())
}

struct Classifier([Parameter; 4]);

impl Classifier {
    fn new() -> Result<Classifier> {
        let weight = |outputs, inputs, seed| Tensor::normal([outputs, inputs], (2.0 / inputs as f32).sqrt(), seed);
        Ok(Classifier([
            Parameter::new("hidden.weight", weight(HIDDEN, PIXELS, 1)?),
            Parameter::new("hidden.bias", Tensor::full(F32, [HIDDEN], 0.0)?),
            Parameter::new("output.weight", weight(CLASSES, HIDDEN, 2)?),
            Parameter::new("output.bias", Tensor::full(F32, [CLASSES], 0.0)?),
        ]))
    }

    fn logits<'t>(&self, pixels: Value<'t>) -> Value<'t> {
        let [hidden, hidden_bias, output, output_bias] = &self.0;
        ((pixels / 16.0).linear(hidden) + hidden_bias).relu().linear(output) + output_bias
    }

    /// One step of gradient descent with momentum. The weights change in place, wherever the program runs.
    fn training_step(&self, device: &Device, numerics: Numerics) -> Result<Program> {
        let at_rest = |weight: &Parameter| {
            Ok(Parameter::new(&format!("{}.velocity", weight.name()), Tensor::full(F32, weight.shape(), 0.0)?))
        };
        let velocities = self.0.iter().map(at_rest).collect::<Result<Vec<_>>>()?;
        let graph = trace(|t| {
            let logits = self.logits(t.input("pixels", F32, [BATCH, PIXELS]));
            let loss = logits.cross_entropy(t.input("digits", I32, [BATCH])).mean(..);
            for ((weight, velocity), gradient) in self.0.iter().zip(&velocities).zip(grad(loss, &self.0)) {
                let next = MOMENTUM * t.parameter(velocity) + gradient;
                t.update(velocity, next);
                t.update(weight, weight - LEARNING_RATE * next);
            }
            t.output("loss", loss);
        })?;
        Ok(graph.compile(device, numerics)?)
    }

    /// The share of `batch` that is classified rightly, and the logits.
    fn evaluate(&self, batch: &Batch, device: &Device, numerics: Numerics) -> Result<(f32, Vec<f32>)> {
        let graph = trace(|t| {
            let logits = self.logits(t.input("pixels", F32, batch.pixels.shape()));
            let is_right = logits.argmax(-1).equal(t.input("digits", I32, batch.digits.shape()));
            t.output("accuracy", is_right.cast(F32).mean(..));
            t.output("logits", logits);
        })?;
        let outputs = graph.compile(device, numerics)?.run(batch.inputs())?;
        Ok((outputs.scalar("accuracy")?, outputs.get("logits")?.to_vec()?))
    }
}

/// Pixels, and then the digit.
type Image = Vec<u8>;

fn images() -> Result<Vec<Image>> {
    let image = |line: &str| line.split(',').map(|number| Ok(number.parse()?)).collect();
    include_str!("digits.csv").lines().map(image).collect()
}

struct Batch {
    pixels: Tensor,
    digits: Tensor,
}

impl Batch {
    fn new(images: &[(usize, &Image)]) -> Result<Batch> {
        let pixels: Vec<f32> =
            images.iter().flat_map(|(_, image)| &image[..PIXELS]).map(|&pixel| pixel.into()).collect();
        let digits: Vec<i32> = images.iter().map(|(_, image)| image[PIXELS].into()).collect();
        Ok(Batch {
            pixels: Tensor::new(&pixels, [images.len(), PIXELS])?,
            digits: Tensor::new(&digits, [images.len()])?,
        })
    }

    fn inputs(&self) -> [(&str, &Tensor); 2] {
        [("pixels", &self.pixels), ("digits", &self.digits)]
    }
}
