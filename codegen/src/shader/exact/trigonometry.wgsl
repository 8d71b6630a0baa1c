// The sine, cosine and tangent, which `libm` computes in f64 and then rounds. Its minimax fits up
// to pi / 4 come from FreeBSD by way of musl. Each is here twice: as pairs, for a quick path with a
// rounding test, and as doubles, for a slow one that rounds where `libm` does.

// sin(y) = y + y^3 (c0 + c1 y^2 + ...)
const SINE_PAIRS = array(
    vec2(-0x1.555556p-3f, 0x1.668a72p-28f),
    vec2(0x1.111108p-7f, 0x1.2ddf76p-32f),
    vec2(-0x1.a00f9ep-13f, -0x1.6573bap-40f),
    vec2(0x1.6cd878p-19f, 0x1.8768d4p-44f),
);

const SINE_DOUBLES = array(
    vec2(0x54cbac77u, 0xbfc55555u),
    vec2(0x896efbb2u, 0x3f811110u),
    vec2(0xe2cae774u, 0xbf2a00f9u),
    vec2(0x8c3b46a7u, 0x3ec6cd87u),
);

// cos(y) = 1 + y^2 (c0 + c1 y^2 + ...)
const COSINE_PAIRS = array(
    vec2(-0x1p-1f, 0x1.79d0cp-29f),
    vec2(0x1.55553ep-5f, 0x1.053a42p-33f),
    vec2(-0x1.6c087ep-10f, -0x1.01e3c4p-35f),
    vec2(0x1.99342ep-16f, 0x1.dca0d2p-45f),
);

const COSINE_DOUBLES = array(
    vec2(0xfd0c5e81u, 0xbfdfffffu),
    vec2(0xe1053a42u, 0x3fa55553u),
    vec2(0xe80f1e27u, 0xbf56c087u),
    vec2(0xe0ee5069u, 0x3ef99342u),
);

// tan(y) = y + y^3 (c0 + c1 y^2 + ...)
const TANGENT_PAIRS = array(
    vec2(0x1.5554d4p-2f, -0x1.7ce6ccp-27f),
    vec2(0x1.112fd4p-3f, -0x1.d99824p-29f),
    vec2(0x1.b54c92p-5f, -0x1.3cd28p-32f),
    vec2(0x1.91df3ap-6f, -0x1.ee7986p-31f),
    vec2(0x1.85daep-9f, -0x1.8985d8p-36f),
    vec2(0x1.362b9cp-7f, -0x1.a390ccp-37f),
);

const TANGENT_DOUBLES = array(
    vec2(0x3418c99fu, 0x3fd5554du),
    vec2(0x38999f72u, 0x3fc112fdu),
    vec2(0x1d865afeu, 0x3fab54c9u),
    vec2(0x908c33ceu, 0x3f991df3u),
    vec2(0xfcecf44eu, 0x3f685dadu),
    vec2(0xbf971bcdu, 0x3f8362b9u),
);

// The word of `result`, or a NaN if the slow path may give another. `slope` bounds the function's
// derivative at the reduced angle, and `clearance` is from `quick_reduction`.
fn circular_if_clear(size: u32, clearance: f32, result: vec2<f32>, slope: f32) -> u32 {
    // The fit in pairs is within 2^-42 of that in f64. The two reductions differ by less than
    // 2^-47, and by less than 2^-44 of a small angle.
    let margin = abs(result.x) * 0x1p-40f + slope * min(0x1p-46f, float_of(size) * 0x1p-43f);
    // The angle is below 2^22, and both reductions take the same multiple.
    let is_reduced = (0x4a800000u > size) & (clearance > 0x1p-20f);
    return select(NAN_WORD, rounded_if_clear(result, margin), is_reduced);
}

// A wave is sin(a + phase pi / 2), where the phase is 0 or 1. It is computed for `|a|` as a fit in
// some quadrant, and this is the sign by which to multiply that.
fn wave_sign(a: u32, phase: u32, quadrant: u32) -> u32 {
    return (select(a, 0u, phase == 1u) ^ (quadrant << 30u)) & SIGN_BIT;
}

// The wave, or a NaN if pairs cannot tell.
fn quick_wave(a: u32, phase: u32) -> u32 {
    let size = size_of(a);
    let angle = quick_reduction(float_of(size));
    let quadrant = u32(whole_of(angle.z)) + phase;
    let is_cosine = (quadrant & 1u) == 1u;
    let z = pair_multiply(angle.xy, angle.xy);
    var sum = select(SINE_PAIRS[3], COSINE_PAIRS[3], is_cosine);
    sum = pair_horner(sum, z, select(SINE_PAIRS[2], COSINE_PAIRS[2], is_cosine));
    sum = pair_horner(sum, z, select(SINE_PAIRS[1], COSINE_PAIRS[1], is_cosine));
    sum = pair_horner(sum, z, select(SINE_PAIRS[0], COSINE_PAIRS[0], is_cosine));
    sum = pair_horner(sum, z, vec2(1.0, 0.0));
    let result = select(pair_multiply(sum, angle.xy), sum, is_cosine);
    let word = circular_if_clear(size, angle.w, result, 1.0);
    let wave = unless_nan(word, word ^ wave_sign(a, phase, quadrant));
    return select(select(a, ONE_WORD, phase == 1u), wave, size >= SERIES_LIMIT);
}

