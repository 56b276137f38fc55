// Expands a tile to single precision: y[row, col] = W[row, col]. A thread a weight.
// Workgroups: x over columns, y over rows.

struct Parameters {
    tile: Tile,
}

@group(0) @binding(0) var<uniform> p: Parameters;
#include "common/tile.wgsl"
@group(0) @binding(3) var<storage, read_write> y: array<f32>; // [row, col]

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) at: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    tile = p.tile;
    prepare_decoder(thread);
    if at.x < cols() {
        y[at.y * cols() + at.x] = weight_at(at.y, at.x);
    }
}
