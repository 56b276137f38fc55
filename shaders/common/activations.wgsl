// The exponent is clamped because fast-math compilers may mishandle infinity.
fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(select(-x, 80.0, -x > 80.0)));
}

fn silu(x: f32) -> f32 {
    return x * sigmoid(x);
}

// The sigmoid of this is GELU's (1 + tanh(u)) / 2. Some drivers' tanh overflows.
fn gelu_argument(x: f32) -> f32 {
    return 1.59576912 * (x + 0.044715 * x * x * x);
}
