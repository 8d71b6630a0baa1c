//! Scatters, a step on an embedding, and sorts.

use super::rows::{Work, Workload, workload};
use crate::DType::{F32, I32};
use crate::nn::{Embedding, Weights};
use crate::optim::Optimiser;
use crate::suite::Outcome;
use crate::suite::inputs::{self, Inputs};
use crate::{Combine, Tensor, trace};

/// As many updates as elements, each to a random place.
pub fn scatter_add(size: &[usize]) -> Outcome<Workload> {
    let [count] = size.try_into()?;
    let mut workload = workload(
        |_| Work::Items(count, "updates/s"),
        |t| {
            let [x, updates] = ["x", "updates"].map(|name| t.input(name, F32, [count]));
            x.put(0, t.input("places", I32, [count]), updates, Combine::Add)
        },
    )?;
    workload.inputs.insert("places".into(), Tensor::integers([count], 0..count as i32, 0)?);
    Ok(workload)
}

/// A step of SGD on the mean square of the rows that are read. The size is the table's rows and
/// columns, and the number of ids.
pub fn embedding_step(size: &[usize]) -> Outcome<Workload> {
    let [rows, columns, count] = size.try_into()?;
    let weights = Weights::seeded(0);
    let table = Embedding::new(&weights, rows, columns)?;
    let optimiser = Optimiser::sgd(0.1).build(&weights)?;
    let graph = trace(|t| {
        let vectors = table.forward(t.input("ids", I32, [count]));
        let loss = (vectors * vectors).mean(..);
        optimiser.minimise(loss);
        t.output("loss", loss);
    })?;
    let inputs = Inputs::from([("ids".into(), zipf(rows, count)?)]);
    Ok(Workload { graph, inputs, work: Work::Items(count, "ids/s") })
}

/// `count` ids below `rows`, where the chance of an id falls as one over its rank.
fn zipf(rows: usize, count: usize) -> Outcome<Tensor> {
    const STEPS: i32 = 1 << 30;
    let uniform: Vec<i32> = Tensor::integers([count], 0..STEPS, 0)?.to_vec()?;
    let id = |step: i32| (rows as f64).powf(f64::from(step) / f64::from(STEPS)) as i32 - 1;
    Ok(Tensor::new(&Vec::from_iter(uniform.into_iter().map(id)), [count])?)
}

/// The greatest elements of each row, with their positions. The size is the rows, their length and
/// k.
pub fn top_k(size: &[usize]) -> Outcome<Workload> {
    let [rows, length, k] = size.try_into()?;
    let graph = trace(|t| {
        let (values, positions) = t.input("x", F32, [rows, length]).top_k(-1, k);
        t.output("values", values);
        t.output("positions", positions);
    })?;
    let work = Work::Bytes(rows * length * F32.size());
    Ok(Workload { inputs: inputs::seeded(graph.inputs())?, work, graph })
}

/// One row in order, with the positions.
pub fn sort(size: &[usize]) -> Outcome<Workload> {
    let [length] = size.try_into()?;
    let graph = trace(|t| {
        let (values, positions) = t.input("x", F32, [length]).sort(0);
        t.output("values", values);
        t.output("positions", positions);
    })?;
    let work = Work::Items(length, "keys/s");
    Ok(Workload { inputs: inputs::seeded(graph.inputs())?, work, graph })
}
