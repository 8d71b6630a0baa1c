//! The probes of f16, and of the matrix units that multiply it.

use super::{Assumption, INPUT, OUTPUT, Probe, kernel, scrambled};
use crate::Target;
use crate::families::halves::{multiply_add, pairs, row_stride, split};
use crate::shader::{BOOL, Index, Kind, Role, Shader, Ty, VEC4, quad_of};
use crate::work::MatrixUnits;

/// The bits of an f16 and of its double: zeros, subnormals, normal numbers, infinities and a NaN.
const DOUBLINGS: [[u16; 2]; 10] = [
    [0x0000, 0x0000],
    [0x8000, 0x8000],
    [0x0001, 0x0002],
    [0x83ff, 0x87fe],
    [0x3c01, 0x4001],
    [0xb555, 0xb955],
    [0x77ff, 0x7bff],
    [0x7c00, 0x7c00],
    [0xfc00, 0xfc00],
    [F16_NAN, F16_NAN],
];
const F16_NAN: u16 = 0x7e00;
const F16_INFINITY: u16 = 0x7c00;

/// One takes a branch that the other does not.
const SUBGROUPS: usize = 2;
/// The unit of the low halves of A. They are subnormal f16s, as a kernel's often are, and the sums
/// still fit in f32's 24 bits, so that no rounding is involved.
const LOW_UNIT: f32 = 1.0 / 65_536.0;

impl Probe {
    /// The probe of f16, if the target has that. Neighbouring threads store the halves of a word.
    pub fn of_f16(target: &Target) -> Option<Probe> {
        let kernel = target.f16.then(|| {
            kernel("f16", DOUBLINGS.len(), target, |shader, thread| {
                let [input, output] = [INPUT, OUTPUT].map(|slot| shader.storage(slot, Kind::F16));
                // Without the guard, a driver might never leave f16.
                let wide = input.load(thread).convert(Kind::F32).opaque();
                output.store(thread, (wide * shader.float(2.0)).convert(Kind::F16));
            })
        })?;
        let word = |pair: &[[u16; 2]]| u32::from(pair[0][0]) | u32::from(pair[1][0]) << 16;
        Some(Probe {
            kernel,
            input: DOUBLINGS.chunks(2).map(word).collect(),
            output_words: DOUBLINGS.len() / 2,
            assumptions: &[Assumption::F16],
            judge: Box::new(|_, output| judge_doublings(output)),
        })
    }

    /// The probe of matrix units, if the target has them.
    ///
    /// A is split into halves, and B needs only one. The first subgroup computes `A * B`. The
    /// second adds `A * transpose(B)`, in a branch that one of its threads votes for.
    pub fn of_matrices(target: &Target) -> Option<Probe> {
        let units = MatrixUnits { side: target.matrix?, subgroup: target.subgroup? };
        let side = units.side;
        let area = side * side;
        let digit = |at: usize, base: u32| (scrambled(at) % base) as f32;
        let a = (0..area).map(|at| 1.0 + digit(at, 3) + digit(area + at, 4) * LOW_UNIT);
        let b = (0..area).map(|at| digit(2 * area + at, 3) - 1.0);
        let operands = Vec::from_iter(a.chain(b));
        Some(Probe {
            kernel: kernel("matrix units", SUBGROUPS * units.subgroup, target, |shader, thread| {
                multiply(shader, thread, units)
            }),
            input: operands.iter().map(|value| value.to_bits()).collect(),
            output_words: SUBGROUPS * area,
            assumptions: &[Assumption::Matrices],
            judge: Box::new(move |_, output| judge_products(&operands, side, output)),
        })
    }
}

fn judge_doublings(output: &[u32]) -> Result<(), String> {
    let halves = output.iter().flat_map(|&word| [word as u16, (word >> 16) as u16]);
    let canonical = |bits: u16| if bits & 0x7fff > F16_INFINITY { F16_NAN } else { bits };
    match halves.zip(DOUBLINGS).find(|&(got, [_, wanted])| canonical(got) != wanted) {
        Some((got, [bits, wanted])) => {
            Err(format!("twice {bits:#06x} gave {got:#06x}, not {wanted:#06x}"))
        }
        None => Ok(()),
    }
}

fn multiply<'s>(shader: &'s Shader, thread: Index<'s>, units: MatrixUnits) {
    let MatrixUnits { side, subgroup } = units;
    let [input, output] = [INPUT, OUTPUT].map(|slot| shader.storage(slot, Kind::F32));
    let row_quads = side / 4;
    let quads = side * row_quads;
    // Gives each quad of a matrix to one of the subgroup's threads.
    let for_each_quad = |visit: &dyn Fn(Index<'s>)| {
        for first in (0..quads).step_by(subgroup) {
            let place = (thread % subgroup + first).clamped(quads);
            shader.when(place.inside, || visit(place.at));
        }
    };

    shader.comment("Store A's halves and B side by side in workgroup memory.");
    let stride = row_stride(row_quads, 3);
    let operands = shader.shared("operands", Kind::F16.wide(4), side * stride);
    shader.when((thread / subgroup).is_zero(), || {
        for_each_quad(&|quad| {
            let load = |first| quad_of(|lane| input.load((quad + first) * 4 + lane));
            let halves = [split(load(0), 2), split(load(quads), 1)].concat();
            let at = quad / row_quads * stride + quad % row_quads;
            for (number, half) in halves.into_iter().enumerate() {
                operands.store(at + number * row_quads, half);
            }
        })
    });
    shader.barrier();

    shader.comment("Multiply.");
    let sum = shader.var("sum", shader.construct(Ty::Matrix(Kind::F32, side, Role::C), &[]));
    let add_product = |is_b_by_rows| {
        let fragment = |role, number: usize, is_by_rows| {
            let (ty, at) = (Ty::Matrix(Kind::F16, side, role), shader.index(number * row_quads));
            operands.read_matrix("fragment", ty, at, stride, is_by_rows)
        };
        let a = [0, 1].map(|half| fragment(Role::A, half, true));
        let b = [fragment(Role::B, 2, is_b_by_rows)];
        sum.update(|sum| pairs(&a, &b).into_iter().fold(sum, multiply_add));
    };
    add_product(true);
    let votes = thread.val().is((SUBGROUPS * subgroup - 1) as i32);
    let any = shader.define("any", shader.intrinsic("subgroupAny", BOOL, &[votes]));
    shader.when(any, || add_product(false));

    shader.comment("Pass each subgroup's result through workgroup memory.");
    let results = shader.shared("results", VEC4, SUBGROUPS * quads);
    let start = thread / subgroup * quads;
    results.store_matrix(start, row_quads, sum.get());
    shader.subgroup_barrier();
    for_each_quad(&|quad| output.store(start + quad, results.read("sums", start + quad)));
}

fn judge_products(operands: &[f32], side: usize, output: &[u32]) -> Result<(), String> {
    let (a, b) = operands.split_at(side * side);
    for (at, &word) in output.iter().enumerate() {
        let (subgroup, row, column) = (at / (side * side), at / side % side, at % side);
        let right = |k: usize| b[k * side + column] + subgroup as f32 * b[column * side + k];
        let wanted: f32 = (0..side).map(|k| a[row * side + k] * right(k)).sum();
        let got = f32::from_bits(word);
        if got != wanted {
            return Err(format!("element ({row}, {column}) of a product was {got}, not {wanted}"));
        }
    }
    Ok(())
}
