//! A shader that a user wrote: checking it against its op, and dispatching it.
//!
//! It binds whole, dense tensors. So an operand that is a view, or has fused work, is first written to
//! scratch memory.

use super::places::{lanes, width};
use crate::work::Work;
use crate::{Binding, Effort, Kernel, Refusal, Slot, Target};
use gradloom_ir::{Composite, DType, Id, Op, OwnShader, Type};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use naga::{
    AddressSpace, ArraySize, Expression, Module, Scalar, ShaderStage, StorageAccess, TypeInner,
};

/// The workgroups that WebGPU allows along one axis of a grid.
const MOST_WORKGROUPS: u32 = 65_535;
/// The threads that WebGPU, and most drivers, allow along a workgroup's third axis.
const MOST_THREADS_ALONG_Z: usize = 64;

/// Checks that `shader` is valid on some GPU, and binds `tensors`: the operands and then the result.
/// An error points into the source, which it calls `name`.
pub fn check_own(name: &str, shader: &OwnShader, tensors: &[Type]) -> Result<(), String> {
    let source = &shader.source;
    let module = naga::front::wgsl::parse_str(source)
        .map_err(|error| error.emit_to_string_with_path(source, name))?;
    Validator::new(ValidationFlags::all(), Target::MATRIX16.capabilities())
        .validate(&module)
        .map_err(|error| error.emit_to_string_with_path(source, name))?;
    let fault_at = |span: naga::Span, fault: String| {
        let naga::SourceLocation { line_number, line_position, .. } = span.location(source);
        format!("{name}:{line_number}:{line_position}: {fault}")
    };

    if main(&module).is_none() {
        return Err(format!("{name} has no `@compute` function called `main`"));
    }
    if !module.overrides.is_empty() {
        return Err(format!("{name} has an `override`, which nothing would set; use `constant`"));
    }
    let has_work = tensors.last().is_some_and(|result| result.elements() > 0);
    if has_work && shader.workgroups.iter().any(|count| !(1..=MOST_WORKGROUPS).contains(count)) {
        return Err(format!("each axis of its grid needs 1 to {MOST_WORKGROUPS} workgroups"));
    }
    let functions = module.functions.iter().map(|(_, function)| function);
    for function in functions.chain(module.entry_points.iter().map(|entry| &entry.function)) {
        let is_length = |(_, own): &(_, &Expression)| matches!(own, Expression::ArrayLength(_));
        if let Some((length, _)) = function.expressions.iter().find(is_length) {
            let fault = "a buffer may be longer than its tensor, so give the length by `constant`";
            return Err(fault_at(function.expressions.get_span(length), fault.into()));
        }
    }

    let mut is_bound = vec![false; tensors.len()];
    for (handle, variable) in module.global_variables.iter() {
        let Some(binding) = &variable.binding else { continue };
        let fault = |fault| fault_at(module.global_variables.get_span(handle), fault);
        let number = binding.binding as usize;
        let Some(ty) = tensors.get(number).filter(|_| binding.group == 0) else {
            let last = tensors.len() - 1;
            return Err(fault(format!("the op has only bindings 0 to {last}, in group 0")));
        };
        let (role, mode, access) = match number + 1 == tensors.len() {
            true => ("the result", "read_write", StorageAccess::LOAD | StorageAccess::STORE),
            false => ("an operand", "read", StorageAccess::LOAD),
        };
        let (scalar, element) = element_of(ty.dtype);
        let holds =
            scalar_in(&module, variable.ty).is_some_and(|own| own == scalar || own == Scalar::U32);
        if variable.space != (AddressSpace::Storage { access }) || !holds {
            return Err(fault(format!(
                "binding {number} is {role}, {ty}, so it must be a `var<storage, {mode}>` of \
                 `array<{element}>`"
            )));
        }
        is_bound[number] = true;
    }
    match is_bound.iter().position(|is_bound| !is_bound) {
        Some(number) => Err(format!("{name} lacks binding {number}, for {}", tensors[number])),
        None => Ok(()),
    }
}

fn main(module: &Module) -> Option<&naga::EntryPoint> {
    module
        .entry_points
        .iter()
        .find(|entry| entry.name == "main" && entry.stage == ShaderStage::Compute)
}

