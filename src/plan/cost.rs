//! The cost model: what a pass takes at a machine's rates, once each stage has its processor.
//!
//! Stages follow each other, whoever runs them. The link runs beside them all, as far ahead as its buffers allow.

use serde::Serialize;

use super::{
    rates::{GpuRates, KernelRates, Rates},
    settings::Settings,
    work::{ExpertWork, Load, Matrices, StageWork, Work},
};
use crate::backend::{Processor, Upload};

/// While the readers copy, the CPU's kernels are taken to lose this share of the cores.
const COPYING_CORES: f64 = 0.5;
/// A copy by the host reads and writes RAM before the link reads it.
const COPIED_TRAFFIC: f64 = 3.0;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct PassCost {
    pub seconds: f64,
    /// What each pipe is busy for.
    pub disk_seconds: f64,
    pub link_seconds: f64,
    pub gpu_seconds: f64,
    pub cpu_seconds: f64,
    /// The weights that the CPU multiplies, and those that cross the link.
    pub cpu_bytes: f64,
    pub link_bytes: f64,
    pub hand_overs: u32,
}

impl PassCost {
    pub fn add(&mut self, more: &Self) {
        self.seconds += more.seconds;
        self.disk_seconds += more.disk_seconds;
        self.link_seconds += more.link_seconds;
        self.gpu_seconds += more.gpu_seconds;
        self.cpu_seconds += more.cpu_seconds;
        self.cpu_bytes += more.cpu_bytes;
        self.link_bytes += more.link_bytes;
        self.hand_overs += more.hand_overs;
    }

    fn on_cpu(seconds: f64, cpu_bytes: f64) -> Self {
        Self { seconds, cpu_seconds: seconds, cpu_bytes, ..Self::default() }
    }

    fn on_gpu(seconds: f64) -> Self {
        Self { seconds, gpu_seconds: seconds, ..Self::default() }
    }
}

/// How many of a stage's missed experts cross the link, given the rows of its hits and of its misses.
pub type ExpertRule<'a> = &'a dyn Fn(usize, &[f64], &[f64]) -> usize;

pub struct CostModel<'a> {
    pub work: &'a Work,
    pub rates: &'a Rates,
    pub settings: &'a Settings,
}

/// By stage, what it takes on the GPU once its dense weights are there, and on the CPU.
pub struct StageCosts {
    load: Load,
    stages: Vec<[PassCost; 2]>,
}

fn products_seconds(kernels: &KernelRates, matrices: &Matrices, rows: f64) -> f64 {
    matrices.weights.iter().map(|(&format, &weights)| kernels.product_seconds(format, weights, rows)).sum()
}

fn expert_seconds(kernels: &KernelRates, experts: &ExpertWork, rows: f64) -> f64 {
    products_seconds(kernels, &experts.each, rows) + 4.0 * kernels.dispatch_seconds
}

/// How many experts so many rows choose, and the rows of each.
fn spread(experts: &ExpertWork, rows: u32) -> (f64, f64) {
    let [count, chosen] = [experts.router.count, experts.router.chosen].map(f64::from);
    let touched = count * (1.0 - (1.0 - chosen / count).powf(rows.into()));
    (touched, f64::from(rows) * chosen / touched)
}

