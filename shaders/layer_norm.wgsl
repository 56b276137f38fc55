// Layer normalization of each row: y = (x - mean) / sqrt(variance + epsilon) * weight + bias.
// A workgroup a row.

struct Parameters {
    width: u32,
    weight_at: u32,
    bias_at: u32,
    epsilon: f32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> x: array<f32>; // [row, width]
@group(0) @binding(2) var<storage, read> vectors: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;

#include "common/reduce.wgsl"

fn run(workgroup: vec3<u32>, thread: u32) {
    let row = workgroup.x * p.width;
    var sum = 0.0;
    for (var i = thread; i < p.width; i += ${THREADS}u) {
        sum += x[row + i];
    }
    let mean = team_sum(sum, thread) / f32(p.width);
    var squares = 0.0;
    for (var i = thread; i < p.width; i += ${THREADS}u) {
        let centred = x[row + i] - mean;
        squares = fma(centred, centred, squares);
    }
    let scale = inverseSqrt(team_sum(squares, thread) / f32(p.width) + p.epsilon);
    for (var i = thread; i < p.width; i += ${THREADS}u) {
        y[row + i] = fma((x[row + i] - mean) * scale, vectors[p.weight_at + i], vectors[p.bias_at + i]);
    }
}
