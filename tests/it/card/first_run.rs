//! What is measured and compiled once, and remembered.

use super::*;

#[test]
fn the_upload_path_and_the_pipelines_are_remembered() {
    let card = Card::new(json!({}));
    let case = case(SMALL, "raw-5");
    let start =
        || card.asks(&fixture(SMALL), &case, &["--mode", "stream"]).env("SLUICE_LOG", "debug").finish();
    let first = start();
    assert!(first.stderr.contains("measuring uploads"), "{first:?}");
    assert_eq!((card.count("restored_cache_bytes"), card.count("pipelines_without_cache")), (0, 0));
    let second = start();
    assert!(!second.stderr.contains("measuring"), "{second:?}");
    assert!(card.count("restored_cache_bytes") > 0);
    assert_eq!(first.json()["profile"]["upload"], second.json()["profile"]["upload"]);

    let adapter = fs::read_dir(card.file("cache/adapters")).unwrap().next().unwrap().unwrap().path();
    for name in ["uploads", "pipelines"] {
        let mut damaged = fs::read(adapter.join(name)).unwrap();
        *damaged.last_mut().unwrap() ^= 1;
        fs::write(adapter.join(name), damaged).unwrap();
    }
    let third = start();
    assert!(third.stderr.contains("measuring uploads") && card.count("restored_cache_bytes") == 0);
    check(SMALL, &case, &third.json());
}

#[test]
fn a_card_is_tuned_in_its_first_starts_and_within_the_budget() {
    let card = Card::new(json!({"refuses": "pinning"}));
    let model = large_model(&card);
    let start = |model: &Path| {
        let mut command = card.hosts(run(model, &TWO_TOKENS));
        command
            .args(["--vram", "80MiB"])
            .env_remove("SLUICE_TUNING")
            .env("SLUICE_LOG", "debug")
            .finish()
            .succeeded()
    };
    assert!(!start(&fixture(SHARDED)).stderr.contains("tuning"), "a tiny model is not worth it");
    let first = start(&model);
    assert!(
        first.stderr.contains("tuning the bf16 kernels") && first.stderr.contains("64 rows: "),
        "{first:?}"
    );
    assert_eq!(warnings(&first).len(), 1, "the device for tuning repeats none");
    // The driver's allocator rounds small buffers up to blocks of 4 MiB.
    assert!(card.count("peak_vram_bytes") <= 88 * MIB);
    // Each start measures at least one of the seven classes, and none twice.
    let later = (0..7).map(|_| start(&model).stderr).take_while(|log| log.contains("tuning"));
    let log = String::from_iter([first.stderr].into_iter().chain(later));
    let classes = log.lines().filter_map(|line| Some(line.split_once(" rows: ")?.0));
    assert_eq!(Vec::from_iter(classes), ["64", "32", "16", "8", "4", "2", "1"]);
    assert!(!start(&model).stderr.contains("tuning"));
}

#[test]
fn a_tuning_that_keeps_being_killed_is_given_up_with_a_warning() {
    use std::io::{BufRead, BufReader};

    let card = Card::new(json!({}));
    let mut command = card.hosts(run(&large_model(&card), &TWO_TOKENS));
    command.env_remove("SLUICE_TUNING");
    for _ in 0..2 {
        let mut child = command.spawn().unwrap();
        let mut notes = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(notes.any(|line| line.unwrap().starts_with("tuning the")));
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    assert!(warnings(&command.finish().succeeded())[0].contains("is given up"));
    assert!(!command.finish().succeeded().stderr.contains("tuning"));
}

#[test]
fn a_cache_folder_that_cannot_be_written_stops_nothing() {
    let card = Card::new(json!({}));
    fs::write(card.file("cache"), "a file, not a folder").unwrap();
    assert_eq!(card.answers(SMALL, &["--mode", "stream"]), [""; 0]);
}
