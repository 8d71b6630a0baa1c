//! Exact's bits, pinned. They are a promise to users on every machine, so no change may edit these digests.

use super::{CPUS, exact_bytes, named};
use gradloom::DType::{F32, F64, I32};
use gradloom::{Attention, Conv, Device, Graph, Numerics, Parameter, Tensor, Tracer, Value, grad, trace};

/// FNV-1a, which unlike the standard library's hashers never changes.
fn digest(bytes: &[u8]) -> String {
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix))
}

#[track_caller]
fn assert_pinned(pinned: &str, bytes: impl Fn(&Device) -> Vec<u8>) {
    assert_eq!(digest(&bytes(&Device::reference())), pinned, "on the reference");
    for (name, device) in CPUS.iter() {
        assert_eq!(digest(&bytes(device)), pinned, "at {name}");
    }
}

/// A small classifier with a convolution, attention, norms, and a sum that is longer than one block.
struct Network([Parameter; 4]);

impl Network {
    fn new() -> Network {
        let shapes: [&[usize]; 4] = [&[8, 2, 3], &[8, 8], &[5, 33 * 8], &[5]];
        let weight = |at: usize| Parameter::new(&at.to_string(), Tensor::normal(shapes[at], 0.2, at as u64).unwrap());
        Network(std::array::from_fn(weight))
    }

    fn batch() -> [Tensor; 2] {
        [Tensor::normal([3, 2, 33], 1.0, 10).unwrap(), Tensor::integers([3], 0..5, 11).unwrap()]
    }

    /// Traces `rest` on the logits, the loss and the weights.
    fn graph(&self, rest: impl for<'t> FnOnce(&'t Tracer, Value<'t>, Value<'t>, [Value<'t>; 4])) -> Graph {
        let graph = trace(|t| {
            let (x, labels) = (t.input("x", F32, [3, 2, 33]), t.input("labels", I32, [3]));
            let weights @ [filters, mix, head, bias] = self.0.each_ref().map(|weight| t.parameter(weight));
            let x = x.conv(filters, Conv::new().padding([1])).gelu().transpose(1, 2).layer_norm(1e-5);
            let x = x + x.matmul(mix).attention(x, x.tanh(), Attention::new().causal());
            let logits = x.rms_norm(1e-5).silu().reshape([3, 33 * 8]).linear(head) + bias;
            rest(t, logits, logits.cross_entropy(labels).mean(..), weights);
        });
        graph.unwrap()
    }
}

#[test]
fn a_forward_pass_is_pinned() {
    let graph = Network::new().graph(|t, logits, loss, _| {
        t.output("logits", logits);
        t.output("loss", loss);
    });
    assert_pinned("2ca53c1f90b360e1", |device| exact_bytes(&graph, device, &Network::batch()));
}

#[test]
fn a_gradient_is_pinned() {
    let graph = Network::new().graph(|t, _, loss, weights| {
        grad(loss, weights).into_iter().zip(0..).for_each(|(gradient, at)| t.output(&format!("{at}"), gradient));
    });
    assert_pinned("700324e834cded13", |device| exact_bytes(&graph, device, &Network::batch()));
}

#[test]
fn a_hundred_training_steps_are_pinned() {
    assert_pinned("4656fe532e5c1217", |device| {
        let (network, batch) = (Network::new(), Network::batch());
        let graph = network.graph(|t, _, loss, weights| {
            for ((parameter, weight), gradient) in network.0.iter().zip(weights).zip(grad(loss, weights)) {
                t.update(parameter, weight - gradient * 0.01);
            }
            t.output("loss", loss);
        });
        let program = graph.compile(device, Numerics::Exact).unwrap();
        let step = |_| program.run(named(&graph, &batch)).unwrap().get("loss").unwrap().to_scalar::<f32>().unwrap();
        let losses = Vec::from_iter((0..100).map(step));
        assert!(losses[99] < losses[0] / 10.0, "it does not learn: {losses:?}");
        network.0.iter().flat_map(|weight| weight.get().unwrap().to_bytes().unwrap()).collect()
    });
}

/// Another version of `libm` may round some argument the other way.
#[test]
fn the_transcendental_functions_are_pinned() {
    let graph = trace(|t| {
        let narrow = t.input("x", F32, [500]);
        for x in [narrow, narrow.cast(F64) / 3.0] {
            let (small, positive) = (x / 8.0, x.abs());
            let circular = [x.sin(), x.cos(), x.tan(), small.asin(), small.acos(), x.atan()];
            let hyperbolic = [x.sinh(), x.cosh(), x.tanh(), x.asinh(), (positive + 1.0).acosh(), small.atanh()];
            let others = [x.exp(), x.expm1(), positive.log(), positive.log1p(), positive.pow(x), x.erf(), x.sigmoid()];
            for (at, y) in circular.into_iter().chain(hyperbolic).chain(others).enumerate() {
                t.output(&format!("{} {at:02}", x.dtype()), y);
            }
        }
    });
    let (graph, inputs) = (graph.unwrap(), [Tensor::uniform([500], -8.0..8.0, 0).unwrap()]);
    assert_pinned("9c1951f6aef821b6", |device| exact_bytes(&graph, device, &inputs));
}
