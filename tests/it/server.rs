//! The server's limits and endurance. tests/clients covers what it answers.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::Path,
    process::{Child, Command},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use crate::{
    pictures::{SEEING, picture_cases},
    support::*,
};

pub const CHAT: &str = "POST /v1/chat/completions";
pub const TEXT: &str = "POST /v1/completions";
/// A pass then takes about a third of a second.
pub const SLOW: [&str; 6] = ["--mode", "stream", "--ram", "0", "--read-limit", "500k"];

pub struct Server {
    pub child: Child,
    pub address: String,
    log: Arc<Mutex<String>>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    head: String,
    pub body: String,
}

impl Server {
    pub fn start(model: &Path, flags: &[&str]) -> Self {
        let mut command = sluice(&["serve"]);
        command.arg(model).args(flags);
        Self::of(command)
    }

    pub fn of(mut command: Command) -> Self {
        let mut child = command.args(["--port", "0"]).env_remove("SLUICE_API_KEY").spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        let line = lines.find(|line| line.starts_with("serving ")).expect("the server starts");
        let log = Arc::<Mutex<String>>::default();
        let written = log.clone();
        thread::spawn(move || {
            for line in lines {
                eprintln!("{line}");
                *written.lock().unwrap() += &(line + "\n");
            }
        });
        Self { child, log, address: line.split_once("http://").unwrap().1.replace("/v1", "") }
    }

