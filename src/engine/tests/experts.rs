//! What is uploaded for a mixture of experts.

use super::*;
use crate::{plan::Tier, size::KIB};

/// The bytes of the dense weights, of one expert, and the experts that a token uses.
fn sizes(engine: &Engine) -> (u64, u64, u64) {
    let plan = engine.runtime().plan().unwrap();
    let program = &engine.runtime().planner.program;
    let all = engine.runtime().planner.weights.experts[..3].iter();
    let chosen = program.mixtures().map(|routed| u64::from(routed.router.chosen));
    (
        plan.dense.bytes_in(Tier::Disk),
        all.map(|matrix| matrix.tile(0..matrix.rows).stored_bytes()).sum(),
        chosen.sum(),
    )
}

#[test]
fn a_token_moves_the_dense_weights_and_its_own_experts() {
    let gpu = open_gpu();
    for name in [EXPERTS, "qwen3_moe-fused", "qwen3_5_moe"] {
        let mut engine = load(&gpu, &fixture(name), &from_disk());
        let report = engine.generate(&request(&fixture(name), 1, 10), |_| {}).unwrap();
        let (dense, expert, chosen) = sizes(&engine);
        let ratio = report.profile.upload_bytes as f64 / (10 * (dense + chosen * expert)) as f64;
        println!("{name}: {ratio}");
        assert!((1.0..1.1).contains(&ratio), "{name}: {ratio}");
        assert_eq!(report.expert_hit_rate, Some(0.0));
    }
}

#[test]
fn a_long_prompt_moves_each_expert_once() {
    let gpu = open_gpu();
    let folder = fixture("mixtral");
    let mut request = request(&folder, 300, 1);
    let Prompt::Raw(text) = &mut request.prompt else { unreachable!() };
    // Half of the rows choose each expert, which is more than a chunk.
    *text = text.repeat(3);
    let report = run(&gpu, &folder, &from_disk(), &request);
    assert_eq!((report.passes, report.profile.upload_bytes), (1, report.placement.disk_bytes));
    let least = minimum(&gpu, &folder, &from_disk(), &request);
    for budget in [least, 3 * least, 6 * least] {
        assert_same_answer(&run(&gpu, &folder, &with_vram(budget, &from_disk()), &request), &report);
    }
}

#[test]
fn the_experts_used_most_come_to_live_in_memory() {
    let gpu = open_gpu();
    let folder = fixture(EXPERTS);
    let request = request(&folder, 1, 2);
    let resident = Options { mode: Mode::Resident, ..undrafted() };
    let expected = run(&gpu, &folder, &resident, &request);
    let in_vram = Options {
        ram_bytes: Some(0),
        ..with_vram(minimum(&gpu, &folder, &resident, &request) - 9 * KIB, &undrafted())
    };
    let in_ram = Options { ram_bytes: Some(1024 * KIB), ..in_vram.clone() };
    for options in [in_vram, Options { mode: Mode::Stream, ..in_ram }] {
        let mut engine = load(&gpu, &folder, &options);
        let reports = Vec::from_iter((0..4).map(|_| engine.generate(&request, |_| {}).unwrap()));
        assert!(reports.iter().all(|report| bits(report) == bits(&expected)));
        assert!(reports[0].expert_hit_rate < Some(0.6) && reports[3].placement.disk_bytes > 0, "{options:?}");
        assert_eq!(reports[3].expert_hit_rate, Some(1.0), "{options:?}");
    }
}

#[test]
fn drafts_change_nothing() {
    let gpu = open_gpu();
    let folder = fixture("qwen3_5_moe");
    let request = request(&folder, 300, 16);
    let drafted =
        run(&gpu, &folder, &Options { draft: Draft::Ngram, draft_tokens: Some(9), ..from_disk() }, &request);
    assert!(drafted.draft.drafted_tokens > 0);
    assert_same_answer(&drafted, &run(&gpu, &folder, &undrafted(), &request));
}