// With z = y^2 and w = z^2, an odd fit is
//     (y + z y (c0 + z c1)) + z y w ((c2 + z c3) + w (c4 + z c5)),
// and the cosine's is
//     ((1 + z c0) + w c1) + z w (c2 + z c3).
fn slow_fit(y: vec2<u32>, c: array<vec2<u32>, 6>, is_cosine: bool) -> vec2<u32> {
    var z = DOUBLE_ZERO;
    var w = DOUBLE_ZERO;
    var lead = DOUBLE_ZERO;
    var head = DOUBLE_ZERO;
    var tail = DOUBLE_ZERO;
    var last = DOUBLE_ZERO;
    for (var turn = 0u; turn < opaque(10u); turn++) {
        var terms: array<vec2<u32>, 3>;
        switch turn {
            case 0u: { terms = array(y, y, DOUBLE_ZERO); }
            case 1u: { z = last; terms = array(z, z, DOUBLE_ZERO); }
            case 2u: { w = last; terms = array(z, select(y, DOUBLE_ONE, is_cosine), DOUBLE_ZERO); }
            case 3u: {
                lead = last;
                terms = array(z, c[1], c[0]);
                if is_cosine { terms = array(z, c[0], DOUBLE_ONE); }
            }
            case 4u: {
                terms = array(lead, last, y);
                if is_cosine { terms = array(w, c[1], last); }
            }
            case 5u: { head = last; terms = array(z, c[3], c[2]); }
            case 6u: { tail = last; terms = array(z, c[5], c[4]); }
            case 7u: { terms = array(w, last, tail); }
            case 8u: { tail = last; terms = array(lead, w, DOUBLE_ZERO); }
            default: { terms = array(last, tail, head); }
        }
        last = double_multiply_add(terms);
    }
    return last;
}

fn slow_wave(a: u32, phase: u32) -> u32 {
    if size_of(a) >= INFINITE_WORD {
        return NAN_WORD;
    }
    let angle = slow_reduction(size_of(a));
    let quadrant = angle.z + phase;
    let is_cosine = (quadrant & 1u) == 1u;
    let coefficients = array(
        select(SINE_DOUBLES[0], COSINE_DOUBLES[0], is_cosine),
        select(SINE_DOUBLES[1], COSINE_DOUBLES[1], is_cosine),
        select(SINE_DOUBLES[2], COSINE_DOUBLES[2], is_cosine),
        select(SINE_DOUBLES[3], COSINE_DOUBLES[3], is_cosine),
        DOUBLE_ZERO,
        DOUBLE_ZERO,
    );
    let result = double_to_single(slow_fit(angle.xy, coefficients, is_cosine));
    return result ^ wave_sign(a, phase, quadrant);
}

fn wave_of(a: u32, phase: u32) -> u32 {
    let result = quick_wave(a, phase);
    if result != NAN_WORD {
        return result;
    }
    return slow_wave(a, phase);
}

// The lanes share one copy of the slow path.
fn wave_of_vec4(a: vec4<u32>, phase: u32) -> vec4<u32> {
    var result = vec4(quick_wave(a.x, phase), quick_wave(a.y, phase), quick_wave(a.z, phase),
        quick_wave(a.w, phase));
    if any(result == vec4(NAN_WORD)) {
        for (var lane = 0u; lane < opaque(4u); lane++) {
            if result.x == NAN_WORD {
                result.x = slow_wave(a[lane], phase);
            }
            result = result.yzwx;
        }
    }
    return result;
}

fn exact_sin(a: u32) -> u32 {
    return wave_of(a, 0u);
}

fn exact_sin_vec4(a: vec4<u32>) -> vec4<u32> {
    return wave_of_vec4(a, 0u);
}

fn exact_cos(a: u32) -> u32 {
    return wave_of(a, 1u);
}

fn exact_cos_vec4(a: vec4<u32>) -> vec4<u32> {
    return wave_of_vec4(a, 1u);
}

fn quick_tangent(size: u32) -> u32 {
    let angle = quick_reduction(float_of(size));
    let z = pair_multiply(angle.xy, angle.xy);
    // This fit's last term can exceed the one before.
    var sum = pair_add(pair_multiply(TANGENT_PAIRS[5], z), TANGENT_PAIRS[4]);
    sum = pair_horner(sum, z, TANGENT_PAIRS[3]);
    sum = pair_horner(sum, z, TANGENT_PAIRS[2]);
    sum = pair_horner(sum, z, TANGENT_PAIRS[1]);
    sum = pair_horner(sum, z, TANGENT_PAIRS[0]);
    sum = pair_multiply(pair_horner(sum, z, vec2(1.0, 0.0)), angle.xy);
    let result = select(sum, pair_reciprocal(-sum), (whole_of(angle.z) & 1) == 1);
    return circular_if_clear(size, angle.w, result, 1.0 + result.x * result.x);
}

fn slow_tangent(size: u32) -> u32 {
    let angle = slow_reduction(size);
    var result = slow_fit(angle.xy, TANGENT_DOUBLES, false);
    if (angle.z & 1u) == 1u {
        result = double_divide(DOUBLE_ONE, double_negate(result));
    }
    return double_to_single(result);
}

fn exact_tan(a: u32) -> u32 {
    if !is_between(a, SERIES_LIMIT, INFINITE_WORD) {
        return select(a, NAN_WORD, size_of(a) >= INFINITE_WORD);
    }
    var result = quick_tangent(size_of(a));
    if result == NAN_WORD {
        result = slow_tangent(size_of(a));
    }
    return result ^ (a & SIGN_BIT);
}
