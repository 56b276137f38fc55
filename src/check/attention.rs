//! Cases for attention, over pages that are scattered through the cache.

use half::f16;

use super::case::{Case, Harness};
use crate::{
    backend::{
        Kernel,
        kernel::{Attention, CacheStore, PagedCache, Segment, Select, Selection, Words},
        tables::{CacheType, Entries, PAGE_TOKENS, Row, RowTable},
    },
    error::Result,
    program::AttentionShape,
    random::Random,
};

pub struct AttentionCase {
    pub shape: AttentionShape,
    pub cache_type: CacheType,
    /// For each sequence, the tokens that are cached and the rows that are new.
    pub runs: Vec<(u32, u32)>,
    pub gated: bool,
    pub has_sinks: bool,
    /// Each new row follows a random earlier one.
    pub tree: bool,
    pub segments: u32,
}

impl AttentionCase {
    pub fn new(shape: AttentionShape, runs: &[(u32, u32)]) -> Self {
        Self {
            shape,
            cache_type: CacheType::F16,
            runs: runs.to_vec(),
            gated: false,
            has_sinks: false,
            tree: false,
            segments: 1,
        }
    }

    /// Fills `tables` with the page tables.
    fn rows(&self, random: &mut Random, tables: &mut Vec<u32>) -> Vec<Row> {
        tables.extend(0..self.runs.iter().map(|(old, new)| (old + new).div_ceil(PAGE_TOKENS)).sum());
        (1..tables.len()).for_each(|last| tables.swap(last, random.below(last as u32 + 1) as usize));
        let mut rows = Vec::new();
        let mut pages_at = 0;
        for &(old, new) in &self.runs {
            let mut masks: Vec<u128> = Vec::new();
            for index in 0..new {
                let mut row =
                    Row { pages_at, position: old + index, trunk: old + index + 1, ..Row::default() };
                if self.tree {
                    let mask = 1 << index | if index > 0 { masks[random.below(index) as usize] } else { 0 };
                    masks.push(mask);
                    row = Row {
                        position: old + mask.count_ones() - 1,
                        trunk: old,
                        ancestors: bytemuck::cast(mask),
                        ..row
                    };
                }
                rows.push(Row { slot: row.slot_of(old + index, tables), ..row });
            }
            pages_at += (old + new).div_ceil(PAGE_TOKENS);
        }
        rows
    }

    /// Values that the cache holds exactly, so that no driver's rounding matters.
    fn storable(&self, random: &mut Random, heads: u32, width: u32) -> Vec<f32> {
        let value = |index: u32| match self.cache_type {
            CacheType::F16 => f16::from_f32(random.signed()).to_f32(),
            CacheType::Q8 if (index % width).is_multiple_of(CacheType::BLOCK) => 0.75,
            CacheType::Q8 => (126.0 * random.signed()).round() * 0.75 / 127.0,
        };
        (0..heads * width).map(value).collect()
    }

    fn cached_slot(&self, random: &mut Random) -> Vec<u32> {
        let Self { shape, cache_type, .. } = self;
        let index = shape.index.map(|index| Entries::of_index(shape, &index, *cache_type));
        let mut words = Vec::new();
        for entries in [Entries::of(shape, *cache_type)].into_iter().chain(index) {
            words.extend((0..entries.heads * entries.words()).map(|place| match cache_type {
                CacheType::F16 => bytemuck::cast([(); 2].map(|()| f16::from_f32(random.signed()))),
                CacheType::Q8 if place % entries.words() < entries.sides * entries.width / 4 => {
                    random.bits() as u32 | 0x0101_0101
                }
                CacheType::Q8 => random.bits() as u32 & 0x007f_007f | 0x3f00_3f00,
            }));
        }
        words
    }

