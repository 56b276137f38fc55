//! An indexer's choice of the keys that each row attends to.

use crate::{
    backend::{
        gpu::{
            buffer::Bind,
            commands::{Commands, Dispatch},
            variant::Variant,
        },
        kernel::Select,
        tables::{CacheType, Entries},
    },
    error::Result,
    program::IndexShape,
};

pub fn scores_variant(index: &IndexShape, cache_type: CacheType) -> Variant {
    let parameters = [
        ("HEADS", index.heads),
        ("QUADS", index.width / 4),
        ("GROUP", index.group),
        ("SIDES", 2),
        ("Q8", (cache_type == CacheType::Q8).into()),
    ];
    Variant::new("index_scores.wgsl", &parameters)
}

pub fn select(commands: &mut Commands, select: &Select) -> Result<()> {
    let Select { cache, index, selection, .. } = *select;
    let entries = Entries::of_index(&cache.shape, &index, cache.cache_type);
    let rows = cache.rows.rows;
    let row_work = u64::from(selection.stride) * u64::from(index.width * (index.heads + 2 * index.group));
    let step = (commands.gpu.capabilities.work_limit() / row_work).clamp(1, rows.into()) as u32;
    for first_row in (0..rows).step_by(step as usize) {
        let count = step.min(rows - first_row);
        for segment in cache.segments {
            let [first_slot, slots] = segment.slots();
            commands.dispatch(Dispatch {
                variant: &scores_variant(&index, cache.cache_type),
                parameters: &[
                    cache.rows.rows_at,
                    first_slot,
                    slots,
                    entries.slot_words,
                    entries.first_word,
                    first_row,
                    selection.stride,
                    select.epsilon.to_bits(),
                ],
                bindings: &[
                    cache.tables.read(),
                    select.queries.read(),
                    segment.buffer.read(),
                    selection.buffer.write(),
                ],
                workgroups: [selection.stride.div_ceil(64), count, 1],
                work: row_work * u64::from(count) / cache.segments.len() as u64,
            })?;
        }
    }
    commands.dispatch(Dispatch {
        variant: &Variant::new("index_select.wgsl", &[]),
        parameters: &[cache.rows.rows_at, selection.stride, index.group, index.chosen_groups],
        bindings: &[cache.tables.read(), selection.buffer.write()],
        workgroups: [rows, 1, 1],
        work: 256 * u64::from(rows) * u64::from(selection.stride),
    })
}
