// Floating-point functions. Compilers fold `x != x`, so NaN is found by its bits. The built-in
// `log`, `sin`, `tanh` and the like have only absolute error bounds, or none, so they are replaced.
//
// Fast math lets a compiler assume that no operation gives a NaN or an infinity. So where operands
// and result are finite, a function neither computes with such a value nor tests for one to choose
// its result. It may compute one and discard it.

// Zero, from a source that no compiler can see through.
var<private> hidden_zero: u32;

fn opaque(bits: u32) -> u32 {
    return bits + hidden_zero;
}

// The same value, which no compiler can cancel against the operations that made it.
fn settled(x: f32) -> f32 {
    return bitcast<f32>(opaque(bitcast<u32>(x)));
}

fn nan() -> f32 {
    return bitcast<f32>(opaque(0x7fc00000u));
}

fn infinity() -> f32 {
    return bitcast<f32>(opaque(0x7f800000u));
}

fn magnitude(x: f32) -> u32 {
    return bitcast<u32>(x) & 0x7fffffffu;
}

fn is_nan(x: f32) -> bool {
    return magnitude(x) > 0x7f800000u;
}

fn is_finite(x: f32) -> bool {
    return magnitude(x) < 0x7f800000u;
}

fn with_sign(size: f32, signed: f32) -> f32 {
    return bitcast<f32>(magnitude(size) | (bitcast<u32>(signed) & 0x80000000u));
}

fn equal(a: f32, b: f32) -> bool {
    return (a == b) & !is_nan(a) & !is_nan(b);
}

fn less(a: f32, b: f32) -> bool {
    return (b > a) & !is_nan(a) & !is_nan(b);
}

fn less_or_equal(a: f32, b: f32) -> bool {
    return (b >= a) & !is_nan(a) & !is_nan(b);
}

fn maximum(a: f32, b: f32) -> f32 {
    return select(select(max(a, b), a, is_nan(a)), b, is_nan(b));
}

fn minimum(a: f32, b: f32) -> f32 {
    return select(select(min(a, b), a, is_nan(a)), b, is_nan(b));
}

fn rectify(x: f32) -> f32 {
    return select(max(x, 0.0), x, is_nan(x));
}

fn signum(x: f32) -> f32 {
    return select(select(with_sign(1.0, x), 0.0, magnitude(x) == 0u), x, is_nan(x));
}

// Some drivers clamp the argument, which turns a NaN into a number.
fn exponential(x: f32) -> f32 {
    return select(exp(x), x, is_nan(x));
}

// Where `fma` is fused, one Newton step makes exact quotients exact, which `floor` relies on.
fn divide(a: f32, b: f32) -> f32 {
    let scale = select(1.0, 0.25, magnitude(b) > 0x7e000000u);
    let top = a * scale;
    let bottom = settled(b * scale);
    let rough = settled(top / bottom);
    let refined = fma(fma(-rough, bottom, top), 1.0 / bottom, rough);
    // The step would overflow next to the greatest float, and in a subnormal's reciprocal.
    let is_inside = (max(abs(top), abs(rough)) < 3.4e38) & (abs(bottom) > 1e-38);
    return select(rough, refined, is_inside & (magnitude(rough) != 0u));
}

// A subnormal counts as zero. The Newton step would overflow next to the greatest float.
fn square_root(x: f32) -> f32 {
    let rough = settled(sqrt(x));
    let root = select(rough, fma(fma(-rough, rough, x), 0.5 / rough, rough), x < 3.4e38);
    let zero = bitcast<f32>(bitcast<u32>(x) & 0x80000000u);
    return select(select(root, nan(), bitcast<i32>(x) < 0), zero, magnitude(x) < 0x00800000u);
}

