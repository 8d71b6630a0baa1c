//! Products with transposed factors, and with weights of a few bits.

use super::super::{Node, Outcome, axes_from, scaled};
use crate::DType::{I32, U8};
use crate::Value;
use crate::trace::require;

pub fn fused<'t>(n: &Node<'_, 't>, a: Value<'t>, b: Value<'t>) -> Outcome<Value<'t>> {
    let factor = |mut x: Value<'t>, letter: char| {
        if n.or(&format!("transBatch{letter}"), false)? {
            require!(x.rank() >= 3, "transBatch{letter} needs three axes");
            // The first axis becomes the matrix's rows.
            let mut order = axes_from(x, 1);
            order.insert(order.len() - 1, 0);
            x = x.permute(order);
        }
        let transposes = n.or(&format!("trans{letter}"), false)? && x.rank() > 1;
        Ok(if transposes { x.transpose(-2, -1) } else { x })
    };
    Ok(scaled(factor(a, 'A')?.matmul(factor(b, 'B')?), n.or("alpha", 1.0)?))
}

pub fn check_blocks(bits: usize, block: usize) -> Outcome<()> {
    require!([2, 4, 8].contains(&bits), "weights of {bits} bits are not supported");
    require!(block >= 16 && block.is_power_of_two(), "a block of {block} is not supported");
    Ok(())
}

/// `MatMulNBits`, with weights that could not be [packed](crate::import::onnx::packing). Each
/// output has a row of them, in blocks that share a scale and a zero point.
pub fn blockwise<'t>(
    n: &Node<'_, 't>,
    x: Value<'t>,
    bytes: Value<'t>,
    scales: Value<'t>,
) -> Outcome<Value<'t>> {
    let (inputs, outputs): (usize, usize) = (n.required("K")?, n.required("N")?);
    let (bits, block): (usize, usize) = (n.or("bits", 4)?, n.required("block_size")?);
    check_blocks(bits, block)?;
    require!(n.optional(4).is_none(), "g_idx is not supported");
    require!(n.or("weight_prepacked", 0i64)? == 0, "prepacked weights are not supported");
    require!(bytes.dtype() == U8, "the weights must be packed in u8");
    require!(x.dim(-1) == inputs, "the input's last axis is not K, {inputs}");
    let blocks = inputs.div_ceil(block);
    let depth = blocks * block;
    let bytes = bytes.reshape([outputs, depth * bits / 8]);
    let scales = scales.reshape([outputs, blocks]);
    let zeros = match n.optional(3) {
        None => n.t.full(U8, [outputs, blocks], 1i64 << (bits - 1)),
        Some(packed) if packed.dtype() == U8 => {
            unpacked(packed.reshape([outputs, (blocks * bits).div_ceil(8)]), bits)
                .slice(1, ..blocks)
        }
        Some(floats) => floats.reshape([outputs, blocks]),
    };
    let wide = x.dtype().accumulator();
    let [scales, zeros] = [scales, zeros].map(|rows| rows.cast(wide).repeat(1, block));
    let weights = (unpacked(bytes, bits).cast(wide) - zeros) * scales;
    let y = x.linear(weights.slice(1, ..inputs).cast(x.dtype()));
    Ok(n.optional(5).map_or(y, |bias| y + bias))
}

/// The numbers of so many `bits` in each row of `bytes`. The first is in the lowest bits.
fn unpacked(bytes: Value<'_>, bits: usize) -> Value<'_> {
    let shifts = bytes.tracer().arange(8 / bits) * bits as i64;
    ((bytes.cast(I32).unsqueeze(2) >> shifts) & ((1i64 << bits) - 1)).flatten(1).cast(U8)
}
