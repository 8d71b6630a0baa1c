//! The kernel IR as WGSL text.
//!
//! An expression is printed where it is first needed. It gets a `let` if it is used more than once
//! or is long, and that name serves for the rest of the block.

mod expressions;
mod names;
mod self_test;
mod statements;
mod uses;
mod wrap;

use super::builder::Definition;
use super::memory::{AddressSpace, Declaration};
use super::{Expr, Id, Kind, Operator, Shader, Ty, library};
use crate::kernel::require;
use crate::sharing::{Forecast, Pattern};
use crate::{Refusal, Target};
use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;
use uses::Uses;

pub use expressions::literal;
pub use self_test::SelfTest;
pub use wrap::wrapped;

const LANES: [&str; 4] = ["x", "y", "z", "w"];
const INDENT: &str = "    ";

/// A printed shader.
#[derive(Default)]
pub struct Source {
    pub wgsl: String,
    /// The words of its uniform buffer, and what it was filled in from, if lengths vary.
    pub sizes: Vec<u32>,
    pub pattern: Option<Pattern>,
}

impl Shader {
    /// The source, under `header` as a comment.
    pub fn print(
        &self,
        header: &str,
        threads: usize,
        target: &Target,
        forecast: Option<Forecast<'_>>,
    ) -> Result<Source, Refusal> {
        let uses = Uses::of(self);
        let greatest = uses.greatest_position;
        require!(
            greatest <= u32::MAX.into(),
            "it needs positions that fit in 32 bits, and got one up to {greatest}"
        );
        let mut printer = Printer::new(self, target, forecast, uses);

        let functions = self.functions.borrow();
        let functions = Vec::from_iter(functions.iter().map(|own| printer.function(own)));
        let body = printer.body(&self.block.borrow());
        let library = library::closure(printer.called.iter().copied());
        let uses_opaque = library.iter().any(|item| item.name == "hidden_zero");

        let header = header.lines().map(|line| format!("// {line}").trim_end().to_owned());
        let header = Vec::from_iter(header).join("\n");
        let mut parts = vec![printer.extensions()];
        parts.push(declarations(&self.memories.borrow()));
        parts.extend(functions);
        parts.push(entry_point(threads, printer.self_test(threads), &body, uses_opaque));
        if library.iter().any(|item| item.text.contains("FMA_IS_FUSED")) {
            parts.push(format!("const FMA_IS_FUSED = {};", target.fuses_fma));
        }
        parts.extend(library.iter().map(|item| item.text.into()));
        parts.extend(printer.wrappers.into_values());
        parts.retain(|part| !part.is_empty());
        let code = parts.join("\n\n");
        if forecast.is_none() {
            let wgsl = wrapped(&format!("{header}\n\n{code}"));
            return Ok(Source { wgsl, ..Source::default() });
        }
        let pattern = Pattern::new(header, &code, self.bindings().len());
        let (wgsl, sizes) = pattern.fill(&pattern.expected());
        Ok(Source { wgsl, sizes, pattern: Some(pattern) })
    }
}

fn entry_point(threads: usize, self_test: Option<String>, body: &str, uses_opaque: bool) -> String {
    let mut text = format!("@compute @workgroup_size({threads})\nfn main(\n");
    text += "    @builtin(local_invocation_index) thread: u32,\n";
    text += "    @builtin(workgroup_id) workgroup: vec3<u32>,\n";
    if uses_opaque || self_test.is_some() {
        text += "    @builtin(num_workgroups) grid: vec3<u32>,\n";
    }
    text += ") {\n";
    text.extend(self_test);
    if uses_opaque {
        // A grid is one deep, which the driver cannot know when it compiles.
        text += "    hidden_zero = grid.z - 1u;\n";
    }
    text + body + "}"
}

fn declarations(memories: &[Declaration]) -> String {
    let mut buffers = Vec::new();
    let mut arrays = Vec::new();
    for memory in memories {
        let name = &memory.name;
        let element = memory.kind.wide(memory.width());
        let element =
            if memory.is_atomic { format!("atomic<{element}>") } else { element.to_string() };
        match memory.space {
            AddressSpace::Workgroup { length, .. } => {
                arrays.push(format!("var<workgroup> {name}: array<{element}, {length}>;"));
            }
            AddressSpace::Private { length, .. } => {
                arrays.push(format!("var<private> {name}: array<{element}, {length}>;"));
            }
            AddressSpace::Storage(_) => {
                let access = if memory.is_written() { "read_write" } else { "read" };
                let binding = format!("@group(0) @binding({})", buffers.len());
                buffers.push(format!("{binding} var<storage, {access}> {name}: array<{element}>;"));
            }
        }
    }
    [buffers, arrays].concat().join("\n")
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

struct Printer<'s> {
    shader: &'s Shader,
    target: &'s Target,
    /// With this, each number is printed as a hole.
    forecast: Option<Forecast<'s>>,
    uses: Uses,
    /// The names of the expressions that are in scope.
    scope: IndexMap<Id, String, FxBuildHasher>,
    /// The library functions that have been called.
    called: IndexSet<&'static str>,
    /// The vector forms of library functions.
    wrappers: IndexMap<&'static str, String>,
    text: String,
    /// How many blocks are open.
    depth: usize,
}

impl<'s> Printer<'s> {
    fn new(
        shader: &'s Shader,
        target: &'s Target,
        forecast: Option<Forecast<'s>>,
        uses: Uses,
    ) -> Printer<'s> {
        Printer {
            shader,
            target,
            forecast,
            uses,
            scope: IndexMap::default(),
            called: IndexSet::new(),
            wrappers: IndexMap::new(),
            text: String::new(),
            depth: 0,
        }
    }

    fn extensions(&self) -> String {
        let types = || self.uses.counts.keys().map(|&id| self.shader.ty(id));
        let memories = self.shader.memories.borrow();
        let mut lines = Vec::new();
        let mut kinds = memories.iter().map(|memory| memory.kind).chain(types().map(Ty::kind));
        if kinds.any(|kind| kind == Kind::F16) {
            lines.push("enable f16;");
        }
        if types().any(|ty| matches!(ty, Ty::Matrix(..))) {
            lines.push("enable wgpu_cooperative_matrix;");
        }
        // Matrix instructions need only a subgroup's threads to agree, which a vote makes them do.
        // naga's analysis does not know that, and refuses them after one.
        let is_vote = |&id: &Id| {
            matches!(self.shader.expr(id), Expr::Apply(Operator::Intrinsic("subgroupAny"), _))
        };
        if self.uses.counts.keys().any(is_vote) {
            lines.push("diagnostic(off, derivative_uniformity);");
        }
        lines.join("\n")
    }

    fn function(&mut self, function: &Definition) -> String {
        let parameters = list(function.parameters.iter().map(|(name, ty)| format!("{name}: {ty}")));
        let result = function.result.map_or(String::new(), |ty| format!(" -> {ty}"));
        let body = self.body(&function.body);
        format!("fn {}({parameters}){result} {{\n{body}}}", function.name)
    }

    fn line(&mut self, line: &str) {
        self.text.extend(std::iter::repeat_n(INDENT, self.depth).chain([line, "\n"]));
    }
}
