//! Recurrent layers, with the parameters and the gates of PyTorch's `LSTM` and `GRU`.

use super::{Init, Linear, Weights, dropout};
use crate::trace::require;
use crate::{DType, Error, Result, Steps, Value};

/// The options of an [`Lstm`] or a [`Gru`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Recurrence {
    layers: usize,
    directions: usize,
    has_bias: bool,
    dropout: f64,
}

impl Default for Recurrence {
    fn default() -> Recurrence {
        Recurrence { layers: 1, directions: 1, has_bias: true, dropout: 0.0 }
    }
}

impl Recurrence {
    /// One layer that reads forwards, with biases and no dropout.
    pub fn new() -> Recurrence {
        Recurrence::default()
    }

    /// Stacks this many layers, each of which reads the outputs of the one below.
    pub fn layers(self, layers: usize) -> Recurrence {
        Recurrence { layers, ..self }
    }

    /// Has each layer read backwards too, with other parameters. Its outputs are then twice as
    /// wide, with the forward ones first.
    pub fn bidirectional(self) -> Recurrence {
        Recurrence { directions: 2, ..self }
    }

    /// Leaves the biases out.
    pub fn without_bias(self) -> Recurrence {
        Recurrence { has_bias: false, ..self }
    }

    /// In training, drops the outputs of each layer but the last at this rate.
    pub fn dropout(self, rate: f64) -> Recurrence {
        Recurrence { dropout: rate, ..self }
    }
}

/// Long short-term memory (Hochreiter and Schmidhuber, 1997), with a forget gate.
///
/// Its state is the hidden state and the cell state, each `[layers * directions, batch, hidden]`.
///
/// ```
/// use gradloom::DType::{F32, I32};
/// use gradloom::nn::{Lstm, Recurrence, Weights};
///
/// let lstm = Lstm::new(&Weights::seeded(0), 8, 16, Recurrence::new().layers(3).bidirectional())?;
/// gradloom::trace(|t| {
///     let (x, lengths) = (t.input("x", F32, [4, 10, 8]), t.input("lengths", I32, [4]));
///     let (outputs, [hidden, _cell]) = lstm.forward(x, Some(lengths));
///     assert_eq!((outputs.shape(), hidden.shape()), (vec![4, 10, 32], vec![6, 4, 16]));
/// })?;
/// # Ok::<(), gradloom::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lstm(Stack<2>);

impl Lstm {
    /// Layers that start as PyTorch's do.
    pub fn new(
        weights: &Weights,
        inputs: usize,
        hidden: usize,
        options: Recurrence,
    ) -> Result<Lstm> {
        let cell = Cell { name: "LSTM", gates: 4, step: lstm_step };
        Stack::new(weights, cell, inputs, hidden, options).map(Lstm)
    }

    /// From `[batch, length, inputs]` to the last layer's `[batch, length, directions * hidden]`
    /// outputs and the final state. The first state is zero.
    ///
    /// `lengths` has an i32 or i64 for each sequence. Past it, `x` is not read, the outputs are zero
    /// and the state stays as it is. One that is out of range [fails the run](crate::Tracer::assert).
    #[track_caller]
    pub fn forward<'t>(
        &self,
        x: Value<'t>,
        lengths: Option<Value<'t>>,
    ) -> (Value<'t>, [Value<'t>; 2]) {
        self.0.forward(x, lengths, None)
    }

    /// The same from a given state.
    #[track_caller]
    pub fn forward_from<'t>(
        &self,
        x: Value<'t>,
        lengths: Option<Value<'t>>,
        state: [Value<'t>; 2],
    ) -> (Value<'t>, [Value<'t>; 2]) {
        self.0.forward(x, lengths, Some(state))
    }
}

fn lstm_step<'t>(input: Value<'t>, recurrent: Value<'t>, state: [Value<'t>; 2]) -> [Value<'t>; 2] {
    let [_, cell] = state;
    let [input_gate, forget_gate, candidate, output_gate] = (input + recurrent).split(-1);
    let cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh();
    [output_gate.sigmoid() * cell.tanh(), cell]
}

/// Gated recurrent units (Cho et al., 2014). As in PyTorch, the reset gate applies after the hidden
/// state's product.
///
/// Its state is `[layers * directions, batch, hidden]`.
#[derive(Clone, Debug)]
pub struct Gru(Stack<1>);