// Long division of the significands, so the remainder is exact.
fn remainder(a: f32, b: f32) -> f32 {
    if !is_finite(a) || is_nan(b) || magnitude(b) < 0x00800000u {
        return nan();
    }
    if magnitude(a) < magnitude(b) {
        return a;
    }
    let divisor = (magnitude(b) & 0x7fffffu) | 0x800000u;
    var rest = ((magnitude(a) & 0x7fffffu) | 0x800000u) % divisor;
    for (var left = (magnitude(a) >> 23u) - (magnitude(b) >> 23u); left > 0u;
        left -= min(left, 8u)) {
        rest = (rest << min(left, 8u)) % divisor;
    }
    let fraction = settled(f32(rest) / 8388608.0);
    return with_sign(fraction * bitcast<f32>(magnitude(b) & 0x7f800000u), a);
}

fn exp_minus_one(x: f32) -> f32 {
    let tail = 1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0 + x * (1.0 / 40320.0)));
    let series = x + x * x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * tail)));
    return select(exponential(x) - 1.0, series, magnitude(x) < 0x3f000000u);
}

// log(1 + x) for x from -0.3 to 0.5, as 2 atanh(x / (2 + x)).
fn log_near_one(x: f32) -> f32 {
    let s = x / (2.0 + x);
    let z = s * s;
    return s * (2.0 + z * (2.0 / 3.0
        + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0 + z * (2.0 / 11.0))))));
}

// For a positive normal x: its nearest power of two, and the logarithm of what is left.
fn log_parts(x: f32) -> vec2<f32> {
    let exponent = (bitcast<i32>(x) - 0x3f3504f3) >> 23u;
    return vec2(f32(exponent),
        log_near_one(bitcast<f32>(bitcast<i32>(x) - (exponent << 23u)) - 1.0));
}

fn logarithm(x: f32) -> f32 {
    let parts = log_parts(x);
    let finite = select(x, fma(parts.x, 0.6931471806, parts.y), is_finite(x));
    return select(select(finite, nan(), bitcast<i32>(x) < 0), -infinity(),
        magnitude(x) < 0x00800000u);
}

fn log_one_plus(x: f32) -> f32 {
    return select(logarithm(1.0 + x), log_near_one(x), magnitude(x) < 0x3e900000u);
}

fn power(x: f32, y: f32) -> f32 {
    if magnitude(y) == 0u || equal(x, 1.0) {
        return 1.0;
    }
    if is_nan(x) || is_nan(y) {
        return nan();
    }
    let is_whole = floor(y) == y;
    if is_whole && abs(y) <= 32.0 {
        var base = select(x, divide(1.0, x), y < 0.0);
        var product = 1.0;
        for (var left = u32(abs(y)); left > 0u; left >>= 1u) {
            product = select(product, product * base, (left & 1u) == 1u);
            base *= base;
        }
        return product;
    }
    if x < 0.0 && is_finite(x) && !is_whole {
        return nan();
    }
    var size = 1.0;
    if magnitude(x) < 0x00800000u || !is_finite(x) || abs(y) > 1e12 {
        size = select(select(0.0, infinity(), (abs(x) > 1.0) == (y > 0.0)), 1.0, abs(x) == 1.0);
    } else {
        // The exponent times y's leading bits is exact, so its whole part costs no accuracy.
        let parts = log_parts(abs(x));
        let leading = bitcast<f32>(bitcast<u32>(y) & 0xffffff00u);
        let exact = parts.x * leading;
        let small = parts.x * (y - leading) + parts.y * y * 1.4426950409;
        let whole = clamp(round(exact + small), -250.0, 250.0);
        let half = floor(whole * 0.5);
        let fraction = bitcast<f32>(opaque(bitcast<u32>(exact - whole))) + small;
        size = bitcast<f32>(opaque(bitcast<u32>(exp2(fraction) * exp2(half)))) * exp2(whole - half);
    }
    // Mesa 22 miscompiles a choice between `size` and `with_sign(size, x)`, so the sign is chosen
    // alone.
    let is_odd = is_whole && floor(y * 0.5) != y * 0.5;
    return bitcast<f32>(bitcast<u32>(size) | select(0u, bitcast<u32>(x) & 0x80000000u, is_odd));
}

