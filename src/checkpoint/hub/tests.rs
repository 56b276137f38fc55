use std::path::{Path, PathBuf};
use std::{
    collections::BTreeSet,
    fs,
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use super::{
    address::Address,
    mock::{ID, MockHub, TOKEN, etag},
    mock_proxy::MockProxy,
    settings::Settings,
    *,
};
use crate::error::{Error, Result};

const HEADER: &[u8] = br#"{"w":{"dtype":"U8","shape":[5000],"data_offsets":[0,5000]}}"#;
const INDEX: &[u8] = br#"{"weight_map":{"a":"one.safetensors","b":"part/two.safetensors"}}"#;

fn weights() -> Vec<u8> {
    let data: Vec<u8> = (0..5000).map(|index| (index % 251) as u8).collect();
    [&(HEADER.len() as u64).to_le_bytes(), HEADER, &data].concat()
}

/// A mock hub and an empty cache.
struct Scene {
    hub: MockHub,
    cache: TempDir,
    options: HubOptions,
    token: Option<&'static str>,
    all_proxy: Option<String>,
}

impl Scene {
    fn new() -> Self {
        Self::with(&[("config.json", b"{}"), ("tokenizer.json", b"[]"), ("model.safetensors", &weights())])
    }

    fn with(files: &[(&str, &[u8])]) -> Self {
        let cache = tempfile::tempdir().unwrap();
        let options = HubOptions { cache_dir: Some(cache.path().into()), ..HubOptions::default() };
        Self { hub: MockHub::start(files), cache, options, token: None, all_proxy: None }
    }

    fn locate(&self, id: &str) -> Result<Repository> {
        let settings = Settings::new(&self.options, None, |name| match name {
            "HF_ENDPOINT" => Some(self.hub.endpoint.as_str().into()),
            "HF_TOKEN" => self.token.map(Into::into),
            "all_proxy" => self.all_proxy.as_ref().map(Into::into),
            _ => None,
        })?;
        Repository::on_hub(
            &Address::parse(id, "").unwrap(),
            &self.options,
            Settings { retry_pause: Duration::ZERO, ..settings },
        )
    }

    fn pull(&self) -> Result<PathBuf> {
        let repository = self.locate(ID)?;
        repository.download_weights().map(|()| repository.folder)
    }

    fn assert_pulls_the_weights(&self) {
        assert_eq!(fs::read(self.pull().unwrap().join("model.safetensors")).unwrap(), weights());
    }

    fn path(&self, inside: &str) -> PathBuf {
        self.cache.path().join("models--owner--model").join(inside)
    }

    fn partial_weights(&self) -> PathBuf {
        self.path(&format!("blobs/{}.incomplete", etag(&weights())))
    }

    fn storage_ranges(&self) -> Vec<String> {
        let state = self.hub.state();
        state
            .requests
            .iter()
            .filter(|request| request.to_storage)
            .map(|one| one.headers["range"].clone())
            .collect()
    }
}

#[track_caller]
fn assert_says<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words) && !message.contains(TOKEN), "{message}");
}

fn names_in(folder: &Path) -> BTreeSet<String> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn only_needed_files_are_fetched_and_weights_last() {
    let unwanted =
        ["model.py", "pytorch_model.bin", "onnx/config.json", "stale.safetensors", "tokenizer.model"];
    let mut files: Vec<(&str, &[u8])> = unwanted.map(|name| (name, name.as_bytes())).into();
    files.extend([("config.json", &b"{}"[..]), ("tokenizer.json", b"[]"), ("chat_template.jinja", b"")]);
    files.extend([
        ("model.safetensors.index.json", INDEX),
        ("one.safetensors", b"1"),
        ("part/two.safetensors", b"2"),
    ]);
    let scene = Scene::with(&files);

    let repository = scene.locate(ID).unwrap();
    assert_eq!(repository.folder(), scene.path("snapshots").join("a".repeat(40)));
    let small = ["chat_template.jinja", "config.json", "model.safetensors.index.json", "tokenizer.json"];
    assert_eq!(names_in(repository.folder()), small.map(String::from).into());

    repository.download_weights().unwrap();
    assert_eq!(names_in(repository.folder()).len(), small.len() + 2);
    assert_eq!(fs::read(repository.folder().join("part/two.safetensors")).unwrap(), b"2");
    assert_eq!(fs::read_to_string(scene.path("refs/main")).unwrap(), "a".repeat(40));
    #[cfg(unix)]
    assert_eq!(
        fs::read_link(repository.folder().join("one.safetensors")).unwrap(),
        Path::new("../../blobs").join(etag(b"1"))
    );
}

