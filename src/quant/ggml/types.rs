//! The description of each block type.

macro_rules! block_types {
    ($($name:ident = $id:literal: $weights:literal in $bytes:literal,)*) => {
        /// The names and numbers are ggml's.
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum BlockType {
            $($name = $id,)*
        }

        impl BlockType {
            pub const ALL: [Self; [$($id),*].len()] = [$(Self::$name),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                }
            }

            /// In a block. No block crosses the end of a row.
            pub const fn weights(self) -> usize {
                match self {
                    $(Self::$name => $weights,)*
                }
            }

            /// Of a block.
            pub const fn bytes(self) -> usize {
                match self {
                    $(Self::$name => $bytes,)*
                }
            }
        }
    };
}

block_types! {
    Q4_0 = 2: 32 in 18,
    Q4_1 = 3: 32 in 20,
    Q5_0 = 6: 32 in 22,
    Q5_1 = 7: 32 in 24,
    Q8_0 = 8: 32 in 34,
    Q2_K = 10: 256 in 84,
    Q3_K = 11: 256 in 110,
    Q4_K = 12: 256 in 144,
    Q5_K = 13: 256 in 176,
    Q6_K = 14: 256 in 210,
    IQ2_XXS = 16: 256 in 66,
    IQ2_XS = 17: 256 in 74,
    IQ3_XXS = 18: 256 in 98,
    IQ1_S = 19: 256 in 50,
    IQ4_NL = 20: 32 in 18,
    IQ3_S = 21: 256 in 110,
    IQ2_S = 22: 256 in 82,
    IQ4_XS = 23: 256 in 136,
    IQ1_M = 29: 256 in 56,
    MXFP4 = 39: 32 in 17,
    NVFP4 = 40: 64 in 36,
    Q2_0 = 42: 64 in 18,
}

impl BlockType {
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&kind| kind as u32 == id)
    }

    /// Whether its codes pick from a table of 16 values.
    pub fn has_table(self) -> bool {
        matches!(self, Self::IQ4_NL | Self::IQ4_XS | Self::MXFP4 | Self::NVFP4)
    }
}
