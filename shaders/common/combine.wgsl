// How a result meets what its output already holds. `how` is a `Combine` of src/program/mapping.rs.

#include "common/activations.wgsl"

fn combined(how: u32, held: f32, value: f32) -> f32 {
    if how == 1u {
        return held + value;
    }
    if how == 3u {
        return held * value;
    }
    // All the gates are `a * b * sigmoid(c)`.
    var a = value;
    var b = select(held, 1.0, how == 5u);
    var c = held;
    if how == 4u {
        c = gelu_argument(held);
    } else if how == 6u {
        // Written so that a NaN stays one.
        a = select(value, sign(value) * 7.0, abs(value) > 7.0) + 1.0;
        b = select(held, 7.0, held > 7.0);
        c = 1.702 * b;
    }
    return a * (b * sigmoid(c));
}