#[test]
fn a_connection_that_keeps_breaking_is_resumed() {
    let scene = Scene::new();
    scene.hub.state().cut_after_bytes = Some(1000);
    scene.assert_pulls_the_weights();
    let last = weights().len() - 1;
    assert_eq!(
        scene.storage_ranges(),
        (0..6).map(|n| format!("bytes={}-{last}", n * 1000)).collect::<Vec<_>>()
    );
}

#[test]
fn a_download_that_gets_nowhere_is_given_up() {
    let scene = Scene::new();
    scene.hub.state().cut_after_bytes = Some(0);
    assert_says(scene.pull(), "run this again");
    assert!(!scene.locate(ID).unwrap().folder().join("model.safetensors").exists());
}

#[test]
fn an_interrupted_download_stops_and_the_next_run_finishes_it() {
    let scene = Scene::new();
    scene.hub.state().interrupt = Some(scene.options.interrupt.clone());
    assert!(matches!(scene.pull(), Err(Error::Interrupted)));
    scene.hub.state().interrupt = None;
    scene.options.interrupt.store(false, Ordering::Relaxed);
    scene.assert_pulls_the_weights();
}

#[test]
fn an_earlier_runs_bytes_are_kept_even_if_the_server_ignores_ranges() {
    for ignores_ranges in [false, true] {
        let scene = Scene::new();
        scene.locate(ID).unwrap();
        fs::write(scene.partial_weights(), &weights()[..2500]).unwrap();
        scene.hub.state().ignores_ranges = ignores_ranges;
        scene.assert_pulls_the_weights();
        assert_eq!(scene.storage_ranges(), [format!("bytes=2500-{}", weights().len() - 1)]);
    }
}

#[test]
fn a_partial_file_that_is_too_long_is_begun_again() {
    let scene = Scene::new();
    scene.locate(ID).unwrap();
    fs::write(scene.partial_weights(), [7; 9000]).unwrap();
    scene.assert_pulls_the_weights();
}

#[test]
fn a_partial_file_with_a_zeroed_tail_is_begun_again() {
    for length in [3000, weights().len()] {
        let scene = Scene::new();
        scene.locate(ID).unwrap();
        let mut partial = weights()[..length].to_vec();
        partial[2000..].fill(0);
        fs::write(scene.partial_weights(), partial).unwrap();
        scene.assert_pulls_the_weights();
    }
}

#[test]
fn bytes_that_are_not_the_hubs_get_no_name() {
    let scene = Scene::new();
    scene.hub.state().substitute = Some(vec![7; weights().len()]);
    assert_says(scene.pull(), "model.safetensors of owner/model twice arrived unlike the hub's digest");
    assert!(!names_in(&scene.path("blobs")).iter().any(|name| name.starts_with(&etag(&weights()))));
}

#[test]
fn a_damaged_blob_is_not_linked_again() {
    let scene = Scene::new();
    let link = scene.pull().unwrap().join("model.safetensors");
    fs::write(&link, vec![0; weights().len()]).unwrap();
    fs::remove_file(link).unwrap();
    scene.assert_pulls_the_weights();
}

#[test]
fn verifying_fetches_what_is_damaged_and_nothing_else() {
    let files: [(&str, &[u8]); 4] = [
        ("config.json", b"{}"),
        ("model.safetensors.index.json", INDEX),
        ("one.safetensors", b"1"),
        ("part/two.safetensors", b"22"),
    ];
    // Without links, a snapshot holds the files themselves.
    for is_linked in [true, false] {
        let scene = Scene::with(&files);
        let folder = scene.pull().unwrap();
        for (name, bytes) in [files[1], files[3]] {
            if !is_linked {
                fs::remove_file(fs::canonicalize(folder.join(name)).unwrap()).unwrap();
                fs::remove_file(folder.join(name)).ok();
            }
            fs::write(folder.join(name), vec![0; bytes.len()]).unwrap();
        }
        scene.hub.state().requests.clear();
        scene.locate(ID).unwrap().verify().unwrap();
        for (name, bytes) in files {
            assert_eq!(fs::read(folder.join(name)).unwrap(), bytes);
        }
        assert_eq!(scene.storage_ranges(), ["bytes=0-1"]);
    }
}

