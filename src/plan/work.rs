//! What each stage of a plan has to move and compute, for the cost model.

use std::collections::BTreeMap;

use super::{
    buckets::{Buckets, Tile},
    cache::{CacheShape, Pool},
    outcome::Plan,
    placement::Tier,
};
use crate::{
    program::{MatrixId, Op, Program, Router, Stage},
    quant::Format,
};

/// The size of a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    pub rows: u32,
    pub logit_rows: u32,
    pub sequences: u32,
    /// The tokens that the average row sees.
    pub context: u32,
}

impl Load {
    pub fn prompt(rows: u32) -> Self {
        Self { rows, logit_rows: 1, sequences: 1, context: rows / 2 }
    }

    /// One sequence's token and its drafts.
    pub fn decoding(rows: u32, context: u32) -> Self {
        Self { rows, logit_rows: rows, sequences: 1, context }
    }
}

#[derive(Default)]
pub struct Matrices {
    /// How many weights of each format.
    pub weights: BTreeMap<Format, f64>,
    pub bytes: f64,
}

impl Matrices {
    fn of<'a>(tiles: impl Iterator<Item = &'a Tile>) -> Self {
        let mut all = Self::default();
        for Tile { layout, .. } in tiles {
            *all.weights.entry(layout.format).or_default() +=
                layout.rows.len() as f64 * f64::from(layout.cols);
            all.bytes += layout.stored_bytes() as f64;
        }
        all
    }
}

pub struct CacheWork {
    pool: Pool,
    /// For a row and each token that it sees, or for a row and the state.
    multiply_adds: f64,
    pub is_spilled: bool,
}

impl CacheWork {
    /// The bytes that a pass reads, and its multiply-adds.
    pub fn amounts(&self, load: Load) -> (f64, f64) {
        let (unit_bytes, units) = match self.pool {
            Pool::Pages { token_bytes, window } => {
                (token_bytes, load.context.min(window.unwrap_or(u32::MAX)))
            }
            Pool::States { bytes } => (2 * bytes, 1),
        };
        let units = f64::from(units);
        (
            unit_bytes as f64 * units * f64::from(load.sequences),
            self.multiply_adds * units * f64::from(load.rows),
        )
    }
}

pub struct ExpertWork {
    pub router: Router,
    pub each: Matrices,
}

pub struct StageWork {
    pub dense: Matrices,
    /// Of those, what is not in VRAM, and what is not in RAM either.
    pub outside_bytes: f64,
    pub disk_bytes: f64,
    pub dispatches: f64,
    pub cache: Option<CacheWork>,
    pub experts: Option<ExpertWork>,
}

pub struct Work {
    /// The head is the last.
    pub stages: Vec<StageWork>,
    /// Of what a hand-over moves.
    pub row_bytes: f64,
    pub chunk_rows: u32,
    /// How far the link can run ahead of the GPU.
    pub buffered_bytes: f64,
    pub ram_tier_bytes: f64,
    /// Experts are taken to be chosen evenly, which is the worst case for their cache.
    pub expert_vram_share: f64,
    pub expert_disk_share: f64,
    pub routes_on_device: bool,
    pub is_helped: bool,
}

fn tiles(buckets: &Buckets, matrices: impl IntoIterator<Item = MatrixId>) -> impl Iterator<Item = &Tile> {
    matrices.into_iter().flat_map(|matrix| buckets.tiles_of(matrix))
}

impl Work {
    pub(super) fn of(program: &Program, cache: &CacheShape, plan: &Plan, prefetches: bool) -> Self {
        let dense = &plan.dense;
        let stage_work = |(index, stage): (usize, &Stage)| {
            let own_tiles = || tiles(&dense.buckets, stage.matrices());
            let bytes_in =
                |tier| Matrices::of(own_tiles().filter(|tile| dense.tiers[tile.bucket] == tier)).bytes;
            let layer = cache.stage_layers.get(index).copied().flatten();
            let closing = stage.routed.iter().flat_map(|routed| &routed.closing);
            let dispatches = stage.ops.iter().chain(closing).map(|op| match op {
                Op::Attend { .. } => 2,
                Op::Select { .. } => 3,
                Op::Linear { matrix, .. } => dense.buckets.tiles_of(*matrix).len(),
                _ => 1,
            });
            StageWork {
                dense: Matrices::of(own_tiles()),
                outside_bytes: bytes_in(Tier::Ram) + bytes_in(Tier::Disk),
                disk_bytes: bytes_in(Tier::Disk),
                dispatches: dispatches.sum::<usize>() as f64,
                cache: layer.map(|layer| CacheWork {
                    pool: cache.pools[cache.layers[layer]],
                    multiply_adds: stage.ops.iter().map(cache_multiply_adds).sum(),
                    is_spilled: plan.spilled[layer],
                }),
                experts: stage.routed.as_ref().map(|routed| ExpertWork {
                    router: routed.router,
                    each: Matrices::of(tiles(&plan.experts.buckets, routed.matrices(0))),
                }),
            }
        };
        let expert_bytes = [Tier::Vram, Tier::Ram, Tier::Disk].map(|tier| plan.experts.bytes_in(tier) as f64);
        let all_experts = expert_bytes.iter().sum::<f64>().max(1.0);
        let buffers = match prefetches && dense.lookahead >= 2 {
            true if plan.is_helped => dense.slots,
            true => dense.lookahead,
            false => 0,
        };
        Self {
            stages: program.stages_and_head().enumerate().map(stage_work).collect(),
            row_bytes: program.carried().map(|id| 4.0 * f64::from(program.width(id))).sum(),
            chunk_rows: plan.capacity.chunk_rows,
            buffered_bytes: buffers as f64 * dense.buckets.largest_bytes() as f64,
            ram_tier_bytes: dense.bytes_in(Tier::Ram) as f64,
            expert_vram_share: expert_bytes[0] / all_experts,
            expert_disk_share: expert_bytes[2] / all_experts,
            routes_on_device: plan.directory_bytes > 0,
            is_helped: plan.is_helped,
        }
    }
}

fn cache_multiply_adds(op: &Op) -> f64 {
    match op {
        Op::Attend { shape, .. } => {
            f64::from(shape.heads) * f64::from(shape.head_width + shape.value_width())
        }
        Op::DeltaNet { shape, .. } => 4.0 * f64::from(shape.matrix_words()),
        _ => 0.0,
    }
}
