//! An op from its name, its attributes and its result's type.

use super::fields::{Fields, list};
use crate::infer::require;
use crate::{
    Array, Attention, Axes, Band, Composite, Contraction, Control, DType, Defined, Edge,
    Elementwise, Format, Fourier, Linalg, Mode, Offset, Op, Quantised, Reduction, Scalar, Scan,
    Span, Window,
};

/// `stored` gives the value of a constant that lists none.
pub(super) fn read(
    f: &mut Fields<'_>,
    stored: impl FnOnce() -> Result<Array, String>,
) -> Result<Op, String> {
    let ty = f.ty.clone();
    let element = |text: &str| scalar(ty.dtype, text);
    let reduction = |name: &str| Reduction::ALL.iter().copied().find(|op| op.name() == name);
    if let Some(op) = f.name.strip_prefix("reduce_").and_then(reduction) {
        return Ok(Op::Reduce(op, f.numbers("axes")?));
    }
    if let Some(op) = Linalg::ALL.into_iter().find(|op| op.name() == f.name) {
        return Ok(Op::Linalg(op));
    }
    Ok(match f.name {
        "input" => Op::Input(f.get::<String>("name")?.into(), ty),
        "parameter" => Op::Parameter(f.get::<String>("name")?.into(), ty),
        "constant" if f.has("values") => {
            let values: Vec<Scalar> = f.with("values", |text| list(text, element))?;
            require!(
                values.len() == ty.elements(),
                "{ty} has {} elements, not {}",
                ty.elements(),
                values.len()
            );
            Op::Constant(Array::from_scalars(ty, values.into_iter()))
        }
        "constant" => Op::Constant(stored()?),
        "fill" => Op::Fill(f.with("value", element)?, ty.shape),
        "iota" => Op::Iota(f.length(0)?),
        "cast" => Op::Map(Elementwise::Cast(ty.dtype)),
        "reshape" => Op::Reshape(ty.shape),
        "transpose" => Op::Transpose(f.numbers("order")?),
        "broadcast" => Op::Broadcast(ty.shape),
        "slice" => {
            let start = f.per_axis("start")?;
            let step = f.per_axis("step")?;
            let span =
                |axis: usize| Span { start: start[axis], length: ty.shape[axis], step: step[axis] };
            Op::Slice((0..ty.rank()).map(span).collect())
        }
        "reverse" => Op::Reverse(f.get("axis")?),
        "pad" => {
            let before = f.per_axis("before")?;
            let after = f.per_axis("after")?;
            let between = f.per_axis("between")?;
            let edge = |axis: usize| Edge {
                before: before[axis],
                after: after[axis],
                between: between[axis],
            };
            Op::Pad((0..ty.rank()).map(edge).collect(), f.with("value", element)?)
        }
        "unfold" => Op::Unfold(window(f)?),
        "fold" => {
            let window = window(f)?;
            Op::Fold(window, f.length(window.axis)?)
        }
        "concat" => Op::Concat(f.get("axis")?),
        "cumsum" => Op::CumSum(f.get("axis")?),
        "dot" => Op::Dot(f.with("axes", contraction)?),
        "gather" => Op::Gather(f.get("axis")?),
        "scatter" => {
            let combine = f.with("combine", |name| {
                if name == "replace" { Some(None) } else { reduction(name).map(Some) }
            })?;
            Op::Scatter(f.get("axis")?, combine)
        }
        "argsort" => Op::ArgSort { axis: f.get("axis")?, descending: f.get("descending")? },
        "scan" => {
            let scan = Scan {
                length: f.get("length")?,
                is_reversed: f.get("reversed")?,
                carried: f.get("carried")?,
                scanned: f.get("scanned")?,
            };
            let [body] = f.take_bodies()?;
            Op::Control(Control::Scan(scan, body))
        }
        "while" => {
            let [body] = f.take_bodies()?;
            Op::Control(Control::While(f.optional("bound")?, body))
        }
        "cond" => Op::Control(Control::Cond(f.take_bodies()?)),
        "result" => Op::Result(f.get("index")?, ty),
        "assert" => Op::Assert(f.get::<String>("message")?.into()),
        "watch" => Op::Watch(f.get::<String>("name")?.into()),
        "stop_gradient" => Op::StopGradient,
        "barrier" => Op::Barrier,
        "custom" => {
            let modes = [("forward", Mode::Forward), ("reverse", Mode::Reverse)];
            let (_, mode) =
                f.with("mode", |text| modes.into_iter().find(|(name, _)| *name == text))?;
            Op::Custom(mode, f.take_rule()?)
        }
        "pullback" => Op::Pullback(f.take_rule()?),
        "page" => Op::Page { start: f.get("start")?, length: f.length(0)? },
        "softmax" => Op::Composite(Composite::Softmax(f.get("axis")?)),
        "log_softmax" => Op::Composite(Composite::LogSoftmax(f.get("axis")?)),
        "layer_norm" => Op::Composite(Composite::LayerNorm(Scalar::real(f.get("epsilon")?))),
        "rms_norm" => Op::Composite(Composite::RmsNorm(Scalar::real(f.get("epsilon")?))),
        "cross_entropy" => Op::Composite(Composite::CrossEntropy),
        "dense" => {
            let activation =
                f.has("activation").then(|| f.with("activation", plain)).transpose()?;
            Op::Composite(Composite::Dense(f.with("axes", contraction)?, activation.map(Box::new)))
        }
        "linear_quantised" => {
            let offset = |text: &str| Offset::ALL.iter().copied().find(|own| own.name() == text);
            let format = Format {
                bits: f.get("bits")?,
                group: f.get("group")?,
                offset: f.with("offset", offset)?,
                superblock: f.optional("superblock")?,
            };
            Op::Composite(Composite::Quantised(Quantised {
                format,
                transposed: f.get("transposed")?,
            }))
        }
        "delta_rule" => Op::Composite(Composite::Delta),
        "fft" => Op::Composite(Composite::Fourier(Fourier::Complex)),
        "rfft" => Op::Composite(Composite::Fourier(Fourier::Real)),
        "defined" => {
            let name = f.get::<String>("name")?.into();
            let [definition] = f.take_bodies()?;
            Op::Composite(Composite::Defined(Defined { name, definition, shader: None }))
        }
        "attention" => Op::Composite(Composite::Attention(attention(f)?)),
        "attention_tangent" => Op::Composite(Composite::AttentionTangent(attention(f)?)),
        "attention_gradients" => Op::Composite(Composite::AttentionGradients(attention(f)?)),
        name => plain(name).ok_or_else(|| format!("there is no op called `{name}`"))?,
    })
}