#[test]
fn verifying_needs_the_hub() {
    let scene = Scene::new();
    let folder = scene.pull().unwrap();
    scene.hub.state().down = true;
    assert_says(scene.locate(ID).unwrap().verify(), "cannot verify");
    assert_says(
        Repository::locate(folder.to_str().unwrap(), &HubOptions::default()).unwrap().verify(),
        "give a hub id",
    );
}

#[test]
fn verifying_waits_for_a_busy_hub() {
    let mut scene = Scene::new();
    scene.pull().unwrap();
    scene.options.is_patient = true;
    scene.hub.state().setbacks.push_back((503, ""));
    scene.locate(ID).unwrap().verify().unwrap();
    assert!(scene.hub.state().setbacks.is_empty());
}

#[test]
fn a_busy_hub_is_waited_for_as_long_as_it_asks() {
    for (setback, seconds) in [
        ((503, "ratelimit: \"api\";r=0;t=9999\r\n"), 0),
        ((503, "retry-after: 1\r\n"), 1),
        ((429, "ratelimit: \"pages\";r=5;t=9999, \"api\";r=0;t=1\r\n"), 1),
    ] {
        let scene = Scene::new();
        scene.hub.state().setbacks.push_back(setback);
        let start = Instant::now();
        scene.assert_pulls_the_weights();
        assert!(start.elapsed().as_secs() >= seconds, "{setback:?}");
    }
    let scene = Scene::new();
    scene.hub.state().setbacks.push_back((429, "retry-after: 3600\r\nx-error-message: Slow down\r\n"));
    assert_says(scene.pull(), "(the hub says: Slow down); run this again in 3600 seconds");
}

#[test]
fn an_expired_token_is_dropped_for_a_public_model_and_blamed_for_another() {
    let mut scene = Scene::new();
    scene.token = Some("hf_expired");
    scene.assert_pulls_the_weights();
    let signed =
        scene.hub.state().requests.iter().filter(|one| one.headers.contains_key("authorization")).count();
    assert_eq!(signed, 1);
    assert_says(scene.locate("owner/private"), "The token has expired");

    scene.token = Some(TOKEN);
    scene.hub.state().setbacks.push_back((403, "x-error-message: hf_secret may not\r\n"));
    assert_says(scene.locate("owner/private"), "*** may not");
}

#[test]
fn a_mirror_may_answer_in_chunks() {
    for ignores_ranges in [false, true] {
        let scene = Scene::new();
        scene.hub.state().chunked = true;
        scene.hub.state().ignores_ranges = ignores_ranges;
        scene.hub.state().cut_after_bytes = (!ignores_ranges).then_some(2000);
        let repository = scene.locate(ID).unwrap();
        let header = repository.weight_header("model.safetensors").unwrap();
        assert_eq!(header, Some((HEADER.to_vec(), weights().len() as u64)));
        scene.assert_pulls_the_weights();

        // A file of unknown length, all of which an earlier run fetched.
        let config = repository.folder().join("config.json");
        let whole = fs::canonicalize(&config).unwrap();
        fs::rename(&whole, whole.with_extension("incomplete")).unwrap();
        scene.locate(ID).unwrap();
        assert_eq!(fs::read(config).unwrap(), b"{}");
    }
}

#[test]
fn every_request_goes_through_the_proxy() {
    for scheme in ["socks5://", "socks5h://", "http://", ""] {
        let proxy = MockProxy::start();
        let mut scene = Scene::new();
        scene.all_proxy = Some(format!("{scheme}{}", proxy.address));
        scene.assert_pulls_the_weights();
        assert_eq!(proxy.ports.try_iter().count(), scene.hub.state().requests.len(), "{scheme}");
    }
}

#[test]
fn an_index_on_the_hub_is_stale_only_if_the_hub_lacks_its_shards() {
    let stale: [(&str, &[u8]); 3] =
        [("config.json", b"{}"), ("model.safetensors.index.json", INDEX), ("model.safetensors", &weights())];
    Scene::with(&stale).assert_pulls_the_weights();

    let shards: [(&str, &[u8]); 2] = [("one.safetensors", b"1"), ("part/two.safetensors", b"2")];
    let scene = Scene::with(&[&stale[..], &shards].concat());
    // As transformers would have left the snapshot.
    fs::write(scene.locate(ID).unwrap().folder().join("model.safetensors"), weights()).unwrap();
    assert!(scene.pull().unwrap().join("one.safetensors").is_file());
}