impl Gru {
    /// Layers that start as PyTorch's do.
    pub fn new(
        weights: &Weights,
        inputs: usize,
        hidden: usize,
        options: Recurrence,
    ) -> Result<Gru> {
        let cell = Cell { name: "GRU", gates: 3, step: gru_step };
        Stack::new(weights, cell, inputs, hidden, options).map(Gru)
    }

    /// The outputs and the final state, as for [`Lstm::forward`].
    #[track_caller]
    pub fn forward<'t>(&self, x: Value<'t>, lengths: Option<Value<'t>>) -> (Value<'t>, Value<'t>) {
        let (outputs, [last]) = self.0.forward(x, lengths, None);
        (outputs, last)
    }

    /// The same from a given state.
    #[track_caller]
    pub fn forward_from<'t>(
        &self,
        x: Value<'t>,
        lengths: Option<Value<'t>>,
        state: Value<'t>,
    ) -> (Value<'t>, Value<'t>) {
        let (outputs, [last]) = self.0.forward(x, lengths, Some([state]));
        (outputs, last)
    }
}

fn gru_step<'t>(input: Value<'t>, recurrent: Value<'t>, state: [Value<'t>; 1]) -> [Value<'t>; 1] {
    let [hidden] = state;
    let [input, recurrent] = [input, recurrent].map(|gates| gates.split::<3>(-1));
    let reset = (input[0] + recurrent[0]).sigmoid();
    let update = (input[1] + recurrent[1]).sigmoid();
    let candidate = (input[2] + reset * recurrent[2]).tanh();
    [(1.0 - update) * candidate + update * hidden]
}

/// A kind of recurrence, whose state has `PARTS` tensors. The first is the hidden state, which is
/// also the output.
#[derive(Clone, Copy, Debug)]
struct Cell<const PARTS: usize> {
    name: &'static str,
    gates: usize,
    /// The next state, from the input's and the hidden state's shares of the gates and the state.
    step: for<'t> fn(Value<'t>, Value<'t>, [Value<'t>; PARTS]) -> [Value<'t>; PARTS],
}

/// Layers of one kind of cell.
#[derive(Clone, Debug)]
struct Stack<const PARTS: usize> {
    cell: Cell<PARTS>,
    inputs: usize,
    hidden: usize,
    options: Recurrence,
    /// In the state's order: layer by layer, and in each the forward one first.
    passes: Vec<Pass>,
}

/// One direction of one layer.
#[derive(Clone, Debug)]
struct Pass {
    from_input: Linear,
    from_hidden: Linear,
    is_reversed: bool,
}

impl<const PARTS: usize> Stack<PARTS> {
    fn new(
        weights: &Weights,
        cell: Cell<PARTS>,
        inputs: usize,
        hidden: usize,
        options: Recurrence,
    ) -> Result<Self> {
        let refuse = |cause: String| Err(Error::Input(format!("{weights:?}: {cause}")));
        if options.layers == 0 || hidden == 0 {
            return refuse(format!("the {} needs a layer and a hidden unit at least", cell.name));
        }
        if !(0.0..1.0).contains(&options.dropout) {
            return refuse(format!("the dropout rate {} is not in 0..1", options.dropout));
        }
        let rows = hidden.saturating_mul(cell.gates);
        let init = Init::for_inputs(hidden);
        let mut passes = Vec::new();
        for layer in 0..options.layers {
            let width = if layer == 0 { inputs } else { hidden.saturating_mul(options.directions) };
            for is_reversed in [false, true].into_iter().take(options.directions) {
                let suffix = if is_reversed { "_reverse" } else { "" };
                let parameter = |name: &str, shape: &[usize]| {
                    weights.parameter(&format!("{name}_l{layer}{suffix}"), shape, init)
                };
                let bias = |name| options.has_bias.then(|| parameter(name, &[rows])).transpose();
                let input_weight = parameter("weight_ih", &[rows, width])?;
                let hidden_weight = parameter("weight_hh", &[rows, hidden])?;
                passes.push(Pass {
                    from_input: Linear::from_parameters(input_weight, bias("bias_ih")?),
                    from_hidden: Linear::from_parameters(hidden_weight, bias("bias_hh")?),
                    is_reversed,
                });
            }
        }
        Ok(Stack { cell, inputs, hidden, options, passes })
    }

