// What both matrix products share: y[token, row] (combined with) sum over col of
// x[token, col] * W[row, col] + bias[row], for a range of one tile's rows.

#if ROUTED
// The tile is that of the expert which a route chose, and the route's number is y's token.
struct Parameters {
    cols: u32,
    y_width: u32,
    combine: u32,
    slab: u32, // which of the experts' buffers is bound
    directory_at: u32,
    tiles_each: u32,
    choices_at: u32,
    first_route: u32,
    first_input: u32,
    routes_per_input: u32,
    bias_at: u32,
}
#else
struct Parameters {
    tile: Tile,
    first_row: u32,
    end_row: u32,
    tokens: u32,
    y_width: u32,
    y_at: u32, // the column of y, and the entry of the bias, for the tile's row 0
    bias_at: u32,
    combine: u32,
    // With GROUPED, a token has an input for each run of y's columns, and z is over those runs.
    groups: u32,
    first_group: u32,
}
#endif

const NO_BIAS = 0xffffffffu;

@group(0) @binding(0) var<uniform> p: Parameters;
#include "common/tile.wgsl"
#include "common/combine.wgsl"
@group(0) @binding(3) var<storage, read> x: array<${"Loaded" if WIDE else "f32"}>; // [token, col]
#if ROUTED
@group(0) @binding(4) var<storage, read> choices: array<u32>;   // [route, (expert, weight)]
@group(0) @binding(6) var<storage, read> directory: array<u32>; // [expert, tile, (Tile, first row, rows, slab, bytes)]
@group(0) @binding(7) var<storage, read> vectors: array<f32>;
#else
@group(0) @binding(4) var<storage, read> vectors: array<f32>;
#endif
@group(0) @binding(5) var<storage, read_write> y: array<f32>; // [token, y_width]

#if GROUPED
var<private> own_group: u32;

// The first and the end of the tile's rows that this workgroup may take.
fn enter(workgroup: vec3<u32>) -> vec2<u32> {
    own_group = p.first_group + workgroup.z;
    let columns = (own_group + vec2(0u, 1u)) * (p.y_width / p.groups);
    return clamp(columns, vec2(p.y_at + p.first_row), vec2(p.y_at + p.end_row)) - p.y_at;
}

fn input_row(token: u32) -> u32 {
    return token * p.groups + own_group;
}
#else
#if not ROUTED
fn enter(workgroup: vec3<u32>) -> vec2<u32> {
    return vec2(p.first_row, p.end_row);
}
#endif

fn input_row(token: u32) -> u32 {
    return token;
}
#endif

var<private> row_limit: u32;

#if not TYPE
struct Group {
    bits: vec4<u32>,
    scale: f32,
}
#endif

#if WIDE
#if not TYPE
// Rows are whole groups, so a group is one load with one scale.
fn load_group(row: u32, group: u32) -> Group {
    let index = row * (cols() / ${GROUP}u) + group;
#if GROUP_WORDS == 1
    let bits = vec4(word_at(index), 0u, 0u, 0u);
#elif GROUP_WORDS == 2
    let bits = vec4(word_at(2u * index), word_at(2u * index + 1u), 0u, 0u);
#else
    let bits = words_at(index);
#endif
    return Group(bits, scale_at(row, group * ${GROUP}u));
}

fn group_quad(group: Group, quad: u32) -> vec4<f32> {
    return unpack_quad(group.bits, quad);
}
#endif

fn input_quad(token: u32, quad: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(words_of(x[input_row(token) * (cols() / 4u) + quad]));
}
#else
// Any width: a group is four weights decoded one by one, with zeros past the row's end.
fn load_group(row: u32, group: u32) -> Group {
    let wanted = group * 4u + vec4(0u, 1u, 2u, 3u);
    let col = min(wanted, vec4(cols() - 1u));
    let weights = vec4(weight_at(row, col.x), weight_at(row, col.y), weight_at(row, col.z), weight_at(row, col.w));
    return Group(bitcast<vec4<u32>>(select(vec4(0.0), weights, wanted == col)), 1.0);
}

fn group_quad(group: Group, quad: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(group.bits);
}

fn input_quad(token: u32, quad: u32) -> vec4<f32> {
    let at = input_row(token) * cols() + min(quad * 4u + vec4(0u, 1u, 2u, 3u), vec4(cols() - 1u));
    return vec4(x[at.x], x[at.y], x[at.z], x[at.w]);
}
#endif

// Last first: look-ups return in order, so one wait then covers all four.
fn add_products(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.x, b.x, fma(a.y, b.y, fma(a.z, b.z, fma(a.w, b.w, sum))));
}

fn combine_into(at: u32, sum: f32) {
    var value = sum;
    if p.combine != 0u {
        value = combined(p.combine, y[at], sum);
    }
    y[at] = value;
}

#if not ROUTED
fn store(token: u32, row: u32, sum: f32) {
    if token >= p.tokens || row >= row_limit {
        return;
    }
    var value = sum;
    if p.bias_at != NO_BIAS {
        value += vectors[p.bias_at + p.y_at + row];
    }
    combine_into(token * p.y_width + p.y_at + row, value);
}
#endif
