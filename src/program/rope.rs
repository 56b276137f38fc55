//! Rotary position embedding.

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians a position, for each pair of values that turns.
    pub frequencies: Vec<f32>,
    /// For each pair, whether it turns with time (0), height (1) or width (2).
    pub axes: Vec<usize>,
    /// Multiplies every cosine and sine.
    pub magnitude: f32,
    pub long: Option<LongRope>,
    /// Positions are rounded down to multiples of this.
    pub step: u32,
    /// A GGUF file's tensor of divisors is meant for it.
    pub takes_divisors: bool,
}

/// Other frequencies for all the tokens of a long sequence, its first ones too.
#[derive(Clone, Debug, PartialEq)]
pub struct LongRope {
    pub most_short_tokens: u32,
    pub frequencies: Vec<f32>,
}

impl Rope {
    /// Cosine and sine for each pair. The angle is rounded to single precision, as in transformers.
    pub fn cos_sin(&self, position: [u32; 3], is_long: bool) -> impl Iterator<Item = f32> {
        let long = self.long.as_ref().filter(|_| is_long);
        let frequencies = long.map_or(&self.frequencies, |long| &long.frequencies);
        frequencies.iter().zip(&self.axes).flat_map(move |(frequency, &axis)| {
            let (sin, cos) = ((position[axis] / self.step * self.step) as f32 * frequency).sin_cos();
            [cos * self.magnitude, sin * self.magnitude]
        })
    }
}
