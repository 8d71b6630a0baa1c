//! A function of one example, for a whole batch at once.

use super::derivatives::exprs;
use super::{Group, Tracer, Value};
use crate::DType;
use gradloom_ir::{Id, Type};
use gradloom_passes::autodiff::{self, Example};

/// A call of `vmap`, or a loop, whose closure is being traced.
pub(super) struct Batch {
    /// The nodes that stand for one example or step, `number` among them.
    pub values: Vec<Example>,
    /// What keeps random keys apart: the example's position in the batch, or a while loop's steps
    /// so far. A counted loop numbers the keys themselves.
    pub number: Option<Id>,
}

impl Tracer {
    /// `function` of each example along the first axis of `batches`, stacked, as one batched
    /// computation.
    ///
    /// Values that the closure captures are shared by all examples. Under Exact, each example has
    /// the bits that it has alone.
    ///
    /// ```
    /// # use gradloom::{DType::F32, grad};
    /// # gradloom::trace(|t| {
    /// let (w, examples) = (t.input("w", F32, [4]), t.input("examples", F32, [32, 4]));
    /// let per_example = t.vmap(examples, |x| grad(x.matmul(w).tanh(), w));
    /// assert_eq!(per_example.shape(), [32, 4]);
    /// # }).unwrap();
    /// ```
    #[track_caller]
    pub fn vmap<'t, G: Group<'t>, R: Group<'t>>(
        &'t self,
        batches: G,
        function: impl FnOnce(G::Values) -> R,
    ) -> R::Values {
        let given = self.members(&batches);
        let size = self.attempt("vmap", &given, || common_length(&given)).unwrap_or(0);
        let examples = self.attempt("vmap", &given, || {
            let example = |x: &Value<'t>| self.placeholder(Type::new(x.dtype(), &x.shape()[1..]));
            Ok(Vec::from_iter(given.iter().map(example)))
        });
        let number = self.placeholder(Type::new(DType::U32, &[]));
        let placeholders = Vec::from_iter(examples.iter().flatten().copied().chain([number]));

        let mapped = examples.iter().flatten().zip(&given);
        let mut values = Vec::from_iter(mapped.map(|(example, batch)| Example {
            placeholder: example.id,
            batch: Some(batch.expr().id),
        }));
        values.push(Example { placeholder: number.id, batch: None });
        self.batches.borrow_mut().push(Batch { values, number: Some(number.id) });
        let results = function(self.shaped_like(&batches, examples));
        self.batches.borrow_mut().pop();

        let members = self.members(&results);
        let stacked = self.attempt("vmap", &members, || {
            let numbers = self.arange(size).cast(DType::U32);
            let seeds = Vec::from_iter(
                exprs(&placeholders).into_iter().zip(exprs(&[&given[..], &[numbers]].concat())),
            );
            let stack = |(batch, y): (Option<_>, &Value<'t>)| match batch {
                Some(batch) => self.value(batch),
                None => y.broadcast([vec![size], y.shape()].concat()),
            };
            Ok(autodiff::vmap(size, &seeds, &exprs(&members))
                .into_iter()
                .zip(&members)
                .map(stack)
                .collect())
        });
        self.shaped_like(&results, stacked)
    }

    /// The u32 number of the present example or step in each open `vmap` and while loop, the
    /// outermost first.
    pub(super) fn example_numbers(&self) -> Vec<Value<'_>> {
        self.batches.borrow().iter().filter_map(|batch| Some(self.handle(batch.number?))).collect()
    }

    /// The nodes that stand for the present example or step in each open `vmap` and loop.
    pub(super) fn open_examples(&self) -> Vec<Example> {
        self.batches.borrow().iter().flat_map(|batch| &batch.values).copied().collect()
    }

    pub(super) fn placeholder(&self, ty: Type) -> Value<'_> {
        self.value(autodiff::placeholder(&self.builder, ty))
    }
}

pub(super) fn common_length(values: &[Value<'_>]) -> Result<usize, String> {
    let length = values.first().ok_or("there is nothing to loop over")?.shape().first().copied();
    require!(
        values.iter().all(|x| x.shape().first().copied() == length),
        "the first axes differ in length"
    );
    length.ok_or_else(|| "there is no axis to loop over".into())
}
