//! Writing ONNX files, a protobuf field at a time.

use gradloom::import::Onnx;
use gradloom::{DType, Tensor};
use prost::encoding::{WireType, encode_key, encode_varint};
use std::path::{Path, PathBuf};

/// The fields of a protobuf message.
#[derive(Clone, Default)]
pub struct Message(Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    pub fn integer(mut self, tag: u32, value: i64) -> Message {
        encode_key(tag, WireType::Varint, &mut self.0);
        encode_varint(value as u64, &mut self.0);
        self
    }

    /// A string, a message, or packed numbers.
    pub fn bytes(mut self, tag: u32, bytes: impl AsRef<[u8]>) -> Message {
        prost::encoding::bytes::encode(tag, &bytes.as_ref().to_vec(), &mut self.0);
        self
    }
}

fn message() -> Message {
    Message::default()
}

fn code(dtype: DType) -> i64 {
    use DType::*;
    let codes = [
        (F32, 1),
        (U8, 2),
        (I8, 3),
        (I32, 6),
        (I64, 7),
        (Bool, 9),
        (F16, 10),
        (F64, 11),
        (U32, 12),
        (BF16, 16),
    ];
    codes.into_iter().find(|code| code.0 == dtype).unwrap().1
}

/// A `TensorProto` without its elements.
pub fn header(name: &str, dtype: DType, shape: &[usize]) -> Message {
    shape
        .iter()
        .fold(message(), |tensor, &length| tensor.integer(1, length as i64))
        .integer(2, code(dtype))
        .bytes(8, name)
}

#[derive(Clone, Copy)]
pub enum Attribute<'a> {
    Float(f32),
    Integer(i64),
    Text(&'a str),
    Integers(&'a [i64]),
    Graph(&'a Model),
    /// In a function, a float that the call gives under this name.
    Reference(&'a str),
}

/// A `ModelProto` under construction.
#[derive(Clone)]
pub struct Model {
    opset: i64,
    graph: Message,
    /// The same nodes, as a function has them.
    nodes: Message,
    functions: Message,
}

impl Model {
    pub fn new(opset: i64) -> Model {
        Model { opset, graph: message(), nodes: message(), functions: message() }
    }

    /// `dims` holds lengths and names, such as `"batch 3"`.
    pub fn input(self, name: &str, dtype: DType, dims: &str) -> Model {
        let dim = |dim: &str| {
            dim.parse().map_or(message().bytes(2, dim), |length| message().integer(1, length))
        };
        let shape =
            dims.split_whitespace().fold(message(), |shape, word| shape.bytes(1, dim(word)));
        let ty = message().bytes(1, message().integer(1, code(dtype)).bytes(2, shape));
        self.with(11, message().bytes(1, name).bytes(2, ty))
    }

    pub fn input_like(self, name: &str, tensor: &Tensor) -> Model {
        self.input(
            name,
            tensor.dtype(),
            &String::from_iter(tensor.shape().iter().map(|length| format!("{length} "))),
        )
    }

    pub fn initializer(self, name: &str, tensor: &Tensor) -> Model {
        self.stored(
            header(name, tensor.dtype(), tensor.shape()).bytes(9, tensor.to_bytes().unwrap()),
        )
    }

    pub fn external(self, name: &str, shape: &[usize], entries: &[(&str, &str)]) -> Model {
        let entry = |tensor: Message, (key, value): &(&str, &str)| {
            tensor.bytes(13, message().bytes(1, key).bytes(2, value))
        };
        self.stored(entries.iter().fold(header(name, DType::F32, shape).integer(14, 1), entry))
    }

    pub fn stored(self, tensor: Message) -> Model {
        self.with(5, tensor)
    }

    /// `call` is such as `"y, z = Op(a, , c)"`, and the operator may have a domain before a dot.
    pub fn node(self, call: &str, attributes: &[(&str, Attribute<'_>)]) -> Model {
        let [outputs, op, inputs, _] =
            Vec::from_iter(call.split(['=', '(', ')']).map(str::trim))[..]
        else {
            panic!("{call}")
        };
        let (domain, op) = op.rsplit_once('.').unwrap_or(("", op));
        let names = |node: Message, tag: u32, list: &str| {
            list.split_terminator(',').fold(node, |node, name| node.bytes(tag, name.trim()))
        };
        let attribute = |node: Message, &(name, value): &(&str, Attribute<'_>)| {
            let mut named = message().bytes(1, name);
            let whole = match value {
                Attribute::Float(float) => {
                    prost::encoding::float::encode(2, &float, &mut named.0);
                    named.integer(20, 1)
                }
                Attribute::Integer(integer) => named.integer(3, integer).integer(20, 2),
                Attribute::Text(text) => named.bytes(4, text).integer(20, 3),
                Attribute::Graph(model) => named.bytes(6, &model.graph).integer(20, 5),
                Attribute::Reference(name) => named.bytes(21, name).integer(20, 1),
                Attribute::Integers(all) => {
                    all.iter().fold(named, |named, &one| named.integer(8, one)).integer(20, 7)
                }
            };
            node.bytes(5, whole)
        };
        let node = names(names(message(), 1, inputs), 2, outputs).bytes(4, op).bytes(7, domain);
        let node = attributes.iter().fold(node, attribute);
        Model { nodes: self.nodes.bytes(7, &node), graph: self.graph.bytes(1, node), ..self }
    }

    /// With the nodes of `body` as a function of the domain `own`. `head` is such as `"y = F(a, b)"`.
    pub fn function(self, head: &str, body: &Model) -> Model {
        let parts = Vec::from_iter(head.split(['=', '(', ')']).map(str::trim));
        let named = body.nodes.clone().bytes(1, parts[1]).bytes(10, "own").bytes(5, parts[0]);
        let function = parts[2].split(',').fold(named, |own, input| own.bytes(4, input.trim()));
        Model { functions: self.functions.bytes(25, function), ..self }
    }

    pub fn output(self, name: &str) -> Model {
        self.with(12, message().bytes(1, name))
    }

    fn with(self, tag: u32, field: Message) -> Model {
        Model { graph: self.graph.bytes(tag, field), ..self }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let model = self.functions.clone().integer(1, 10).bytes(7, &self.graph);
        model.bytes(8, message().integer(2, self.opset)).0
    }

    pub fn write(&self, folder: &Path) -> PathBuf {
        let path = folder.join("model.onnx");
        std::fs::write(&path, self.to_bytes()).unwrap();
        path
    }

    pub fn open(&self) -> gradloom::Result<Onnx> {
        Onnx::open(self.write(tempfile::tempdir().unwrap().path()))
    }
}
