//! An indexer's choice of the keys that each row attends to.

use super::{cached::load, workers::Workers};
use crate::backend::{
    cpu::{
        memory::{view, view_mut},
        parts::Parts,
        scalar::{attention::locate, index::flag_best},
        simd::{LANES, Simd},
    },
    kernel::Select,
    tables::Entries,
};
use crate::program::IndexShape;

const TASK_GROUPS: usize = 256;

pub fn select<V: Simd>(Workers { v, pool, .. }: Workers<V>, select: &Select) {
    let Select { ref cache, index, selection, epsilon, .. } = *select;
    let entries = Entries::of_index(&cache.shape, &index, cache.cache_type);
    let [width, stride, heads] = [index.width, selection.stride, index.heads].map(|size| size as usize);
    let tables = view::<u32>(cache.tables);
    let queries = view::<f32>(select.queries);
    let (tables, queries) = (&*tables, &*queries);
    let segments = Vec::from_iter(cache.segments.iter().map(|segment| view::<u8>(&segment.buffer)));
    let rows = cache.rows.read(tables);
    let groups_of = |row: usize| ((rows[row].position + 1) / index.group) as usize;
    let mut flags = view_mut::<u32>(selection.buffer);
    let flags = &mut flags[..rows.len() * stride];

    let parts = Parts::chunks(flags, TASK_GROUPS);
    pool.run(parts.count(), &|task| {
        v.enable(
            #[inline(always)]
            || {
                for (target, place) in parts.chunk(task).iter_mut().zip(task * TASK_GROUPS..) {
                    let (row, group) = (place / stride, place % stride);
                    if group >= groups_of(row) {
                        continue;
                    }
                    // A group lies in one page.
                    let slot = rows[row].slot_of(group as u32 * index.group, tables);
                    let (segment, words) = locate(cache, &entries, slot, 0);
                    let first = &segments[segment][4 * words.start..];
                    let queries = &queries[row * heads * width..][..heads * width];
                    *target = score(v, &index, &entries, first, queries, epsilon).to_bits();
                }
            },
        )
    });
    drop(parts);
    let parts = Parts::chunks(flags, stride);
    pool.run(rows.len(), &|row| {
        flag_best(&mut parts.chunk(row)[..=groups_of(row)], index.chosen_groups as usize)
    });
}

/// `cached` starts with the entry of the group's first key.
#[inline(always)]
fn score<V: Simd>(
    v: V,
    index: &IndexShape,
    entries: &Entries,
    cached: &[u8],
    queries: &[f32],
    epsilon: f32,
) -> f32 {
    let width = index.width as usize;
    let mut means = [[0.0; IndexShape::MAX_WIDTH as usize]; 2];
    for (side, mean) in means.iter_mut().enumerate() {
        for place in (0..width).step_by(LANES) {
            let mut sum = v.zero();
            for token in 0..index.group as usize {
                sum = v.add(
                    sum,
                    load(v, entries, &cached[4 * token * entries.slot_words as usize..], side, place),
                );
            }
            v.store(v.mul(sum, v.splat(1.0 / index.group as f32)), &mut mean[place..width]);
        }
    }
    let [turned, plain] = &means;
    let mut sum = 0.0;
    for query in queries.chunks(width) {
        sum += dot(v, query, turned).max(0.0);
    }
    sum / (dot(v, &plain[..width], plain) / width as f32 + epsilon).sqrt()
}

/// Over the length of the first.
#[inline(always)]
fn dot<V: Simd>(v: V, a: &[f32], b: &[f32]) -> f32 {
    let mut sums = v.zero();
    for place in (0..a.len()).step_by(LANES) {
        sums = v.fma(v.load(&a[place..]), v.load(&b[place..]), sums);
    }
    v.sum(sums)
}
