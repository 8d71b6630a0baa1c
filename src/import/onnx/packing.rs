//! Repacking quantised weights for the quantised product, once, as a model is read.
//!
//! It takes the weights of `MatMulNBits`, and the matrices of four bits under `DequantizeLinear`.
//! Such a step then reads the parts of a [`Format`], and so does a `MatMul` with what it
//! dequantises. Whatever does not fit is left as it is, for its operator to decode or to refuse.

use super::proto;
use super::steps::Step;
use crate::DType::{I8, U8};
use gradloom_ir::{Array, Format, Offset, Scalar, Type};
use indexmap::IndexMap;
use rayon::prelude::*;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

/// How a step's weights are packed.
#[derive(Clone, Copy)]
pub struct Packed {
    pub format: Format,
    /// The matrix's own rows, which may not fill the last block.
    pub depth: usize,
}

/// The words, the scales and the zeros of a matrix.
type Parts = [Array; 3];

/// Changes `steps` and their `initializers`, of which the `narrow` ones have four bits. It gives
/// the names of those that it adds.
pub fn pack(
    graph: &proto::Graph,
    steps: &mut [Step],
    initializers: &mut IndexMap<String, Array>,
    narrow: &HashSet<String>,
) -> HashSet<String> {
    // A run may give another value for an initializer that is also an input.
    let inputs = HashSet::<&String>::from_iter(graph.input.iter().map(|input| &input.name));
    let repack = |step: &Step| {
        super::ops::check_signature(&step.node).ok()?;
        let stored = Stored { node: &step.node, initializers, inputs: &inputs };
        match &*step.node.op_type {
            "MatMulNBits" => stored.blockwise(),
            "DequantizeLinear" if narrow.contains(step.node.input.first()?) => stored.nibbles(),
            _ => None,
        }
    };
    let mut repacked: Vec<_> = steps.par_iter().map(repack).collect();
    spare_tied(graph, steps, &mut repacked);

    let (mut added, mut replaced) = (HashSet::new(), HashSet::new());
    let mut by_sources: HashMap<Vec<String>, [String; 3]> = HashMap::new();
    let mut dequantised: HashMap<String, (Packed, [String; 3])> = HashMap::new();
    for (position, (step, repacked)) in steps.iter_mut().zip(repacked).enumerate() {
        let stored = sources(&step.node);
        let proto::Node { op_type, input, output, attribute, .. } = &mut step.node;
        if let Some((packed, parts)) = repacked {
            // Steps that read the same weights in the same way share their parts.
            let are_these = |names: &&[String; 3]| {
                names.iter().zip(&parts).all(|(name, part)| initializers[name] == *part)
            };
            let earlier = by_sources.get(&input[stored.clone()]).filter(are_these).cloned();
            let name = |part| format!("{}#{position}.{part}", input[stored.start]);
            let names = earlier.unwrap_or_else(|| ["words", "scales", "zeros"].map(name));
            by_sources.insert(input[stored.clone()].into(), names.clone());
            initializers.extend(names.clone().into_iter().zip(parts));
            added.extend(names.clone());
            replaced.extend(input.splice(stored, names.clone()));
            step.packed = Some(packed);
            if op_type == "DequantizeLinear" {
                dequantised.extend(output.first().map(|name| (name.clone(), (packed, names))));
            }
        } else if let ("MatMul", [_, weights], []) = (&**op_type, &input[..], &attribute[..])
            && let Some((packed, names)) = dequantised.get(weights)
        {
            input.splice(1.., names.clone());
            step.packed = Some(*packed);
        }
    }
    initializers.retain(|name, _| !replaced.contains(name));
    added
}

/// The positions of the weights, the scales and any zero points among the inputs of a packed step.
fn sources(node: &proto::Node) -> Range<usize> {
    let first = usize::from(node.op_type == "MatMulNBits");
    first..node.input.len().min(first + 3)
}

/// Leaves a step unpacked if anything else reads one of its initializers as it is stored. A packed
/// copy would no longer be tied to that one, so a gradient would lack its share.
fn spare_tied(graph: &proto::Graph, steps: &[Step], repacked: &mut [Option<(Packed, Parts)>]) {
    loop {
        let mut read = HashSet::<&String>::from_iter(graph.output.iter().map(|own| &own.name));
        for (step, repacked) in steps.iter().zip(&*repacked) {
            let packed = if repacked.is_some() { sources(&step.node) } else { 0..0 };
            let others = step.node.input.iter().enumerate().filter(|(at, _)| !packed.contains(at));
            read.extend(others.map(|(_, name)| name).filter(|name| !name.is_empty()));
        }
        let mut has_spared = false;
        for (Step { node, .. }, repacked) in steps.iter().zip(&mut *repacked) {
            let is_tied =
                |_: &mut _| node.input[sources(node)].iter().any(|own| read.contains(own));
            has_spared |= repacked.take_if(is_tied).is_some();
        }
        if !has_spared {
            return;
        }
    }
}

/// What is known of a node before any run.
struct Stored<'a> {
    node: &'a proto::Node,
    initializers: &'a IndexMap<String, Array>,
    inputs: &'a HashSet<&'a String>,
}

