//! NF4, FP4 and LLM.int8.

use super::rows::{Decoder, Place, Sink};
use crate::{
    backend::cpu::{
        fast::strip::{Form, GROUPS, STRIP},
        simd::Simd,
    },
    quant::{Float, Format, Tile, ggml::GROUP},
};

const LARGEST_VALUE: u32 = 4095;

/// `SPAN` groups lie in one block.
pub struct FourBit<'a, V: Simd, const SPAN: usize> {
    tile: Tile<'a>,
    table: V::Ints,
    /// What 1 in the table stands for.
    unit: f32,
    scales: &'a [u8],
    /// With double quantization: its table, and the scales of the scales.
    nested: Option<(&'a [f32; 256], &'a [f32])>,
}

impl<'a, V: Simd, const SPAN: usize> FourBit<'a, V, SPAN> {
    /// `None` unless each row is whole spans.
    pub fn new(v: V, tile: Tile<'a>) -> Option<Self> {
        let header = tile.header;
        let sizes = [header.cols, header.block_skip, 1 << header.block_shift];
        let values: [f32; 16] = std::array::from_fn(|code| Float::F32.at(tile.part(header.table_at), code));
        let is_whole = sizes.iter().all(|&size| (size as usize).is_multiple_of(SPAN * GROUP));
        if !is_whole || header.code_skip != 0 || !values.iter().all(|value| value.is_finite()) {
            return None;
        }
        let unit =
            values.iter().fold(f32::MIN_POSITIVE, |most, value| value.abs().max(most)) / LARGEST_VALUE as f32;
        let floats = |word| bytemuck::cast_slice::<_, f32>(tile.part(word));
        let nested = match tile.format {
            Format::Nf4Nested => {
                Some((floats(header.nested_table_at).first_chunk()?, floats(header.nested_scales_at)))
            }
            _ => None,
        };
        let table = v.table(values.map(|value| (value / unit).round() as i16));
        Some(Self { tile, table, unit, scales: tile.part(header.scales_at), nested })
    }

    /// Those of so many spans from this weight, for the table's shorts.
    #[inline(always)]
    fn scales_from(&self, first: usize, spans: usize) -> [f32; GROUPS] {
        let header = self.tile.header;
        let block = first >> header.block_shift;
        let outer_of = |block: usize| (header.nested_skip as usize + block) >> header.nested_shift;
        let mut scales = [0.0; GROUPS];
        match self.nested {
            // Nearly always, each span is a block and they share an outer one.
            Some((table, outer))
                if 1 << header.block_shift == SPAN * GROUP
                    && outer_of(block) == outer_of(block + spans - 1) =>
            {
                let factor = outer[outer_of(block)] * self.unit;
                let offset = header.nested_offset * self.unit;
                for (scale, &code) in scales.iter_mut().zip(&self.scales[block..][..spans]) {
                    *scale = table[usize::from(code)] * factor + offset;
                }
            }
            _ => {
                for (span, scale) in scales[..spans].iter_mut().enumerate() {
                    let block = (first + span * SPAN * GROUP) >> header.block_shift;
                    *scale = match self.nested {
                        Some((table, outer)) => {
                            table[usize::from(self.scales[block])] * (outer[outer_of(block)] * self.unit)
                                + header.nested_offset * self.unit
                        }
                        None => f32::from_le_bytes(self.scales.as_chunks().0[block]) * self.unit,
                    };
                }
            }
        }
        scales
    }
}

impl<V: Simd, const SPAN: usize> Decoder<V> for FourBit<'_, V, SPAN> {
    // A byte's low nibble is its second weight.
    const FORM: Form = Form { is_interleaved: true, ..Form::shorts(SPAN, 0, LARGEST_VALUE) };
    const STRIP_BYTES: usize = STRIP / 2;

    #[inline(always)]
    fn strip(&self, v: V, codes: &[u8], place: Place, sink: &mut impl Sink<V>) {
        let header = self.tile.header;
        let first = header.block_skip as usize + place.row * header.cols as usize + place.strip * STRIP;
        let spans = codes.as_chunks::<16>().0[..place.groups].as_chunks::<SPAN>().0;
        let scales = self.scales_from(first, spans.len());
        for (span, (groups, scale)) in spans.iter().zip(scales).enumerate().take(GROUPS / SPAN) {
            for (group, codes) in groups.iter().enumerate() {
                sink.group(SPAN * span + group, v.look_up(self.table, codes));
            }
            sink.scale(span, v.splat(scale));
        }
    }
}

pub struct Int8<'a>(pub Tile<'a>);

impl<V: Simd> Decoder<V> for Int8<'_> {
    const FORM: Form = Form::shorts(GROUPS, 0, 128);
    const STRIP_BYTES: usize = STRIP;

    #[inline(always)]
    fn strip(&self, v: V, codes: &[u8], place: Place, sink: &mut impl Sink<V>) {
        for (group, codes) in codes.as_chunks().0[..place.groups].iter().enumerate().take(GROUPS) {
            sink.group(group, v.widen_signed(codes));
        }
        sink.scale(0, v.splat(self.0.int8_scale(place.row)));
    }
}
