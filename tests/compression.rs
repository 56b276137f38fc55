//! `--compression`, `--compress-head` and `sluice synthesize`, as a user meets them.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    sync::atomic::Ordering,
    time::{Duration, SystemTime},
};

use serde_json::{Value, json};
use sluice::{Compression, Engine, Error, Options};
use tempfile::TempDir;

const FOUR: &[&str] = &["--compression", "4bit"];
const INDEX: &str = "model.safetensors.index.json";
const MARKER: &str = "sluice.json";

/// A private copy of a model, and a place for what is made of it.
struct Bench {
    root: TempDir,
    model: PathBuf,
    shard_dir: PathBuf,
}

impl Bench {
    fn empty() -> Self {
        let root = tempfile::tempdir().unwrap();
        Self { model: root.path().join("model"), shard_dir: root.path().join("shards"), root }
    }

    fn new(name: &str) -> Self {
        let bench = Self::empty();
        fs::create_dir(&bench.model).unwrap();
        for (file, bytes) in contents(&fixture(name)) {
            fs::write(bench.model.join(file), bytes).unwrap();
        }
        bench
    }

    /// Large enough that compressing it takes a while.
    fn slow() -> Self {
        let bench = Self::empty();
        let config = json!({"model_type": "llama", "hidden_size": 512, "intermediate_size": 1536,
            "num_hidden_layers": 6, "num_attention_heads": 8, "vocab_size": 256});
        let path = bench.root.path().join("config.json");
        fs::write(&path, config.to_string()).unwrap();
        succeeded(synthesize(&path, &bench.model, &["--format", "bf16"]));
        bench
    }

    fn command(&self, flags: &[&str]) -> Command {
        let mut command = run(&self.model);
        command.args(flags).arg("--shard-dir").arg(&self.shard_dir);
        command
    }

    fn run(&self, flags: &[&str]) -> Value {
        answer(self.command(flags))
    }

    fn refusal(&self, flags: &[&str]) -> String {
        refusal(self.command(flags).output().unwrap())
    }

    fn copy(&self) -> PathBuf {
        self.find_copy().expect("a compressed copy")
    }

    fn find_copy(&self) -> Option<PathBuf> {
        fs::read_dir(&self.shard_dir).ok()?.map(|entry| entry.unwrap().path()).find(|path| path.is_dir())
    }
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures").join(name)
}

fn sluice() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sluice"));
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run(model: &Path) -> Command {
    let mut command = sluice();
    command.arg("run").arg(model).args("--raw -p ab -n 3 --temp 0 --ignore-eos --json".split(' '));
    command
}

fn synthesize(config: &Path, folder: &Path, flags: &[&str]) -> Output {
    sluice().arg("synthesize").args([config, folder]).args(flags).output().unwrap()
}

fn succeeded(output: Output) -> Output {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output
}

fn refusal(output: Output) -> String {
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

fn answer(mut command: Command) -> Value {
    let report: Value = serde_json::from_slice(&succeeded(command.output().unwrap()).stdout).unwrap();
    let tiers =
        ["vram_bytes", "ram_bytes", "disk_bytes"].map(|home| report["placement"][home].as_u64().unwrap());
    json!({"prompt": report["prompt_ids"], "tokens": report["token_ids"], "logprobs": report["logprobs"],
        "weight_bytes": tiers.iter().sum::<u64>()})
}

fn each_file<T>(folder: &Path, read: impl Fn(&Path) -> T) -> BTreeMap<String, T> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_file());
    entries.map(|entry| (entry.file_name().into_string().unwrap(), read(&entry.path()))).collect()
}

fn contents(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    each_file(folder, |path| fs::read(path).unwrap())
}

fn times(folder: &Path) -> BTreeMap<String, SystemTime> {
    each_file(folder, |path| path.metadata().unwrap().modified().unwrap())
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn tensor_names(folder: &Path) -> Vec<String> {
    read_json(&folder.join(INDEX))["weight_map"].as_object().unwrap().keys().cloned().collect()
}

fn whole_shards(copy: &Path) -> Vec<String> {
    let marker =
        fs::read(copy.join(MARKER)).ok().and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok());
    let files = marker.iter().flat_map(|marker| marker["files"].as_object().unwrap());
    files
        .filter(|(name, bytes)| name.ends_with(".safetensors") && bytes.is_u64())
        .map(|file| file.0.clone())
        .collect()
}

