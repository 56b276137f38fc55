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
