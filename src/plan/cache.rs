//! What a program remembers between passes: pages of keys and values, and recurrent states.

use crate::{
    backend::tables::{CacheType, Entries, PAGE_TOKENS},
    program::{AttentionShape, Op, Program},
};

/// Layers of one kind number their units alike, so that one page table serves them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// A unit is a page of tokens.
    Pages { token_bytes: u64, window: Option<u32> },
    /// A unit is one sequence's recurrent state.
    States { bytes: u64 },
}

impl Pool {
    pub fn of_attention(shape: &AttentionShape, cache_type: CacheType) -> Self {
        let token_bytes = 4 * u64::from(Entries::of(shape, cache_type).slot_words);
        Self::Pages { token_bytes, window: shape.window }
    }

    fn of(op: &Op, cache_type: CacheType) -> Option<Self> {
        match op {
            Op::Store { shape, .. } | Op::Attend { shape, .. } => Some(Self::of_attention(shape, cache_type)),
            _ => op.state_words().map(|words| Self::States { bytes: 4 * u64::from(words) }),
        }
    }

    pub fn unit_bytes(self) -> u64 {
        match self {
            Self::Pages { token_bytes, .. } => token_bytes * u64::from(PAGE_TOKENS),
            Self::States { bytes } => bytes,
        }
    }

    /// Buffers hold multiples of so many units. Attention takes 64 keys a step, so its sums are then
    /// the same however the cache has grown, and no buffer needs padding.
    pub fn step(self) -> u32 {
        if self.is_recurrent() { 1 } else { 4 }
    }

    pub fn is_recurrent(self) -> bool {
        matches!(self, Self::States { .. })
    }

    pub fn window(self) -> Option<u32> {
        match self {
            Self::Pages { window, .. } => window,
            Self::States { .. } => None,
        }
    }

    /// The latest tokens that a sequence keeps. It is a little more than the window, since a
    /// conversation's next turn often rewrites the last few.
    pub fn kept_tokens(self) -> Option<u32> {
        self.window().map(|window| window + 64)
    }

    /// The units of a sequence of so many tokens, if it frees none.
    pub fn units_for(self, tokens: u32) -> u32 {
        if self.is_recurrent() { 1 } else { tokens.div_ceil(PAGE_TOKENS) }
    }

    /// The most units that a sequence holds between passes, with one more for a pass to start in.
    pub fn most_kept_units(self) -> u32 {
        self.kept_tokens().map_or(u32::MAX, |tokens| tokens / PAGE_TOKENS + 3)
    }
}

#[derive(Debug)]
pub struct CacheShape {
    pub cache_type: CacheType,
    pub pools: Vec<Pool>,
    /// The pool of each layer that has a cache.
    pub layers: Vec<usize>,
    /// By stage, its place among those layers.
    pub stage_layers: Vec<Option<usize>>,
    /// What is cached of a sequence up to this length is of no use to a longer one.
    pub most_short_tokens: Option<u32>,
}

impl CacheShape {
    pub fn of(program: &Program, cache_type: CacheType) -> Self {
        let mut shape = Self {
            cache_type,
            pools: Vec::new(),
            layers: Vec::new(),
            stage_layers: Vec::new(),
            most_short_tokens: program.most_short_tokens(),
        };
        for stage in &program.stages {
            let pool = stage.ops.iter().find_map(|op| Pool::of(op, cache_type));
            // A tower needs no layer's keys after that layer, so its layers take turns in one cache.
            let is_shared = program.pixels.is_some() || !stage.writes_cache();
            let layer = pool.map(|pool| shape.add_layer(pool, is_shared));
            shape.stage_layers.push(layer);
        }
        shape
    }

    fn add_layer(&mut self, pool: Pool, may_share: bool) -> usize {
        if !self.pools.contains(&pool) {
            self.pools.push(pool);
        }
        let number = self.number_of(pool);
        self.layers.iter().rposition(|&known| may_share && known == number).unwrap_or_else(|| {
            self.layers.push(number);
            self.layers.len() - 1
        })
    }

    pub fn number_of(&self, pool: Pool) -> usize {
        self.pools.iter().position(|&known| known == pool).expect("each layer has a pool")
    }

    /// Whether some layer has a state that cannot be taken back to an earlier token.
    pub fn is_recurrent(&self) -> bool {
        self.pools.iter().any(|pool| pool.is_recurrent())
    }

    pub fn is_long(&self, tokens: usize) -> bool {
        self.most_short_tokens.is_some_and(|most| tokens > most as usize)
    }

    pub fn shortest_window(&self) -> Option<u32> {
        self.pools.iter().filter_map(|pool| pool.window()).min()
    }

    /// What one of a pool's units takes in all of its layers.
    pub fn unit_bytes(&self, pool: usize) -> u64 {
        self.layers.iter().filter(|&&own| own == pool).count() as u64 * self.pools[pool].unit_bytes()
    }

    /// The bytes on the device and on the host, with so many units in each pool. The spilled layers
    /// of a pool take turns in one more layer's room on the device.
    pub fn bytes(&self, units: &[u32], spilled: &[bool]) -> (u64, u64) {
        let layer_bytes = |pool: usize| u64::from(units[pool]) * self.pools[pool].unit_bytes();
        let layers = || self.layers.iter().copied().zip(spilled.iter().copied());
        let sum = |is_spilled| {
            layers().filter(|layer| layer.1 == is_spilled).map(|layer| layer_bytes(layer.0)).sum::<u64>()
        };
        let spilling = (0..self.pools.len()).filter(|&pool| layers().any(|layer| layer == (pool, true)));
        (sum(false) + spilling.map(layer_bytes).sum::<u64>(), sum(true))
    }
}
