//! Finds each expert's factors, however the adapter and the base store their experts.

use super::factors::{Factors, FactorsByModule, Loaded, expect_shape, key, misfit, rows_of};
use crate::{
    error::Result,
    program::{Combine, Op, Routed, Weight},
};

/// Takes those of the `place`th of each expert's matrices, of which `first` is the first expert's.
pub fn take(
    all: &mut FactorsByModule,
    routed: &Routed,
    place: usize,
    first: &Weight,
) -> Result<Option<Vec<Factors>>> {
    let name = key(&first.name);
    let module = name.find("experts.").map_or("", |start| &name[..start + "experts".len()]);
    let is_down = place + 1 == routed.matrices_each();
    let fused = format!("{module}.{}", if is_down { "down_proj" } else { "gate_up_proj" });
    // The gate leaves them to the up projection too.
    let is_gate = place == 0 && routed.matrices_each() == 3;
    if let Some(factors) = if is_gate { all.get(&fused).cloned() } else { all.remove(&fused) } {
        return unstack(&factors, routed, place, first).map(Some);
    }
    let names: &[_] = match place {
        _ if routed.matrices_each() != 3 => &[],
        0 => &["gate_proj", "w1"],
        1 => &["up_proj", "w3"],
        _ => &["down_proj", "w2"],
    };
    let of_expert = |expert| names.iter().find_map(|name| all.remove(&format!("{module}.{expert}.{name}")));
    let found = Vec::from_iter((0..routed.router.count).filter_map(of_expert));
    let Some(sample) = found.first() else { return Ok(None) };
    let is_alike = |factors: &Factors| {
        (factors.rank, factors.scale) == (sample.rank, sample.scale) && factors.magnitudes.is_none()
    };
    if found.len() != routed.router.count as usize || !found.iter().all(is_alike) {
        return Err(sample.down.fault(
            "adapts experts, but Sluice implements that only for all of a layer's alike, without DoRA; merge the adapter with PEFT",
        ));
    }
    Ok(Some(found))
}

/// `down` holds one expert after another, but `up` one rank after another.
fn unstack(factors: &Factors, routed: &Routed, place: usize, first: &Weight) -> Result<Vec<Factors>> {
    let (count, rank, rows) = (routed.router.count, factors.rank, first.row_count());
    let is_half = place < 2 && routed.matrices_each() == 3;
    let all_ranks = count.checked_mul(rank).ok_or_else(|| misfit(&factors.down, "has an impossible rank"))?;
    expect_shape(&factors.down, [all_ranks, first.cols()])?;
    expect_shape(&factors.up, [if is_half { 2 * rows } else { rows }, all_ranks])?;
    let alternates =
        routed.ops.iter().any(|op| matches!(op, Op::Linear { combine: Combine::ClampedGate, .. }));
    let stored_row = |row: u32| match is_half {
        true if alternates => 2 * row + place as u32,
        true => place as u32 * rows + row,
        false => row,
    };
    let up = Loaded::read(&factors.up)?;
    let of_expert = |expert: u32| Factors {
        down: rows_of(&factors.down, expert * rank..(expert + 1) * rank),
        up: up.pick([rows, rank], |row, col| [stored_row(row), col * count + expert]),
        ..factors.clone()
    };
    Ok((0..count).map(of_expert).collect())
}
