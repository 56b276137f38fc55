//! Cases for the matrix products and the dequantizer.

use std::{ops::Range, rc::Rc};

use super::case::{Array, Case, Harness};
use crate::{
    backend::{
        Buffer, Kernel,
        cpu::CpuDevice,
        gpu::kernels::method::Method,
        kernel::{Dequantize, DeviceTile, ExpertMatrices, ExpertTile, Product, RoutedProduct, Words},
    },
    checkpoint::{Caching, FileReader, Matrix, TileLayout},
    error::Result,
    program::Combine,
    quant::{Tile, TileHeader},
};

/// Errors are measured against the root of the sum of the terms' squares. Single precision has 24
/// bits and half precision 11; any wrong term is far outside either bound.
const SINGLE_TOLERANCE: f64 = 1e-4;
const HALF_TOLERANCE: f64 = 8e-3;
/// The CPU's shorts keep 12 bits of a typical input and of NF4's table, and its bytes 7 of both operands.
const SHORT_TOLERANCE: f64 = 1.5e-3;
const BYTE_TOLERANCE: f64 = 6e-2;

fn tile_bytes(layout: &TileLayout) -> Result<Vec<u8>> {
    let mut bytes = vec![0xff; layout.bytes as usize];
    for (at, span) in &layout.pieces {
        FileReader::default().read(
            span,
            &mut bytes[*at as usize..][..span.bytes as usize],
            Caching::Cached,
        )?;
    }
    Ok(bytes)
}

/// One tile of a matrix, on the device once or several times over.
pub struct DeviceMatrix {
    matrix: Matrix,
    pub layout: TileLayout,
    array: Rc<Array>,
}

/// What a product is given, beside its matrix.
#[derive(Clone, Copy)]
pub struct ProductCase {
    pub tokens: u32,
    pub method: Option<Method>,
    pub combine: Combine,
    pub biased: bool,
    /// They must divide the matrix's rows.
    pub groups: u32,
    /// As in real models, a few inputs are huge: beyond half precision, or within it until they are summed.
    pub has_outliers: bool,
    /// All of a token's inputs are alike, so that sums in integers come as near to overflow as they can.
    pub is_saturating: bool,
}

impl ProductCase {
    pub fn plain(tokens: u32, method: Option<Method>) -> Self {
        Self {
            tokens,
            method,
            combine: Combine::Replace,
            biased: false,
            groups: 1,
            has_outliers: false,
            is_saturating: false,
        }
    }
}

impl DeviceMatrix {
    pub fn new(harness: &mut Harness, matrix: Matrix, rows: Range<u32>, copies: u64) -> Result<Rc<Self>> {
        let layout = matrix.tile(rows);
        let array = harness.copies(tile_bytes(&layout)?, copies)?;
        Ok(Rc::new(Self { matrix, layout, array }))
    }

    /// Its first few rows, which the scalar back end multiplies quickly.
    pub fn sample(&self, harness: &mut Harness) -> Result<Rc<Self>> {
        let rows = self.matrix.rows.min(16);
        Self::new(harness, Matrix { rows, ..self.matrix.clone() }, 0..rows, 1)
    }

    fn label(&self) -> String {
        format!("{} {}x{}", self.layout.format.name(), self.layout.rows.len(), self.layout.cols)
    }

    /// The root of the sum of a product's squared terms; 0 for a row outside the tile.
    fn term_size(&self, row: u32, input: &[f32]) -> f64 {
        if !self.layout.rows.contains(&row) {
            return 0.0;
        }
        let mut weights = vec![0.0; input.len()];
        let tile = Tile { format: self.layout.format, header: &self.layout.header, bytes: &self.array.bytes };
        tile.decode_row((row - self.layout.rows.start) as usize, &mut weights);
        weights.iter().zip(input).map(|(weight, input)| f64::from(weight * input).powi(2)).sum::<f64>().sqrt()
    }

