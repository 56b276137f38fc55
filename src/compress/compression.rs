//! The ways to quantize a checkpoint.

/// How a 16-bit checkpoint is quantized. Both forms are bitsandbytes' own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Compression {
    /// NF4 with double quantization
    #[value(name = "4bit")]
    FourBit,
    /// LLM.int8
    #[value(name = "8bit")]
    EightBit,
}

impl Compression {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::FourBit => "4bit",
            Self::EightBit => "8bit",
        }
    }
}