impl Stored<'_> {
    fn name(&self, position: usize) -> Option<&String> {
        self.node.input.get(position).filter(|name| !name.is_empty())
    }

    fn input(&self, position: usize) -> Option<&Array> {
        self.initializers.get(self.name(position).filter(|name| !self.inputs.contains(name))?)
    }

    /// The input, which is `Some(None)` if the node has none there.
    fn optional(&self, position: usize) -> Option<Option<&Array>> {
        self.name(position).map_or(Some(None), |_| self.input(position).map(Some))
    }

    fn number(&self, name: &str, default: i64) -> i64 {
        self.node.attribute.iter().find(|own| own.name == name).map_or(default, |own| own.i)
    }

    fn count(&self, name: &str, default: i64) -> Option<usize> {
        super::node::count(self.number(name, default)).ok()
    }

    /// `MatMulNBits` has each column's codes in turn, and likewise its scales and its zero points.
    fn blockwise(&self) -> Option<(Packed, Parts)> {
        let (depth, columns) = (self.count("K", -1)?, self.count("N", -1)?);
        let (bits, group) = (self.count("bits", 4)?, self.count("block_size", 0)?);
        let (bytes, scales, zeros) = (self.input(1)?, self.input(2)?, self.optional(3)?);
        super::ops::check_blocks(bits, group).ok()?;
        let groups = depth.div_ceil(group);
        let has_rows = |array: &Array, fields: usize| {
            let length = columns.checked_mul((fields * bits).div_ceil(8));
            array.ty().dtype == U8 && Some(array.ty().elements()) == length
        };
        let fits = has_rows(bytes, groups * group)
            && zeros.is_none_or(|zeros| has_rows(zeros, groups))
            && scales.ty().dtype.is_float()
            && scales.ty().elements() == columns * groups;
        let is_plain = self.name(4).is_none() && self.number("weight_prepacked", 0) == 0;
        if !fits || !is_plain || bytes.ty().elements() == 0 {
            return None;
        }

        let format = Format::new(bits, group, Offset::Zero);
        let field = |array: &Array, column: usize, number: usize| {
            let (bytes, bit) = (array.view::<u8>(), number * bits);
            (bytes[bytes.len() / columns * column + bit / 8] >> (bit % 8)) & (u8::MAX >> (8 - bits))
        };
        let words = format.pack([depth, columns], |column, codes| {
            (codes.iter_mut().zip(0..)).for_each(|(code, row)| *code = field(bytes, column, row));
        });
        let shape = [groups, columns];
        let scales =
            matrix(scales.ty().dtype, shape, |row, column| scales.get(column * groups + row));
        let zeros = matrix(U8, shape, |row, column| {
            Scalar::integer(U8, zeros.map_or(format.centre(), |own| field(own, column, row)).into())
        });
        Some((Packed { format, depth }, [words, scales, zeros]))
    }

    /// `DequantizeLinear` has a scale for the matrix, for each column, or for each block of a
    /// column.
    fn nibbles(&self) -> Option<(Packed, Parts)> {
        const BITS: usize = 4;
        let (numbers, scales, zeros) = (self.input(0)?, self.input(1)?, self.optional(2)?);
        let [depth @ (1..), columns @ (1..)] = numbers.ty().shape[..] else { return None };
        let block = self.count("block_size", 0)?;
        let group = match (&scales.ty().shape[..], self.number("axis", 1)) {
            _ if scales.ty().elements() == 1 => depth.next_multiple_of(Format::LEAST_BLOCK),
            (&[length], 1 | -1) if block == 0 && length == columns => {
                depth.next_multiple_of(Format::LEAST_BLOCK)
            }
            (shape, 0 | -2) if block > 0 && shape == [depth.div_ceil(block), columns] => block,
            _ => return None,
        };
        let like_scales = Type::new(numbers.ty().dtype, &scales.ty().shape);
        if !scales.ty().dtype.is_float() || zeros.is_some_and(|zeros| *zeros.ty() != like_scales) {
            return None;
        }

        let format = Format::new(BITS, group, Offset::Zero);
        let bias = if numbers.ty().dtype == I8 { format.centre() } else { 0 };
        let unsigned = |array: &Array, at: usize| array.view::<u8>()[at].wrapping_add(bias);
        let words = format.pack([depth, columns], |column, codes| {
            for (row, code) in codes.iter_mut().enumerate() {
                *code = unsigned(numbers, row * columns + column);
            }
        });
        // Rows that complete the last block may start another group.
        let shape = [format.depth(words.ty().shape[0]).div_ceil(group), columns];
        // The remainder repeats a matrix's one scale, and gives that other group any scale at all.
        let at = |row: usize, column: usize| (row * columns + column) % like_scales.elements();
        let scales = matrix(scales.ty().dtype, shape, |row, column| scales.get(at(row, column)));
        let zeros = matrix(U8, shape, |row, column| {
            Scalar::integer(U8, zeros.map_or(bias, |own| unsigned(own, at(row, column))).into())
        });
        Some((Packed { format, depth }, [words, scales, zeros]))
    }
}

fn matrix(
    dtype: crate::DType,
    [rows, columns]: [usize; 2],
    element: impl Fn(usize, usize) -> Scalar,
) -> Array {
    let elements = (0..rows * columns).map(|at| element(at / columns, at % columns));
    Array::from_scalars(Type::new(dtype, &[rows, columns]), elements)
}
