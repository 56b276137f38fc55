//! One kernel on one input, run on a device and on the scalar back end.

use std::{
    rc::Rc,
    sync::{Arc, atomic::AtomicBool},
};

use crate::{
    backend::{
        Backend, Buffer, Device, Place, Read,
        cpu::CpuDevice,
        gpu::{GpuBackend, kernels::method::Method},
    },
    error::Result,
    random::Random,
    size::MIB,
    trace::Monitor,
};

/// What a case needs to set itself up and run.
pub struct Harness {
    pub device: Arc<dyn Device>,
    pub backend: Box<dyn Backend>,
    pub random: Random,
    /// What a fixed amount of arithmetic takes when the card is awake; infinite until that is known.
    pub quickest_peak_seconds: f64,
}

impl Harness {
    pub fn new(device: &Arc<dyn Device>, interrupt: &Arc<AtomicBool>) -> Result<Self> {
        let mut backend = device.clone().backend(Monitor::new(interrupt))?;
        backend.resize_transfers(4 * MIB)?;
        Ok(Self {
            device: device.clone(),
            backend,
            random: Random::new(7),
            quickest_peak_seconds: f64::INFINITY,
        })
    }

    pub fn allocate(&self, words: u32) -> Result<Buffer> {
        self.backend.allocate("test data", 4 * u64::from(words), Place::Device)
    }

    /// So many copies are put on the device.
    pub fn copies(&mut self, bytes: Vec<u8>, count: u64) -> Result<Rc<Array>> {
        let buffers = (0..count).map(|_| upload(&mut *self.backend, &bytes)).collect::<Result<_>>()?;
        Ok(Rc::new(Array { bytes, buffers }))
    }

    pub fn array<T: bytemuck::Pod>(&mut self, values: &[T]) -> Result<Rc<Array>> {
        self.copies(bytemuck::cast_slice(values).to_vec(), 1)
    }

    /// Values from -1 to 1.
    pub fn noise(&mut self, count: u32) -> Result<Rc<Array>> {
        let values = self.random.values(count);
        self.array(&values)
    }
}

fn upload(backend: &mut dyn Backend, bytes: &[u8]) -> Result<Buffer> {
    let buffer = backend.allocate("test data", bytes.len() as u64, Place::Device)?;
    backend.write(&buffer, 0, bytes)?;
    Ok(buffer)
}

/// An input or an output: what it starts as, and its copies on the device.
pub struct Array {
    pub bytes: Vec<u8>,
    buffers: Vec<Buffer>,
}

/// Runs kernels on a buffer for each of a case's arrays.
pub type Work = Box<dyn Fn(&mut dyn Backend, &[Buffer]) -> Result<()>>;
/// From an output's number, the place of a word in it and its expected value, how far off it may be.
pub type Tolerance = Box<dyn Fn(usize, usize, f32) -> f64>;

pub struct Case {
    pub name: String,
    pub arrays: Vec<Rc<Array>>,
    /// So many of the first arrays hold the result.
    pub outputs: usize,
    pub work: Work,
    pub tolerance: Tolerance,
    /// In place of the one that a GPU would choose.
    pub method: Option<Method>,
    /// The least that a run must move to and from memory.
    pub bytes: u64,
    pub flops: u64,
}

impl Case {
    /// With one output, within the usual tolerance.
    pub fn new(
        name: String,
        arrays: Vec<Rc<Array>>,
        work: impl Fn(&mut dyn Backend, &[Buffer]) -> Result<()> + 'static,
    ) -> Self {
        let bytes = arrays.iter().map(|array| array.bytes.len() as u64).sum();
        Self {
            name,
            arrays,
            outputs: 1,
            work: Box::new(work),
            tolerance: Box::new(|_, _, _| 2e-5),
            method: None,
            bytes,
            flops: 0,
        }
    }

    /// `turn` is how often it has run before.
    pub fn run(&self, backend: &mut dyn Backend, turn: usize) -> Result<()> {
        let buffers =
            Vec::from_iter(self.arrays.iter().map(|array| array.buffers[turn % array.buffers.len()].clone()));
        if let Some(gpu) = GpuBackend::of(backend) {
            gpu.forced_method = self.method;
        }
        (self.work)(backend, &buffers)
    }

    /// Runs once, and gives the largest error as a share of what is allowed.
    pub fn verify(&self, harness: &mut Harness) -> Result<f64> {
        self.run(&mut *harness.backend, 0)?;
        let mut scalar = CpuDevice::scalar().backend(Monitor::new(&harness.backend.monitor().interrupt))?;
        let buffers =
            self.arrays.iter().map(|array| upload(&mut *scalar, &array.bytes)).collect::<Result<Vec<_>>>()?;
        (self.work)(&mut *scalar, &buffers)?;

        let mut worst = 0.0f64;
        for (output, (array, reference)) in self.arrays.iter().zip(&buffers).take(self.outputs).enumerate() {
            let [mut found, mut expected] = [(); 2].map(|()| vec![0.0f32; array.bytes.len() / 4]);
            harness.backend.read(&mut [Read::items(&array.buffers[0], 0, &mut found)])?;
            scalar.read(&mut [Read::items(reference, 0, &mut expected)])?;
            for (index, (found, expected)) in
                found.into_iter().zip(expected).enumerate().filter(|(_, (a, b))| a.to_bits() != b.to_bits())
            {
                let error = (f64::from(found) - f64::from(expected)).abs();
                let allowed =
                    (self.tolerance)(output, index, expected).max(f64::from(f32::MIN_POSITIVE) / 1e9);
                worst = worst.max(if error.is_nan() { f64::MAX } else { error / allowed });
            }
        }
        harness.backend.release_buffers()?;
        Ok(worst)
    }
}
