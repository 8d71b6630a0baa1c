//! A shader under construction: its arena, statements and functions.

use super::memory::Declaration;
use super::{BOOL, Expr, Facts, Id, Index, Kind, Length, Operator, Statement, Ty, U32, Val};
use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::cell::{Cell, RefCell};

/// One compute shader. Statements go to the innermost block that is being built.
#[derive(Default)]
pub struct Shader {
    /// Whether it is built only to be [counted](Shader::effort), and never printed.
    is_sketch: bool,
    /// Whether its floats have the interpreter's bits. They are then held as words, which no driver
    /// flushes or rewrites, and the library's `exact_` functions do their arithmetic.
    pub is_exact: bool,
    arena: RefCell<IndexMap<(Expr, Ty), Facts, FxBuildHasher>>,
    names: RefCell<FxHashMap<String, usize>>,
    /// An upper bound on the loop trips of one thread, in the current block.
    trips: Cell<usize>,
    pub(super) block: RefCell<Vec<Statement>>,
    pub(super) memories: RefCell<Vec<Declaration>>,
    pub(super) functions: RefCell<Vec<Definition>>,
    pub(super) packed: RefCell<FxHashMap<[Id; 4], Id>>,
    /// The quotient and the remainder, by the position, its bound and the divisor.
    pub(super) divisions: RefCell<FxHashMap<(Id, usize, usize), [Id; 2]>>,
}

pub(super) struct Definition {
    pub name: String,
    pub parameters: Vec<(&'static str, Ty)>,
    pub result: Option<Ty>,
    pub body: Vec<Statement>,
    trips: usize,
}

/// A function of the shader.
#[derive(Clone, Copy)]
pub struct Function<'s>(&'s Shader, usize);

/// A variable of one thread.
#[derive(Clone)]
pub struct Var<'s> {
    shader: &'s Shader,
    name: String,
    ty: Ty,
}

impl Shader {
    /// A shader that will be counted and not printed, and so can lack its [rare](Shader::rarely)
    /// paths.
    pub fn sketch() -> Shader {
        Shader { is_sketch: true, ..Shader::default() }
    }

    /// The same shader, [exact](Shader::is_exact) or not.
    pub fn exact_if(self, is_exact: bool) -> Shader {
        Shader { is_exact, ..self }
    }

    /// What holds a float.
    pub fn float_kind(&self) -> Kind {
        if self.is_exact { Kind::U32 } else { Kind::F32 }
    }