    pub fn product(self: &Rc<Self>, harness: &mut Harness, case: ProductCase) -> Result<Case> {
        let ProductCase { tokens, method, combine, biased, groups, has_outliers, is_saturating } = case;
        let width = self.matrix.rows;
        let cols = self.layout.cols as usize;
        let mut input = harness.random.values(tokens * groups * self.layout.cols);
        if is_saturating {
            input.chunks_mut(cols).for_each(|token| token.fill(token[0]));
        }
        if has_outliers {
            input[cols - 1] = 3e5;
            input[(tokens as usize - 1) * cols + 40] = -7e4;
            input[cols + 32..][..32].fill(5e4);
        }
        let arrays = vec![
            harness.noise(tokens * width)?,
            self.array.clone(),
            harness.array(&input)?,
            harness.noise(3 + width)?,
        ];
        let layout = self.layout.clone();
        let case =
            Case::new(format!("product {} rows={tokens}", self.label()), arrays, move |backend, buffers| {
                let tile = DeviceTile { buffer: &buffers[1], offset: 0, layout: &layout };
                let bias = biased.then_some(Words { buffer: &buffers[3], at: 3 });
                backend.run(Kernel::Product(Product {
                    bias,
                    combine,
                    groups,
                    ..Product::plain(tile, &buffers[2], tokens, &buffers[0], width)
                }))
            });
        let share = match CpuDevice::kernels_of(&*harness.device).map(|kernels| kernels.least_bits(tokens)) {
            Some(8) => BYTE_TOLERANCE,
            Some(_) if self.layout.format.bits() < 16 => SHORT_TOLERANCE,
            _ if method.is_some_and(Method::is_half) => HALF_TOLERANCE,
            _ => SINGLE_TOLERANCE,
        };
        // Equal terms round alike, so their errors add up as they do.
        let share = if is_saturating { share * (cols as f64).sqrt() / 3.0 } else { share };
        let known = self.clone();
        let tolerance = move |_, index: usize, _| {
            let input = &input[index / (width / groups) as usize * cols..][..cols];
            1e-6 + share * known.term_size(index as u32 % width, input)
        };
        let flops = 2 * self.layout.rows.len() as u64 * cols as u64 * u64::from(tokens);
        Ok(Case { tolerance: Box::new(tolerance), method, flops, ..case })
    }

    pub fn dequantized(&self, harness: &mut Harness) -> Result<Case> {
        let words = self.layout.rows.len() as u32 * self.layout.cols;
        let layout = self.layout.clone();
        let case = Case::new(
            format!("dequantize {}", self.label()),
            vec![harness.noise(words)?, self.array.clone()],
            move |backend, buffers| {
                let tile = DeviceTile { buffer: &buffers[1], offset: 0, layout: &layout };
                backend.run(Kernel::Dequantize(Dequantize { tile, output: &buffers[0] }))
            },
        );
        Ok(Case { tolerance: Box::new(|_, _, _| 1e-6), flops: words.into(), ..case })
    }

    /// Takes the matrix as four stacked experts of two tiles each, in two slabs.
    pub fn routed(self: &Rc<Self>, harness: &mut Harness, method: Option<Method>) -> Result<Case> {
        const CHOICES: [u32; 6] = [0, 3, 1, 2, 2, 3];
        let rows = self.layout.rows.len() as u32 / 4;
        let (format, cols, first_row) = (self.layout.format, self.layout.cols, self.layout.rows.start);
        let mut slabs = [Vec::new(), Vec::new()];
        let mut directory = Vec::new();
        for (expert, part) in (0..4).flat_map(|expert| [(expert, 0..7), (expert, 7..rows)]) {
            let start = first_row + expert * rows;
            let layout = self.matrix.tile(start + part.start..start + part.end);
            let slab = &mut slabs[expert as usize % 2];
            let header = TileHeader { start: slab.len() as u32 / 4, ..layout.header };
            directory.push(ExpertTile {
                header,
                first_row: part.start,
                rows: part.len() as u32,
                slab: expert % 2,
                bytes: layout.bytes as u32,
            });
            slab.extend(tile_bytes(&layout)?);
            slab.resize(Buffer::padded(slab.len() as u64) as usize, 0xff);
        }
        let input = harness.random.values(4 * cols);
        let choices =
            Vec::from_iter([0; 2].into_iter().chain(CHOICES.into_iter().flat_map(|expert| [expert, 0])));
        let arrays = vec![
            harness.noise(6 * rows)?,
            harness.array(&input)?,
            harness.array(&choices)?,
            harness.array(&directory)?,
            harness.array(&slabs[0])?,
            harness.array(&slabs[1])?,
            harness.noise(1 + 4 * rows)?,
        ];
        let case = Case::new(format!("routed product {}", self.label()), arrays, move |backend, buffers| {
            let matrices = ExpertMatrices {
                format,
                rows,
                cols,
                slabs: buffers[4..6].to_vec(),
                tiles_each: 2,
                directory_at: 0,
                most_tile_rows: rows - 7,
            };
            backend.run(Kernel::RoutedProduct(RoutedProduct {
                matrices: &matrices,
                directory: &buffers[3],
                choices: Words { buffer: &buffers[2], at: 2 },
                routes: 6,
                input: &buffers[1],
                first_input: 1,
                routes_per_input: 2,
                output: &buffers[0],
                bias: Some(Words { buffer: &buffers[6], at: 1 }),
                combine: Combine::Gate,
            }))
        });
        let known = self.clone();
        let tolerance = move |_, index: usize, _| {
            let route = index / rows as usize;
            let input = &input[(1 + route / 2) * cols as usize..][..cols as usize];
            1e-6 + SINGLE_TOLERANCE
                * known.term_size(first_row + CHOICES[route] * rows + index as u32 % rows, input)
        };
        Ok(Case { tolerance: Box::new(tolerance), method, ..case })
    }
}
