//! RNN, GRU and LSTM, as loops.

use super::elementwise::{elu, hard_sigmoid, leaky_relu, softsign};
use super::{Node, Outcome};
use crate::trace::require;
use crate::{Steps, Value};

#[derive(Clone, Copy, PartialEq)]
pub enum Cell {
    Plain,
    Gru,
    Lstm,
}

impl Cell {
    /// Its number of gates, its number of states, and its default activations.
    fn anatomy(self) -> (usize, usize, &'static [&'static str]) {
        match self {
            Cell::Plain => (1, 1, &["Tanh"]),
            Cell::Gru => (3, 1, &["Sigmoid", "Tanh"]),
            Cell::Lstm => (4, 2, &["Sigmoid", "Tanh", "Tanh"]),
        }
    }
}

/// An activation of a value, an alpha and a beta.
type Formula<'t> = fn(Value<'t>, f64, f64) -> Value<'t>;
type Activation<'t> = Box<dyn Fn(Value<'t>) -> Value<'t> + 't>;

pub fn layer<'t>(
    n: &Node<'_, 't>,
    cell: Cell,
    x: Value<'t>,
    w: Value<'t>,
    r: Value<'t>,
) -> Outcome<Vec<Value<'t>>> {
    let directions: [(&str, &[bool]); 3] =
        [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let directions = n.choice("direction", &directions)?;
    let is_batch_first = n.or("layout", false)?;
    let swapped = |x: Value<'t>| if is_batch_first { x.transpose(0, 1) } else { x };
    let x = swapped(x);
    let (gates, states, defaults) = cell.anatomy();
    let [length, batch, _] = x.dims();
    let [.., hidden] = r.dims::<3>();
    require!(
        n.or("hidden_size", hidden)? == hidden,
        "the weights are for a hidden_size of {hidden}"
    );
    let rows = [directions.len(), gates * hidden];
    require!(
        [w, r].iter().all(|weights| weights.shape().starts_with(&rows)),
        "the weights' shapes must begin {rows:?}"
    );
    let activations = activations(n, defaults.repeat(directions.len()))?;
    let lengths =
        n.optional(4).unwrap_or_else(|| n.t.full(crate::DType::I32, [batch], length as i64));
    if n.optional(4).is_some() {
        n.t.assert_lengths(lengths, length);
    }
    let is_live = n.t.arange(length).reshape([length, 1, 1]).less(lengths.reshape([batch, 1]));

    let mut outputs = vec![Vec::new(); 1 + states];
    for ((&is_reversed, activations), direction) in
        directions.iter().zip(activations.chunks(defaults.len())).zip(0..)
    {
        let steps = if is_reversed { Steps::new(length).reversed() } else { Steps::new(length) };
        let biases = n
            .optional(3)
            .map_or_else(|| n.t.full(x.dtype(), [2 * rows[1]], 0), |both| both.at(0, direction));
        let [input_bias, bias] = biases.split(0);
        let weights = r.at(0, direction);
        let step = Step {
            weights,
            bias,
            candidate: (cell == Cell::Gru).then(|| [weights, bias].map(|x| x.split::<3>(0)[2])),
            peepholes: n.optional(7).map(|all| all.at(0, direction).split(0)),
            activations,
            clip: n.attribute("clip")?,
            is_variant: n.or(
                if cell == Cell::Gru { "linear_before_reset" } else { "input_forget" },
                false,
            )?,
        };
        let start = |state: usize| match n.optional(5 + state) {
            Some(given) => swapped(given).at(0, direction),
            None => n.t.full(x.dtype(), [batch, hidden], 0),
        };
        // The inputs' share of the gates is one product for all the steps.
        let sequences = (x.linear(w.at(0, direction)) + input_bias, is_live);
        let (last, history) = n.t.for_loop(
            steps,
            Vec::from_iter((0..states).map(start)),
            sequences,
            |state, (input, is_live)| {
                let live = |new: Value<'t>, old: Value<'t>| {
                    if n.optional(4).is_some() { is_live.select(new, old) } else { new }
                };
                let next = step.next(cell, input, &state);
                let output = live(next[0], n.t.full(x.dtype(), [], 0));
                (next.into_iter().zip(state).map(|(new, old)| live(new, old)).collect(), output)
            },
        );
        outputs
            .iter_mut()
            .zip([history].into_iter().chain(last))
            .for_each(|(all, one)| all.push(one));
    }
    let history = n.t.stack(&outputs[0], 1);
    let history = if is_batch_first { history.permute([2, 0, 1, 3]) } else { history };
    Ok([history]
        .into_iter()
        .chain(outputs[1..].iter().map(|last| swapped(n.t.stack(last, 0))))
        .collect())
}

