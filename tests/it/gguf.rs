//! GGUF files as users name them, and as they arrive damaged. The fixtures' answers are in `oracle`.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Finish, Finished, Scratch, case, fixture, ids, run, sluice, test_data};

const MODEL: &str = "model.gguf";
const DENSE: &str = "gguf-qwen3";
const SPLIT: &str = "gguf-llama-split";

fn ask(model: &Path, flags: &[&str]) -> Finished {
    run(model, &["--json", "--raw", "--temp", "0", "--ignore-eos"]).args(flags).finish()
}

fn assert_answers(model: &Path, name: &str) {
    let case = case(name, "raw-5");
    assert_eq!(ids(&ask(model, &["-n", "8", "-p", &case.prompt]).json()["token_ids"]), case.token_ids);
}

/// Writes over the bytes that lie so far after the end of the first `mark`.
fn patched(name: &str, mark: &str, distance: isize, bytes: &[u8]) -> Scratch {
    let model = Scratch::of(name);
    let mut content = model.read(MODEL);
    let end = content.windows(mark.len()).position(|window| window == mark.as_bytes()).unwrap() + mark.len();
    content[end.strict_add_signed(distance)..][..bytes.len()].copy_from_slice(bytes);
    model.write(MODEL, content);
    model
}

#[test]
fn a_model_is_a_file_any_part_or_a_folder_with_a_tag() {
    assert_answers(&fixture(DENSE).join(MODEL), DENSE);
    assert_answers(&fixture(SPLIT).join("model-00002-of-00003.gguf"), SPLIT);
    let folder = Scratch::of(SPLIT);
    let other = std::fs::read(fixture(DENSE).join(MODEL)).unwrap();
    folder.write("other-Q4_0.gguf", &other);
    folder.write("sha256-0123", &other);
    let undecided = ask(folder.path(), &["-p", "Hi"]);
    undecided.assert_refused(1, &["2 GGUF models"]);
    assert!(undecided.stderr.contains("KiB  other-Q4_0.gguf"), "{}", undecided.stderr);
    assert_answers(Path::new(&format!("{}:q4_0", folder.path().display())), DENSE);
    assert_answers(&folder.path().join("sha256-0123"), DENSE);
}

#[test]
fn a_split_model_needs_each_of_its_own_parts() {
    let model = Scratch::of(SPLIT);
    let [first, second, third] = [1, 2, 3].map(|number| format!("model-0000{number}-of-00003.gguf"));
    model.write("renamed.bin", model.read(&first));
    ask(&model.path().join("renamed.bin"), &["-p", "Hi"])
        .assert_refused(1, &["part 1 of 3", "keep their names"]);
    model.write(&second, model.read(&third));
    ask(model.path(), &["-p", "Hi"]).assert_refused(1, &[&second, "part 3 of 3"]);
    model.remove(&second);
    ask(model.path(), &["-p", "Hi"]).assert_refused(1, &[&second, "is missing"]);
}

