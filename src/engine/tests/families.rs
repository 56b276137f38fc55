//! Drafts, shared passes and kept prefixes, in the families whose state is unlike Llama's.

use super::{sharing::variations, *};

#[test]
fn no_way_of_running_changes_an_answer() {
    let cpu = open_cpu();
    for name in ["phi3", "gpt_oss-mxfp4", "gemma4-small", "gemma4-mixture", "deepseek_v3", "qwen4_exp"] {
        let folder = fixture(name);
        let mut requests = variations(&folder);
        // This one outgrows LongRoPE's short factors on the way.
        requests.push(request(&folder, 40, 30));
        let tokens = |report: &Report| report.token_ids.clone();
        let alone = Vec::from_iter(requests.iter().map(|one| tokens(&run(&cpu, &folder, &undrafted(), one))));
        let own = Draft::Model(folder.to_str().unwrap().into());
        for options in [
            Options { reuse_prefixes: true, ..from_disk() },
            Options { parallel: Some(3), draft: own, draft_tokens: Some(9), ..undrafted() },
            Options { parallel: Some(5), draft: Draft::Ngram, draft_tokens: Some(4), ..undrafted() },
        ] {
            let mut engine = load(&cpu, &folder, &options);
            for _ in 0..2 {
                let reports = together(&mut engine, &requests);
                assert_eq!(Vec::from_iter(reports.iter().map(tokens)), alone, "{name} {options:?}");
            }
        }
    }
}

#[test]
fn each_table_of_ngrams_is_looked_up_into_a_buffer_of_its_own() {
    let mut config = crate::checkpoint::Config::read(&fixture("qwen4_exp").join("config.json")).unwrap();
    config.fields["ple_layer_ids"] = serde_json::json!([1, 2]);
    config.fields["layer_types"] = serde_json::json!(["linear_attention", "qwen_sparse_attention"]);
    let lookups = crate::model::program(&config, &|_| false).unwrap().lookups;
    assert!(lookups.len() == 2 && lookups[0].output != lookups[1].output);
}
