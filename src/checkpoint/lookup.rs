//! Finds a weight among the tensors, and how it is encoded.

use super::{
    bitsandbytes, fp8,
    matrix::{Encoding, Matrix},
    reader::{FileReader, Span},
    tensor::expect_shape,
    tensors::Tensors,
};
use crate::{error::Result, quant::Float};

impl Tensors {
    /// The format follows from the tensor's companions, never from the config's list of skipped
    /// modules, whose entries are patterns.
    pub fn matrix(
        &self,
        name: &str,
        shape: &[u32],
        row_axes: usize,
        reader: &mut FileReader,
    ) -> Result<Matrix> {
        let tensor = self.get(name)?;
        let [rows, cols] = [&shape[..row_axes], &shape[row_axes..]].map(|axes| axes.iter().product());
        let encoding = if let Some(kind) = tensor.block {
            expect_shape(tensor, &tensor.shape, shape)?;
            Encoding::Block(kind)
        } else if let Some(scales) = fp8::find_scales(self, tensor, shape)? {
            Encoding::Fp8(scales)
        } else if let Some(encoding) = bitsandbytes::encoding(self, tensor, shape, rows, reader)? {
            encoding
        } else {
            Encoding::Float(self.floats(name, shape)?.1)
        };
        Ok(Matrix { rows, cols, first_row: 0, data: tensor.span.clone(), encoding })
    }

    /// A tensor that is not quantized.
    pub fn floats(&self, name: &str, shape: &[u32]) -> Result<(Span, Float)> {
        let tensor = self.get(name)?;
        let float = tensor.float()?;
        expect_shape(tensor, &tensor.shape, shape)?;
        Ok((tensor.span.clone(), float))
    }
}
