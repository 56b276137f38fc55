//! An indexer's choice of the keys that each row attends to.

use super::{
    attention::{decode, locate},
    math::{dot, nth, nth_mut},
};
use crate::backend::{
    cpu::memory::{view, view_mut},
    kernel::Select,
    tables::Entries,
};

pub fn select(select: &Select) {
    let Select { ref cache, index, selection, .. } = *select;
    let entries = Entries::of_index(&cache.shape, &index, cache.cache_type);
    let tables = view::<u32>(cache.tables);
    let queries = view::<f32>(select.queries);
    let segments = Vec::from_iter(cache.segments.iter().map(|segment| view::<u32>(&segment.buffer)));
    let mut flags = view_mut::<u32>(selection.buffer);
    for (row, number) in cache.rows.read(&tables).iter().zip(0..) {
        let mean = |group: u32, side| {
            let mut mean = vec![0.0; index.width as usize];
            for key in group * index.group..(group + 1) * index.group {
                let (segment, words) = locate(cache, &entries, row.slot_of(key, &tables), 0);
                let values = decode(&entries, &segments[segment][words], side);
                mean.iter_mut().zip(values).for_each(|(sum, value)| *sum += value / index.group as f32);
            }
            mean
        };
        let score = |group| {
            let [turned, plain] = [0, 1].map(|side| mean(group, side));
            let heads = nth(&queries, number, index.heads * index.width).chunks(index.width as usize);
            let sum: f64 = heads.map(|query| dot(query, &turned).max(0.0)).sum();
            (sum / (dot(&plain, &plain) / f64::from(index.width) + f64::from(select.epsilon)).sqrt()) as f32
        };
        let groups = (row.position + 1) / index.group;
        let flags = &mut nth_mut(&mut flags, number, selection.stride)[..=groups as usize];
        flags.iter_mut().zip(0..groups).for_each(|(flag, group)| *flag = score(group).to_bits());
        flag_best(flags, index.chosen_groups as usize);
    }
}

/// Turns scores into flags. The last place is that of the group which is not yet whole.
pub fn flag_best(scores: &mut [u32], chosen: usize) {
    let mut groups = Vec::from_iter(0..scores.len() - 1);
    if chosen < groups.len() {
        groups.select_nth_unstable_by_key(chosen, |&group| (!(scores[group] << 1), group));
        groups.truncate(chosen);
    }
    scores.fill(0);
    groups.into_iter().chain([scores.len() - 1]).for_each(|group| scores[group] = 1);
}
