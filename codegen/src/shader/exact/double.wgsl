// Software f64. A double is its low and high words. Doubles here come from a few operations on
// f32s, or from sums of them, so none is subnormal and none overflows.

// The high word of an infinity.
const INFINITE_DOUBLE = 0x7ff00000u;

// The biases of f64's and f32's exponents differ by 896.
const DOUBLE_REBIAS = 1023 - 127;

fn double_from_single(a: u32) -> vec2<u32> {
    let fraction = significand_of(a) - NORMAL_WORD;
    let finite = vec2(fraction << 29u,
        (u32(exponent_of(a) + DOUBLE_REBIAS) << 20u) | (fraction >> 3u));
    let special = select(INFINITE_DOUBLE | u32(size_of(a) > INFINITE_WORD), 0u, size_of(a) == 0u);
    return select(finite, vec2(0u, special), is_special(a)) | vec2(0u, a & SIGN_BIT);
}

fn double_exponent(d: vec2<u32>) -> i32 {
    return i32(size_of(d.y) >> 20u);
}

// The 53 significant bits, with the first at bit 62, which leaves room for a carry.
fn double_significand(d: vec2<u32>) -> vec2<u32> {
    return vec2(d.x << 10u, 0x40000000u | ((d.y << 12u) >> 2u) | (d.x >> 22u));
}

// The first 32 significant bits, the last of them sticky.
fn double_leading_bits(d: vec2<u32>) -> u32 {
    return SIGN_BIT | (d.y << 11u) | sticky_shift(d.x, 21u);
}

// The word with the sign of `d` and this size, unless `d` is a NaN.
fn double_narrowed(d: vec2<u32>, size: u32) -> u32 {
    return select((d.y & SIGN_BIT) | size, NAN_WORD, size_of(d.y) > INFINITE_DOUBLE);
}

fn double_to_single(d: vec2<u32>) -> u32 {
    let size = soft_round(double_exponent(d) - DOUBLE_REBIAS, double_leading_bits(d));
    return double_narrowed(d, size);
}

// Truncates, and sets the last bit if that lost anything. Rounding the result to a half type
// rounds once.
fn double_to_odd_single(d: vec2<u32>) -> u32 {
    let exponent = double_exponent(d) - DOUBLE_REBIAS;
    let kept = sticky_shift(double_leading_bits(d), u32(clamp(9 - exponent, 8, 31)));
    let finite = min((u32(clamp(exponent, 1, 255) - 1) << 23u) + kept, INFINITE_WORD - 1u);
    let size = select(finite, INFINITE_WORD, size_of(d.y) >= INFINITE_DOUBLE);
    return double_narrowed(d, select(size, 0u, size_of(d.y) == 0u));
}

// The double for `bits * 2^(exponent - 1023 - 63)`, rounded to nearest even or to odd. No bits give
// +0.
fn double_round(sign_bit: u32, exponent: i32, bits: vec2<u32>, is_to_odd: bool) -> vec2<u32> {
    let is_short = bits.y == 0u;
    let words = select(bits, vec2(0u, bits.x), is_short);
    let zeros = countLeadingZeros(words.y) & 31u;
    let high = (words.y << zeros) | ((words.x >> 1u) >> (31u - zeros));
    let low = words.x << zeros;
    // The leading bit adds the last 1 to the exponent.
    let field = u32(exponent - 1) - zeros - select(0u, 32u, is_short);
    let kept = vec2((high << 21u) | (low >> 11u), sign_bit | ((field << 20u) + (high >> 11u)));
    let lost = low & 0x7ffu;
    let rounds_up = select(lost + (kept.x & 1u) > 0x400u, (lost != 0u) & ((kept.x & 1u) == 0u),
        is_to_odd);
    return select(long_add(kept, vec2(u32(rounds_up), 0u)), vec2(0u), high == 0u);
}

fn double_sum(a: vec2<u32>, b: vec2<u32>, is_to_odd: bool) -> vec2<u32> {
    let is_swapped = long_below(vec2(a.x, size_of(a.y)), vec2(b.x, size_of(b.y)));
    let larger = select(a, b, is_swapped);
    let smaller = select(b, a, is_swapped);
    if (size_of(smaller.y) == 0u) | (size_of(larger.y) >= INFINITE_DOUBLE) {
        let cancelled = select(INFINITE_DOUBLE | 1u, 0u, size_of(larger.y) == 0u);
        return vec2(larger.x, select(larger.y, cancelled, (a.y ^ b.y) == SIGN_BIT));
    }
    let gap = u32(min(double_exponent(larger) - double_exponent(smaller), 63));
    let bits = double_significand(smaller);
    let words = select(bits, vec2(bits.y | u32(bits.x != 0u), 0u), gap >= 32u);
    let count = gap & 31u;
    let aligned = vec2(sticky_shift(words.x, count) | ((words.y << 1u) << (31u - count)),
        words.y >> count);
    let addend = select(aligned, long_negate(aligned), (a.y ^ b.y) >= SIGN_BIT);
    let sum = long_add(double_significand(larger), addend);
    return double_round(larger.y & SIGN_BIT, double_exponent(larger) + 1, sum, is_to_odd);
}

fn double_add(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return double_sum(a, b, false);
}
