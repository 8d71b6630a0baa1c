//! Times an ONNX model on the CPU as a server would run it: as a function, on one input after
//! another.
//!
//! `cargo bench --bench onnx -- MODEL INPUT.npz..` prints, for each input, the milliseconds of the
//! first run, which plans for its shapes, and the median of the later ones.
//! `benches/peers/onnx_runtime.py` races it.

use gradloom::files::read_npz;
use gradloom::import::Onnx;
use gradloom::{Backend, Device, Numerics, Result};
use std::time::Instant;

const RUNS: usize = 31;

fn main() -> Result<()> {
    // Cargo adds a flag of its own.
    let mut files = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let Some(model) = files.next() else { return Ok(()) };
    let device = Device::builder().backend(Backend::Cpu).open()?;
    let function = Onnx::open(model)?.function(&device, Numerics::default());
    for file in files {
        let inputs = read_npz(file)?;
        let time = || {
            let start = Instant::now();
            function.run(inputs.iter().map(|(name, tensor)| (&**name, tensor)))?.download()?;
            Ok(start.elapsed().as_secs_f64() * 1e3)
        };
        let first = time()?;
        let mut later = (0..RUNS).map(|_| time()).collect::<Result<Vec<_>>>()?;
        later.sort_by(f64::total_cmp);
        println!("{first:.2} {:.2}", later[RUNS / 2]);
    }
    Ok(())
}
