// Arithmetic on the words that a device gets wrong: zeros, infinities, NaNs, and operands or
// results that are subnormal or near overflow.

// How far a subnormal significand is from having its leading bit in place.
fn normalizing_shift(a: u32) -> u32 {
    return max(countLeadingZeros(size_of(a)), 8u) - 8u;
}

// The 24 significant bits of a finite, nonzero word.
fn significand_of(a: u32) -> u32 {
    return normal_significand(a << normalizing_shift(a));
}

// Its biased exponent, which is below 1 if it is subnormal.
fn exponent_of(a: u32) -> i32 {
    return i32(max(size_of(a) >> 23u, 1u)) - i32(normalizing_shift(a));
}

// `bits >> count`, with the last bit set if any bit was lost. `count` is below 32.
fn sticky_shift(bits: u32, count: u32) -> u32 {
    let kept = bits >> count;
    return kept | u32((kept << count) != bits);
}

// The word nearest to `bits * 2^(exponent - 127 - 31)`. The first of `bits` is set, and the last
// is sticky.
fn soft_round(exponent: i32, bits: u32) -> u32 {
    let aligned = sticky_shift(bits, u32(clamp(1 - exponent, 0, 31)));
    let kept = aligned >> 8u;
    let rounds_up = (aligned & 0xffu) + (kept & 1u) > 0x80u;
    // The leading bit adds the last 1 to the exponent, and a carry adds another.
    let size = (u32(clamp(exponent, 1, 255) - 1) << 23u) + kept + u32(rounds_up);
    return min(size, INFINITE_WORD);
}

// `x * 2^count`, rounded once, for a positive normal `x`.
fn soft_scale(x: f32, count: i32) -> u32 {
    return soft_round(i32(word_of(x) >> 23u) + count, (word_of(x) << 8u) | SIGN_BIT);
}

// A word below 2^-22, in units of the least subnormal, 2^-149.
fn in_least_units(a: u32) -> f32 {
    let size = select(size_of(a) + (149u << 23u), word_of(f32(size_of(a))),
        NORMAL_WORD > size_of(a));
    return float_of(size | (a & SIGN_BIT));
}

fn from_least_units(x: f32) -> u32 {
    let size = select(size_of(word_of(x)) - (149u << 23u), u32(round(abs(x))), 0x1p23f > abs(x));
    return size | (word_of(x) & SIGN_BIT);
}

// The sum, where an operand is special.
fn special_sum(a: u32, b: u32) -> u32 {
    let larger = select(a, b, size_of(b) > size_of(a));
    let cancelled = select(NAN_WORD, 0u, size_of(a) == 0u);
    return unless_nan(larger, select(larger, cancelled, (a ^ b) == SIGN_BIT));
}

// The product, where an operand is special. Otherwise it is a zero of the product's sign.
fn special_product(a: u32, b: u32) -> u32 {
    let larger = max(size_of(a), size_of(b));
    let sign_bit = (a ^ b) & SIGN_BIT;
    let infinite = select(sign_bit | INFINITE_WORD, NAN_WORD, min(size_of(a), size_of(b)) == 0u);
    return unless_nan(larger, select(sign_bit, infinite, larger == INFINITE_WORD));
}

// The quotient, where an operand is special. Zero and infinity are each other's reciprocals.
fn special_quotient(a: u32, b: u32) -> u32 {
    let is_extreme = (size_of(b) == 0u) | (size_of(b) == INFINITE_WORD);
    return special_product(a, select(b, b ^ INFINITE_WORD, is_extreme));
}

// The sum of operands that are both below 2^-22, or of which one is at least 2^127. Scaling them
// is exact, or changes only an operand too small to count.
fn soft_add(a: u32, b: u32) -> u32 {
    if is_special(a) | is_special(b) {
        return special_sum(a, b);
    }
    if ONE_WORD > max(size_of(a), size_of(b)) {
        return from_least_units(plus(in_least_units(a), in_least_units(b)));
    }
    let halved = word_of(plus(times(float_of(a), 0.5), times(float_of(b), 0.5)));
    let size = min(size_of(halved) + NORMAL_WORD, INFINITE_WORD);
    return select((halved & SIGN_BIT) | size, 0u, size_of(halved) == 0u);
}

fn soft_multiply(a: u32, b: u32) -> u32 {
    if is_special(a) | is_special(b) {
        return special_product(a, b);
    }
    let product = wide_product(significand_of(a) << 8u, significand_of(b) << 8u);
    let carry = product.y >> 31u;
    let bits = (product.y << (1u - carry)) | u32(product.x != 0u);
    let exponent = exponent_of(a) + exponent_of(b) - 127 + i32(carry);
    return ((a ^ b) & SIGN_BIT) | soft_round(exponent, bits);
}

fn soft_divide(a: u32, b: u32) -> u32 {
    if is_special(a) | is_special(b) {
        return special_quotient(a, b);
    }
    let is_less = u32(significand_of(b) > significand_of(a));
    let bits = divide_significands(significand_of(a) << is_less, significand_of(b)) << 6u;
    let exponent = exponent_of(a) - exponent_of(b) + 127 - i32(is_less);
    return ((a ^ b) & SIGN_BIT) | soft_round(exponent, bits);
}

// An f64 holds the product exactly. The sum is rounded to odd, so that it can be rounded again.
fn soft_fma(a: u32, b: u32, c: u32) -> u32 {
    if is_special(a) | is_special(b) | (size_of(c) >= INFINITE_WORD) {
        return special_sum(special_product(a, b), c);
    }
    // The product of two significands has its unit at bit 46.
    let exponent = exponent_of(a) + exponent_of(b) - 2 * 127 + 1023 + (63 - 46);
    let bits = wide_product(significand_of(a), significand_of(b));
    let product = double_round((a ^ b) & SIGN_BIT, exponent, bits, true);
    return double_to_single(double_sum(product, double_from_single(c), true));
}
