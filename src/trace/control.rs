//! Loops and branches whose bodies are traced and planned once.

use super::derivatives::exprs;
use super::vmap::Batch;
use super::{Group, Tracer, Value};
use crate::DType;
use gradloom_ir::{Expr, Type};
use gradloom_passes::autodiff::Example;
use gradloom_passes::control::{self, Convergence, Scope};

/// The steps of a [`for_loop`](Tracer::for_loop). A plain number serves as `Steps::new` of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Steps(control::Steps);

impl Steps {
    /// So many steps, from the first slice of each sequence to the last.
    pub fn new(count: usize) -> Steps {
        Steps(control::Steps { length: count, is_reversed: false, is_checkpointed: false })
    }

    /// From the last slice to the first. Each step's results still go to the row of its slices.
    pub fn reversed(self) -> Steps {
        Steps(control::Steps { is_reversed: true, ..self.0 })
    }

    /// A gradient keeps the state only now and then, and takes the steps between again. Its memory
    /// then grows as the square root of the count, for one more forward pass.
    pub fn checkpointed(self) -> Steps {
        Steps(control::Steps { is_checkpointed: true, ..self.0 })
    }
}

impl From<usize> for Steps {
    fn from(count: usize) -> Steps {
        Steps::new(count)
    }
}

impl Tracer {
    /// Carries a state through `steps`, and gives the last state and each step's results, stacked.
    ///
    /// `step(state, slices)` gets a slice along the first axis of each of `sequences`, and gives
    /// the next state and its results. Any of the three may be `()`. It is traced once, so the
    /// graph and the plan are the same for any number of steps.
    ///
    /// ```
    /// # use gradloom::{DType::F32, grad};
    /// # gradloom::trace(|t| {
    /// let (start, rate) = (t.input("start", F32, [3]), t.input("rate", F32, []));
    /// let (last, path) = t.for_loop(100_000, start, (), |x, ()| (x - rate * x.sin(), x));
    /// assert_eq!(path.shape(), [100_000, 3]);
    /// t.output("sensitivity", grad(last.sum(..), rate));
    /// # }).unwrap();
    /// ```
    #[track_caller]
    pub fn for_loop<'t, S: Group<'t>, G: Group<'t>, R: Group<'t>>(
        &'t self,
        steps: impl Into<Steps>,
        start: S,
        sequences: G,
        step: impl Fn(S::Values, G::Values) -> (S::Values, R),
    ) -> (S::Values, R::Values) {
        let Steps(steps) = steps.into();
        let (first, given) = (self.members(&start), self.members(&sequences));
        let operands = [&first[..], &given].concat();
        self.attempt("for_loop", &operands, || {
            let fits = |x: &Value<'t>| x.shape().first() == Some(&steps.length);
            require!(given.iter().all(fits), "a sequence needs a first axis of {}", steps.length);
            Ok(())
        });
        let mut form = None;
        let all = self.counted_loop("for_loop", steps, &first, &given, |state, slices, _| {
            let (next, results) = step(
                self.shaped_like(&start, Some(state.to_vec())),
                self.shaped_like(&sequences, Some(slices.to_vec())),
            );
            [self.members(&next), self.members(form.insert(results))]
        });
        let (last, stacks) = all.unzip();
        let form = form.expect("the step is traced even after a mistake");
        (self.shaped_like(&start, last), self.shaped_like(&form, stacks))
    }