/// Overwrites the last value of a 16-bit tensor in model.safetensors.
fn set_last_value(model: &Path, tensor: &str, bits: u16) {
    let path = model.join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let (header_bytes, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let end = 8 + header_bytes + header.info(tensor).unwrap().data_offsets.1;
    bytes[end - 2..end].copy_from_slice(&bits.to_le_bytes());
    let later = path.metadata().unwrap().modified().unwrap() + Duration::from_secs(5);
    fs::write(&path, bytes).unwrap();
    File::options().write(true).open(&path).unwrap().set_modified(later).unwrap();
}

#[test]
fn a_copy_is_a_smaller_model_of_its_own() {
    for name in ["llama-bf16-sharded", "llama-f32-tied", "llama-bf16-odd", "chatglm", "qwen3_5-multimodal"] {
        let mut larger = answer(run(&fixture(name)))["weight_bytes"].as_u64();
        for flags in [&["--compression", "8bit"][..], &["--compression", "8bit", "--compress-head"]] {
            let bench = Bench::new(name);
            let compressed = bench.run(flags);
            assert_eq!(compressed, answer(run(&bench.copy())), "{name} {flags:?}");
            assert!(compressed["weight_bytes"].as_u64() < larger, "{name} {flags:?}");
            larger = compressed["weight_bytes"].as_u64();
        }
    }
}

#[test]
fn eight_bits_stay_closer_to_the_original_than_four() {
    let bench = Bench::new("llama-bf16-sharded");
    let score = |flags: &[&str]| {
        let mut command = sluice();
        command.arg("perplexity").arg(&bench.model).args(["--json", "-c", "64", "-f"]);
        command.arg(bench.model.join("config.json")).args(flags).arg("--shard-dir").arg(&bench.shard_dir);
        let report: Value = serde_json::from_slice(&succeeded(command.output().unwrap()).stdout).unwrap();
        report["perplexity"].as_f64().unwrap().ln()
    };
    let original = score(&[]);
    let eight = (score(&["--compression", "8bit"]) - original).abs();
    let four = (score(FOUR) - original).abs();
    assert!(0.0 < eight && eight < 0.02 && eight < four && four < 0.2, "{eight} {four}");
}

#[test]
fn the_config_lists_what_is_left_alone_and_unused_tensors_are_kept() {
    let bench = Bench::new("qwen3_5-multimodal");
    bench.run(FOUR);
    let mut expected = read_json(&fixture("../quantize/nf4-config.json"));
    expected["llm_int8_skip_modules"] = json!(["lm_head", "model.visual", "mtp"]);
    assert_eq!(read_json(&bench.copy().join("config.json"))["quantization_config"], expected);
    let names = tensor_names(&bench.copy());
    for name in ["mtp.fc.weight", "model.visual.patch_embed.proj.weight"] {
        assert!(names.contains(&name.into()) && !names.contains(&format!("{name}.absmax")), "{name}");
    }
    for file in ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"] {
        assert!(contents(&bench.copy())[file] == contents(&bench.model)[file], "{file}");
    }
}

#[test]
fn experts_are_compressed_and_their_routers_are_not() {
    for (name, expert) in [
        ("mixtral", "experts.3.w2"),
        ("qwen3_moe-fused", "experts.gate_up_proj"),
        ("qwen3_5_moe", "experts.5.up_proj"),
    ] {
        let original = Bench::new(name).run(&[]);
        for (bits, scales) in [("4bit", ".absmax"), ("8bit", ".SCB")] {
            let bench = Bench::new(name);
            let compressed = bench.run(&["--compression", bits]);
            let quantized =
                Vec::from_iter(tensor_names(&bench.copy()).into_iter().filter(|name| name.ends_with(scales)));
            assert!(quantized.iter().any(|name| name.contains(expert)), "{name}");
            assert!(!quantized.iter().any(|name| name.contains("gate.")), "{name}");
            assert_eq!(answer(run(&bench.copy())), compressed);
            let first = |answer: &Value| answer["logprobs"][0].as_f64().unwrap();
            assert!(bits == "4bit" || (first(&compressed) - first(&original)).abs() < 0.1, "{name}");
        }
    }
}

#[test]
fn a_compressed_tied_head_is_untied() {
    let bench = Bench::new("llama-f32-tied");
    bench.run(&["--compression", "4bit", "--compress-head"]);
    let config = read_json(&bench.copy().join("config.json"));
    assert_eq!(config["tie_word_embeddings"], false);
    assert_eq!(config["quantization_config"]["llm_int8_skip_modules"], json!([]));
    let names = tensor_names(&bench.copy());
    assert!(names.contains(&"lm_head.weight.absmax".into()));
    assert!(!names.contains(&"model.embed_tokens.weight.absmax".into()));
}

