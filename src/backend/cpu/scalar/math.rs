//! What the scalar kernels share.

use crate::program::Combine;

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// GELU's approximation of the normal distribution's share between 0 and x.
pub fn tanh_share_from_zero(x: f64) -> f64 {
    0.5 * (2.0 / std::f64::consts::TAU.sqrt() * (x + 0.044715 * x.powi(3))).tanh()
}

pub fn dot<A: Copy + Into<f64>, B: Copy + Into<f64>>(a: &[A], b: &[B]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| a.into() * b.into()).sum()
}

pub fn combine_into(target: &mut f32, combine: Combine, value: f64) {
    let held = f64::from(*target);
    *target = match combine {
        Combine::Replace => value,
        Combine::Add => value + held,
        Combine::Gate => value * held * sigmoid(held),
        Combine::Multiply => value * held,
        Combine::GeluGate => value * held * (0.5 + tanh_share_from_zero(held)),
        Combine::SigmoidGate => value * sigmoid(held),
        Combine::ClampedGate => {
            let limit = f64::from(Combine::CLAMP);
            let gate = held.clamp(f64::MIN, limit);
            (value.clamp(-limit, limit) + 1.0) * gate * sigmoid(f64::from(Combine::CLAMPED_SLOPE) * gate)
        }
    } as f32;
}

/// The `index`th run of so many items.
pub fn nth<T>(items: &[T], index: u32, width: u32) -> &[T] {
    &items[index as usize * width as usize..][..width as usize]
}

pub fn nth_mut<T>(items: &mut [T], index: u32, width: u32) -> &mut [T] {
    &mut items[index as usize * width as usize..][..width as usize]
}
