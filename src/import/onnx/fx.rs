//! The call in PyTorch's own graph that a node was made from, as the dynamo exporter notes it.
//!
//! ```text
//! %linear : [num_users=1] = call_function[target=torch.ops.aten.linear.default](args = (%x, %p_w), kwargs = {})
//! ```

use super::proto;
use super::provenance::note;

const FX_NODE: &str = "pkg.torch.onnx.fx_node";

/// One call. Several nodes may come from it.
#[derive(Clone, Copy)]
pub struct Call<'n> {
    /// That of its result.
    pub name: &'n str,
    /// Such as `linear`.
    pub function: &'n str,
    /// The text from its first argument on.
    arguments: &'n str,
}

/// What a call passes for one input of a node.
pub enum Argument<'n> {
    /// A tensor of this name.
    Value(&'n str),
    /// A number or nothing, for which the exporter made up a tensor.
    Literal,
}

impl<'n> Call<'n> {
    pub fn of(node: &'n proto::Node) -> Option<Call<'n>> {
        let text = note(&node.metadata_props, FX_NODE)?.strip_prefix('%')?;
        let (target, arguments) = text.split_once("target=")?.1.split_once("](args = (")?;
        let function = target.trim_start_matches("torch.ops.aten.").split('.').next()?;
        Some(Call { name: identifier(text), function, arguments })
    }

    /// The names of all the tensors that it reads.
    pub fn values(self) -> impl Iterator<Item = &'n str> {
        self.arguments.split('%').skip(1).map(identifier)
    }

    /// The argument behind an `input` of a node of `op_type`, for the calls that layers make with
    /// their parameters.
    pub fn argument(self, op_type: &str, input: usize) -> Option<Argument<'n>> {
        let is_batch_norm = self.function.contains("batch_norm");
        let position = match (self.function, op_type) {
            ("cat", "Concat") => return self.values().nth(input).map(Argument::Value),
            ("group_norm", "InstanceNormalization") => return Some(Argument::Literal),
            ("group_norm", "Mul") | ("linear", "Add") => 2,
            ("group_norm", "Add") => 3,
            ("linear", "Transpose") => 1,
            ("addmm", "Gemm") => *[1, 2, 0].get(input)?,
            ("layer_norm" | "native_layer_norm", "LayerNormalization")
            | ("group_norm", "GroupNormalization")
            | ("rms_norm", "RMSNormalization") => *[0, 2, 3].get(input)?,
            ("linear", "MatMul" | "Gemm")
            | ("mm" | "bmm", "MatMul")
            | ("embedding", "Gather")
            | ("instance_norm", "InstanceNormalization") => input,
            (_, "BatchNormalization") if is_batch_norm => input,
            // The norm is folded into the layer before it, whose bias takes the place of its own.
            (_, "Conv" | "ConvTranspose" | "Gemm") if is_batch_norm && input == 2 => input,
            (function, "Conv" | "ConvTranspose") if function.starts_with("conv") => input,
            (function, "Add" | "Sub" | "Mul" | "Div" | "Pow" | "MatMul" | "PRelu" | "Where")
                if function.eq_ignore_ascii_case(op_type) =>
            {
                input
            }
            _ => return None,
        };
        let value = self.positional().nth(position).and_then(|text| text.strip_prefix('%'));
        Some(value.map_or(Argument::Literal, |text| Argument::Value(identifier(text))))
    }

    /// The text of each argument that goes by position.
    fn positional(self) -> impl Iterator<Item = &'n str> {
        let all = self.arguments.split("), kwargs = ").next().unwrap_or_default();
        let mut depth = 0;
        let parts = all.split(move |letter| {
            depth +=
                i64::from(matches!(letter, '[' | '(')) - i64::from(matches!(letter, ']' | ')'));
            letter == ',' && depth == 0
        });
        parts.map(str::trim)
    }
}

/// The function that made the value called `name`, such as `layer_norm` for `layer_norm_3`.
pub fn maker(name: &str) -> &str {
    let numbered = name.rsplit_once('_').filter(|(_, number)| number.parse::<usize>().is_ok());
    numbered.map_or(name, |(function, _)| function)
}

/// The name that `text` begins with.
fn identifier(text: &str) -> &str {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap_or(text)
}
