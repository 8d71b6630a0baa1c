//! Cholesky factorisations and Fourier transforms.

use super::rows::{Work, Workload};
use crate::fft::rfft;
use crate::suite::Outcome;
use crate::suite::inputs::{self, Inputs};
use crate::{DType::F32, Tensor, trace};

/// The size is any batch axes, and then the side.
pub fn cholesky(size: &[usize]) -> Outcome<Workload> {
    let &side = size.last().ok_or("a matrix has a side")?;
    let shape = [size, &[side]].concat();
    let graph = trace(|t| t.output("factor", t.input("a", F32, &shape).cholesky()))?;
    // A diagonal that outweighs the rest of its row makes a matrix positive definite.
    let noise: Vec<f32> = Tensor::uniform(&shape, -1.0..1.0, 0)?.to_vec()?;
    let element = |at: usize| {
        let (start, row, column) = (at / (side * side) * side * side, at / side % side, at % side);
        if row == column {
            side as f32
        } else {
            noise[start + row.max(column) * side + row.min(column)]
        }
    };
    let a = Tensor::new(&Vec::from_iter((0..noise.len()).map(element)), &shape)?;
    let work = Work::Flops(noise.len() as f64 * side as f64 / 3.0);
    Ok(Workload { inputs: Inputs::from([("a".into(), a)]), work, graph })
}

/// The transform of real lines. The size is the lines and their length.
pub fn real_fft(size: &[usize]) -> Outcome<Workload> {
    let graph = trace(|t| {
        let [real, imaginary] = rfft(t.input("x", F32, size), [-1]);
        t.output("real", real);
        t.output("imaginary", imaginary);
    })?;
    let work = Work::Bytes(2 * size.iter().product::<usize>() * F32.size());
    Ok(Workload { inputs: inputs::seeded(graph.inputs())?, work, graph })
}
