//! Whole models on the kernels that a GPU gets by default.

use super::*;

/// As users build it: with no bounds checks in its shaders.
fn release(arguments: &[&str]) -> Command {
    let binary = Path::new(env!("CARGO_BIN_EXE_sluice")).parent().unwrap().with_file_name("release/sluice");
    assert!(binary.exists(), "run `cargo build --release`, as scripts/test does");
    piped(&binary, arguments)
}

/// lavapipe takes a second to compile each of a GPU's kernels, so the block types are only sampled.
const FORMATS: &str = "f32,f16,bf16,nf4,nf4-nested,int8,fp8,q4_k,iq4_xs";
/// Every family and kind of weight, but not every variation of them.
const FIXTURES: &str = "llama-bf16-odd llama-nf4-odd llama-int8-odd llama-fp4 llama-compressed-int4 gguf-llama-split \
    mistral mixtral qwen-v1 qwen2-window qwen3-fp8 qwen3_moe-nf4 qwen3_5-vision qwen3_5_moe-nf4-fused-odd qwen3_next \
    qwen4_exp chatglm glm4 glm4_moe deepseek_v3 phi3 gpt_oss-mxfp4 gemma3-multimodal gemma4-small gemma4-mixture";

#[test]
#[ignore = "needs the release build; scripts/test runs it"]
fn the_release_build_matches_transformers_on_every_kernel_and_family() {
    let card = Card::new(json!({}));
    fs::create_dir(card.file("fixtures")).unwrap();
    std::os::unix::fs::symlink(test_data("pictures"), card.file("pictures")).unwrap();
    for entry in fs::read_dir(test_data("fixtures")).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if FIXTURES.split(' ').any(|wanted| wanted == name) {
            let copy = Scratch::of(&name);
            fs::rename(copy.path(), card.file("fixtures").join(name)).unwrap();
        }
    }
    let mut command = card.hosts(release(&["check", "--json", "--formats", FORMATS, "--fixtures"]));
    let child = command.arg(card.file("fixtures")).arg("-o").arg(card.file("report.json")).spawn().unwrap();
    let report = wait_up_to(child, std::time::Duration::from_secs(1500)).json();
    let checks = report["checks"].as_array().unwrap();
    let models = checks.iter().filter(|check| check["name"].as_str().unwrap().ends_with(" streamed"));
    assert!(
        report["passed"] == true
            && report["device"]["software"] == false
            && models.count() == FIXTURES.split(' ').count()
    );
}

#[test]
#[ignore = "needs the release build, and downloads SmolLM2-135M-Instruct; scripts/test runs it"]
fn the_release_build_streams_a_real_model_from_a_tier_larger_than_the_host_heap() {
    let card = Card::new(json!({"host_mib": 100}));
    let report = real_answer(&card, &["--vram", "96MiB", "--mode", "stream"], "off");
    assert!(report["placement"]["ram_bytes"].as_u64().unwrap() > 250 * MIB);
}

#[test]
#[ignore = "needs the release build, a download, and a lavapipe with matrix units; .ci/run runs it"]
fn a_real_model_matches_transformers_on_matrix_units() {
    let driver =
        std::env::var("NEW_LAVAPIPE").expect("NEW_LAVAPIPE should name a libvulkan_lvp.so of Mesa 26");
    let card = Card::new(json!({"driver": driver}));
    real_answer(&card, &[], "matrix-units");
    assert!(card.count("matrix_unit_shaders") > 0);
}

/// The release build's report, once it is found to match transformers.
fn real_answer(card: &Card, flags: &[&str], tuning: &str) -> Value {
    const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
    let expected = Expected::read(&test_data("real/smollm2-135m-instruct.json"));
    let case = expected.cases.iter().find(|case| case.name == "chat").unwrap();
    let mut command = card.hosts(release(&["run", MODEL]));
    command.args(flags).args(greedy_flags(case)).env("SLUICE_TUNING", tuning).env_remove("HF_HUB_OFFLINE");
    let finished = command.finish();
    assert_eq!(warnings(&finished), [""; 0]);
    let report = finished.json();
    check(MODEL, case, &report);
    report
}

#[test]
#[ignore = "needs Vulkan's validation layers; scripts/test installs them"]
fn no_upload_path_has_a_synchronization_hazard() {
    const MODEL: &str = "qwen3_5_moe";
    for (upload, bar_mib) in [("ring", 256), ("mapped", 0), ("imported", 256)] {
        let card = Card::new(json!({"bar_mib": bar_mib}));
        let settings = format!(
            "khronos_validation.debug_action = VK_DBG_LAYER_ACTION_LOG_MSG
khronos_validation.log_filename = {}
khronos_validation.report_flags = error,warn,info
khronos_validation.enables = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT,VALIDATION_CHECK_ENABLE_SYNCHRONIZATION_VALIDATION_QUEUE_SUBMIT
",
            card.file("validation.log").display()
        );
        fs::write(card.file("vk_layer_settings.txt"), settings).unwrap();
        let case = case(MODEL, "raw-5");
        let mut command = card.asks(&fixture(MODEL), &case, &["--mode", "stream", "--upload", upload]);
        command.env("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation");
        check(
            MODEL,
            &case,
            &command.env("VK_LAYER_SETTINGS_PATH", card.file("vk_layer_settings.txt")).finish().json(),
        );
        let log = fs::read_to_string(card.file("validation.log")).expect("the layer should be installed");
        assert!(log.to_lowercase().contains("synchronization"), "it was not switched on: {log}");
        assert!(!log.contains("HAZARD") && !log.contains("Validation Error"), "{upload}: {log}");
    }
}