impl CostModel<'_> {
    fn link_rate(&self, gpu: &GpuRates) -> f64 {
        gpu.link.bytes_per_second.min(self.settings.link_limit.map_or(f64::INFINITY, |limit| limit as f64))
    }

    /// The CPU's seconds for its own work, while so many bytes leave for the link.
    fn beside_link(&self, gpu: &GpuRates, own: &PassCost, sent_bytes: f64, copied_share: f64) -> f64 {
        let lost_seconds = match gpu.is_software {
            true => sent_bytes / gpu.link.bytes_per_second,
            false => COPYING_CORES * copied_share * sent_bytes / gpu.link.copied_bytes_per_second,
        };
        let traffic =
            if gpu.link.upload == Upload::Mapped { 1.0 } else { 1.0 + copied_share * (COPIED_TRAFFIC - 1.0) };
        let ram_seconds = (own.cpu_bytes + sent_bytes * traffic) / self.rates.ram_bytes_per_second;
        if sent_bytes > 0.0 { (own.cpu_seconds + lost_seconds).max(ram_seconds) } else { own.cpu_seconds }
    }

    /// For each count of the misses that cross the link, from none to all. The GPU takes the first.
    pub fn expert_costs(&self, stage: usize, hits: &[f64], misses: &[f64]) -> Vec<PassCost> {
        let (Some(gpu), Some(experts)) = (&self.rates.gpu, &self.work.stages[stage].experts) else {
            return Vec::new();
        };
        let seconds = |kernels, rows: &[f64]| {
            rows.iter().map(|&rows| expert_seconds(kernels, experts, rows)).sum::<f64>()
        };
        let mut gpu_seconds = seconds(&gpu.kernels, hits);
        let mut cpu_seconds = seconds(&self.rates.cpu, misses);
        let cost = |sent: usize| {
            let latest = &misses[sent.saturating_sub(1)..sent];
            gpu_seconds += seconds(&gpu.kernels, latest);
            cpu_seconds -= seconds(&self.rates.cpu, latest);
            let kept = misses.len() - sent;
            let on_cpu = PassCost::on_cpu(cpu_seconds.max(0.0), kept as f64 * experts.each.bytes);
            let link_bytes = sent as f64 * experts.each.bytes;
            let link_seconds = link_bytes / self.link_rate(gpu);
            // No expert can be fetched before its router has run, and none is pinned.
            let first_copy = link_bytes.min(experts.each.bytes) / gpu.link.copied_bytes_per_second;
            let card_seconds = first_copy + link_seconds + gpu_seconds;
            let host_seconds = if kept > 0 { self.beside_link(gpu, &on_cpu, link_bytes, 1.0) } else { 0.0 };
            let seconds =
                if gpu.is_software { card_seconds + host_seconds } else { card_seconds.max(host_seconds) };
            PassCost {
                seconds,
                link_seconds,
                gpu_seconds,
                link_bytes,
                hand_overs: if kept > 0 { 2 } else { 0 },
                ..on_cpu
            }
        };
        (0..=misses.len()).map(cost).collect()
    }

    fn dense_seconds(&self, kernels: &KernelRates, stage: &StageWork, load: Load) -> f64 {
        let rows = f64::from(load.rows);
        let chunks = f64::from(load.rows.div_ceil(self.work.chunk_rows));
        let (cache_bytes, multiply_adds) =
            stage.cache.as_ref().map_or((0.0, 0.0), |cache| cache.amounts(load));
        chunks
            * (products_seconds(kernels, &stage.dense, rows / chunks)
                + stage.dispatches * kernels.dispatch_seconds)
            + kernels.cache_seconds(cache_bytes, multiply_adds)
    }

    fn stage_on_cpu(&self, stage: &StageWork, load: Load) -> PassCost {
        let mut cost = PassCost::on_cpu(self.dense_seconds(&self.rates.cpu, stage, load), stage.dense.bytes);
        if let Some(experts) = &stage.experts {
            let (touched, rows) = spread(experts, load.rows);
            let seconds = touched * expert_seconds(&self.rates.cpu, experts, rows);
            cost.add(&PassCost::on_cpu(seconds, touched * experts.each.bytes));
        }
        cost
    }

    fn stage_on_gpu(&self, gpu: &GpuRates, index: usize, load: Load, rule: ExpertRule) -> PassCost {
        let stage = &self.work.stages[index];
        let mut cost = PassCost::on_gpu(self.dense_seconds(&gpu.kernels, stage, load));
        if let Some(cache) = stage.cache.as_ref().filter(|cache| cache.is_spilled) {
            cost.seconds += cache.amounts(load).0 / gpu.link.bytes_per_second;
            cost.seconds += if self.work.is_helped { gpu.hand_over_seconds } else { 0.0 };
        }
        let Some(experts) = &stage.experts else { return cost };
        let (touched, rows) = spread(experts, load.rows);
        if self.work.routes_on_device && experts.router.is_sparse(load.rows) {
            let routes = touched * rows;
            let seconds = routes * products_seconds(&gpu.kernels, &experts.each, 1.0);
            cost.add(&PassCost::on_gpu(seconds + 5.0 * gpu.kernels.dispatch_seconds));
            return cost;
        }
        // Rounding would be all in one direction, so the stages take turns.
        let dither = (index as f64 * 0.381_966).fract();
        let all = vec![rows; touched.round() as usize];
        let (hits, misses) = all.split_at((all.len() as f64 * self.work.expert_vram_share + dither) as usize);
        cost.add(&self.expert_costs(index, hits, misses)[rule(index, hits, misses)]);
        cost.seconds += gpu.hand_over_seconds;
        cost
    }

    pub fn stage_costs(&self, load: Load, rule: ExpertRule) -> StageCosts {
        let head = self.work.stages.len() - 1;
        let costs = |(index, stage)| {
            let load = if index == head { Load { rows: load.logit_rows, ..load } } else { load };
            let on_cpu = self.stage_on_cpu(stage, load);
            [self.rates.gpu.as_ref().map_or(on_cpu, |gpu| self.stage_on_gpu(gpu, index, load, rule)), on_cpu]
        };
        let count = head + usize::from(load.logit_rows > 0);
        StageCosts { load, stages: self.work.stages[..count].iter().enumerate().map(costs).collect() }
    }

    /// Without the disk, whose time is the same whoever computes.
    pub fn pass(&self, costs: &StageCosts, processors: &[Processor]) -> PassCost {
        let Some(gpu) = &self.rates.gpu else {
            let mut total = PassCost::default();
            costs.stages.iter().for_each(|stage| total.add(&stage[0]));
            return total;
        };
        // A pass starts with what the one before it has fetched.
        let mut buffered_bytes = 0.0;
        self.walk(gpu, costs, processors, &mut buffered_bytes);
        self.walk(gpu, costs, processors, &mut buffered_bytes)
    }

    fn walk(
        &self,
        gpu: &GpuRates,
        costs: &StageCosts,
        processors: &[Processor],
        buffered: &mut f64,
    ) -> PassCost {
        let Work { buffered_bytes: capacity, ram_tier_bytes, row_bytes, .. } = *self.work;
        let rate = self.link_rate(gpu);
        // A copy on the GPU's one queue takes turns with the kernels.
        let blocked_share = match gpu.link.upload {
            _ if capacity == 0.0 => 1.0,
            Upload::Mapped if !gpu.is_software => 0.0,
            _ => rate / gpu.link.bytes_per_second,
        };
        let copied_share = (1.0 - gpu.link.pinnable_bytes as f64 / ram_tier_bytes.max(1.0)).max(0.0);
        let mut total = PassCost::default();
        let mut previous = processors[0];
        for ((stage, [on_gpu, on_cpu]), &processor) in
            self.work.stages.iter().zip(&costs.stages).zip(processors)
        {
            if std::mem::replace(&mut previous, processor) != processor {
                total.hand_overs += 1;
                total.seconds += f64::from(costs.load.rows) * row_bytes / gpu.link.bytes_per_second;
                total.seconds += if processor == Processor::Helper { gpu.hand_over_seconds } else { 0.0 };
            }
            if processor == Processor::Helper {
                let sent_bytes = (on_cpu.seconds * rate).min(capacity - *buffered);
                *buffered += sent_bytes;
                total.add(&PassCost {
                    seconds: self.beside_link(gpu, on_cpu, sent_bytes, copied_share),
                    ..*on_cpu
                });
                continue;
            }
            let blocked = on_gpu.seconds * blocked_share;
            let seconds = on_gpu.seconds.max((stage.outside_bytes - *buffered) / rate + blocked);
            *buffered = (*buffered + (seconds - blocked) * rate - stage.outside_bytes).clamp(0.0, capacity);
            total.add(&PassCost { seconds, ..*on_gpu });
            total.link_bytes += stage.outside_bytes;
            total.link_seconds += stage.outside_bytes / rate;
        }
        total.seconds += gpu.hand_over_seconds;
        total
    }

    pub fn with_disk(&self, pass: PassCost, load: Load) -> PassCost {
        let Rates { disk, gpu, ram_bytes_per_second, .. } = self.rates;
        let rate =
            disk.bytes_per_second.min(self.settings.read_limit.map_or(f64::INFINITY, |limit| limit as f64));
        let dense_bytes: f64 = self.work.stages.iter().map(|stage| stage.disk_bytes).sum();
        let experts = self.work.stages.iter().filter_map(|stage| stage.experts.as_ref());
        let chosen_bytes: f64 =
            experts.map(|experts| spread(experts, load.rows).0 * experts.each.bytes).sum();
        let expert_bytes = chosen_bytes * self.work.expert_disk_share;
        let disk_seconds = (dense_bytes + expert_bytes) / rate;

        // A direct read's wait costs the cores nothing, but its copy does.
        let busy = if disk.is_cached { 1.0 / disk.bytes_per_second } else { 2.0 / ram_bytes_per_second };
        let lost_a_byte = match gpu {
            Some(gpu) if gpu.is_software => (busy - 1.0 / gpu.link.bytes_per_second).max(0.0),
            Some(_) => busy * COPYING_CORES * pass.cpu_bytes / (pass.cpu_bytes + pass.link_bytes).max(1.0),
            None => busy,
        };
        let seconds = match self.work.buffered_bytes > 0.0 {
            true => disk_seconds.max(pass.seconds + dense_bytes * lost_a_byte + expert_bytes / rate),
            false => disk_seconds + pass.seconds,
        };
        PassCost { seconds, disk_seconds, ..pass }
    }
}
