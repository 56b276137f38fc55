//! Placement never changes the numbers.

use super::*;
use crate::{plan::PageCache, size::KIB};

fn every_placement_gives_the_same_bits(name: &str) {
    let gpu = open_gpu();
    let folder = fixture(name);
    let auto = undrafted();
    let request = request(&folder, 5, 6);
    let mut answers = Vec::new();

    // The device's peak only rises, so the budgets do too.
    let least = minimum(&gpu, &folder, &auto, &request);
    let resident = Options { mode: Mode::Resident, ..undrafted() };
    let whole = minimum(&gpu, &folder, &resident, &request);
    let mut mixed = 0;
    for budget in [least, least + 5 * KIB, least.midpoint(whole), whole - 1, whole] {
        let options = Options { ram_bytes: Some(64 * KIB), ..with_vram(budget, &auto) };
        let report = run(&gpu, &folder, &options, &request);
        assert!(report.peak_vram_bytes <= budget, "a peak of {} in {budget}", report.peak_vram_bytes);
        let placement = &report.placement;
        mixed += u32::from(placement.vram_bytes.min(placement.ram_bytes).min(placement.disk_bytes) > 0);
        answers.push((options, report));
    }
    assert!(mixed > 0, "some budget uses all three tiers");

    let mut settings = vec![auto, resident.clone()];
    for upload in gpu.uploads() {
        let stream = Options { upload: Some(upload), ..from_disk() };
        let batches = Options { layers_per_batch: Some(1), ..stream.clone() };
        settings.extend([
            Options { upload: Some(upload), ..resident.clone() },
            Options { ram_bytes: None, ..stream.clone() },
            Options { ram_bytes: Some(64 * KIB), no_prefetch: true, ..stream.clone() },
            Options { page_cache: PageCache::On, ..stream.clone() },
            Options { page_cache: PageCache::Off, ..stream.clone() },
            Options { layers_per_batch: Some(2), ram_bytes: None, ..stream.clone() },
            Options { layers_per_batch: Some(99), no_prefetch: true, ..stream.clone() },
            with_vram(minimum(&gpu, &folder, &stream, &request), &stream),
            with_vram(minimum(&gpu, &folder, &batches, &request), &batches),
        ]);
    }
    for options in settings {
        let report = run(&gpu, &folder, &options, &request);
        assert!(options.upload.is_none_or(|upload| upload == report.profile.upload));
        answers.push((options, report));
    }
    let expected = bits(&run(&gpu, &folder, &resident, &request));
    assert_eq!(expected.len(), 6);
    for (options, report) in answers {
        assert_eq!(bits(&report), expected, "{options:?}");
    }
}

#[test]
fn a_float_model_gives_the_same_bits_everywhere() {
    every_placement_gives_the_same_bits(FLOAT);
}

#[test]
fn an_odd_nf4_model_gives_the_same_bits_everywhere() {
    every_placement_gives_the_same_bits(ODD_NF4);
}

#[test]
fn a_hybrid_model_gives_the_same_bits_everywhere() {
    every_placement_gives_the_same_bits(HYBRID);
}

#[test]
fn a_mixture_of_experts_gives_the_same_bits_whatever_is_cached() {
    every_placement_gives_the_same_bits(EXPERTS);
}

#[test]
fn a_long_prompt_takes_one_pass_if_it_fits_and_spills_its_cache_if_it_must() {
    let gpu = open_gpu();
    for name in [FLOAT, HYBRID] {
        let folder = fixture(name);
        let request = request(&folder, 300, 8);
        let expected = run(&gpu, &folder, &undrafted(), &request);
        let roomy = run(&gpu, &folder, &from_disk(), &request);
        assert_eq!((expected.passes, roomy.passes), (8, 8));
        assert_eq!(bits(&roomy), bits(&expected));

        let least = minimum(&gpu, &folder, &from_disk(), &request);
        let mut engine = load(&gpu, &folder, &with_vram(least, &from_disk()));
        let tight = engine.generate(&request, |_| {}).unwrap();
        assert_eq!(tight.passes, 300u64.div_ceil(32) + 7);
        assert!(engine.runtime().plan().unwrap().host_cache_bytes > 0, "{name} keeps some cache on the host");
        assert_same_answer(&tight, &expected);
        drop(engine);

        for budget in [least * 3 / 2, least * 2, least * 4] {
            let between = run(&gpu, &folder, &with_vram(budget, &from_disk()), &request);
            assert!(between.passes <= tight.passes);
            assert_same_answer(&between, &expected);
        }
    }
}

#[test]
fn a_cache_that_grows_and_displaces_weights_gives_the_same_bits() {
    let gpu = open_gpu();
    for name in [FLOAT, HYBRID] {
        let folder = fixture(name);
        let request = request(&folder, 5, 330);
        let expected = run(&gpu, &folder, &Options { context: Some(512), ..undrafted() }, &request);
        // Everything fits at first, with nothing to spare.
        let whole = minimum(&gpu, &folder, &Options { mode: Mode::Resident, ..undrafted() }, &request);
        let grown = run(&gpu, &folder, &with_vram(whole, &undrafted()), &request);
        assert!(grown.placement.ram_bytes > 0, "{name}'s cache displaced weights");
        assert_eq!(bits(&grown), bits(&expected));
    }
}

#[test]
fn an_answer_ends_in_good_order_when_the_cache_cannot_grow() {
    let gpu = open_gpu();
    let folder = fixture(FLOAT);
    let request = request(&folder, 5, 500);
    let resident = Options { mode: Mode::Resident, ..undrafted() };
    let report =
        run(&gpu, &folder, &with_vram(minimum(&gpu, &folder, &resident, &request), &resident), &request);
    assert!((256..500).contains(&report.token_ids.len()));
    assert_eq!(report.finish_reason, crate::FinishReason::Length);
}

#[test]
fn a_cache_across_several_buffers_gives_the_same_answer() {
    let gpu = open_gpu();
    let folder = fixture("llama-f16");
    let request = request(&folder, 300, 8);
    let expected = run(&gpu, &folder, &undrafted(), &request);
    let tight = with_vram(minimum(&gpu, &folder, &from_disk(), &request), &from_disk());
    for options in [undrafted(), tight] {
        let mut engine = load(&gpu, &folder, &options);
        let mut planner = engine.runtime().planner.clone();
        planner.machine.max_binding_bytes = 36 * KIB;
        gpu.ledger().set_budget(u64::MAX);
        engine.scheduler.runtime = crate::runtime::Runtime::new(&gpu, Default::default(), planner).unwrap();
        let report = engine.generate(&request, |_| {}).unwrap();
        assert!(engine.runtime().store().segments(0).len() > 1);
        assert_same_answer(&report, &expected);
    }
}
