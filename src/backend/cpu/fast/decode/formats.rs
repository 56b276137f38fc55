//! Which decoder reads which format.

use super::{
    bitsandbytes::{FourBit, Int8},
    blocks::{self, Blocks},
    floats::{self, FloatDecoder, FloatRows},
    grids,
    rows::{Decoder, Place, Rows, ShortRows, Sink},
};
use crate::{
    backend::cpu::{
        fast::strip::{Form, STRIP},
        simd::Simd,
    },
    quant::{
        BlockType, Format, Tile,
        ggml::{FP4_VALUES, GROUP, IQ4_VALUES},
    },
};

fn shorts<'a, V: Simd>(v: V, tile: Tile<'a>, decoder: impl Decoder<V> + 'a) -> Box<dyn Rows + 'a> {
    Box::new(ShortRows { v, tile, decoder })
}

fn floats<'a, V: Simd, D: FloatDecoder + 'a>(v: V, tile: Tile<'a>) -> Box<dyn Rows + 'a> {
    Box::new(FloatRows::<V, D> { v, tile, decoder: std::marker::PhantomData })
}

pub fn rows_of<'a, V: Simd>(v: V, tile: Tile<'a>) -> Box<dyn Rows + 'a> {
    let header = tile.header;
    match tile.format {
        Format::F32 => floats::<V, floats::F32>(v, tile),
        Format::F16 => floats::<V, floats::F16>(v, tile),
        Format::Bf16 => floats::<V, floats::Bf16>(v, tile),
        Format::Fp8 if header.block_shift >= 4 => floats::<V, floats::Fp8>(v, tile),
        Format::Int8 if (header.cols as usize).is_multiple_of(GROUP) => shorts(v, tile, Int8(tile)),
        Format::Nf4 | Format::Nf4Nested => (FourBit::<V, 2>::new(v, tile)
            .map(|decoder| shorts(v, tile, decoder)))
        .or_else(|| FourBit::<V, 1>::new(v, tile).map(|decoder| shorts(v, tile, decoder)))
        .unwrap_or_else(|| floats::<V, floats::Plain>(v, tile)),
        Format::Block(kind) => block_rows(v, tile, kind),
        Format::Fp8 | Format::Int8 => floats::<V, floats::Plain>(v, tile),
    }
}

/// IQ4_XS has one for each of its scales.
#[inline(always)]
fn tables_of<V: Simd>(v: V, kind: BlockType) -> Vec<V::Ints> {
    let values = match kind {
        BlockType::Q4_0 => std::array::from_fn(|code| code as i8 - 8),
        BlockType::MXFP4 => FP4_VALUES,
        _ => IQ4_VALUES,
    };
    let scales = if kind == BlockType::IQ4_XS { -32..32 } else { 1..2 };
    let mut tables = Vec::with_capacity(scales.len());
    for scale in scales {
        tables.push(v.table(values.map(|value| i16::from(value) * scale)));
    }
    tables
}

/// Each type's decoder, and then its [`Form`]: the groups that share a scale, the minimums in a strip, and the
/// largest short.
macro_rules! block_decoders {
    ($($kind:ident: $decode:path, $span:literal, $minimums:literal, $largest:expr;)*) => {
        fn block_rows<'a, V: Simd>(v: V, tile: Tile<'a>, kind: BlockType) -> Box<dyn Rows + 'a> {
            let tables = v.enable(#[inline(always)] || tables_of(v, kind));
            let grid = kind.grid().map_or(&[][..], |grid| &grid.entries);
            match kind {
                BlockType::NVFP4 => floats::<V, floats::Nvfp4>(v, tile),
                $(BlockType::$kind => {
                    struct Own<V: Simd>(Vec<V::Ints>, &'static [[u8; 8]]);

                    impl<V: Simd> Decoder<V> for Own<V> {
                        const FORM: Form = Form::shorts($span, $minimums, $largest);
                        const STRIP_BYTES: usize = BlockType::$kind.bytes() * STRIP / BlockType::$kind.weights();

                        const IS_ONE_BLOCK: bool = BlockType::$kind.weights() == STRIP;

                        #[inline(always)]
                        fn strip(&self, v: V, bytes: &[u8], place: Place, sink: &mut impl Sink<V>) {
                            $decode(Blocks { v, kind: BlockType::$kind, bytes, place, tables: &self.0, grid: self.1 }, sink)
                        }
                    }
                    shorts(v, tile, Own::<V>(tables, grid))
                })*
            }
        }
    };
}

block_decoders! {
    Q4_0: blocks::small, 1, 0, 8;
    Q4_1: blocks::small, 1, 8, 15;
    Q5_0: blocks::small, 1, 0, 16;
    Q5_1: blocks::small, 1, 8, 31;
    Q8_0: blocks::small, 1, 0, 128;
    IQ4_NL: blocks::small, 1, 0, 127;
    MXFP4: blocks::small, 1, 0, 12;
    Q2_0: blocks::q2_0, 2, 0, 2;
    Q2_K: blocks::q2_k, 8, 16, 3 * 15;
    Q3_K: blocks::q3_k, 8, 0, 4 * 32;
    Q4_K: blocks::with_minimums, 8, 8, 15 * 63;
    Q5_K: blocks::with_minimums, 8, 8, 31 * 63;
    Q6_K: blocks::q6_k, 8, 0, 32 * 128;
    IQ4_XS: blocks::iq4_xs, 8, 0, 127 * 32;
    IQ2_XXS: grids::signed, 8, 0, 43 * 31;
    IQ2_XS: grids::signed, 8, 0, 43 * 31;
    IQ2_S: grids::signed, 8, 0, 43 * 31;
    IQ3_XXS: grids::signed, 8, 0, 62 * 31;
    IQ3_S: grids::signed, 8, 0, 15 * 31;
    IQ1_S: grids::ternary, 8, 0, 9 * 15;
    IQ1_M: grids::ternary, 8, 0, 9 * 15;
}
