//! Counting what a shader does, for the planner's cost model.
//!
//! The count follows one warp from the middle of the grid. Positions are computed for each of its
//! threads, which shows how well each load and store coalesces. A value counts once for each trip of
//! the innermost loop that it depends on, since drivers move the rest out of the loop. A branch on
//! data counts as not taken, unless its condition is [`likely`](super::Val::likely).

use super::memory::AddressSpace;
use super::sample::{Sample, WARP, applied, summed};
use super::{Expr, Id, Operator, Shader, Statement, Ty, library};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// The bytes that a cache fetches at once.
const SECTOR: u64 = 32;
/// The bytes that a load or store can reach in one cycle.
const CACHE_LINE: u64 = 128;
/// The cache lines in a matrix of 16x16 f16s.
const FRAGMENT_LINES: f64 = 4.0;
/// The instructions of an integer division by a constant, and of a built-in such as `exp`.
const DIVISION: f64 = 3.0;
const TRANSCENDENTAL: f64 = 4.0;

/// What one dispatch does. The counts are those of one warp.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Effort {
    /// Its workgroups.
    pub groups: usize,
    /// The threads of each.
    pub threads: usize,
    /// Scalar arithmetic, that on positions included.
    pub instructions: f64,
    /// The cache lines that its loads and stores touch, each counted on every touch.
    pub cache_lines: f64,
    /// The same for the sectors that it stores.
    pub stored_sectors: f64,
    /// What it moves to and from workgroup memory, in cache lines.
    pub shared_lines: f64,
    /// Multiplications on matrix units.
    pub matrix_products: f64,
    /// Barriers.
    pub barriers: f64,
    /// How often it must wait for memory: once for each trip of a loop that loads, and once
    /// for each store that follows a load.
    pub waits: f64,
}

impl Shader {
    /// What a dispatch of this shader does, with workgroups of `threads` on `grid`.
    pub fn effort(&self, grid: [usize; 2], threads: usize) -> Effort {
        let fixed = |sample: Sample| Known::certain(1.0, sample);
        let names = [
            ("thread", fixed(std::array::from_fn(|thread| (thread % threads) as u32))),
            ("workgroup.x", fixed([grid[0] as u32 / 2; WARP])),
            ("workgroup.y", fixed([grid[1] as u32 / 2; WARP])),
        ];
        let mut counter = Counter {
            shader: self,
            effort: Effort { groups: grid[0] * grid[1], threads, ..Effort::default() },
            times: 1.0,
            most_loads: 0.0,
            names: names.into_iter().map(|(name, known)| (name.into(), known)).collect(),
            values: FxHashMap::default(),
        };
        counter.block(&self.block.borrow());
        counter.wait();
        counter.effort
    }
}

/// A value that has been counted.
#[derive(Clone, Copy)]
struct Known {
    /// How often it is computed.
    times: f64,
    /// What it is in each thread, if it is a word. Data counts as zero.
    sample: Sample,
    /// Whether it follows from positions alone, so that the sample is true.
    is_certain: bool,
}

impl Known {
    fn certain(times: f64, sample: Sample) -> Known {
        Known { times, sample, is_certain: true }
    }

    fn data(times: f64) -> Known {
        Known { times, sample: [0; WARP], is_certain: false }
    }
}

struct Counter<'s> {
    shader: &'s Shader,
    effort: Effort,
    /// How often the present block runs.
    times: f64,
    /// The most times that a load runs, among those that nothing has waited for yet.
    most_loads: f64,
    names: FxHashMap<String, Known>,
    values: FxHashMap<Id, Known>,
}

