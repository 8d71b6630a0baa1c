//! Small random networks and their gradients, which have more products, shared values and changes
//! of layout than the graphs of `generator`.

use super::dice::Dice;
use crate::rewriting::{Leaves, parse};
use gradloom::{Conv, Keep, Value, grad, trace};
use gradloom_ir::Graph;
use gradloom_passes::effects::lower_effects;
use std::cell::{Cell, RefCell};

struct Network<'a, 't> {
    dice: &'a Dice,
    leaves: Leaves<'t>,
    /// The weights that are inputs, whose gradients are outputs. The others are constants.
    trained: RefCell<Vec<Value<'t>>>,
}

/// A few layers on images of `[batch, channels, height, width]`.
pub fn network(dice: &Dice) -> Graph {
    let graph = trace(|t| {
        let leaves = Leaves { t, count: Cell::new(0) };
        let [batch, channels] = [1 + dice.below(2), dice.pick(&[4, 5, 8])];
        let image = leaves.x([batch, channels, dice.stretched(5), 4 + dice.below(3)]);
        let network = Network { dice, leaves, trained: RefCell::default() };
        let y = (0..2 + dice.below(2)).fold(image, |x, _| network.layer(x));
        t.output("y", y);
        if dice.one_in(2) {
            let loss = if dice.one_in(3) { classification_loss(y) } else { (y * y).sum(..) };
            t.output("loss", loss);
            for (number, &leaf) in network.trained.borrow().iter().chain([&image]).enumerate() {
                t.output(&format!("gradient{number}"), grad(loss, leaf));
            }
        }
    });
    // The bounds on errors know no assertions.
    let mut graph = lower_effects(&parse(&graph.unwrap().to_string())).unwrap().graph;
    graph.outputs.retain(|output| !output.port.is_status());
    graph
}

fn classification_loss(logits: Value<'_>) -> Value<'_> {
    let (rows, classes) = (logits.shape()[..3].iter().product(), logits.dim(3));
    let labels = logits.tracer().arange(rows) % classes as i64;
    logits.reshape([rows, classes]).cross_entropy(labels).sum(..)
}

impl<'t> Network<'_, 't> {
    fn weights(&self, shape: &[usize]) -> Value<'t> {
        if self.dice.one_in(3) {
            return self.leaves.constant(shape);
        }
        let weights = self.leaves.x(shape);
        self.trained.borrow_mut().push(weights);
        weights
    }

    fn layer(&self, x: Value<'t>) -> Value<'t> {
        let y = match self.dice.below(8) {
            0..3 => self.convolution(x),
            3 => self.with_channels_last(x),
            4 => self.projections(x),
            5 => self.norm(x),
            6 => self.equal_rows(x),
            _ => self.differences(x),
        };
        let y = if y.shape() == x.shape() && self.dice.one_in(2) { y + x } else { y };
        match self.dice.below(4) {
            0 => y.gelu(),
            1 => y * y.sigmoid(),
            2 => y.tanh(),
            _ => y * 0.25,
        }
    }

    fn convolution(&self, x: Value<'t>) -> Value<'t> {
        let (size, outputs) = (self.dice.pick(&[1, 3, 3]), self.dice.pick(&[x.dim(1), 8]));
        let groups = if x.dim(1) == 8 && self.dice.one_in(4) { 2 } else { 1 };
        let stride = if self.dice.one_in(4) { 2 } else { 1 };
        let options = Conv::new().padding([size / 2]).stride([stride]).groups(groups);
        let filters = self.weights(&[outputs, x.dim(1) / groups, size, size]);
        x.conv(filters, options) + self.weights(&[outputs, 1, 1])
    }

    fn with_channels_last(&self, x: Value<'t>) -> Value<'t> {
        let rows = x.permute([0, 2, 3, 1]);
        let centred = rows - rows.mean(Keep(3));
        centred.linear(self.weights(&[x.dim(1), x.dim(1)])).permute([0, 3, 1, 2])
    }

    fn projections(&self, x: Value<'t>) -> Value<'t> {
        let project = || {
            let y = x.linear(self.leaves.constant([x.dim(3), x.dim(3)]));
            if self.dice.one_in(2) { y + self.leaves.constant([x.dim(3)]) } else { y }
        };
        (project() * project().sin() + project()) * 0.1
    }

    fn norm(&self, x: Value<'t>) -> Value<'t> {
        x.layer_norm(0.1) * self.weights(&[x.dim(3)]) + self.weights(&[x.dim(3)])
    }

    fn equal_rows(&self, x: Value<'t>) -> Value<'t> {
        let rows = self.weights(&[1, x.dim(3)]).broadcast([x.dim(3), x.dim(3)]);
        x.linear((rows * 0.5).sin())
    }

    fn differences(&self, x: Value<'t>) -> Value<'t> {
        let width = x.dim(3);
        let padded = (x + x.cos()).pad(3, 1, 1, 0);
        padded.slice(3, 0..width) - padded.slice(3, 2..width + 2)
    }
}
