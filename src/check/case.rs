//! One kernel on one input, with the answer that it should give.

use std::{
    rc::Rc,
    sync::{Arc, atomic::AtomicBool},
};

use crate::{
    error::Result,
    gpu::{Buffer, Commands, Courier, Gpu, Usage},
    program::Combine,
    random::Random,
    size::MIB,
};

/// What a case needs to set itself up and run.
pub struct Rig {
    pub commands: Commands,
    pub courier: Courier,
    pub random: Random,
}

impl Rig {
    pub fn new(gpu: &Arc<Gpu>, interrupt: Arc<AtomicBool>) -> Result<Self> {
        let commands = Commands::new(gpu, Arc::default(), interrupt)?;
        let courier = Courier::new(gpu, 4 * MIB)?;
        Ok(Self { commands, courier, random: Random::new(7) })
    }

    pub fn empty(&self, words: u32) -> Result<Rc<Buffer>> {
        self.commands.gpu.allocate("test data", 4 * u64::from(words), Usage::Storage).map(Rc::new)
    }

    pub fn upload<T: bytemuck::Pod>(&mut self, values: &[T]) -> Result<Rc<Buffer>> {
        let buffer = self.commands.gpu.allocate("test data", size_of_val(values) as u64, Usage::Storage)?;
        self.courier.write(&mut self.commands, &buffer, 0, bytemuck::cast_slice(values))?;
        Ok(Rc::new(buffer))
    }

    /// Values from -1 to 1, on the host and on the device.
    pub fn noise(&mut self, count: u32) -> Result<(Vec<f32>, Rc<Buffer>)> {
        let values = self.random.values(count);
        let buffer = self.upload(&values)?;
        Ok((values, buffer))
    }
}

/// The number is how often it has run before.
pub type Record = Box<dyn Fn(&mut Commands, usize) -> Result<()>>;

pub struct Case {
    pub name: String,
    pub record: Record,
    /// The buffers that hold the result, each with its length in words.
    pub outputs: Vec<(Rc<Buffer>, u32)>,
    /// For a word of an output: its value after one run, and how far off it may be.
    pub expected: Box<dyn Fn(usize, usize) -> (f64, f64)>,
    /// The least that a run must move to and from memory.
    pub bytes: u64,
    pub flops: u64,
}

impl Case {
    /// Runs once, and gives the largest error as a share of what is allowed. Of a long output it
    /// compares only about `most` words.
    pub fn verify(&self, rig: &mut Rig, most: usize) -> Result<f64> {
        (self.record)(&mut rig.commands, 0)?;
        let mut worst = 0.0f64;
        for (output, (buffer, words)) in self.outputs.iter().enumerate() {
            let mut values = vec![0.0f32; *words as usize];
            rig.courier.read(&mut rig.commands, buffer, 0, bytemuck::cast_slice_mut(&mut values))?;
            for turn in 0..values.len().min(most) {
                let index = if values.len() <= most { turn } else { rig.random.below(*words) as usize };
                let (expected, allowed) = (self.expected)(output, index);
                let error = (f64::from(values[index]) - expected).abs();
                worst = worst.max(if error.is_nan() {
                    f64::MAX
                } else {
                    error / allowed.max(f64::from(f32::MIN_POSITIVE) / 1e9)
                });
            }
        }
        rig.commands.release_buffers()?;
        Ok(worst)
    }
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn dot(a: impl IntoIterator<Item = f64>, b: impl IntoIterator<Item = f64>) -> f64 {
    a.into_iter().zip(b).map(|(a, b)| a * b).sum()
}

/// `length` values from `start`, in double precision.
pub fn wide(values: &[f32], start: usize, length: usize) -> impl Iterator<Item = f64> + Clone {
    values[start..][..length].iter().copied().map(f64::from)
}

pub fn combined(combine: Combine, value: f64, held: f32) -> f64 {
    let held = f64::from(held);
    match combine {
        Combine::Replace => value,
        Combine::Add => value + held,
        Combine::Gate => value * held * sigmoid(held),
    }
}
