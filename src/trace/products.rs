//! Sums of products.

use super::{Operand, Tracer, Value};
use gradloom_ir::{Contraction, Format, Offset, Op, Quantised};

/// The labels of an einsum's `...` are below this, and those of its letters are not.
const LETTERS: usize = 'A' as usize;

impl<'t> Value<'t> {
    /// NumPy's matrix product: leading axes broadcast, and a vector is a row on the left or a
    /// column on the right.
    #[track_caller]
    pub fn matmul(self, other: impl Operand<'t>) -> Value<'t> {
        let other = self.beside(other);
        self.tracer.op("matmul", &[self, other], || {
            let left = self.rank();
            let right = other.rank();
            require!(left > 0 && right > 0, "each operand needs an axis");
            let columns = self.dim(-1);
            let rows = other.dim(if right == 1 { 0 } else { -2 });
            require!(columns == rows, "the inner lengths are {columns} and {rows}");
            let batch = left.max(right).saturating_sub(2);
            let [row, column, inner] = [batch, batch + 1, batch + 2];
            let labels = |rank: usize, matrix: [usize; 2]| match rank {
                1 => vec![inner],
                _ => (batch + 2 - rank..batch).chain(matrix).collect(),
            };
            let result: Vec<usize> = (0..batch)
                .chain((left > 1).then_some(row))
                .chain((right > 1).then_some(column))
                .collect();
            let lhs = Term::new(self, labels(left, [row, inner]));
            let rhs = Term::new(other, labels(right, [inner, column]));
            Ok(lhs.contract(rhs, result).value)
        })
    }

    /// `[.., inputs]` times the transpose of an `[outputs, inputs]` weight. Add a bias with `+`; it
    /// fuses.
    #[track_caller]
    pub fn linear(self, weight: impl Operand<'t>) -> Value<'t> {
        let weight = self.beside(weight);
        self.tracer.op("linear", &[self, weight], || {
            let last = self.axis(-1)?;
            let fits = matches!(weight.shape()[..], [_, inputs] if inputs == self.dim(-1));
            require!(fits, "the weight must be [outputs, {}]", self.dim(-1));
            let lhs = (0..last).chain([last + 1]).collect();
            let rhs = [last, last + 1][..].into();
            let dot = Contraction { lhs, rhs, rank: last + 1, bands: Vec::new() };
            Ok(self.tracer.factored(Op::Dot(dot), &[self.expr(), weight.expr()]))
        })
    }

    /// `[.., inputs]` times `[inputs, outputs]` weights of four bits, each
    /// `(nibble - zero) * scale`, which stay packed.
    ///
    /// `words` is i32 `[inputs / 8, outputs]`, with the first input in the lowest bits, as GPTQ
    /// stores them. `scales` is of any float and `zeros` is u8, and both are `[groups, outputs]`: a
    /// row for every `group` inputs.
    #[track_caller]
    pub fn linear_int4(
        self,
        words: impl Operand<'t>,
        scales: impl Operand<'t>,
        zeros: impl Operand<'t>,
        group: usize,
    ) -> Value<'t> {
        let operands = [
            self,
            words.traced(self.tracer, None),
            self.beside(scales),
            zeros.traced(self.tracer, None),
        ];
        let op = Quantised::op(Format::new(4, group, Offset::Zero));
        self.tracer.op("linear_int4", &operands, || {
            Ok(self.tracer.factored(op, &operands.map(Value::expr)))
        })
    }

    /// The same for the `parts` of weights in any format.
    #[track_caller]
    pub(crate) fn linear_quantised(self, format: Format, parts: &[Value<'t>]) -> Value<'t> {
        let operands = [&[self], parts].concat();
        self.tracer.op("linear_quantised", &operands, || {
            let operands = Vec::from_iter(operands.iter().map(|operand| operand.expr()));
            Ok(self.tracer.builder.add(Quantised::op(format), &operands))
        })
    }
}

impl Tracer {
    /// NumPy's einsum, such as `"...ij,...jk->...ik"`. Operands are contracted from left to right.
    #[track_caller]
    pub fn einsum<'t>(&'t self, equation: &str, operands: &[Value<'t>]) -> Value<'t> {
        self.op("einsum", operands, || {
            let equation: String = equation.split_whitespace().collect();
            let (given, wanted) = equation
                .split_once("->")
                .map_or((&*equation, None), |(given, wanted)| (given, Some(wanted)));
            let words: Vec<&str> = given.split(',').collect();
            require!(words.len() == operands.len(), "{equation:?} takes {} operands", words.len());
            let spare = |word: &str, x: Value<'t>| {
                if word.contains("...") { (x.rank() + 3).saturating_sub(word.len()) } else { 0 }
            };
            let batch =
                words.iter().zip(operands).map(|(word, &x)| spare(word, x)).max().unwrap_or(0);
            let mut terms = Vec::new();
            for (word, &x) in words.iter().zip(operands) {
                let labels = labels(word, batch - spare(word, x)..batch)?;
                require!(labels.len() == x.rank(), "{word:?} does not label {} axes", x.rank());
                terms.push(Term::new(x, labels));
            }
            let all: Vec<usize> = terms.iter().flat_map(|term| term.labels.clone()).collect();
            let count = |among: &[usize], label: usize| {
                among.iter().filter(|&&other| other == label).count()
            };
            let result = match wanted {
                Some(word) => labels(word, 0..batch)?,
                None => (0..batch)
                    .chain((LETTERS..='z' as usize).filter(|&label| count(&all, label) == 1))
                    .collect(),
            };
            let is_valid =
                result.iter().all(|&label| count(&result, label) == 1 && all.contains(&label));
            require!(
                is_valid,
                "each letter of the result must appear once there, and in an operand"
            );

            let needed = |later: &[Term<'t>], label: &usize| {
                result.contains(label) || later.iter().any(|term| term.labels.contains(label))
            };
            let mut product = terms[0].clone().diagonals()?;
            for next in 1..terms.len() {
                let term = terms[next].clone().diagonals()?;
                let mut kept = result.clone();
                kept.extend(
                    all.iter().filter(|label| {
                        !result.contains(label) && needed(&terms[next + 1..], label)
                    }),
                );
                let present = kept
                    .into_iter()
                    .filter(|label| product.labels.contains(label) || term.labels.contains(label));
                let kept = present.collect::<indexmap::IndexSet<_>>().into_iter().collect();
                product = product.contract(term, kept);
            }
            let product = product.summed(|label, _| !result.contains(&label));
            Ok(product.value.permute(
                result.iter().filter_map(|&label| product.axis(label)).collect::<Vec<_>>(),
            ))
        })
    }
}

/// The labels in one word of an equation, where `...` stands for `batch`.
fn labels(word: &str, batch: std::ops::Range<usize>) -> Result<Vec<usize>, String> {
    let (before, batch, after) =
        word.split_once("...").map_or((word, 0..0, ""), |(before, after)| (before, batch, after));
    let is_valid = before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic());
    require!(is_valid, "{word:?} may hold only letters and one `...`");
    Ok(before.bytes().map(usize::from).chain(batch).chain(after.bytes().map(usize::from)).collect())
}

/// A value with a label for each axis.
#[derive(Clone)]
struct Term<'t> {
    value: Value<'t>,
    labels: Vec<usize>,
}

impl<'t> Term<'t> {
    fn new(value: Value<'t>, labels: Vec<usize>) -> Term<'t> {
        Term { value, labels }
    }

    fn axis(&self, label: usize) -> Option<isize> {
        self.labels.iter().position(|&own| own == label).map(|axis| axis as isize)
    }

    fn length(&self, label: usize) -> Option<usize> {
        self.axis(label).map(|axis| self.value.dim(axis))
    }

    /// Without the axes that `goes` picks by label and length, which are summed.
    fn summed(&self, goes: impl Fn(usize, usize) -> bool) -> Term<'t> {
        let (gone, kept): (Vec<usize>, Vec<usize>) = self
            .labels
            .iter()
            .partition(|&&label| self.length(label).is_some_and(|length| goes(label, length)));
        let long: Vec<isize> = gone
            .iter()
            .filter(|&&label| self.length(label) != Some(1))
            .filter_map(|&label| self.axis(label))
            .collect();
        let shape: Vec<usize> = kept.iter().filter_map(|&label| self.length(label)).collect();
        Term::new(self.value.sum(super::Keep(long)).reshape(shape), kept)
    }

