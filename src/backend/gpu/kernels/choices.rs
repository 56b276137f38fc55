//! Which methods suit which class of adapter, and the default among them.
//!
//! A software adapter rewards the opposite of what a GPU does, so the two have separate lists.

use super::method::{Lookup, Method, longest_group};
use crate::{backend::gpu::capabilities::Capabilities, quant::Format};

/// Each class covers the row counts above the one before it; the last covers all the rest.
pub const TOKEN_CLASSES: [u32; 7] = [1, 2, 4, 8, 16, 32, 64];

pub fn token_class(tokens: u32) -> u32 {
    tokens.next_power_of_two().min(64)
}

/// The default first. Half precision is never a default: it is for a tuning run to earn its place.
pub fn candidates(capabilities: &Capabilities, format: Format, tokens: u32) -> Vec<Method> {
    let list = if capabilities.is_software() { for_software } else { for_gpus };
    list(capabilities, format, token_class(tokens))
}

/// Each method of any class, once.
pub fn all_candidates(capabilities: &Capabilities, format: Format) -> Vec<Method> {
    let mut methods = Vec::new();
    for method in TOKEN_CLASSES.into_iter().flat_map(|tokens| candidates(capabilities, format, tokens)) {
        if !methods.contains(&method) {
            methods.push(method);
        }
    }
    methods
}

/// A CPU's vector lanes want a row each: then inputs are broadcast and nothing is reduced.
fn for_software(capabilities: &Capabilities, format: Format, tokens: u32) -> Vec<Method> {
    let shuffles = capabilities.subgroups && capabilities.subgroup_sizes.0 >= 8;
    let lookups: &[_] = match (format.has_table(), shuffles) {
        (true, true) => &[Lookup::Shuffles, Lookup::Selects],
        (true, false) => &[Lookup::Selects],
        _ => &[Lookup::Table],
    };
    let shapes: &[_] = match tokens {
        1 => &[(8, 1), (4, 1)],
        2..=8 => &[(4, tokens), (2, tokens)],
        // Four times the weights make four times the code.
        _ if longest_group(format) == 32 => &[(4, 8), (2, 16)],
        _ => &[(4, 16), (4, 8)],
    };
    let with = |&lookup| {
        shapes.iter().map(move |&(rows, tokens)| Method::Vector {
            lanes: 1,
            rows,
            tokens,
            lookup,
            subgroups: lookup == Lookup::Shuffles,
            short_groups: false,
        })
    };
    lookups.iter().flat_map(with).collect()
}

fn for_gpus(capabilities: &Capabilities, format: Format, tokens: u32) -> Vec<Method> {
    let subgroups = capabilities.subgroups;
    // A block's group cannot be loaded in parts.
    let has_short_groups = format.bits() < 16 && !matches!(format, Format::Block(_));
    // From four tokens on, loading their inputs costs more than decoding the weights.
    let vector = |lanes, rows, tokens, lookup| Method::Vector {
        lanes,
        rows,
        tokens,
        lookup,
        subgroups,
        short_groups: has_short_groups && tokens >= 4,
    };
    let tiled = |block_rows, block_tokens, rows, tokens| Method::Tiled {
        block_rows,
        block_tokens,
        rows,
        tokens,
        half: false,
    };
    let mut methods = match tokens {
        1 => vec![
            vector(32, 4, 1, Lookup::Table),
            vector(32, 2, 1, Lookup::Table),
            vector(16, 4, 1, Lookup::Table),
            vector(64, 8, 1, Lookup::Table),
        ],
        2..=8 => vec![vector(32, 4, tokens, Lookup::Table), vector(16, 2, tokens, Lookup::Table)],
        16 => vec![tiled(64, 16, 4, 4), tiled(32, 16, 2, 4), vector(32, 4, 8, Lookup::Table)],
        32 => vec![tiled(64, 32, 4, 4), tiled(128, 32, 8, 4), tiled(64, 16, 4, 4)],
        _ => vec![tiled(64, 64, 4, 8), tiled(128, 64, 8, 8), tiled(64, 32, 4, 4)],
    };
    if let Method::Vector { lanes, rows, tokens, lookup, short_groups, .. } = methods[0]
        && has_short_groups
    {
        methods.push(Method::Vector { lanes, rows, tokens, lookup, subgroups, short_groups: !short_groups });
    }
    if tokens == 1 && matches!(format, Format::Nf4 | Format::Nf4Nested) {
        methods.push(vector(32, 4, 1, Lookup::Pairs));
    }
    if let (Method::Tiled { block_rows, block_tokens, rows, tokens, .. }, true) =
        (methods[0], capabilities.half)
    {
        methods.push(Method::Tiled { block_rows, block_tokens, rows, tokens, half: true });
    }
    if tokens >= 16 && capabilities.matrix_side.is_some() {
        methods.push(Method::Cooperative { block_rows: 64, block_tokens: tokens.max(32) });
        methods.extend((tokens == 64).then_some(Method::Cooperative { block_rows: 128, block_tokens: 64 }));
    }
    methods
}
