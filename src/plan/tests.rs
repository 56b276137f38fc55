//! Properties of the planner, over seeded models and budgets and at the shapes of real models.

use std::sync::Arc;

use serde_json::json;

use super::{
    CacheShape, Demand, Help, Load, Mode, Plan, Planner, Settings, Sheet, Tier,
    imagined::{llama_70b, planner, qwen_27b, qwen_30b_a3b},
};
use crate::{
    backend::{Buffer, Processor, tables::CacheType},
    error::Error,
    program::MatrixId,
    quant::Format,
    random::Random,
    size::{GIB, KIB, MIB},
};

fn demand(planner: &Planner, rows: u32, tokens: u32) -> Demand {
    Demand { rows, ..Demand::decoding(&planner.cache, tokens) }
}

fn pick<T: Copy>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len() as u32) as usize]
}

/// A model of awkward shapes, with any settings and any demand.
fn seeded(random: &mut Random) -> (Planner, Demand) {
    let kv_heads = 1 + random.below(3);
    let config = json!({
        "model_type": pick(random, &["llama", "qwen2", "glm", "qwen3_5_text", "qwen3_moe", "qwen3_5_moe_text"]),
        "num_experts": 3 + random.below(6), "num_experts_per_tok": 1 + random.below(3),
        "moe_intermediate_size": 9 + random.below(200), "shared_expert_intermediate_size": 40,
        "vocab_size": 50 + random.below(3000), "hidden_size": 17 + random.below(300),
        "intermediate_size": 17 + random.below(900), "num_hidden_layers": 1 + random.below(8),
        "num_attention_heads": kv_heads * (1 + random.below(4)), "num_key_value_heads": kv_heads,
        "head_dim": 8 * (1 + random.below(8)),
        "linear_num_key_heads": 2, "linear_key_head_dim": 16,
        "linear_num_value_heads": 4, "linear_value_head_dim": 32,
    });
    let mut planner = planner(config, pick(random, &Format::SAFETENSORS), 0);
    planner.settings = Settings {
        mode: pick(random, &[Mode::Auto, Mode::Auto, Mode::Resident, Mode::Stream]),
        layers_per_batch: pick(random, &[None, None, None, Some(1), Some(3), Some(100)]),
        no_prefetch: random.below(4) == 0,
        ram_bytes: pick(random, &[None, Some(0), Some(300 * KIB), Some(2 * MIB)]),
        ..Settings::default()
    };
    planner.machine.dedicated_bytes = if random.below(2) == 0 { 0 } else { u64::MAX };
    // The smaller just holds attention's scratch, and rules out large chunks.
    planner.machine.max_binding_bytes = pick(random, &[416 * KIB, 128 * MIB]);
    let rows = pick(random, &[32, 64, 256, 768, 2048]);
    let sequences = pick(random, &[1, 1, 5]);
    let logit_rows = pick(random, &[1, 1, 8, 512]);
    planner.cache =
        Arc::new(CacheShape::of(&planner.program, pick(random, &[CacheType::F16, CacheType::Q8])));
    let mut demand = Demand { logit_rows, ..demand(&planner, rows, rows + random.below(500)) };
    demand.units.iter_mut().for_each(|units| *units = units.plus(sequences - 1));
    let rates = Arc::new(Sheet::find("rx6400").unwrap().rates);
    planner.help =
        [Help::Share(0.5), Help::Share(1.0), Help::Auto(rates)].get(random.below(6) as usize).cloned();
    (planner, demand)
}

fn check_tiles(planner: &Planner, plan: &Plan) {
    let buckets = &plan.dense.buckets;
    assert_eq!(plan.dense.tiers.len(), buckets.buckets.len(), "a tier for each bucket");
    let mut tiles = 0;
    for (index, matrix) in planner.weights.matrices.iter().enumerate() {
        let mut row = 0;
        for tile in buckets.tiles_of(MatrixId(index)) {
            assert!(tile.layout.rows.start == row && !tile.layout.rows.is_empty(), "tiles follow on");
            row = tile.layout.rows.end;
            tiles += 1;
        }
        assert_eq!(row, matrix.rows, "tiles cover the matrix");
    }
    let mut packed = 0;
    for (index, bucket) in buckets.buckets.iter().enumerate() {
        assert_eq!(bucket.tiles.start, packed, "buckets follow on");
        let mut end = 0;
        for tile in &buckets.tiles[bucket.tiles.clone()] {
            assert_eq!((tile.bucket, tile.offset), (index, end), "tiles do not overlap");
            end += Buffer::padded(tile.layout.bytes);
        }
        assert!(end == bucket.bytes && end <= planner.machine.max_binding_bytes);
        packed = bucket.tiles.end;
    }
    assert_eq!((tiles, packed), (buckets.tiles.len(), buckets.tiles.len()));
}

