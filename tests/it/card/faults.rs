//! No optional feature stops a run, and no lost work passes for an answer.

use super::*;

#[test]
fn matrix_units_that_are_listed_but_switched_off_are_left_alone() {
    let card = Card::new(json!({"lists_matrix_units": true}));
    assert_eq!(card.answers(SMALL, &[]), [""; 0]);
    let listing = card.hosts(sluice(&["devices"])).finish().succeeded().stdout;
    assert!(listing.contains("mock card") && !listing.contains("cooperative"), "{listing}");
}

#[test]
fn a_device_opens_without_what_its_driver_refuses() {
    for (refuses, words) in [
        ("half", "without half precision"),
        ("pinning", "without pinned memory"),
        ("everything", "using gl instead"),
    ] {
        let warnings = Card::new(json!({"refuses": refuses})).answers(SMALL, &["--mode", "stream"]);
        assert!(warnings[0].contains(words), "{warnings:?}");
    }
    let card = Card::new(json!({"refuses": "everything"}));
    let finished = card.hosts(run(&fixture(SMALL), &["-p", "Hi", "--backend", "vulkan"])).finish();
    finished.assert_refused(1, &["cannot open", "on vulkan"]);
}

#[test]
fn kernels_that_do_not_compile_give_way_to_their_baselines() {
    let card = Card::new(json!({"fails_subgroup_shaders": true}));
    let warnings = card.answers("llama-nf4", &[]);
    assert_eq!(warnings, ["the driver cannot compile some of the fast kernels, so plainer ones run instead"]);
    assert!(card.count("failed_pipelines") >= 3);
}

#[test]
fn sums_are_right_when_subgroups_are_larger_than_promised() {
    assert_eq!(Card::new(json!({"least_subgroup_size": 4})).answers(SMALL, &[]), [""; 0]);
}

#[test]
fn a_command_buffer_that_is_dropped_in_silence_is_an_error() {
    let case = case(SMALL, "raw-5");
    // In loading; then a run of neighbours, which are of every kind: writes, copies and kernels.
    for dropped in [0, 1, 40, 41, 42, 43, 44, 45] {
        let card = Card::new(json!({"drops_command_buffer": dropped}));
        let flags = ["--mode", "stream", "--upload", "ring", "--draft", "none"];
        let finished = card.asks(&fixture(SMALL), &case, &flags).finish();
        assert!(card.count("dropped_commands") > 0);
        finished.assert_refused(1, &["the GPU failed", "dropped some of its work"]);
    }
}
