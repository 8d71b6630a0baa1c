//! Writing the text form. What a node's type already says is not repeated as an attribute.

use super::RESULTS;
use crate::{Composite, Control, Graph, Mode, Node, Op, Port, Quantised, Scan, Window};
use std::fmt::{self, Display, Formatter};

impl Display for Graph {
    /// The alternate form, `{:#}`, leaves out the values of the graph's own constants.
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (id, node) in self.iter() {
            write!(f, "{id} = ")?;
            node.fmt(f)?;
            writeln!(f)?;
        }
        self.outputs.iter().try_for_each(|output| writeln!(f, "{} {}", output.port, output.value))
    }
}

impl Display for Port {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Port::Result(name) => write!(f, "output {}", quote(name)),
            Port::Update(name) => write!(f, "update {}", quote(name)),
            Port::Watch(_, name) => write!(f, "watch {}", quote(name)),
            Port::Failure => f.write_str("failure"),
            Port::Offender(dtype) => write!(f, "offender {dtype}"),
        }
    }
}

impl Display for Node {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(self.op.name())?;
        self.args.iter().try_for_each(|arg| write!(f, " {arg}"))?;
        attributes(f, &self.op)?;
        if let Some(numerics) = self.numerics {
            write!(f, " numerics={numerics}")?;
        }
        match self.op.has_results() {
            true => write!(f, " : {RESULTS}")?,
            false => write!(f, " : {}", self.ty)?,
        }
        for (position, body) in self.op.bodies().iter().enumerate() {
            write!(f, "{} {}", if position > 0 { " else" } else { "" }, Braced(body))?;
        }
        Ok(())
    }
}

/// A rule or a body.
struct Braced<'g>(&'g Graph);

impl Display for Braced<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("{\n")?;
        self.0.to_string().lines().try_for_each(|line| writeln!(f, "    {line}"))?;
        f.write_str("}")
    }
}

fn attributes(f: &mut Formatter<'_>, op: &Op) -> fmt::Result {
    match op {
        Op::Input(name, _) | Op::Parameter(name, _) | Op::Watch(name) => {
            write!(f, " name={}", quote(name))
        }
        Op::Assert(message) => write!(f, " message={}", quote(message)),
        Op::Constant(_) if f.alternate() => Ok(()),
        Op::Constant(array) => list(f, "values", array.scalars()),
        Op::Fill(value, _) => write!(f, " value={value}"),
        Op::Transpose(order) => list(f, "order", order),
        Op::Slice(spans) => {
            list(f, "start", spans.iter().map(|span| span.start))?;
            list(f, "step", spans.iter().map(|span| span.step))
        }
        Op::Pad(edges, value) => {
            list(f, "before", edges.iter().map(|edge| edge.before))?;
            list(f, "after", edges.iter().map(|edge| edge.after))?;
            list(f, "between", edges.iter().map(|edge| edge.between))?;
            write!(f, " value={value}")
        }
        Op::Unfold(window) | Op::Fold(window, _) => {
            let Window { axis, size, stride, dilation } = window;
            write!(f, " axis={axis} size={size} stride={stride} dilation={dilation}")
        }
        Op::Reverse(axis) | Op::Concat(axis) | Op::CumSum(axis) | Op::Gather(axis) => {
            write!(f, " axis={axis}")
        }
        Op::Reduce(_, axes) => list(f, "axes", axes),
        Op::Dot(contraction) => write!(f, " axes={contraction}"),
        Op::Scatter(axis, reduction) => {
            write!(f, " axis={axis} combine={}", reduction.map_or("replace", |op| op.name()))
        }
        Op::ArgSort { axis, descending } => write!(f, " axis={axis} descending={descending}"),
        Op::Composite(composite) => composite_attributes(f, composite),
        Op::Custom(Mode::Forward, _) => f.write_str(" mode=forward"),
        Op::Custom(Mode::Reverse, _) => f.write_str(" mode=reverse"),
        Op::Page { start, .. } => write!(f, " start={start}"),
        Op::Control(Control::Scan(Scan { length, is_reversed, carried, scanned }, _)) => {
            write!(f, " length={length} reversed={is_reversed} carried={carried} scanned={scanned}")
        }
        Op::Control(Control::While(Some(bound), _)) => write!(f, " bound={bound}"),
        Op::Result(index, _) => write!(f, " index={index}"),
        Op::Control(Control::While(None, _) | Control::Cond(_))
        | Op::Iota(_)
        | Op::Map(_)
        | Op::Linalg(_)
        | Op::Reshape(_)
        | Op::Broadcast(_)
        | Op::StopGradient
        | Op::Barrier
        | Op::Pullback(_) => Ok(()),
    }
}

fn composite_attributes(f: &mut Formatter<'_>, composite: &Composite) -> fmt::Result {
    match composite {
        Composite::Softmax(axis) | Composite::LogSoftmax(axis) => write!(f, " axis={axis}"),
        Composite::LayerNorm(epsilon) | Composite::RmsNorm(epsilon) => {
            write!(f, " epsilon={epsilon}")
        }
        Composite::Gelu
        | Composite::GeluTanh
        | Composite::CrossEntropy
        | Composite::Delta
        | Composite::Fourier(_) => Ok(()),
        Composite::Defined(op) => write!(f, " name={}", quote(&op.name)),
        Composite::Quantised(Quantised { format, transposed }) => {
            write!(
                f,
                " bits={} group={} offset={}",
                format.bits,
                format.group,
                format.offset.name()
            )?;
            format.superblock.iter().try_for_each(|rows| write!(f, " superblock={rows}"))?;
            write!(f, " transposed={transposed}")
        }
        Composite::Dense(contraction, activation) => {
            write!(f, " axes={contraction}")?;
            activation.iter().try_for_each(|op| write!(f, " activation={}", op.name()))
        }
        Composite::Attention(attention)
        | Composite::AttentionTangent(attention)
        | Composite::AttentionGradients(attention) => {
            write!(
                f,
                " scale={} bias={} mask={}",
                attention.scale, attention.bias, attention.mask
            )?;
            if attention.finite {
                write!(f, " finite=true")?;
            }
            attention.causal.iter().try_for_each(|offset| write!(f, " causal={offset}"))
        }
    }
}

fn list(f: &mut Formatter<'_>, key: &str, items: impl IntoIterator<Item: Display>) -> fmt::Result {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    write!(f, " {key}=[{}]", items.join(","))
}

/// Names are JSON strings, whose escapes do not change between releases of Rust.
fn quote(name: &str) -> serde_json::Value {
    name.into()
}