/// An elementwise op without attributes.
fn plain(name: &str) -> Option<Op> {
    let composite = [Composite::Gelu, Composite::GeluTanh].into_iter().find(|op| op.name() == name);
    composite.map(Op::Composite).or(Elementwise::from_name(name).map(Op::Map))
}

fn attention(f: &mut Fields<'_>) -> Result<Attention, String> {
    Ok(Attention {
        scale: Scalar::real(f.get("scale")?),
        causal: f.optional("causal")?,
        bias: f.get("bias")?,
        mask: f.get("mask")?,
        finite: f.optional("finite")?.unwrap_or(false),
    })
}

fn window(f: &mut Fields<'_>) -> Result<Window, String> {
    Ok(Window {
        axis: f.get("axis")?,
        size: f.get("size")?,
        stride: f.get("stride")?,
        dilation: f.get("dilation")?,
    })
}

/// Such as `ac,cb->ab`, and then any bands.
fn contraction(text: &str) -> Option<Contraction> {
    let mut parts = text.split('|');
    let (operands, result) = parts.next()?.split_once("->")?;
    let (lhs, rhs) = operands.split_once(',')?;
    let label = |letter: char| ('a'..='z').chain('A'..='Z').position(|other| other == letter);
    let labels = |word: &str| word.chars().map(label).collect::<Option<Axes>>();
    let mut contraction = Contraction::new(&labels(lhs)?, &labels(rhs)?, &labels(result)?);

    let letters = || lhs.chars().chain(rhs.chars());
    let renamed = |letter: char| {
        let axis = letters().position(|own| own == letter)?;
        contraction.lhs.iter().chain(&contraction.rhs).nth(axis).copied()
    };
    contraction.bands = parts.map(|part| band(part, renamed)).collect::<Option<_>>()?;
    Some(contraction)
}

/// Such as `a+2c=1..9`.
fn band(text: &str, label: impl Fn(char) -> Option<usize>) -> Option<Band> {
    let (position, range) = text.split_once('=')?;
    let (window, step) = position.split_once('+')?;
    let (dilation, tap) = step.split_at(step.find(char::is_alphabetic)?);
    let (start, end) = range.split_once("..")?;
    Some(Band {
        window: label(window.parse().ok()?)?,
        tap: label(tap.parse().ok()?)?,
        dilation: dilation.parse().ok()?,
        start: start.parse().ok()?,
        end: end.parse().ok()?,
    })
}

fn scalar(dtype: DType, text: &str) -> Option<Scalar> {
    match dtype {
        DType::Bool => Some(Scalar::integer(dtype, text.parse::<bool>().ok()?.into())),
        DType::F64 => Some(Scalar::real(text.parse().ok()?)),
        _ if dtype.is_float() => Some(Scalar::float(dtype, text.parse::<f32>().ok()?.into())),
        _ => text.parse().ok().and_then(|value| {
            Some(Scalar::integer(dtype, value)).filter(|held| held.to_i64() == value)
        }),
    }
}
