//! No client, and no accident, takes the server from the others.

use std::{
    io::Read,
    net::TcpStream,
    time::{Duration, Instant, SystemTime},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;

use crate::{pictures::SEEING, server::*, support::*};

#[test]
fn a_prompt_that_is_too_long_says_so_in_the_words_that_clients_know() {
    let server = Server::start(&fixture(SMALL), &[]);
    for words in [2000, 200_000] {
        let text = "water ".repeat(words);
        let chat = json!({"messages": [{"role": "user", "content": text}]});
        for answer in [server.post(TEXT, short(&text)), server.post(CHAT, chat)] {
            answer.assert_refused(400, "prompt is too long");
            assert!(answer.body.contains("\"context_length_exceeded\""), "{answer:?}");
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_request_takes_memory_near_its_size_or_is_refused() {
    let server = Server::start(&fixture(SMALL), &["-n", "1"]);
    let with = |variable: String| {
        let body = r#"{"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"extra": "#;
        server.send(CHAT, "", &format!("{body}{variable}}}}}"))
    };
    with("0".into()).json();
    let before = server.memory_kib("VmHWM");
    let list = |item: &str, count| format!("[{}0]", item.repeat(count));
    with(list("0,", 1_000_000)).assert_refused(400, "JSON values");
    with(list("{},", 7_000_000)).assert_refused(400, "JSON values");
    with(list("{\"a\":0},", 49_000)).json();
    with(format!("\"{}\"", "<".repeat(20 << 20))).json();
    let call =
        json!({"function": {"name": "f", "arguments": format!("{{\"a\": {}}}", list("0,", 1_000_000))}});
    server
        .post(CHAT, json!({"messages": [{"role": "assistant", "tool_calls": [call]}]}))
        .assert_refused(400, "JSON values");
    let grown_mib = (server.memory_kib("VmHWM") - before) >> 10;
    assert!(grown_mib < 100, "{grown_mib} MiB, for bodies of up to 21");
}

#[test]
fn the_pixels_of_a_request_are_limited_before_any_is_decoded() {
    // The header of a PNG of 11500 x 11500, and no pixels: decoding it would fail with other words.
    let header = "iVBORw0KGgoAAAANSUhEUgAALOwAACzsAQAAAADbMzlBAAAAAElEQVQ1rwYe";
    let image = json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{header}")}});
    let server = Server::start(&fixture(SEEING), &[]);
    let ask =
        |count| server.post(CHAT, json!({"messages": [{"role": "user", "content": vec![&image; count]}]}));
    ask(40).assert_refused(400, "pixels in all");
    ask(1).assert_refused(400, "damaged");
}

#[test]
fn the_pictures_of_a_client_that_left_are_dropped_and_others_go_on() {
    // The tower then takes minutes over so many pictures.
    let slow = [
        "--mode",
        "stream",
        "--read-limit",
        "20k",
        "--vram",
        "2MiB",
        "--draft",
        "none",
        "--keep-alive",
        "0.1",
    ];
    let server = Server::start(&fixture(SEEING), &slow);
    let png = STANDARD.encode(std::fs::read(test_data("pictures/wide.png")).unwrap());
    let image = json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{png}")}});
    let body = json!({"messages": [{"role": "user", "content": vec![&image; 6]}], "stream": true});
    let mut other = server.hold_a_place();
    let mut left = server.begin(CHAT, "", &body.to_string());
    let mut status = [0; 12];
    left.read_exact(&mut status).unwrap();
    assert_eq!(&status[9..], b"200");
    drop(left);
    assert_eq!(server.post(TEXT, short("a")).json()["usage"]["completion_tokens"], 4);
    let mut heard = vec![0; 1 << 16];
    let bytes = other.read(&mut heard).unwrap();
    assert!(!String::from_utf8_lossy(&heard[..bytes]).contains("error"));
}

#[cfg(target_os = "linux")]
#[test]
fn idle_connections_block_nobody_and_a_burst_loses_none() {
    use std::io::Write;

    let server = Server::start(&fixture(SMALL), &[]);
    server.limit_file_handles(128);
    let connect = |_| TcpStream::connect(&server.address).unwrap();
    let ask = |stream: &mut TcpStream| {
        stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        stream.write_all(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    };
    let hear = |stream: &mut TcpStream| {
        let mut status = [0; 12];
        stream.read_exact(&mut status).unwrap();
        assert_eq!(&status[9..], b"200");
    };
    let mut burst = Vec::from_iter((0..150).map(connect));
    burst.iter_mut().for_each(ask);
    burst.iter_mut().for_each(hear);
    let _silent = Vec::from_iter((0..100).map(connect));
    let mut last = connect(0);
    ask(&mut last);
    hear(&mut last);
    assert!(std::io::read_to_string(&burst[0]).unwrap().contains("ok"), "it was closed to make room");
}

#[test]
fn a_silent_client_runs_out_of_time() {
    let impatient = Server::start(&fixture(SMALL), &["--client-timeout", "0.2"]);
    let mut stream = TcpStream::connect(&impatient.address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    assert_eq!(stream.read(&mut [0; 1]).unwrap(), 0);
    impatient.send(TEXT, "content-length: 9\r\n", "").assert_refused(408, "did not arrive");
}

#[test]
fn a_client_that_stops_reading_loses_its_place() {
    // More than the system's buffers take of a stream.
    let flood = ["a", "b", "c", "d"].map(|letter| letter.repeat(1 << 19));
    let model = crate::replies::reciting(flood.each_ref().map(String::as_str));
    let server = Server::start(model.path(), &["--parallel", "1", "--queue", "0", "--client-timeout", "0.5"]);
    let body = json!({"prompt": "<|thinking|>", "stream": true, "logprobs": 20, "ignore_eos": true, "max_tokens": 2000});
    let mut deaf = server.begin(TEXT, "", &body.to_string());
    deaf.read_exact(&mut [0; 12]).unwrap();
    let start = Instant::now();
    while server.post(TEXT, short("a")).status == 429 {
        assert!(start.elapsed().as_secs() < 120, "the place is still taken");
        std::thread::sleep(Duration::from_millis(50));
    }
    let mut rest = Vec::new();
    deaf.read_to_end(&mut rest).ok();
    assert!(!rest.ends_with(b"[DONE]\n\n"), "the buffers took the whole answer, of {} bytes", rest.len());
}

#[test]
fn a_changed_model_fails_the_health_check_and_shows_no_path() {
    let model = Scratch::of(SMALL);
    let server = Server::start(model.path(), &[]);
    server.post(TEXT, short("a")).json();
    let weights = std::fs::File::options().write(true).open(model.path().join("model.safetensors")).unwrap();
    weights.set_modified(SystemTime::now() + Duration::from_secs(5)).unwrap();
    for answer in [server.send("GET /health", "", ""), server.post(TEXT, short("a"))] {
        answer.assert_refused(503, "restart");
        assert!(!answer.body.contains("safetensors"), "{answer:?}");
    }
}

#[cfg(unix)]
#[test]
fn a_server_that_is_told_to_stop_tells_its_clients() {
    for signal in ["-TERM", "-INT"] {
        let mut server = Server::start(&fixture(SMALL), &[&SLOW[..], &["--parallel", "1"]].concat());
        let streams = [server.hold_a_place(), server.hold_a_place()];
        let mut kill = std::process::Command::new("kill");
        assert!(kill.args([signal, &server.child.id().to_string()]).status().unwrap().success());
        for stream in streams {
            let text = std::io::read_to_string(stream).unwrap();
            let last: serde_json::Value =
                serde_json::from_str(text.rsplit_once("data: ").unwrap().1).unwrap();
            assert_eq!(last["error"]["message"], "the server is stopping");
        }
        assert_eq!(server.child.wait().unwrap().code(), Some(130));
    }
}
