//! Matrix products: row by row for a few tokens, and in panels for more.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use std::{array::from_fn, ops::Range};

use super::{
    decode::{FEW_TOKENS, Rows, STREAMS, rows_of},
    inputs::{Layout, prepare},
    panel::{MAX_PANEL_ROWS, Panel, Upcoming, panel_rows},
    strip::{Form, GROUPS, Number, STRIP, Strip},
    workers::{Workers, room, with_scratch},
};
use crate::backend::info::Precision;
use crate::{
    backend::{
        cpu::{
            memory::{view, view_mut, with_tile},
            parts::{Band, Parts},
            simd::{LANES, READING, Simd, Vector, prefetch},
        },
        kernel::Product,
    },
    program::Combine,
    quant::{Tile, ggml::GROUP},
};

/// Fewer do not repay the rounding of the weights.
pub const LEAST_TOKENS_FOR_BYTES: usize = 48;
/// Large enough to hide the cost of taking a task, and small enough for the threads to end together.
const TASK_BYTES: usize = 48 << 10;
/// Whole panels and whole vectors.
const TASK_ROWS: usize = 48;
const STRIP_VECTORS: usize = size_of::<Strip>() / size_of::<Vector>();

struct Operands<'a, V> {
    v: V,
    tile: Tile<'a>,
    rows: &'a dyn Rows,
    /// The output's column for the tile's first row.
    first_column: usize,
    /// By column.
    bias: Option<&'a [f32]>,
    combine: Combine,
}

pub fn multiply<V: Simd>(mut workers: Workers<V>, product: &Product) {
    let layout = product.tile.layout;
    let [tokens, cols, width] = [product.tokens, layout.cols, product.output_width].map(|size| size as usize);
    let columns = layout.rows.start as usize..layout.rows.end as usize;
    let input = view::<f32>(product.input);
    let vectors = product.bias.map(|bias| view::<f32>(bias.buffer));
    let bias = product.bias.zip(vectors.as_ref()).map(|(bias, vectors)| &vectors[bias.at as usize..]);
    let mut output = view_mut::<f32>(product.output);
    let output = &mut output[..tokens * width];
    with_tile(product.tile, |tile| {
        let v = workers.v;
        let rows = &*rows_of(v, tile);
        let operands =
            Operands { v, tile, rows, first_column: columns.start, bias, combine: product.combine };
        if product.groups == 1 {
            return operands.multiply(&mut workers, product, &input[..tokens * cols], output, columns);
        }
        let [groups, group_rows] = [product.groups, product.group_rows()].map(|size| size as usize);
        let mut own_input = Vec::with_capacity(tokens * cols);
        for group in product.touched_groups().map(|group| group as usize) {
            own_input.clear();
            for row in input.chunks(groups * cols).take(tokens) {
                own_input.extend_from_slice(&row[group * cols..][..cols]);
            }
            let own_columns =
                columns.start.max(group * group_rows)..columns.end.min((group + 1) * group_rows);
            operands.multiply(&mut workers, product, &own_input, output, own_columns);
        }
    });
}

