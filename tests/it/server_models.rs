//! One server for many models, and the routes beside the answers.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    server::{CHAT, Server, TEXT},
    support::*,
};

const MODELS: [&str; 2] = [SMALL, "qwen3_5-nf4"];

fn offering(flags: &[&str]) -> (TempDir, Server) {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("models");
    fs::create_dir_all(folder.join("no-model")).unwrap();
    for (name, fixture) in [(MODELS[0], MODELS[0]), (MODELS[1], MODELS[1]), ("broken", SMALL)] {
        fs::rename(Scratch::of(fixture).path(), folder.join(name)).unwrap();
    }
    fs::write(folder.join("broken/model.safetensors"), "damaged").unwrap();
    let mut command = sluice(&["serve", "--models-dir"]);
    command.arg(folder).arg("--cache-dir").arg(home.path().join("hub")).args(flags);
    (home, Server::of(command))
}

fn assert_answers(server: &Server, name: &str) {
    let case = case(name, "raw-5");
    let body =
        json!({"model": name, "prompt": case.prompt, "max_tokens": 8, "temperature": 0, "repeat_penalty": 1});
    assert_eq!(server.post(TEXT, body).json()["choices"][0]["text"], case.text);
}

fn loaded(server: &Server) -> Vec<Value> {
    let listing = server.send("GET /api/ps", "", "").json();
    listing["models"].as_array().unwrap().iter().map(|model| model["name"].clone()).collect()
}

#[test]
fn a_request_names_a_model_on_offer_and_nothing_else() {
    let (home, server) = offering(&["--unload-after", "1s", "--device", "cpu"]);
    assert_eq!(server.send("GET /health", "", "").status, 200);
    let listing = server.send("GET /v1/models", "", "").json();
    let names = Vec::from_iter(listing["data"].as_array().unwrap().iter().map(|model| &model["id"]));
    assert_eq!(names, ["broken", MODELS[0], MODELS[1]]);
    let path = fixture(SMALL).display().to_string();
    for name in ["other", "owner/model", "../models/llama-f16", "no-model", &path] {
        server.post(TEXT, json!({"model": name, "prompt": "a"})).assert_refused(404, "there is no model");
    }
    let broken = server.post(TEXT, json!({"model": "broken", "prompt": "a"}));
    assert!(broken.status >= 500 && !broken.body.contains(home.path().to_str().unwrap()), "{broken:?}");

    assert_answers(&server, SMALL);
    let start = Instant::now();
    while !loaded(&server).is_empty() {
        assert!(start.elapsed() < Duration::from_secs(60), "the model stays loaded");
        thread::sleep(Duration::from_millis(50));
    }
    assert_answers(&server, SMALL);
}

#[test]
fn fifty_switches_under_load_drop_no_request_and_take_no_more_memory() {
    let (_home, server) = offering(&["--device", "cpu"]);
    let is_over = AtomicBool::new(false);
    let switch = |count| MODELS.iter().cycle().take(count).for_each(|name| assert_answers(&server, name));
    thread::scope(|scope| {
        for name in MODELS {
            let (server, is_over) = (&server, &is_over);
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    assert_answers(server, name);
                }
            });
        }
        let switching = scope.spawn(|| {
            switch(10);
            #[cfg(target_os = "linux")]
            let before = server.memory_kib("VmHWM");
            switch(51);
            #[cfg(target_os = "linux")]
            assert!(server.memory_kib("VmHWM") < before + 16 * 1024, "it was {before} KiB");
        });
        let outcome = switching.join();
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn the_key_the_origin_rule_and_the_size_limit_cover_every_route() {
    let server = Server::start(&fixture(SMALL), &["--api-key", "key", "--max-body", "1k", "--device", "cpu"]);
    let key = "x-api-key: key\r\n";
    let unknown = server.send("GET /nowhere", key, "").body;
    let routes = unknown.split_once("the routes are ").unwrap().1.split('"').next().unwrap().split(", ");
    let mut posted = 0;
    for route in routes.filter(|route| *route != "/health") {
        let post = format!("POST {route}");
        assert_eq!(server.send(&post, "", "{}").status, 401, "{route}");
        assert_eq!(
            server.send(&post, &format!("{key}origin: http://page.test\r\n"), "{}").status,
            403,
            "{route}"
        );
        let status = server.send(&post, &format!("{key}content-length: 2000\r\n"), "").status;
        assert!([405, 413].contains(&status), "{route}");
        posted += usize::from(status == 413);
    }
    assert_eq!(posted, 11);
}

