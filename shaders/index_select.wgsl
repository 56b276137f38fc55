// Replaces a row's scores by 1 for its `chosen` best groups and 0 for the others; of equal scores the
// first wins. The group that is not yet whole gets 1. No score is negative, so their bits order as they
// do, and the least chosen is found bit by bit. A workgroup a row.

struct Parameters {
    rows_at: u32,
    stride: u32,
    group: u32,
    chosen: u32,
}

const THREADS = 256u;
const SCORE_BITS = 31u;
const PLACE_BITS = 24u;

@group(0) @binding(0) var<uniform> p: Parameters;
#include "common/rows.wgsl"
@group(0) @binding(2) var<storage, read_write> scores: array<u32>; // [row, stride]

var<workgroup> counts: array<atomic<u32>, SCORE_BITS + PLACE_BITS>;

// Whether a score is above `least`, or equal to it and before `end`.
fn passes(first: u32, group: u32, least: u32, end: u32) -> bool {
    let score = scores[first + group] & 0x7fffffffu;
    return score > least || (score == least && group < end);
}

fn count(turn: u32, thread: u32, first: u32, groups: u32, least: u32, end: u32) -> u32 {
    var own = 0u;
    for (var group = thread; group < groups; group += THREADS) {
        own += u32(passes(first, group, least, end));
    }
    atomicAdd(&counts[turn], own);
    workgroupBarrier();
    return atomicLoad(&counts[turn]);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first = workgroup.x * p.stride;
    let groups = (row_field(workgroup.x, ROW_POSITION) + 1u) / p.group;
    if thread < SCORE_BITS + PLACE_BITS {
        atomicStore(&counts[thread], 0u);
    }
    workgroupBarrier();
    var least = 0u;
    for (var turn = 0u; turn < SCORE_BITS; turn++) {
        let tried = least | (1u << (SCORE_BITS - 1u - turn));
        least = select(least, tried, count(turn, thread, first, groups, tried, groups) >= p.chosen);
    }
    var end = 0u;
    for (var turn = 0u; turn < PLACE_BITS; turn++) {
        let tried = end | (1u << (PLACE_BITS - 1u - turn));
        end = select(end, tried, count(SCORE_BITS + turn, thread, first, groups, least, tried) <= p.chosen);
    }
    for (var group = thread; group <= groups; group += THREADS) {
        scores[first + group] = u32(group == groups || passes(first, group, least, end));
    }
}
