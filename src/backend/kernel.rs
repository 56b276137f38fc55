//! The kernels that a back end runs: operations bound to buffers. Activations are rows of `f32`.

use super::{
    buffer::Buffer,
    tables::{CacheType, ChainTable, Entries, PAGE_TOKENS, RowTable},
};
use crate::{
    checkpoint::TileLayout,
    program::{AttentionShape, Combine, ConvolutionShape, DeltaShape, Gating, IndexShape, Mapping, Pairing},
    quant::{Format, TileHeader},
};

pub enum Kernel<'a> {
    Product(Product<'a>),
    Dequantize(Dequantize<'a>),
    RmsNorm(RmsNorm<'a>),
    LayerNorm(LayerNorm<'a>),
    Gelu(Gelu<'a>),
    Map(Map<'a>),
    Rotary(Rotary<'a>),
    CacheStore(CacheStore<'a>),
    Select(Select<'a>),
    Attention(Attention<'a>),
    Convolution(Convolution<'a>),
    DeltaNet(DeltaNet<'a>),
    MixRows(MixRows<'a>),
    Route(Route<'a>),
    RoutedProduct(RoutedProduct<'a>),
    Summarize(Summarize<'a>),
}

/// A place in a buffer of 32-bit words.
#[derive(Clone, Copy)]
pub struct Words<'a> {
    pub buffer: &'a Buffer,
    pub at: u32,
}

/// One of the buffers of a layer's cache, which holds these units: pages or recurrent states.
#[derive(Clone)]
pub struct Segment {
    pub buffer: Buffer,
    pub first_unit: u32,
    pub units: u32,
}

impl Segment {
    /// The first slot of its pages, and how many.
    pub fn slots(&self) -> [u32; 2] {
        [self.first_unit, self.units].map(|pages| pages * PAGE_TOKENS)
    }
}

/// A tile that is on the device.
#[derive(Clone, Copy)]
pub struct DeviceTile<'a> {
    pub buffer: &'a Buffer,
    pub offset: u64,
    pub layout: &'a TileLayout,
}

/// Multiplies each token's row by a tile, which fills its own columns of the output.
pub struct Product<'a> {
    pub tile: DeviceTile<'a>,
    pub input: &'a Buffer,
    pub tokens: u32,
    /// Each token's sums must be the same bits as if it came alone.
    pub is_token_by_token: bool,
    pub output: &'a Buffer,
    /// The whole matrix's rows.
    pub output_width: u32,
    pub bias: Option<Words<'a>>,
    pub combine: Combine,
    /// A token has so many inputs, each for its own equal run of the matrix's rows.
    pub groups: u32,
}

impl<'a> Product<'a> {
    /// With no bias, in place of what the output held.
    pub fn plain(
        tile: DeviceTile<'a>,
        input: &'a Buffer,
        tokens: u32,
        output: &'a Buffer,
        output_width: u32,
    ) -> Self {
        Self {
            tile,
            input,
            tokens,
            is_token_by_token: false,
            output,
            output_width,
            bias: None,
            combine: Combine::Replace,
            groups: 1,
        }
    }

    pub fn group_rows(&self) -> u32 {
        self.output_width / self.groups
    }

    /// Those that the tile has rows of.
    pub fn touched_groups(&self) -> std::ops::Range<u32> {
        let rows = &self.tile.layout.rows;
        rows.start / self.group_rows()..rows.end.div_ceil(self.group_rows())
    }
}

/// Expands a tile of at most 65,535 rows at the start of the output.
pub struct Dequantize<'a> {
    pub tile: DeviceTile<'a>,
    pub output: &'a Buffer,
}

pub struct RmsNorm<'a> {
    pub input: &'a Buffer,
    /// From one group of the input to the next.
    pub input_stride: u32,
    pub output: &'a Buffer,
    pub weight: Option<Words<'a>>,
    pub weight_per_group: bool,
    pub rows: u32,
    pub groups: u32,
    pub width: u32,
    pub epsilon: f32,
    pub combine: Combine,
}

pub struct LayerNorm<'a> {
    pub input: &'a Buffer,
    pub output: &'a Buffer,
    pub weight: Words<'a>,
    /// In the weight's buffer.
    pub bias_at: u32,
    pub rows: u32,
    pub width: u32,
    pub epsilon: f32,
}

/// In place.
pub struct Gelu<'a> {
    pub values: &'a Buffer,
    pub rows: u32,
    pub width: u32,
    pub is_exact: bool,
}

pub struct Map<'a> {
    pub mapping: Mapping,
    /// `None` reads the output.
    pub input: Option<Words<'a>>,
    /// 0 gives every row the same.
    pub input_width: u32,
    pub output: &'a Buffer,
    pub output_width: u32,
    pub rows: u32,
}

/// In place.
pub struct Rotary<'a> {
    pub queries: &'a Buffer,
    pub keys: Option<&'a Buffer>,
    /// For each row and pair.
    pub cos_sin: Words<'a>,
    pub rows: u32,
    pub query_heads: u32,
    pub key_heads: u32,
    pub head_width: u32,
    pub pairs: u32,
    pub pairing: Pairing,
}

impl<'a> Rotary<'a> {
    /// Each buffer, with its heads.
    pub fn turned(&self) -> impl Iterator<Item = (&'a Buffer, u32)> {
        [(self.queries, self.query_heads)].into_iter().chain(self.keys.zip(Some(self.key_heads)))
    }

    /// From a pair's first value to the next pair's, and to its own second.
    pub fn strides(&self) -> [u32; 2] {
        match self.pairing {
            Pairing::Halves => [1, self.pairs],
            Pairing::Adjacent => [2, 1],
        }
    }
}

/// A layer's KV cache, and where a chunk's rows lie in it.
#[derive(Clone, Copy)]
pub struct PagedCache<'a> {
    pub shape: AttentionShape,
    pub cache_type: CacheType,
    pub tables: &'a Buffer,
    pub rows: &'a RowTable,
    pub segments: &'a [Segment],
}

/// Writes each row's key and value into its slot.
pub struct CacheStore<'a> {
    pub cache: PagedCache<'a>,
    pub entries: Entries,
    pub keys: &'a Buffer,
    pub values: Option<&'a Buffer>,
}

/// For each row and group of keys, a word that is 0 if the row passes the group over.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub buffer: &'a Buffer,
    /// From one row to the next.
    pub stride: u32,
}

impl<'a> Selection<'a> {
    /// `None` while every group is chosen.
    pub fn of(cache: &PagedCache, buffer: &'a Buffer) -> Option<Self> {
        let index = cache.shape.index?;
        let groups = cache.rows.keys_end / index.group;
        (groups > index.chosen_groups).then_some(Self { buffer, stride: groups + 1 })
    }
}

/// Fills the selection, up to each row's own group. Of equal scores the first wins.
#[derive(Clone, Copy)]
pub struct Select<'a> {
    pub cache: PagedCache<'a>,
    pub index: IndexShape,
    pub queries: &'a Buffer,
    pub epsilon: f32,
    pub selection: Selection<'a>,
}

pub struct Attention<'a> {
    pub cache: PagedCache<'a>,
    pub queries: &'a Buffer,
    /// For each head, a query and then a gate, whose sigmoid multiplies the output.
    pub gates: Option<&'a Buffer>,
    /// For each head.
    pub sinks: Option<Words<'a>>,
    pub scale: f32,
    pub selection: Option<Selection<'a>>,
    /// Of at least [`Attention::scratch_bytes`].
    pub scratch: &'a Buffer,
    pub output: &'a Buffer,
}

impl Attention<'_> {
    /// A few rows may have their keys split, into at most this many parts in all.
    pub fn split_rows(shape: &AttentionShape) -> u32 {
        // Many heads fill a card by themselves, and would make the scratch large.
        ((4 << 20) / Self::partial_bytes(shape)).clamp(32, 128) as u32
    }

    pub fn scratch_bytes(shape: &AttentionShape, rows: u32) -> u64 {
        u64::from(rows.max(Self::split_rows(shape))) * Self::partial_bytes(shape)
    }

    fn partial_bytes(shape: &AttentionShape) -> u64 {
        u64::from(shape.heads) * u64::from(shape.value_width() + 4) * 4
    }
}

