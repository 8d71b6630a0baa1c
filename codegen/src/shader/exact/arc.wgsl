// The inverse trigonometric functions. To give its bits, they round where `libm` does and use its
// coefficients and thresholds, which come from fdlibm by way of FreeBSD and musl.

// pi / 2 rounded down, and the rest.
const HALF_PI_PARTS = vec2(0x1.921fb4p0f, 0x1.4442dp-24f);

// A rational fit of asin(x) / x - 1 in z = x^2, for `x` up to one half.
fn arc_fit(z: f32) -> f32 {
    let top = horner(horner(-0x1.1ba6d6p-7f, z, -0x1.5e2774p-5f), z, 0x1.5554eap-3f);
    return over(times(z, top), horner(-0x1.69cb5cp-1f, z, 1.0));
}

// The square that the fit takes: of `x` below one half, and from there of sin(acos(x) / 2).
fn arc_square(x: f32) -> f32 {
    return select(times(minus(1.0, x), 0.5), times(x, x), 0.5 > x);
}

// pi / 2 - 2 sqrt(z) (1 + fit), which `libm` computes in f64.
fn steep_arc_sine(z: f32, fit: f32) -> u32 {
    let root = root_of(z);
    let square = pair_product(root, root);
    let root_rest = minus(minus(z, square.x), square.y) * 0.5 / root;
    let angle = pair_multiply(vec2(root, root_rest), pair_sum(1.0, fit));
    // The result is from 0.52 to 1.58, and these few steps lose less than 2^-44.
    let result = rounded_if_clear(pair_add(PAIR_HALF_PI, -2.0 * angle), 0x1p-42f);
    if result != NAN_WORD {
        return result;
    }
    let s = double_root(word_of(z));
    let half_angle = double_multiply_add(array(s, double_from_single(word_of(fit)), s));
    let doubled = half_angle + vec2(0u, 1u << 20u);
    return double_to_single(double_add(DOUBLE_HALF_PI, double_negate(doubled)));
}

fn exact_asin(a: u32) -> u32 {
    let size = size_of(a);
    if size >= ONE_WORD {
        return select(NAN_WORD, (a & SIGN_BIT) | word_of(PAIR_HALF_PI.x), size == ONE_WORD);
    }
    let x = float_of(size);
    let z = arc_square(x);
    let fit = arc_fit(z);
    if size >= ONE_WORD - NORMAL_WORD {
        return (a & SIGN_BIT) | steep_arc_sine(z, fit);
    }
    return select(a, (a & SIGN_BIT) | word_of(horner(x, fit, x)), size >= SERIES_LIMIT);
}

fn exact_acos(a: u32) -> u32 {
    let size = size_of(a);
    let is_negative = a >= SIGN_BIT;
    if size >= ONE_WORD {
        return select(NAN_WORD, select(0u, word_of(2.0 * HALF_PI_PARTS.x), is_negative),
            size == ONE_WORD);
    }
    let x = float_of(a);
    let z = arc_square(float_of(size));
    let fit = arc_fit(z);
    if ONE_WORD - NORMAL_WORD > size {
        let result = minus(HALF_PI_PARTS.x, minus(x, minus(HALF_PI_PARTS.y, times(x, fit))));
        // Up to 2^-26 the result is pi / 2, rounded down.
        return word_of(select(HALF_PI_PARTS.x, result, size > 0x32800000u));
    }
    let root = root_of(z);
    if is_negative {
        let angle = plus(root, horner(fit, root, -HALF_PI_PARTS.y));
        return word_of(times(2.0, minus(HALF_PI_PARTS.x, angle)));
    }
    // The first 12 bits of the root have an exact square.
    let high = float_of(word_of(root) & 0xfffff000u);
    let low = over(minus(z, times(high, high)), plus(root, high));
    return word_of(times(2.0, plus(high, horner(fit, root, low))));
}

// atan(x) = atan(pivot) + atan((x - pivot) / (1 + pivot x)).
fn exact_atan(a: u32) -> u32 {
    let size = size_of(a);
    let x = float_of(size);
    // The pivot, and its arctangent in two parts. The last pivot is infinite.
    var pivot = vec3(0.0);
    pivot = select(pivot, vec3(0.5, 0x1.dac67p-2f, 0x1.586ed2p-28f), x >= 0.4375);
    pivot = select(pivot, vec3(1.0, 0x1.921fb4p-1f, 0x1.4442dp-25f), x >= 0.6875);
    pivot = select(pivot, vec3(1.5, 0x1.f730bcp-1f, 0x1.281f68p-25f), x >= 1.1875);
    let is_far = x >= 2.4375;
    let base = select(pivot.yz, HALF_PI_PARTS, is_far);
    let r = over(select(minus(x, pivot.x), -1.0, is_far),
        select(horner(pivot.x, x, 1.0), x, is_far));
    // A minimax fit of 1 - atan(r) / r, in alternate terms.
    let z = times(r, r);
    let w = times(z, z);
    let odd = times(z, horner(horner(0x1.f9584ap-5f, w, 0x1.23ea1ap-3f), w, 0x1.555552p-2f));
    let even = times(w, horner(-0x1.b4248ep-4f, w, -0x1.99953p-3f));
    let angle = minus(base.x, minus(horner(r, plus(odd, even), -base.y), r));
    // From 2^26 the result is pi / 2, rounded down.
    let result = word_of(select(angle, HALF_PI_PARTS.x, size >= 0x4c800000u));
    return unless_nan(a, select(a, (a & SIGN_BIT) | result, size >= SERIES_LIMIT));
}