#[test]
fn named_templates_are_fetched() {
    let templates = ["tool_use.jinja", "notes.md", "deeper/other.jinja", "../../outside.jinja"]
        .map(|name| format!("{NAMED_TEMPLATES}/{name}"));
    let scene = Scene::new();
    scene.hub.state().files.extend(templates.map(|name| (name, b"text".to_vec())));
    assert_eq!(names_in(&scene.pull().unwrap().join(NAMED_TEMPLATES)), ["tool_use.jinja".into()].into());
}

#[test]
fn two_downloads_at_once_fetch_a_file_once() {
    let scene = Scene::new();
    let repositories = [scene.locate(ID).unwrap(), scene.locate(ID).unwrap()];
    std::thread::scope(|scope| {
        for repository in &repositories {
            scope.spawn(|| repository.download_weights().unwrap());
        }
    });
    scene.assert_pulls_the_weights();
    assert_eq!(scene.storage_ranges().len(), 1);
}

#[test]
fn free_space_is_checked_first() {
    let scene = Scene::new();
    scene.hub.state().claimed_bytes = Some(1 << 62);
    assert_says(scene.pull(), "--cache-dir");
    assert!(scene.storage_ranges().is_empty());
}

#[test]
fn a_cached_model_runs_offline_and_without_a_network() {
    let mut scene = Scene::new();
    let folder = scene.pull().unwrap();
    scene.hub.state().down = true;
    assert_eq!(scene.pull().unwrap(), folder);

    scene.options.offline = true;
    scene.hub.state().requests.clear();
    assert_eq!(scene.pull().unwrap(), folder);
    scene.options.revision = Some("a".repeat(40));
    assert_eq!(scene.pull().unwrap(), folder);
    assert!(scene.hub.state().requests.is_empty());
}

#[test]
fn a_new_commit_replaces_the_old_only_once_it_is_whole() {
    let mut scene = Scene::new();
    let old = scene.pull().unwrap();
    scene.hub.state().commit = "b".repeat(40);
    let new = scene.locate(ID).unwrap().folder;
    assert_ne!(new, old);
    for (offline, folder) in [(true, &old), (false, &new), (true, &new)] {
        scene.options.offline = offline;
        assert_eq!(&scene.pull().unwrap(), folder);
    }
    #[cfg(unix)]
    assert_eq!(scene.storage_ranges().len(), 1, "unchanged weights are shared between commits");
}

#[test]
fn each_refusal_has_its_own_message() {
    let mut scene = Scene::new();
    assert_says(scene.locate("owner/absent"), "no folder owner/absent, and no model of that name");
    assert_says(scene.locate("src/absent"), "src/absent: there is no such folder");
    for (revision, words) in [("absent", "no such branch"), ("../../outside", "is no branch")] {
        scene.options.revision = Some(revision.into());
        assert_says(scene.locate(ID), words);
    }
    scene.options.revision = Some("refs/pr/1".into());
    scene.hub.state().down = true;
    assert_says(scene.locate(ID), "cannot reach the hub");
    scene.hub.state().down = false;

    scene.options.offline = true;
    assert_says(scene.locate(ID), "offline mode is on");
    scene.options.offline = false;
    scene.locate(ID).unwrap();
    scene.options.offline = true;
    assert_says(scene.pull(), "offline mode is on");
}

#[test]
fn a_gated_model_needs_the_token_which_only_the_hub_sees() {
    let mut scene = Scene::new();
    scene.hub.state().gated = true;
    assert_says(scene.pull(), "is gated: accept its terms");
    scene.token = Some("hf_secret\nmore");
    assert_says(scene.pull(), "check HF_TOKEN");

    scene.token = Some(TOKEN);
    scene.hub.state().requests.clear();
    scene.assert_pulls_the_weights();
    assert_eq!(scene.storage_ranges().len(), 1);
    for request in &scene.hub.state().requests {
        assert_eq!(request.headers.contains_key("authorization"), !request.to_storage, "{request:?}");
    }
}

#[test]
fn headers_and_ranges_are_read_without_a_download() {
    let scene = Scene::new();
    let file = weights();
    let repository = scene.locate(ID).unwrap();
    let header = repository.weight_header("model.safetensors").unwrap();
    assert_eq!(header, Some((HEADER.to_vec(), file.len() as u64)));
    assert_says(repository.weight_header("config.safetensors"), "has no file config.safetensors");
    for downloaded in [false, true] {
        assert_eq!(repository.folder().join("model.safetensors").exists(), downloaded);
        repository.download_weights().unwrap();
    }
    assert_eq!(repository.weight_header("model.safetensors").unwrap(), None);

    let scene = Scene::with(&[("config.json", b"{}"), ("model.safetensors", b"some other kind of file")]);
    assert_says(scene.locate(ID).unwrap().weight_header("model.safetensors"), "is no safetensors file");
}

