// GELU in place: EXACT, or by its usual approximation with tanh. A thread takes one value.
// Workgroups: x over a row's values, y over rows.

struct Parameters {
    width: u32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read_write> values: array<f32>; // [row, width]

#include "common/activations.wgsl"

// The normal distribution's share below x.
fn share_below(x: f32) -> f32 {
#if EXACT
    // Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of erf.
    let z = min(abs(x) * 0.70710678, 9.0);
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-z * z);
    return select(1.0 - tail, tail, x < 0.0);
#else
    return sigmoid(gelu_argument(x));
#endif
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) at: vec3<u32>) {
    if at.x < p.width {
        let x = values[at.y * p.width + at.x];
        values[at.y * p.width + at.x] = x * share_below(x);
    }
}