#[test]
fn each_fault_of_a_file_is_named() {
    let huge = &u64::MAX.to_le_bytes()[..];
    // After a matrix's name come its rank, two sizes, its type and its offset.
    let matrix = "blk.0.attn_q.weight";
    for (mark, distance, bytes, words) in [
        ("GGUF", -4, &b"GGML"[..], "not a GGUF file"),
        ("GGUF", 0, &[4], "version 4"),
        ("GGUF", 0, &[0, 0, 0, 3], "big-endian"),
        ("GGUF", 4, huge, "tensors, where the limit"),
        ("GGUF", 12, huge, "keys, where the limit"),
        ("GGUF", 20, huge, "its header claims more than"),
        ("tokenizer.ggml.tokens", 8, huge, "items of a list"),
        ("general.architecture", 12, b"rwkv7", "the architecture `rwkv7`"),
        ("tokenizer.ggml.pre", 12, b"other", "split pattern (`tokenizer.ggml.pre`), `other`"),
        ("tokenizer.ggml.pre", -1, b"x", "too old to name its split pattern"),
        ("tokenizer.ggml.model", 12, b"bert", "its tokenizer, `bert`"),
        ("qwen3.block_count", 4, &[1], "too few layers"),
        ("qwen3.block_count", 4, &[3], "is missing"),
        ("qwen3.feed_forward_length", 4, &[64], "the file's keys imply"),
        (matrix, 0, &[9], "9 axes"),
        (matrix, 4, &[33], "has the shape"),
        (matrix, 12, huge, "has the shape"),
        (matrix, 20, &[144], "unknown type 144"),
        (matrix, 24, &[0; 8], "overlaps"),
        (matrix, 24, huge, "impossible offset"),
        (matrix, 24, &[0, 0, 0, 1], "truncated"),
        (matrix, -8, b"k", "twice"),
        (matrix, -6, b"scales", "attn_q.scales, for which Sluice has no use"),
        (matrix, -19, b"mtp", "ollama's own dialect"),
    ] {
        ask(patched(DENSE, mark, distance, bytes).path(), &["-p", "Hi"]).assert_refused(1, &[MODEL, words]);
    }
    ask(&fixture(DENSE), &["-p", "Hi", "--compression", "4bit"]).assert_refused(1, &["cannot be compressed"]);
    ask(&test_data("mtp/gguf-beside/mtp-model.gguf"), &["-p", "Hi"]).assert_refused(1, &["only an MTP head"]);
    let tower = fixture("gguf-qwen3_5-vision").join("mmproj-F32.gguf");
    ask(&tower, &["-p", "Hi"]).assert_refused(1, &["vision tower (mmproj)"]);
}

#[test]
fn an_mtp_head_drafts_from_inside_the_file_beside_it_or_the_other_container() {
    let original = fixture("qwen3_5-mtp");
    let reference: Value =
        serde_json::from_slice(&std::fs::read(original.join("mtp.json")).unwrap()).unwrap();
    let prompt = reference["acceptance"]["prompts"][0].as_str().unwrap();
    let [inside, beside] = ["inside", "beside"].map(|place| test_data(&format!("mtp/gguf-{place}")));
    for (model, head) in
        [(&inside, None), (&beside, None), (&beside, Some(&original)), (&original, Some(&inside))]
    {
        let from = head.map(|head| format!("--mtp-from={}", head.display()));
        let flags = ["-n", "32", "--draft-tokens", "1", "-p", prompt].into_iter().chain(from.as_deref());
        let report = ask(model, &Vec::from_iter(flags)).json();
        assert_eq!(report["draft"]["drafter"], "mtp");
        assert!(report["acceptance_rate"].as_f64().unwrap() > 0.85, "{model:?}, {head:?}: {report}");
    }
}

#[test]
fn a_tower_for_another_model_is_left_out() {
    let model = Scratch::of("gguf-qwen3_5-vision");
    model.write(MODEL, std::fs::read(test_data("mtp/gguf-inside").join(MODEL)).unwrap());
    let picture = test_data("pictures/grey.png");
    let finished = run(model.path(), &["-p", "Hi", "--image", picture.to_str().unwrap()]).finish();
    assert!(finished.stderr.contains("this tower is for a model 32 wide, not 64"), "{}", finished.stderr);
    assert!(finished.stderr.contains("no vision tower") && finished.stdout.is_empty());
}

#[test]
fn tokenize_gives_the_prompt_of_run_and_needs_no_weights() {
    let tokens = |model: &Path, flags: &[&str]| {
        ids(&sluice(&["tokenize", "--json"]).arg(model).args(flags).finish().json()["token_ids"])
    };
    let bare = Scratch::of("llama-nf4-double");
    bare.remove("model.safetensors");
    for (model, name) in
        [(fixture("gguf-llama-wide"), "gguf-llama-wide"), (bare.path().into(), "llama-nf4-double")]
    {
        let [raw, chat] = ["raw-40", "chat"].map(|kind| case(name, kind));
        assert_eq!(tokens(&model, &["-p", &chat.prompt]), chat.prompt_ids);
        assert_eq!(tokens(&model, &["-p", &chat.prompt, "--no-bos"]), chat.prompt_ids[1..]);
        assert_eq!(tokens(&model, &["-p", &raw.prompt, "--raw"]), raw.prompt_ids);
        assert_eq!(tokens(&model, &["-p", &raw.prompt, "--raw", "--no-bos"]), raw.prompt_ids[1..]);
        assert_eq!(json!(tokens(&model, &["-p", "", "--raw", "--no-bos"])), json!([]));
    }
}