/// What WGSL holds a dtype in. Any dtype can be read as words.
fn element_of(dtype: DType) -> (Scalar, &'static str) {
    match dtype {
        DType::F32 => (Scalar::F32, "f32"),
        DType::F16 => (Scalar::F16, "f16"),
        DType::I32 => (Scalar::I32, "i32"),
        _ => (Scalar::U32, "u32"),
    }
}

/// The scalar in an array of no fixed length, whose elements have no gaps between them.
fn scalar_in(module: &Module, ty: naga::Handle<naga::Type>) -> Option<Scalar> {
    let TypeInner::Array { base, size: ArraySize::Dynamic, .. } = module.types[ty].inner else {
        return None;
    };
    match module.types[base].inner {
        TypeInner::Scalar(scalar) | TypeInner::Atomic(scalar) => Some(scalar),
        TypeInner::Vector { size, scalar } if size != naga::VectorSize::Tri => Some(scalar),
        _ => None,
    }
}

/// Why `target` cannot run a shader that has passed [`check_own`], or `None` if it can.
pub fn objection_to_own(shader: &OwnShader, operands: usize, target: &Target) -> Option<String> {
    let module = naga::front::wgsl::parse_str(&shader.source).ok()?;
    let capabilities: Capabilities = target.capabilities();
    if let Err(error) = Validator::new(ValidationFlags::all(), capabilities).validate(&module) {
        let causes =
            std::iter::successors(Some(&error as &dyn std::error::Error), |own| own.source());
        return Some(format!("it needs what this GPU lacks: {}", causes.last()?));
    }
    let shared =
        module.global_variables.iter().filter(|(_, own)| own.space == AddressSpace::WorkGroup);
    let bytes = shared.map(|(_, own)| module.types[own.ty].inner.size(module.to_ctx()) as usize);
    let [x, y, z] = main(&module)?.workgroup_size.map(|side| side as usize);
    let needs = [
        (x * y * z, target.threads, "threads in a workgroup"),
        (z, MOST_THREADS_ALONG_Z, "threads along z"),
        (bytes.sum(), target.workgroup_bytes, "bytes of workgroup memory"),
        (operands + 1, target.region_buffers(), "buffers"),
    ];
    let (needed, most, what) = needs.into_iter().find(|(needed, most, _)| needed > most)?;
    Some(format!("it needs {needed} {what}, and this GPU has {most}"))
}

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let (_, node) = work.anchor()?;
    let found = match &node.op {
        Op::Composite(Composite::Defined(op)) => {
            op.shader.as_ref().map(|shader| (&op.name, shader))
        }
        _ => None,
    };
    let Some((name, shader)) = found else {
        return Err(Refusal::Unsupported("the region has no shader of its own".into()));
    };
    let read = |&operand| Ok(Binding { slot: buffer_of(work, operand)?, writes: false });
    let mut bindings = node.args.iter().map(read).collect::<Result<Vec<_>, Refusal>>()?;
    bindings.push(Binding { slot: Slot::Output(0), writes: true });
    let [x, y] = shader.workgroups;
    work.push(Kernel {
        name: "own",
        wgsl: format!("// own: {name:?}, in {x}x{y} workgroups.\n\n{}", shader.source),
        is_generated: false,
        bindings,
        sizes: Vec::new(),
        grid: shader.workgroups,
        part_width: None,
        effort: Effort::default(),
        pattern: None,
    });
    Ok(())
}

/// A buffer that holds a node's elements in order.
fn buffer_of(work: &Work<'_>, id: Id) -> Result<Slot, Refusal> {
    let node = &work.graph[id];
    match node.op {
        Op::Input(..) => return Ok(Slot::Input(id.index())),
        Op::Reshape(_) => return buffer_of(work, node.args[0]),
        _ => {}
    }
    let (dtype, count) = (node.ty.dtype, node.ty.elements());
    let slot = work.scratch(dtype, count)?;
    let summary = format!("{} for a shader of the user's", node.ty);
    work.kernel_for_each("operand", summary, count.div_ceil(width(count)), |values, item| {
        let places = lanes(item, width(count), count);
        let elements = Vec::from_iter(places.iter().map(|place| values.value(id, place.at)));
        values.store(slot, dtype, &places, &elements);
    })?;
    Ok(slot)
}