    pub(super) fn intern(&self, expr: Expr, ty: Ty) -> Val<'_> {
        let mut arena = self.arena.borrow_mut();
        let entry = arena.entry((expr, ty));
        let id = entry.index();
        entry.or_insert(Facts { max: i64::MAX, hint: None, is_likely: false });
        self.val(id)
    }

    pub(super) fn val(&self, id: Id) -> Val<'_> {
        Val { shader: self, id }
    }

    pub(super) fn expr(&self, id: Id) -> Expr {
        self.arena.borrow().keys()[id].0.clone()
    }

    /// What `look` makes of an expression, which spares a copy of it. It must add no other.
    pub(super) fn inspect<T>(&self, id: Id, look: impl FnOnce(&Expr) -> T) -> T {
        look(&self.arena.borrow().keys()[id].0)
    }

    pub(super) fn ty(&self, id: Id) -> Ty {
        self.arena.borrow().keys()[id].1
    }

    pub(super) fn facts(&self, id: Id) -> Facts {
        self.arena.borrow()[id]
    }

    pub(super) fn update_facts(&self, id: Id, update: impl FnOnce(&mut Facts)) {
        update(&mut self.arena.borrow_mut()[id]);
    }

    /// A name that nothing else in the shader has. The suffix also keeps it clear of WGSL's own.
    pub(super) fn fresh(&self, stem: &str) -> String {
        let mut names = self.names.borrow_mut();
        let count = names.entry(stem.into()).or_default();
        *count += 1;
        format!("{stem}_{}", *count - 1)
    }

    pub(super) fn named(&self, name: &str, ty: Ty) -> Val<'_> {
        let version = self.arena.borrow().len();
        self.intern(Expr::Named(name.into(), version), ty)
    }

    pub(super) fn push(&self, statement: Statement) {
        self.block.borrow_mut().push(statement);
    }

    /// The statements that `build` adds, and the loop trips in them.
    fn nested(&self, build: impl FnOnce()) -> (Vec<Statement>, usize) {
        let outer = (self.block.take(), self.trips.take());
        build();
        (self.block.replace(outer.0), self.trips.replace(outer.1))
    }

    pub(super) fn add_trips(&self, trips: usize) {
        self.trips.set(self.trips.get().saturating_add(trips));
    }

    /// The most loop trips that one thread makes.
    pub fn trips(&self) -> usize {
        self.trips.get()
    }

    /// Adds statements whose loops do not count in [`Shader::trips`]. They must notice for
    /// themselves if a driver ends them early.
    pub fn uncounted(&self, build: impl FnOnce()) {
        let trips = self.trips.get();
        build();
        self.trips.set(trips);
    }

    /// The thread's position in its workgroup of `threads`.
    pub fn thread(&self, threads: usize) -> Index<'_> {
        self.named("thread", U32).assume_below(threads)
    }

    /// The workgroup's position along x and y in the grid.
    pub fn workgroup(&self, grid: [usize; 2]) -> [Index<'_>; 2] {
        [0, 1].map(|axis| {
            self.named(["workgroup.x", "workgroup.y"][axis], U32).assume_below(grid[axis])
        })
    }

    pub fn comment(&self, text: impl Into<String>) {
        self.push(Statement::Comment(text.into()));
    }

    /// Computes `value` here, under a name.
    pub fn define<'s>(&'s self, stem: &'static str, value: Val<'s>) -> Val<'s> {
        let name = self.fresh(stem);
        self.push(Statement::Let(name.clone(), value.id));
        self.named(&name, value.ty())
    }

    /// Computes `value` here: before a store that would change it, or outside a loop.
    pub fn keep<'s>(&'s self, value: Val<'s>) -> Val<'s> {
        self.push(Statement::Keep(value.id));
        value
    }

    /// Makes here the loads that `values` are computed from. A driver moves none up past a barrier,
    /// a shuffle or a test.
    pub fn keep_loads<'s>(&'s self, values: impl IntoIterator<Item = Val<'s>>) {
        let mut reached: IndexSet<Id> = values.into_iter().map(|value| value.id).collect();
        let mut next = 0;
        while let Some(&id) = reached.get_index(next) {
            match self.expr(id) {
                Expr::Load(..) => self.push(Statement::Keep(id)),
                Expr::Apply(_, args) => reached.extend(args),
                _ => {}
            }
            next += 1;
        }
    }

    pub fn var<'s>(&'s self, stem: &'static str, initial: Val<'s>) -> Var<'s> {
        let var = Var { shader: self, name: self.fresh(stem), ty: initial.ty() };
        self.push(Statement::Var(var.name.clone(), initial.id));
        var
    }

    /// Calls a WGSL function that has no result.
    pub fn effect<'s>(&'s self, name: &'static str, args: &[Val<'s>]) {
        self.push(Statement::Effect(self.intrinsic(name, BOOL, args).id));
    }

    pub fn barrier(&self) {
        self.effect("workgroupBarrier", &[]);
    }

    /// The same among the threads of one subgroup. Only targets with matrix units have it.
    pub fn subgroup_barrier(&self) {
        self.effect("subgroupBarrier", &[]);
    }

    pub fn when<'s>(&'s self, condition: Val<'s>, body: impl FnOnce()) {
        match condition.bits() {
            Some(0) => {}
            Some(_) => body(),
            None => {
                let (body, trips) = self.nested(body);
                self.add_trips(trips);
                self.push(Statement::If(condition.id, body));
            }
        }
    }

    /// [`Shader::when`] for a condition that only unusual data meets, such as an infinity.
    pub fn rarely<'s>(&'s self, condition: Val<'s>, body: impl FnOnce()) {
        self.when(condition, || {
            if !self.is_sketch {
                body();
            }
        });
    }

    /// Leaves the innermost loop if `condition` holds.
    pub fn leave_when<'s>(&'s self, condition: Val<'s>) {
        self.when(condition, || self.push(Statement::Break));
    }

    /// Ends the threads whose `position` is not below `bound`, and gives it a name in the others.
    pub fn only_below<'s>(
        &'s self,
        stem: &'static str,
        position: Index<'s>,
        bound: impl Into<Length>,
    ) -> Index<'s> {
        if position.constant().is_some() {
            return position;
        }
        let bound = bound.into();
        let named = self.define(stem, position.val());
        if bound.varies() || position.bound() > bound.get() {
            self.when(named.compare(">=", self.length(bound).val()), || {
                self.push(Statement::Return(None))
            });
        }
        named.assume_below(bound.get().min(position.bound()))
    }

    /// A loop of `count` trips.
    pub fn repeat<'s>(
        &'s self,
        stem: &'static str,
        count: impl Into<Length>,
        body: impl FnOnce(Index<'s>),
    ) {
        self.repeat_until(stem, self.length(count.into()), body);
    }

    /// A loop, or its body once for each trip.
    pub fn repeat_or_unroll<'s>(
        &'s self,
        stem: &'static str,
        count: impl Into<Length>,
        unroll: bool,
        body: impl Fn(Index<'s>),
    ) {
        if unroll {
            (0..count.into().get()).for_each(|trip| body(self.index(trip)))
        } else {
            self.repeat(stem, count, body)
        }
    }

    /// A loop whose number of trips is computed.
    pub fn repeat_until<'s>(
        &'s self,
        stem: &'static str,
        count: Index<'s>,
        body: impl FnOnce(Index<'s>),
    ) {
        match count.constant() {
            Some(0) => {}
            Some(1) => body(self.index(0)),
            _ => self.add_loop(stem, count, body),
        }
    }

    /// A loop of matrix products, of whose body a driver makes only `copies`, or one if the count
    /// is no multiple of that.
    ///
    /// NVIDIA's unrolls the innermost such loop eight times, and takes a fifth of a second to compile
    /// each copy. So the innermost loop here has only as many trips as there are to be copies.
    pub fn repeat_in_copies<'s>(
        &'s self,
        stem: &'static str,
        count: Index<'s>,
        copies: usize,
        body: impl FnOnce(Index<'s>),
    ) {
        if count.constant().is_some_and(|count| count <= copies) {
            return self.repeat_until(stem, count, body);
        }
        let copies = if count.is_multiple_of(copies) { copies } else { 1 };
        self.add_loop(stem, count / copies, |outer| {
            self.add_loop("copy", self.index(copies), |copy| body(outer * copies + copy));
        });
    }

    fn add_loop<'s>(&'s self, stem: &'static str, count: Index<'s>, body: impl FnOnce(Index<'s>)) {
        let counter = self.fresh(stem);
        let most = count.bound() - 1;
        let (body, trips) = self.nested(|| body(self.named(&counter, U32).assume_below(most)));
        self.add_trips(most.saturating_mul(trips + 1));
        self.push(Statement::Loop { counter, count: count.0.id, body });
    }

    /// Defines a function. Its body may use its parameters and memories, but no other value of its
    /// caller.
    pub fn function<'s>(
        &'s self,
        stem: &'static str,
        parameters: &[(&'static str, Ty)],
        body: impl FnOnce(&[Val<'s>]) -> Option<Val<'s>>,
    ) -> Function<'s> {
        let args: Vec<Val<'s>> =
            parameters.iter().map(|&(name, ty)| self.named(name, ty)).collect();
        let mut result = None;
        let (body, trips) = self.nested(|| {
            if let Some(value) = body(&args) {
                result = Some(value.ty());
                self.push(Statement::Return(Some(value.id)));
            }
        });
        let mut functions = self.functions.borrow_mut();
        functions.push(Definition {
            name: self.fresh(stem),
            parameters: parameters.into(),
            result,
            body,
            trips,
        });
        Function(self, functions.len() - 1)
    }
}

impl<'s> Function<'s> {
    /// The result of a function with no effects.
    pub fn call(self, args: &[Val<'s>]) -> Val<'s> {
        let Function(shader, function) = self;
        let Definition { result, trips, .. } = shader.functions.borrow()[function];
        shader.add_trips(trips);
        shader.apply(Operator::Function(function), result.unwrap_or(BOOL), args)
    }

    /// Runs a function with no result.
    pub fn run(self, args: &[Val<'s>]) {
        self.0.push(Statement::Effect(self.call(args).id));
    }
}

impl<'s> Var<'s> {
    /// The current value. It must be used before the variable is next assigned.
    pub fn get(&self) -> Val<'s> {
        self.shader.named(&self.name, self.ty)
    }

    pub fn set(&self, value: Val<'s>) {
        self.shader.push(Statement::Assign(self.name.clone(), value.id));
    }

    pub fn update(&self, update: impl FnOnce(Val<'s>) -> Val<'s>) {
        self.set(update(self.get()));
    }
}
