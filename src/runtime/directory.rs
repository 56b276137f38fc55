//! Tells the device where each resident expert lies, so that it can choose them without the host.

use std::{collections::BTreeMap, ops::Range};

use crate::{
    backend::{
        Backend, Buffer, Place,
        kernel::{DeviceTile, ExpertMatrices, ExpertTile},
    },
    error::Result,
    plan::Buckets,
    program::Routed,
    quant::TileHeader,
    weights::{ExpertCache, Order, Streamer},
};

const TILE_WORDS: usize = size_of::<ExpertTile>() / 4;

/// It holds for one plan.
pub struct Directory {
    pub buffer: Buffer,
    /// By a layer's first matrix. `None` if its experts differ in their formats.
    layers: BTreeMap<usize, Option<Vec<ExpertMatrices>>>,
}

impl Directory {
    pub fn new(backend: &dyn Backend, bytes: u64) -> Result<Self> {
        Ok(Self {
            buffer: backend.allocate("expert directory", bytes, Place::Device)?,
            layers: BTreeMap::new(),
        })
    }

    pub fn layer(&self, routed: &Routed) -> Option<&[ExpertMatrices]> {
        self.layers.get(&routed.first_matrix)?.as_deref()
    }

    /// Loads all of a layer's experts and notes their places, unless that is done.
    pub fn load(
        &mut self,
        backend: &mut dyn Backend,
        cache: &mut ExpertCache,
        streamer: &mut Streamer,
        buckets: &Buckets,
        routed: &Routed,
    ) -> Result<()> {
        if self.layers.contains_key(&routed.first_matrix) {
            return Ok(());
        }
        let experts = 0..routed.router.count as usize;
        let tiles_each = buckets.most_tiles_of_a_matrix;
        let part_tiles = experts.len() * tiles_each;
        let first_tile = routed.first_matrix * tiles_each;
        let describe_part = |(part, matrix)| {
            let tiles = buckets.tiles_of(matrix);
            ExpertMatrices {
                format: tiles[0].layout.format,
                rows: tiles[tiles.len() - 1].layout.rows.end,
                cols: tiles[0].layout.cols,
                slabs: Vec::new(),
                tiles_each: tiles_each as u32,
                directory_at: ((first_tile + part * part_tiles) * TILE_WORDS) as u32,
                most_tile_rows: 0,
            }
        };
        let mut parts = Vec::from_iter(routed.matrices(0).enumerate().map(describe_part));
        let mut entries = vec![ExpertTile::default(); parts.len() * part_tiles];
        let mut is_uniform = true;
        let wanted =
            Vec::from_iter(buckets.spanning(experts.clone().flat_map(|expert| routed.matrices(expert))));
        cache.note_use(streamer, backend, &wanted)?;
        streamer.expect(backend, Order::once(wanted))?;
        for expert in experts {
            for (part, matrix) in routed.matrices(expert).enumerate() {
                let mut place = part * part_tiles + expert * tiles_each;
                streamer.visit(backend, matrix, false, |_, tile| {
                    is_uniform &= tile.layout.format == parts[part].format;
                    entries[place] = describe(tile, &mut parts[part]);
                    place += 1;
                    Ok(())
                })?;
            }
        }
        backend.write(&self.buffer, (4 * first_tile * TILE_WORDS) as u64, bytemuck::cast_slice(&entries))?;
        self.layers.insert(routed.first_matrix, is_uniform.then_some(parts));
        Ok(())
    }
}

fn describe(tile: DeviceTile, matrices: &mut ExpertMatrices) -> ExpertTile {
    let slab = matrices.slabs.iter().position(|slab| slab.is(tile.buffer)).unwrap_or_else(|| {
        matrices.slabs.push(tile.buffer.clone());
        matrices.slabs.len() - 1
    });
    let Range { start, end } = tile.layout.rows;
    matrices.most_tile_rows = matrices.most_tile_rows.max(end - start);
    ExpertTile {
        header: TileHeader { start: (tile.offset / 4) as u32, ..tile.layout.header },
        first_row: start,
        rows: end - start,
        slab: slab as u32,
        bytes: tile.layout.bytes as u32,
    }
}
