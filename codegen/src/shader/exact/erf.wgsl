// The error function. To give its bits, it rounds where `libm` does and uses its rational fits,
// which come from fdlibm by way of FreeBSD and musl. A table has the coefficients of a numerator
// and a denominator, from the constant term up. Neighbouring ranges share their code, because a
// subgroup usually has operands in both.

// erf(x) / x - 1 in x^2, below 0.84375.
const ERF_NEAR_ZERO = array(
    vec2(0x1.06eba8p-3f, 1.0),
    vec2(-0x1.4cd7d6p-2f, 0x1.97779cp-2f),
    vec2(-0x1.d2a51ep-6f, 0x1.0a54c6p-4f),
    vec2(-0x1.7a2912p-8f, 0x1.4d022cp-8f),
    vec2(-0x1.8ead62p-16f, 0x1.15dc92p-13f),
    vec2(0.0, -0x1.09c434p-18f),
    vec2(0.0, 0.0),
);

// erf(x) - `ERF_OFFSET` in x - 1, from there to 1.25.
const ERF_NEAR_ONE = array(
    vec2(-0x1.359b8cp-9f, 1.0),
    vec2(0x1.a8d00ap-2f, 0x1.b3e662p-4f),
    vec2(-0x1.7d241p-2f, 0x1.14af0ap-1f),
    vec2(0x1.45fca8p-2f, 0x1.2635cep-4f),
    vec2(-0x1.c63984p-4f, 0x1.02660ep-3f),
    vec2(0x1.22a366p-5f, 0x1.bedc26p-7f),
    vec2(-0x1.1bf38p-9f, 0x1.88b546p-7f),
);

// A number near erf(1).
const ERF_OFFSET = 0x1.b0ac16p-1f;

// log(x erfc(x)) + x^2 + 0.5625 in 1 / x^2, from there to 1 / 0.35.
const ERFC_NEAR = array(
    vec2(-0x1.434126p-7f, 1.0),
    vec2(-0x1.63416ep-1f, 0x1.3a6b9cp4f),
    vec2(-0x1.51e044p3f, 0x1.1350c6p7f),
    vec2(-0x1.f300aep5f, 0x1.b290dep8f),
    vec2(-0x1.44cb18p7f, 0x1.42b192p9f),
    vec2(-0x1.7135cep7f, 0x1.ad0216p8f),
    vec2(-0x1.452656p6f, 0x1.b28a3ep6f),
    vec2(-0x1.3a0efcp3f, 0x1.a47ef8p2f),
    vec2(0.0, -0x1.eeff2ep-5f),
);

// The same, beyond.
const ERFC_FAR = array(
    vec2(-0x1.434124p-7f, 1.0),
    vec2(-0x1.993ba8p-1f, 0x1.e568b2p4f),
    vec2(-0x1.1c2096p4f, 0x1.45cae2p8f),
    vec2(-0x1.4145d4p7f, 0x1.802eb2p10f),
    vec2(-0x1.3ec882p9f, 0x1.8ffb76p11f),
    vec2(-0x1.004616p10f, 0x1.3f219cp11f),
    vec2(-0x1.e384eap8f, 0x1.da874ep8f),
    vec2(0.0, -0x1.670e24p4f),
    vec2(0.0, 0.0),
);

fn horner_vec2(sums: vec2<f32>, x: f32, coefficients: vec2<f32>) -> vec2<f32> {
    return vec2(horner(sums.x, x, coefficients.x), horner(sums.y, x, coefficients.y));
}

// From 2^-28 to 1.25.
fn central_erf(x: f32) -> f32 {
    let is_near_one = x >= 0.84375;
    let s = select(times(x, x), minus(x, 1.0), is_near_one);
    var sums = select(ERF_NEAR_ZERO[6], ERF_NEAR_ONE[6], is_near_one);
    sums = horner_vec2(sums, s, select(ERF_NEAR_ZERO[5], ERF_NEAR_ONE[5], is_near_one));
    sums = horner_vec2(sums, s, select(ERF_NEAR_ZERO[4], ERF_NEAR_ONE[4], is_near_one));
    sums = horner_vec2(sums, s, select(ERF_NEAR_ZERO[3], ERF_NEAR_ONE[3], is_near_one));
    sums = horner_vec2(sums, s, select(ERF_NEAR_ZERO[2], ERF_NEAR_ONE[2], is_near_one));
    sums = horner_vec2(sums, s, select(ERF_NEAR_ZERO[1], ERF_NEAR_ONE[1], is_near_one));
    sums = horner_vec2(sums, s, select(ERF_NEAR_ZERO[0], ERF_NEAR_ONE[0], is_near_one));
    let fit = over(sums.x, sums.y);
    return select(horner(x, fit, x), minus(1.0, minus(1.0 - ERF_OFFSET, fit)), is_near_one);
}

// From 1.25 to 4.
fn outer_erf(x: f32) -> f32 {
    let is_far = word_of(x) >= 0x4036db6du;
    let s = over(1.0, times(x, x));
    var sums = select(ERFC_NEAR[8], ERFC_FAR[8], is_far);
    sums = horner_vec2(sums, s, select(ERFC_NEAR[7], ERFC_FAR[7], is_far));
    sums = horner_vec2(sums, s, select(ERFC_NEAR[6], ERFC_FAR[6], is_far));
    sums = horner_vec2(sums, s, select(ERFC_NEAR[5], ERFC_FAR[5], is_far));
    sums = horner_vec2(sums, s, select(ERFC_NEAR[4], ERFC_FAR[4], is_far));
    sums = horner_vec2(sums, s, select(ERFC_NEAR[3], ERFC_FAR[3], is_far));
    sums = horner_vec2(sums, s, select(ERFC_NEAR[2], ERFC_FAR[2], is_far));
    sums = horner_vec2(sums, s, select(ERFC_NEAR[1], ERFC_FAR[1], is_far));
    sums = horner_vec2(sums, s, select(ERFC_NEAR[0], ERFC_FAR[0], is_far));
    // The first 11 bits of `x` have an exact square.
    let high = float_of(word_of(x) & 0xffffe000u);
    let coarse = exp_of(horner(-high, high, -0.5625));
    let fine = exp_of(horner(minus(high, x), plus(high, x), over(sums.x, sums.y)));
    return minus(1.0, over(times(coarse, fine), x));
}

// Below 2^-28: (8 x + c x) / 8, where c is 8 (2 / sqrt(pi) - 1). Any step may be subnormal.
fn tiny_erf(size: u32) -> u32 {
    let part = in_least_units(soft_multiply(0x3f8375d4u, size));
    return from_least_units(times(0.125, horner(8.0, in_least_units(size), part)));
}

fn exact_erf(a: u32) -> u32 {
    let size = size_of(a);
    // From 4 up, erfc is less than half an ulp of 1.
    var result = ONE_WORD;
    if is_between(size, 0x31800000u, 0x3fa00000u) {
        result = word_of(central_erf(float_of(size)));
    } else if is_between(size, 0x3fa00000u, 0x40800000u) {
        result = word_of(outer_erf(float_of(size)));
    } else if ONE_WORD > size {
        result = tiny_erf(size);
    }
    return unless_nan(a, (a & SIGN_BIT) | result);
}