/// One direction's recurrence.
struct Step<'a, 't> {
    weights: Value<'t>,
    bias: Value<'t>,
    /// The parts of those two that make a GRU's new state.
    candidate: Option<[Value<'t>; 2]>,
    peepholes: Option<[Value<'t>; 3]>,
    activations: &'a [Activation<'t>],
    clip: Option<f64>,
    /// A GRU resets after its product, or an LSTM forgets as much as it takes in.
    is_variant: bool,
}

impl<'t> Step<'_, 't> {
    fn next(&self, cell: Cell, input: Value<'t>, state: &[Value<'t>]) -> Vec<Value<'t>> {
        let gate = |which: usize, x: Value<'t>| {
            self.activations[which](self.clip.map_or(x, |clip| x.clamp(-clip, clip)))
        };
        let hidden = state[0];
        let recurrent = state[0].linear(self.weights) + self.bias;
        match cell {
            Cell::Plain => vec![gate(0, input + recurrent)],
            Cell::Gru => {
                let [update, reset, _] = (input + recurrent).split(1);
                let [.., new] = input.split::<3>(1);
                let update = gate(0, update);
                let reset = gate(0, reset);
                let remembered = match self.candidate.filter(|_| !self.is_variant) {
                    Some([weights, bias]) => (reset * hidden).linear(weights) + bias,
                    None => reset * recurrent.split::<3>(1)[2],
                };
                vec![(1.0 - update) * gate(1, new + remembered) + update * hidden]
            }
            Cell::Lstm => {
                let [admit, emit, forget, new] = (input + recurrent).split(1);
                let peeping = |x: Value<'t>, which: usize, memory: Value<'t>| {
                    gate(0, self.peepholes.map_or(x, |peepholes| x + peepholes[which] * memory))
                };
                let admit = peeping(admit, 0, state[1]);
                let forget =
                    if self.is_variant { 1.0 - admit } else { peeping(forget, 2, state[1]) };
                let memory = forget * state[1] + admit * gate(1, new);
                vec![peeping(emit, 1, memory) * self.activations[2](memory), memory]
            }
        }
    }
}

/// Those activations that take an alpha or a beta use up the lists of them in order.
fn activations<'t>(n: &Node<'_, 't>, defaults: Vec<&'static str>) -> Outcome<Vec<Activation<'t>>> {
    let count = defaults.len();
    let names = n.or("activations", defaults)?;
    require!(names.len() >= count, "it needs {count} activations");
    let list = |name| n.or(name, Vec::<f64>::new()).map(Vec::into_iter);
    let mut alphas = list("activation_alpha")?;
    let mut betas = list("activation_beta")?;
    let activation = |name: &&str| {
        let mut alpha = |or| alphas.next().unwrap_or(or);
        let mut beta = |or| betas.next().unwrap_or(or);
        let (function, a, b): (Formula<'t>, f64, f64) = match &*name.to_lowercase() {
            "relu" => (|x, _, _| x.relu(), 0.0, 0.0),
            "tanh" => (|x, _, _| x.tanh(), 0.0, 0.0),
            "sigmoid" => (|x, _, _| x.sigmoid(), 0.0, 0.0),
            "softsign" => (|x, _, _| softsign(x), 0.0, 0.0),
            "softplus" => (|x, _, _| x.softplus(), 0.0, 0.0),
            "elu" => (|x, a, _| elu(x, a), alpha(1.0), 0.0),
            "leakyrelu" => (|x, a, _| leaky_relu(x, a), alpha(0.01), 0.0),
            "thresholdedrelu" => (|x, a, _| x.greater(a).select(x, 0), alpha(1.0), 0.0),
            "affine" => (|x, a, b| x * a + b, alpha(1.0), beta(0.0)),
            "scaledtanh" => (|x, a, b| (x * b).tanh() * a, alpha(1.0), beta(1.0)),
            "hardsigmoid" => (hard_sigmoid, alpha(0.2), beta(0.5)),
            _ => return Err(format!("the activation {name:?} is not supported")),
        };
        Ok(Box::new(move |x| function(x, a, b)) as Activation<'t>)
    };
    names[..count].iter().map(activation).collect()
}
