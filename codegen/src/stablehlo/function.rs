//! A function's body under construction. Each method prints one op, with StableHLO's meaning and
//! not the IR's.

use super::syntax::{Bytes, Literal, TensorType, list};
use gradloom_ir::{Array, DType, Edge, Scalar, Shape, Span, Type};
use std::cell::RefCell;
use std::convert::Infallible;
use std::fmt::{self, Display};

#[derive(Default)]
pub struct Function {
    /// The type of each value, by its number.
    types: RefCell<Vec<Type>>,
    /// The ops of the block that is open.
    ops: RefCell<Vec<String>>,
}

/// An argument, or the result of an op. It prints as its name.
#[derive(Clone, Copy)]
pub struct Value<'f> {
    pub function: &'f Function,
    number: usize,
}

impl Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.number)
    }
}

fn types(values: &[Value<'_>]) -> String {
    list(values.iter().map(|value| TensorType(&value.ty()).to_string()))
}

fn indented(ops: &[String], indent: &str) -> String {
    ops.iter().flat_map(|op| op.lines()).flat_map(|line| [indent, line, "\n"]).collect()
}

impl Function {
    /// A name for a value of `ty`.
    pub fn declare(&self, ty: Type) -> Value<'_> {
        let mut types = self.types.borrow_mut();
        types.push(ty);
        Value { function: self, number: types.len() - 1 }
    }

    /// An op that is written with its result's type alone.
    pub fn op(&self, text: impl Display, ty: Type) -> Value<'_> {
        self.spelled_out(format!("{text} : {}", TensorType(&ty)), ty.clone())
    }

    /// An op whose text has its types already.
    pub fn spelled_out(&self, text: String, ty: Type) -> Value<'_> {
        let result = self.declare(ty);
        self.ops.borrow_mut().push(format!("{result} = {text}"));
        result
    }

    /// An op that is written with the types of its operands and its results.
    pub fn typed_op<const N: usize>(
        &self,
        text: &str,
        operands: &[Value<'_>],
        results: [Type; N],
    ) -> [Value<'_>; N] {
        let results = self.variadic_op(text, operands, &results);
        std::array::from_fn(|position| results[position])
    }

    /// The same with any number of results but none.
    pub fn variadic_op(
        &self,
        text: &str,
        operands: &[Value<'_>],
        results: &[Type],
    ) -> Vec<Value<'_>> {
        let results = Vec::from_iter(results.iter().map(|ty| self.declare(ty.clone())));
        let given =
            if results.len() == 1 { types(&results) } else { format!("({})", types(&results)) };
        self.ops.borrow_mut().push(format!(
            "{} = {text} : ({}) -> {given}",
            list(&results),
            types(operands)
        ));
        results
    }

    /// The text of a region that computes one scalar from scalars of `dtypes`.
    pub fn region<'f, const N: usize>(
        &'f self,
        dtypes: [DType; N],
        body: impl FnOnce([Value<'f>; N]) -> Value<'f>,
    ) -> String {
        let scalars = dtypes.map(|dtype| Type::new(dtype, &[]));
        let Ok(block) = self.block::<Infallible>(&scalars, |arguments| {
            Ok(vec![body(std::array::from_fn(|position| arguments[position]))])
        });
        format!("({block})")
    }

    /// The text of a region in braces, whose arguments have `argument_types`. It may also read any
    /// value from before it.
    pub fn block<'f, E>(
        &'f self,
        argument_types: &[Type],
        body: impl FnOnce(&[Value<'f>]) -> Result<Vec<Value<'f>>, E>,
    ) -> Result<String, E> {
        let outer = self.ops.take();
        let arguments = Vec::from_iter(argument_types.iter().map(|ty| self.declare(ty.clone())));
        let results = body(&arguments)?;
        let mut ops = self.ops.replace(outer);
        ops.push(format!("stablehlo.return {} : {}", list(&results), types(&results)));
        let arguments =
            list(arguments.iter().map(|&argument| format!("{argument}: {}", types(&[argument]))));
        Ok(format!("{{\n^body({arguments}):\n{}}}", indented(&ops, "  ")))
    }

    /// The text of the body, which ends by returning `results`.
    pub fn finish(&self, results: &[Value<'_>]) -> String {
        let mut ops = self.ops.take();
        ops.push(if results.is_empty() {
            "return".into()
        } else {
            format!("return {} : {}", list(results), types(results))
        });
        indented(&ops, "    ")
    }

    pub fn constant(&self, array: &Array) -> Value<'_> {
        self.op(format_args!("stablehlo.constant dense<{}>", Bytes(array)), array.ty().clone())
    }

    pub fn fill(&self, value: Scalar, shape: &[usize]) -> Value<'_> {
        self.op(
            format_args!("stablehlo.constant dense<{}>", Literal(value)),
            Type::new(value.dtype(), shape),
        )
    }

    pub fn zeros(&self, ty: &Type) -> Value<'_> {
        self.fill(Scalar::integer(ty.dtype, 0), &ty.shape)
    }

    pub fn iota(&self, ty: &Type, axis: usize) -> Value<'_> {
        self.op(format_args!("stablehlo.iota dim = {axis}"), ty.clone())
    }

    pub fn concatenate<'f>(&'f self, parts: &[Value<'f>], axis: usize) -> Value<'f> {
        let ty = parts[0].ty().with_length(axis, parts.iter().map(|part| part.shape()[axis]).sum());
        self.typed_op(&format!("stablehlo.concatenate {}, dim = {axis}", list(parts)), parts, [ty])
            [0]
    }
}

