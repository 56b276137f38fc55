//! Cases for the matrix products and the dequantizer.

use std::{ops::Range, rc::Rc};

use super::{
    case::{Case, Rig, combined},
    weights::RandomMatrix,
};
use crate::{
    checkpoint::{Caching, FileReader, TileLayout},
    error::Result,
    gpu::Buffer,
    kernels::{
        method::Method,
        product::{self, DeviceTile, Product},
    },
    program::Combine,
};

/// Errors are measured against the root of the sum of the terms' squares. Single precision has 24
/// bits and half precision 11; any wrong term is far outside either bound.
const SINGLE_TOLERANCE: f64 = 1e-4;
const HALF_TOLERANCE: f64 = 8e-3;

/// One tile of a random matrix, on the device once or several times over.
pub struct DeviceMatrix {
    matrix: RandomMatrix,
    pub layout: TileLayout,
    copies: Vec<Rc<Buffer>>,
}

impl DeviceMatrix {
    pub fn new(rig: &mut Rig, matrix: RandomMatrix, rows: Range<u32>, copies: u64) -> Result<Rc<Self>> {
        let layout = matrix.0.tile(rows);
        let mut bytes = vec![0xff; layout.bytes as usize];
        for (at, span) in &layout.pieces {
            FileReader::default().read(
                span,
                &mut bytes[*at as usize..][..span.bytes as usize],
                Caching::Cached,
            )?;
        }
        let copies = (0..copies).map(|_| rig.upload(&bytes)).collect::<Result<_>>()?;
        Ok(Rc::new(Self { matrix, layout, copies }))
    }

    fn tile(&self, turn: usize) -> DeviceTile<'_> {
        DeviceTile { buffer: &self.copies[turn % self.copies.len()], offset: 0, layout: &self.layout }
    }

    fn label(&self) -> String {
        format!("{} {}x{}", self.layout.format.name(), self.layout.rows.len(), self.layout.cols)
    }

    pub fn product(
        self: &Rc<Self>,
        rig: &mut Rig,
        method: Method,
        tokens: u32,
        combine: Combine,
        biased: bool,
    ) -> Result<Case> {
        let x = rig.random.values(tokens * self.layout.cols);
        self.product_of(rig, method, x, combine, biased)
    }

    /// As in real models, a few inputs are huge: beyond half precision, or within it until they are summed.
    pub fn product_of_outliers(
        self: &Rc<Self>,
        rig: &mut Rig,
        method: Method,
        tokens: u32,
        combine: Combine,
    ) -> Result<Case> {
        let cols = self.layout.cols as usize;
        let mut x = rig.random.values(tokens * self.layout.cols);
        x[cols - 1] = 3e5;
        x[(tokens as usize - 1) * cols + 40] = -7e4;
        x[cols + 32..][..32].fill(5e4);
        self.product_of(rig, method, x, combine, false)
    }

    fn product_of(
        self: &Rc<Self>,
        rig: &mut Rig,
        method: Method,
        x: Vec<f32>,
        combine: Combine,
        biased: bool,
    ) -> Result<Case> {
        let width = self.matrix.0.rows;
        let cols = self.layout.cols;
        let tokens = x.len() as u32 / cols;
        let input = rig.upload(&x)?;
        let (held, output) = rig.noise(tokens * width)?;
        let (bias, vectors) = rig.noise(3 + width)?;
        let recorded = self.clone();
        let known = self.clone();
        let weights = self.layout.rows.len() as u64 * u64::from(cols);
        Ok(Case {
            name: format!("product {} rows={tokens}", self.label()),
            outputs: vec![(output.clone(), tokens * width)],
            record: Box::new(move |commands, turn| {
                let bias_at = biased.then_some(3);
                let product = Product {
                    input: &input,
                    tokens,
                    output: &output,
                    output_width: width,
                    vectors: &vectors,
                    bias_at,
                    combine,
                };
                product.record(commands, method, recorded.tile(turn))
            }),
            expected: Box::new(move |_, index| {
                let token = index / width as usize;
                let row = index % width as usize;
                let cols = cols as usize;
                if !known.layout.rows.contains(&(row as u32)) {
                    return (held[index].into(), 0.0);
                }
                let terms =
                    (0..cols).map(|col| known.matrix.weight(row, col) * f64::from(x[token * cols + col]));
                let (sum, squares) =
                    terms.fold((0.0, 0.0), |(sum, squares), term| (sum + term, squares + term * term));
                let value =
                    combined(combine, sum + if biased { bias[3 + row].into() } else { 0.0 }, held[index]);
                (
                    value,
                    1e-6 + f64::sqrt(squares)
                        * if method.is_half() { HALF_TOLERANCE } else { SINGLE_TOLERANCE },
                )
            }),
            bytes: self.layout.bytes + 4 * u64::from(tokens * (cols + width)),
            flops: 2 * weights * u64::from(tokens),
        })
    }

    pub fn dequantized(self: &Rc<Self>, rig: &mut Rig) -> Result<Case> {
        let cols = self.layout.cols as usize;
        let first_row = self.layout.rows.start as usize;
        let words = self.layout.rows.len() as u32 * self.layout.cols;
        let output = rig.empty(words)?;
        let recorded = self.clone();
        let known = self.clone();
        Ok(Case {
            name: format!("dequantize {}", self.label()),
            outputs: vec![(output.clone(), words)],
            record: Box::new(move |commands, turn| {
                product::dequantize(commands, recorded.tile(turn), &output)
            }),
            expected: Box::new(move |_, index| {
                (known.matrix.weight(first_row + index / cols, index % cols), 1e-6)
            }),
            bytes: self.layout.bytes + 4 * u64::from(words),
            flops: words.into(),
        })
    }
}
