// A tile times many tokens: see common/product.wgsl for the sum and the shapes.
//
// A workgroup takes BLOCK_ROWS rows and BLOCK_TOKENS tokens, 32 columns at a time. Its THREADS first
// decode the block's weights and copy its inputs into workgroup memory, each once. Then, by MATH:
//   0  each thread multiplies ROWS rows by TOKENS tokens in registers; neighbours take neighbouring rows
//   1  likewise in packed half precision, with each step's sum added in single precision
//   2  four subgroups each multiply a quarter of the block on the matrix units, SIDE by SIDE
// Real activations can pass the range of half precision, and a clamp would make them wrong. So with
// MATH above 0 each line's largest magnitude is noted, and a sum that may have overflowed is done again.
// Workgroups: x over tokens, y over rows.

#if MATH > 0
enable f16;
#endif
#if MATH == 2
enable wgpu_cooperative_matrix;
#endif

#include "common/product.wgsl"

#set step_groups = 32 // GROUP
#set scalar = "f16" if MATH > 0 else "f32"
#for name, count in [["weights", BLOCK_ROWS], ["inputs", BLOCK_TOKENS]]
#if MATH == 2
var<workgroup> ${name}: array<f16, ${count * 40}>; // [row or token, col]; the padding spreads banks

fn put_${name}(line: u32, quad: u32, values: vec4<f32>) {
#for i in range(4)
    ${name}[line * 40u + quad * 4u + ${i}u] = f16(values[${i}]);
#endfor
}
#else
var<workgroup> ${name}: array<vec4<${scalar}>, ${8 * (count + 1)}>; // [quad, row or token]; the odd stride spreads banks

fn put_${name}(line: u32, quad: u32, values: vec4<f32>) {
    ${name}[quad * ${count + 1}u + line] = vec4<${scalar}>(values);
}
#endif
#endfor

#set weight_loads = range(0, BLOCK_ROWS * step_groups, THREADS)
#set input_loads = range(0, BLOCK_TOKENS * 8, THREADS)
#if MATH > 0
#for name, count, loads in [["weight", BLOCK_ROWS, weight_loads], ["input", BLOCK_TOKENS, input_loads]]
var<workgroup> largest_${name}s: array<atomic<u32>, ${count}>; // [row or token]; positive floats order as their bits
#for first in loads
var<private> largest_${name}${first} = 0.0;
#endfor
#endfor

fn largest(so_far: f32, values: vec4<f32>) -> f32 {
    return max(max(max(so_far, abs(values.x)), abs(values.y)), max(abs(values.z), abs(values.w)));
}

// Each of a thread's loads is from the same row or token in every step.
fn gather_largest(thread: u32) {
#for name, count in [["weight", BLOCK_ROWS], ["input", BLOCK_TOKENS]]
    for (var line = thread; line < ${count}u; line += ${THREADS}u) {
        atomicStore(&largest_${name}s[line], 0u);
    }
#endfor
    workgroupBarrier();
#for name, count, loads, each in [["weight", BLOCK_ROWS, weight_loads, step_groups], ["input", BLOCK_TOKENS, input_loads, 8]]
#for first in loads
    if ${first}u + thread < ${count * each}u {
        atomicMax(&largest_${name}s[(${first}u + thread) / ${each}u], bitcast<u32>(largest_${name}${first}));
    }
#endfor
#endfor
    workgroupBarrier();
}

const HALF_LIMIT = 60000.0;

fn fits_half(token: u32, row: u32) -> bool {
    let weight = bitcast<f32>(atomicLoad(&largest_weights[row]));
    let input = bitcast<f32>(atomicLoad(&largest_inputs[token]));
#if MATH == 1
    // Sixteen products are summed in half precision too.
    return max(max(weight, input), 16.0 * weight * input) <= HALF_LIMIT;
#else
    return max(weight, input) <= HALF_LIMIT;
#endif
}

