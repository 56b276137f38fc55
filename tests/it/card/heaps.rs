//! Every heap has a budget, and the budget follows the driver's.

use std::{
    io::{BufRead, BufReader, Write},
    thread::sleep,
    time::Duration,
};

use super::*;
use crate::pictures::{SEEING, picture_cases};

#[test]
fn a_ram_tier_larger_than_the_host_heap_is_pinned_in_part() {
    let card = Card::new(json!({"host_mib": 100}));
    let model = large_model(&card);
    let stream = |upload| {
        let flags = ["--vram", "96MiB", "--mode", "stream", "--upload", upload];
        card.hosts(run(&model, &TWO_TOKENS)).args(flags).finish().json()
    };
    let expected = stream("ring");
    let report = stream("imported");
    assert!(report["placement"]["ram_bytes"].as_u64().unwrap() > 140 * MIB);
    assert_eq!(report["logprobs"], expected["logprobs"]);
    assert!((40 * MIB..=50 * MIB).contains(&card.count("peak_pinned_bytes")));
}

#[test]
fn the_tier_is_not_pinned_where_each_submission_would_walk_it() {
    let card = Card::new(json!({"walk_microseconds_per_mib": 100}));
    let flags = ["--mode", "stream", "--upload", "imported"];
    let report = card.hosts(run(&large_model(&card), &TWO_TOKENS)).args(flags).finish().json();
    assert_eq!(report["profile"]["upload"], "imported");
    // Four staging buffers of a 32nd of the model.
    assert!((16 * MIB..20 * MIB).contains(&card.count("peak_pinned_bytes_at_work")));
}

#[test]
fn staging_takes_half_of_a_small_bar_and_the_rest_lies_in_the_host_heap() {
    let card = Card::new(json!({"bar_mib": 32}));
    let model = large_model(&card);
    let expected = card.hosts(run(&model, &TWO_TOKENS)).finish().json();
    for upload in ["ring", "mapped"] {
        let flags = ["--mode", "stream", "--layers-per-batch", "4", "--upload", upload];
        let report = card.hosts(run(&model, &TWO_TOKENS)).args(flags).finish().json();
        assert_eq!(report["logprobs"], expected["logprobs"]);
        // The driver's allocator adds a block of 4 MiB for the small buffers.
        assert!((12 * MIB..=20 * MIB).contains(&card.count("peak_bar_bytes")), "{upload}");
        assert!(card.count("peak_host_bytes") > 50 * MIB, "{upload}");
    }
}

#[test]
fn a_refusal_to_pin_blames_the_flag_only_if_it_was_given() {
    let card = Card::new(json!({"most_pinned_kib": 0}));
    assert_eq!(card.answers(SMALL, &["--mode", "stream"]), [""; 0]);
    let flags = ["--mode", "stream", "--upload", "imported", "-p", "Hi"];
    card.hosts(run(&fixture(SMALL), &flags)).finish().assert_refused(1, &["--upload imported"]);
}

#[test]
fn a_chosen_path_that_the_driver_then_refuses_gives_way_with_one_warning() {
    let case = picture_cases(SEEING).into_iter().find(|case| case.files.len() == 1).unwrap();
    let image = test_data("pictures").join(&case.files[0]);
    // The model streams first, and so has pinned its tier by the time that the tower needs memory.
    let typed = format!("Hi\n/clear\n/image {}\n{}\n/stats\n", image.display(), case.prompt);
    let chat = |card: &Card| {
        let flags = ["chat", "--mode", "stream", "--draft", "none", "--temp", "0", "--ignore-eos", "-n", "8"];
        let finished =
            card.hosts(sluice(&flags)).arg(fixture(SEEING)).finish_with(typed.as_bytes()).succeeded();
        assert!(finished.stdout.ends_with(&format!("{}\n\n", case.text)), "{finished:?}");
        finished
    };
    // Copies out of the BAR are so slow here that the probe is sure to choose `imported`.
    let mut card = Card::new(json!({"staged_copy_milliseconds": 20}));
    assert!(chat(&card).stderr.contains("by the imported path"));
    card.settings["staged_copy_milliseconds"] = json!(0);
    // Too little for the tower beside the model; then too little for either.
    for (most_pinned_kib, path) in [(300, "by the imported path"), (0, "by the ring path")] {
        card.settings["most_pinned_kib"] = json!(most_pinned_kib);
        let finished = chat(&card);
        assert_eq!(
            warnings(&finished),
            ["the driver pins no more memory, so some weights take the ring path instead"]
        );
        assert!(finished.stderr.contains(path), "{finished:?}");
    }
}

#[test]
fn an_integrated_gpu_gets_its_carve_out() {
    // Far more than any test machine's RAM. A 16th is left to the driver.
    let carve_out: u64 = 1 << 45;
    let card = Card::new(json!({"integrated": true, "vram_mib": carve_out / MIB, "bar_mib": 0}));
    let plan = card.hosts(sluice(&["plan", "--json"])).arg(fixture(SMALL)).finish().json();
    assert!(plan["budget_bytes"].as_u64().unwrap().abs_diff(carve_out / 16 * 15) < 16 * MIB, "{plan}");
}

#[test]
fn the_budget_shrinks_beside_another_program_and_recovers_after_it() {
    let card = Card::new(json!({}));
    let mut chat = card.hosts(sluice(&["chat", "--temp", "0", "-n", "2", "--draft", "none"]));
    let mut child = chat.arg(fixture(SHARDED)).spawn().unwrap();
    let mut typed = child.stdin.take().unwrap();
    let mut notes = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut is_resident = || {
        writeln!(typed, "/clear\nHi\n/stats").unwrap();
        let placement = notes.find(|line| line.starts_with("weights: ")).unwrap();
        // Longer than Sluice waits between its looks at the driver.
        sleep(Duration::from_millis(2100));
        placement.ends_with("in VRAM, 0 B in RAM, 0 B on disk")
    };
    assert!(is_resident());
    fs::write(card.file("rival"), "").unwrap();
    assert!((0..4).any(|_| !is_resident()));
    fs::remove_file(card.file("rival")).unwrap();
    assert!(is_resident());
    drop(typed);
    let finished = wait(child).succeeded();
    let answers = Vec::from_iter(finished.stdout.split_terminator("\n\n"));
    assert!(answers.len() >= 3 && answers.iter().all(|answer| *answer == answers[0]), "{answers:?}");
}

#[test]
fn the_budget_stays_within_a_card_whose_driver_cannot_say_what_is_free() {
    let card = Card::new(json!({"reports_budget": false, "vram_mib": 200, "bar_mib": 0}));
    // Long enough for Sluice to look at the driver again.
    let flags =
        ["--json", "--raw", "-p", "a", "-n", "4", "--ram", "0", "--read-limit", "60m", "--draft", "none"];
    let report = card.hosts(run(&large_model(&card), &flags)).finish().json();
    assert!(report["peak_vram_bytes"].as_u64().unwrap() <= 100 * MIB, "{report}");
}
