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

const DOUBLE_ZERO = vec2(0u, 0u);

const DOUBLE_ONE = vec2(0u, 0x3ff00000u);

const DOUBLE_TWO = vec2(0u, 0x40000000u);

fn double_negate(d: vec2<u32>) -> vec2<u32> {
    return vec2(d.x, d.y ^ SIGN_BIT);
}

// The high 64 bits of the product of two unsigned longs, the last of them sticky.
fn sticky_high_product(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    let low = wide_product(a.x, b.x);
    let first = long_add(wide_product(a.y, b.x), vec2(low.y, 0u));
    let second = long_add(wide_product(a.x, b.y), vec2(first.x, 0u));
    let high = long_add(long_add(wide_product(a.y, b.y), vec2(first.y, 0u)), vec2(second.y, 0u));
    return vec2(high.x | u32((low.x | second.x) != 0u), high.y);
}

// The product of finite doubles. A zero is positive.
fn double_multiply(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    // The unit of the product is at bit 60.
    let bits = sticky_high_product(double_significand(a), double_significand(b));
    let exponent = double_exponent(a) + double_exponent(b) - 1023 + (63 - 60);
    let product = double_round((a.y ^ b.y) & SIGN_BIT, exponent, bits, false);
    return select(product, DOUBLE_ZERO, min(size_of(a.y), size_of(b.y)) == 0u);
}

// The product of the first two terms, rounded, plus the third. It is some 200 instructions, and
// drivers inline every call. So a formula is a loop around one call, in which a `switch` picks each
// step's terms, and a hidden bound keeps the loop from being unrolled.
fn double_multiply_add(terms: array<vec2<u32>, 3>) -> vec2<u32> {
    return double_add(double_multiply(terms[0], terms[1]), terms[2]);
}

// How many bits of a quotient or root are found, one at a time: 53, and some to round by.
const DOUBLE_DIGITS = 57u;

// The double for such bits, where the first has this exponent and `rest` is left over.
fn double_from_digits(sign_bit: u32, exponent: i32, bits: vec2<u32>, rest: vec2<u32>) -> vec2<u32> {
    let sticky = vec2(bits.x | u32(any(rest != vec2(0u))), bits.y);
    return double_round(sign_bit, exponent + 64 - i32(DOUBLE_DIGITS), sticky, false);
}

// The quotient of finite, nonzero doubles.
fn double_divide(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    let divisor = double_significand(b);
    var rest = double_significand(a);
    var bits = vec2(0u);
    for (var digit = 0u; digit < opaque(DOUBLE_DIGITS); digit++) {
        let fits = !long_below(rest, divisor);
        rest = select(rest, long_subtract(rest, divisor), fits);
        rest = long_add(rest, rest);
        bits = long_add(bits, bits) | vec2(u32(fits), 0u);
    }
    let exponent = double_exponent(a) - double_exponent(b) + 1023;
    return double_from_digits((a.y ^ b.y) & SIGN_BIT, exponent, bits, rest);
}

// The square root of a positive normal word.
fn double_root(a: u32) -> vec2<u32> {
    let exponent = (a >> 23u) + 127u;
    // The operand's bits that are still to come, two at a time.
    var pending = normal_significand(a) << (7u + (exponent & 1u));
    var rest = vec2(0u);
    var bits = vec2(0u);
    for (var digit = 0u; digit < opaque(DOUBLE_DIGITS); digit++) {
        rest = long_shift_left(rest, vec2(2u, 0u)) | vec2(pending >> 30u, 0u);
        pending <<= 2u;
        let trial = long_shift_left(bits, vec2(2u, 0u)) | vec2(1u, 0u);
        let fits = !long_below(rest, trial);
        rest = select(rest, long_subtract(rest, trial), fits);
        bits = long_add(bits, bits) | vec2(u32(fits), 0u);
    }
    return double_from_digits(0u, i32(exponent >> 1u) + DOUBLE_REBIAS, bits, rest);
}
