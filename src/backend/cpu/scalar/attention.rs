//! Attention over the paged KV cache.

use std::ops::Range;

use half::{f16, slice::HalfFloatSliceExt};

use super::math::{dot, nth, nth_mut, sigmoid};
use crate::backend::{
    cpu::memory::{view, view_mut},
    kernel::{Attention, CacheStore, PagedCache},
    tables::{CacheType, PAGE_TOKENS},
};

const BLOCK: usize = CacheType::BLOCK as usize;

/// The segment that holds one KV head of a slot, and that entry's words there.
pub fn locate(cache: &PagedCache, slot: u32, kv_head: u32) -> (usize, Range<usize>) {
    let segment = cache.segments.partition_point(|segment| segment.first_unit <= slot / PAGE_TOKENS) - 1;
    let own_slot = slot - cache.segments[segment].first_unit * PAGE_TOKENS;
    let words = cache.cache_type.entry_words(cache.shape.head_width) as usize;
    let start = (own_slot * cache.shape.kv_heads + kv_head) as usize * words;
    (segment, start..start + words)
}

/// `side` is 0 for the entry's key and 1 for its value.
pub fn encode(cache_type: CacheType, values: &[f32], side: usize, entry: &mut [u32]) {
    let width = values.len();
    if cache_type == CacheType::F16 {
        let halves = &mut bytemuck::cast_slice_mut::<_, f16>(entry)[side * width..];
        return halves[..width].convert_from_f32_slice(values);
    }
    let (codes, sizes) = entry.split_at_mut(width / 2);
    let codes = &mut bytemuck::cast_slice_mut::<_, i8>(codes)[side * width..][..width];
    let sizes = bytemuck::cast_slice_mut::<_, [u16; 2]>(sizes);
    for ((values, codes), sizes) in values.chunks(BLOCK).zip(codes.chunks_mut(BLOCK)).zip(sizes) {
        let largest = values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
        sizes[side] = ((largest + 0xffff).clamp(0x0100_0000, 0x7fff_0000) >> 16) as u16;
        let size = f32::from_bits(u32::from(sizes[side]) << 16);
        codes.iter_mut().zip(values).for_each(|(code, value)| *code = (value / size * 127.0).round() as i8);
    }
}

fn decode(cache_type: CacheType, entry: &[u32], side: usize, width: usize) -> Vec<f32> {
    if cache_type == CacheType::F16 {
        return bytemuck::cast_slice::<_, f16>(entry)[side * width..][..width]
            .iter()
            .map(|half| half.to_f32())
            .collect();
    }
    let codes = &bytemuck::cast_slice::<_, i8>(entry)[side * width..][..width];
    let size = |place: usize| f32::from_bits(entry[width / 2 + place / BLOCK] >> (16 * side) << 16);
    codes.iter().enumerate().map(|(place, &code)| f32::from(code) / 127.0 * size(place)).collect()
}

pub fn store(store: &CacheStore) {
    let cache = &store.cache;
    let shape = cache.shape;
    let tables = view::<u32>(cache.tables);
    let sides = [store.keys, store.values].map(view::<f32>);
    let mut segments = Vec::from_iter(cache.segments.iter().map(|segment| view_mut::<u32>(&segment.buffer)));
    for (row, number) in cache.rows.read(&tables).iter().zip(0..) {
        for head in 0..shape.kv_heads {
            let (segment, entry) = locate(cache, row.slot, head);
            for (side, values) in sides.iter().enumerate() {
                let values = nth(values, number * shape.kv_heads + head, shape.head_width);
                encode(cache.cache_type, values, side, &mut segments[segment][entry.clone()]);
            }
        }
    }
}

pub fn attend(attention: &Attention) {
    let cache = &attention.cache;
    let shape = cache.shape;
    let width = shape.head_width;
    let tables = view::<u32>(cache.tables);
    let queries = view::<f32>(attention.queries);
    let gates = attention.gates.map(view::<f32>);
    let segments = Vec::from_iter(cache.segments.iter().map(|segment| view::<u32>(&segment.buffer)));
    let mut output = view_mut::<f32>(attention.output);
    for (row, number) in cache.rows.read(&tables).iter().zip(0..) {
        let keys = Vec::from_iter((0..row.keys_end()).filter(|&key| row.sees(key, shape.window)));
        for head in 0..shape.heads {
            let query = number * shape.heads + head;
            let cached = |key: u32, side| {
                let (segment, entry) =
                    locate(cache, row.slot_of(key, &tables), head / (shape.heads / shape.kv_heads));
                decode(cache.cache_type, &segments[segment][entry], side, width as usize)
            };
            let scores = Vec::from_iter(
                keys.iter()
                    .map(|&key| dot(nth(&queries, query, width), &cached(key, 0)) / f64::from(width).sqrt()),
            );
            let top = scores.iter().copied().fold(f64::MIN, f64::max);
            let total: f64 = scores.iter().map(|score| (score - top).exp()).sum();
            let mut mixed = vec![0.0; width as usize];
            for (&key, score) in keys.iter().zip(scores) {
                let weight = (score - top).exp() / total;
                mixed
                    .iter_mut()
                    .zip(cached(key, 1))
                    .for_each(|(sum, value)| *sum += weight * f64::from(value));
            }
            for (place, (target, value)) in
                nth_mut(&mut output, query, width).iter_mut().zip(mixed).enumerate()
            {
                let gate = gates
                    .as_ref()
                    .map_or(1.0, |gates| sigmoid(nth(gates, 2 * query + 1, width)[place].into()));
                *target = (gate * value) as f32;
            }
        }
    }
}
