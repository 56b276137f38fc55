// Chooses each row's experts from its scores, and writes them in the order of their numbers, each
// with its weight: by a softmax or, with SIGMOID, by each score alone. An expert is chosen if fewer than
// `chosen` others beat it; of equals the first wins. A workgroup a row; its threads take the experts in turns.

struct Parameters {
    experts: u32,
    chosen: u32,
    renormalize: u32, // the weights are shares among the chosen alone
    choices_at: u32,
    scale: f32,
    factors_at: u32,
    bias_at: u32,
    groups: u32,
    chosen_groups: u32,
}

const MAX_CHOSEN = 64u;
const NAN = 0x7fc00000u;
const NONE = 0xffffffffu;

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> scores: array<u32>;        // [row, expert], as bits
@group(0) @binding(2) var<storage, read_write> choices: array<u32>; // [row, chosen, (expert, weight)]
@group(0) @binding(3) var<storage, read> vectors: array<f32>;

#include "common/activations.wgsl"

var<workgroup> by_rank: array<u32, MAX_CHOSEN>;
var<private> row: u32;

// Orders like the float, and totally, so that ranks are distinct even among NaNs.
fn order_of(bits: u32) -> u32 {
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

fn score_of(expert: u32) -> f32 {
    return bitcast<f32>(scores[row + expert]);
}

#if SIGMOID
var<workgroup> merits: array<u32, ${SIGMOID}>; // SIGMOID is the most experts
var<workgroup> group_merits: array<u32, 64>;

fn merit_of(expert: u32) -> u32 {
    return merits[expert];
}

fn odds_of(expert: u32) -> f32 {
    return sigmoid(score_of(expert));
}

// A thread takes a group, and leaves the least merit to those of one that is not chosen.
fn prepare_merits(thread: u32) {
    for (var expert = thread; expert < p.experts; expert += 64u) {
        let bias = select(vectors[select(p.bias_at + expert, 0u, p.bias_at == NONE)], 0.0, p.bias_at == NONE);
        merits[expert] = bitcast<u32>(odds_of(expert) + bias);
    }
    workgroupBarrier();
    let size = p.experts / p.groups;
    if thread < p.groups {
        var best = vec2(-1e30);
        for (var expert = thread * size; expert < (thread + 1u) * size; expert++) {
            let merit = bitcast<f32>(merits[expert]);
            best = vec2(max(best.x, merit), max(best.y, min(best.x, merit)));
        }
        group_merits[thread] = order_of(bitcast<u32>(best.x + best.y));
    }
    workgroupBarrier();
    for (var expert = thread; expert < p.experts; expert += 64u) {
        let group = expert / size;
        var rank = 0u;
        for (var other = 0u; other < p.groups; other++) {
            rank += u32(group_merits[other] > group_merits[group] || (group_merits[other] == group_merits[group] && other < group));
        }
        merits[expert] = select(0u, order_of(merits[expert]), rank < p.chosen_groups);
    }
    workgroupBarrier();
}
#else
fn merit_of(expert: u32) -> u32 {
    return order_of(scores[row + expert]);
}

fn odds_of(expert: u32) -> f32 {
    return exp(max(score_of(expert) - score_of(by_rank[0]), -100.0));
}
#endif

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    row = workgroup.x * p.experts;
#if SIGMOID
    prepare_merits(thread);
#endif
    for (var expert = thread; expert < p.experts; expert += 64u) {
        let own = merit_of(expert);
        var rank = 0u;
        for (var other = 0u; other < p.experts && rank < p.chosen; other++) {
            let theirs = merit_of(other);
            rank += u32(theirs > own || (theirs == own && other < expert));
        }
        if rank < p.chosen {
            by_rank[rank] = expert;
        }
    }
    workgroupBarrier();
    if thread >= p.chosen {
        return;
    }
    let expert = by_rank[thread];
    var place = 0u;
    var chosen_total = 1e-20;
    for (var rank = 0u; rank < p.chosen; rank++) {
        place += u32(by_rank[rank] < expert);
        chosen_total += odds_of(by_rank[rank]);
    }
    var total = ${"1.0" if SIGMOID else "0.0"};
    var is_finite = true;
    for (var other = 0u; other < p.experts; other++) {
#if not SIGMOID
        total += odds_of(other);
#endif
        is_finite = is_finite && (scores[row + other] & 0x7f800000u) != 0x7f800000u;
    }
    var weight = odds_of(expert) / select(total, chosen_total, p.renormalize != 0u) * p.scale;
    if p.factors_at != NONE {
        weight *= vectors[p.factors_at + expert];
    }
    let at = p.choices_at + 2u * (workgroup.x * p.chosen + place);
    choices[at] = expert;
    choices[at + 1u] = select(NAN, bitcast<u32>(weight), is_finite);
}
