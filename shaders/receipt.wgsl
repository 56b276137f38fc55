// The last dispatch of a compute pass: one thread writes the pass's number into the log of receipts.

struct Parameters {
    number: u32,
    entry: u32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read_write> receipts: array<u32>;

@compute @workgroup_size(1)
fn main() {
    receipts[p.entry] = p.number;
}
