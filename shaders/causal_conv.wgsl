// Causal depthwise convolution over TAPS tokens, DILATION apart, then SiLU. The last tap is the current token.
// A thread walks one channel along one chain. Workgroups: x over channels, y over chains.

struct Parameters {
    chains_at: u32,
    first_unit: u32,
    units: u32,
    unit_words: u32,
    history_at: u32, // within a unit: the latest inputs, [age, channel], oldest first
    channels: u32,
    weight_at: u32,  // [channel, tap]
}

#set past = (TAPS - 1) * DILATION
@group(0) @binding(0) var<uniform> p: Parameters;
#include "common/chains.wgsl"
#include "common/activations.wgsl"
@group(0) @binding(2) var<storage, read> x: array<f32>; // [row, channel]
@group(0) @binding(3) var<storage, read> vectors: array<f32>;
@group(0) @binding(4) var<storage, read_write> state: array<f32>;
@group(0) @binding(5) var<storage, read_write> y: array<f32>; // [row, channel]

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) at: vec3<u32>) {
    let chain = chain_at(at.y);
    let channel = at.x;
    if chain.unit >= p.units || channel >= p.channels {
        return;
    }
    let history = chain.unit * p.unit_words + p.history_at + channel;
#for tap in range(TAPS)
    let weight${tap} = vectors[p.weight_at + channel * ${TAPS}u + ${tap}u];
#endfor
#for age in range(past)
    var input${age} = select(state[history + ${age}u * p.channels], 0.0, chain.fresh);
#endfor
    for (var i = 0u; i < chain.length; i++) {
        let place = tables[chain.rows_at + i] * p.channels + channel;
        let input${past} = x[place];
        var sum = 0.0;
#for tap in range(TAPS)
        sum = fma(weight${tap}, input${tap * DILATION}, sum);
#endfor
        y[place] = silu(sum);
#for age in range(past)
        input${age} = input${age + 1};
#endfor
    }
    if chain.commit {
#for age in range(past)
        state[history + ${age}u * p.channels] = input${age};
#endfor
    }
}