#[test]
fn the_log_and_the_metrics_count_tokens_and_hold_no_content() {
    let server = Server::start(&fixture(SMALL), &["--device", "cpu", "--ignore-eos"]);
    let messages = json!([{"role": "user", "content": "a secret"}]);
    let tokens = server.post("POST /tokenize", json!({"messages": messages})).json()["count"].clone();
    server.post(CHAT, json!({"messages": messages, "max_tokens": 3, "n": 2})).json();
    server.send("GET /secret", "", "");
    let log = server.log_until("other 404");
    assert!(
        log.contains("/v1/chat/completions 200")
            && log.contains("answer 6 tokens")
            && !log.contains("secret"),
        "{log}"
    );
    let metrics = server.send("GET /metrics", "", "").body;
    for line in [
        "sluice_requests_total{route=\"/v1/chat/completions\",status=\"200\"} 1",
        "sluice_answer_tokens_total 6",
        &format!("sluice_prompt_tokens_total {}", 2 * tokens.as_u64().unwrap()),
    ] {
        assert!(metrics.lines().any(|own| own == line), "{line} in {metrics}");
    }
}

#[test]
fn embeddings_match_transformers() {
    let expected: Value = serde_json::from_slice(&fs::read(test_data("embeddings.json")).unwrap()).unwrap();
    let input = json!({"input": expected["texts"]});
    let plain = Server::start(&fixture(SMALL), &["--device", "cpu"]);
    plain.post("POST /v1/embeddings", input.clone()).assert_refused(400, "no pooling config");
    let cases = expected["cases"].as_array().unwrap();
    assert_eq!(cases.len(), 4);
    for (case, device) in cases.iter().zip(["0", "cpu", "cpu", "0"]) {
        let model = Scratch::of(case["fixture"].as_str().unwrap());
        fs::create_dir(model.path().join("1_Pooling")).unwrap();
        let mode = format!("pooling_mode_{}", case["pooling"].as_str().unwrap());
        model.write("1_Pooling/config.json", json!({mode: true}).to_string());
        let server = Server::start(model.path(), &["--device", device]);
        let openai = server.post("POST /v1/embeddings", input.clone()).json();
        let openai = openai["data"].as_array().unwrap().iter().map(|one| one["embedding"].clone()).collect();
        // These find the prompts in the cache.
        let ollama = server.post("POST /api/embed", input.clone()).json()["embeddings"].take();
        let flat = |vectors: &Value| Vec::<Vec<f32>>::deserialize(vectors).unwrap().concat();
        let wanted = flat(&case["vectors"]);
        for found in [flat(&openai), flat(&ollama)] {
            assert_eq!(found.len(), wanted.len());
            assert!(found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 0.002), "{}", case["pooling"]);
        }
    }
}

#[test]
fn ollamas_request_to_unload_frees_the_model_and_a_long_prompt_can_be_counted() {
    let server = Server::start(&fixture(SMALL), &["-c", "64", "--device", "cpu"]);
    let loaded = || server.send("GET /api/ps", "", "").json()["models"].as_array().unwrap().len();
    for _ in 0..2 {
        let answer = server.post("POST /api/generate", json!({"model": "any", "keep_alive": 0})).json();
        assert_eq!((&answer["done_reason"], loaded()), (&json!("unload"), 0));
    }
    let body = json!({"messages": [{"role": "user", "content": "a ".repeat(100)}], "top_k": 40.0});
    assert!(server.post("POST /v1/messages/count_tokens", body).json()["input_tokens"].as_u64() > Some(100));
    assert_eq!(loaded(), 1);
}
