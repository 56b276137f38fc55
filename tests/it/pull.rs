//! `sluice pull`, against a hub on loopback.

use std::{fs, path::Path};

use crate::{
    hub::{
        Home,
        mock::{ID, TOKEN},
    },
    support::*,
};

#[test]
fn a_gated_download_that_is_cut_off_resumes_is_repaired_and_then_runs_offline() {
    const WEIGHTS: &str = "model.safetensors";
    let home = Home::with_safetensors();
    let hub = &home.hub;
    let weights = &fs::read(fixture(SMALL).join(WEIGHTS)).unwrap();
    let command = |arguments: &[&str]| {
        let mut command = home.sluice(arguments);
        command.env("HF_HUB_OFFLINE", "1").env("SLUICE_LOG", "trace");
        command
    };
    command(&["pull", ID]).finish().assert_refused(1, &["offline"]);
    hub.state().gated = true;
    hub.state().cut_after_bytes = Some(weights.len() / 2 + 1);
    command(&["pull", ID]).env_remove("HF_HUB_OFFLINE").finish().assert_refused(1, &["gated"]);

    let pulled =
        command(&["pull", ID]).env_remove("HF_HUB_OFFLINE").env("HF_TOKEN", TOKEN).finish().succeeded();
    assert!(!pulled.stderr.contains(TOKEN));
    assert!(fs::read(Path::new(pulled.stdout.trim_end()).join(WEIGHTS)).unwrap() == *weights);
    assert_eq!(hub.state().requests.iter().filter(|request| request.to_storage).count(), 2);

    let cached = Path::new(pulled.stdout.trim_end()).join(WEIGHTS);
    fs::write(&cached, vec![0; weights.len()]).unwrap();
    command(&["pull", "--verify", ID]).finish().assert_refused(1, &["cannot verify"]);
    let repaired =
        command(&["pull", "--verify", ID]).env_remove("HF_HUB_OFFLINE").env("HF_TOKEN", TOKEN).finish();
    assert!(repaired.succeeded().stderr.contains("model.safetensors is damaged"));

    let case = case(SMALL, "raw-5");
    let report = command(&["run", ID, "--json", "--raw", "-n", "8", "-p", &case.prompt]).finish().json();
    assert_eq!(ids(&report["token_ids"]), case.token_ids);
}
