//! The shapes of the operations that remember earlier tokens.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionShape {
    pub heads: u32,
    pub kv_heads: u32,
    pub head_width: u32,
    /// A token sees this many tokens, itself included.
    pub window: Option<u32>,
    /// With this only keys are cached, and so many of a key's first numbers serve as its value.
    pub latent_width: Option<u32>,
    pub index: Option<IndexShape>,
}

impl AttentionShape {
    /// That of latent attention's keys.
    pub const MAX_WIDTH: u32 = 576;

    pub const fn new(heads: u32, kv_heads: u32, head_width: u32) -> Self {
        Self { heads, kv_heads, head_width, window: None, latent_width: None, index: None }
    }

    pub fn value_width(&self) -> u32 {
        self.latent_width.unwrap_or(self.head_width)
    }

    pub fn usual_scale(&self) -> f32 {
        1.0 / (self.head_width as f32).sqrt()
    }
}

/// An indexer, which scores groups of keys so that a token attends only to the best, and to its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexShape {
    pub heads: u32,
    pub width: u32,
    /// The keys in a group, which lies in one page.
    pub group: u32,
    pub chosen_groups: u32,
}

impl IndexShape {
    pub const MAX_HEADS: u32 = 64;
    pub const MAX_WIDTH: u32 = 256;
}

/// A causal convolution of each channel by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConvolutionShape {
    pub channels: u32,
    pub taps: u32,
    /// The tokens from one tap to the next.
    pub dilation: u32,
}

impl ConvolutionShape {
    /// The past inputs that it keeps.
    pub fn history(&self) -> u32 {
        (self.taps - 1) * self.dilation
    }

    /// Padded to 256 bytes.
    pub fn state_words(&self) -> u32 {
        (self.history() * self.channels).next_multiple_of(64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaShape {
    pub key_heads: u32,
    pub key_width: u32,
    pub value_heads: u32,
    pub value_width: u32,
    pub taps: u32,
    /// Value heads take the key heads in turn, as in GGUF files, and not in runs.
    pub is_tiled: bool,
}

impl DeltaShape {
    /// So many neighbouring value heads share a key head.
    pub fn head_run(&self) -> u32 {
        if self.is_tiled { 1 } else { self.value_heads / self.key_heads }
    }

    /// All queries, then all keys, then all values.
    pub fn channels(&self) -> u32 {
        2 * self.key_heads * self.key_width + self.value_heads * self.value_width
    }

    pub fn convolution(&self) -> ConvolutionShape {
        ConvolutionShape { channels: self.channels(), taps: self.taps, dilation: 1 }
    }

    pub fn matrix_words(&self) -> u32 {
        self.value_heads * self.key_width * self.value_width
    }

    /// The heads' matrices, then the convolution's past inputs, padded to 256 bytes.
    pub fn state_words(&self) -> u32 {
        (self.matrix_words() + (self.taps - 1) * self.channels()).next_multiple_of(64)
    }
}
