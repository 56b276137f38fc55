//! Parses a GGUF file's keys and its list of tensors. No count in it is trusted.

use std::{
    collections::BTreeSet,
    io::{self, BufReader, ErrorKind, Read},
    path::Path,
    sync::Arc,
};

use safetensors::Dtype;
use serde_json::{Map, Value};

use crate::{
    checkpoint::{
        config::Config,
        reader::{Source, Span},
        tensor::Tensor,
    },
    error::{Error, Result},
    quant::{BlockType, Format},
    size::{MIB, Size},
    small_file::REMEDY,
};

/// The largest real headers have a quarter of each of these.
const MAX_HEADER_BYTES: u64 = 64 * MIB;
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_LIST_ITEMS: u64 = 1 << 21;
/// Longer arrays say nothing about layers, and are passed over.
const MAX_SHORT_ITEMS: u64 = 4096;
const MAX_KEPT_ITEMS: u64 = 1 << 18;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// The tokenizer's keys, and its long lists.
pub struct Vocabulary {
    pub metadata: Config,
    pub tokens: Vec<String>,
    pub token_types: Vec<f32>,
    pub scores: Vec<f32>,
    pub merges: Vec<String>,
}

impl Vocabulary {
    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.tokens.iter().rposition(|known| known == token).map(|id| id as u32)
    }
}

pub struct Header {
    /// Its `metadata` has all of the file's keys.
    pub vocabulary: Vocabulary,
    /// With their stored names, and their shapes outermost first.
    pub tensors: Vec<Tensor>,
}

struct Parser<'a, R> {
    input: BufReader<R>,
    path: &'a Path,
    file_bytes: u64,
    position: u64,
    kept_items: u64,
}

impl Header {
    pub fn metadata(&self) -> &Config {
        &self.vocabulary.metadata
    }

    pub fn read(input: impl Read, source: Source) -> Result<Self> {
        let source = Arc::new(source);
        let path = source.path();
        let input = BufReader::new(input);
        let mut parser = Parser { input, path, file_bytes: source.bytes(), position: 0, kept_items: 0 };
        parser.check_format()?;
        let tensor_count = parser.count("tensors", MAX_ENTRIES)?;
        let key_count = parser.count("keys", MAX_ENTRIES)?;
        let vocabulary = parser.keys(key_count)?;
        let alignment = vocabulary.metadata.get::<u32>("general.alignment")?.unwrap_or(32);
        if !alignment.is_power_of_two() {
            return Err(parser.damaged(format!("its alignment, {alignment}, is no power of two")));
        }
        let mut tensors = (0..tensor_count).map(|_| parser.tensor(&source)).collect::<Result<Vec<_>>>()?;
        parser.place(&mut tensors, alignment.into())?;
        Ok(Self { vocabulary, tensors })
    }
}