    /// The last state and the stacks of a loop. `step` gets the state, the slices and the number of
    /// random keys so far, and gives the next state and the rows.
    #[track_caller]
    pub(super) fn counted_loop<'t>(
        &'t self,
        name: &str,
        steps: control::Steps,
        first: &[Value<'t>],
        sequences: &[Value<'t>],
        step: impl FnOnce(&[Value<'t>], &[Value<'t>], Value<'t>) -> [Vec<Value<'t>>; 2],
    ) -> Option<(Vec<Value<'t>>, Vec<Value<'t>>)> {
        let keys_before = self.keys_drawn().expr();
        let body = self.open_loop(name, first, sequences, Count::Keys);
        let (state, slices) = body.arguments.split_at(first.len());
        let ([next, rows], draws) =
            self.counting_keys(body.count, || step(state, slices, body.count));
        let all = self.attempt(name, &[first, sequences].concat(), || {
            self.check_state(first, &next, &rows)?;
            self.training.skip_keys(u64::from(draws).saturating_mul(steps.length as u64))?;
            let state = exprs(&body.arguments[..first.len()]);
            let (start, recorded) = body.close(first, &[], [&next, &rows], (keys_before, draws));
            let mut last = self.values(control::scan(steps, &start, &exprs(sequences), recorded));
            let stacks = last.split_off(first.len() + 1);
            // What would be one value after unrolled steps is one here too.
            let next = exprs(&next);
            let value = |at: usize| match next.iter().position(|other| other.id == next[at].id) {
                _ if steps.length == 0 => last[at],
                _ if next[at].id == state[at].id => first[at],
                _ if next[at].id < keys_before.id => self.handle(next[at].id),
                same => last[same.unwrap_or(at)],
            };
            Ok(((0..first.len()).map(value).collect(), stacks))
        });
        self.leave_loop();
        all
    }

    /// Takes `step`s from `start` while the single bool of `condition` holds, and gives the last
    /// state.
    ///
    /// With a `bound` it ends after that many steps, whether or not the condition has failed.
    /// Reverse mode needs one, as it keeps the state of that many steps.
    ///
    /// ```
    /// # use gradloom::{DType::F32, Value};
    /// # gradloom::trace(|t| {
    /// let a = t.input("a", F32, [4]);
    /// let is_rough = |x| Value::abs(x * x - a).max(..).greater(1e-5);
    /// t.output("root", t.while_loop(Some(50), a, is_rough, |x| (x + a / x) / 2.0));
    /// # }).unwrap();
    /// ```
    #[track_caller]
    pub fn while_loop<'t, S: Group<'t>>(
        &'t self,
        bound: Option<usize>,
        start: S,
        condition: impl Fn(S::Values) -> Value<'t>,
        step: impl Fn(S::Values) -> S::Values,
    ) -> S::Values {
        let first = self.members(&start);
        let shaped = |state: &[Value<'t>]| self.shaped_like(&start, Some(state.to_vec()));
        let starts = condition(shaped(&first));
        let none = self.builder.fill(0.0, &Type::new(DType::U32, &[]));
        let body = self.open_loop("while_loop", &first, &[], Count::Steps);
        let next = self.members(&step(shaped(&body.arguments)));
        self.attempt("while_loop", &first, || self.check_state(&first, &next, &[]));
        let goes_on = condition(shaped(&next));
        let last = self.attempt("while_loop", &first, || {
            let goes_on = self.single_bool(goes_on)?;
            let (mut start, recorded) = body.close(&first, &[goes_on], [&next, &[]], (none, 1));
            start.insert(0, self.single_bool(starts)?.expr());
            Ok(self.values(control::while_loop(bound, &start, recorded))[1..=first.len()].to_vec())
        });
        self.leave_loop();
        self.shaped_like(&start, last)
    }

    /// The results of `if_true` if the single bool `condition` holds, and otherwise those of
    /// `if_false`. Both are traced, and only one runs.
    ///
    /// ```
    /// # use gradloom::DType::F32;
    /// # gradloom::trace(|t| {
    /// let (x, w) = (t.input("x", F32, [8, 4]), t.input("w", F32, [4, 4]));
    /// t.output("y", t.cond(x.sum(..).greater(0.0), || x.matmul(w), || x));
    /// # }).unwrap();
    /// ```
    #[track_caller]
    pub fn cond<'t, R: Group<'t>>(
        &'t self,
        condition: Value<'t>,
        if_true: impl Fn() -> R,
        if_false: impl Fn() -> R,
    ) -> R::Values {
        let predicate = self.attempt("cond", &[condition], || self.single_bool(condition));
        self.training.enter_body();
        let branch = |results: &R, scope: Scope<'t>| {
            let members = self.members(results);
            let is_own = members.iter().all(|x| std::ptr::eq(x.tracer, self));
            is_own.then(|| scope.close(&[], &exprs(&members)))
        };
        let scope = Scope::open(&self.builder);
        let form = if_true();
        let first = branch(&form, scope);
        let scope = Scope::open(&self.builder);
        let second = branch(&if_false(), scope);
        let results = self.attempt("cond", &[condition], || {
            let (first, second) = first.zip(second).ok_or(FOREIGN)?;
            let predicate = predicate.ok_or(FOREIGN)?.expr();
            Ok(self.values(control::cond(predicate, [first, second])))
        });
        self.leave_body();
        self.shaped_like(&form, results)
    }

    /// The floats that `step` leaves as they are, found by applying it again and again from
    /// `start`.
    ///
    /// It ends once no element changes by more than `tolerance` times the result's largest, and
    /// fails the run if that takes more than `bound` steps. So a result of all zeros must be reached
    /// exactly.
    ///
    /// Its gradient comes from the implicit function theorem, by a like iteration, and so keeps no
    /// step. Forward mode cannot pass through it.
    ///
    /// ```
    /// # use gradloom::{DType::F32, grad};
    /// # gradloom::trace(|t| {
    /// let (w, b) = (t.input("w", F32, [4, 4]), t.input("b", F32, [4]));
    /// let balance = t.fixed_point(100, 1e-6, b, |x| (x.matmul(w) + b).tanh());
    /// t.output("gradient", grad(balance.sum(..), w));
    /// # }).unwrap();
    /// ```
    #[track_caller]
    pub fn fixed_point<'t>(
        &'t self,
        bound: usize,
        tolerance: f64,
        start: Value<'t>,
        step: impl Fn(Value<'t>) -> Value<'t>,
    ) -> Value<'t> {
        let scope = Scope::open(&self.builder);
        let x = self.placeholder(start.ty());
        self.training.enter_body();
        let next = step(x);
        let solution = self.op("fixed_point", &[start], || {
            self.check_floats(&[start])?;
            self.check_state(&[start], &[next], &[])?;
            require!(tolerance >= 0.0, "the tolerance must be zero or more, not {tolerance}");
            let recorded = scope.close(&[x.expr()], &[next.expr()]);
            Ok(control::fixed_point(Convergence { tolerance, bound }, start.expr(), recorded))
        });
        self.leave_body();
        solution
    }

