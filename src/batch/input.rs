//! The prompts: a JSON object a line.

use std::{
    collections::HashMap,
    fs::File,
    io::{BufRead, BufReader, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    error::{Error, Result},
    question::parse_object,
    random::mix,
    size::{MIB, Size},
    text::Message,
};

pub const MAX_LINE_BYTES: u64 = 64 * MIB;

/// What a line asks, without its ids.
pub type Fields = Map<String, Value>;

pub struct Line {
    /// From 1, blank lines included.
    pub number: usize,
    pub id: Value,
    /// Only echoed, unless it is the id of one of OpenAI's lines.
    pub custom_id: Option<Value>,
    /// It is addressed to OpenAI's endpoint for plain text.
    pub is_raw: bool,
    /// Of all that goes into the prompt. It is stored, so its definition can never change.
    pub digest: String,
    /// Of `prompt` or `messages` alone, which is all that results that name no model took in.
    pub text_digest: String,
}

pub struct Input {
    path: PathBuf,
    reader: BufReader<File>,
    number: usize,
    /// The line on which each id first stood.
    ids: HashMap<String, usize>,
}

/// The next line, or its first [`MAX_LINE_BYTES`] and one; nothing at the end of the file.
pub fn read_line(reader: &mut impl BufRead) -> std::io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    reader.take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut bytes)?;
    if bytes.len() as u64 > MAX_LINE_BYTES && !bytes.ends_with(b"\n") {
        reader.skip_until(b'\n')?;
    }
    Ok((!bytes.is_empty()).then_some(bytes))
}

/// A power cut can leave NULs where a file's last bytes should be.
pub fn without_nuls(line: &[u8]) -> &[u8] {
    &line[..line.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}

pub fn trimmed(line: &[u8]) -> &[u8] {
    without_nuls(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line)).trim_ascii()
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let mut reader = BufReader::new(File::open(path).map_err(Error::io("open", path))?);
        // JSON holds no NUL, so each line would fail, and cryptically.
        if reader.fill_buf().map_err(Error::io("read", path))?.iter().take(4).any(|&byte| byte == 0) {
            return Err(Error::InvalidInput(format!(
                "{} is not UTF-8 text; save it as UTF-8",
                path.display()
            )));
        }
        Ok(Self { path: path.to_owned(), reader, number: 0, ids: HashMap::new() })
    }

    /// Those that are not blank. `None` for a pipe, which can be read only once.
    pub fn count_lines(&self) -> Result<Option<usize>> {
        if !self.path.is_file() {
            return Ok(None);
        }
        let count = || {
            let mut reader = BufReader::new(self.reader.get_ref());
            let position = reader.stream_position()?;
            reader.rewind()?;
            let mut count = 0;
            while let Some(bytes) = read_line(&mut reader)? {
                count += usize::from(!trimmed(&bytes).is_empty());
            }
            reader.seek(SeekFrom::Start(position)).map(|_| Some(count))
        };
        count().map_err(Error::io("read", &self.path))
    }

    /// The next line that is not blank, with its fields or what is wrong with it.
    pub fn next_line(&mut self) -> Result<Option<(Line, Result<Fields, String>)>> {
        while let Some(bytes) = read_line(&mut self.reader).map_err(Error::io("read", &self.path))? {
            self.number += 1;
            if !trimmed(&bytes).is_empty() {
                let mut line = Line {
                    number: self.number,
                    id: self.number.into(),
                    custom_id: None,
                    is_raw: false,
                    digest: String::new(),
                    text_digest: String::new(),
                };
                let fields = self.parse(&bytes, &mut line);
                return Ok(Some((line, fields)));
            }
        }
        Ok(None)
    }

    fn parse(&mut self, bytes: &[u8], line: &mut Line) -> Result<Fields, String> {
        if bytes.len() as u64 > MAX_LINE_BYTES {
            return Err(format!("it is longer than {}", Size(MAX_LINE_BYTES)));
        }
        let mut fields = parse_object(trimmed(bytes)).map_err(|problem| format!("it {problem}"))?;
        let is_openais = fields.get("body").is_some_and(Value::is_object)
            && ["prompt", "messages"].iter().all(|name| !fields.contains_key(*name));
        let mut take_id = |name| match fields.shift_remove(name) {
            // Beyond this a number is rounded, and would come back as another id.
            Some(Value::Number(id)) if id.is_f64() && id.as_f64().is_some_and(|id| id.abs() > 9e15) => {
                Err(format!("its `{name}` is too large a number; write it as a string"))
            }
            id => Ok(id.filter(|id| !id.is_null())),
        };
        let id = take_id("id")?;
        line.id = id.clone().unwrap_or(line.number.into());
        line.custom_id = take_id("custom_id")?;
        if is_openais {
            line.id = id.or(line.custom_id.clone()).unwrap_or(line.number.into());
            line.is_raw = match fields.get("url").and_then(Value::as_str) {
                None | Some("/v1/chat/completions") => false,
                Some("/v1/completions") => true,
                Some(url) => {
                    return Err(format!(
                        "its `url` is {url}; a batch takes /v1/chat/completions and /v1/completions"
                    ));
                }
            };
            fields =
                fields.get_mut("body").and_then(Value::as_object_mut).map(std::mem::take).unwrap_or_default();
        }
        let first = *self.ids.entry(line.id.to_string()).or_insert(line.number);
        if first != line.number {
            return Err(format!("line {first} has the id {} too; give each line its own", line.id));
        }
        fields.retain(|_, value| !value.is_null());
        line.text_digest = match (fields.get("prompt"), fields.get("messages")) {
            (Some(Value::String(prompt)), None) if !prompt.is_empty() => digest(std::slice::from_ref(prompt)),
            (Some(Value::Array(list)), None) if let [Value::String(prompt)] = &list[..] => {
                digest(std::slice::from_ref(prompt))
            }
            (None, Some(Value::Array(messages))) if !messages.is_empty() => {
                digest(&Vec::from_iter(messages.iter().flat_map(digested_parts)))
            }
            _ => return Err("it needs either a `prompt` or `messages`, and not empty".into()),
        };
        let setting = |name| fields.get(name).map(|value| format!("{name}={value}"));
        let mut parts =
            Vec::from_iter(["system", "tools", "chat_template_kwargs"].into_iter().filter_map(setting));
        parts.extend(line.is_raw.then(|| "raw".into()));
        parts.push(line.text_digest.clone());
        line.digest = if parts.len() == 1 { line.text_digest.clone() } else { digest(&parts) };
        Ok(fields)
    }
}

fn digested_parts(message: &Value) -> Vec<String> {
    let Ok(message) = Message::deserialize(message) else { return vec![message.to_string()] };
    let fields = (!message.fields.is_empty()).then(|| Value::from(message.fields).to_string());
    [message.role, message.content].into_iter().chain(fields).collect()
}

fn digest(parts: &[String]) -> String {
    let bytes = parts.iter().flat_map(|part| part.bytes().chain([0xff]));
    format!("{:016x}", bytes.fold(1, |hash: u64, byte| mix(hash.wrapping_add(byte.into()))))
}
