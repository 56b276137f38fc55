//! The ways to multiply a matrix: a template and its parameters.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    backend::gpu::{capabilities::Capabilities, variant::Variant},
    quant::{Format, ggml},
};

/// A row a thread is for CPUs, whose cores share small workgroups out more evenly.
fn vector_threads(lanes: u32) -> u32 {
    if lanes == 1 { 8 } else { lanes.max(64) }
}

/// The weights that a thread decodes at once, at most.
pub fn longest_group(format: Format) -> u32 {
    if let Format::Block(_) = format { ggml::GROUP as u32 } else { 128 / format.bits() }
}

/// Where a 4-bit decoder keeps its 16 values; see shaders/decode/lookup.wgsl.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Lookup {
    Table,
    Selects,
    Shuffles,
    Pairs,
}

/// The shaders' headers say what each parameter means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", tag = "template")]
pub enum Method {
    Vector { lanes: u32, rows: u32, tokens: u32, lookup: Lookup, subgroups: bool, short_groups: bool },
    Tiled { block_rows: u32, block_tokens: u32, rows: u32, tokens: u32, half: bool },
    Cooperative { block_rows: u32, block_tokens: u32 },
}

impl Method {
    /// The rows and tokens that one workgroup takes.
    pub fn block(self) -> (u32, u32) {
        match self {
            Self::Vector { lanes, rows, tokens, .. } => (vector_threads(lanes) / lanes * rows, tokens),
            Self::Tiled { block_rows, block_tokens, .. } | Self::Cooperative { block_rows, block_tokens } => {
                (block_rows, block_tokens)
            }
        }
    }

    /// Whether it rounds weights and inputs to half precision.
    pub fn is_half(self) -> bool {
        matches!(self, Self::Tiled { half: true, .. } | Self::Cooperative { .. })
    }

    pub fn variant(self, capabilities: &Capabilities, format: Format, cols: u32) -> Variant {
        let wide = cols.is_multiple_of(longest_group(format));
        let group = if wide { self.group(format) } else { 4 };
        let lookup = if let Self::Vector { lookup, .. } = self { lookup } else { Lookup::Table };
        let mut parameters =
            decoder(format, lookup, capabilities.is_software() && capabilities.long_integers);
        parameters.extend([
            ("WIDE", wide.into()),
            ("GROUP", group),
            ("GROUP_WORDS", group * format.bits() / 32),
        ]);
        let (block_rows, block_tokens) = self.block();
        let block = [("BLOCK_ROWS", block_rows), ("BLOCK_TOKENS", block_tokens)];
        match self {
            Self::Vector { lanes, rows, tokens, subgroups, .. } => {
                let subgroups = if subgroups { capabilities.sure_subgroup_size() } else { 0 };
                parameters.extend([("THREADS", vector_threads(lanes)), ("LANES", lanes)]);
                parameters.extend([("SUBGROUPS", subgroups), ("ROWS", rows), ("TOKENS", tokens)]);
                let baseline: &[_] = match lookup {
                    Lookup::Table | Lookup::Pairs => {
                        &[("SUBGROUPS", 0), ("LONG", 0), ("LOOKUP", Lookup::Table as u32)]
                    }
                    Lookup::Selects | Lookup::Shuffles => {
                        &[("SUBGROUPS", 0), ("LONG", 0), ("LOOKUP", Lookup::Selects as u32)]
                    }
                };
                Variant { shader: "matvec.wgsl", parameters, baseline }
            }
            Self::Tiled { rows, tokens, half, .. } => {
                let threads = block_rows / rows * (block_tokens / tokens);
                parameters.extend(block);
                parameters.extend([
                    ("MATH", half.into()),
                    ("THREADS", threads),
                    ("ROWS", rows),
                    ("TOKENS", tokens),
                ]);
                Variant { shader: "matmul.wgsl", parameters, baseline: &[("MATH", 0), ("LONG", 0)] }
            }
            Self::Cooperative { .. } => {
                let side = capabilities.matrix_side.unwrap_or(16);
                parameters.extend(block);
                parameters.extend([
                    ("MATH", 2),
                    ("THREADS", 4 * capabilities.subgroup_sizes.1),
                    ("SIDE", side),
                ]);
                // Only the baseline reads these: its threads stand 16 by 8.
                parameters.extend([("ROWS", block_rows / 16), ("TOKENS", block_tokens / 8)]);
                let baseline = &[("MATH", 0), ("LONG", 0), ("THREADS", 16 * 8)];
                Variant { shader: "matmul.wgsl", parameters, baseline }
            }
        }
    }

    /// For experts that the GPU chose itself.
    pub fn routed_variant(self, capabilities: &Capabilities, format: Format, cols: u32) -> Variant {
        self.variant(capabilities, format, cols).with("ROUTED")
    }

    /// The weights that a thread loads at once, where rows are whole loads.
    pub fn group(self, format: Format) -> u32 {
        let longest = longest_group(format);
        let is_short = matches!(self, Self::Vector { short_groups: true, .. });
        if is_short { longest.min(8) } else { longest }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&match *self {
            Self::Vector { lanes, rows, tokens, lookup, subgroups, short_groups } => {
                let lookup = ["", " selects", " shuffles", " pairs"][lookup as usize];
                let short = if short_groups { " short" } else { "" };
                let subgroups = if subgroups { " subgroups" } else { "" };
                format!("vector {rows}x{tokens} on {lanes}{short}{lookup}{subgroups}")
            }
            Self::Tiled { block_rows, block_tokens, rows, tokens, half } => {
                format!(
                    "tiled {block_rows}x{block_tokens} by {rows}x{tokens}{}",
                    if half { " f16" } else { "" }
                )
            }
            Self::Cooperative { block_rows, block_tokens } => {
                format!("cooperative {block_rows}x{block_tokens}")
            }
        })
    }
}

pub fn dequantizer(format: Format) -> Variant {
    Variant::new("dequantize.wgsl", &decoder(format, Lookup::Table, false))
}

/// The parameters of shaders/common/tile.wgsl.
fn decoder(format: Format, lookup: Lookup, long_loads: bool) -> Vec<(&'static str, u32)> {
    let mut parameters = vec![
        ("LOOKUP", if format.has_table() { lookup as u32 } else { 0 }),
        ("LONG", long_loads.into()),
        ("ROUTED", 0),
        ("GROUPED", 0),
    ];
    let file = match format {
        Format::F32 => 0,
        Format::F16 => 1,
        Format::Bf16 => 2,
        Format::Nf4 | Format::Nf4Nested => 3,
        Format::Int8 => 4,
        Format::Fp8 => 5,
        Format::Block(kind) => {
            parameters.extend([("TYPE", kind as u32), ("TABLE", kind.has_table().into())]);
            parameters.push(("BLOCK_BYTES", kind.bytes() as u32));
            parameters.push(("BLOCK_GROUPS", (kind.weights() / ggml::GROUP) as u32));
            return parameters;
        }
    };
    parameters.extend([("TYPE", 0), ("FORMAT", file), ("NESTED", (format == Format::Nf4Nested).into())]);
    parameters
}
