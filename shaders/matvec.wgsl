// A tile times one token's vector, or a few: see common/product.wgsl for the sum and the shapes.
//
// A team of LANES threads takes ROWS weight rows and TOKENS tokens. Its lanes take turns along the
// rows, a group each, so their loads are adjacent; each weight is decoded once for all the tokens.
// With GROUP_WORDS under 4, a quantized group is only eight weights. Neighbours' inputs then lie
// 32 bytes apart, not 64 or 128, and a load touches up to a quarter as many cache lines.
// Workgroups: x over tokens, y over rows. With ROUTED: x over routes, and z over a matrix's tiles.

#include "common/product.wgsl"
#include "common/reduce.wgsl"

fn run(workgroup: vec3<u32>, thread: u32) {
    let block_row = (workgroup.y * ${THREADS // LANES}u + thread / ${LANES}u) * ${ROWS}u;
#if ROUTED
    let route = p.first_route + workgroup.x;
    let expert = choices[p.choices_at + 2u * route];
    let entry = p.directory_at + (expert * p.tiles_each + workgroup.z) * 20u;
    let end_row = directory[entry + 17u];
    if directory[entry + 18u] != p.slab || workgroup.y * ${THREADS // LANES * ROWS}u >= end_row {
        return;
    }
    tile = Tile(
#for field in range(16)
        ${"bitcast<f32>" if field == 10 else ""}(directory[entry + ${field}u]),
#endfor
    );
    let row = block_row;
    let token = p.first_input + route / p.routes_per_input;
    let last_token = token;
#else
    tile = p.tile;
    let own_rows = enter(workgroup);
    row_limit = own_rows.y;
    let end_row = own_rows.y;
    let row = own_rows.x + block_row;
    let token = workgroup.x * ${TOKENS}u;
    let last_token = p.tokens - 1u;
#endif
    prepare_decoder(thread);
    let lane = thread % ${LANES}u;
    // Past the edge, a thread repeats the last row or token and stores nothing.
#for r in range(ROWS)
    let row${r} = min(row + ${r}u, end_row - 1u);
#endfor
#for t in range(TOKENS)
    let token${t} = min(token + ${t}u, last_token);
#for r in range(ROWS)
    var sum${t}_${r} = 0.0;
#endfor
#endfor

    let group_count = (cols() + ${GROUP - 1}u) / ${GROUP}u;
    for (var group = lane; group < group_count; group += ${LANES}u) {
#for r in range(ROWS)
        let group${r} = load_group(row${r}, group);
#endfor
#if TOKENS == 1 and LANES > 1
        // For one token a GPU gains by scaling a group's sum, not its weights. A CPU gains little,
        // and without this its sums are the same bits for any number of tokens.
#for r in range(ROWS)
        var part${r} = 0.0;
#endfor
#for q in range(GROUP // 4)
        let input${q} = input_quad(token0, group * ${GROUP // 4}u + ${q}u);
#for r in range(ROWS)
        part${r} = add_products(part${r}, group_quad(group${r}, ${q}u), input${q});
#endfor
#endfor
#for r in range(ROWS)
        sum0_${r} = fma(part${r}, group${r}.scale, sum0_${r});
#endfor
#else
#for q in range(GROUP // 4)
        {
#for r in range(ROWS)
            let weights${r} = group_quad(group${r}, ${q}u) * group${r}.scale;
#endfor
#for t in range(TOKENS)
            let input${t} = input_quad(token${t}, group * ${GROUP // 4}u + ${q}u);
#for r in range(ROWS)
            sum${t}_${r} = add_products(sum${t}_${r}, weights${r}, input${t});
#endfor
#endfor
        }
#endfor
#endif
    }

#for t in range(TOKENS)
#for r in range(ROWS)
    let total${t}_${r} = team_sum(sum${t}_${r}, thread);
#endfor
#endfor
    if lane == 0u {
#for t in range(TOKENS)
#for r in range(ROWS)
#if ROUTED
        if row + ${r}u < end_row {
            let column = directory[entry + 16u] + row + ${r}u;
            var value = total0_${r};
            if p.bias_at != NO_BIAS {
                value += vectors[p.bias_at + expert * p.y_width + column];
            }
            combine_into(route * p.y_width + column, value);
        }
#else
        store(token + ${t}u, row + ${r}u, total${t}_${r});
#endif
#endfor
#endfor
    }
}
