//! The fixed buffers that streamed buckets pass through.
//!
//! Readers fill a staging buffer. Kernels read a *slot*, which on the mapped path is that buffer itself.

use std::collections::VecDeque;

use crate::{
    backend::{Backend, Buffer, Place, Staging, Submission, Upload, Window},
    error::Result,
};

/// The default has no buffers.
#[derive(Default)]
pub struct Transit {
    pub upload: Option<Upload>,
    pub slots: Vec<Buffer>,
    pub free_slots: Vec<usize>,
    pub staging: Vec<Box<dyn Staging>>,
    /// Each staging buffer can be filled again once its submission is done. The oldest comes first.
    retired: VecDeque<(usize, Submission)>,
}

impl Transit {
    /// Takes at most `slots + lookahead` times `bytes` of device memory. Gives `None` if the driver
    /// will not have this path.
    pub fn new(
        backend: &dyn Backend,
        upload: Upload,
        bytes: u64,
        slots: usize,
        lookahead: usize,
    ) -> Result<Option<Self>> {
        let own_slots = if upload == Upload::Mapped { 0 } else { slots };
        let staging = (own_slots..slots + lookahead).map(|_| backend.staging(upload, bytes));
        let Some(staging) = staging.collect::<Result<Option<Vec<_>>>>()? else { return Ok(None) };
        Ok(Some(Self {
            upload: Some(upload),
            slots: (0..own_slots)
                .map(|_| backend.allocate("weight slot", bytes, Place::Device))
                .collect::<Result<_>>()?,
            free_slots: (0..own_slots).collect(),
            retired: (0..staging.len()).map(|index| (index, Submission::default())).collect(),
            staging,
        }))
    }

    /// The submission after which a staging buffer will be free, unless all are being filled or held.
    pub fn next_free(&self) -> Option<Submission> {
        self.retired.front().map(|&(_, submission)| submission)
    }

    /// Opens the oldest retired staging buffer for the readers, waiting for the device if it must.
    pub fn open(&mut self, backend: &mut dyn Backend, bytes: u64) -> Result<(usize, Window)> {
        let &(index, submission) = self.retired.front().expect("the plan leaves one for every bucket held");
        backend.wait(submission)?;
        let window = self.staging[index].open(bytes)?;
        self.retired.pop_front();
        Ok((index, window))
    }

    /// Lets a staging buffer be filled again after all the work so far.
    pub fn retire(&mut self, backend: &mut dyn Backend, index: usize) -> Result<()> {
        let submitted = backend.submit();
        self.retired.push_back((index, *submitted.as_ref().unwrap_or(&Submission::default())));
        submitted.map(drop)
    }
}
