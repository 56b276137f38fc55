//! What a run reads, allocates and reserves.

use super::*;
use crate::{
    Backend, Event,
    backend::Place,
    size::{KIB, MIB},
};

#[test]
fn weights_that_have_a_home_in_memory_are_read_once() {
    let gpu = open_gpu();
    let folder = fixture(ODD_NF4);
    let request = request(&folder, 5, 4);
    for mode in [Mode::Stream, Mode::Resident] {
        let mut engine = load(&gpu, &folder, &Options { mode, ..undrafted() });
        let first = engine.generate(&request, |_| {}).unwrap();
        assert_eq!(first.placement.disk_bytes, 0);
        assert_eq!(first.profile.read_bytes, first.placement.ram_bytes + first.placement.vram_bytes);
        let second = engine.generate(&request, |_| {}).unwrap();
        assert_eq!(
            (second.profile.read_bytes, second.profile.upload_bytes),
            (0, 4 * first.placement.ram_bytes)
        );
    }
    let streamed = run(&gpu, &folder, &Options { no_prefetch: true, ..from_disk() }, &request);
    assert_eq!(streamed.profile.read_bytes, 4 * streamed.placement.disk_bytes);
}

#[test]
fn steady_decoding_allocates_nothing() {
    let gpu = open_gpu();
    let folder = fixture(HYBRID);
    let request = request(&folder, 5, 20);
    let tight = with_vram(minimum(&gpu, &folder, &from_disk(), &request), &from_disk());
    let from_ram = gpu.uploads().into_iter().map(|upload| Options {
        upload: Some(upload),
        ram_bytes: None,
        ..from_disk()
    });
    for options in from_ram.chain([undrafted(), from_disk(), tight]) {
        let mut counts = Vec::new();
        let watch = |event: Event| {
            if let Event::Pass(_) = event {
                counts.push((gpu.ledger().allocations(), gpu.ledger().used_bytes()));
            }
        };
        load(&gpu, &folder, &options).generate(&request, watch).unwrap();
        counts.dedup();
        assert_eq!(counts.len(), 1, "{counts:?} with {options:?}");
    }
}

#[test]
fn the_driver_reserves_what_the_ledger_counts() {
    let gpu = open_gpu();
    let folder = fixture(FLOAT);
    let mut engine = load(&gpu, &folder, &from_disk());
    engine.generate(&request(&folder, 5, 2), |_| {}).unwrap();
    assert!(gpu.ledger().used_bytes() <= engine.runtime().plan().unwrap().vram_bytes);
    let mut backend = gpu.clone().backend(Default::default()).unwrap();
    let Some(before) = wgpu_of(&gpu).reserved_bytes() else {
        return assert!(matches!(gpu.info().backend, Backend::Metal | Backend::Gl), "only these cannot tell");
    };
    // A block of each kind of memory is partly empty.
    assert!(before <= gpu.ledger().used_bytes() + 16 * MIB, "{before} reserved");
    let sizes = [5 * MIB, 8 * MIB, 33 * MIB, 9 * MIB + KIB];
    let buffers = sizes.map(|bytes| backend.allocate("weights", bytes, Place::Device).unwrap());
    let taken = wgpu_of(&gpu).reserved_bytes().unwrap() - before;
    let counted = sizes.iter().sum::<u64>();
    assert!((counted..counted + MIB).contains(&taken), "{taken} reserved for {counted}");
    drop(buffers);
    backend.release_buffers().unwrap();
    assert_eq!(wgpu_of(&gpu).reserved_bytes(), Some(before));
}

#[test]
fn an_automatic_budget_that_runs_out_plans_again_with_less() {
    let gpu = open_gpu();
    let folder = fixture(HYBRID);
    let auto = undrafted();
    let request = request(&folder, 5, 4);
    let expected = run(&gpu, &folder, &auto, &request);
    let least = minimum(&gpu, &folder, &auto, &request);
    for real_bytes in [expected.peak_vram_bytes - 1, least.midpoint(expected.peak_vram_bytes), least + KIB] {
        let mut engine = load(&gpu, &folder, &auto);
        gpu.ledger().set_budget(real_bytes);
        let before = gpu.ledger().allocations();
        assert_eq!(bits(&engine.generate(&request, |_| {}).unwrap()), bits(&expected), "in {real_bytes}");
        assert!(gpu.ledger().allocations() - before < 500, "it starts from the plan that failed");
    }
    // Neither a budget that the user chose nor a hopeless case is tried for ever.
    for options in [with_vram(64 * MIB, &auto), auto] {
        let mut engine = load(&gpu, &folder, &options);
        gpu.ledger().set_budget(least / 2);
        let error = engine.generate(&request, |_| {}).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory(_)), "{error}");
    }
}
