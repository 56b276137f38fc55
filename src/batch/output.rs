//! The results: a JSON object a line, only ever added to. The file is its own record of progress.

use std::{
    collections::{HashMap, HashSet},
    fs::{File, OpenOptions, TryLockError},
    io::{BufReader, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use serde_json::{Map, Value, json};

use super::input::{Line, read_line, trimmed, without_nuls};
use crate::error::{Error, Result};

/// Every line that is written starts so.
const OPENING: &[u8] = b"{\"id\":";

struct Answered {
    prompt_digest: Option<String>,
    names_model: bool,
}

pub struct Output {
    path: PathBuf,
    file: File,
    /// By id.
    answered: HashMap<String, Answered>,
    errors: HashSet<String>,
    /// The name and the digest of the model whose results it holds, if they say.
    model: Option<(String, String)>,
}

impl Output {
    /// Reads what earlier runs wrote. It removes only what a kill or a power cut left of a line.
    pub fn open(path: &Path) -> Result<Self> {
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path)
            .map_err(Error::io("open", path))?;
        let mut output = Self {
            path: path.to_owned(),
            file,
            answered: HashMap::new(),
            errors: HashSet::new(),
            model: None,
        };
        if !output.file.metadata().map_err(Error::io("open", path))?.is_file() {
            return Err(output.refuse("is not a file, so a later run could not continue it"));
        }
        if let Err(TryLockError::WouldBlock) = output.file.try_lock() {
            return Err(output.refuse("is being written by another run"));
        }
        let mut reader = BufReader::new(output.file.try_clone().map_err(Error::io("read", path))?);
        let mut whole_bytes = 0;
        let mut number = 0;
        while let Some(bytes) = read_line(&mut reader).map_err(Error::io("read", path))? {
            number += 1;
            let line = trimmed(&bytes);
            let is_ended = bytes.ends_with(b"\n");
            let sound_bytes = whole_bytes + without_nuls(&bytes).len() as u64;
            let repaired = match serde_json::from_slice(line) {
                _ if line.is_empty() && is_ended => Ok(()),
                _ if line.is_empty() => output.cut(whole_bytes),
                Ok(result) if output.note(&result) => match is_ended {
                    true => Ok(()),
                    false => output.cut(sound_bytes).and_then(|()| output.file.write_all(b"\n")),
                },
                Err(cause)
                    if cause.is_eof() && !is_ended && line.iter().zip(OPENING).all(|(a, b)| a == b) =>
                {
                    output.cut(whole_bytes)
                }
                _ => {
                    return Err(output
                        .refuse(&format!("exists, and its line {number} is no result of `sluice batch`")));
                }
            };
            repaired.map_err(Error::io("write", path))?;
            whole_bytes += bytes.len() as u64;
        }
        Ok(output)
    }

    fn cut(&mut self, bytes: u64) -> std::io::Result<()> {
        self.file.set_len(bytes)?;
        self.file.seek(SeekFrom::End(0)).map(drop)
    }

    /// Fails if the file holds another model's results.
    pub fn claim_for(&mut self, name: &str, digest: &str) -> Result<()> {
        if let Some((other, _)) = self.model.as_ref().filter(|(_, known)| known != digest) {
            return Err(self.refuse(&format!("holds the results of another model or quantization, {other}")));
        }
        self.model = Some((name.to_owned(), digest.to_owned()));
        Ok(())
    }

    fn refuse(&self, problem: &str) -> Error {
        Error::InvalidInput(format!("{} {problem}; name another output", self.path.display()))
    }

    /// Whether it is a result at all.
    fn note(&mut self, result: &Value) -> bool {
        match (result.get("id"), result["error"].as_str()) {
            (Some(_), Some(error)) => _ = self.errors.insert(error.to_owned()),
            (Some(id), None) if result["text"].is_string() && result["finish_reason"].is_string() => {
                let prompt_digest = result["prompt_digest"].as_str().map(str::to_owned);
                let names_model = result["model_digest"].is_string();
                self.answered.insert(id.to_string(), Answered { prompt_digest, names_model });
                if let (Some(name), Some(digest)) =
                    (result["model"].as_str(), result["model_digest"].as_str())
                {
                    self.model = Some((name.to_owned(), digest.to_owned()));
                }
            }
            _ => return false,
        }
        true
    }

    /// Fails if the id's answer is to another prompt, since skipping the line would lose it.
    pub fn has_answer(&self, line: &Line) -> Result<bool> {
        let Some(answered) = self.answered.get(&line.id.to_string()) else { return Ok(false) };
        let expected = if answered.names_model { &line.digest } else { &line.text_digest };
        if answered.prompt_digest.as_ref().is_some_and(|digest| digest != expected) {
            let id = &line.id;
            let number = line.number;
            return Err(
                self.refuse(&format!("answers another prompt under the id {id} than line {number} has"))
            );
        }
        Ok(true)
    }

    pub fn write_answer(&mut self, line: &Line, mut answer: Map<String, Value>) -> Result<()> {
        answer.insert("prompt_digest".into(), json!(line.digest));
        if let Some((name, digest)) = &self.model {
            answer.extend([("model".into(), json!(name)), ("model_digest".into(), json!(digest))]);
        }
        self.write(line, answer)
    }

    /// A line that failed is tried again by each run, but the same error is written once.
    pub fn write_error(&mut self, line: &Line, error: &str) -> Result<()> {
        if self.errors.contains(error) {
            return Ok(());
        }
        self.write(line, Map::from_iter([("error".into(), error.into())]))
    }

    fn write(&mut self, line: &Line, fields: Map<String, Value>) -> Result<()> {
        let mut result = Map::from_iter([("id".into(), line.id.clone())]);
        result.extend(line.custom_id.clone().map(|id| ("custom_id".into(), id)));
        result.extend(fields);
        let line = format!("{}\n", Value::from(result));
        self.file
            .write_all(line.as_bytes())
            .and_then(|()| self.file.sync_data())
            .map_err(Error::io("write", &self.path))
    }
}