/// A causal convolution along each chain, then SiLU. A state holds the past inputs as `[age, channel]`, the
/// oldest first.
pub struct Convolution<'a> {
    pub shape: ConvolutionShape,
    pub tables: &'a Buffer,
    pub chains: &'a ChainTable,
    pub state: &'a [Segment],
    pub input: &'a Buffer,
    pub output: &'a Buffer,
    pub taps: Words<'a>,
}

/// A causal convolution from `input` into `convolved`, then the gated delta rule, along each chain.
pub struct DeltaNet<'a> {
    pub shape: DeltaShape,
    pub tables: &'a Buffer,
    pub chains: &'a ChainTable,
    pub state: &'a [Segment],
    pub input: &'a Buffer,
    pub convolved: &'a Buffer,
    pub decay: &'a Buffer,
    pub strength: &'a Buffer,
    pub output: &'a Buffer,
    pub vectors: &'a Buffer,
    pub taps_at: u32,
    pub decay_rate_at: u32,
    pub decay_bias_at: u32,
}

/// For each `i` below `rows`. The table holds a row and a weight for each route, or else gates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mix {
    /// `output[first + i] = input[row of route i]`
    Gather,
    /// `output[row of route i] += weight of route i * input[first + i]`; no row comes twice.
    Scatter,
    /// `output[first + i] += sigmoid(gate i) * input[first + i]`
    Gated,
    /// `output[first + i] += weight of route r * input[r]`, for the `i`th run of so many routes, in order.
    Sum { chosen: u32 },
}