fn redo_in_single_precision(first_token: u32, first_row: u32, thread: u32) {
    for (var i = thread; i < ${BLOCK_TOKENS * BLOCK_ROWS}u; i += ${THREADS}u) {
        let token = first_token + i / ${BLOCK_ROWS}u;
        let row = first_row + i % ${BLOCK_ROWS}u;
        if token >= p.tokens || row >= row_limit || fits_half(i / ${BLOCK_ROWS}u, i % ${BLOCK_ROWS}u) {
            continue;
        }
        var sum = 0.0;
        for (var at = 0u; at * ${GROUP}u < cols(); at++) {
            let group = load_group(row, at);
#for q in range(GROUP // 4)
            sum = add_products(sum, group_quad(group, ${q}u) * group.scale, input_quad(token, at * ${GROUP // 4}u + ${q}u));
#endfor
        }
        store(token, row, sum);
    }
}
#else
fn fits_half(token: u32, row: u32) -> bool {
    return true;
}
#endif

// `token` and `row` count from the block's first.
fn store_if_sound(first_token: u32, first_row: u32, token: u32, row: u32, sum: f32) {
    if fits_half(token, row) {
        store(first_token + token, first_row + row, sum);
    }
}

// Past the edge it repeats the last row or token; past the last column, weights are zero.
fn load_step(step: u32, first_row: u32, first_token: u32, thread: u32) {
    let last_group = (cols() - 1u) / ${GROUP}u;
#for first in weight_loads
    if ${first}u + thread < ${BLOCK_ROWS * step_groups}u {
        let row = (${first}u + thread) / ${step_groups}u;
        let place = thread % ${step_groups}u;
        let wanted = step * ${step_groups}u + place;
        let group = load_group(min(first_row + row, row_limit - 1u), min(wanted, last_group));
        let scale = select(0.0, group.scale, wanted <= last_group);
#for q in range(GROUP // 4)
        let values${q} = group_quad(group, ${q}u) * scale;
        put_weights(row, place * ${GROUP // 4}u + ${q}u, values${q});
#if MATH > 0
        largest_weight${first} = largest(largest_weight${first}, values${q});
#endif
#endfor
    }
#endfor
    let quad = min(step * 8u + thread % 8u, (cols() - 1u) / 4u);
#for first in input_loads
    if ${first}u + thread < ${BLOCK_TOKENS * 8}u {
        let token = (${first}u + thread) / 8u;
        let values = input_quad(min(first_token + token, p.tokens - 1u), quad);
        put_inputs(token, thread % 8u, values);
#if MATH > 0
        largest_input${first} = largest(largest_input${first}, values);
#endif
    }
#endfor
    workgroupBarrier();
}

#if MATH < 2
#set row_threads = BLOCK_ROWS // ROWS
#set token_threads = BLOCK_TOKENS // TOKENS
@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    tile = p.tile;
    prepare_decoder(thread);
    let own_rows = enter(workgroup);
    row_limit = own_rows.y;
    let first_row = own_rows.x + workgroup.y * ${BLOCK_ROWS}u;
    let first_token = workgroup.x * ${BLOCK_TOKENS}u;
    let own_row = thread % ${row_threads}u;
    let own_token = thread / ${row_threads}u;
#for t in range(TOKENS)
#for r in range(ROWS)
    var sum${t}_${r} = 0.0;
#endfor
#endfor

    for (var step = 0u; step * 32u < cols(); step++) {
        load_step(step, first_row, first_token, thread);
#for t in range(TOKENS) if MATH == 1
#for r in range(ROWS)
        var pair${t}_${r} = vec2<f16>(0.0);
#endfor
#endfor
        for (var quad = 0u; quad < 8u; quad++) {
#for r in range(ROWS)
            let w${r} = weights[quad * ${BLOCK_ROWS + 1}u + own_row + ${r * row_threads}u];
#endfor
#for t in range(TOKENS)
            let x${t} = inputs[quad * ${BLOCK_TOKENS + 1}u + own_token + ${t * token_threads}u];
#for r in range(ROWS)
#if MATH == 1
            pair${t}_${r} = fma(w${r}.zw, x${t}.zw, fma(w${r}.xy, x${t}.xy, pair${t}_${r}));
#else
            sum${t}_${r} = add_products(sum${t}_${r}, w${r}, x${t});
#endif
#endfor
#endfor
        }
#for t in range(TOKENS) if MATH == 1
#for r in range(ROWS)
        sum${t}_${r} += f32(pair${t}_${r}.x) + f32(pair${t}_${r}.y);
#endfor
#endfor
        workgroupBarrier();
    }

#if MATH == 1
    gather_largest(thread);
#endif
#for t in range(TOKENS)
#for r in range(ROWS)
    store_if_sound(first_token, first_row, own_token + ${t * token_threads}u, own_row + ${r * row_threads}u, sum${t}_${r});
#endfor
#endfor
#if MATH == 1
    redo_in_single_precision(first_token, first_row, thread);
#endif
}
#else
#set matrix = "coop_mat" ~ SIDE ~ "x" ~ SIDE
#set rows = BLOCK_ROWS // 2 // SIDE
#set tokens = BLOCK_TOKENS // 2 // SIDE
var<workgroup> results: array<f32, ${4 * SIDE * SIDE}>; // [subgroup, token, row]

// THREADS is four of the largest subgroups. If they are smaller, the spare ones repeat the first four.
@compute @workgroup_size(${THREADS})
fn main(
    @builtin(workgroup_id) workgroup: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    tile = p.tile;
    prepare_decoder(thread);
    let own_rows = enter(workgroup);
    row_limit = own_rows.y;
    let first_row = own_rows.x + workgroup.y * ${BLOCK_ROWS}u;
    let first_token = workgroup.x * ${BLOCK_TOKENS}u;
    let own_row = subgroup % 2u * ${BLOCK_ROWS // 2}u;
    let own_token = subgroup / 2u % 2u * ${BLOCK_TOKENS // 2}u;
#for t in range(tokens)
#for r in range(rows)
    var sum${t}_${r} = ${matrix}<f32, C>();
#endfor
#endfor

    for (var step = 0u; step * 32u < cols(); step++) {
        load_step(step, first_row, first_token, thread);
#for col in range(0, 32, SIDE)
        {
#for r in range(rows)
            let w${r} = coopLoad<${matrix}<f16, B>>(&weights[(own_row + ${r * SIDE}u) * 40u + ${col}u], 40u);
#endfor
#for t in range(tokens)
            let x${t} = coopLoadT<${matrix}<f16, A>>(&inputs[(own_token + ${t * SIDE}u) * 40u + ${col}u], 40u);
#for r in range(rows)
            sum${t}_${r} = coopMultiplyAdd(x${t}, w${r}, sum${t}_${r});
#endfor
#endfor
        }
#endfor
        workgroupBarrier();
    }

    gather_largest(thread);
#for t in range(tokens)
#for r in range(rows)
    coopStoreT(sum${t}_${r}, &results[subgroup % 4u * ${SIDE * SIDE}u], ${SIDE}u);
    workgroupBarrier();
    for (var i = thread; i < ${4 * SIDE * SIDE}u; i += ${THREADS}u) {
        let quarter = i / ${SIDE * SIDE}u;
        let token = quarter / 2u * ${BLOCK_TOKENS // 2}u + ${t * SIDE}u + i / ${SIDE}u % ${SIDE}u;
        let row = quarter % 2u * ${BLOCK_ROWS // 2}u + ${r * SIDE}u + i % ${SIDE}u;
        store_if_sound(first_token, first_row, token, row, results[i]);
    }
    workgroupBarrier();
#endfor
#endfor
    redo_in_single_precision(first_token, first_row, thread);
}
#endif
