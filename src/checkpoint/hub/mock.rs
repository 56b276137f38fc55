//! A hub on loopback for tests. Like the real one, it sends weights from a second server.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering},
    },
};

use sha1::Sha1;
use sha2::{Digest, Sha256};

pub const ID: &str = "owner/model";
pub const TOKEN: &str = "hf_secret";

#[derive(Debug)]
pub struct Request {
    pub to_storage: bool,
    pub method: String,
    pub path: String,
    pub headers: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    pub gated: bool,
    /// Closes every connection unanswered.
    pub down: bool,
    pub ignores_ranges: bool,
    /// Storage sends no more than this of any one answer.
    pub cut_after_bytes: Option<usize>,
    /// Set when storage answers.
    pub interrupt: Option<Arc<AtomicBool>>,
    pub claimed_bytes: Option<u64>,
    /// Storage sends these bytes, whatever the hub promised.
    pub substitute: Option<Vec<u8>>,
    /// Sends files in chunks, and never says how long they are.
    pub chunked: bool,
    /// A status and headers for each of the next requests.
    pub setbacks: VecDeque<(u16, &'static str)>,
    pub requests: Vec<Request>,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start(files: &[(&str, &[u8])]) -> Self {
        let files = files.iter().map(|&(name, bytes)| (name.to_owned(), bytes.to_vec())).collect();
        let state = Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let storage = serve(&state, None);
        Self { endpoint: serve(&state, Some(storage)), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

/// Of a file of weights.
pub fn etag(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn git_hash(bytes: &[u8]) -> String {
    hex(&Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Starts the hub, given the storage's address, or else the storage.
fn serve(state: &Arc<Mutex<State>>, storage: Option<String>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let state = state.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request = read_request(&stream, storage.is_none());
            let mut state = state.lock().unwrap();
            let answer = match state.setbacks.pop_front() {
                Some((status, headers)) => response(status, headers, b""),
                None if state.down => Vec::new(),
                None => state.answer(&request, storage.as_deref()),
            };
            state.requests.push(request);
            drop(state);
            // A client that is interrupted hangs up.
            stream.write_all(&answer).ok();
        }
    });
    address
}

fn read_request(stream: &TcpStream, to_storage: bool) -> Request {
    let mut lines = BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let first = lines.next().unwrap();
    let mut words = first.split(' ').map(str::to_owned);
    let headers =
        lines.filter_map(|line| line.split_once(": ").map(|(name, text)| (name.to_lowercase(), text.into())));
    Request {
        to_storage,
        method: words.next().unwrap(),
        path: words.next().unwrap(),
        headers: headers.collect(),
    }
}

fn response(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}

fn chunked_response(status: u16, headers: &str, body: &[u8], is_whole: bool) -> Vec<u8> {
    let head =
        format!("HTTP/1.1 {status} -\r\nconnection: close\r\ntransfer-encoding: chunked\r\n{headers}\r\n");
    let chunks = body.chunks(700).chain(is_whole.then_some(&[][..]));
    let framed =
        chunks.flat_map(|chunk| [format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    head.bytes().chain(framed).collect()
}

fn refusal(status: u16, code: &str) -> Vec<u8> {
    response(status, &format!("x-error-code: {code}\r\n"), b"")
}

impl State {
    fn answer(&self, request: &Request, storage: Option<&str>) -> Vec<u8> {
        if request.headers.get("authorization").is_some_and(|given| *given != format!("Bearer {TOKEN}")) {
            return response(401, "x-error-message: The token has expired\r\n", b"");
        }
        if let Some(revision) = request.path.strip_prefix(&format!("/api/models/{ID}/revision/")) {
            if !["main", "refs%2Fpr%2F1", &self.commit].contains(&revision) {
                return refusal(404, "RevisionNotFound");
            }
            let siblings: Vec<_> =
                self.files.keys().map(|name| serde_json::json!({ "rfilename": name })).collect();
            let info = serde_json::json!({ "sha": self.commit, "siblings": siblings });
            return response(200, "", info.to_string().as_bytes());
        }
        if let Some(name) = request.path.strip_prefix("/content/") {
            let substitute = self.substitute.as_ref().filter(|_| request.to_storage);
            return self.content(request, substitute.unwrap_or(&self.files[name]));
        }
        let Some(name) = request.path.strip_prefix(&format!("/{ID}/resolve/{}/", self.commit)) else {
            return refusal(401, "RepoNotFound");
        };
        if self.gated && request.headers.get("authorization") != Some(&format!("Bearer {TOKEN}")) {
            return refusal(401, "GatedRepo");
        }
        match (self.files.get(name), storage) {
            (Some(file), Some(storage)) if name.ends_with(".safetensors") || name.ends_with(".gguf") => {
                let etag = etag(file);
                let bytes = self.claimed_bytes.unwrap_or(file.len() as u64);
                let linked = format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {bytes}\r\n");
                response(302, &format!("location: {storage}/content/{name}\r\n{linked}"), b"")
            }
            (Some(_), _) => response(307, &format!("location: /content/{name}\r\n"), b""),
            (None, _) => refusal(404, "EntryNotFound"),
        }
    }

    fn content(&self, request: &Request, file: &[u8]) -> Vec<u8> {
        let (status, headers, body) = match request.headers.get("range").filter(|_| !self.ignores_ranges) {
            Some(range) => {
                let (first, last) = range.trim_start_matches("bytes=").split_once('-').unwrap();
                let first = first.parse().unwrap();
                let last = usize::min(last.parse().unwrap_or(usize::MAX), file.len() - 1);
                if first == file.len() {
                    return response(416, "", b"");
                }
                (206, format!("content-range: bytes {first}-{last}/{}\r\n", file.len()), &file[first..=last])
            }
            None => (200, format!("etag: W/\"{}\"\r\n", git_hash(file)), file),
        };
        let mut sent_bytes = if request.method == "HEAD" { 0 } else { body.len() };
        if request.to_storage {
            sent_bytes = sent_bytes.min(self.cut_after_bytes.unwrap_or(usize::MAX));
            self.interrupt.iter().for_each(|flag| flag.store(true, Ordering::Relaxed));
        }
        if self.chunked {
            return chunked_response(status, &headers, &body[..sent_bytes], sent_bytes == body.len());
        }
        let mut answer = response(status, &headers, body);
        answer.truncate(answer.len() - body.len() + sent_bytes);
        answer
    }
}
