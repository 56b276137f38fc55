//! `sluice pull`, against a hub on loopback.

#[allow(dead_code, reason = "the library's own tests use the rest")]
#[path = "../../src/checkpoint/hub/mock.rs"]
mod mock;

use std::{fs, path::Path};

use self::mock::{ID, MockHub, TOKEN};
use crate::support::*;

#[test]
fn a_gated_download_that_is_cut_off_resumes_is_repaired_and_then_runs_offline() {
    let names = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];
    let files = names.map(|name| (name, fs::read(fixture(SMALL).join(name)).unwrap()));
    let hub = MockHub::start(&files.each_ref().map(|(name, bytes)| (*name, &bytes[..])));
    let home = tempfile::tempdir().unwrap();
    let weights = &files[3].1;
    let command = |arguments: &[&str]| {
        let mut command = sluice(arguments);
        command.env("HF_ENDPOINT", &hub.endpoint).env("HF_HOME", home.path()).env("SLUICE_LOG", "trace");
        command.env_remove("HF_HUB_CACHE").env_remove("HF_TOKEN").env("NO_PROXY", "127.0.0.1");
        command
    };
    command(&["pull", ID]).finish().assert_refused(1, &["offline"]);
    hub.state().gated = true;
    hub.state().cut_after_bytes = Some(weights.len() / 2 + 1);
    command(&["pull", ID]).env_remove("HF_HUB_OFFLINE").finish().assert_refused(1, &["gated"]);

    let pulled =
        command(&["pull", ID]).env_remove("HF_HUB_OFFLINE").env("HF_TOKEN", TOKEN).finish().succeeded();
    assert!(!pulled.stderr.contains(TOKEN));
    assert!(fs::read(Path::new(pulled.stdout.trim_end()).join(names[3])).unwrap() == *weights);
    assert_eq!(hub.state().requests.iter().filter(|request| request.to_storage).count(), 2);

    let cached = Path::new(pulled.stdout.trim_end()).join(names[3]);
    fs::write(&cached, vec![0; weights.len()]).unwrap();
    command(&["pull", "--verify", ID]).finish().assert_refused(1, &["cannot verify"]);
    let repaired =
        command(&["pull", "--verify", ID]).env_remove("HF_HUB_OFFLINE").env("HF_TOKEN", TOKEN).finish();
    assert!(repaired.succeeded().stderr.contains("model.safetensors is damaged"));

    let case = case(SMALL, "raw-5");
    let report = command(&["run", ID, "--json", "--raw", "-n", "8", "-p", &case.prompt]).finish().json();
    assert_eq!(ids(&report["token_ids"]), case.token_ids);
}