fn bytes_at(plan: &Plan, tier: Tier) -> u64 {
    let homed = plan.layouts().flat_map(|layout| layout.buckets.buckets.iter().zip(&layout.tiers));
    homed.filter(|(_, at)| **at == tier).map(|(bucket, _)| bucket.bytes).sum()
}

fn check_budgets(planner: &Planner, plan: &Plan) {
    let Planner { machine, settings, .. } = planner;
    let resident = bytes_at(plan, Tier::Vram);
    let in_ram = bytes_at(plan, Tier::Ram);
    assert_eq!(plan.vram_bytes, resident + plan.transit_bytes() + plan.scratch_bytes + plan.cache_bytes);
    assert!(plan.vram_bytes <= machine.vram_bytes, "within VRAM");
    assert!(in_ram <= settings.ram_bytes.unwrap_or(u64::MAX), "within the RAM cap");
    let shared = plan.vram_bytes.saturating_sub(machine.dedicated_bytes);
    assert!(
        in_ram + plan.host_cache_bytes <= machine.host_bytes.saturating_sub(shared),
        "within the host's memory"
    );
    for layout in plan.layouts() {
        assert!(
            layout.slots > 0 || layout.tiers.iter().all(|&tier| tier == Tier::Vram),
            "buckets that stream have a slot"
        );
    }
    let streams = plan.dense.tiers.iter().any(|&tier| tier != Tier::Vram);
    assert!(!streams || plan.holds.iter().flatten().all(|held| held.len() <= plan.dense.slots));
    assert!(plan.holds.is_some() || plan.capacity.rows <= plan.capacity.chunk_rows);
    match settings.mode {
        Mode::Resident => assert!(!plan.streams()),
        Mode::Stream => assert_eq!(resident, 0),
        Mode::Auto => {}
    }
}

/// The CPU runs no stage that has anything in VRAM, and the GPU streams none that has.
fn check_division(planner: &Planner, plan: &Plan) {
    let processors = planner.division(plan).processors(Load::prompt(plan.capacity.rows));
    if matches!(planner.help, Some(Help::Share(1.0))) {
        assert!(processors.chunk_by(|a, b| a == b).count() <= 3, "the residents are one run");
    }
    for (index, (stage, processor)) in planner.program.stages_and_head().zip(processors).enumerate() {
        let tiers = &plan.dense.tiers[plan.dense.buckets.spanning(stage.matrices())];
        let resident = tiers.iter().filter(|&&tier| tier == Tier::Vram).count();
        assert!(!plan.is_helped || resident == 0 || resident == tiers.len());
        if processor == Processor::Helper {
            assert!(plan.is_helped && resident == 0 && plan.experts.bytes_in(Tier::Vram) == 0);
            assert!(
                planner
                    .cache
                    .stage_layers
                    .get(index)
                    .copied()
                    .flatten()
                    .is_none_or(|layer| plan.spilled[layer])
            );
        }
    }
}

#[test]
fn every_row_has_one_tier_and_no_plan_passes_a_budget() {
    let mut planned = 0;
    for seed in 0..300 {
        println!("seed {seed}");
        let random = &mut Random::new(seed);
        let (mut planner, demand) = seeded(random);
        let minimum = planner.minimum_bytes(&demand);
        planner.machine.vram_bytes = minimum + ((random.bits() % (32 * MIB)) >> random.below(10));
        planner.machine.host_bytes = pick(random, &[4 * MIB, 16 * MIB, GIB]);
        match planner.plan(&demand, None) {
            Ok(plan) => {
                check_tiles(&planner, &plan);
                check_budgets(&planner, &plan);
                check_division(&planner, &plan);
                planned += 1;
            }
            Err(Error::OutOfMemory(_)) if planner.machine.host_bytes < GIB => {}
            Err(error) => panic!("{error}"),
        }
    }
    assert!(planned > 200, "only {planned} cases had a plan");
}

