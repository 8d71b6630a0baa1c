// A float's bits as a 64-bit integer, in units that give 40 bits to a float with the biased
// exponent `greatest`, which is at least its own. If that is the exponent of infinities, the result
// only counts them: positive ones in the low half of its low word, negative ones in the high half,
// and a NaN in both.
fn to_fixed(bits: u32, greatest: u32) -> vec2<u32> {
    let exponent = (bits >> 23u) & 0xffu;
    let fraction = bits & 0x7fffffu;
    let is_negative = bits >= 0x80000000u;
    if greatest == 0xffu {
        let counts = select(select(0x1u, 0x10000u, is_negative), 0x10001u, fraction != 0u);
        return vec2(select(0u, counts, exponent == 0xffu), 0u);
    }
    let significand = select(fraction | 0x800000u, 0u, exponent == 0u);
    let shift = min(greatest - exponent, 47u);
    let kept = significand >> (max(shift, 16u) - 16u);
    let lift = 16u - min(shift, 16u);
    let size = vec2(kept << lift, (kept >> 16u) >> (16u - lift));
    return select(size, long_negate(size), is_negative);
}

// A sum of such integers, as a float.
fn from_fixed(sum: vec2<u32>, greatest: u32) -> f32 {
    if greatest == 0xffu {
        let infinity = select(0xff800000u, 0x7f800000u, sum.x <= 0xffffu);
        let has_both = sum.x > 0xffffu && (sum.x & 0xffffu) != 0u;
        return bitcast<f32>(select(infinity, 0x7fc00000u, has_both));
    }
    // With the low word as a signed one, a small negative sum does not come from cancellation.
    let high = f32(bitcast<i32>(sum.y + (sum.x >> 31u)));
    let scaled = fma(high, 0x1p-7f, f32(bitcast<i32>(sum.x)) * 0x1p-39f);
    // The powers of two must stay apart, as their product may underflow.
    return settled(scaled) * bitcast<f32>(greatest << 23u);
}
