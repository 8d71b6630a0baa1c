// IEEE arithmetic on words. The device does the operation, a range test finds where it may be
// wrong, and a rare branch does those cases in software.
//
// The forms for four lanes mend zeros and infinities at once, since they are common. Other cases
// go to a loop with a hidden bound, which keeps one copy of the slow path.

// 2^-100. A subnormal addend is less than a quarter of its ulp, and a difference with it is not
// subnormal.
const LEAST_QUICK_ADDEND = 0x0d800000u;

// 2^127. Two smaller numbers have a finite sum, and a device that saturates gives a larger one.
const HUGE_WORD = 0x7f000000u;

fn exact_add(a: u32, b: u32) -> u32 {
    if is_between(max(size_of(a), size_of(b)), LEAST_QUICK_ADDEND, HUGE_WORD) {
        return word_of(plus(float_of(a), float_of(b)));
    }
    return soft_add(a, b);
}

fn exact_add_vec4(a: vec4<u32>, b: vec4<u32>) -> vec4<u32> {
    var sum = bitcast<vec4<u32>>(bitcast<vec4<f32>>(a) + bitcast<vec4<f32>>(b)) + hidden_zero;
    let larger = max(a & vec4(~SIGN_BIT), b & vec4(~SIGN_BIT));
    let is_quick = is_between_vec4(larger, LEAST_QUICK_ADDEND, HUGE_WORD);
    if !all(is_quick) {
        let special = vec4(special_sum(a.x, b.x), special_sum(a.y, b.y), special_sum(a.z, b.z),
            special_sum(a.w, b.w));
        sum = select(special, sum, is_quick);
        if !all(is_quick | is_special_vec4(larger)) {
            for (var lane = 0u; lane < opaque(4u); lane++) {
                sum = vec4(sum.yzw, exact_add(a[lane], b[lane]));
            }
        }
    }
    return sum;
}

fn exact_sub(a: u32, b: u32) -> u32 {
    return exact_add(a, b ^ SIGN_BIT);
}

fn exact_sub_vec4(a: vec4<u32>, b: vec4<u32>) -> vec4<u32> {
    return exact_add_vec4(a, b ^ vec4(SIGN_BIT));
}

// 2^-125. A result this large was not rounded up from a subnormal one.
const LEAST_QUICK_RESULT = 0x01000000u;

// A flushed or special operand leaves the product out of range.
fn exact_mul(a: u32, b: u32) -> u32 {
    let product = word_of(times(float_of(a), float_of(b)));
    if is_between(product, LEAST_QUICK_RESULT, HUGE_WORD) {
        return product;
    }
    return soft_multiply(a, b);
}

fn special_product_vec4(a: vec4<u32>, b: vec4<u32>) -> vec4<u32> {
    return vec4(special_product(a.x, b.x), special_product(a.y, b.y), special_product(a.z, b.z),
        special_product(a.w, b.w));
}

fn exact_mul_vec4(a: vec4<u32>, b: vec4<u32>) -> vec4<u32> {
    var product = bitcast<vec4<u32>>(bitcast<vec4<f32>>(a) * bitcast<vec4<f32>>(b)) + hidden_zero;
    let is_quick = is_between_vec4(product, LEAST_QUICK_RESULT, HUGE_WORD);
    if !all(is_quick) {
        product = select(special_product_vec4(a, b), product, is_quick);
        if !all(is_quick | is_special_vec4(a) | is_special_vec4(b)) {
            for (var lane = 0u; lane < opaque(4u); lane++) {
                product = vec4(product.yzw, soft_multiply(a[lane], b[lane]));
            }
        }
    }
    return product;
}

// A dividend from 2^-76 to 2^48 and a divisor from 2^-48 to 2^48 are within the range of `over`.
fn is_quick_division(a: u32, b: u32) -> bool {
    return is_between(a, RESIDUAL_LIMIT, 0x57800000u) & is_between(b, 0x27800000u, 0x57800000u);
}

fn exact_div(a: u32, b: u32) -> u32 {
    if is_quick_division(a, b) {
        return word_of(over(float_of(a), float_of(b)));
    }
    return soft_divide(a, b);
}

fn exact_div_vec4(a: vec4<u32>, b: vec4<u32>) -> vec4<u32> {
    let x = bitcast<vec4<f32>>(a);
    let y = bitcast<vec4<f32>>(b);
    var ratio = bitcast<vec4<u32>>(
        vec4(over(x.x, y.x), over(x.y, y.y), over(x.z, y.z), over(x.w, y.w)));
    let is_quick = vec4(is_quick_division(a.x, b.x), is_quick_division(a.y, b.y),
        is_quick_division(a.z, b.z), is_quick_division(a.w, b.w));
    if !all(is_quick) {
        let special = vec4(special_quotient(a.x, b.x), special_quotient(a.y, b.y),
            special_quotient(a.z, b.z), special_quotient(a.w, b.w));
        ratio = select(special, ratio, is_quick);
        if !all(is_quick | is_special_vec4(a) | is_special_vec4(b)) {
            for (var lane = 0u; lane < opaque(4u); lane++) {
                ratio = vec4(ratio.yzw, soft_divide(a[lane], b[lane]));
            }
        }
    }
    return ratio;
}

