//! Attention over the paged KV cache, with an online softmax.
//!
//! A task takes some rows of one sequence, some KV heads and some of the keys. It decodes 32 keys and values
//! at a time, once for all its queries.

use std::ops::Range;

use bytemuck::{Zeroable, cast, cast_slice, cast_slice_mut};

use super::{
    cached,
    workers::{Workers, room, with_scratch},
};
use crate::backend::{
    cpu::{
        memory::{View, view, view_mut},
        parts::Parts,
        scalar::attention::locate,
        simd::{LANES, Simd, Vector, prefetch},
    },
    kernel::{Attention, PagedCache},
    tables::{CacheType, Entries, Row},
};
use crate::program::AttentionShape;

const KEYS: usize = 2 * LANES;
const BLOCK_ROWS: usize = 64;
/// The states of more would not stay in a core's cache.
const BLOCK_QUERIES: usize = 512;
/// A few rows have their keys split, into at most so many parts in all.
const MAX_SPLIT_ROWS: usize = 64;
const LEAST_SPLIT_KEYS: usize = 256;

/// How the work is cut. It follows from the shapes alone, so the number of threads changes no bit.
#[derive(Clone, Copy)]
struct Cuts {
    width: usize,
    /// For a head's key, and for its value.
    key_vectors: usize,
    vectors: usize,
    /// The query heads of a KV head.
    group: usize,
    block_rows: usize,
    kv_heads: usize,
    splits: usize,
}

impl Cuts {
    /// A query's state is its weighted values, its weights' sums by lane, and its largest score.
    fn state_vectors(self) -> usize {
        self.vectors + 2
    }

    /// `[KV head, row, head of the group, state]`
    fn task_vectors(self) -> usize {
        self.kv_heads * self.block_rows * self.group * self.state_vectors()
    }
}

struct Operands<'a, V> {
    v: V,
    cache: &'a PagedCache<'a>,
    entries: Entries,
    cuts: Cuts,
    scale: f32,
    /// The flags, and their stride.
    selection: Option<(&'a [u32], usize)>,
    tables: &'a [u32],
    queries: &'a [f32],
    segments: &'a [View<'a, u8>],
}

pub fn attend<V: Simd>(workers: Workers<V>, attention: &Attention) {
    let Workers { v, pool, shared, .. } = workers;
    let cache = &attention.cache;
    let shape = cache.shape;
    let tables = view::<u32>(cache.tables);
    let queries = view::<f32>(attention.queries);
    let segments = Vec::from_iter(cache.segments.iter().map(|segment| view::<u8>(&segment.buffer)));
    let rows = cache.rows.read(&tables);
    let runs = rows.chunk_by(|a, b| a.pages_at == b.pages_at);
    // Each block has room for the longest, so a prompt among single rows gets short ones.
    let most_rows = (BLOCK_QUERIES / (shape.heads / shape.kv_heads) as usize).clamp(1, BLOCK_ROWS);
    let block_rows = rows.len().div_ceil(runs.clone().count()).min(most_rows);
    let mut blocks: Vec<Range<usize>> = Vec::new();
    for block in runs.flat_map(|run| run.chunks(block_rows)) {
        let start = blocks.last().map_or(0, |last| last.end);
        blocks.push(start..start + block.len());
    }
    let [width, value_width, heads, all_kv_heads] =
        [shape.head_width, shape.value_width(), shape.heads, shape.kv_heads].map(|size| size as usize);
    let keys = (cache.rows.keys_end - cache.rows.keys_start) as usize;
    let cuts = Cuts {
        width,
        key_vectors: width.div_ceil(LANES),
        vectors: value_width.div_ceil(LANES),
        group: heads / all_kv_heads,
        block_rows,
        // Where memory is the limit, a task reads neighbouring heads.
        kv_heads: if block_rows <= 4 { (1024 / width).min(all_kv_heads.div_ceil(2)) } else { 1 },
        splits: keys.div_ceil(LEAST_SPLIT_KEYS).min(MAX_SPLIT_ROWS / rows.len()).max(1),
    };
    let head_sets = all_kv_heads.div_ceil(cuts.kv_heads);
    let flags = attention.selection.map(|selection| view::<u32>(selection.buffer));
    let operands = Operands {
        v,
        cache,
        entries: Entries::of(&shape, cache.cache_type),
        scale: attention.scale,
        selection: flags.as_deref().zip(attention.selection.map(|selection| selection.stride as usize)),
        cuts,
        tables: &tables,
        queries: &queries,
        segments: &segments,
    };
    let states = room(shared, head_sets * cuts.splits * blocks.len() * cuts.task_vectors());
    let parts = Parts::chunks(states, cuts.task_vectors());
    pool.run(parts.count(), &|task| {
        let first_head = task / blocks.len() / cuts.splits * cuts.kv_heads;
        let kv_heads = first_head..all_kv_heads.min(first_head + cuts.kv_heads);
        let block = &blocks[task % blocks.len()];
        operands.walk(
            block.start,
            &rows[block.clone()],
            kv_heads,
            task / blocks.len() % cuts.splits,
            parts.chunk(task),
        );
    });
    drop(parts);

    let gates = attention.gates.map(view::<f32>);
    let gates = gates.as_deref();
    let sinks = attention.sinks.map(|sinks| view::<f32>(sinks.buffer)[sinks.at as usize..][..heads].to_vec());
    let mut output = view_mut::<f32>(attention.output);
    let output = Parts::chunks(&mut output[..rows.len() * heads * value_width], heads * value_width);
    pool.run(rows.len(), &|row| {
        let block = blocks.partition_point(|block| block.end <= row);
        for (head, target) in output.chunk(row).chunks_mut(value_width).enumerate() {
            let kv_head = head / cuts.group;
            let task = kv_head / cuts.kv_heads * cuts.splits * blocks.len() + block;
            let query = (kv_head % cuts.kv_heads * block_rows + row - blocks[block].start) * cuts.group
                + head % cuts.group;
            let first = &states[task * cuts.task_vectors() + query * cuts.state_vectors()..];
            let gate = gates.map(|gates| &gates[(2 * (row * heads + head) + 1) * width..][..width]);
            let sink = sinks.as_ref().map(|sinks| sinks[head]);
            operands.merge(cast_slice(first), blocks.len() * cuts.task_vectors(), sink, gate, target);
        }
    });
}

