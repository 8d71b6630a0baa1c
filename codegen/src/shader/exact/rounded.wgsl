// The device's own arithmetic, with one rounding an operation, for operands and results that are
// normal or zero. Each result passes the barrier, so no compiler can contract or reassociate it.

fn float_of(a: u32) -> f32 {
    return bitcast<f32>(a);
}

fn word_of(x: f32) -> u32 {
    return bitcast<u32>(x);
}

// 2^exponent, which must be normal.
fn two_to(exponent: i32) -> f32 {
    return bitcast<f32>((exponent + 127) << 23u);
}

fn plus(x: f32, y: f32) -> f32 {
    return settled(x + y);
}

fn minus(x: f32, y: f32) -> f32 {
    return settled(x - y);
}

fn times(x: f32, y: f32) -> f32 {
    return settled(x * y);
}

// What `plus(x, y)` lost, exactly (Knuth's two-sum).
fn sum_error(x: f32, y: f32, sum: f32) -> f32 {
    let y_part = minus(sum, x);
    return plus(minus(x, minus(sum, y_part)), minus(y, y_part));
}

// What `times(x, y)` lost. It is exact if the factors are at least 2^-100 and the product at least
// 2^-76. Without `fma`, halves of 12 bits have exact products (Dekker).
fn product_error(x: f32, y: f32, product: f32) -> f32 {
    if FMA_IS_FUSED {
        return settled(fma(x, y, -product));
    }
    let x_high = float_of(word_of(x) & 0xfffff000u);
    let y_high = float_of(word_of(y) & 0xfffff000u);
    let x_low = minus(x, x_high);
    let y_low = minus(y, y_high);
    let first = minus(x_high * y_high, product);
    let second = plus(first, x_high * y_low);
    return plus(plus(second, x_low * y_high), x_low * y_low);
}

// 2^-76. The residual of a product or quotient of this size has no bit below 2^-126.
const RESIDUAL_LIMIT = 0x19800000u;

// `x / y`, where `y` and the quotient are between 2^-125 and 2^125. Below `RESIDUAL_LIMIT`, `x`
// gives some number as tiny as the quotient.
fn over(x: f32, y: f32) -> f32 {
    if !FMA_IS_FUSED {
        return over_in_integers(word_of(x), word_of(y));
    }
    // The quotient is `rough + residual / y`. WGSL bounds the error of `inverse` by 2.5 ulps, so
    // 2^-20 less and more of it bracket that sum. Rounding is monotonic: the answer is one of the
    // two rounded ends, which are equal or adjacent, and the nearer has the smaller residual.
    let inverse = settled(1.0 / y);
    let rough = times(x, inverse);
    let residual = fma(-rough, y, x);
    let near = settled(fma(residual, inverse * (1.0 - 0x1p-20f), rough));
    let far = settled(fma(residual, inverse * (1.0 + 0x1p-20f), rough));
    return select(near, far, abs(fma(-near, y, x)) > abs(fma(-far, y, x)));
}

// No normal quotient is a tie, so its first dropped bit decides the rounding.
fn over_in_integers(a: u32, b: u32) -> f32 {
    let top = normal_significand(a);
    let bottom = normal_significand(b);
    let is_less = u32(bottom > top);
    let exponent = (a >> 23u) - (b >> 23u) + 126u - is_less;
    let size = (exponent << 23u) + ((divide_significands(top << is_less, bottom) + 2u) >> 2u);
    return float_of(select(0u, size, size_of(a) >= RESIDUAL_LIMIT));
}

fn normal_significand(a: u32) -> u32 {
    return (a & (NORMAL_WORD - 1u)) | NORMAL_WORD;
}

// The first 25 bits of a quotient from 1 to 2, then a sticky bit. `bottom` has 24 bits.
fn divide_significands(top: u32, bottom: u32) -> u32 {
    // The estimate is within 16 of the quotient, so the low 32 bits of the residual are all of it.
    let inverse = 1.0 / f32(bottom);
    let estimate = u32(f32(top) * inverse * 0x1p24f);
    let excess = bitcast<i32>((top << 24u) - estimate * bottom);
    // Now the error is less than one, and the exact residual tells on which side.
    let nearest = estimate + bitcast<u32>(i32(round(f32(excess) * inverse)));
    let residual = (top << 24u) - nearest * bottom;
    return ((nearest - (residual >> 31u)) << 1u) | u32(residual != 0u);
}

// The square root of a positive normal number.
fn root_of(x: f32) -> f32 {
    let exponent = (word_of(x) >> 23u) + 127u;
    let scaled = normal_significand(word_of(x)) << (exponent & 1u);
    // The root of `scaled * 2^23` has 24 bits. The estimate is within 16 of it, so the low 32 bits
    // of the residual are all of it.
    let inverse = inverseSqrt(f32(scaled) * 0x1p23f);
    let estimate = u32(f32(scaled) * 0x1p23f * inverse);
    let excess = bitcast<i32>((scaled << 23u) - estimate * estimate);
    // After Newton's step the answer is `lower` or the next. It is the next if the operand exceeds
    // the square of their midpoint, `lower^2 + lower + 1/4`.
    let lower = estimate + bitcast<u32>(i32(floor(f32(excess) * inverse * 0.5)));
    let rounds_up = bitcast<i32>((scaled << 23u) - lower * lower) > bitcast<i32>(lower);
    return float_of((((exponent >> 1u) - 1u) << 23u) + lower + u32(rounds_up));
}
