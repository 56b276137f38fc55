// Chooses each row's experts from its scores, and writes them in the order of their numbers, each
// with its softmax weight. An expert is chosen if fewer than `chosen` others beat it; of equal scores
// the first wins. A workgroup a row; its threads take the experts in turns.

struct Parameters {
    experts: u32,
    chosen: u32,
    renormalize: u32, // the softmax is over the chosen alone
    choices_at: u32,
}

const MAX_CHOSEN = 64u;
const NAN = 0x7fc00000u;

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> scores: array<u32>;        // [row, expert], as bits
@group(0) @binding(2) var<storage, read_write> choices: array<u32>; // [row, chosen, (expert, weight)]

var<workgroup> by_rank: array<u32, MAX_CHOSEN>;

// Orders like the score, and totally, so that ranks are distinct even among NaNs.
fn order_of(bits: u32) -> u32 {
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup.x * p.experts;
    for (var expert = thread; expert < p.experts; expert += 64u) {
        let own = order_of(scores[row + expert]);
        var rank = 0u;
        for (var other = 0u; other < p.experts && rank < p.chosen; other++) {
            let theirs = order_of(scores[row + other]);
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
    let best = bitcast<f32>(scores[row + by_rank[0]]);
    var place = 0u;
    var chosen_total = 0.0;
    for (var rank = 0u; rank < p.chosen; rank++) {
        place += u32(by_rank[rank] < expert);
        chosen_total += exp(bitcast<f32>(scores[row + by_rank[rank]]) - best);
    }
    var total = 0.0;
    var is_finite = true;
    for (var other = 0u; other < p.experts; other++) {
        let bits = scores[row + other];
        total += exp(max(bitcast<f32>(bits) - best, -100.0));
        is_finite = is_finite && (bits & 0x7f800000u) != 0x7f800000u;
    }
    let weight = exp(bitcast<f32>(scores[row + expert]) - best) / select(total, chosen_total, p.renormalize != 0u);
    let at = p.choices_at + 2u * (workgroup.x * p.chosen + place);
    choices[at] = expert;
    choices[at + 1u] = select(NAN, bitcast<u32>(weight), is_finite);
}
