// The sigmoid, which the interpreter computes as 1 / (1 + exp(-x)) in f64 and then rounds. The f64
// exponential rounds where `libm`'s does and uses its coefficients, which come from fdlibm.

// 87. Above -87 the sigmoid is normal, and at 87 it has long been 1.
const QUICK_SIGMOID_LIMIT = 0x42ae0000u;

// The sigmoid, or a NaN if pairs cannot tell.
fn quick_sigmoid(a: u32) -> u32 {
    let x = float_of(a ^ SIGN_BIT);
    let count = round(times(x, LOG2_E));
    // log(2) in three parts. The first two have at most 16 bits, so their products are exact.
    var r = pair_sum(minus(x, count * 0x1.62e4p-1f), times(count, -0x1.7f7cp-20f));
    r.y -= count * 0x1.1cf79ap-36f;
    // Taylor's series of exp(r). The terms from r^6 are below 2^-18, and one f32 holds them well.
    let far = 1.0 / 362880.0 + r.x * (1.0 / 3628800.0 + r.x * (1.0 / 39916800.0));
    let tail = 1.0 / 720.0 + r.x * (1.0 / 5040.0 + r.x * (1.0 / 40320.0 + r.x * far));
    var sum = pair_horner(vec2(settled(tail), 0.0), r, vec2(0x1.111112p-7f, -0x1.dddddep-32f));
    sum = pair_horner(sum, r, vec2(0x1.555556p-5f, -0x1.555556p-30f));
    sum = pair_horner(sum, r, vec2(0x1.555556p-3f, -0x1.555556p-28f));
    sum = pair_horner(sum, r, vec2(0.5, 0.0));
    sum = pair_horner(sum, r, vec2(1.0, 0.0));
    sum = pair_horner(sum, r, vec2(1.0, 0.0));
    // A large power of two is taken out of the denominator, so that no low part underflows.
    let k = whole_of(count);
    let scale = two_to(min(k, 0));
    let denominator = pair_add(vec2(times(sum.x, scale), sum.y * scale),
        vec2(two_to(-max(k, 0)), 0.0));
    let result = pair_reciprocal(denominator);
    // The tail's error, below 2^-40, is the largest.
    let word = rounded_if_clear(result, result.x * 0x1p-38f);
    return select(NAN_WORD, word - (u32(max(k, 0)) << 23u),
        (word != NAN_WORD) & (QUICK_SIGMOID_LIMIT > size_of(a)));
}

fn slow_sigmoid(a: u32) -> u32 {
    // At -104 it has reached 0.
    let is_negative = a >= SIGN_BIT;
    if size_of(a) >= select(QUICK_SIGMOID_LIMIT, 0x42d00000u, is_negative) {
        return unless_nan(a, select(ONE_WORD, 0u, is_negative));
    }
    // Minus log(2) in two parts, and a minimax fit of c, where exp(r) = 1 + r + r c / (2 - c).
    const ln2 = array(vec2(0xfee00000u, 0xbfe62e42u), vec2(0x35793c76u, 0xbdea39efu));
    const fit = array(
        vec2(0x5555553eu, 0x3fc55555u),
        vec2(0x16bebd93u, 0xbf66c16cu),
        vec2(0xaf25de2cu, 0x3f11566au),
        vec2(0xc5d26bf1u, 0xbebbbd41u),
        vec2(0x72bea4d0u, 0x3e663769u),
    );
    let operand = double_from_single(a ^ SIGN_BIT);
    // At a tie `libm` may take the other multiple of log(2), which changes no operand's f32.
    let count = round(times(float_of(a ^ SIGN_BIT), LOG2_E));
    let k = double_from_single(word_of(count));
    let scale = vec2(0u, u32(whole_of(count) + 1023) << 20u);
    var high = DOUBLE_ZERO;
    var low = DOUBLE_ZERO;
    var r = DOUBLE_ZERO;
    var square = DOUBLE_ZERO;
    var c = DOUBLE_ZERO;
    var top = DOUBLE_ZERO;
    var last = DOUBLE_ZERO;
    for (var turn = 0u; turn < opaque(15u); turn++) {
        var terms: array<vec2<u32>, 3>;
        switch turn {
            case 0u: { terms = array(k, ln2[0], operand); }
            case 1u: { high = last; terms = array(k, ln2[1], DOUBLE_ZERO); }
            case 2u: { low = last; terms = array(low, DOUBLE_ONE, high); }
            case 3u: { r = last; terms = array(r, r, DOUBLE_ZERO); }
            case 4u: { square = last; terms = array(square, fit[4], fit[3]); }
            case 5u: { terms = array(square, last, fit[2]); }
            case 6u: { terms = array(square, last, fit[1]); }
            case 7u: { terms = array(square, last, fit[0]); }
            case 8u: { terms = array(double_negate(square), last, r); }
            case 9u: { c = last; terms = array(r, c, DOUBLE_ZERO); }
            case 10u: { top = last; terms = array(double_negate(c), DOUBLE_ONE, DOUBLE_TWO); }
            case 11u: { terms = array(double_divide(top, last), DOUBLE_ONE, low); }
            case 12u: { terms = array(last, DOUBLE_ONE, high); }
            case 13u: { terms = array(last, DOUBLE_ONE, DOUBLE_ONE); }
            default: { terms = array(last, scale, DOUBLE_ONE); }
        }
        last = double_multiply_add(terms);
    }
    return double_to_single(double_divide(DOUBLE_ONE, last));
}

fn exact_sigmoid(a: u32) -> u32 {
    let result = quick_sigmoid(a);
    if result != NAN_WORD {
        return result;
    }
    return slow_sigmoid(a);
}

// The lanes share one copy of the slow path.
fn exact_sigmoid_vec4(a: vec4<u32>) -> vec4<u32> {
    var result = vec4(quick_sigmoid(a.x), quick_sigmoid(a.y), quick_sigmoid(a.z),
        quick_sigmoid(a.w));
    if any(result == vec4(NAN_WORD)) {
        for (var lane = 0u; lane < opaque(4u); lane++) {
            if result.x == NAN_WORD {
                result.x = slow_sigmoid(a[lane]);
            }
            result = result.yzwx;
        }
    }
    return result;
}
