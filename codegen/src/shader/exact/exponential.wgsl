// The exponential and the hyperbolic functions. To give its bits, they round where `libm` does and
// use its coefficients and thresholds, which come from fdlibm by way of FreeBSD and musl.

// A step of Horner's rule, with both roundings.
fn horner(sum: f32, x: f32, coefficient: f32) -> f32 {
    return plus(times(sum, x), coefficient);
}

const LOG2_E = 0x1.715476p0f;

// log(2) in two parts. The first has 15 bits, so its product with an exponent is exact.
const EXP_LN2 = vec2(0x1.62e4p-1f, 0x1.7f7d1cp-20f);

// A small whole number, as an i32. Adding 1.5 * 2^23 moves it to the last bits.
fn whole_of(x: f32) -> i32 {
    return bitcast<i32>(plus(x, 0x1.8p23f)) - 0x4b400000;
}

// `x * 2^count`, where both are normal.
fn scaled_by(x: f32, count: i32) -> f32 {
    return bitcast<f32>(bitcast<i32>(x) + (count << 23u));
}

// The multiple of log(2) nearest to `x`. Up to the word `last_one`, just at 1.5 log(2), it is 0 or
// 1, by whether `x` exceeds log(2) / 2.
fn doublings_in(x: f32, last_one: u32) -> f32 {
    let size = size_of(word_of(x));
    let count = select(f32(size > 0x3eb17218u), floor(horner(abs(x), LOG2_E, 0.5)),
        size > last_one);
    return with_sign(count, x);
}

// exp(x) as a factor near 1 and a whole power of two, for `|x|` below 104.
fn exp_parts(x: f32) -> vec2<f32> {
    let count = doublings_in(x, 0x3f851592u);
    let high = minus(x, count * EXP_LN2.x);
    let low = times(count, EXP_LN2.y);
    let r = minus(high, low);
    let square = times(r, r);
    // exp(r) = 1 + r + r c / (2 - c), and this is a minimax fit of c.
    let c = minus(r, times(square, horner(-0x1.6aa42ap-9f, square, 0x1.55551ep-3f)));
    let rest = plus(minus(over(times(r, c), minus(2.0, c)), low), high);
    // Up to 2^-13 the result is 1 + x.
    return vec2(plus(1.0, select(x, rest, abs(x) > 0x1p-13f)), count);
}

// exp(x), where that is normal.
fn exp_of(x: f32) -> f32 {
    let parts = exp_parts(x);
    return scaled_by(parts.x, whole_of(parts.y));
}

// 88.72, the least operand whose exponential overflows.
const EXP_OVERFLOW = 0x42b17218u;

fn exact_exp(a: u32) -> u32 {
    let parts = exp_parts(float_of(a));
    let count = whole_of(parts.y);
    // From -87.34 down the result may be subnormal.
    if 0x42aeac50u > size_of(a) {
        return word_of(scaled_by(parts.x, count));
    }
    // From -103.97 down it is zero.
    let is_negative = a >= SIGN_BIT;
    if size_of(a) >= select(EXP_OVERFLOW, 0x42cff1b5u, is_negative) {
        return unless_nan(a, select(INFINITE_WORD, 0u, is_negative));
    }
    return soft_scale(parts.x, count);
}

// log(2) in two parts, as expm1 and the logarithms split it. The first has 17 bits.
const LOG_LN2 = vec2(0x1.62e3p-1f, 0x1.2fefa2p-17f);

