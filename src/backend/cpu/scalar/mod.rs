//! Each kernel in its plainest form, with sums in double precision.

pub mod attention;
pub mod experts;
pub mod index;
mod math;
pub mod product;
pub mod recurrent;
pub mod rowwise;

use crate::backend::kernel::Kernel;

pub fn run(kernel: &Kernel) {
    match kernel {
        Kernel::Product(kernel) => product::multiply(kernel),
        Kernel::Dequantize(kernel) => product::dequantize(kernel),
        Kernel::RoutedProduct(kernel) => product::multiply_routed(kernel),
        Kernel::RmsNorm(kernel) => rowwise::rms_norm(kernel),
        Kernel::LayerNorm(kernel) => rowwise::layer_norm(kernel),
        Kernel::Gelu(kernel) => rowwise::gelu(kernel),
        Kernel::Map(kernel) => rowwise::map(kernel),
        Kernel::Select(kernel) => index::select(kernel),
        Kernel::Convolution(kernel) => recurrent::convolution(kernel),
        Kernel::Rotary(kernel) => rowwise::rotate(kernel),
        Kernel::Summarize(kernel) => rowwise::summarize(kernel),
        Kernel::CacheStore(kernel) => attention::store(kernel),
        Kernel::Attention(kernel) => attention::attend(kernel),
        Kernel::DeltaNet(kernel) => recurrent::delta_net(kernel),
        Kernel::MixRows(kernel) => experts::mix_rows(kernel),
        Kernel::Route(kernel) => experts::route(kernel),
    }
}
