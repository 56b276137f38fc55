// The entry point, which calls `run(workgroup, thread)`, and sums over each team of LANES consecutive
// threads, among THREADS. Both are powers of two. Every thread of the workgroup must call `team_sum`,
// and each gets its team's total.
//
// SUBGROUPS is how many threads are sure to share a subgroup; 0 uses none. More often do (Metal
// promises 4 and gives 32), so the real size decides, which the driver's compiler knows.

#set sure = [LANES, [SUBGROUPS, 1] | max] | min
#if SUBGROUPS
// How many of a team's threads share a subgroup.
var<private> shuffled: u32;

// naga's HLSL writer finds subgroup builtins only as plain arguments, not in a struct.
@compute @workgroup_size(${THREADS})
fn main(
    @builtin(workgroup_id) workgroup: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    shuffled = min(size, ${LANES}u);
    // Numbering threads by subgroup makes neighbours share one, however the driver lays them out.
    run(workgroup, subgroup * size + lane);
}
#else
const shuffled = 1u;

@compute @workgroup_size(${THREADS})
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    run(workgroup, thread);
}
#endif

#if sure < LANES
var<workgroup> partial_sums: array<f32, ${THREADS // sure}>;
#endif

fn team_sum(value: f32, thread: u32) -> f32 {
    var sum = value;
#for stride in [1, 2, 4, 8, 16, 32, 64] if SUBGROUPS and stride < LANES
#if stride < sure
    sum += subgroupShuffleXor(sum, ${stride}u);
#else
    if ${stride}u < shuffled {
        sum += subgroupShuffleXor(sum, ${stride}u);
    }
#endif
#endfor
#if sure < LANES
    if shuffled < ${LANES}u {
        if thread % shuffled == 0u {
            partial_sums[thread / shuffled] = sum;
        }
        workgroupBarrier();
        let parts = ${LANES}u / shuffled;
        sum = 0.0;
        for (var part = 0u; part < parts; part++) {
            sum += partial_sums[thread / ${LANES}u * parts + part];
        }
        workgroupBarrier();
    }
#endif
    return sum;
}
