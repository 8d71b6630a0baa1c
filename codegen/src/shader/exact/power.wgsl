// x^y as 2^(y log2(x)), with each step in a high part of few bits and a low one. To give its bits,
// it rounds where `libm` does and uses its coefficients and thresholds, which come from fdlibm by
// way of FreeBSD and musl.

// The first 12 bits, so that the product of two such numbers is exact.
fn high_part(x: f32) -> f32 {
    return float_of(word_of(x) & 0xfffff000u);
}

// `x + y` as a high part and the rest, where `x` is the larger.
fn split_sum(x: f32, y: f32) -> vec2<f32> {
    let high = high_part(plus(x, y));
    return vec2(high, minus(y, minus(high, x)));
}

// log2(x) within 2^-20 of 1, by four terms of Taylor's series.
fn log2_beside_one(x: f32) -> vec2<f32> {
    // log2(e) in two parts, of which the first has 16 bits.
    const factor = vec2(0x1.7154p0f, 0x1.d94aep-18f);
    let t = minus(x, 1.0);
    let rest = times(times(t, t), minus(0.5, times(t, horner(t, -0.25, 0x1.555556p-2f))));
    return split_sum(times(factor.x, t), minus(times(t, factor.y), times(rest, LOG2_E)));
}

// log2 of a positive, finite word: count + log2(pivot) + 2 atanh(s) / log(2).
fn log2_in_parts(size: u32) -> vec2<f32> {
    // 2 / (3 log(2)): whole, then its first 12 bits, then the rest.
    const factor = vec3(0x1.ec709ep-1f, 0x1.ec8p-1f, -0x1.ec478cp-14f);
    // From sqrt(3) a significand is halved. From sqrt(3/2) to there, the pivot is 1.5.
    let fraction = significand_of(size) - NORMAL_WORD;
    let is_halved = fraction >= 0x5db3d7u;
    let is_middle = (fraction > 0x1cc471u) & !is_halved;
    let count = f32(exponent_of(size) - 127 + i32(is_halved));
    let word = (fraction | ONE_WORD) - select(0u, NORMAL_WORD, is_halved);
    let x = float_of(word);
    let pivot = select(1.0, 1.5, is_middle);
    let pivot_log = select(vec2(0.0), vec2(0x1.2b8p-1f, 0x1.a39fb8p-20f), is_middle);
    // s = (x - pivot) / (x + pivot). The high part of the divisor is made from the bits of `x`.
    let top = minus(x, pivot);
    let inverse = over(1.0, plus(x, pivot));
    let s = times(top, inverse);
    let s_high = high_part(s);
    let bottom_high = float_of((((word >> 1u) & 0xfffff000u) | 0x20000000u)
        + select(0x400000u, 0x600000u, is_middle));
    let bottom_low = minus(x, minus(bottom_high, pivot));
    let residual = minus(minus(top, times(s_high, bottom_high)), times(s_high, bottom_low));
    let s_low = times(inverse, residual);
    // 3 atanh(s) / s = 3 + s^2 + s^4 fit, with a minimax fit.
    let z = times(s, s);
    var fit = horner(0x1.a7e284p-3f, z, 0x1.d864aap-3f);
    fit = horner(horner(fit, z, 0x1.17460ap-2f), z, 0x1.555556p-2f);
    fit = horner(horner(fit, z, 0x1.b6db6ep-2f), z, 0x1.333334p-1f);
    let rest = horner(times(z, z), fit, times(s_low, plus(s_high, s)));
    let square = times(s_high, s_high);
    let series_high = high_part(plus(plus(3.0, square), rest));
    let series_low = minus(rest, minus(minus(series_high, 3.0), square));
    let product = split_sum(times(s_high, series_high),
        horner(s_low, series_high, times(series_low, s)));
    let log_high = times(factor.y, product.x);
    let log_low = plus(horner(factor.z, product.x, times(product.y, factor.x)), pivot_log.y);
    let high = high_part(plus(plus(plus(log_high, log_low), pivot_log.x), count));
    return vec2(high, minus(log_low, minus(minus(minus(high, count), pivot_log.x), log_high)));
}

