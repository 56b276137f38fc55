//! Binds the operations on the KV cache.

use super::{
    batch::Chunk,
    executor::{Executor, StageCache},
};
use crate::{
    backend::{
        Kernel,
        kernel::{Attention, CacheStore, PagedCache, Select, Selection},
        tables::Entries,
    },
    error::Result,
    program::{AttentionShape, Op},
};

impl Executor<'_> {
    pub fn attention(
        &mut self,
        op: &Op,
        shape: AttentionShape,
        chunk: &Chunk,
        cache: &StageCache,
    ) -> Result<()> {
        let Self { planner, scratch, .. } = *self;
        let buffer = |activation| scratch.activation(activation, chunk.index);
        let cache_type = planner.cache.cache_type;
        let (_, rows) = chunk.row_tables.iter().find(|table| table.0 == shape).expect("each shape has one");
        let cache =
            PagedCache { shape, cache_type, tables: &scratch.tables, rows, segments: &cache.segments };
        let selection = Selection::of(&cache, &scratch.selection);
        let store = |entries, keys, values: Option<_>| {
            Kernel::CacheStore(CacheStore { cache, entries, keys: buffer(keys), values: values.map(buffer) })
        };
        match (op, shape.index) {
            (&Op::Store { keys, values, .. }, _) => {
                self.backend.run(store(Entries::of(&shape, cache_type), keys, values))
            }
            (&Op::Select { queries, keys, plain_keys, epsilon, .. }, Some(index)) => {
                self.backend.run(store(
                    Entries::of_index(&shape, &index, cache_type),
                    keys,
                    Some(plain_keys),
                ))?;
                let Some(selection) = selection else { return Ok(()) };
                self.backend.run(Kernel::Select(Select {
                    cache,
                    index,
                    queries: buffer(queries),
                    epsilon,
                    selection,
                }))
            }
            (&Op::Attend { queries, gates, sinks, scale, output, .. }, _) => {
                self.backend.run(Kernel::Attention(Attention {
                    cache,
                    queries: buffer(queries),
                    gates: gates.map(buffer),
                    sinks: sinks.map(|sinks| self.vector(sinks)),
                    scale,
                    selection,
                    scratch: &scratch.partials,
                    output: buffer(output),
                }))
            }
            _ => Ok(()),
        }
    }
}
