//! The fixed buffers that travelling parcels pass through.
//!
//! Readers fill a *landing*. Kernels read a *slot*, which on the mapped path is the landing itself.

use std::collections::VecDeque;

use serde::Serialize;

use crate::{
    error::Result,
    gpu::{Buffer, Claim, Commands, Gpu, HostBlock, Staging, Submission, Usage, Window},
};

/// How weights cross from the host to the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Upload {
    /// Through a ring of staging buffers, which works everywhere.
    Ring,
    /// The host writes where kernels read, while they run: for resizable BAR and unified memory.
    Mapped,
    /// The GPU copies straight from host memory, the RAM tier's included (Vulkan).
    Imported,
}

impl Upload {
    pub(crate) fn name(self) -> &'static str {
        ["ring", "mapped", "imported"][self as usize]
    }
}

enum Landing {
    Staging(Staging),
    Host(HostBlock),
}

pub struct Transit {
    pub upload: Upload,
    pub slots: Vec<Buffer>,
    pub free_slots: Vec<usize>,
    landings: Vec<Landing>,
    /// Each can be filled again once its submission is done. The oldest comes first.
    retired: VecDeque<(usize, Submission)>,
}

impl Transit {
    /// Takes at most `slots + lookahead` times `bytes` of device memory. Gives `None` if the driver
    /// will not have this path.
    pub fn new(
        gpu: &Gpu,
        upload: Upload,
        bytes: u64,
        slots: usize,
        lookahead: usize,
    ) -> Result<Option<Self>> {
        let staging = |label, usage| Ok(Some(Landing::Staging(Staging::new(gpu, label, bytes, usage)?)));
        let landing = |_| match upload {
            Upload::Ring => staging("staging", Usage::Staging),
            Upload::Mapped if gpu.capabilities.mappable_storage => {
                staging("mapped slot", Usage::MappedStorage)
            }
            Upload::Mapped => Ok(None),
            Upload::Imported => {
                let mut block = HostBlock::new(bytes)?;
                Ok(block.import(gpu, Claim::Needed).then_some(Landing::Host(block)))
            }
        };
        let (slots, landings) =
            if upload == Upload::Mapped { (0, slots + lookahead) } else { (slots, lookahead) };
        let Some(landings) = (0..landings).map(landing).collect::<Result<Option<Vec<_>>>>()? else {
            return Ok(None);
        };
        Ok(Some(Self {
            upload,
            slots: (0..slots)
                .map(|_| gpu.allocate("weight slot", bytes, Usage::Storage))
                .collect::<Result<_>>()?,
            free_slots: (0..slots).collect(),
            retired: (0..landings.len()).map(|landing| (landing, Submission::default())).collect(),
            landings,
        }))
    }

    pub fn landing(&self, landing: usize) -> &Buffer {
        match &self.landings[landing] {
            Landing::Staging(staging) => &staging.buffer,
            Landing::Host(block) => block.imported().expect("imported when it was made"),
        }
    }

    /// The submission after which a landing will be free, unless all are being filled or held.
    pub fn next_free(&self) -> Option<Submission> {
        self.retired.front().map(|&(_, submission)| submission)
    }

    /// Opens the oldest retired landing for the readers, waiting for the GPU if it must.
    pub fn open(&mut self, commands: &mut Commands, bytes: u64) -> Result<(usize, Window)> {
        let &(landing, submission) =
            self.retired.front().expect("the plan leaves a landing for every parcel held");
        commands.wait(submission)?;
        let window = match &self.landings[landing] {
            Landing::Staging(staging) => staging.open(&commands.gpu, bytes)?,
            Landing::Host(block) => block.window(),
        };
        self.retired.pop_front();
        Ok((landing, window))
    }

    /// Hands a landing back to the GPU, once the readers are done with it.
    pub fn close(&self, gpu: &Gpu, landing: usize) {
        if let Landing::Staging(staging) = &self.landings[landing] {
            staging.close(gpu);
        }
    }

    /// Lets a landing be filled again after all that is recorded so far.
    pub fn retire(&mut self, commands: &mut Commands, landing: usize) -> Result<()> {
        let submitted = commands.submit();
        self.retired.push_back((landing, *submitted.as_ref().unwrap_or(&Submission::default())));
        submitted.map(drop)
    }
}
