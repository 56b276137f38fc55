//! A model that is damaged or not implemented gets one message, with the cause and the remedy.

use serde_json::{Value, json};

use crate::{odd_checkpoint::rename_tensors, support::*};

const WEIGHTS: &str = "model.safetensors";
const SHARD: &str = "model-00002-of-00003.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 116416\n";

#[track_caller]
fn refused(name: &str, damage: impl FnOnce(&Scratch), words: &[&str]) {
    let model = Scratch::of(name);
    damage(&model);
    run(model.path(), &["-p", "Hello", "-n", "2"]).finish().assert_refused(1, words);
}

#[track_caller]
fn config_refused(name: &str, field: &str, value: Value, words: &[&str]) {
    refused(name, |model| model.set("config.json", field, value), words);
}

/// Renames the tensors whose names have this part.
fn hide(model: &Scratch, part: &str) {
    rename_tensors(model, |name| if name.contains(part) { format!("hidden.{name}") } else { name.into() });
}

#[test]
fn a_truncated_shard() {
    for length in [0, 5, 100, 60_000] {
        let cut = |model: &Scratch| model.write(SHARD, &model.read(SHARD)[..length]);
        refused(SHARDED, cut, &[SHARD, "truncated", "download it again"]);
    }
}

#[test]
fn a_file_that_is_something_else() {
    for file in [SHARD, INDEX, "config.json", "tokenizer.json"] {
        refused(SHARDED, |model| model.write(file, LFS_POINTER), &[file, "Git LFS pointer", "git lfs pull"]);
        refused(SHARDED, |model| model.write(file, "<html>Not found</html>"), &[file, "download it again"]);
    }
}

#[test]
fn a_missing_file_or_tensor() {
    for file in [SHARD, INDEX, "config.json"] {
        refused(SHARDED, |model| model.remove(file), &[file, "download"]);
    }
    refused(SMALL, |model| model.remove("tokenizer.json"), &["tokenizer.json"]);
    for tensor in ["model.layers.1.mlp.up_proj.weight", "model.norm.weight", "model.embed_tokens.weight"] {
        refused(SMALL, |model| hide(model, tensor), &[tensor, "missing", "download"]);
    }
    config_refused(SMALL, "num_hidden_layers", json!(3), &["model.layers.2.", "missing", "config.json"]);
}

#[test]
fn a_missing_expert_or_scale_is_found_at_opening() {
    for (name, tensor) in [
        ("qwen3_moe-nf4", "model.layers.1.mlp.experts.9.down_proj.weight"),
        ("qwen3_moe-fused", "model.layers.1.mlp.experts.down_proj"),
        ("qwen3_moe-fp8", "model.layers.1.mlp.experts.5.up_proj.weight_scale_inv"),
    ] {
        let model = Scratch::of(name);
        hide(&model, tensor);
        let error = sluice::Engine::open(model.path().to_str().unwrap(), &Default::default()).unwrap_err();
        assert!(error.to_string().contains(&format!("{tensor} is missing")), "{error}");
    }
    config_refused("mixtral", "num_experts_per_tok", json!(5), &["choosing 5 of 4 experts"]);
    config_refused("mixtral", "num_local_experts", json!(1 << 20), &["impossible"]);
    let blocks = json!({"quant_method": "fp8", "weight_block_size": [100, 128]});
    config_refused("qwen3-fp8", "quantization_config", blocks, &["[100, 128]", "powers of two"]);
}

#[test]
fn a_shape_that_contradicts_the_config() {
    let words = ["gate_proj.weight", "[96, 64]", "[97, 64]", "use the config that came with"];
    config_refused(SMALL, "intermediate_size", json!(97), &words);
    config_refused("llama-nf4-odd", "intermediate_size", json!(228), &["[229, 75]", "[228, 75]"]);
    config_refused("llama-int8", "intermediate_size", json!(16_777_216), &["gate_proj.weight", "shape"]);
    config_refused(SMALL, "vocab_size", json!(321), &["embed_tokens", "[321, 64]"]);
}

#[test]
fn a_config_with_fewer_layers_than_the_weights() {
    let words = ["config.json", "too few layers (1)"];
    for (name, field) in
        [(SMALL, "num_hidden_layers"), ("qwen-v1", "num_hidden_layers"), ("chatglm", "num_layers")]
    {
        config_refused(name, field, json!(1), &words);
    }
    let shorten_tower = |model: &Scratch| {
        let mut config: Value = serde_json::from_slice(&model.read("config.json")).unwrap();
        config["vision_config"]["depth"] = json!(1);
        model.write("config.json", config.to_string());
    };
    refused("qwen3_5-vision", shorten_tower, &words);
}

#[test]
fn a_config_that_leaves_weights_unread_is_warned_of() {
    let model = Scratch::of("qwen2");
    let warnings = || run(model.path(), &["-p", "Hello", "-n", "1"]).finish().succeeded().stderr;
    assert!(!warnings().contains("has no use for"));
    model.set("config.json", "model_type", json!("llama"));
    assert!(warnings().contains("has no use for the tensor model.layers.0.self_attn.k_proj.bias"));
}

#[cfg(unix)]
#[test]
fn a_link_that_leads_nowhere() {
    for file in
        ["chat_template.jinja", "tokenizer_config.json", "generation_config.json", "config.json", INDEX]
    {
        let dangle = |model: &Scratch| {
            let link = model.path().join(file);
            std::fs::remove_file(&link).ok();
            std::os::unix::fs::symlink("../../blobs/absent", link).unwrap();
        };
        refused(SMALL, dangle, &[file, "a link to ../../blobs/absent", "download it again"]);
    }
}

