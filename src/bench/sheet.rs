//! Describes this machine for a forecast that is made elsewhere.

use std::sync::{Arc, atomic::AtomicBool};

use crate::{
    backend::{Device, Precision, cpu::CpuDevice},
    error::Result,
    plan::{DiskRates, Machine, Rates, SHEET_FORMAT, Settings, Sheet},
    quant::{BlockType, Format},
    system,
    tune::Survey,
};

/// Any other counts as the nearest of these in size.
const FORMATS: [Format; 6] = [
    Format::Bf16,
    Format::Nf4Nested,
    Format::Block(BlockType::Q8_0),
    Format::Block(BlockType::Q6_K),
    Format::Block(BlockType::Q4_K),
    Format::Block(BlockType::IQ3_S),
];

pub fn describe(
    device: &Arc<dyn Device>,
    threads: Option<usize>,
    disk: DiskRates,
    interrupt: &Arc<AtomicBool>,
) -> Result<Sheet> {
    let is_cpu = device.traits().is_cpu;
    let threads = threads.unwrap_or_else(if is_cpu { system::usable_cores } else { system::helping_cores });
    let vram_bytes = Machine::survey(&**device, &Settings::default()).vram_bytes;
    let fastest_link = |precision| -> Result<Rates> {
        let cpu = CpuDevice::open(Some(threads), precision)?;
        let mut choices = Survey::new(device, &cpu, vram_bytes, interrupt).rates(
            &FORMATS.map(|format| (format, 4096)),
            None,
            disk,
        )?;
        choices.sort_by_key(|rates| rates.gpu.as_ref().map(|gpu| gpu.link.bytes_per_second as u64));
        Ok(choices.pop().expect("the first upload path always works"))
    };
    let card = if is_cpu { String::new() } else { format!("{}, ", device.info().name) };
    let has_unified_memory = device.traits().shares_host_memory;
    Ok(Sheet {
        format: SHEET_FORMAT,
        name: format!("{card}{threads} threads of {}", system::processor_name()),
        backend: device.info().backend,
        rates: fastest_link(Precision::Exact)?,
        fast_cpu: fastest_link(Precision::Fast)?.cpu,
        ram_bytes: system::available_memory(),
        vram_bytes: device.memory().map(|memory| memory.free_bytes),
        has_unified_memory,
    })
}