// exp(x) - 1, from -27 log(2) until it overflows, and for `|x|` of at least 2^-25.
fn expm1_of(x: f32) -> f32 {
    let count = doublings_in(x, 0x3f851591u);
    let high = minus(x, times(count, LOG_LN2.x));
    let low = times(count, LOG_LN2.y);
    let r = minus(high, low);
    let lost = minus(minus(high, r), low);
    let half_r = times(0.5, r);
    let half_square = times(r, half_r);
    // A minimax fit of 6 / r * (coth(r / 2) - 2 / r).
    let fit = horner(horner(0x1.9e602p-10f, half_square, -0x1.1110dp-5f), half_square, 1.0);
    let t = minus(3.0, times(fit, half_r));
    let bend = times(half_square, over(minus(fit, t), minus(6.0, times(r, t))));
    // exp(x) = 2^count (1 + r - excess). Each range of counts adds those terms in its own order.
    let excess = minus(minus(times(r, minus(bend, lost)), lost), half_square);
    let rest = minus(r, excess);
    let k = whole_of(count);
    let scaled_one = two_to(-clamp(k, -1, 56));
    var result = minus(scaled_by(plus(rest, 1.0), k), 1.0);
    let middle = select(plus(minus(r, plus(excess, scaled_one)), 1.0),
        plus(rest, minus(1.0, scaled_one)), 23 > k);
    result = select(result, scaled_by(middle, k), (k >= -1) & (56 >= k));
    result = select(result, times(2.0, minus(plus(r, 0.5), excess)), (k == 1) & (-0.25 > r));
    return select(result, rest, k == 0);
}

fn exact_expm1(a: u32) -> u32 {
    // Below 2^-25 the result is the operand, and from -27 log(2) down it is -1.
    let is_negative = a >= SIGN_BIT;
    let is_far = size_of(a) >= select(EXP_OVERFLOW, 0x4195b844u, is_negative);
    let limit = select(INFINITE_WORD, SIGN_BIT | ONE_WORD, is_negative);
    let near = select(a, word_of(expm1_of(float_of(a))), size_of(a) >= 0x33000000u);
    return unless_nan(a, select(near, limit, is_far));
}

// 2^-12. Below it, the second term of an odd or even function's series does not count.
const SERIES_LIMIT = 0x39800000u;

// exp(x) / 2 where exp(x) overflows: exp(x - 235 log(2)) * 2^234. At 90 it is infinite.
fn large_half_exp(size: u32) -> u32 {
    let reduced = minus(float_of(min(size, 0x42b40000u)), 0x1.45c778p7f);
    return min(word_of(exp_of(reduced)) + (234u << 23u), INFINITE_WORD);
}

// A number this large hides whatever is added to it here, so divisions need go no further.
const DIVISOR_CAP = 0x1p30f;

fn exact_sinh(a: u32) -> u32 {
    let size = size_of(a);
    if size >= EXP_OVERFLOW - 1u {
        return unless_nan(a, (a & SIGN_BIT) | large_half_exp(size));
    }
    let t = expm1_of(float_of(size));
    let capped = min(t, DIVISOR_CAP);
    let is_small = ONE_WORD > size;
    let ratio = over(select(capped, times(capped, capped), is_small), plus(capped, 1.0));
    let twice = select(plus(t, ratio), minus(times(2.0, capped), ratio), is_small);
    return select(a, (a & SIGN_BIT) | word_of(times(0.5, twice)), size >= SERIES_LIMIT);
}

fn exact_cosh(a: u32) -> u32 {
    let size = size_of(a);
    if size >= EXP_OVERFLOW - 1u {
        return unless_nan(a, large_half_exp(size));
    }
    // From log(2).
    if size >= 0x3f317217u {
        let t = exp_of(float_of(size));
        return word_of(times(0.5, plus(t, over(1.0, min(t, DIVISOR_CAP)))));
    }
    let t = expm1_of(float_of(size));
    let result = plus(1.0, over(times(t, t), times(2.0, plus(1.0, t))));
    return select(ONE_WORD, word_of(result), size >= SERIES_LIMIT);
}

fn exact_tanh(a: u32) -> u32 {
    let size = size_of(a);
    // The formula changes above log(5/3) / 2 and above log(3) / 2. At 10 it has reached 1.
    let is_small = 0x3e82c578u >= size;
    let is_large = size > 0x3f0c9f54u;
    let t = expm1_of(times(float_of(min(size, 0x41200000u)), select(2.0, -2.0, is_small)));
    let ratio = over(select(abs(t), 2.0, is_large), plus(t, 2.0));
    let result = (a & SIGN_BIT) | word_of(select(ratio, minus(1.0, ratio), is_large));
    // Below 2^-26 the result is the operand.
    return unless_nan(a, select(a, result, size >= 0x32800000u));
}