/// Moves rows to and from experts.
pub struct MixRows<'a> {
    pub mix: Mix,
    pub table: Words<'a>,
    pub input: &'a Buffer,
    pub output: &'a Buffer,
    pub first: u32,
    pub rows: u32,
    pub width: u32,
}

/// An expert that a row chose.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Choice {
    pub expert: u32,
    /// NaN if any of the row's scores is not finite.
    pub weight: f32,
}

/// Writes each row's best experts as [`Choice`]s, in the order of their numbers. Of equal scores the
/// first wins.
pub struct Route<'a> {
    pub scores: &'a Buffer,
    pub choices: Words<'a>,
    pub rows: u32,
    pub experts: u32,
    pub chosen: u32,
    pub gating: Gating,
    pub vectors: &'a Buffer,
    pub choice_bias_at: Option<u32>,
    pub factors_at: Option<u32>,
}

/// Where one tile of an expert's matrix lies, as shaders/common/product.wgsl reads it.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct ExpertTile {
    pub header: TileHeader,
    /// Among the matrix's rows.
    pub first_row: u32,
    /// 0 where a matrix has fewer tiles than others.
    pub rows: u32,
    pub slab: u32,
    pub bytes: u32,
}

/// The same matrix of all of a layer's experts.
pub struct ExpertMatrices {
    pub format: Format,
    pub rows: u32,
    pub cols: u32,
    pub slabs: Vec<Buffer>,
    /// The directory has so many [`ExpertTile`]s for each expert, from this word on.
    pub tiles_each: u32,
    pub directory_at: u32,
    pub most_tile_rows: u32,
}

/// For each route `r`, multiplies row `first_input + r / routes_per_input` by the chosen expert's
/// matrix, into row `r` of the output.
pub struct RoutedProduct<'a> {
    pub matrices: &'a ExpertMatrices,
    pub directory: &'a Buffer,
    pub choices: Words<'a>,
    pub routes: u32,
    pub input: &'a Buffer,
    pub first_input: u32,
    pub routes_per_input: u32,
    pub output: &'a Buffer,
    /// One expert's after another's.
    pub bias: Option<Words<'a>>,
    pub combine: Combine,
}

/// What greedy decoding needs of a row of logits.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Summary {
    /// The first of the most probable tokens.
    pub best: u32,
    pub best_logit: f32,
    /// The sum of exp(logit - best_logit).
    pub total: f32,
    pub non_finite: u32,
}

impl Summary {
    pub fn logprob(&self, logit: f32) -> f32 {
        logit - self.best_logit - self.total.ln()
    }
}

/// How many a row leaves.
pub const CANDIDATES: usize = 256;

/// The best of every 256th token. In a tiny vocabulary, some are no token.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Candidate {
    pub token: u32,
    pub logit: f32,
}

/// Reduces each row of logits to a [`Summary`] and its [`Candidate`]s, so that few need to be read.
pub struct Summarize<'a> {
    pub logits: &'a Buffer,
    pub rows: u32,
    pub width: u32,
    pub summaries: &'a Buffer,
    pub candidates: &'a Buffer,
}
