// Pairs of f32s, whose unrounded sum holds about 45 bits. They approximate what `libm` computes in
// f64, and a rounding test tells whether that is close enough to give its f32. The low part is a
// few ulps of the high one at most, so the order and rounding of its terms do not matter.

fn pair_sum(x: f32, y: f32) -> vec2<f32> {
    let sum = plus(x, y);
    return vec2(sum, sum_error(x, y, sum));
}

fn pair_product(x: f32, y: f32) -> vec2<f32> {
    let product = times(x, y);
    return vec2(product, product_error(x, y, product));
}

fn pair_add(a: vec2<f32>, b: vec2<f32>) -> vec2<f32> {
    let sum = pair_sum(a.x, b.x);
    return vec2(sum.x, sum.y + a.y + b.y);
}

fn pair_multiply(a: vec2<f32>, b: vec2<f32>) -> vec2<f32> {
    let product = pair_product(a.x, b.x);
    return vec2(product.x, product.y + a.x * b.y + a.y * b.x);
}

// `a * b + c`, where `c` is the larger term, so that the sum's error takes two steps (Dekker).
fn pair_horner(a: vec2<f32>, b: vec2<f32>, c: vec2<f32>) -> vec2<f32> {
    let product = pair_multiply(a, b);
    let sum = plus(c.x, product.x);
    return vec2(sum, minus(product.x, minus(sum, c.x)) + product.y + c.y);
}

fn pair_reciprocal(a: vec2<f32>) -> vec2<f32> {
    let rough = settled(1.0 / a.x);
    let nearly_one = pair_product(rough, a.x);
    let error = minus(minus(1.0, nearly_one.x), nearly_one.y) - rough * a.y;
    return vec2(rough, rough * (error + error * error));
}

// The word that every number within `margin` of the pair rounds to, or a NaN if there is none.
fn rounded_if_clear(a: vec2<f32>, margin: f32) -> u32 {
    let below = word_of(plus(a.x, minus(a.y, margin)));
    let above = word_of(plus(a.x, plus(a.y, margin)));
    return select(NAN_WORD, below, below == above);
}