    /// Begins the body of a loop with a state like `start`.
    #[track_caller]
    fn open_loop<'t>(
        &'t self,
        name: &str,
        start: &[Value<'t>],
        sequences: &[Value<'t>],
        counts: Count,
    ) -> OpenLoop<'t> {
        let scope = Scope::open(&self.builder);
        let operands = [start, sequences].concat();
        let arguments = self.attempt(name, &operands, || {
            Ok(self.values([scope.like(&exprs(start)), scope.slices(&exprs(sequences))].concat()))
        });
        let arguments =
            arguments.unwrap_or_else(|| operands.iter().map(|_| self.stand_in()).collect());
        let count = self.placeholder(Type::new(DType::U32, &[]));
        let example = |(own, whole): (&Value<'t>, &Value<'t>)| Example {
            placeholder: own.id,
            batch: Some(whole.expr().id),
        };
        let mut values = Vec::from_iter(arguments.iter().zip(&operands).map(example));
        values.push(Example { placeholder: count.id, batch: None });
        let number = matches!(counts, Count::Steps).then_some(count.id);
        self.batches.borrow_mut().push(Batch { values, number });
        self.training.enter_body();
        OpenLoop { scope, arguments, carried: start.len(), count }
    }

    fn leave_loop(&self) {
        self.batches.borrow_mut().pop();
        self.leave_body();
    }

    pub(super) fn check_state(
        &self,
        first: &[Value<'_>],
        next: &[Value<'_>],
        rows: &[Value<'_>],
    ) -> Result<(), String> {
        require!(next.iter().chain(rows).all(|x| std::ptr::eq(x.tracer, self)), "{FOREIGN}");
        if !same_types(first, next) {
            let list = |all: &[Value<'_>]| {
                Vec::from_iter(all.iter().map(|x| x.ty().to_string())).join(", ")
            };
            return Err(format!("the state changes from ({}) to ({})", list(first), list(next)));
        }
        Ok(())
    }

    fn single_bool<'t>(&'t self, condition: Value<'t>) -> Result<Value<'t>, String> {
        require!(std::ptr::eq(condition.tracer, self), "{FOREIGN}");
        let ty = condition.ty();
        require!(
            ty.dtype == DType::Bool && ty.elements() == 1,
            "the condition must be a single bool, not {ty}"
        );
        Ok(condition.reshape([]))
    }

    fn values<'t>(&'t self, exprs: Vec<Expr<'t>>) -> Vec<Value<'t>> {
        exprs.into_iter().map(|expr| self.value(expr)).collect()
    }
}

const FOREIGN: &str = "a value belongs to another trace";

pub(super) fn same_types(these: &[Value<'_>], those: &[Value<'_>]) -> bool {
    these.iter().map(|x| x.ty()).eq(those.iter().map(|x| x.ty()))
}

/// What a loop counts, so that its steps get different random keys.
enum Count {
    /// The keys of the whole trace.
    Keys,
    /// Its own steps. Where their number is open, no range of keys can be set aside for them.
    Steps,
}

/// A loop whose body is being traced. It carries its [`Count`] after the user's state.
struct OpenLoop<'t> {
    scope: Scope<'t>,
    /// The state, and then the slices.
    arguments: Vec<Value<'t>>,
    carried: usize,
    count: Value<'t>,
}

impl<'t> OpenLoop<'t> {
    /// Ends the body, and gives it with the loop's start. The state begins with any `conditions`.
    /// Each step adds `stride` to the count.
    fn close(
        self,
        first: &[Value<'t>],
        conditions: &[Value<'t>],
        [next, rows]: [&[Value<'t>]; 2],
        (first_count, stride): (Expr<'t>, u32),
    ) -> (Vec<Expr<'t>>, control::Recorded<'t>) {
        let count = self.count.expr();
        let (state, slices) = self.arguments.split_at(self.carried);
        let inputs =
            [self.scope.like(&exprs(conditions)), exprs(state), vec![count], exprs(slices)];
        let outputs =
            [exprs(conditions), exprs(next), vec![count + f64::from(stride)], exprs(rows)];
        let recorded = self.scope.close(&inputs.concat(), &outputs.concat());
        ([exprs(first), vec![first_count]].concat(), recorded)
    }
}
