//! A table that is stored in shards of rows.

use std::ops::Range;

use super::content::{Content, derived_tensor};
use crate::{
    checkpoint::{
        reader::{Caching, Derivation, FileReader, Span},
        tensors::Tensors,
    },
    error::Result,
    small_file::REMEDY,
};

#[derive(Debug)]
struct Joined {
    row_bytes: u64,
    /// Each with its rows in the table.
    shards: Vec<(Range<u64>, Span)>,
}

impl Derivation for Joined {
    fn rows(
        &self,
        rows: Range<u64>,
        files: &mut FileReader,
        _: Caching,
        emit: &mut dyn FnMut(&[u8]),
    ) -> Result<()> {
        let first = self.shards.partition_point(|shard| shard.0.end <= rows.start);
        for (own, span) in self.shards[first..].iter().take_while(|shard| shard.0.start < rows.end) {
            let [start, end] = [rows.start.max(own.start), rows.end.min(own.end)]
                .map(|row| (row - own.start) * self.row_bytes);
            emit(&files.read_all(&span.slice(start..end))?);
        }
        Ok(())
    }
}

pub fn shards(tensors: &mut Tensors, module: &str) -> Result<()> {
    let shards =
        Vec::from_iter((0..).map_while(|number| tensors.remove(&format!("{module}.shard_{number}.weight"))));
    let first = &shards[0];
    let cols = first.shape.last().copied().unwrap_or(0);
    let mut joined = Joined { row_bytes: cols * first.dtype.bitsize() as u64 / 8, shards: Vec::new() };
    let mut end = 0;
    for shard in &shards {
        if shard.shape.len() != 2
            || (shard.dtype, shard.shape[1]) != (first.dtype, cols)
            || joined.row_bytes == 0
        {
            return Err(shard.fault(format_args!("does not go with the table's other shards; {REMEDY}")));
        }
        joined.shards.push((end..end + shard.shape[0], shard.span.clone()));
        end += shard.shape[0];
    }
    tensors.add(vec![derived_tensor(
        format!("{module}.weight"),
        vec![end, cols],
        Content::Plain(first.dtype),
        first,
        joined,
    )])
}