#[test]
fn the_head_of_a_quantized_model_is_stored_alone() {
    for (name, scales) in [
        ("llama-nf4-double", "lm_head.weight.absmax"),
        ("llama-int8", "lm_head.SCB"),
        ("chatglm-nf4", "transformer.output_layer.weight.absmax"),
    ] {
        let bench = Bench::new(name);
        let plain = bench.run(&[]);
        let compressed = bench.run(&["--compress-head"]);
        assert!(compressed["weight_bytes"].as_u64() < plain["weight_bytes"].as_u64(), "{name}");
        let names = tensor_names(&bench.copy());
        assert!(names.contains(&scales.into()) && names.len() <= 6, "{names:?}");
    }
    let bench = Bench::new("llama-nf4-head");
    assert_eq!(bench.run(&["--compress-head"]), bench.run(&[]));
    assert!(!bench.shard_dir.exists());
}

#[test]
fn a_head_compressed_later_equals_one_compressed_with_the_rest() {
    let together = Bench::new("llama-f32-tied");
    let first = Bench::new("llama-f32-tied");
    first.run(FOUR);
    let later = Bench { model: first.copy(), ..Bench::empty() };
    assert_eq!(later.run(&["--compress-head"]), together.run(&["--compression", "4bit", "--compress-head"]));
}

#[test]
fn a_copy_is_reused_only_while_its_source_is_unchanged() {
    let bench = Bench::new("qwen3");
    let first = bench.run(FOUR);
    let copy = bench.copy();
    let shards = whole_shards(&bench.copy());
    fs::write(copy.join("notes.txt"), "mine").unwrap();
    let written = times(&copy);
    assert_eq!(bench.run(FOUR), first);
    assert_eq!(times(&copy), written);

    fs::write(bench.model.join("chat_template.jinja"), "new").unwrap();
    assert_eq!(bench.run(FOUR), first);
    assert_eq!(contents(&copy)["chat_template.jinja"], b"new");
    assert!(shards.iter().all(|shard| times(&copy)[shard] == written[shard]));

    set_last_value(&bench.model, "model.norm.weight", 0x4100);
    let changed = bench.run(FOUR);
    assert_ne!(changed, first);
    assert_eq!(changed, answer(run(&copy)));
    assert_eq!(contents(&copy)["notes.txt"], b"mine");
}

#[test]
fn a_truncated_or_missing_file_is_written_again() {
    let bench = Bench::new("qwen3");
    bench.run(FOUR);
    let copy = bench.copy();
    let shards = whole_shards(&bench.copy());
    let whole = contents(&copy);
    File::options().write(true).open(copy.join(&shards[0])).unwrap().set_len(100).unwrap();
    fs::remove_file(copy.join(&shards[1])).unwrap();
    bench.run(FOUR);
    assert!(contents(&copy) == whole);
}