    pub fn build(&self, harness: &mut Harness) -> Result<Case> {
        let Self { shape, cache_type, gated, has_sinks, .. } = *self;
        let AttentionShape { heads, kv_heads, head_width, window, index, .. } = shape;
        let mut tables = Vec::new();
        let rows = self.rows(&mut harness.random, &mut tables);
        let units = (tables.len() as u32).div_ceil(self.segments);
        let row_table = RowTable::append(&mut tables, &rows, &shape);
        let count = rows.len() as u32;
        let words = count * heads * head_width;
        // Large enough that a few keys take most of the weight.
        let queries = Vec::from_iter(harness.random.values(words).iter().map(|value| 8.0 * value));
        let [keys, values] =
            [(); 2].map(|()| self.storable(&mut harness.random, count * kv_heads, head_width));
        let (index_heads, index_width) = index.map_or((1, 4), |index| (index.heads, index.width));
        let index_keys = self.storable(&mut harness.random, count, index_width);
        let mut arrays = vec![
            harness.noise(words)?,
            harness.array(&tables)?,
            harness.array(&keys)?,
            harness.array(&values)?,
            harness.array(&queries)?,
            harness.noise(2 * words)?,
            harness.noise((Attention::scratch_bytes(&shape, count) / 4) as u32)?,
            harness.array(&index_keys)?,
            harness.noise(count * index_heads * index_width)?,
            harness.noise(index.map_or(1, |_| count * (row_table.keys_end + 1)))?,
        ];
        let mut bytes = 8 * u64::from(words);
        for _ in 0..self.segments {
            let cached =
                Vec::from_iter((0..units * PAGE_TOKENS).flat_map(|_| self.cached_slot(&mut harness.random)));
            bytes += 4 * cached.len() as u64;
            arrays.push(harness.array(&cached)?);
        }
        let kinds = [
            (cache_type == CacheType::Q8, " q8"),
            (shape.latent_width.is_some(), " latent"),
            (index.is_some(), " indexed"),
        ];
        let kind = String::from_iter(kinds.into_iter().filter_map(|(is_so, kind)| is_so.then_some(kind)));
        let name =
            format!("attention {heads}/{kv_heads}x{head_width}{kind} cached={} rows={count}", self.runs[0].0);
        let case = Case::new(name, arrays, move |backend, buffers| {
            let segment = |(buffer, index): (&_, u32)| Segment {
                buffer: Clone::clone(buffer),
                first_unit: index * units,
                units,
            };
            let segments = Vec::from_iter(buffers[10..].iter().zip(0..).map(segment));
            let cache =
                PagedCache { shape, cache_type, tables: &buffers[1], rows: &row_table, segments: &segments };
            let entries = Entries::of(&shape, cache_type);
            let values = shape.latent_width.is_none().then_some(&buffers[3]);
            backend.run(Kernel::CacheStore(CacheStore { cache, entries, keys: &buffers[2], values }))?;
            let selection = Selection::of(&cache, &buffers[9]);
            if let Some((index, selection)) = index.zip(selection) {
                let entries = Entries::of_index(&shape, &index, cache_type);
                backend.run(Kernel::CacheStore(CacheStore {
                    cache,
                    entries,
                    keys: &buffers[7],
                    values: Some(&buffers[7]),
                }))?;
                backend.run(Kernel::Select(Select {
                    cache,
                    index,
                    queries: &buffers[8],
                    epsilon: 0.01,
                    selection,
                }))?;
            }
            let gates = gated.then_some(&buffers[5]);
            backend.run(Kernel::Attention(Attention {
                cache,
                queries: &buffers[4],
                gates,
                sinks: has_sinks.then_some(Words { buffer: &buffers[4], at: 1 }),
                scale: shape.usual_scale(),
                selection,
                scratch: &buffers[6],
                output: &buffers[0],
            }))
        });
        let seen_keys: u64 =
            rows.iter().map(|row| u64::from(row.position + 1 - row.keys_start(window))).sum();
        Ok(Case {
            tolerance: Box::new(|_, _, _| 5e-5),
            bytes,
            flops: 4 * seen_keys * u64::from(heads * head_width),
            ..case
        })
    }
}
