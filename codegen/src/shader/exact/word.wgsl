// Under Exact a float is held as a word, the u32 with an f32's bits, because devices flush and
// alter floats in registers. Here are the functions that only sort words or change their signs.

const SIGN_BIT = 0x80000000u;

const INFINITE_WORD = 0x7f800000u;

// The one NaN that arithmetic gives.
const NAN_WORD = 0x7fc00000u;

const ONE_WORD = 0x3f800000u;

// The least normal number, 2^-126. It is also a significand's leading bit, and the exponent's last.
const NORMAL_WORD = 0x00800000u;

fn size_of(a: u32) -> u32 {
    return a & ~SIGN_BIT;
}

// Whether `low <= |a| < high`. Doubling drops the sign.
fn is_between(a: u32, low: u32, high: u32) -> bool {
    return (high - low) * 2u > (a - low) * 2u;
}

fn is_between_vec4(a: vec4<u32>, low: u32, high: u32) -> vec4<bool> {
    return vec4((high - low) * 2u) > (a - low) * 2u;
}

// Whether `a` is a zero, an infinity or a NaN.
fn is_special(a: u32) -> bool {
    return !is_between(a, 1u, INFINITE_WORD);
}

fn is_special_vec4(a: vec4<u32>) -> vec4<bool> {
    return !is_between_vec4(a, 1u, INFINITE_WORD);
}

// `result`, unless `a` is a NaN.
fn unless_nan(a: u32, result: u32) -> u32 {
    return select(result, NAN_WORD, size_of(a) > INFINITE_WORD);
}

fn exact_canonical(a: u32) -> u32 {
    return unless_nan(a, a);
}

fn exact_neg(a: u32) -> u32 {
    return unless_nan(a, a ^ SIGN_BIT);
}

fn exact_abs(a: u32) -> u32 {
    return unless_nan(a, size_of(a));
}

fn exact_sign(a: u32) -> u32 {
    return unless_nan(a, select((a & SIGN_BIT) | ONE_WORD, 0u, size_of(a) == 0u));
}

fn exact_relu(a: u32) -> u32 {
    return unless_nan(a, select(a, 0u, a >= SIGN_BIT));
}

fn is_ordered(a: u32, b: u32) -> bool {
    return INFINITE_WORD >= max(size_of(a), size_of(b));
}

// Whether `a` comes after `b`, with -0 before +0. Words order as i32s do, unless both are negative.
fn comes_after(a: u32, b: u32) -> bool {
    return (bitcast<i32>(a) > bitcast<i32>(b)) != ((a & b) >= SIGN_BIT);
}

fn exact_max(a: u32, b: u32) -> u32 {
    return select(NAN_WORD, select(b, a, comes_after(a, b)), is_ordered(a, b));
}

fn exact_min(a: u32, b: u32) -> u32 {
    return select(NAN_WORD, select(a, b, comes_after(a, b)), is_ordered(a, b));
}

// A word that orders as the number does, with the zeros equal.
fn rank_of(a: u32) -> u32 {
    return select(SIGN_BIT + a, SIGN_BIT - size_of(a), a >= SIGN_BIT);
}

fn exact_equal(a: u32, b: u32) -> bool {
    return ((a == b) | (size_of(a | b) == 0u)) & (INFINITE_WORD >= size_of(a));
}

fn exact_less(a: u32, b: u32) -> bool {
    return (rank_of(b) > rank_of(a)) & is_ordered(a, b);
}

fn exact_less_or_equal(a: u32, b: u32) -> bool {
    return (rank_of(b) >= rank_of(a)) & is_ordered(a, b);
}

// NaN is greatest.
fn exact_sort_key(a: u32) -> u32 {
    return select(rank_of(a), 0xffffffffu, size_of(a) > INFINITE_WORD);
}