#[test]
fn a_killed_run_is_no_model_and_resumes() {
    let bench = Bench::slow();
    let mut child = bench.command(FOUR).spawn().unwrap();
    while bench.find_copy().is_none_or(|copy| whole_shards(&copy).is_empty()) {
        assert!(child.try_wait().unwrap().is_none(), "it ended with no shard written");
        std::thread::sleep(Duration::from_millis(1));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    let copy = bench.copy();
    assert!(!copy.join(INDEX).exists(), "the kill came too late");
    refusal(run(&copy).output().unwrap());

    let kept = whole_shards(&copy);
    let written = times(&copy);
    bench.run(FOUR);
    assert!(kept.iter().all(|shard| times(&copy)[shard] == written[shard]));
    let unbroken = Bench { model: bench.model.clone(), ..Bench::empty() };
    unbroken.run(FOUR);
    assert!(contents(&copy) == contents(&unbroken.copy()));
}

#[test]
fn two_processes_compress_once_between_them() {
    let bench = Bench::slow();
    let children = [(); 2].map(|()| bench.command(FOUR).spawn().unwrap());
    let outputs = children.map(|child| succeeded(child.wait_with_output().unwrap()));
    let notes: String = outputs.iter().map(|output| String::from_utf8_lossy(&output.stderr)).collect();
    assert_eq!(
        (notes.matches("compressing once").count(), notes.matches("resuming").count()),
        (1, 0),
        "{notes}"
    );
}

#[test]
fn the_library_compresses_and_can_be_interrupted() {
    let bench = Bench::new("qwen3");
    let mut options = Options::default();
    options.compression = Some(Compression::FourBit);
    options.shard_dir = Some(bench.shard_dir.clone());
    options.interrupt.store(true, Ordering::Relaxed);
    let open = || Engine::open(bench.model.to_str().unwrap(), &options);
    assert!(matches!(open(), Err(Error::Interrupted)));
    assert!(!bench.copy().join(INDEX).exists());
    options.interrupt.store(false, Ordering::Relaxed);
    open().unwrap();
    assert!(bench.copy().join(INDEX).exists());
}

#[test]
fn the_source_is_untouched_even_as_the_shard_dir() {
    let mut bench = Bench::new("llama-bf16-sharded");
    bench.shard_dir = bench.model.clone();
    let before = (contents(&bench.model), times(&bench.model));
    bench.run(FOUR);
    let written = times(&bench.copy());
    bench.run(FOUR);
    assert_eq!(times(&bench.copy()), written);
    assert!((contents(&bench.model), times(&bench.model)) == before);
}

#[test]
fn a_folder_that_is_not_understood_is_left_alone() {
    let bench = Bench::new("qwen3");
    bench.run(FOUR);
    let copy = bench.copy();
    let marker = read_json(&bench.copy().join(MARKER));
    assert_eq!(marker["format"], 1);
    let mut leading_out = marker.clone();
    leading_out["files"]["../../model/config.json"] = Value::Null;
    for (text, problem) in [
        (Some(json!({"format": 2}).to_string()), "a newer Sluice"),
        (Some("{".into()), "damaged"),
        (Some(leading_out.to_string()), "damaged"),
        (None, "did not write this file"),
    ] {
        text.map_or_else(|| fs::remove_file(copy.join(MARKER)), |text| fs::write(copy.join(MARKER), text))
            .unwrap();
        let before = contents(&copy);
        assert!(bench.refusal(FOUR).contains(problem), "{problem}");
        assert!(contents(&copy) == before && bench.model.join("config.json").exists());
    }
}

#[test]
fn quantized_and_non_finite_sources_are_refused() {
    let bench = Bench::new("llama-nf4");
    assert!(bench.refusal(FOUR).contains("quantized already"));
    assert!(!bench.shard_dir.exists());
    for tensor in ["model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight"] {
        let bench = Bench::new("qwen3");
        set_last_value(&bench.model, tensor, 0x7fc0);
        assert!(bench.refusal(FOUR).contains(&format!("{tensor} holds a NaN")));
        assert!(!bench.copy().join(INDEX).exists());
    }
}

#[test]
fn deep_synthetic_models_give_finite_and_peaked_logits() {
    for (name, format) in
        [("qwen3", "nf4"), ("qwen3_5-text", "nf4"), ("chatglm", "bf16"), ("llama-f32-tied", "bf16")]
    {
        let bench = Bench::empty();
        let config = fixture(name).join("config.json");
        succeeded(synthesize(&config, &bench.model, &["--format", format, "--layers", "80"]));
        assert!(tensor_names(&bench.model).iter().any(|name| name.contains(".79.")));
        let answer = bench.run(&[]);
        assert_eq!(answer["prompt"].as_array().unwrap().len(), 2);
        // Flat logits would give about -5.8.
        let logprobs = answer["logprobs"].as_array().unwrap();
        assert!(
            logprobs.len() == 3 && logprobs.iter().all(|value| value.as_f64().unwrap() > -4.0),
            "{answer}"
        );
    }
}

#[test]
fn synthesis_follows_its_seed_and_overwrites_nothing() {
    let root = tempfile::tempdir().unwrap();
    let config = fixture("qwen3").join("config.json");
    let [first, same, other] = [("a", "1"), ("b", "1"), ("c", "2")].map(|(folder, seed)| {
        succeeded(synthesize(&config, &root.path().join(folder), &["--seed", seed]));
        contents(&root.path().join(folder))
    });
    assert!(first == same && first != other);
    assert!(refusal(synthesize(&config, &root.path().join("a"), &[])).contains("is not empty"));
    assert!(contents(&root.path().join("a")) == first);
    assert!(refusal(synthesize(Path::new("llama"), &root.path().join("d"), &[])).contains("llama-3.1-70b"));
}

#[test]
fn a_copy_that_the_last_release_wrote_is_used_as_it_is() {
    let bench = Bench::new("llama-f16");
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/released/compressed");
    // The source gets the time that the marker has of it, and the copy the folder that its path gives.
    let modified = &read_json(&stored.join(MARKER))["inputs"]["weights"]["model.safetensors"]["modified"];
    let (seconds, nanoseconds) = serde_json::from_value(modified.clone()).unwrap();
    let weights = fs::File::options().write(true).open(bench.model.join("model.safetensors")).unwrap();
    weights.set_modified(SystemTime::UNIX_EPOCH + Duration::new(seconds, nanoseconds)).unwrap();
    let expected = bench.run(FOUR);
    for (file, bytes) in contents(&stored) {
        fs::write(bench.copy().join(file), bytes).unwrap();
    }
    let before = times(&bench.copy());
    assert_eq!(bench.run(FOUR), expected);
    assert_eq!(times(&bench.copy()), before);
    assert_eq!(answer(run(&stored)), expected);
}