    /// With each repeated label taken along its diagonal.
    fn diagonals(mut self) -> Result<Term<'t>, String> {
        while let Some(second) =
            (0..self.labels.len()).find(|&axis| self.labels[..axis].contains(&self.labels[axis]))
        {
            let label = self.labels[second];
            let pair = [self.axis(label).unwrap_or(0), second as isize];
            let [length, other] = pair.map(|axis| self.value.dim(axis));
            require!(length == other, "a repeated letter has lengths {length} and {other}");
            let order: Vec<isize> = (0..self.labels.len() as isize)
                .filter(|axis| !pair.contains(axis))
                .chain(pair)
                .collect();
            self.value = self.value.permute(&order).flatten(-2).step_by(-1, length + 1);
            self.labels =
                order[..order.len() - 1].iter().map(|&axis| self.labels[axis as usize]).collect();
        }
        Ok(self)
    }

    /// The product, summed over what `result` lacks. An axis that would broadcast is dropped
    /// instead, so nothing repeats.
    fn contract(self, other: Term<'t>, result: Vec<usize>) -> Term<'t> {
        let stretched = |own: &Term<'t>, other: &Term<'t>| {
            own.summed(|label, length| {
                length == 1 && other.length(label).is_some_and(|other| other != 1)
            })
        };
        let lhs = stretched(&self, &other);
        let rhs = stretched(&other, &self);
        let paired = |own: &Term<'t>, other: &Term<'t>| {
            own.summed(|label, _| !result.contains(&label) && !other.labels.contains(&label))
        };
        let (lhs, rhs) = (paired(&lhs, &rhs), paired(&rhs, &lhs));
        let t = self.value.tracer;
        let dot = Op::Dot(Contraction::new(&lhs.labels, &rhs.labels, &result));
        let product = || Ok(t.factored(dot, &[lhs.value.expr(), rhs.value.expr()]));
        Term::new(t.op("dot", &[], product), result)
    }
}