#[test]
fn the_minimum_is_exact() {
    for seed in 1000..1200 {
        let (mut planner, demand) = seeded(&mut Random::new(seed));
        let minimum = planner.minimum_bytes(&demand);
        planner.machine.vram_bytes = minimum;
        let plan = planner.plan(&demand, None).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        check_budgets(&planner, &plan);
        planner.machine.vram_bytes = minimum - 1;
        let refusal = planner.plan(&demand, None).err();
        assert!(
            matches!(refusal, Some(Error::BudgetTooSmall { minimum_bytes, .. }) if minimum_bytes == minimum),
            "seed {seed}: {refusal:?} a byte below {minimum}"
        );
    }
}

#[test]
fn real_models_fill_the_card_with_weights_that_are_spread_over_the_pass() {
    for planner in [qwen_27b(3584 * MIB), llama_70b(7 * GIB)] {
        let plan = planner.plan(&demand(&planner, 32, 512), None).unwrap();
        check_tiles(&planner, &plan);
        check_budgets(&planner, &plan);
        let room = planner.machine.vram_bytes - plan.cache_bytes - plan.scratch_bytes;
        let share = plan.dense.bytes_in(Tier::Vram) as f64 / room as f64;
        assert!(share >= 0.85, "resident weights have {share} of the room");

        let tiers = &plan.dense.tiers;
        let spacing = tiers.len().div_ceil(tiers.iter().filter(|&&tier| tier == Tier::Vram).count());
        for run in tiers.chunk_by(|a, b| (*a == Tier::Vram) == (*b == Tier::Vram)) {
            let most = if run[0] == Tier::Vram { 2 } else { 2 * spacing };
            assert!(run.len() <= most, "{} buckets in a row are in {:?}", run.len(), run[0]);
        }
    }
}

#[test]
fn dense_weights_are_placed_before_experts_which_fill_the_rest() {
    let mut planner = qwen_30b_a3b(3584 * MIB);
    planner.settings.ram_bytes = Some(8 * GIB);
    let plan = planner.plan(&demand(&planner, 32, 512), None).unwrap();
    check_budgets(&planner, &plan);
    let experts = &plan.experts;
    assert_eq!((plan.dense.slots, experts.tiers.len(), experts.lookahead), (0, 48 * 128, 8));
    assert!(planner.machine.vram_bytes - plan.vram_bytes < 3 * MIB);
    assert!(8 * GIB - experts.memory_in(Tier::Ram) < 3 * MIB);
}

#[test]
fn long_prompts_to_the_70b_take_few_passes() {
    for (vram_bytes, tokens, passes) in [
        (7 * GIB, 8192, 1),
        (7 * GIB, 131_072, 2),
        (GIB, 4096, 1),
        (GIB, 65_536, 6),
        (400 * MIB, 32_768, 128),
    ] {
        let planner = llama_70b(vram_bytes);
        let plan = planner.plan(&demand(&planner, tokens, tokens), None).unwrap();
        assert_eq!(tokens.div_ceil(plan.capacity.rows), passes, "{tokens} tokens in {vram_bytes} bytes");
        check_budgets(&planner, &plan);
    }
}

#[test]
fn weights_that_fit_stay_resident_whatever_the_prompt() {
    for seed in 2000..2100 {
        let (mut planner, demand) = seeded(&mut Random::new(seed));
        planner.settings.mode = Mode::Resident;
        planner.machine.vram_bytes = planner.minimum_bytes(&demand);
        planner.settings.mode = Mode::Auto;
        let roomy = planner.with_vram(GIB).plan(&demand, None).unwrap().partition();
        for current in [None, Some(&roomy)] {
            assert!(!planner.plan(&demand, current).unwrap().streams(), "seed {seed}");
        }
    }
}