impl<'f> Value<'f> {
    pub fn ty(self) -> Type {
        self.function.types.borrow()[self.number].clone()
    }

    pub fn dtype(self) -> DType {
        self.ty().dtype
    }

    pub fn shape(self) -> Shape {
        self.ty().shape
    }

    /// `value` everywhere in a tensor of this type.
    pub fn like(self, value: i64) -> Value<'f> {
        self.function.fill(Scalar::integer(self.dtype(), value), &self.shape())
    }

    /// An op whose operands and result all have this type.
    pub fn apply(self, name: &str, others: &[Value<'f>]) -> Value<'f> {
        self.function
            .op(format_args!("stablehlo.{name} {}", list([self].iter().chain(others))), self.ty())
    }

    /// `direction` is `EQ`, `NE`, `LT`, `LE`, `GT` or `GE`.
    pub fn compare(self, direction: &str, other: Value<'f>) -> Value<'f> {
        let text = format!("stablehlo.compare {direction}, {self}, {other}");
        self.function.typed_op(&text, &[self, other], [self.ty().with_dtype(DType::Bool)])[0]
    }

    pub fn select(self, if_true: Value<'f>, if_false: Value<'f>) -> Value<'f> {
        let operands = [self, if_true, if_false];
        self.function.typed_op(
            &format!("stablehlo.select {}", list(operands)),
            &operands,
            [if_true.ty()],
        )[0]
    }

    pub fn convert(self, dtype: DType) -> Value<'f> {
        if dtype == self.dtype() {
            self
        } else {
            self.unary("convert", "", self.ty().with_dtype(dtype))
        }
    }

    /// This in f32, if it has a half type.
    pub fn widened(self) -> Value<'f> {
        self.convert(self.dtype().accumulator())
    }

    pub fn reshape(self, shape: &[usize]) -> Value<'f> {
        if *shape == *self.shape() { self } else { self.view("reshape", "", shape) }
    }

    pub fn transpose(self, order: &[usize]) -> Value<'f> {
        let shape = Shape::from_iter(order.iter().map(|&axis| self.shape()[axis]));
        if order.is_sorted() {
            self
        } else {
            self.view("transpose", &format!(", dims = {order:?}"), &shape)
        }
    }

    /// The transpose that brings axes with `labels` into the order `wanted`.
    pub fn arrange(self, labels: &[usize], wanted: &[usize]) -> Value<'f> {
        self.transpose(&axes_of(wanted, labels))
    }

    /// A broadcast to a shape of the same rank.
    pub fn broadcast(self, shape: &[usize]) -> Value<'f> {
        let axes = format!(", dims = [{}]", list(0..shape.len()));
        if *shape == *self.shape() { self } else { self.view("broadcast_in_dim", &axes, shape) }
    }

    pub fn slice(self, spans: &[Span]) -> Value<'f> {
        let ranges =
            list(spans.iter().map(|span| format!("{}:{}:{}", span.start, span.end(), span.step)));
        let shape = Shape::from_iter(spans.iter().map(|span| span.length));
        if shape == self.shape() {
            self
        } else {
            self.view("slice", &format!(" [{ranges}]"), &shape)
        }
    }

    pub fn reverse(self, axes: &[usize]) -> Value<'f> {
        self.function.op(format_args!("stablehlo.reverse {self}, dims = {axes:?}"), self.ty())
    }

    pub fn pad(self, edges: &[Edge], value: Scalar) -> Value<'f> {
        let padding = self.function.fill(value, &[]);
        let each = |part: fn(&Edge) -> usize| list(edges.iter().map(part));
        let low = each(|edge| edge.before);
        let high = each(|edge| edge.after);
        let interior = each(|edge| edge.between);
        let text = format!(
            "stablehlo.pad {self}, {padding}, low = [{low}], high = [{high}], interior = \
             [{interior}]"
        );
        let shape = edges
            .iter()
            .zip(self.shape())
            .map(|(edge, length)| edge.span(length).end() + edge.after)
            .collect();
        self.function.typed_op(&text, &[self, padding], [Type { dtype: self.dtype(), shape }])[0]
    }

    fn view(self, name: &str, attributes: &str, shape: &[usize]) -> Value<'f> {
        self.unary(name, attributes, Type::new(self.dtype(), shape))
    }

    fn unary(self, name: &str, attributes: &str, ty: Type) -> Value<'f> {
        self.function.typed_op(&format!("stablehlo.{name} {self}{attributes}"), &[self], [ty])[0]
    }
}

/// Where each of `wanted` is among `labels`.
pub fn axes_of(wanted: &[usize], labels: &[usize]) -> Vec<usize> {
    wanted.iter().map(|label| labels.iter().take_while(|&other| other != label).count()).collect()
}

macro_rules! operators {
    ($($operator:ident $method:ident $name:literal),*) => {$(
        impl<'f> std::ops::$operator for Value<'f> {
            type Output = Value<'f>;
            fn $method(self, other: Value<'f>) -> Value<'f> {
                self.apply($name, &[other])
            }
        }
    )*};
}

operators!(
    Add add "add",
    Mul mul "multiply",
    BitAnd bitand "and",
    BitOr bitor "or",
    BitXor bitxor "xor"
);
