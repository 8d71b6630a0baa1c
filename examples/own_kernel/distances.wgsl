// The squared distance from each point to each centre. A thread has one pair.

@group(0) @binding(0) var<storage, read> points: array<f32>;
@group(0) @binding(1) var<storage, read> centres: array<f32>;
@group(0) @binding(2) var<storage, read_write> distances: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= POINTS * CENTRES {
        return;
    }
    var sum = 0.0;
    for (var axis = 0u; axis < AXES; axis++) {
        let offset = points[id.x / CENTRES * AXES + axis] - centres[id.x % CENTRES * AXES + axis];
        sum += offset * offset;
    }
    distances[id.x] = sum;
}