impl<V: Simd> Operands<'_, V> {
    /// The cache from each key's first KV head on; nothing for a key outside `keys`.
    fn entries(&self, row: &Row, first: usize, keys: &Range<usize>) -> [&[u8]; KEYS] {
        std::array::from_fn(|offset| match keys.contains(&(first + offset)) {
            true => {
                let (segment, words) =
                    locate(self.cache, &self.entries, row.slot_of((first + offset) as u32, self.tables), 0);
                &self.segments[segment][4 * words.start..]
            }
            false => &[],
        })
    }

    fn walk(
        &self,
        first_row: usize,
        rows: &[Row],
        kv_heads: Range<usize>,
        split: usize,
        states: &mut [Vector],
    ) {
        let cuts = self.cuts;
        let shape = self.cache.shape;
        let states: &mut [V::Floats] = cast_slice_mut(states);
        for state in states.chunks_mut(cuts.state_vectors()) {
            state.fill(Zeroable::zeroed());
            state[cuts.vectors + 1] = cast([f32::MIN; LANES]);
        }
        let start = rows.iter().map(|row| row.keys_start(shape.window)).min().unwrap_or(0) as usize;
        let keys = start..rows.iter().map(Row::keys_end).max().unwrap_or(0) as usize;
        let steps = keys.start / KEYS..keys.end.div_ceil(KEYS);
        let [first_step, end_step] =
            [split, split + 1].map(|split| steps.start + steps.len() * split / cuts.splits);
        let entry_bytes = self.entry_bytes();
        let mut next = self.entries(&rows[0], first_step * KEYS, &keys);
        with_scratch(KEYS * (cuts.key_vectors + cuts.vectors), |scratch| {
            let (keys_by_place, values) =
                cast_slice_mut::<_, V::Floats>(scratch).split_at_mut(KEYS * cuts.key_vectors);
            let keys_by_place = keys_by_place.as_chunks_mut().0;
            let mut visible = [0; BLOCK_ROWS];
            for step in first_step..end_step {
                let entries = std::mem::replace(&mut next, self.entries(&rows[0], (step + 1) * KEYS, &keys));
                for ((visible, row), number) in visible.iter_mut().zip(rows).zip(first_row..) {
                    *visible =
                        self.selected(number, step, visible_keys(row, (step * KEYS) as u32, shape.window));
                }
                if visible[..rows.len()].iter().all(|&visible| visible == 0) {
                    continue;
                }
                let head_states = states.chunks_mut(cuts.block_rows * cuts.group * cuts.state_vectors());
                for (kv_head, states) in kv_heads.clone().zip(head_states) {
                    // Over all its heads, the task asks for the next step's entries in the order in which they lie.
                    let upcoming: [&[u8]; KEYS] = std::array::from_fn(|turn| {
                        // Four keys at a time, since four streams are read faster than one.
                        let order = ((kv_head - kv_heads.start) * KEYS + turn) as u32 / 4;
                        let heads = kv_heads.len() as u32;
                        let head = kv_heads.start + (order % heads) as usize;
                        next[(order / heads) as usize * 4 + turn % 4]
                            .get(head * entry_bytes..)
                            .unwrap_or(entries[0])
                    });
                    self.decode(&entries, &upcoming, kv_head, keys_by_place, values);
                    let query = |index: usize| {
                        let head = kv_head * cuts.group + index % cuts.group;
                        let row = index / cuts.group;
                        (
                            &self.queries[((first_row + row) * shape.heads as usize + head) * cuts.width..]
                                [..cuts.width],
                            visible[row],
                        )
                    };
                    let count = rows.len() * cuts.group;
                    let mut index = 0;
                    while index < count {
                        let states = &mut states[index * cuts.state_vectors()..];
                        let left = count - index;
                        let queries = |offset| query(index + offset);
                        index += match left {
                            4.. if V::IS_WIDE => {
                                self.score::<4>(std::array::from_fn(queries), keys_by_place, values, states)
                            }
                            2.. => {
                                self.score::<2>(std::array::from_fn(queries), keys_by_place, values, states)
                            }
                            _ => self.score::<1>(std::array::from_fn(queries), keys_by_place, values, states),
                        };
                    }
                }
            }
        });
    }

    /// Those of a step's visible keys that an indexer has left to this row.
    fn selected(&self, row: usize, step: usize, visible: u32) -> u32 {
        let Some(((flags, stride), index)) = self.selection.zip(self.cache.shape.index) else {
            return visible;
        };
        let is_chosen = |key: &usize| {
            visible >> key & 1 == 1 && flags[row * stride + (step * KEYS + key) / index.group as usize] != 0
        };
        (0..KEYS).filter(is_chosen).map(|key| 1 << key).sum()
    }

    #[inline(always)]
    fn load(&self, entry: &[u8], side: usize, place: usize) -> V::Floats {
        if entry.is_empty() { self.v.zero() } else { cached::load(self.v, &self.entries, entry, side, place) }
    }

    /// Keys become `[place in the head, key]`, and values `[vector, key]`. `upcoming` are fetched meanwhile.
    fn decode(
        &self,
        entries: &[&[u8]; KEYS],
        upcoming: &[&[u8]; KEYS],
        kv_head: usize,
        keys: &mut [[V::Floats; 2]],
        values: &mut [V::Floats],
    ) {
        let Self { v, cuts, .. } = *self;
        let entry_bytes = self.entry_bytes();
        let is_plain = self.cache.cache_type == CacheType::F16
            && cuts.width.is_multiple_of(LANES)
            && self.entries.sides == 2;
        let values = values.as_chunks_mut::<KEYS>().0;
        v.enable(
            #[inline(always)]
            || {
                // At first the keys lie as the values do.
                let by_key: &mut [[V::Floats; KEYS]] = cast_slice_mut(keys);
                for (key, entry) in entries.iter().enumerate() {
                    for line in (0..entry_bytes).step_by(64) {
                        prefetch::<false>(upcoming[key], line);
                    }
                    let entry = entry.get(kv_head * entry_bytes..).unwrap_or_default();
                    if is_plain && !entry.is_empty() {
                        let (own_key, own_value) = entry[..entry_bytes].as_chunks().0.split_at(cuts.vectors);
                        for ((keys, values), (own_key, own_value)) in
                            by_key.iter_mut().zip(&mut *values).zip(own_key.iter().zip(own_value))
                        {
                            keys[key] = v.load_halves(own_key);
                            values[key] = v.load_halves(own_value);
                        }
                    } else {
                        for (vector, keys) in by_key.iter_mut().enumerate() {
                            keys[key] = self.load(entry, 0, vector * LANES);
                        }
                        for (vector, (values, keys)) in values.iter_mut().zip(&*by_key).enumerate() {
                            values[key] = if self.entries.sides == 1 {
                                keys[key]
                            } else {
                                self.load(entry, 1, vector * LANES)
                            };
                        }
                    }
                }
                for keys in by_key {
                    let halves: &[[V::Floats; LANES]; 2] = bytemuck::cast_ref(keys);
                    let [first, second] = [v.transpose(&halves[0]), v.transpose(&halves[1])];
                    for (place, pair) in keys.as_chunks_mut().0.iter_mut().enumerate() {
                        *pair = [first[place], second[place]];
                    }
                }
            },
        )
    }

    fn entry_bytes(&self) -> usize {
        4 * self.entries.words() as usize
    }

    /// Adds these keys to the states of so many queries, each with the bits of the keys that it sees.
    #[allow(clippy::needless_range_loop, reason = "these loops unroll into registers")]
    fn score<const N: usize>(
        &self,
        queries: [(&[f32], u32); N],
        keys: &[[V::Floats; 2]],
        values: &[V::Floats],
        states: &mut [V::Floats],
    ) -> usize {
        let Self { v, cuts, .. } = *self;
        if queries.iter().all(|&(_, visible)| visible == 0) {
            return N;
        }
        let scale = self.scale;
        v.enable(
            #[inline(always)]
            || {
                let mut scores = [[v.zero(); 2]; N];
                for (place, keys) in keys[..cuts.width].iter().enumerate() {
                    for query in 0..N {
                        let value = v.splat(queries[query].0[..cuts.width][place]);
                        scores[query] = [
                            v.fma(value, keys[0], scores[query][0]),
                            v.fma(value, keys[1], scores[query][1]),
                        ];
                    }
                }
                let mut weights = [[0.0f32; KEYS]; N];
                for query in 0..N {
                    let state = &mut states[query * cuts.state_vectors()..][..cuts.state_vectors()];
                    let hidden = hiding::<V>(queries[query].1);
                    let [first, second] = scores[query];
                    let scores =
                        [v.fma(first, v.splat(scale), hidden[0]), v.fma(second, v.splat(scale), hidden[1])];
                    let (largest, sums) =
                        state.split_last_mut().expect("a state ends with its largest score");
                    let top = v.largest(v.max(scores[0], scores[1]));
                    if top > cast::<_, [f32; LANES]>(*largest)[0] {
                        let shrinking = v.exp(v.sub(*largest, v.splat(top)));
                        for sum in sums.iter_mut() {
                            *sum = v.mul(*sum, shrinking);
                        }
                        *largest = v.splat(top);
                    }
                    let own = [v.exp(v.sub(scores[0], *largest)), v.exp(v.sub(scores[1], *largest))];
                    sums[cuts.vectors] = v.add(sums[cuts.vectors], v.add(own[0], own[1]));
                    weights[query] = cast(own);
                }
                // In memory, so that each is broadcast by a load.
                let weights = std::hint::black_box(&weights);
                for (vector, values) in values.as_chunks::<KEYS>().0.iter().enumerate() {
                    let mut sums = [[v.zero(); 2]; N];
                    for key in 0..LANES {
                        for query in 0..N {
                            for half in 0..2 {
                                let key = half * LANES + key;
                                sums[query][half] =
                                    v.fma(v.splat(weights[query][key]), values[key], sums[query][half]);
                            }
                        }
                    }
                    for query in 0..N {
                        let state = &mut states[query * cuts.state_vectors() + vector];
                        *state = v.add(*state, v.add(sums[query][0], sums[query][1]));
                    }
                }
            },
        );
        N
    }

    /// Joins one query's states, which lie `stride` apart.
    fn merge(
        &self,
        states: &[V::Floats],
        stride: usize,
        sink: Option<f32>,
        gate: Option<&[f32]>,
        target: &mut [f32],
    ) {
        let Self { v, cuts, .. } = *self;
        v.enable(
            #[inline(always)]
            || {
                let mut largest = v.splat(sink.unwrap_or(f32::MIN));
                for split in 0..cuts.splits {
                    largest = v.max(largest, states[split * stride + cuts.vectors + 1]);
                }
                let mut sums = [v.zero(); AttentionShape::MAX_WIDTH as usize / LANES + 1];
                for split in 0..cuts.splits {
                    let state = &states[split * stride..][..cuts.state_vectors()];
                    let share = v.exp(v.sub(state[cuts.vectors + 1], largest));
                    for (sum, &own) in sums[..=cuts.vectors].iter_mut().zip(state) {
                        *sum = v.fma(own, share, *sum);
                    }
                }
                let sunk = sink.map_or(0.0, |sink| (sink - v.largest(largest)).exp());
                let inverse = v.splat(1.0 / (v.sum(sums[cuts.vectors]) + sunk));
                for (vector, target) in target.chunks_mut(LANES).enumerate() {
                    let mut values = v.mul(sums[vector], inverse);
                    if let Some(gate) = gate {
                        values = v.gate(values, v.load(&gate[vector * LANES..]));
                    }
                    v.store(values, target);
                }
            },
        )
    }
}

/// A bit for each of the keys from `first`.
fn visible_keys(row: &Row, first: u32, window: Option<u32>) -> u32 {
    if first >= row.keys_start(window) && first + KEYS as u32 <= row.trunk {
        return u32::MAX;
    }
    (0..KEYS as u32).map(|offset| u32::from(row.sees(first + offset, window)) << offset).sum()
}

/// What to add to the scores.
#[inline(always)]
fn hiding<V: Simd>(visible: u32) -> [V::Floats; 2] {
    let mut terms = [0.0f32; KEYS];
    if visible != u32::MAX {
        for (key, term) in terms.iter_mut().enumerate() {
            *term = if visible >> key & 1 == 1 { 0.0 } else { f32::NEG_INFINITY };
        }
    }
    cast(terms)
}
