//! Qwen3's sparse mixture of experts (Shazeer et al., 2017). A router picks a few of many gated
//! perceptrons for each token, and weighs their results.

use crate::models::layers::Activation;
use crate::models::loader::Loader;
use crate::models::pass::Pass;
use crate::models::stack::Stack;
use crate::nn::Linear;
use crate::trace::require;
use crate::{Keep, Result, Value};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Config {
    num_experts: usize,
    /// transformers 5 saves the number under this name.
    num_local_experts: Option<usize>,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    norm_topk_prob: bool,
    decoder_sparse_step: usize,
    mlp_only_layers: Option<Vec<usize>>,
    output_router_logits: bool,
}

impl Config {
    pub fn check(&self) -> Result<(), String> {
        let (count, chosen) = (self.count(), self.num_experts_per_tok);
        require!(self.decoder_sparse_step > 0, "decoder_sparse_step must be positive");
        require!(
            count == 0 || (1..=count).contains(&chosen),
            "num_experts_per_tok is {chosen}, but there are {count} experts"
        );
        Ok(())
    }

    /// Whether `layer` has experts, and not one perceptron.
    pub fn is_sparse(&self, layer: usize) -> bool {
        let is_spared = self.mlp_only_layers.as_ref().is_some_and(|all| all.contains(&layer));
        !is_spared && self.count() > 0 && (layer + 1).is_multiple_of(self.decoder_sparse_step)
    }

    fn count(&self) -> usize {
        self.num_local_experts.unwrap_or(self.num_experts)
    }
}

#[derive(Debug)]
pub(super) struct Experts {
    config: Config,
    router: Linear,
    widen: Widen,
    narrow: Stack,
}

/// What makes each expert's gate and its features. They are joined only if they are stored so,
/// since a stack that outgrows a binding costs a GPU one product for each page.
#[derive(Debug)]
enum Widen {
    Apart([Stack; 2]),
    Fused(Stack),
}

impl Experts {
    pub fn new(loader: &Loader<'_>, width: usize, config: &Config) -> Result<Experts> {
        let (count, inner) = (config.count(), config.moe_intermediate_size);
        let experts = loader.at("experts");
        let widening = |name, outputs| experts.stack(name, count, [outputs, width]);
        Ok(Experts {
            router: loader.at("gate").linear(width, count, false)?,
            widen: match experts.supply.checkpoint.is_none() || experts.has("gate_up_proj") {
                true => Widen::Fused(widening("gate_up_proj", inner.saturating_mul(2))?),
                false => Widen::Apart([widening("gate_proj", inner)?, widening("up_proj", inner)?]),
            },
            narrow: experts.stack("down_proj", count, [width, inner])?,
            config: config.clone(),
        })
    }

    pub fn forward<'t>(&self, x: Value<'t>, activation: Activation, pass: &Pass<'t>) -> Value<'t> {
        let [batch, length, width] = x.dims();
        let tokens = x.reshape([batch * length, width]);
        let logits = self.router.forward(tokens);
        if self.config.output_router_logits {
            pass.router_logits.borrow_mut().push(logits);
        }
        let (shares, chosen) = logits.softmax(1).top_k(1, self.config.num_experts_per_tok);
        let shares = if self.config.norm_topk_prob { shares / shares.sum(Keep(1)) } else { shares };
        let [gate, features] = match &self.widen {
            Widen::Apart(stacks) => stacks.each_ref().map(|stack| stack.forward(tokens, chosen)),
            Widen::Fused(stack) => stack.forward(tokens, chosen).split(-1),
        };
        let results = self.narrow.forward(activation.forward(gate) * features, chosen);
        (results * shares.unsqueeze(-1)).sum(1).reshape(x.shape())
    }
}
