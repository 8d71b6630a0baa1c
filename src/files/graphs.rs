//! Saved graphs: the text form under a line with its version, and the weights in a safetensors file beside it.

use super::{Staged, TensorFile, read_text, tensors};
use crate::{Error, Graph, Parameter, Result, Tensor};
use gradloom_ir::{Id, Op, Port, text};
use indexmap::IndexMap;
use std::cell::OnceCell;
use std::path::{Path, PathBuf};

const FORMAT: &str = "gradloom";
const VERSION: &str = "1";
/// The last line. Without it, a file that has lost some outputs would load as another graph.
const END: &str = "end";

impl Graph {
    /// Writes the graph's text to `path`, and its constants and its parameters' present values to
    /// `path` with `.safetensors` added. Neither file is replaced until both are complete.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let mut weights = self.weights()?;
        for (id, node) in self.ir.iter() {
            if let Op::Constant(array) = &node.op {
                weights.push((constant_key(id), Tensor::host(array.clone())));
            }
        }
        let text = Staged::new(path, format!("{FORMAT} {VERSION}\n{:#}{END}\n", self.ir).as_bytes())?;
        if !weights.is_empty() {
            tensors::stage(&weights_path(path), weights.iter().map(|(key, tensor)| (&**key, tensor)), &[])?.commit()?;
        }
        text.commit()
    }

    /// For Gradloom's own commands: the parameters' present values, under the names that they are saved by.
    #[doc(hidden)]
    pub fn weights(&self) -> Result<Vec<(String, Tensor)>> {
        let keys = self.parameters().map(|parameter| parameter_key(parameter.name()));
        Ok(keys.zip(Parameter::snapshot(self.parameters())?).collect())
    }

    /// For Gradloom's own commands: the files of the graph that is saved at `path`.
    #[doc(hidden)]
    pub fn files(path: &Path) -> [PathBuf; 2] {
        [path.into(), weights_path(path)]
    }

    /// Reads a graph that [`Graph::save`] wrote. Its parameters are new ones, with the saved values.
    pub fn load(path: impl AsRef<Path>) -> Result<Graph> {
        let path = path.as_ref();
        let text = read_text(path)?;
        let header = text.lines().next().unwrap_or_default();
        match header.split_whitespace().collect::<Vec<_>>()[..] {
            [FORMAT, VERSION] => {}
            [FORMAT, other] => {
                return Err(Error::file(
                    path,
                    format!("it has format version {other}, and this release reads {VERSION}"),
                ));
            }
            _ => return Err(Error::file(path, format!("a saved graph begins with `{FORMAT} {VERSION}`"))),
        }
        // What is left of the first line keeps the line numbers in messages right.
        let Some((body, END)) = text[header.len()..].trim_end().rsplit_once('\n') else {
            return Err(Error::file(path, format!("it is cut short: a saved graph ends with the line `{END}`")));
        };
        let file = OnceCell::new();
        let weight = |key: &str| {
            file.get_or_init(|| TensorFile::open(&weights_path(path))).as_ref().map_err(Error::clone)?.get(key)
        };
        let constant =
            |id: Id| weight(&constant_key(id)).and_then(|tensor| tensor.array()).map_err(|error| error.to_string());
        let ir = text::parse(body, constant).map_err(|cause| Error::file(path, cause))?;
        if let Some(node) = ir.nodes.iter().find(|node| matches!(node.op, Op::Page { .. } | Op::Pullback(_))) {
            return Err(Error::file(path, format!("`{}` is internal to the compiler", node.op.name())));
        }

        let updated = ir.outputs.iter().filter_map(|output| match &output.port {
            Port::Update(name) => Some((name, &ir[output.value].ty)),
            Port::Result(_) => None,
        });
        let mut parameters = IndexMap::new();
        for (name, ty) in ir.parameters().map(|(_, name, ty)| (name, ty)).chain(updated) {
            if !parameters.contains_key(name) {
                parameters.insert(name.clone(), Parameter::new(name, weight(&parameter_key(name))?));
            }
            let stored = &parameters[name].ty;
            if stored != ty {
                return Err(Error::file(path, format!("parameter {name:?} is {ty} here, but {stored} in the weights")));
            }
        }
        Ok(Graph { ir, parameters })
    }
}

fn weights_path(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".safetensors");
    name.into()
}

pub(super) fn parameter_key(name: &str) -> String {
    format!("parameter/{name}")
}

fn constant_key(id: Id) -> String {
    format!("constant/{}", id.index())
}