impl<V: Simd> Operands<'_, V> {
    fn multiply(
        &self,
        workers: &mut Workers<V>,
        product: &Product,
        input: &[f32],
        output: &mut [f32],
        columns: Range<usize>,
    ) {
        let [tokens, width] = [product.tokens, product.output_width].map(|size| size as usize);
        if tokens <= self.tokens_at_once() || product.is_token_by_token {
            let step = (TASK_BYTES / READING.streams / self.row_bytes()).max(1).next_multiple_of(LANES);
            self.by_rows(workers, input, &Parts::bands(output, width, columns, step));
        } else {
            // Larger tasks read the inputs less often.
            let has_spare_tasks = tokens > LANES && columns.len() >= 8 * TASK_ROWS * workers.pool.threads();
            let step = if has_spare_tasks { 2 * TASK_ROWS } else { TASK_ROWS };
            self.by_panels(workers, input, tokens, &Parts::bands(output, width, columns, step));
        }
    }

    fn cols(&self) -> usize {
        self.tile.header.cols as usize
    }

    fn row_bytes(&self) -> usize {
        self.tile.format.row_bytes(self.tile.header.cols).max(1) as usize
    }

    /// A token's sums are the same bits alone and among these.
    fn tokens_at_once(&self) -> usize {
        if V::IS_WIDE && self.rows.form().number == Number::Short { FEW_TOKENS } else { 1 }
    }

    fn by_rows(&self, workers: &mut Workers<V>, input: &[f32], output: &Parts<f32>) {
        let v = self.v;
        let strips = self.cols().div_ceil(STRIP);
        let tokens = input.len() / self.cols();
        let at_once = if tokens == 1 { 1 } else { self.tokens_at_once() };
        let sets = tokens.div_ceil(at_once);
        // `[set, strip, token]`. What a set has beyond the tokens is multiplied too, and dropped.
        let rounded: &mut [Strip] =
            cast_slice_mut(room(workers.shared, sets * strips * at_once * STRIP_VECTORS));
        for (place, target) in rounded.iter_mut().enumerate() {
            let token = place / (strips * at_once) * at_once + place % at_once;
            match input.chunks(self.cols()).nth(token) {
                Some(values) => prepare(v, values, place / at_once % strips, self.rows.form(), target),
                None => *target = Strip::zeroed(),
            }
        }
        let tasks = output.count().div_ceil(READING.streams);
        workers.pool.run(tasks, &|task| {
            // A thread's next task goes on where each of these ends.
            let mut bands: [_; STREAMS] = from_fn(|stream| {
                Some(task + stream * tasks)
                    .filter(|&band| band < output.count())
                    .map(|band| output.band(band))
            });
            let columns = bands.each_ref().map(|band| band.as_ref().map_or(0..0, Band::columns));
            for (set, inputs) in rounded.chunks(strips * at_once).enumerate() {
                for offset in (0..columns[0].len()).step_by(LANES) {
                    let rows = columns.each_ref().map(|columns| {
                        let first = (columns.start + offset).saturating_sub(self.first_column);
                        first..first + columns.len().saturating_sub(offset).min(LANES)
                    });
                    let mut sums = [[[0.0; LANES]; STREAMS]; FEW_TOKENS];
                    self.rows.multiply(&rows, inputs, &mut sums[..at_once]);
                    v.enable(
                        #[inline(always)]
                        || {
                            for (token, sums) in (set * at_once..tokens).zip(&sums[..at_once]) {
                                for (band, sums) in bands.iter_mut().flatten().zip(sums) {
                                    if offset < band.columns().len() {
                                        self.store(v.load(sums), band, token, band.columns().start + offset);
                                    }
                                }
                            }
                        },
                    );
                }
            }
        });
    }

    fn by_panels(&self, workers: &mut Workers<V>, input: &[f32], tokens: usize, output: &Parts<f32>) {
        let own = self.rows.form();
        let rounds_to_bytes = workers.precision == Precision::Fast
            && V::BYTE_OFFSET.is_some()
            && tokens >= LEAST_TOKENS_FOR_BYTES;
        let form =
            if rounds_to_bytes { Form { is_interleaved: own.is_interleaved, ..Form::BYTES } } else { own };
        let layout = Layout::new(form, tokens);
        let inputs = room(workers.shared, self.cols().div_ceil(STRIP) * layout.sets() * layout.vectors());
        layout.fill(self.v, workers.pool, input, self.cols(), inputs);
        workers.pool.run(output.count(), &|task| {
            let mut band = output.band(task);
            let stride = band.columns().len().next_multiple_of(TASK_ROWS);
            with_scratch(MAX_PANEL_ROWS * STRIP_VECTORS + layout.sets() * stride, |scratch| {
                let (panel, sums) = scratch.split_at_mut(MAX_PANEL_ROWS * STRIP_VECTORS);
                let panel = cast_slice_mut(panel).first_chunk_mut().expect("there is room for a panel");
                sums.fill(Vector::zeroed());
                let columns = band.columns();
                self.accumulate(
                    layout,
                    inputs,
                    columns.start - self.first_column..columns.end - self.first_column,
                    panel,
                    sums,
                );
                self.store_sets(layout, sums, &mut band);
            });
        });
    }

    /// `sums` is `[set, row]`.
    fn accumulate(
        &self,
        layout: Layout,
        inputs: &[Vector],
        rows: Range<usize>,
        weights: &mut [Strip; MAX_PANEL_ROWS],
        sums: &mut [Vector],
    ) {
        let strips = self.cols().div_ceil(STRIP);
        let panels = rows.len().div_ceil(panel_rows::<V>());
        // Few tokens stay in the cache, so the weights are read in their order. Many are read a strip at a time.
        let is_by_panel = layout.sets() == 1;
        // A turn's first row and its strip. Those past the end are the next task's.
        let place_of = |turn: usize| match is_by_panel {
            true => (turn / strips * panel_rows::<V>(), turn % strips),
            false => (
                (turn % panels + turn / (panels * strips) * panels) * panel_rows::<V>(),
                turn / panels % strips,
            ),
        };
        let turns_ahead = if is_by_panel { strips.min(4) } else { 1 };
        let row_bytes = self.row_bytes();
        let strip_bytes = self.tile.format.row_bytes(STRIP as u32) as usize;
        for turn in 0..panels * strips {
            let (first, strip) = place_of(turn);
            let count = panel_rows::<V>().min(rows.len() - first);
            let groups = GROUPS.min(self.cols().div_ceil(GROUP) - strip * GROUPS);
            self.rows.unpack(rows.start + first, strip, &mut weights[..count]);
            weights[count..panel_rows::<V>()].fill(Strip::zeroed());
            if layout.form.number == Number::Byte {
                self.round_to_bytes(&mut weights[..count], groups);
            }
            let inputs = &inputs[strip * layout.sets() * layout.vectors()..];
            let sums_stride = sums.len() / layout.sets();
            let (next_first, next_strip) = place_of(turn + turns_ahead);
            let bytes = self
                .tile
                .bytes
                .get((rows.start + next_first) * row_bytes + next_strip * strip_bytes..)
                .unwrap_or_default();
            let upcoming = Upcoming {
                bytes,
                row_bytes,
                strip_lines: strip_bytes.div_ceil(64) + usize::from(!is_by_panel),
            };
            Panel { layout, weights, groups, inputs, sums_stride, upcoming }
                .multiply(self.v, &mut sums[first..]);
        }
    }

    fn round_to_bytes(&self, weights: &mut [Strip], groups: usize) {
        let v = self.v;
        let form = self.rows.form();
        v.enable(
            #[inline(always)]
            || {
                for strip in weights {
                    if form.number == Number::Short {
                        strip.expand_to_floats(v, form, groups);
                    }
                    strip.round_weights(v);
                }
            },
        )
    }

    fn store_sets(&self, layout: Layout, sums: &[Vector], band: &mut Band<f32>) {
        let v = self.v;
        let sums: &[V::Floats] = cast_slice(sums);
        v.enable(
            #[inline(always)]
            || {
                for (set, sums) in sums.chunks(sums.len() / layout.sets()).enumerate() {
                    let first_token = set * LANES / layout.lanes;
                    // A task's rows are few, so a token's sums are stored together.
                    let mut by_lane = [[v.zero(); LANES]; 2 * TASK_ROWS / LANES];
                    for (by_lane, rows) in by_lane.iter_mut().zip(sums.as_chunks().0) {
                        *by_lane = v.transpose(rows);
                    }
                    for (token, lane) in (first_token..layout.tokens).zip((0..LANES).step_by(layout.lanes)) {
                        let later = cast_slice(band.row((token + 8).min(layout.tokens - 1)));
                        for line in (0..later.len()).step_by(64) {
                            prefetch::<true>(later, line);
                        }
                        for (column, by_lane) in band.columns().step_by(LANES).zip(&by_lane) {
                            let mut sum = by_lane[lane];
                            for &more in &by_lane[lane + 1..lane + layout.lanes] {
                                sum = v.add(sum, more);
                            }
                            self.store(sum, band, token, column);
                        }
                    }
                }
            },
        )
    }

    /// The sums of sixteen rows, or of as many as the band has from this column.
    #[inline(always)]
    fn store(&self, mut sums: V::Floats, band: &mut Band<f32>, token: usize, column: usize) {
        let v = self.v;
        let offset = column - band.columns().start;
        let target = &mut band.row(token)[offset..];
        if let Some(bias) = self.bias {
            sums = v.add(sums, v.load(&bias[column..]));
        }
        v.store(v.combine(self.combine, v.load(target), sums), target);
    }
}
