//! The yardstick for the other kernels' arithmetic.

use crate::{
    backend::{
        buffer::Buffer,
        gpu::{
            buffer::Bind,
            commands::{Commands, Dispatch},
            variant::Variant,
        },
    },
    error::Result,
};

/// Records as many multiply-adds as one submission may hold, or `most`, and says how many that is.
pub fn multiply_adds(commands: &mut Commands, output: &Buffer, most: u64) -> Result<u64> {
    const STEPS: u32 = 256;
    let work = commands.gpu.capabilities.work_limit().min(most);
    commands.dispatch(Dispatch {
        variant: &Variant::new("peak.wgsl", &[]),
        parameters: &[STEPS, 0.5f32.to_bits()],
        bindings: &[output.write()],
        workgroups: [(work / (256 * 256 * u64::from(STEPS))) as u32, 1, 1],
        work,
    })?;
    Ok(work)
}