#[test]
fn other_formats_are_named_in_folders_and_on_the_hub() {
    for (names, words) in [
        (&["mmproj-F16.gguf"][..], "no model in GGUF format"),
        (&["config.json", "pytorch_model.bin"], "PyTorch pickles"),
        (&["config.json", "model-00001-of-00002.safetensors"], "download the index"),
        (&["model.safetensors"], "no config.json"),
        (&["README.md"], "no weights"),
    ] {
        let scene = Scene::with(&names.iter().map(|&name| (name, &b"x"[..])).collect::<Vec<_>>());
        assert_says(scene.locate(ID), words);
        assert_eq!(scene.hub.state().requests.len(), 1);
        names.iter().for_each(|name| fs::write(scene.cache.path().join(name), "x").unwrap());
        assert_says(Repository::locate(scene.cache.path().to_str().unwrap(), &scene.options), words);
    }
}

#[test]
fn paths_are_not_taken_for_hub_ids() {
    let options = HubOptions { offline: true, ..HubOptions::default() };
    for path in ["./absent", "../absent", "/absent", "~/absent", "a/b/c", "absent/", r"C:\absent", ""] {
        assert_says(Repository::locate(path, &options), "no such folder");
    }
    assert_says(Repository::locate("model.gguf", &options), "no such file");
    assert_says(Repository::locate("Cargo.toml", &options), "give the folder");
}

#[test]
fn an_index_cannot_lead_outside_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(shard_names(folder.path()).unwrap(), None);
    let names_of = |file: &str| {
        let index = serde_json::json!({ "weight_map": { "w": file } });
        fs::write(folder.path().join("model.safetensors.index.json"), format!("\u{feff}{index}\r\n"))
            .unwrap();
        shard_names(folder.path())
    };
    assert_eq!(names_of("a.safetensors").unwrap().unwrap()["w"], "a.safetensors");
    for start in ["../", "/", "a/../../", r"..\", "C:", ".. /"] {
        assert_says(names_of(&format!("{start}a.safetensors")), "inside the model's folder");
    }
    assert_says(names_of("model.py"), "no safetensors file");
}

#[test]
fn of_a_gguf_repository_only_the_chosen_quantization_is_fetched() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures");
    let large = fs::read(fixtures.join("gguf-llama-wide/model.gguf")).unwrap();
    let parts = [1, 2, 3].map(|number| {
        let name = format!("model-0000{number}-of-00003.gguf");
        (format!("Q4_0/{name}"), fs::read(fixtures.join("gguf-llama-split").join(name)).unwrap())
    });
    let mut files = Vec::from_iter(parts.iter().map(|(name, bytes)| (name.as_str(), &bytes[..])));
    files.extend([("model-Q3_K_M.gguf", &large[..]), ("mmproj-F16.gguf", b"x"), ("config.json", b"{}")]);
    let mut scene = Scene::with(&files);
    assert_says(scene.locate(ID), &format!("{}  model-Q3_K_M.gguf", crate::size::Size(large.len() as u64)));

    let surveyed = crate::checkpoint::Tensors::survey(&scene.locate("owner/model:q3_k_m").unwrap()).unwrap();
    assert!(surveyed.headers_only && surveyed.find("lm_head.weight").is_some());
    assert_eq!(scene.storage_ranges(), ["bytes=0-16383"]);
    assert!(!scene.path("blobs").exists());

    scene.locate("hf.co/owner/model:Q4_0").unwrap().download_weights().unwrap();
    assert_eq!(fs::read_dir(scene.path("blobs")).unwrap().count(), parts.len());
    scene.options.offline = true;
    for name in ["owner/model:Q4_0", ID] {
        assert!(!crate::checkpoint::Tensors::survey(&scene.locate(name).unwrap()).unwrap().headers_only);
    }
    assert_says(scene.locate("owner/model:Q3_K_M"), "in the cache: it has no GGUF file for `Q3_K_M`");

    scene.options.offline = false;
    scene.hub.state().commit = "b".repeat(40);
    scene.locate("owner/model:Q3_K_M").unwrap().download_weights().unwrap();
    scene.options.offline = true;
    for name in ["owner/model:Q4_0", "owner/model:Q3_K_M"] {
        scene.locate(name).unwrap().download_weights().unwrap();
    }
}
