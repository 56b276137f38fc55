//! Cases for attention, over pages that are scattered through the cache.

use half::f16;

use super::case::{Case, Harness};
use crate::{
    backend::{
        Kernel,
        kernel::{Attention, CacheStore, PagedCache, Segment},
        tables::{CacheType, PAGE_TOKENS, Row, RowTable},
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
    fn storable(&self, random: &mut Random, heads: u32) -> Vec<f32> {
        let width = self.shape.head_width;
        let value = |index: u32| match self.cache_type {
            CacheType::F16 => f16::from_f32(random.signed()).to_f32(),
            CacheType::Q8 if (index % width).is_multiple_of(CacheType::BLOCK) => 0.75,
            CacheType::Q8 => (126.0 * random.signed()).round() * 0.75 / 127.0,
        };
        (0..heads * width).map(value).collect()
    }

    fn cached_words(&self, random: &mut Random, entries: u32) -> Vec<u32> {
        let width = self.shape.head_width;
        let entry_words = self.cache_type.entry_words(width);
        let word = |index: u32| match self.cache_type {
            CacheType::F16 => bytemuck::cast([(); 2].map(|()| f16::from_f32(random.signed()))),
            CacheType::Q8 if index % entry_words < width / 2 => random.bits() as u32 | 0x0101_0101,
            CacheType::Q8 => random.bits() as u32 & 0x007f_007f | 0x3f00_3f00,
        };
        (0..entries * entry_words).map(word).collect()
    }

    pub fn build(&self, harness: &mut Harness) -> Result<Case> {
        let Self { shape, cache_type, gated, .. } = *self;
        let AttentionShape { heads, kv_heads, head_width, window } = shape;
        let mut tables = Vec::new();
        let rows = self.rows(&mut harness.random, &mut tables);
        let units = (tables.len() as u32).div_ceil(self.segments);
        let row_table = RowTable::append(&mut tables, &rows, &shape);
        let count = rows.len() as u32;
        let words = count * heads * head_width;
        // Large enough that a few keys take most of the weight.
        let queries = Vec::from_iter(harness.random.values(words).iter().map(|value| 8.0 * value));
        let [keys, values] = [(); 2].map(|()| self.storable(&mut harness.random, count * kv_heads));
        let mut arrays = vec![
            harness.noise(words)?,
            harness.array(&tables)?,
            harness.array(&keys)?,
            harness.array(&values)?,
            harness.array(&queries)?,
            harness.noise(2 * words)?,
            harness.noise((Attention::scratch_bytes(&shape, count) / 4) as u32)?,
        ];
        let mut bytes = 8 * u64::from(words);
        for _ in 0..self.segments {
            let cached = self.cached_words(&mut harness.random, units * PAGE_TOKENS * kv_heads);
            bytes += 4 * cached.len() as u64;
            arrays.push(harness.array(&cached)?);
        }
        let kind = if cache_type == CacheType::Q8 { " q8" } else { "" };
        let name =
            format!("attention {heads}/{kv_heads}x{head_width}{kind} cached={} rows={count}", self.runs[0].0);
        let case = Case::new(name, arrays, move |backend, buffers| {
            let segment = |(buffer, index): (&_, u32)| Segment {
                buffer: Clone::clone(buffer),
                first_unit: index * units,
                units,
            };
            let segments = Vec::from_iter(buffers[7..].iter().zip(0..).map(segment));
            let cache =
                PagedCache { shape, cache_type, tables: &buffers[1], rows: &row_table, segments: &segments };
            backend.run(Kernel::CacheStore(CacheStore { cache, keys: &buffers[2], values: &buffers[3] }))?;
            let gates = gated.then_some(&buffers[5]);
            backend.run(Kernel::Attention(Attention {
                cache,
                queries: &buffers[4],
                gates,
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