// The sine and cosine, after Payne and Hanek's exact reduction to an eighth of a turn.
fn sine_and_cosine(x: f32) -> vec2<f32> {
    var angle = abs(x);
    var quadrant = 0u;
    if angle > 0.78 {
        // The bits of 1 / (2 pi), after 32 zeros.
        var bits = array(
            0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u,
            0x7f9458eau,
        );
        let first = (magnitude(x) >> 23u) - 118u;
        var window = vec3<u32>();
        for (var word = 0u; word < 3u; word++) {
            let at = first / 32u + word;
            window[word] = (bits[at] << (first % 32u))
                | ((bits[at + 1u] >> 1u) >> (31u - first % 32u));
        }
        let significand = (magnitude(x) & 0x7fffffu) | 0x800000u;
        let turns = long_add(
            long_multiply(vec2(significand, 0u), window.yx),
            vec2(wide_product(significand, window.z).y, 0u),
        );
        quadrant = (turns.y + 0x20000000u) >> 30u;
        angle = long_to_float(vec2(turns.x, turns.y - (quadrant << 30u))) * 3.4061215800865545e-19;
    }
    let z = angle * angle;
    let s = angle + angle * z * (-1.0 / 6.0
        + z * (1.0 / 120.0 + z * (-1.0 / 5040.0 + z * (1.0 / 362880.0))));
    let c = 1.0 + z * (-0.5 + z * (1.0 / 24.0
        + z * (-1.0 / 720.0 + z * (1.0 / 40320.0 - z * (1.0 / 3628800.0)))));
    let turned = select(vec2(s, c), vec2(c, -s), (quadrant & 1u) == 1u)
        * select(1.0, -1.0, quadrant >= 2u);
    return select(vec2(nan()), vec2(turned.x * with_sign(1.0, x), turned.y), is_finite(x));
}

fn sine(x: f32) -> f32 {
    return sine_and_cosine(x).x;
}

fn cosine(x: f32) -> f32 {
    return sine_and_cosine(x).y;
}

fn tangent(x: f32) -> f32 {
    let both = sine_and_cosine(x);
    return both.x / both.y;
}

// The angle of (x, y), where neither is negative.
fn angle_of(y: f32, x: f32) -> f32 {
    let t = min(x, y) / max(x, y);
    let z = t * t;
    let tail = 0.106367541 + z * (-0.0749544544
        + z * (0.0425876075 + z * (-0.0160050305 + z * 0.0028340643)));
    let angle = t * (0.999999984
        + z * (-0.333330668 + z * (0.199924836 + z * (-0.142025705 + z * tail))));
    return select(select(angle, 1.5707963268 - angle, y > x), nan(), is_nan(x) | is_nan(y));
}

fn arc_tangent(x: f32) -> f32 {
    return with_sign(angle_of(abs(x), 1.0), x);
}

fn arc_sine(x: f32) -> f32 {
    return with_sign(angle_of(abs(x), square_root((1.0 - x) * (1.0 + x))), x);
}

fn arc_cosine(x: f32) -> f32 {
    let angle = angle_of(square_root((1.0 - x) * (1.0 + x)), abs(x));
    return select(angle, 3.1415926536 - angle, x < 0.0);
}

// exp(x) / 2, which is finite a little longer than exp(x).
fn half_exp(x: f32) -> f32 {
    let root = bitcast<f32>(opaque(bitcast<u32>(exponential(0.5 * x))));
    return bitcast<f32>(opaque(bitcast<u32>(0.5 * root))) * root;
}

fn hyperbolic_sine(x: f32) -> f32 {
    let e = exp_minus_one(abs(x));
    return with_sign(select(0.5 * (e + e / (e + 1.0)), half_exp(abs(x)),
        magnitude(x) > 0x41a00000u), x);
}

