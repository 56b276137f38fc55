//! A real GPU gets the CPU's help unasked, by rates that are measured once.

use super::*;

#[test]
fn the_cpu_helps_by_default_and_the_rates_are_remembered() {
    // The card's copies are as slow as a narrow link's.
    let card = Card::new(json!({"staged_copy_milliseconds": 5}));
    let model = large_model(&card);
    let ask = |flags: &[&str]| {
        let mut command = card.hosts(run(&model, &TWO_TOKENS));
        command.args(["--vram", "64MiB", "--upload", "ring"]).args(flags).env("SLUICE_LOG", "debug").finish()
    };
    let [first, second, alone] = [ask(&[]), ask(&[]), ask(&["--cpu-share", "0"])];
    assert!(first.stderr.contains("measuring rates") && !second.stderr.contains("measuring"), "{second:?}");
    let [first, second, alone] = [first, second, alone].map(Finished::json);
    assert!(first["profile"]["cpu_bytes"].as_u64().unwrap() > 100 * MIB, "{first}");
    assert!(first["peak_vram_bytes"].as_u64().unwrap() <= 64 * MIB);
    assert_eq!(first["logprobs"], second["logprobs"]);
    assert_eq!(first["token_ids"], alone["token_ids"]);
}

#[test]
fn each_share_gives_the_answers_with_drafts_and_in_a_batch() {
    let card = Card::new(json!({}));
    let name = "qwen3_moe-nf4";
    let cases = ["raw-5", "raw-40"].map(|prompt| case(name, prompt));
    let lines = cases.each_ref().map(|case| json!({"prompt": case.prompt}).to_string() + "\n");
    fs::write(card.file("prompts.jsonl"), lines.concat()).unwrap();
    for (share, upload) in [("0.5", "imported"), ("1", "ring")] {
        let output = card.file(&format!("{name}-{share}.jsonl"));
        let mut batch = card.hosts(sluice(&["batch", "--raw", "--temp", "0", "--ignore-eos", "-n", "8"]));
        batch.arg(fixture(name)).arg("-i").arg(card.file("prompts.jsonl")).arg("-o").arg(&output);
        batch.args(["--mode", "stream", "--upload", upload, "--cpu-share", share, "--draft-tokens", "3"]);
        batch.arg("--draft").arg(fixture(name)).finish().succeeded();
        let answers = fs::read_to_string(output).unwrap();
        for case in &cases {
            assert!(answers.contains(&json!(case.text).to_string()), "{name} at {share}: {answers}");
        }
    }
}