impl Counter<'_> {
    fn block(&mut self, statements: &[Statement]) {
        for statement in statements {
            match statement {
                Statement::Comment(_) | Statement::Break | Statement::Return(None) => {}
                Statement::Let(name, value) => {
                    let known = self.value(*value);
                    self.names.insert(name.clone(), known);
                }
                Statement::Keep(value)
                | Statement::Var(_, value)
                | Statement::Assign(_, value)
                | Statement::Return(Some(value)) => drop(self.value(*value)),
                Statement::Effect(call) => {
                    // Equal calls share an expression, but each takes place.
                    self.values.remove(call);
                    self.value(*call);
                }
                &Statement::Store { memory, index, value } => {
                    self.value(value);
                    let at = Known { times: self.times, ..self.value(index) };
                    self.effort.stored_sectors += self.access(memory, at, self.shader.ty(value));
                    if !self.is_shared(memory) {
                        self.wait();
                    }
                }
                Statement::If(condition, body) => {
                    let is_taken = match self.value(*condition) {
                        Known { sample, is_certain: true, .. } => sample != [0; WARP],
                        _ => self.shader.facts(*condition).is_likely,
                    };
                    if is_taken {
                        self.block(body);
                    }
                }
                Statement::Loop { counter, count, body } => self.repeat(counter, *count, body),
            }
        }
    }

    /// A loop that data can end counts as one trip, unless its count is likely at its greatest.
    fn repeat(&mut self, counter: &str, count: Id, body: &[Statement]) {
        let may_end = |statement: &Statement| matches!(statement, Statement::If(_, body) if matches!(body[..], [Statement::Break]));
        let facts = self.shader.facts(count);
        let trips = match self.value(count) {
            _ if body.iter().any(may_end) => 1,
            Known { sample, is_certain: true, .. } => sample.into_iter().fold(0, u32::max),
            _ if facts.is_likely => facts.max as u32,
            _ => 1,
        };
        if trips == 0 {
            return;
        }
        let (outer_times, outer_loads) = (self.times, std::mem::take(&mut self.most_loads));
        self.times *= f64::from(trips);
        let middle = Known::certain(self.times, [(trips - 1) / 2; WARP]);
        self.names.insert(counter.into(), middle);
        self.block(body);
        self.wait();
        (self.times, self.most_loads) = (outer_times, outer_loads);
    }

    fn wait(&mut self) {
        self.effort.waits += std::mem::take(&mut self.most_loads);
    }

    fn value(&mut self, id: Id) -> Known {
        if let Some(&known) = self.values.get(&id) {
            return known;
        }
        let ty = self.shader.ty(id);
        let changing = Known::data(self.times);
        let known = match self.shader.expr(id) {
            Expr::Literal(bits) => Known::certain(1.0, [bits; WARP]),
            Expr::Length(length) => Known::certain(1.0, [length.get() as u32; WARP]),
            Expr::Named(name, _) => self.names.get(&name).copied().unwrap_or(changing),
            Expr::Affine(sum) => {
                let atoms = Vec::from_iter(sum.terms.iter().map(|term| self.value(term.atom)));
                let times = most_times(&atoms);
                // The terms that do not change are added up beforehand.
                let changing = atoms.iter().filter(|atom| atom.times == times).count();
                self.effort.instructions += times * changing as f64;
                let is_certain = atoms.iter().all(|atom| atom.is_certain);
                Known { times, sample: summed(&sum, &samples(&atoms)), is_certain }
            }
            Expr::Load(memory, index) => {
                let mut at = self.value(index);
                if self.is_shared(memory) {
                    at.times = self.times;
                } else {
                    self.most_loads = self.most_loads.max(at.times);
                }
                self.access(memory, at, ty);
                Known::data(at.times)
            }
            Expr::Pointer(_, index) => {
                self.value(index);
                changing
            }
            Expr::Apply(operator, args) => {
                let args = Vec::from_iter(args.iter().map(|&arg| self.value(arg)));
                self.apply(operator, ty, &args)
            }
        };
        self.values.insert(id, known);
        known
    }

    fn apply(&mut self, operator: Operator, ty: Ty, args: &[Known]) -> Known {
        let times = most_times(args);
        let instructions = match operator {
            Operator::Lane(_) | Operator::Generic("bitcast") => 0.0,
            Operator::Construct => f64::from(args.len() == 1),
            Operator::Infix("/" | "%") => DIVISION,
            Operator::Builtin("exp" | "exp2" | "log" | "log2" | "sqrt" | "inverseSqrt") => {
                TRANSCENDENTAL
            }
            Operator::Library(name) => library::instructions(name) as f64,
            Operator::Function(function) => return self.call(function, args),
            Operator::Generic("coopLoad" | "coopLoadT") | Operator::Intrinsic("coopStoreT") => {
                self.effort.shared_lines += self.times * FRAGMENT_LINES;
                0.0
            }
            Operator::Intrinsic("coopMultiplyAdd") => {
                self.effort.matrix_products += self.times;
                0.0
            }
            Operator::Intrinsic("workgroupBarrier" | "storageBarrier" | "workgroupUniformLoad") => {
                self.effort.barriers += self.times;
                0.0
            }
            _ => 1.0,
        };
        self.effort.instructions += times * instructions * ty.width() as f64;
        match applied(operator, ty, &samples(args)) {
            Some(sample) => {
                Known { times, sample, is_certain: args.iter().all(|arg| arg.is_certain) }
            }
            None => Known::data(times),
        }
    }

    fn call(&mut self, function: usize, args: &[Known]) -> Known {
        let shader = self.shader;
        let definition = &shader.functions.borrow()[function];
        let outer = (self.names.clone(), std::mem::take(&mut self.values));
        for (&(name, _), arg) in definition.parameters.iter().zip(args) {
            self.names.insert(name.into(), Known { times: self.times, ..*arg });
        }
        self.block(&definition.body);
        (self.names, self.values) = outer;
        Known::data(self.times)
    }

    /// Counts a load or a store of `ty` at a position, and gives its sectors in a buffer.
    fn access(&mut self, memory: usize, at: Known, ty: Ty) -> f64 {
        let bytes = (ty.width() * ty.kind().bytes()) as u64;
        if self.is_shared(memory) {
            self.effort.shared_lines +=
                at.times * (WARP as u64 * bytes).div_ceil(CACHE_LINE) as f64;
            return 0.0;
        }
        let mut addresses = at.sample.map(|position| u64::from(position) * bytes);
        addresses.sort_unstable();
        let touched =
            |unit: u64| at.times * addresses.chunk_by(|a, b| a / unit == b / unit).count() as f64;
        self.effort.cache_lines += touched(CACHE_LINE);
        touched(SECTOR)
    }

    /// Whether a memory is in the core: the workgroup's, or a thread's own, which the same cache holds.
    fn is_shared(&self, memory: usize) -> bool {
        !matches!(self.shader.memories.borrow()[memory].space, AddressSpace::Storage(_))
    }
}

fn most_times(values: &[Known]) -> f64 {
    values.iter().map(|value| value.times).fold(1.0, f64::max)
}

fn samples(values: &[Known]) -> SmallVec<[Sample; 3]> {
    values.iter().map(|value| value.sample).collect()
}
