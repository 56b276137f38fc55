//! Attention over the paged KV cache.

use std::ops::Range;

use half::{f16, slice::HalfFloatSliceExt};

use super::math::{dot, nth, nth_mut, sigmoid};
use crate::backend::{
    cpu::memory::{view, view_mut},
    kernel::{Attention, CacheStore, PagedCache},
    tables::{CacheType, Entries, PAGE_TOKENS},
};

const BLOCK: usize = CacheType::BLOCK as usize;

/// The segment that holds one KV head of a slot, and that entry's words there.
pub fn locate(cache: &PagedCache, entries: &Entries, slot: u32, kv_head: u32) -> (usize, Range<usize>) {
    let segment = cache.segments.partition_point(|segment| segment.first_unit <= slot / PAGE_TOKENS) - 1;
    let own_slot = slot - cache.segments[segment].first_unit * PAGE_TOKENS;
    let start = own_slot as usize * entries.slot_words as usize
        + (entries.first_word + kv_head * entries.words()) as usize;
    (segment, start..start + entries.words() as usize)
}

/// `side` is 0 for the entry's key and 1 for its value.
fn encode(entries: &Entries, values: &[f32], side: usize, entry: &mut [u32]) {
    let width = values.len();
    if entries.cache_type == CacheType::F16 {
        let halves = &mut bytemuck::cast_slice_mut::<_, f16>(entry)[side * width..];
        return halves[..width].convert_from_f32_slice(values);
    }
    let (codes, sizes) = entry.split_at_mut(entries.sides as usize * width / 4);
    let codes = &mut bytemuck::cast_slice_mut::<_, i8>(codes)[side * width..][..width];
    let sizes = bytemuck::cast_slice_mut::<_, [u16; 2]>(sizes);
    for ((values, codes), sizes) in values.chunks(BLOCK).zip(codes.chunks_mut(BLOCK)).zip(sizes) {
        let largest = values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
        sizes[side] = ((largest + 0xffff).clamp(0x0100_0000, 0x7fff_0000) >> 16) as u16;
        let size = f32::from_bits(u32::from(sizes[side]) << 16);
        codes.iter_mut().zip(values).for_each(|(code, value)| *code = (value / size * 127.0).round() as i8);
    }
}

pub fn decode(entries: &Entries, entry: &[u32], side: usize) -> Vec<f32> {
    let width = entries.width as usize;
    if entries.cache_type == CacheType::F16 {
        return bytemuck::cast_slice::<_, f16>(entry)[side * width..][..width]
            .iter()
            .map(|half| half.to_f32())
            .collect();
    }
    let codes = &bytemuck::cast_slice::<_, i8>(entry)[side * width..][..width];
    let sizes = &entry[entries.sides as usize * width / 4..];
    let size = |place: usize| f32::from_bits(sizes[place / BLOCK] >> (16 * side) << 16);
    codes.iter().enumerate().map(|(place, &code)| f32::from(code) / 127.0 * size(place)).collect()
}

pub fn store(store: &CacheStore) {
    let cache = &store.cache;
    let entries = &store.entries;
    let tables = view::<u32>(cache.tables);
    let sides = Vec::from_iter([store.keys].into_iter().chain(store.values).map(view::<f32>));
    let mut segments = Vec::from_iter(cache.segments.iter().map(|segment| view_mut::<u32>(&segment.buffer)));
    for (row, number) in cache.rows.read(&tables).iter().zip(0..) {
        for head in 0..entries.heads {
            let (segment, entry) = locate(cache, entries, row.slot, head);
            for (side, values) in sides.iter().enumerate() {
                let values = nth(values, number * entries.heads + head, entries.width);
                encode(entries, values, side, &mut segments[segment][entry.clone()]);
            }
        }
    }
}

pub fn attend(attention: &Attention) {
    let cache = &attention.cache;
    let shape = cache.shape;
    let entries = &Entries::of(&shape, cache.cache_type);
    let width = shape.value_width();
    let tables = view::<u32>(cache.tables);
    let queries = view::<f32>(attention.queries);
    let gates = attention.gates.map(view::<f32>);
    let segments = Vec::from_iter(cache.segments.iter().map(|segment| view::<u32>(&segment.buffer)));
    let mut output = view_mut::<f32>(attention.output);
    for (row, number) in cache.rows.read(&tables).iter().zip(0..) {
        let is_selected = |key: u32| {
            attention.selection.zip(shape.index).is_none_or(|(selection, index)| {
                view::<u32>(selection.buffer)[(number * selection.stride + key / index.group) as usize] != 0
            })
        };
        let keys = Vec::from_iter(
            (0..row.keys_end()).filter(|&key| row.sees(key, shape.window) && is_selected(key)),
        );
        for head in 0..shape.heads {
            let query = number * shape.heads + head;
            let cached = |key: u32, side| {
                let kv_head = head / (shape.heads / shape.kv_heads);
                let (segment, entry) = locate(cache, entries, row.slot_of(key, &tables), kv_head);
                decode(entries, &segments[segment][entry], side)
            };
            let score = |&key: &u32| {
                dot(nth(&queries, query, shape.head_width), &cached(key, 0)) * f64::from(attention.scale)
            };
            let sink =
                attention.sinks.map(|sinks| f64::from(view::<f32>(sinks.buffer)[(sinks.at + head) as usize]));
            let scores = Vec::from_iter(keys.iter().map(score).chain(sink));
            let top = scores.iter().copied().fold(f64::MIN, f64::max);
            let total: f64 = scores.iter().map(|score| (score - top).exp()).sum();
            let mut mixed = vec![0.0; width as usize];
            for (&key, score) in keys.iter().zip(scores) {
                let weight = (score - top).exp() / total;
                let values = cached(key, entries.sides as usize - 1);
                mixed.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * f64::from(value));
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
