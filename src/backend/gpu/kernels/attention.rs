//! Attention over the paged KV cache.

use crate::{
    backend::{
        gpu::{
            buffer::Bind,
            commands::{Commands, Dispatch},
            variant::Variant,
        },
        kernel::{Attention, CacheStore},
        tables::{CacheType, Entries, RowTable},
    },
    error::Result,
    program::AttentionShape,
};

/// Keeps a thread's loops far below the 65,535 iterations at which older Mesa ends them silently.
const MAX_SPLIT_KEYS: u32 = 8192;

/// An indexer in the shape is taken to have made a selection.
pub fn variant(shape: &AttentionShape, cache_type: CacheType, is_tiled: bool) -> Variant {
    let parameters = [
        ("ROWS", RowTable::rows_together(shape, is_tiled)),
        ("HEADS", RowTable::heads_together(shape)),
        ("QUADS", shape.head_width / 4),
        ("VALUE_QUADS", shape.value_width() / 4),
        ("SIDES", Entries::of(shape, cache_type).sides),
        ("GROUP", shape.index.map_or(0, |index| index.group)),
        ("Q8", (cache_type == CacheType::Q8).into()),
    ];
    Variant::new("attention.wgsl", &parameters)
}

pub fn store_variant(cache_type: CacheType, sides: u32) -> Variant {
    Variant::new("cache_store.wgsl", &[("Q8", (cache_type == CacheType::Q8).into()), ("SIDES", sides)])
}

pub fn store(commands: &mut Commands, store: &CacheStore) -> Result<()> {
    let cache = store.cache;
    let Entries { heads: kv_heads, width: head_width, sides, slot_words, first_word, .. } = store.entries;
    let thread_values = if cache.cache_type == CacheType::Q8 { CacheType::BLOCK } else { 4 };
    for segment in cache.segments {
        let [first_slot, slots] = segment.slots();
        if first_slot >= cache.rows.slots.end || first_slot + slots <= cache.rows.slots.start {
            continue;
        }
        commands.dispatch(Dispatch {
            variant: &store_variant(cache.cache_type, sides),
            parameters: &[
                cache.rows.rows_at,
                first_slot,
                slots,
                kv_heads,
                head_width / 4,
                slot_words,
                first_word,
            ],
            bindings: &[
                cache.tables.read(),
                store.keys.read(),
                store.values.unwrap_or(store.keys).read(),
                segment.buffer.write(),
            ],
            workgroups: [(kv_heads * head_width.div_ceil(thread_values)).div_ceil(64), cache.rows.rows, 1],
            work: u64::from(cache.rows.rows * kv_heads * head_width),
        })?;
    }
    Ok(())
}

/// Few rows would leave most of a card idle, so their keys are shared out. A software adapter has few cores to fill.
fn splits(shape: &AttentionShape, keys: u32, rows: u32, is_software: bool) -> u32 {
    /// One thread joins them, one after another.
    const MAX_SPLITS: u32 = 64;
    let (least_keys, split_rows) = if is_software { (256, 32) } else { (64, Attention::split_rows(shape)) };
    keys.div_ceil(least_keys).min(split_rows / rows).clamp(1, MAX_SPLITS)
}

pub fn attend(commands: &mut Commands, attention: &Attention) -> Result<()> {
    let heads = attention.cache.shape.heads;
    let head_width = attention.cache.shape.value_width();
    let RowTable { rows, keys_start, keys_end, .. } = *attention.cache.rows;
    let splits = splits(&attention.cache.shape, keys_end - keys_start, rows, commands.gpu.info.software);
    accumulate(commands, attention, splits)?;
    let gates = attention.gates.map(Bind::read);
    let sinks = attention.sinks.map_or(attention.scratch, |sinks| sinks.buffer);
    let bindings: Vec<_> =
        [attention.scratch.read(), attention.output.write(), sinks.read()].into_iter().chain(gates).collect();
    commands.dispatch(Dispatch {
        variant: &Variant::new("attention_merge.wgsl", &[("GATED", attention.gates.is_some().into())]),
        parameters: &[heads, head_width / 4, splits, attention.sinks.map_or(u32::MAX, |sinks| sinks.at)],
        bindings: &bindings,
        workgroups: [(heads * head_width / 4).div_ceil(64), rows, 1],
        work: u64::from(rows * splits) * u64::from(heads * head_width),
    })
}

/// A long context takes several dispatches, each resuming the last, so that none runs long.
fn accumulate(commands: &mut Commands, attention: &Attention, splits: u32) -> Result<()> {
    let cache = attention.cache;
    let AttentionShape { heads, kv_heads, head_width, window, index, .. } = cache.shape;
    let RowTable { rows_at, blocks_at, blocks, block_rows, keys_start, keys_end, .. } = *cache.rows;
    let keys = keys_start / 64 * 64..keys_end;
    let shape = AttentionShape { index: index.filter(|_| attention.selection.is_some()), ..cache.shape };
    let variant = variant(&shape, cache.cache_type, block_rows > 1);
    // A multiply-add here takes about as long as four in a matrix product.
    let key_work = 8 * u64::from(blocks * block_rows) * u64::from(heads * head_width);
    let affordable =
        (commands.gpu.capabilities.work_limit() / key_work / u64::from(splits)).min(MAX_SPLIT_KEYS.into());
    let split_keys = (keys.len() as u32).div_ceil(splits).min(affordable.max(1) as u32).next_multiple_of(64);
    let window = window.unwrap_or(1 << 30);
    let scale = attention.scale.to_bits();
    let slot_words = Entries::of(&cache.shape, cache.cache_type).slot_words;
    let selection_stride = attention.selection.map_or(0, |selection| selection.stride);
    let mut resume = 0;
    for first_key in keys.step_by((split_keys * splits) as usize) {
        for segment in cache.segments {
            let [first_slot, slots] = segment.slots();
            let always = [
                cache.tables.read(),
                attention.queries.read(),
                segment.buffer.read(),
                attention.scratch.write(),
            ];
            let selection = attention.selection.map(|selection| selection.buffer.read());
            commands.dispatch(Dispatch {
                variant: &variant,
                parameters: &[
                    rows_at,
                    first_slot,
                    slots,
                    blocks_at,
                    heads,
                    kv_heads,
                    first_key,
                    split_keys,
                    splits,
                    window,
                    resume,
                    scale,
                    slot_words,
                    selection_stride,
                ],
                bindings: &Vec::from_iter(always.into_iter().chain(selection)),
                workgroups: [blocks, heads / RowTable::heads_together(&cache.shape), splits],
                work: key_work * u64::from((split_keys * splits).min(slots)),
            })?;
            resume = 1;
        }
    }
    Ok(())
}
