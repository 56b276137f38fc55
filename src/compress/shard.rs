//! Writes safetensors shards piece by piece and from many threads, so no tensor is ever held whole.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fs::File,
    io::{Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::error::{Error, Result};

pub const INDEX: &str = "model.safetensors.index.json";
/// The most work that an interruption loses, unless one tensor is larger.
const MAX_SHARD_BYTES: u64 = 4_000_000_000;
const SHARDS_WANTED: u64 = 16;

#[derive(Clone, Debug)]
pub struct Entry {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    /// A text whose length is not known yet, so `shape` is an upper bound.
    pub is_text: bool,
}

impl Entry {
    pub fn new(name: impl Into<String>, dtype: Dtype, shape: &[u64]) -> Self {
        Self { name: name.into(), dtype, shape: shape.to_vec(), is_text: false }
    }

    pub fn bytes(&self) -> u64 {
        self.shape.iter().product::<u64>() * self.dtype.bitsize() as u64 / 8
    }
}

/// One file: some weights, and the tensors that store them.
pub struct Shard<W> {
    pub file_name: String,
    pub weights: Vec<W>,
    pub entries: Vec<Entry>,
}

impl<W> Shard<W> {
    /// Cuts the weights into files, each weight with its companions.
    pub fn cut(weights: Vec<W>, entries_of: impl Fn(&W) -> Vec<Entry>) -> Vec<Self> {
        let bytes_of = |weight: &W| entries_of(weight).iter().map(Entry::bytes).sum::<u64>();
        let limit = (weights.iter().map(bytes_of).sum::<u64>() / SHARDS_WANTED).min(MAX_SHARD_BYTES);
        let mut groups = Vec::<Vec<W>>::new();
        let mut filled = 0;
        for weight in weights {
            let bytes = bytes_of(&weight);
            filled += bytes;
            match groups.last_mut() {
                Some(group) if filled <= limit => group.push(weight),
                _ => {
                    groups.push(vec![weight]);
                    filled = bytes;
                }
            }
        }
        let count = groups.len();
        let shards = groups.into_iter().zip(1..).map(|(weights, number)| Self {
            file_name: format!("model-{number:05}-of-{count:05}.safetensors"),
            entries: weights.iter().flat_map(&entries_of).collect(),
            weights,
        });
        shards.collect()
    }

    pub fn data_bytes(&self) -> u64 {
        self.entries.iter().map(Entry::bytes).sum()
    }

    /// An upper bound.
    pub fn file_bytes(&self) -> u64 {
        8 + self.header_bytes() + self.data_bytes()
    }

    /// Room for the header with its longest offsets, rounded so that the data is aligned.
    fn header_bytes(&self) -> u64 {
        let end = self.data_bytes();
        header(self.entries.iter().map(|entry| (entry, [end, end]))).len().next_multiple_of(8) as u64
    }

    pub fn create(&self, folder: &Path) -> Result<ShardWriter> {
        let path = folder.join(&self.file_name);
        let file = File::create_new(&path).map_err(Error::io("create", &path))?;
        let mut sized: Vec<_> = self.entries.iter().filter(|entry| !entry.is_text).cloned().collect();
        // The format allows no gaps, so only this order aligns every tensor.
        sized.sort_by_key(|entry| Reverse(entry.dtype.bitsize()));
        let file = Mutex::new(file);
        let data_start = 8 + self.header_bytes();
        let mut writer = ShardWriter { path, file, data_start, places: BTreeMap::new(), data_bytes: 0 };
        sized.into_iter().for_each(|entry| writer.place(entry));
        Ok(writer)
    }
}

pub fn index<W>(shards: &[Shard<W>]) -> Value {
    let files: BTreeMap<_, _> = shards
        .iter()
        .flat_map(|shard| shard.entries.iter().map(|entry| (&entry.name, &shard.file_name)))
        .collect();
    json!({"metadata": {"total_size": shards.iter().map(Shard::data_bytes).sum::<u64>()}, "weight_map": files})
}

fn header<'a>(places: impl Iterator<Item = (&'a Entry, [u64; 2])>) -> String {
    let mut header = json!({"__metadata__": {"format": "pt"}});
    for (entry, offsets) in places {
        header[&entry.name] = json!({"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets});
    }
    header.to_string()
}

pub struct ShardWriter {
    path: PathBuf,
    file: Mutex<File>,
    data_start: u64,
    places: BTreeMap<String, (Entry, [u64; 2])>,
    data_bytes: u64,
}

impl ShardWriter {
    fn place(&mut self, entry: Entry) {
        let start = self.data_bytes;
        self.data_bytes += entry.bytes();
        self.places.insert(entry.name.clone(), (entry, [start, self.data_bytes]));
    }

    /// Writes part of a tensor, `offset` bytes into it.
    pub fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> Result<()> {
        let [start, end] = self.places[name].1;
        debug_assert!(start + offset + bytes.len() as u64 <= end);
        self.write_at(self.data_start + start + offset, bytes)
    }

    pub fn write_floats(&self, name: &str, values: &[f32]) -> Result<()> {
        self.write(name, 0, &values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
    }

    pub fn write_text(&mut self, name: &str, text: &str) -> Result<()> {
        self.place(Entry::new(name, Dtype::U8, &[text.len() as u64]));
        self.write(name, 0, text.as_bytes())
    }

    /// Writes the header, without which no reader takes the file, and waits for the disk.
    pub fn finish(self) -> Result<()> {
        let mut bytes = (self.data_start - 8).to_le_bytes().to_vec();
        bytes.extend(header(self.places.values().map(|(entry, offsets)| (entry, *offsets))).into_bytes());
        bytes.resize(self.data_start as usize, b' ');
        self.write_at(0, &bytes)?;
        let file = self.file.into_inner().unwrap_or_else(PoisonError::into_inner);
        file.set_len(self.data_start + self.data_bytes)
            .and_then(|()| file.sync_all())
            .map_err(Error::io("write", &self.path))
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset))
            .and_then(|_| file.write_all(bytes))
            .map_err(Error::io("write", &self.path))
    }
}
