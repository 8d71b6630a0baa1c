// Logarithms and the inverse hyperbolic functions. To give its bits, they round where `libm` does
// and use its coefficients and thresholds, which come from fdlibm by way of FreeBSD and musl.

// sqrt(1/2), the least factor that is left when a power of two is taken out.
const ROOT_HALF_WORD = 0x3f3504f3u;

// The power of two nearest to a positive normal `x`, in ratio.
fn nearest_exponent(x: f32) -> i32 {
    return bitcast<i32>(word_of(x) - ROOT_HALF_WORD) >> 23u;
}

// `count log(2) + log(1 + f) + correction`, with `1 + f` between sqrt(1/2) and sqrt(2).
fn log_of_parts(count: f32, f: f32, correction: f32) -> f32 {
    // log(1 + f) = 2 atanh(s). A minimax fit of its series after 2 s, in alternate terms.
    let s = over(f, plus(2.0, f));
    let z = times(s, s);
    let w = times(z, z);
    let even = times(w, horner(0x1.f13c4cp-3f, w, 0x1.999c26p-2f));
    let odd = times(z, horner(0x1.23d3dcp-2f, w, 0x1.555554p-1f));
    let half_square = times(times(0.5, f), f);
    let small = horner(s, plus(half_square, plus(odd, even)), horner(count, LOG_LN2.y, correction));
    return horner(count, LOG_LN2.x, plus(minus(small, half_square), f));
}

// log(x * 2^scale), for a positive normal `x`.
fn log_of(x: f32, scale: i32) -> f32 {
    let count = nearest_exponent(x);
    return log_of_parts(f32(count + scale), minus(scaled_by(x, -count), 1.0), 0.0);
}

fn exact_log(a: u32) -> u32 {
    let is_subnormal = NORMAL_WORD > a;
    let finite = log_of(select(float_of(a), f32(a), is_subnormal), select(0, -149, is_subnormal));
    let special = select(select(NAN_WORD, a, a == INFINITE_WORD), SIGN_BIT | INFINITE_WORD,
        size_of(a) == 0u);
    return select(word_of(finite), special, a - 1u >= INFINITE_WORD - 1u);
}

// log(1 + x), for a finite `x` above -1.
fn log1p_of(x: f32) -> f32 {
    let sum = plus(1.0, x);
    let count = nearest_exponent(sum);
    // What the sum lost adds that share of it to the logarithm. From 2^25 it is too small to count.
    let lost = select(minus(x, minus(sum, 1.0)), minus(1.0, minus(sum, x)), count >= 2);
    let share = select(over(lost, sum), 0.0, count >= 25);
    // From sqrt(1/2) - 1 to sqrt(2) - 1, `x` needs no reduction.
    let size = size_of(word_of(x));
    let is_near = select(0x3ed413d0u, 0x3e95f61au, word_of(x) >= SIGN_BIT) > size;
    let reduced = vec3(f32(count), minus(scaled_by(sum, -count), 1.0), share);
    let parts = select(reduced, vec3(0.0, x, 0.0), is_near);
    // Below 2^-24 the result is the operand.
    return select(x, log_of_parts(parts.x, parts.y, parts.z), size >= 0x33800000u);
}

fn exact_log1p(a: u32) -> u32 {
    let minus_one = SIGN_BIT | ONE_WORD;
    let finite = select(a, word_of(log1p_of(float_of(a))),
        is_between(a, NORMAL_WORD, INFINITE_WORD));
    let outside = select(NAN_WORD, SIGN_BIT | INFINITE_WORD, a == minus_one);
    return unless_nan(a, select(finite, outside, a >= minus_one));
}

const TWO_WORD = 0x40000000u;

// asinh and acosh from 2 up: log(x + sqrt(x^2 + one)), where `one` is 1 or -1.
fn large_area(size: u32, one: f32) -> u32 {
    let x = float_of(size);
    let argument = horner(2.0, x, over(one, plus(root_of(horner(x, x, one)), x)));
    // From 2^12 that is log(x) + log(2).
    let is_huge = size >= 0x45800000u;
    let result = plus(log_of(select(argument, x, is_huge), 0), select(0.0, 0x1.62e43p-1f, is_huge));
    return select(word_of(result), exact_canonical(size), size >= INFINITE_WORD);
}

fn exact_asinh(a: u32) -> u32 {
    if size_of(a) >= TWO_WORD {
        return unless_nan(a, (a & SIGN_BIT) | large_area(size_of(a), 1.0));
    }
    let x = float_of(size_of(a));
    let square = times(x, x);
    let result = log1p_of(plus(x, over(square, plus(root_of(plus(square, 1.0)), 1.0))));
    return select(a, (a & SIGN_BIT) | word_of(result), size_of(a) >= SERIES_LIMIT);
}

fn exact_acosh(a: u32) -> u32 {
    if (ONE_WORD >= a) | (a >= SIGN_BIT) {
        return select(NAN_WORD, 0u, a == ONE_WORD);
    }
    if a >= TWO_WORD {
        return large_area(a, -1.0);
    }
    let t = minus(float_of(a), 1.0);
    return word_of(log1p_of(plus(t, root_of(horner(t, t, times(2.0, t))))));
}

// log(1 + 2 x / (1 - x)) / 2. Below one half, the quotient is split as 2 x + 2 x^2 / (1 - x).
fn exact_atanh(a: u32) -> u32 {
    let size = size_of(a);
    let x = float_of(size);
    let twice = times(2.0, x);
    let is_small = ONE_WORD - NORMAL_WORD > size;
    let ratio = over(select(twice, times(twice, x), is_small), minus(1.0, x));
    let result = word_of(times(0.5, log1p_of(select(ratio, plus(twice, ratio), is_small))));
    // Below 2^-32 the result is the operand.
    let inside = select(size, result, size >= 0x2f800000u);
    return select((a & SIGN_BIT) | select(inside, INFINITE_WORD, size == ONE_WORD), NAN_WORD,
        size > ONE_WORD);
}
