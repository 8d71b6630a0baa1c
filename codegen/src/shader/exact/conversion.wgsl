// Roundings of words to whole numbers and to half types, and casts to and from integers.

// The bits of a word of at least 1 that lie after the point.
fn fraction_mask(a: u32) -> u32 {
    return (NORMAL_WORD - 1u) >> min((size_of(a) >> 23u) - 127u, 23u);
}

// The whole number next to `a`, away from zero or towards it.
fn whole_beside(a: u32, is_away: bool) -> u32 {
    let mask = fraction_mask(a);
    let large = (a + select(0u, mask, is_away)) & ~mask;
    let small = (a & SIGN_BIT) | select(0u, ONE_WORD, is_away & (size_of(a) != 0u));
    return unless_nan(a, select(large, small, ONE_WORD > size_of(a)));
}

fn exact_floor(a: u32) -> u32 {
    return whole_beside(a, a >= SIGN_BIT);
}

fn exact_ceil(a: u32) -> u32 {
    return whole_beside(a, SIGN_BIT > a);
}

// Ties go to the even neighbour, so one half goes to zero.
fn exact_round(a: u32) -> u32 {
    let mask = fraction_mask(a);
    let is_odd = (a & (mask + 1u)) != 0u;
    let is_past_half = (a & mask) * 2u + u32(is_odd) > mask + 1u;
    let is_small = ONE_WORD > size_of(a);
    return whole_beside(a, select(is_past_half, size_of(a) > ONE_WORD - NORMAL_WORD, is_small));
}

// 2^-14, the least normal f16.
const NORMAL_F16_WORD = 0x38800000u;

// The biases of f32's and f16's exponents differ by 112.
const F16_REBIAS = 112u << 23u;

// One half has the ulp of a subnormal f16, 2^-24, so the sum's last bits are that f16's.
fn plus_one_half(a: u32) -> f32 {
    return plus(float_of(size_of(a)), 0.5);
}

// From 65520, halfway between the greatest f16 and 2^16, the result is infinite.
fn exact_round_to_f16(a: u32) -> u32 {
    let size = size_of(a);
    let normal = (size + 0xfffu + ((size >> 13u) & 1u)) & 0xffffe000u;
    let finite = select(normal, word_of(minus(plus_one_half(a), 0.5)), NORMAL_F16_WORD > size);
    return unless_nan(a, (a & SIGN_BIT) | select(finite, INFINITE_WORD, size >= 0x477ff000u));
}

fn exact_round_to_bf16(a: u32) -> u32 {
    return unless_nan(a, (a + 0x7fffu + ((a >> 16u) & 1u)) & 0xffff0000u);
}

// The 16 bits of a value that f16 holds. A NaN keeps its payload.
fn exact_encode_f16(a: u32) -> u32 {
    let size = size_of(a);
    let finite = select((size - F16_REBIAS) >> 13u, word_of(plus_one_half(a)) & 0x3ffu,
        NORMAL_F16_WORD > size);
    return select(finite, (size >> 13u) & 0x7fffu, size >= INFINITE_WORD) | ((a >> 16u) & 0x8000u);
}

// The word of the f16 in the low 16 bits.
fn exact_decode_f16(bits: u32) -> u32 {
    let size = bits & 0x7fffu;
    let finite = select((size << 13u) + F16_REBIAS, word_of(times(f32(size), 0x1p-24f)),
        0x400u > size);
    return select(finite, (size << 13u) | INFINITE_WORD, size >= 0x7c00u)
        | ((bits & 0x8000u) << 16u);
}

// WGSL lets a conversion round either way, but a sum of two exact halves rounds to nearest.
fn exact_from_unsigned(n: u32) -> u32 {
    return word_of(plus(settled(f32(n & 0xffff0000u)), settled(f32(n & 0xffffu))));
}

fn exact_from_signed(n: i32) -> u32 {
    let bits = bitcast<u32>(n);
    return (bits & SIGN_BIT) | exact_from_unsigned(select(bits, 0u - bits, n < 0));
}

fn exact_from_long(n: vec2<u32>) -> u32 {
    return opaque(word_of(long_to_float(n)));
}

// For a second rounding, to a half type. The interpreter goes there through the nearest f64.
fn exact_from_long_to_odd(n: vec2<u32>) -> u32 {
    let nearest = double_round(n.y & SIGN_BIT, 1023 + 63, long_abs(n), false);
    return double_to_odd_single(nearest);
}

// The whole part of `|a|`, at most 2^32 - 1. A NaN gives zero. 158 is the exponent of 2^31.
fn whole_size(a: u32) -> u32 {
    let exponent = size_of(a) >> 23u;
    let whole = ((a << 8u) | SIGN_BIT) >> ((158u - exponent) & 31u);
    return select(0u, select(whole, 0xffffffffu, exponent > 158u),
        is_between(a, ONE_WORD, INFINITE_WORD + 1u));
}

fn exact_to_unsigned(a: u32) -> u32 {
    return select(whole_size(a), 0u, a >= SIGN_BIT);
}

fn exact_to_signed(a: u32) -> i32 {
    let size = whole_size(a);
    return bitcast<i32>(select(min(size, ~SIGN_BIT), 0u - min(size, SIGN_BIT), a >= SIGN_BIT));
}

fn exact_to_long(a: u32) -> vec2<u32> {
    return select(float_to_long(float_of(a)), vec2(0u), size_of(a) > INFINITE_WORD);
}