impl<R: Read> Parser<'_, R> {
    fn damaged(&self, problem: String) -> Error {
        Error::checkpoint(self.path, format!("this GGUF file is damaged: {problem}; {REMEDY}"))
    }

    fn truncated(&self, place: String) -> Error {
        let size = Size(self.file_bytes);
        Error::checkpoint(self.path, format!("this GGUF file is truncated at {size}, {place}; {REMEDY}"))
    }

    /// Moves on by so many bytes, if the header can have them.
    fn claim(&mut self, bytes: u64) -> Result<()> {
        self.position = self.position.saturating_add(bytes);
        if self.position > MAX_HEADER_BYTES {
            return Err(self.damaged(format!("its header claims more than {}", Size(MAX_HEADER_BYTES))));
        }
        if self.position > self.file_bytes {
            return Err(self.truncated("inside its header".into()));
        }
        Ok(())
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.input.read_exact(bytes).map_err(|error: io::Error| match error.downcast::<Error>() {
            Ok(own) => own,
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                self.truncated("inside its header".into())
            }
            Err(error) => Error::io("read", self.path)(error),
        })
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.claim(N as u64)?;
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, most: u64) -> Result<u64> {
        match self.u64()? {
            count if count <= most => Ok(count),
            count => Err(self.damaged(format!("it claims {count} {what}, where the limit is {most}"))),
        }
    }

    fn string(&mut self) -> Result<String> {
        let length = self.u64()?;
        self.claim(length)?;
        let mut bytes = vec![0; length as usize];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn check_format(&mut self) -> Result<()> {
        let problem = match (&self.bytes()?, self.u32()?) {
            (b"GGUF", 2 | 3) => return Ok(()),
            (b"GGUF", version) if matches!(version.swap_bytes(), 1..=3) => {
                "this GGUF file is big-endian; use the ordinary one".into()
            }
            (b"GGUF", version) => format!("this GGUF file has version {version}, but Sluice reads 2 and 3"),
            (b"vers", _) => {
                "this is a Git LFS pointer, not the weights; run `git lfs pull` in its folder".into()
            }
            _ => format!("this is not a GGUF file, which starts with those four letters; {REMEDY}"),
        };
        Err(Error::checkpoint(self.path, problem))
    }

    fn scalar(&mut self, kind: u32, key: &str) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            7 => (self.bytes()? != [0]).into(),
            STRING => self.string()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return Err(self.damaged(format!("the key {key:?} has values of type {kind}"))),
        })
    }

    fn list<T>(&mut self, key: &str, convert: impl Fn(Value) -> Option<T>) -> Result<Vec<T>> {
        let kind = self.u32()?;
        let items = (0..self.count("items of a list", MAX_LIST_ITEMS)?).map(|_| {
            convert(self.scalar(kind, key)?).ok_or_else(|| self.damaged(format!("`{key}` has a wrong item")))
        });
        items.collect()
    }

    fn array(&mut self, key: &str) -> Result<Value> {
        let kind = self.u32()?;
        let count = self.count("items of a list", MAX_LIST_ITEMS)?;
        if count > MAX_SHORT_ITEMS || self.kept_items > MAX_KEPT_ITEMS {
            return (0..count).try_for_each(|_| self.scalar(kind, key).map(drop)).map(|()| Value::Null);
        }
        self.kept_items += count;
        (0..count).map(|_| self.scalar(kind, key)).collect()
    }

    fn keys(&mut self, count: u64) -> Result<Vocabulary> {
        let text = |value| if let Value::String(text) = value { Some(text) } else { None };
        // JSON has no infinity.
        let number =
            |value: Value| value.as_f64().map(|number| number as f32).or(value.as_null().map(|()| f32::MIN));
        let mut metadata = Config::new(self.path, Map::new());
        metadata.is_gguf = true;
        let mut found =
            Vocabulary { metadata, tokens: vec![], token_types: vec![], scores: vec![], merges: vec![] };
        for _ in 0..count {
            let key = self.string()?;
            let mut value = Value::Null;
            match (self.u32()?, key.strip_prefix("tokenizer.ggml.")) {
                (ARRAY, Some("tokens")) => found.tokens = self.list(&key, text)?,
                (ARRAY, Some("merges")) => found.merges = self.list(&key, text)?,
                (ARRAY, Some("token_type")) => found.token_types = self.list(&key, number)?,
                (ARRAY, Some("scores")) => found.scores = self.list(&key, number)?,
                (ARRAY, _) => value = self.array(&key)?,
                (kind, _) => value = self.scalar(kind, &key)?,
            }
            if found.metadata.fields.insert(key.clone(), value).is_some() {
                return Err(self.damaged(format!("it has the key {key:?} twice")));
            }
        }
        Ok(found)
    }

    /// Its offset counts from the data's start.
    fn tensor(&mut self, source: &Arc<Source>) -> Result<Tensor> {
        let name = self.string()?;
        let rank = self.u32()?;
        if !(1..=4).contains(&rank) || name.len() > 256 {
            return Err(
                self.damaged(format!("the tensor \"{name:.64}\" has {rank} axes, or too long a name"))
            );
        }
        let mut shape = (0..rank).map(|_| self.u64()).collect::<Result<Vec<_>>>()?;
        let cols = shape[0];
        shape.reverse();
        let (dtype, format) = match self.u32()? {
            0 => (Dtype::F32, Format::F32),
            1 => (Dtype::F16, Format::F16),
            30 => (Dtype::BF16, Format::Bf16),
            id => (
                Dtype::U8,
                Format::Block(BlockType::from_id(id).ok_or_else(|| self.unknown_type(&name, id))?),
            ),
        };
        let count = shape.iter().try_fold(1u64, |count, &size| count.checked_mul(size));
        let is_sound = |&count: &u64| (1..1 << 40).contains(&count) && cols < 1 << 31;
        let Some(count) = count.filter(is_sound).filter(|_| cols.is_multiple_of(format.col_step().into()))
        else {
            return Err(self.damaged(format!("the {} tensor {name} has the shape {shape:?}", format.name())));
        };
        let bytes = count / cols * format.row_bytes(cols as u32);
        let block = if let Format::Block(kind) = format { Some(kind) } else { None };
        Ok(Tensor {
            name,
            dtype,
            block,
            shape,
            span: Span { source: source.clone(), offset: self.u64()?, bytes },
        })
    }

    fn unknown_type(&self, tensor: &str, id: u32) -> Error {
        let kind = match id {
            31..=33 | 36..=38 => " (a repacked type that llama.cpp has dropped too)",
            34 => " (TQ1_0)",
            35 => " (TQ2_0)",
            41 => " (Q1_0)",
            97..1000 => " (one of ik_llama.cpp's own)",
            _ => "",
        };
        Error::Unsupported(format!(
            "{}: the tensor {tensor} has the unknown type {id}{kind}; use another quantization, such as Q4_K_M",
            self.path.display()
        ))
    }

    /// Makes the offsets absolute, once they are shown to lie apart and within the file.
    fn place(&self, tensors: &mut [Tensor], alignment: u64) -> Result<()> {
        let data_start = self.position.next_multiple_of(alignment);
        tensors.sort_by_key(|tensor| tensor.span.offset);
        let mut names = BTreeSet::new();
        let mut end = 0;
        for Tensor { name, span, .. } in tensors {
            if !span.offset.is_multiple_of(alignment) || span.offset >= 1 << 50 {
                return Err(
                    self.damaged(format!("the tensor {name} has the impossible offset {}", span.offset))
                );
            }
            span.offset += data_start;
            if span.offset < end {
                return Err(self.damaged(format!("the tensor {name} overlaps another")));
            }
            end = span.offset + span.bytes;
            if end > self.file_bytes {
                return Err(self.truncated(format!("but its tensor {name} ends at offset {end}")));
            }
            if !names.insert(name.as_str()) {
                return Err(self.damaged(format!("it has the tensor {name} twice")));
            }
        }
        Ok(())
    }
}