    pub fn log_until(&self, words: &str) -> String {
        let start = Instant::now();
        loop {
            let log = self.log.lock().unwrap().clone();
            if log.contains(words) {
                return log;
            }
            assert!(start.elapsed() < Duration::from_secs(60), "no {words:?} in {log}");
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// HTTP/1.0, whose bodies come unchunked and end with the connection.
    pub fn begin(&self, route: &str, headers: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let length = if headers.contains("length") {
            String::new()
        } else {
            format!("content-length: {}\r\n", body.len())
        };
        stream.write_all(format!("{route} HTTP/1.0\r\n{length}{headers}\r\n{body}").as_bytes()).unwrap();
        stream
    }

    pub fn send(&self, route: &str, headers: &str, body: &str) -> Answer {
        let text = std::io::read_to_string(self.begin(route, headers, body)).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Answer { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    pub fn post(&self, route: &str, body: Value) -> Answer {
        self.send(route, "", &body.to_string())
    }

    #[cfg(target_os = "linux")]
    pub fn memory_kib(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.split_once(field).unwrap().1.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    #[cfg(target_os = "linux")]
    pub fn limit_file_handles(&self, count: libc::rlim_t) {
        let child = self.child.id() as libc::pid_t;
        let limit = libc::rlimit { rlim_cur: count, rlim_max: count };
        // SAFETY: the call only reads the limit.
        assert_eq!(unsafe { libc::prlimit(child, libc::RLIMIT_NOFILE, &limit, std::ptr::null_mut()) }, 0);
    }

    /// A stream that has begun, and that holds its place until it is dropped.
    pub fn hold_a_place(&self) -> TcpStream {
        let body = json!({"prompt": "a", "max_tokens": 1000, "ignore_eos": true, "stream": true});
        let mut stream = self.begin(TEXT, "", &body.to_string());
        let mut status = [0; 12];
        stream.read_exact(&mut status).unwrap();
        assert_eq!(&status[9..], b"200");
        stream
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{self:?}");
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn assert_refused(&self, status: u16, words: &str) {
        let error: Value = serde_json::from_str(&self.body).unwrap();
        assert!(
            self.status == status && error["error"]["message"].as_str().unwrap().contains(words),
            "{self:?}"
        );
    }
}

pub fn short(prompt: &str) -> Value {
    json!({"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": true})
}

#[test]
fn a_second_turn_computes_only_its_new_tokens() {
    for name in [SMALL, "qwen3_5-nf4", "qwen3_5_moe"] {
        let server = Server::start(&fixture(name), &["-n", "4"]);
        let mut messages = vec![json!({"role": "user", "content": "Which way does the water go?"})];
        let first = server.post(CHAT, json!({"messages": messages})).json();
        messages.extend([first["choices"][0]["message"].clone(), json!({"role": "user", "content": "Why?"})]);
        let second = server.post(CHAT, json!({"messages": messages})).json();
        let number = |answer: &Value, path| answer.pointer(path).unwrap().as_u64().unwrap();
        let [before, after] = [&first, &second].map(|answer| number(answer, "/usage/prompt_tokens"));
        assert_eq!(number(&first, "/timings/prompt_n"), before);
        assert!(number(&second, "/timings/prompt_n") <= after - before, "{name}: {second}");
        assert_eq!(number(&second, "/timings/prompt_n") + number(&second, "/timings/cache_n"), after);
    }
}

#[test]
fn images_come_as_data_and_never_by_address() {
    let server = Server::start(&fixture(SEEING), &["--temp", "0", "--ignore-eos", "-n", "8"]);
    let case = &picture_cases(SEEING)[1];
    let ask = |server: &Server, urls: &[String]| {
        let images = urls.iter().map(|url| json!({"type": "image_url", "image_url": {"url": url}}));
        let content = Value::from_iter(images.chain([json!({"type": "text", "text": case.prompt})]));
        server.post(CHAT, json!({"messages": [{"role": "user", "content": content}]}))
    };
    let files = Vec::from_iter(case.files.iter().map(|file| test_data("pictures").join(file)));
    let data = |file| format!("data:image/png;base64,{}", STANDARD.encode(std::fs::read(file).unwrap()));
    let urls = Vec::from_iter(files.iter().map(data));
    let answer = ask(&server, &urls).json();
    assert_eq!(answer["choices"][0]["message"]["content"].as_str().unwrap().trim(), case.text.trim());
    assert_eq!(answer["usage"]["prompt_tokens"], case.prompt_ids.len());

    let path = files[0].display();
    for url in [path.to_string(), format!("file://{path}"), format!("http://{}/health", server.address)] {
        ask(&server, &[url]).assert_refused(400, "must hold the image itself");
    }
    ask(&server, &["data:image/png;base64,!".into()]).assert_refused(400, "not valid base64");
    ask(&server, &["data:image/png;base64,AAAA".into()])
        .assert_refused(400, "messages[0].content[0] is no PNG");
    ask(&Server::start(&fixture(SEEING), &["--text-only"]), &urls).assert_refused(400, "--text-only");
}

#[test]
fn clients_at_once_get_the_answers_that_they_would_get_alone() {
    let server = Server::start(&fixture(SMALL), &[]);
    let ask = |number: usize| {
        let body =
            json!({"prompt": "lock ".repeat(number + 1), "max_tokens": 24, "temperature": 1, "seed": number});
        server.post(TEXT, body).json()["choices"][0]["text"].clone()
    };
    let together = thread::scope(|scope| {
        [0, 1, 2, 3, 4, 5, 6, 7].map(|number| scope.spawn(move || ask(number))).map(|one| one.join().unwrap())
    });
    assert_eq!(together, std::array::from_fn(ask));
}

#[test]
fn limits_answer_while_the_engine_is_busy_and_a_client_that_leaves_frees_its_place() {
    let limits = ["--parallel", "1", "--queue", "1", "--max-body", "64k", "--keep-alive", "0.02"];
    let server = Server::start(&fixture(SMALL), &[&SLOW[..], &limits].concat());
    let running = server.hold_a_place();
    server.send(TEXT, "content-length: 65537\r\n", "").assert_refused(413, "64");
    server.post(TEXT, short(&"water ".repeat(2000))).assert_refused(400, "context holds 1024");
    server.send(TEXT, "", "{\"prompt\": ").assert_refused(400, "not JSON");
    let waiting = server.hold_a_place();
    server.send(TEXT, "", "").assert_refused(429, "2 places");
    assert_eq!(server.send("GET /health", "", "").json()["status"], "ok");

    drop((running, waiting));
    let start = Instant::now();
    let mut answers = std::iter::repeat_with(|| server.post(TEXT, short("a")));
    let answer = answers.find(|answer| answer.status != 429 || start.elapsed().as_secs() > 60).unwrap();
    assert!(
        answer.body.starts_with("\n\n") && answer.json()["usage"]["completion_tokens"] == 4,
        "{answer:?}"
    );
    let streamed = server.post(TEXT, json!({"prompt": "b", "max_tokens": 1, "stream": true})).body;
    assert!(streamed.starts_with(": keep-alive\n\n: keep-alive") && streamed.ends_with("data: [DONE]\n\n"));
}

#[test]
fn pages_and_strangers_are_kept_out() {
    let server = Server::start(&fixture(SMALL), &["--api-key", "key", "--allow-origin", "http://good.test/"]);
    let models = |headers: &str| server.send("GET /v1/models", headers, "");
    let key = "authorization: Bearer key\r\n";
    models("").assert_refused(401, "API key");
    models("authorization: Bearer ke\r\n").assert_refused(401, "API key");
    assert_eq!((models(key).status, server.send("GET /health", "", "").status), (200, 200));
    let [good, other] = ["good", "other"].map(|name| models(&format!("{key}origin: http://{name}.test\r\n")));
    assert!(good.status == 200 && good.head.contains("allow-origin: http://good.test"), "{good:?}");
    other.assert_refused(403, "--allow-origin");
    assert!(!other.head.contains("allow-origin"));
    server.send("GET /v1/completions", key, "").assert_refused(405, "POST");
    server.send("GET /v2", key, "").assert_refused(404, "/v1/models");

    let taken = server.address.split_once(':').unwrap().1;
    let second = sluice(&["serve", "--port", taken]).arg(fixture(SMALL)).finish();
    second.assert_refused(1, &["cannot listen", "--port"]);
    // The model is missing, so nothing is ever served on this address.
    let exposed = sluice(&["serve", "./no model", "--host", "0.0.0.0", "--port", "0"]).finish();
    assert!(exposed.stderr.contains("set --api-key"), "{exposed:?}");
}

#[cfg(target_os = "linux")]
#[test]
fn five_hundred_mixed_requests_leave_it_answering_and_its_memory_flat() {
    let server = Server::start(&fixture("qwen3_5-nf4"), &["--max-body", "1m", "--draft", "none"]);
    let expected = server.post(TEXT, short("lock")).json()["choices"].clone();
    let one = |number: usize| {
        let words = format!("{number} {}", "gate ".repeat(number % 7));
        let chat = json!({"messages": [{"role": "user", "content": words}], "max_tokens": 2, "stream": true});
        match number % 10 {
            0 => assert_eq!(server.post(TEXT, short("lock")).json()["choices"], expected),
            1 => assert!(server.post(CHAT, chat).body.ends_with("[DONE]\n\n")),
            2 => drop(server.hold_a_place()),
            3 => drop(server.begin(CHAT, "", &chat.to_string())),
            4 => drop(server.begin(CHAT, "content-length: 900000\r\n", &" ".repeat(500_000))),
            5 => server.send(CHAT, "", &"[".repeat(200_000)).assert_refused(400, "JSON"),
            6 => server.send(CHAT, "content-length: 99999999999\r\n", "").assert_refused(413, "limit"),
            7 => server.post(CHAT, json!({"messages": [{"role": words}]})).assert_refused(400, "role"),
            8 => {
                server.post(TEXT, short(&words.repeat(100_000 / words.len()))).assert_refused(400, "context")
            }
            _ => server.post(TEXT, json!({"prompt": words, "top_p": 7})).assert_refused(400, "top-p"),
        }
    };
    let resident_kib = |requests: std::ops::Range<usize>| -> u64 {
        let numbers = Vec::from_iter(requests);
        thread::scope(|scope| {
            numbers.chunks(50).for_each(|part| _ = scope.spawn(|| part.iter().copied().for_each(one)))
        });
        server.memory_kib("VmRSS")
    };
    // The first round compiles the pipelines, so it must be as crowded as the second.
    let [warm, after] = [0..500, 500..1000].map(resident_kib);
    println!("from {warm} KiB to {after}");
    assert!(after < warm + 16 * 1024, "from {warm} KiB to {after}");
    assert_eq!(server.send("GET /health", "", "").status, 200);
}