    #[track_caller]
    fn forward<'t>(
        &self,
        x: Value<'t>,
        lengths: Option<Value<'t>>,
        start: Option<[Value<'t>; PARTS]>,
    ) -> (Value<'t>, [Value<'t>; PARTS]) {
        let t = x.tracer();
        let operands =
            Vec::from_iter([x].into_iter().chain(lengths).chain(start.into_iter().flatten()));
        let results = t.attempt(self.cell.name, &operands, || {
            let inputs = self.inputs;
            require!(x.rank() == 3 && x.dim(2) == inputs, "it takes [batch, length, {inputs}]");
            let [batch, length, _] = x.dims();
            let shape = [self.passes.len(), batch, self.hidden];
            let start = start.unwrap_or_else(|| [t.full(x.dtype(), shape, 0); PARTS]);
            let fits = |part: &Value<'t>| part.shape() == shape && part.dtype() == x.dtype();
            require!(start.iter().all(fits), "the state must be {}{shape:?}", x.dtype());
            let is_live = lengths.map(|lengths| live_steps(lengths, batch, length)).transpose()?;
            let (outputs, last) = self.run_layers(x.transpose(0, 1), is_live, start);
            Ok((outputs.transpose(0, 1), last))
        });
        results.unwrap_or_else(|| (t.stand_in(), [t.stand_in(); PARTS]))
    }

    /// Here and below, the first axis of a sequence is its steps.
    fn run_layers<'t>(
        &self,
        x: Value<'t>,
        is_live: Option<Value<'t>>,
        start: [Value<'t>; PARTS],
    ) -> (Value<'t>, [Value<'t>; PARTS]) {
        let t = x.tracer();
        // Padding may hold anything, and a NaN there would reach the weights' gradients.
        let mut x = is_live.map_or(x, |is_live| is_live.select(x, 0));
        let mut last_states = Vec::new();
        for (layer, passes) in self.passes.chunks(self.options.directions).enumerate() {
            let input = if layer == 0 { x } else { dropout(x, self.options.dropout) };
            let mut outputs = Vec::new();
            for pass in passes {
                let own_start = start.map(|all| all.at(0, last_states.len() as isize));
                let (output, last) = self.run_pass(pass, input, is_live, own_start);
                outputs.push(output);
                last_states.push(last);
            }
            x = t.concat(&outputs, -1);
        }
        let stacked =
            |part: usize| t.stack(&Vec::from_iter(last_states.iter().map(|last| last[part])), 0);
        (x, std::array::from_fn(stacked))
    }

    fn run_pass<'t>(
        &self,
        pass: &Pass,
        x: Value<'t>,
        is_live: Option<Value<'t>>,
        start: [Value<'t>; PARTS],
    ) -> (Value<'t>, [Value<'t>; PARTS]) {
        let t = x.tracer();
        let steps = Steps::new(x.dim(0));
        let steps = if pass.is_reversed { steps.reversed() } else { steps };
        let step = |state: [Value<'t>; PARTS], input: Value<'t>| {
            (self.cell.step)(input, pass.from_hidden.forward(state[0]), state)
        };
        // The inputs' share of the gates is one product for all the steps.
        let inputs = pass.from_input.forward(x);
        let (last, outputs) = match is_live {
            None => t.for_loop(steps, start, inputs, |state, input| {
                let next = step(state, input);
                (next, next[0])
            }),
            // Backwards, the padding comes first. The state waits through it, so each sequence
            // starts at its own end.
            Some(is_live) => {
                t.for_loop(steps, start, (inputs, is_live), |state, (input, is_live)| {
                    let next = step(state, input);
                    let kept = std::array::from_fn(|part| is_live.select(next[part], state[part]));
                    (kept, is_live.select(next[0], 0))
                })
            }
        };
        (outputs, last)
    }
}

/// Whether each step lies within each sequence, as `[length, batch, 1]` bools.
fn live_steps(lengths: Value<'_>, batch: usize, length: usize) -> Result<Value<'_>, String> {
    require!(
        matches!(lengths.dtype(), DType::I32 | DType::I64) && lengths.shape() == [batch],
        "the lengths must be i32[{batch}] or i64[{batch}]"
    );
    let t = lengths.tracer();
    t.assert_lengths(lengths, length);
    let steps = t.arange(length).cast(lengths.dtype());
    Ok(steps.reshape([length, 1, 1]).less(lengths.reshape([batch, 1])))
}
