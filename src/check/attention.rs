//! Cases for attention, over pages that are scattered through the cache.

use std::cell::RefCell;

use half::f16;

use super::case::{Case, Rig, dot, sigmoid, wide};
use crate::{
    error::Result,
    kernels::{
        Segment,
        attention::{Attention, PAGE_TOKENS, Row, RowTable, partial_bytes},
    },
    program::{AttentionShape, Steps},
};

pub struct AttentionCase {
    pub shape: AttentionShape,
    /// For each sequence, the tokens that are cached and the rows that are new.
    pub runs: Vec<(u32, u32)>,
    pub gated: bool,
    /// Each new row follows a random earlier one.
    pub tree: bool,
    pub buffers: u32,
}

impl Default for AttentionCase {
    fn default() -> Self {
        let shape = AttentionShape { heads: 1, kv_heads: 1, head_width: 4, window: None };
        Self { shape, runs: Vec::new(), gated: false, tree: false, buffers: 1 }
    }
}

impl AttentionCase {
    /// Each row, with the slots of the tokens that it sees. Fills `tables` with the page tables.
    fn rows(&self, rig: &mut Rig, tables: &mut Vec<u32>) -> Vec<(Row, Vec<u32>)> {
        tables.extend(0..self.runs.iter().map(|(old, new)| (old + new).div_ceil(PAGE_TOKENS)).sum());
        (1..tables.len()).for_each(|last| tables.swap(last, rig.random.below(last as u32 + 1) as usize));
        let mut rows = Vec::new();
        let mut pages_at = 0;
        for &(old, new) in &self.runs {
            let slot = |index: u32| {
                tables[(pages_at + index / PAGE_TOKENS) as usize] * PAGE_TOKENS + index % PAGE_TOKENS
            };
            let mut paths: Vec<Vec<u32>> = Vec::new();
            for index in 0..new {
                let parent = (index > 0).then(|| if self.tree { rig.random.below(index) } else { index - 1 });
                let path = [parent.map_or(&[][..], |parent| &paths[parent as usize]), &[index]].concat();
                let position = old + path.len() as u32 - 1;
                let (trunk, branch) = match self.tree {
                    true => (old, path.iter().map(|node| 1u128 << node).sum()),
                    false => (position + 1, 0),
                };
                let seen = (0..old).chain(path.iter().map(|node| old + node));
                let hidden = (position + 1).saturating_sub(self.shape.window.unwrap_or(u32::MAX));
                let row = Row {
                    slot: slot(old + index),
                    pages_at,
                    position,
                    trunk,
                    branch: bytemuck::cast(branch),
                };
                rows.push((row, seen.skip(hidden as usize).map(slot).collect()));
                paths.push(path);
            }
            pages_at += (old + new).div_ceil(PAGE_TOKENS);
        }
        rows
    }

    pub fn build(&self, rig: &mut Rig) -> Result<Case> {
        let Self { shape, gated, .. } = *self;
        let [heads, kv_heads, width] =
            [shape.heads, shape.kv_heads, shape.head_width].map(|size| size as usize);
        let mut tables = Vec::new();
        let rows = self.rows(rig, &mut tables);
        let buffer_pages = (tables.len() as u32).div_ceil(self.buffers);
        let row_table = RowTable::append(&mut tables, &Vec::from_iter(rows.iter().map(|row| row.0)), &shape);
        let words = (rows.len() * heads * width) as u32;

        // Exact in half precision, so that no driver's rounding matters.
        let mut halves =
            |count: usize| Vec::from_iter((0..count).map(|_| f16::from_f32(rig.random.signed())));
        let page_values = PAGE_TOKENS as usize * kv_heads * 2 * width;
        let mut cache = halves((buffer_pages * self.buffers) as usize * page_values);
        let new = [(); 2].map(|()| halves(rows.len() * kv_heads * width));
        let parts = cache.chunks(buffer_pages as usize * page_values).map(|part| rig.upload(part));
        let cache_buffers = parts.collect::<Result<Vec<_>>>()?;
        for (side, values) in new.iter().enumerate() {
            for (index, head) in values.chunks(width).enumerate() {
                let entry = rows[index / kv_heads].0.slot as usize * kv_heads + index % kv_heads;
                cache[(2 * entry + side) * width..][..width].copy_from_slice(head);
            }
        }
        let [keys, values] = new.map(|side| rig.upload(&Vec::from_iter(side.into_iter().map(f32::from))));
        let keys = keys?;
        let values = values?;
        let tables = rig.upload(&tables)?;
        // Large enough that a few keys take most of the weight.
        let q: Vec<f32> = rig.random.values(words).iter().map(|value| 8.0 * value).collect();
        let queries = rig.upload(&q)?;
        let (g, gates) = rig.noise(2 * words)?;
        let output = rig.empty(words)?;
        let partials = rig.empty((partial_bytes(&shape, rows.len() as u32) / 4) as u32)?;

        let seen_keys: u64 = rows.iter().map(|row| row.1.len() as u64).sum();
        let last_head = RefCell::new((usize::MAX, Vec::new()));
        Ok(Case {
            name: format!(
                "attention {heads}/{kv_heads}x{width} cached={} rows={}",
                self.runs[0].0,
                rows.len()
            ),
            outputs: vec![(output.clone(), words)],
            bytes: 2 * cache.len() as u64 + 8 * u64::from(words),
            flops: 4 * seen_keys * (heads * width) as u64,
            record: Box::new(move |commands, _| {
                let segments = cache_buffers.iter().zip(0..);
                let segments = segments.map(|(buffer, index)| Segment {
                    buffer,
                    first_unit: index * buffer_pages,
                    units: buffer_pages,
                });
                Attention {
                    shape,
                    tables: &tables,
                    rows: &row_table,
                    cache: &Vec::from_iter(segments),
                    queries: &queries,
                    keys: &keys,
                    values: &values,
                    gates: gated.then_some(&*gates),
                    partials: &partials,
                    output: &output,
                }
                .record(commands, Steps::Both)
            }),
            expected: Box::new(move |_, index| {
                let query = index / width;
                let place = index % width;
                let slots = &rows[query / heads].1;
                let kv_head = query % heads / (heads / kv_heads);
                let entry = |slot: &u32, side| {
                    &cache[(2 * (*slot as usize * kv_heads + kv_head) + side) * width..][..width]
                };
                let (known, weights) = &mut *last_head.borrow_mut();
                if std::mem::replace(known, query) != query {
                    let score = |slot| {
                        dot(wide(&q, query * width, width), entry(slot, 0).iter().map(|&key| key.into()))
                    };
                    *weights = slots.iter().map(|slot| (score(slot) / (width as f64).sqrt()).exp()).collect();
                }
                let mixed =
                    dot(weights.iter().copied(), slots.iter().map(|slot| entry(slot, 1)[place].into()));
                let gate = if gated { sigmoid(g[(2 * query + 1) * width + place].into()) } else { 1.0 };
                (gate * mixed / weights.iter().sum::<f64>(), 5e-5)
            }),
        })
    }
}
