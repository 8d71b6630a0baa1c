// The calibration's two kernels. All their data are zeros, which the driver cannot know.

@group(0) @binding(0) var<storage, read> source: array<vec4<f32>>;
@group(0) @binding(1) var<storage, read_write> sink: array<vec4<f32>>;
@group(0) @binding(2) var<uniform> trips: vec4<u32>;

// Four steps of four chains. They are not linear, so no compiler can merge them.
fn advanced(start: vec4<f32>, shift: vec4<f32>) -> vec4<f32> {
    let first = fma(start, start, shift);
    let second = fma(first, first, shift);
    let third = fma(second, second, shift);
    return fma(third, third, shift);
}

// 128 multiply-adds a trip, in 16 independent chains, so that one workgroup keeps a core busy.
@compute @workgroup_size(256)
fn multiply(@builtin(local_invocation_index) thread: u32) {
    let shift = source[thread];
    var a = source[thread + 256u];
    var b = source[thread + 512u];
    var c = source[thread + 768u];
    var d = source[thread + 1024u];
    for (var trip = 0u; trip < trips.x; trip++) {
        a = advanced(advanced(a, shift), shift);
        b = advanced(advanced(b, shift), shift);
        c = advanced(advanced(c, shift), shift);
        d = advanced(advanced(d, shift), shift);
    }
    let sum = a + b + c + d;
    if any(sum != vec4(0.0)) {
        sink[thread] = sum;
    }
}

@compute @workgroup_size(256)
fn copy(@builtin(global_invocation_id) at: vec3<u32>) {
    sink[at.x] = source[at.x];
}