// 2^(high + low).
fn exp2_of_parts(high: f32, low: f32) -> u32 {
    // How far below 128 an exponent rounds up to infinity.
    const overflow_gap = 0x1.715478p-25f;
    // log(2): whole, then its first 15 bits, then the rest.
    const ln2 = vec3(0x1.62e43p-1f, 0x1.62e4p-1f, 0x1.7f7d18p-20f);
    let sum = plus(low, high);
    let low_share = minus(sum, high);
    if (sum > 128.0) | ((sum == 128.0) & (plus(low, overflow_gap) > low_share)) {
        return INFINITE_WORD;
    }
    if (-150.0 > sum) | ((sum == -150.0) & (low_share >= low)) {
        return 0u;
    }
    // The nearest whole number. Ties go away from zero, but one half goes to zero.
    let whole = floor(abs(sum));
    let rounds_up = (minus(abs(sum), whole) >= 0.5) & (abs(sum) != 0.5);
    let count = with_sign(plus(whole, f32(rounds_up)), sum);
    let fraction = minus(high, count);
    // Nine bits, whose product with 15 is exact.
    let t = float_of(word_of(plus(low, fraction)) & 0xffff8000u);
    let r_high = times(t, ln2.y);
    let r_low = horner(minus(low, minus(t, fraction)), ln2.x, times(t, ln2.z));
    let r = plus(r_high, r_low);
    let lost = minus(r_low, minus(r, r_high));
    // exp(r) = 1 + r + r c / (2 - c), and this is a minimax fit of c.
    let square = times(r, r);
    var fit = horner(horner(0x1.637698p-25f, square, -0x1.bbd41cp-20f), square, 0x1.1566aap-14f);
    fit = horner(horner(fit, square, -0x1.6c16c2p-9f), square, 0x1.555556p-3f);
    let c = minus(r, times(square, fit));
    let rest = minus(over(times(r, c), minus(c, 2.0)), horner(r, lost, lost));
    return soft_scale(minus(1.0, minus(rest, r)), whole_of(count));
}

// A positive word to a power. Neither is a NaN, and the power is not zero.
fn positive_power(size: u32, b: u32) -> u32 {
    // Above 2^27, a power overflows or vanishes unless its base is within 2^-20 of 1. Above 2^40
    // they all do.
    let is_huge = size_of(b) > 0x4d000000u;
    let is_near_one = is_between(size, 0x3f7ffff8u, 0x3f800008u) & (0x53800000u > size_of(b));
    if is_special(size) | (is_huge & !is_near_one) | (size == ONE_WORD) {
        let limit = select(0u, INFINITE_WORD, (size > ONE_WORD) == (SIGN_BIT > b));
        return select(limit, ONE_WORD, size == ONE_WORD);
    }
    // Below 2^-40, a power leaves every base at 1.
    if 0x2b800000u > size_of(b) {
        return ONE_WORD;
    }
    let parts = select(log2_in_parts(size), log2_beside_one(float_of(size)), is_huge);
    let y = float_of(b);
    let y_high = high_part(y);
    let low = horner(minus(y, y_high), parts.x, times(y, parts.y));
    return exp2_of_parts(times(y_high, parts.x), low);
}

fn exact_pow(a: u32, b: u32) -> u32 {
    if (size_of(b) == 0u) | (a == ONE_WORD) {
        return ONE_WORD;
    }
    if !is_ordered(a, b) {
        return NAN_WORD;
    }
    // The powers 1, -1, 2 and 1/2 are rounded correctly.
    if b == ONE_WORD {
        return a;
    }
    if b == (SIGN_BIT | ONE_WORD) {
        return soft_divide(ONE_WORD, a);
    }
    if b == TWO_WORD {
        return exact_mul(a, a);
    }
    if (b == ONE_WORD - NORMAL_WORD) & (SIGN_BIT > a) {
        return exact_sqrt(a);
    }
    let is_whole = whole_beside(b, false) == b;
    if (a >= SIGN_BIT) & !is_whole & !is_special(a) {
        return NAN_WORD;
    }
    // From 2^24, every number is even.
    let is_odd = is_whole & (0x4b800000u > size_of(b)) & ((whole_size(b) & 1u) == 1u);
    return select(0u, a & SIGN_BIT, is_odd) | positive_power(size_of(a), b);
}
