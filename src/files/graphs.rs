//! Saved graphs: the text form under a line with its version, and the weights in a safetensors file
//! beside it.

use super::pair::{Pair, STAMP};
use super::{LARGEST_TEXT, Staged, UnchangedFile, read_text, writer};
use crate::hash::fnv;
use crate::{Error, Graph, Parameter, Result, Tensor};
use gradloom_ir::{Composite, Id, Op, Port, text};
use indexmap::IndexMap;
use std::cell::OnceCell;
use std::io::Read;
use std::path::{Path, PathBuf};

const FORMAT: &str = "gradloom";
/// What is saved. It adds ops to the first, and nodes with several results.
const VERSION: &str = "2";
/// What is read.
const VERSIONS: [&str; 2] = ["1", VERSION];
/// The last line. Without it, a file that has lost some outputs would load as another graph.
const END: &str = "end";
/// A first line as `save` writes it is well within this many bytes.
const HEADER_BYTES: u64 = 1024;

impl Graph {
    /// Writes the graph's text to `path`, and its constants and its parameters' present values to
    /// `path` with `.safetensors` added.
    ///
    /// If it is stopped at any moment, either the old graph or the new one loads from `path`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        super::despite_earlier_runs(|| self.write(path.as_ref()))
    }

    fn write(&self, path: &Path) -> Result<()> {
        let mut weights = self.weights()?;
        for (id, node) in self.ir.iter() {
            if let Op::Constant(array) = &node.op {
                weights.push((constant_key(id), Tensor::host(array.clone())));
            }
        }
        let body = format!("{:#}", self.ir);
        let stamp = format!("{:016x}", fnv(body.bytes()));
        let header = format!(
            "{FORMAT} {VERSION}{}",
            if weights.is_empty() { String::new() } else { format!(" {STAMP}={stamp}") }
        );
        let text = Staged::new(path, format!("{header}\n{body}{END}\n").as_bytes())?;
        let pair = Pair::at(path);
        let tensors = weights.iter().map(|(key, tensor)| (&**key, tensor));
        let staged = (!weights.is_empty())
            .then(|| writer::stage(&pair.weights, tensors, &[(STAMP, &stamp)]));
        pair.replace(saved_stamp(path).as_deref(), text, staged.transpose()?)
    }

    /// For Gradloom's own commands: the parameters' present values, under the names that they are
    /// saved by.
    #[doc(hidden)]
    pub fn weights(&self) -> Result<Vec<(String, Tensor)>> {
        let keys = self.parameters().map(|parameter| parameter_key(parameter.name()));
        Ok(keys.zip(Parameter::snapshot(self.parameters())?).collect())
    }

    /// For Gradloom's own commands: the files of the graph that is saved at `path`.
    #[doc(hidden)]
    pub fn files(path: &Path) -> [PathBuf; 2] {
        let pair = Pair::at(path);
        [pair.text, pair.weights]
    }

    /// Reads a graph that [`Graph::save`] wrote. Its parameters are new ones, with the saved
    /// values.
    pub fn load(path: impl AsRef<Path>) -> Result<Graph> {
        let path = path.as_ref();
        let text = read_text(path, LARGEST_TEXT)?.replace("\r\n", "\n").replace('\r', "\n");
        let header = text.lines().next().unwrap_or_default();
        let stamp = stamp(header).map_err(|cause| Error::file(path, cause))?;
        // What is left of the first line keeps the line numbers in messages right.
        let Some((body, END)) = text[header.len()..].trim_end().rsplit_once('\n') else {
            return Err(Error::file(
                path,
                format!("it is cut short: a saved graph ends with the line `{END}`"),
            ));
        };
        let file = OnceCell::new();
        let open = || Pair::at(path).open_weights(stamp);
        let weight = |key: &str| file.get_or_init(open).as_ref().map_err(Error::clone)?.get(key);
        let constant = |id: Id| {
            weight(&constant_key(id))
                .and_then(|tensor| tensor.array())
                .map_err(|error| error.to_string())
        };
        let ir = text::parse(body, constant).map_err(|cause| Error::file(path, cause))?;
        if let Some(what) = internal_op(&ir) {
            return Err(Error::file(path, format!("{what} is internal to the compiler")));
        }

        let updated = ir.outputs.iter().filter_map(|output| match &output.port {
            Port::Update(name) => Some((name, &ir[output.value].ty)),
            _ => None,
        });
        let mut parameters = IndexMap::new();
        for (name, ty) in ir.parameters().map(|(_, name, ty)| (name, ty)).chain(updated) {
            if !parameters.contains_key(name) {
                parameters
                    .insert(name.clone(), Parameter::new(name, weight(&parameter_key(name))?));
            }
            let stored = &parameters[name].ty;
            if stored != ty {
                return Err(Error::file(
                    path,
                    format!("parameter {name:?} is {ty} here, but {stored} in the weights"),
                ));
            }
        }
        Ok(Graph { ir, parameters })
    }
}

/// An op that has a meaning only within one of the compiler's passes.
fn internal_op(graph: &gradloom_ir::Graph) -> Option<String> {
    graph.nodes.iter().find_map(|node| match &node.op {
        Op::Page { .. } | Op::Pullback(_) => Some(format!("`{}`", node.op.name())),
        Op::Dot(axes) | Op::Composite(Composite::Dense(axes, _)) if !axes.bands.is_empty() => {
            Some(format!("`{}` with bands", node.op.name()))
        }
        op => op.bodies().iter().find_map(|body| internal_op(body)),
    })
}

/// Checks the first line, and gives its stamp. Other keys there are ignored.
fn stamp(header: &str) -> Result<Option<&str>, String> {
    let mut words = header.split_whitespace();
    match (words.next(), words.next()) {
        (Some(FORMAT), Some(version)) if VERSIONS.contains(&version) => {
            Ok(words.find_map(|word| word.strip_prefix(STAMP)?.strip_prefix('=')))
        }
        (Some(FORMAT), Some(other)) => Err(format!(
            "it has format version {other}, and this release reads {}",
            VERSIONS.join(" and ")
        )),
        _ => Err(format!("a saved graph begins with `{FORMAT} 1` or `{FORMAT} 2`")),
    }
}

/// The stamp of the graph that is saved at `path`, if there is one.
fn saved_stamp(path: &Path) -> Option<String> {
    let mut start = Vec::new();
    UnchangedFile::open(path).ok()?.take(HEADER_BYTES).read_to_end(&mut start).ok()?;
    let start = String::from_utf8_lossy(&start);
    let header = start.trim_start_matches('\u{feff}').split(['\r', '\n']).next()?;
    stamp(header).ok()?.map(String::from)
}

pub(super) fn parameter_key(name: &str) -> String {
    format!("parameter/{name}")
}

fn constant_key(id: Id) -> String {
    format!("constant/{}", id.index())
}