#[test]
fn a_config_that_makes_no_sense() {
    for value in [json!(0), json!(-1), json!("64"), json!(1.5), json!(1u64 << 40), json!(null)] {
        config_refused(SMALL, "hidden_size", value, &["config.json", "hidden_size", "restore"]);
    }
    let not_a_number = |model: &Scratch| {
        model.set("config.json", "rms_norm_eps", json!("NaN"));
        model.write(
            "config.json",
            String::from_utf8(model.read("config.json")).unwrap().replace("\"NaN\"", "NaN"),
        );
    };
    refused(SMALL, not_a_number, &["config.json", "`rms_norm_eps` is wrong"]);
    config_refused(SMALL, "num_key_value_heads", json!(3), &["config.json", "3 key heads"]);
}

#[test]
fn a_packed_weight_with_no_quantization_state() {
    let words = ["_proj.weight", "no quantization state", "download"];
    refused("llama-nf4", |model| hide(model, "quant_state"), &words);
    refused("llama-nf4-bf16-storage", |model| hide(model, "_proj.weight."), &words);
    refused("llama-int8", |model| hide(model, ".SCB"), &words);
    refused("llama-nf4", |model| hide(model, ".absmax"), &["absmax", "missing"]);
}

#[test]
fn an_unknown_architecture_rope_type_or_quantization() {
    config_refused(SMALL, "model_type", json!("mamba"), &["`mamba`", "llama, mistral", "use another model"]);
    config_refused(SMALL, "architectures", json!(["LlamaForSequenceClassification"]), &["does not generate"]);
    for (field, key) in [("rope_parameters", "rope_type"), ("rope_scaling", "type")] {
        config_refused(
            SMALL,
            field,
            json!({key: "dynamic", "factor": 2.0}),
            &["rope type `dynamic`", "yarn"],
        );
    }
    for method in ["gptq", "awq", "mxfp4"] {
        let quantization = json!({"quant_method": method, "bits": 4});
        config_refused(SMALL, "quantization_config", quantization, &[method, "bitsandbytes copy"]);
    }
}

#[test]
fn an_option_that_changes_the_maths() {
    for (name, field, value) in [
        (SMALL, "hidden_act", json!("gelu")),
        (SMALL, "partial_rotary_factor", json!(0.5)),
        (SMALL, "rope_interleaved", json!(true)),
        ("mistral", "layer_types", json!(["full_attention", "sliding_attention"])),
        ("qwen2", "dual_chunk_attention_config", json!({"chunk_size": 8})),
        ("qwen3", "layer_types", json!(["chunked_attention", "full_attention"])),
        ("qwen3_5-text", "attn_output_gate", json!(false)),
        ("chatglm", "rmsnorm", json!(false)),
        ("chatglm", "pre_seq_len", json!(128)),
        ("chatglm", "quantization_bit", json!(4)),
        ("qwen-v1", "use_cache_quantization", json!(true)),
    ] {
        config_refused(name, field, value, &[field, "run this one in transformers"]);
    }
}

#[test]
fn weights_in_another_format() {
    for (file, words) in [
        ("model-q4_k_m.gguf", ["GGUF", "truncated"]),
        ("adapter_config.json", ["adapter", "no adapter_model.safetensors"]),
        ("pytorch_model.bin", ["pickles", "safetensors copy"]),
    ] {
        let swap = |model: &Scratch| {
            model.remove(WEIGHTS);
            model.write(file, "{}");
        };
        refused(SMALL, swap, &words);
    }
    let model = Scratch::of(SMALL);
    model.write("model.gguf", "GGUF");
    run(&model.path().join("model.gguf"), &["-p", "Hi"]).finish().assert_refused(1, &["GGUF", "truncated"]);
    run(&model.path().join(WEIGHTS), &["-p", "Hi"]).finish().assert_refused(1, &["give the folder"]);
    run(&model.path().join("absent"), &["-p", "Hi"]).finish().assert_refused(1, &["no such folder"]);
}

#[test]
fn weights_that_are_not_numbers() {
    let poison = |model: &Scratch| model.edit_weights(WEIGHTS, |_, data| data.fill(0xff));
    refused(SMALL, poison, &["non-finite logits", "download them again"]);
}

#[test]
fn a_template_that_raises_an_exception() {
    let template = "{{ raise_exception('Roles must alternate') }}";
    refused(SMALL, |model| model.write("chat_template.jinja", template), &["Roles must alternate"]);
}

#[test]
fn only_the_files_that_the_index_names_count() {
    let model = Scratch::of(SHARDED);
    let case = case(SHARDED, "raw-5");
    for stale in [WEIGHTS, "model-00001-of-00002.safetensors"] {
        model.write(stale, model.read(SHARD));
        model.edit_weights(stale, |_, data| data.fill(0xff));
    }
    model.write("model-00002-of-00002.safetensors", "half a download");
    let flags = ["--raw", "--json", "--temp", "0", "-n", "8", "--ignore-eos", "-p", &case.prompt];
    let finished = run(model.path(), &flags).finish();
    assert!(finished.stderr.contains("where transformers would use"), "{finished:?}");
    assert_eq!(ids(&finished.json()["token_ids"]), case.token_ids);
}