// Whether no operand lies strictly between zero and `least`.
fn are_zero_or_at_least(a: u32, b: u32, c: u32, least: u32) -> bool {
    return min(min(a * 2u - 1u, b * 2u - 1u), c * 2u - 1u) >= least * 2u - 1u;
}

// `a * b + c` by the device, or a NaN where that may be wrong.
fn quick_fma(a: u32, b: u32, c: u32) -> u32 {
    let x = float_of(a);
    let y = float_of(b);
    let z = float_of(c);
    if FMA_IS_FUSED {
        let result = opaque(word_of(fma(x, y, z)));
        let is_right = are_zero_or_at_least(a, b, c, NORMAL_WORD)
            & is_between(result, LEAST_QUICK_RESULT, HUGE_WORD);
        return select(NAN_WORD, result, is_right);
    }
    // Boldo and Melquiond: the errors of the product and of the sum are added, rounding to odd.
    let product = times(x, y);
    let sum = plus(product, z);
    let first = product_error(x, y, product);
    let second = sum_error(product, z, sum);
    let both = word_of(plus(first, second));
    let lost = word_of(sum_error(first, second, float_of(both)));
    let odd = select((both - ((both ^ lost) >> 31u)) | 1u, both, size_of(lost) == 0u);
    let result = word_of(plus(sum, float_of(odd)));
    // Below 2^126, no step overflows.
    let is_right = are_zero_or_at_least(a, b, c, LEAST_QUICK_ADDEND)
        & is_between(word_of(product), RESIDUAL_LIMIT, HUGE_WORD - NORMAL_WORD)
        & (HUGE_WORD - NORMAL_WORD > size_of(c)) & (size_of(result) != 0u);
    return select(NAN_WORD, result, is_right);
}

fn exact_fma(a: u32, b: u32, c: u32) -> u32 {
    let result = quick_fma(a, b, c);
    if result != NAN_WORD {
        return result;
    }
    return soft_fma(a, b, c);
}

fn exact_fma_vec4(a: vec4<u32>, b: vec4<u32>, c: vec4<u32>) -> vec4<u32> {
    var result = vec4(quick_fma(a.x, b.x, c.x), quick_fma(a.y, b.y, c.y), quick_fma(a.z, b.z, c.z),
        quick_fma(a.w, b.w, c.w));
    let is_quick = result != vec4(NAN_WORD);
    if !all(is_quick) {
        let product = special_product_vec4(a, b);
        let special = vec4(special_sum(product.x, c.x), special_sum(product.y, c.y),
            special_sum(product.z, c.z), special_sum(product.w, c.w));
        result = select(special, result, is_quick);
        let is_mended = is_special_vec4(a) | is_special_vec4(b)
            | !is_between_vec4(c, 0u, INFINITE_WORD);
        if !all(is_quick | is_mended) {
            for (var lane = 0u; lane < opaque(4u); lane++) {
                result = vec4(result.yzw, soft_fma(a[lane], b[lane], c[lane]));
            }
        }
    }
    return result;
}

fn exact_sqrt(a: u32) -> u32 {
    // A subnormal operand is scaled by 2^150, an even power, and its root by 2^-75.
    let is_subnormal = NORMAL_WORD > a;
    let root = word_of(root_of(select(float_of(a), f32(a * 2u), is_subnormal)));
    let special = select(NAN_WORD, a, (size_of(a) == 0u) | (a == INFINITE_WORD));
    return select(root - select(0u, 75u << 23u, is_subnormal), special,
        a - 1u >= INFINITE_WORD - 1u);
}

// Long division of the significands, eight bits at a time. The remainder is exact.
fn exact_rem(a: u32, b: u32) -> u32 {
    if (size_of(a) >= INFINITE_WORD) | (size_of(b) - 1u >= INFINITE_WORD) {
        return NAN_WORD;
    }
    if size_of(b) > size_of(a) {
        return a;
    }
    let divisor = significand_of(b);
    var rest = significand_of(a) % divisor;
    for (var left = u32(exponent_of(a) - exponent_of(b)); left > 0u; left -= min(left, 8u)) {
        rest = (rest << min(left, 8u)) % divisor;
    }
    let size = soft_scale(f32(rest), exponent_of(b) - (127 + 23));
    return (a & SIGN_BIT) | select(size, 0u, rest == 0u);
}
