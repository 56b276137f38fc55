//! Rotary position embedding.

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians a position, for each pair of values that turns.
    pub frequencies: Vec<f32>,
    /// For each pair, whether it turns with time (0), height (1) or width (2).
    pub axes: Vec<usize>,
    /// Multiplies every cosine and sine.
    pub magnitude: f32,
}

impl Rope {
    /// Cosine and sine for each pair. The angle is rounded to single precision, as in transformers.
    pub fn cos_sin(&self, position: [u32; 3]) -> impl Iterator<Item = f32> {
        self.frequencies.iter().zip(&self.axes).flat_map(move |(frequency, &axis)| {
            let (sin, cos) = (position[axis] as f32 * frequency).sin_cos();
            [cos * self.magnitude, sin * self.magnitude]
        })
    }
}