fn hyperbolic_cosine(x: f32) -> f32 {
    return half_exp(x) + half_exp(-x);
}

fn hyperbolic_tangent(x: f32) -> f32 {
    let e = exp_minus_one(2.0 * min(abs(x), 10.0));
    return select(with_sign(select(e / (e + 2.0), 1.0, abs(x) > 9.0), x), x, is_nan(x));
}

fn area_sine(x: f32) -> f32 {
    let small = log_one_plus(abs(x) + x * x / (1.0 + sqrt(1.0 + x * x)));
    return with_sign(select(small, logarithm(abs(x)) + 0.6931471806, magnitude(x) > 0x46000000u),
        x);
}

fn area_cosine(x: f32) -> f32 {
    let t = x - 1.0;
    let small = log_one_plus(t + square_root(t * (t + 2.0)));
    return select(select(small, logarithm(x) + 0.6931471806, magnitude(x) > 0x46000000u), nan(),
        less(x, 1.0));
}

fn area_tangent(x: f32) -> f32 {
    return 0.5 * (log_one_plus(x) - log_one_plus(-x));
}

fn error_function(x: f32) -> f32 {
    let z = x * x;
    let near_tail = -0.0268543288
        + z * (0.00518931194 + z * (-0.000801885499 + z * 7.88249711e-05));
    let near = x * (1.12837917 + z * (-0.376126269 + z * (0.112835975 + z * near_tail)));
    let t = min(abs(x), 4.0);
    let far_tail = -0.148758387 + t * (0.0315109225 + t * (-0.0042544297 + t * 0.000269137226));
    let far = 1.0 - exp2(-0.000493347377 + t * (-1.6260456 + t * (-0.920645001 + t * far_tail)));
    return select(near, with_sign(far, x), abs(x) >= 1.0 && !is_nan(x));
}

// Below -88.7 the exponential overflows. The NaN test comes last, so no other need heed a NaN.
fn logistic(x: f32) -> f32 {
    return select(select(1.0 / (1.0 + exp(-x)), 0.0, x < -88.7), x, is_nan(x));
}

// The nearest f16, as an f32. Conversions may truncate, so this goes by bits.
fn round_to_f16(x: f32) -> f32 {
    let size = magnitude(x);
    let normal = bitcast<f32>((size + 0xfffu + ((size >> 13u) & 1u)) & 0xffffe000u);
    let finite = select(normal, round(abs(x) * 16777216.0) * (1.0 / 16777216.0),
        size < 0x38800000u);
    return select(with_sign(select(finite, infinity(), size >= 0x477ff000u), x), x, is_nan(x));
}

fn round_to_bf16(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    return bitcast<f32>(select(bits + 0x7fffu + ((bits >> 16u) & 1u), 0x7fc00000u, is_nan(x))
        & 0xffff0000u);
}

// The bits of a value that f16 holds exactly.
fn encode_f16(x: f32) -> u32 {
    let size = magnitude(x);
    let finite = select((size >> 13u) - 0x1c000u, u32(abs(x) * 16777216.0), size < 0x38800000u);
    let special = select(0x7c00u, 0x7e00u, is_nan(x));
    return select(special, finite, is_finite(x)) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn decode_f16(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let finite = select((size + 0x1c000u) << 13u, bitcast<u32>(f32(size) * (1.0 / 16777216.0)),
        size < 0x400u);
    return bitcast<f32>(select(finite, (size << 13u) | 0x7f800000u, size >= 0x7c00u)
        | ((bits & 0x8000u) << 16u));
}

// A word that orders as the float does, with the zeros equal and NaN greatest.
fn sort_key(x: f32) -> u32 {
    let size = magnitude(x);
    return select(select(0x80000000u + size, 0x80000000u - size, bitcast<i32>(x) < 0), 0xffffffffu,
        is_nan(x));
}
