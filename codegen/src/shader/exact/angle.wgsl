// Reduces an angle by the nearest multiple of pi / 2. The exact reduction gives what `libm`'s does,
// whose methods and constants come from fdlibm by way of FreeBSD and musl.

const PAIR_HALF_PI = vec2(0x1.921fb6p0f, -0x1.777a5cp-25f);

const DOUBLE_HALF_PI = vec2(0x54442d18u, 0x3ff921fbu);

// The rest of a positive angle below 2^22, as a pair, then the multiple, then how far the rest is
// from the nearest change of multiple, in quarter turns.
fn quick_reduction(x: f32) -> vec4<f32> {
    // 2 / pi, to 72 bits.
    const factor = vec2(0x1.45f306p-1f, 0x1.b9391p-26f);
    const factor_rest = 0x1.529fc2p-52f;
    let first = pair_product(x, factor.x);
    let second = pair_product(x, factor.y);
    let middle = pair_sum(first.y, second.x);
    let rough = round(first.x);
    let count = plus(rough, round(plus(minus(first.x, rough), middle.x)));
    let sum = pair_sum(minus(first.x, count), middle.x);
    let turns = pair_sum(sum.x, settled(sum.y + middle.y + second.y + x * factor_rest));
    return vec4(pair_multiply(turns, PAIR_HALF_PI), count, 0.5 - abs(turns.x));
}

// The rest of a positive angle below 2^28 pi / 2, as a double, then the multiple.
fn medium_reduction(size: u32) -> vec3<u32> {
    const two_over_pi = vec2(0x6dc9c883u, 0x3fe45f30u);
    // 1.5 * 2^52. Adding it rounds to a whole number, which is then the low word.
    const rounder = vec2(0u, 0x43380000u);
    // Above 9 pi / 4, pi / 2 is taken in two parts, of which the first has 25 bits.
    let is_split = size > 0x40e231d5u;
    let high = select(DOUBLE_HALF_PI, vec2(0x50000000u, 0x3ff921fbu), is_split);
    let low = select(DOUBLE_ZERO, vec2(0x611a6263u, 0x3e5110b4u), is_split);
    let x = double_from_single(size);
    var count = 0u;
    var minus_count = DOUBLE_ZERO;
    var last = DOUBLE_ZERO;
    for (var turn = 0u; turn < opaque(4u); turn++) {
        var terms: array<vec2<u32>, 3>;
        switch turn {
            case 0u: { terms = array(x, two_over_pi, rounder); }
            case 1u: { count = last.x; terms = array(double_negate(last), DOUBLE_ONE, rounder); }
            case 2u: { minus_count = last; terms = array(minus_count, high, x); }
            default: { terms = array(minus_count, low, last); }
        }
        last = double_multiply_add(terms);
    }
    return vec3(last, count);
}

// The 96 bits of 2 / pi that start at `first`, where bit 0 follows the point, low word first.
fn two_over_pi_from(first: u32) -> vec3<u32> {
    var bits = array(
        0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu,
    );
    let at = first / 32u;
    let count = vec3(first % 32u);
    let ahead = vec3(bits[at + 2u], bits[at + 1u], bits[at]);
    let behind = vec3(bits[at + 3u], ahead.xy);
    return (ahead << count) | ((behind >> vec3(1u)) >> (31u - count));
}

// The product of a significand and a window of 2 / pi, which has two bits before the point: its
// distance from the nearest whole number, as a long in units of 2^-64, then that number.
fn quarter_turns(significand: u32, window: vec3<u32>) -> vec3<u32> {
    let low = wide_product(significand, window.x);
    let high = long_add(long_multiply(vec2(significand, 0u), window.yz), vec2(low.y, 0u));
    return vec3((high << vec2(2u)) | (vec2(low.x, high.x) >> vec2(30u)),
        (high.y + 0x20000000u) >> 30u);
}

// The same as `medium_reduction` for larger angles, after Payne and Hanek.
fn large_reduction(size: u32) -> vec3<u32> {
    // The angle is its significand times 2^exponent. Earlier bits of 2 / pi make whole turns.
    let exponent = (size >> 23u) - 150u;
    let window = two_over_pi_from(exponent - 2u);
    // `libm` takes 2 / pi in digits of 24 bits. At first it stops `kept` bits after the point of
    // the product, and it goes on if the first `kept - 72` bits of the rest are zeros.
    let kept = 93u - (exponent - 3u) % 24u;
    let shorter = vec3(window.x & (0xffffffffu << (94u - kept)), window.yz);
    var turns = quarter_turns(normal_significand(size), shorter);
    if countLeadingZeros(long_abs(turns.xy).y) + 72u >= kept {
        turns = quarter_turns(normal_significand(size), window);
    }
    // pi / 2 in units of 2^-62. Rounding the product once leads to `libm`'s f32 for every angle.
    const half_pi = vec2(0x10b4611au, 0x6487ed51u);
    let rest = long_abs(turns.xy);
    // No f32 comes within 2^-32 of a multiple, so the high word is not zero.
    let zeros = countLeadingZeros(rest.y);
    let bits = sticky_high_product(long_shift_left(rest, vec2(zeros, 0u)), half_pi);
    return vec3(double_round(turns.y & SIGN_BIT, 1024 - i32(zeros), bits, false), turns.z);
}

fn slow_reduction(size: u32) -> vec3<u32> {
    // From 2^28 pi / 2.
    if size >= 0x4dc90fdbu {
        return large_reduction(size);
    }
    return medium_reduction(size);
}
