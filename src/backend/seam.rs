//! What every processor offers the runtime.

use std::{any::Any, ops::Range, sync::Arc};

use super::{
    buffer::{Buffer, Place},
    host_block::HostBlock,
    info::{DeviceInfo, Upload},
    kernel::Kernel,
    ledger::{Claim, Ledger},
    memory::DeviceMemory,
    remembered::Remembered,
    window::Window,
};
use crate::{error::Result, trace::Monitor};

/// What a plan must know of a device, beside its free memory.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// Device memory is the host's RAM, but for a carve-out.
    pub shares_host_memory: bool,
    /// It is the host's own processor, so no weight is ever uploaded.
    pub is_cpu: bool,
    /// It should choose experts itself, since the host would have to wait for its scores.
    pub routes_experts: bool,
    pub max_binding_bytes: u64,
    /// The device memory that each of its back ends takes for itself, at most.
    pub backend_bytes: u64,
}

/// An open processor and its memory, which several back ends may share.
pub trait Device: Any + Send + Sync {
    fn info(&self) -> &DeviceInfo;
    /// The driver's name and version, or the instruction set.
    fn driver(&self) -> String;
    fn traits(&self) -> Traits;
    fn ledger(&self) -> &Ledger;
    /// `None` if it cannot tell.
    fn memory(&self) -> Option<DeviceMemory>;
    /// The paths worth trying; the first always works.
    fn uploads(&self) -> Vec<Upload>;
    /// The file in which something measured here is kept, if there is one.
    fn remembered(&self, subject: &str) -> Option<Remembered>;
    /// Grows with each allocation and each compiled kernel. Work during which it grows is slower
    /// than it will be again.
    fn warm_up_count(&self) -> u64;
    /// Fails once the device is lost or has reported any fault.
    fn check(&self) -> Result<()>;
    fn backend(self: Arc<Self>, monitor: Monitor) -> Result<Box<dyn Backend>>;
}

/// A place in the order of submissions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Submission(pub(super) u64);

/// Whole words to be read from a buffer.
pub struct Read<'a> {
    pub source: &'a Buffer,
    pub offset: u64,
    pub target: &'a mut [u8],
}

impl<'a> Read<'a> {
    /// The items from the `first`, in a buffer of such items.
    pub fn items<T: bytemuck::Pod>(source: &'a Buffer, first: usize, target: &'a mut [T]) -> Self {
        Self { source, offset: (first * size_of::<T>()) as u64, target: bytemuck::cast_slice_mut(target) }
    }
}

/// A buffer that reader threads fill again and again.
pub trait Staging: Send {
    fn buffer(&self) -> &Buffer;
    /// Gives the host the first `bytes`. The device must be done with them.
    fn open(&self, bytes: u64) -> Result<Window>;
    /// Hands it back to the device, once every window is dropped.
    fn close(&self);
}

/// A queue of work on one device. Work runs in the order of the calls, which may return before it has.
pub trait Backend: Any + Send {
    fn monitor(&self) -> &Monitor;

    /// The memory starts as zeros.
    fn allocate(&self, label: &str, bytes: u64, place: Place) -> Result<Buffer>;
    /// The host's view of a buffer, if readers can fill it where it lies.
    fn window(&self, buffer: &Buffer) -> Option<Window>;
    /// `None` if the driver will not have this path.
    fn staging(&self, upload: Upload, bytes: u64) -> Result<Option<Box<dyn Staging>>>;
    /// Shows host memory to the device, if the budget and the driver allow. A GPU can only copy from it.
    fn pin(&self, block: &HostBlock, claim: Claim) -> Option<Buffer>;
    /// Gives [`Self::write`] so much device memory to work in, in place of what it had.
    fn resize_transfers(&mut self, bytes: u64) -> Result<()>;

    fn write(&mut self, target: &Buffer, offset: u64, bytes: &[u8]) -> Result<()>;
    /// Between two different buffers.
    fn copy(&mut self, source: &Buffer, range: Range<u64>, target: &Buffer, offset: u64);
    /// A copy of weights, which the profile times.
    fn upload(&mut self, source: &Buffer, range: Range<u64>, target: &Buffer, offset: u64) -> Result<()>;
    fn run(&mut self, kernel: Kernel) -> Result<()>;
    /// Runs nothing but multiply-adds for a moment, on a GPU at most so many, and says how many.
    fn run_peak(&mut self, scratch: &Buffer, most: u64) -> Result<u64>;
    /// Waits once for all the work so far, proves that it ran, and makes all of these reads.
    fn read(&mut self, reads: &mut [Read]) -> Result<()>;

    /// Starts the work so far.
    fn submit(&mut self) -> Result<Submission>;
    fn is_done(&self, submission: Submission) -> Result<bool>;
    fn wait(&mut self, submission: Submission) -> Result<()>;
    /// Waits for all the work so far, and brings the trace's times up to date.
    fn finish(&mut self) -> Result<()>;
    /// Finishes, and lets go of every buffer that was used, so that dropping one frees it.
    fn release_buffers(&mut self) -> Result<()>;
}
