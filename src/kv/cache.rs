//! Which pages and which recurrent states belong to which sequence or cached prefix.

use std::{collections::HashMap, sync::Arc};

use super::{
    allocator::{Allocator, Holder},
    layer::UnitCopy,
    prefixes::{Hit, Prefixes, needed_pages},
    sequence::{DraftNode, Sequence, SequenceId},
};
use crate::{
    backend::tables::{NO_PAGE, PAGE_TOKENS},
    plan::{CacheShape, Demand, MIN_ROWS, Pool, UnitDemand},
};

/// A sequence, and the most tokens that it gains before the next reservation.
pub type Growth = (SequenceId, u32);

pub struct KvCache {
    pub shape: Arc<CacheShape>,
    /// By pool.
    allocators: Vec<Allocator>,
    sequences: Vec<Option<Sequence>>,
    prefixes: Prefixes,
    /// They wait for the next pass, since their targets may have no memory yet. Each holds its source
    /// as a sequence would, and its target as the prefix cache would.
    copies: Vec<UnitCopy>,
    /// The drafted rows since the last reservation.
    drafted_rows: u32,
    /// The size of the last prefix that was cached.
    pub latest_prefix_bytes: u64,
}

impl KvCache {
    pub fn new(shape: Arc<CacheShape>) -> Self {
        Self {
            allocators: shape.pools.iter().map(|_| Allocator::default()).collect(),
            shape,
            sequences: Vec::new(),
            prefixes: Prefixes::default(),
            copies: Vec::new(),
            drafted_rows: 0,
            latest_prefix_bytes: 0,
        }
    }

    pub fn get(&self, id: SequenceId) -> &Sequence {
        self.sequences[id.0].as_ref().expect("a closed sequence is not used again")
    }

    fn get_mut(&mut self, id: SequenceId) -> &mut Sequence {
        self.parts(id).0
    }

    fn parts(
        &mut self,
        id: SequenceId,
    ) -> (&mut Sequence, impl Iterator<Item = (usize, Pool, &mut Allocator)>) {
        let pools = self.shape.pools.iter().zip(&mut self.allocators).enumerate();
        let sequence = self.sequences[id.0].as_mut().expect("a closed sequence is not used again");
        (sequence, pools.map(|(number, (&pool, allocator))| (number, pool, allocator)))
    }

    /// How much of these tokens is cached, for a sequence that has one more.
    pub fn find(&self, tokens: &[u32]) -> Hit {
        self.prefixes.find(&self.shape.pools, tokens, self.shape.is_long(tokens.len() + 1))
    }

    /// A new sequence, which starts with as many of these tokens as are cached.
    pub fn open(&mut self, tokens: &[u32], expected_length: u32) -> SequenceId {
        let hit = self.find(tokens);
        let length = hit.length as u32;
        let mut units = self.prefixes.units(&self.shape.pools, &hit);
        for (pool, table) in units.iter_mut().enumerate() {
            let kind = self.shape.pools[pool];
            // What the sequence will write to must be its own.
            let unshared = table.pop_if(|_| kind.is_recurrent() || !length.is_multiple_of(PAGE_TOKENS));
            for &page in table.iter().filter(|&&page| page != NO_PAGE) {
                self.allocators[pool].share(page, Holder::Sequence);
            }
            if unshared.is_some() || kind.is_recurrent() {
                let own = self.allocators[pool].allocate(Holder::Sequence);
                unshared.inspect(|&source| self.copy_later(pool, source, own, length % PAGE_TOKENS));
                table.push(own);
            }
        }
        let place = self.sequences.iter().position(Option::is_none).unwrap_or(self.sequences.len());
        self.sequences.resize_with(self.sequences.len().max(place + 1), || None);
        self.sequences[place] = Some(Sequence {
            units,
            length,
            expected_length,
            is_long: self.shape.is_long(tokens.len() + 1),
            drafts: Vec::new(),
        });
        SequenceId(place)
    }

    /// A new sequence for so many tokens, none of which comes from the cache.
    pub fn open_empty(&mut self, tokens: u32) -> SequenceId {
        let id = self.open(&[], tokens);
        self.get_mut(id).is_long = self.shape.is_long(tokens as usize);
        id
    }

    /// A new sequence of this length, with units of its own for the caller to fill.
    pub fn open_unwritten(&mut self, length: u32, expected_length: u32, is_long: bool) -> SequenceId {
        let id = self.open(&[], expected_length);
        let (sequence, pools) = self.parts(id);
        (sequence.length, sequence.is_long) = (length, is_long);
        for (number, pool, allocator) in pools.filter(|(_, pool, _)| !pool.is_recurrent()) {
            let needed = needed_pages(pool, length as usize);
            sequence.units[number].resize(needed.start, NO_PAGE);
            sequence.units[number].resize_with(needed.end, || allocator.allocate(Holder::Sequence));
        }
        id
    }

    fn copy_later(&mut self, pool: usize, from: u32, to: u32, tokens: u32) {
        self.allocators[pool].share(from, Holder::Sequence);
        self.allocators[pool].share(to, Holder::PrefixCache);
        let bytes = match self.shape.pools[pool] {
            Pool::Pages { token_bytes, .. } => u64::from(tokens) * token_bytes,
            Pool::States { bytes } => bytes,
        };
        self.copies.push(UnitCopy { pool, from: (from, 0), to: (to, 0), bytes });
    }

    fn release_ends(&mut self, copy: UnitCopy) {
        self.allocators[copy.pool].release(copy.from.0, Holder::Sequence);
        self.allocators[copy.pool].release(copy.to.0, Holder::PrefixCache);
    }

    /// A copy whose target has no other holder is of no use, and may be all that keeps its source.
    fn drop_useless_copies(&mut self) {
        for place in (0..self.copies.len()).rev() {
            let copy = self.copies[place];
            if self.allocators[copy.pool].holder_count(copy.to.0) == 1 {
                self.copies.remove(place);
                self.release_ends(copy);
            }
        }
    }

    /// The copies that must be made, in order, before the next pass.
    pub fn take_copies(&mut self) -> Vec<UnitCopy> {
        let copies = std::mem::take(&mut self.copies);
        copies.iter().for_each(|&copy| self.release_ends(copy));
        copies
    }

    pub fn close(&mut self, id: SequenceId) {
        let Some(sequence) = self.sequences[id.0].take() else { return };
        for (pool, allocator) in self.allocators.iter_mut().enumerate() {
            sequence.held(pool).iter().for_each(|&unit| allocator.release(unit, Holder::Sequence));
        }
        self.drop_useless_copies();
    }

    /// Caches the pages of a sequence's first tokens. With `snapshot`, they must be all of its tokens,
    /// and a copy of its recurrent states is cached too.
    pub fn publish(&mut self, id: SequenceId, tokens: &[u32], snapshot: bool) {
        let mut snapshots = Vec::new();
        self.insert(id, tokens, |pool, state, allocator| {
            snapshot
                .then(|| allocator.allocate(Holder::PrefixCache))
                .inspect(|&copy| snapshots.push((pool, state, copy)))
        });
        snapshots.into_iter().for_each(|(pool, state, copy)| self.copy_later(pool, state, copy, 0));
    }

    /// Closes a sequence, and caches what it has of these first tokens of its own.
    pub fn close_and_keep(&mut self, id: SequenceId, tokens: &[u32]) {
        let is_whole = self.get(id).length as usize == tokens.len();
        self.insert(id, tokens, |_, state, allocator| {
            is_whole.then(|| allocator.share(state, Holder::PrefixCache))
        });
        self.close(id);
    }

    fn insert(
        &mut self,
        id: SequenceId,
        tokens: &[u32],
        mut offer_state: impl FnMut(usize, u32, &mut Allocator) -> Option<u32>,
    ) {
        let Self { shape, allocators, prefixes, sequences, .. } = self;
        let Some(sequence) = &sequences[id.0] else { return };
        prefixes.insert(&shape.pools, tokens, sequence.is_long, |pool, depth| match shape.pools[pool] {
            Pool::States { .. } => offer_state(pool, sequence.units[pool][0], &mut allocators[pool]),
            Pool::Pages { .. } => Some(sequence.units[pool][depth])
                .filter(|&page| page != NO_PAGE)
                .map(|page| allocators[pool].share(page, Holder::PrefixCache)),
        });
        let bytes = |pool| sequence.held(pool).len() as u64 * shape.unit_bytes(pool);
        self.latest_prefix_bytes = (0..shape.pools.len()).map(bytes).sum();
    }

    /// Gives up some cached prefixes, and says whether there were any.
    pub fn evict(&mut self) -> bool {
        let has_evicted = self.prefixes.evict(&mut self.allocators);
        self.drop_useless_copies();
        has_evicted
    }

    /// Says whether there were any.
    pub fn clear_prefixes(&mut self) -> bool {
        let had_any = !self.prefixes.is_empty();
        self.prefixes.clear(&mut self.allocators);
        self.drop_useless_copies();
        had_any
    }

    /// What the open sequences need, a token a pass, if some of them grow so.
    pub fn demand(&self, growth: &[Growth]) -> Demand {
        let live = |allocator: &Allocator| UnitDemand {
            between_passes: allocator.live(),
            at_most: allocator.live(),
        };
        let mut units = Vec::from_iter(self.allocators.iter().map(live));
        let mut tokens = 0;
        let mut pages = 0;
        for (place, sequence) in self.sequences.iter().enumerate() {
            let Some(sequence) = sequence else { continue };
            let gain: u32 = growth.iter().filter(|growth| growth.0.0 == place).map(|growth| growth.1).sum();
            let length = sequence.expected_length.max(sequence.length + gain);
            tokens += length;
            pages += length.div_ceil(PAGE_TOKENS);
            for (number, (demand, pool)) in units.iter_mut().zip(&self.shape.pools).enumerate() {
                let to_fill_window =
                    pool.most_kept_units().saturating_sub(sequence.held(number).len() as u32);
                demand.at_most += pool.units_for(length).saturating_sub(sequence.units[number].len() as u32);
                demand.between_passes = demand.between_passes.saturating_add(to_fill_window);
            }
        }
        Demand {
            rows: MIN_ROWS,
            logit_rows: 1,
            draft_rows: 0,
            tokens,
            table_entries: Demand::table_entries_for(pages),
            units,
        }
    }

    /// By pool, the units that only cached prefixes hold.
    pub fn idle_units(&self) -> impl Iterator<Item = u32> {
        self.allocators.iter().map(Allocator::idle)
    }

    pub fn idle_bytes(&self) -> u64 {
        self.idle_units()
            .enumerate()
            .map(|(pool, units)| u64::from(units) * self.shape.unit_bytes(pool))
            .sum()
    }

    /// By pool, a number above every unit in use.
    pub fn ends(&self) -> Vec<u32> {
        self.allocators.iter().map(Allocator::end).collect()
    }

    /// Renumbers the units in use to lie below these ends, and gives the copies that move them there.
    pub fn compact(&mut self, ends: &[u32]) -> Vec<UnitCopy> {
        let mut copies = Vec::new();
        for (pool, &end) in ends.iter().enumerate() {
            let moves: HashMap<u32, u32> =
                std::iter::from_fn(|| self.allocators[pool].lower_last(end)).collect();
            if moves.is_empty() {
                continue;
            }
            let in_sequences =
                self.sequences.iter_mut().flatten().flat_map(|sequence| &mut sequence.units[pool]);
            let pending = self.copies.iter_mut().filter(|copy| copy.pool == pool);
            let in_copies = pending.flat_map(|copy| [&mut copy.from.0, &mut copy.to.0]);
            for unit in in_sequences.chain(in_copies).chain(self.prefixes.units_mut(pool)) {
                *unit = moves.get(unit).copied().unwrap_or(*unit);
            }
            let bytes = self.shape.pools[pool].unit_bytes();
            copies.extend(moves.into_iter().map(|(from, to)| UnitCopy {
                pool,
                from: (from, 0),
                to: (to, 0),
                bytes,
            }));
        }
        copies
    }

    /// Lengthens a sequence, and drops its drafts.
    pub fn grow(&mut self, id: SequenceId, tokens: u32) {
        let sequence = self.get_mut(id);
        sequence.length += tokens;
        sequence.drafts.clear();
        self.fit_pages(id);
    }

    /// Adds nodes to a sequence's tree, each after an earlier node or after the sequence's end.
    pub fn draft(&mut self, id: SequenceId, parents: &[Option<u32>]) {
        let first_row = self.drafted_rows;
        self.drafted_rows += parents.len() as u32;
        let drafts = &mut self.get_mut(id).drafts;
        for (parent, row) in parents.iter().zip(first_row..) {
            let before = parent.map_or(0, |parent| drafts[parent as usize].ancestors);
            drafts.push(DraftNode { ancestors: before | 1 << drafts.len(), row });
        }
        self.fit_pages(id);
    }

    pub fn drop_drafts(&mut self) {
        self.drafted_rows = 0;
        for place in 0..self.sequences.len() {
            if self.sequences[place].as_ref().is_some_and(|sequence| !sequence.drafts.is_empty()) {
                self.grow(SequenceId(place), 0);
            }
        }
    }

    /// The copies that move the keys and values of a path through a sequence's tree up to its end.
    pub fn path_copies(&self, id: SequenceId, path: &[u32]) -> Vec<UnitCopy> {
        let sequence = self.get(id);
        let mut copies = Vec::new();
        for (pool, kind) in self.shape.pools.iter().enumerate() {
            let Pool::Pages { token_bytes, .. } = *kind else { continue };
            let place_of = |node: u32| {
                let slot = sequence.slot(pool, sequence.length + node);
                (slot / PAGE_TOKENS, u64::from(slot % PAGE_TOKENS) * token_bytes)
            };
            let displaced = (0..).zip(path).filter(|&(place, &node)| place != node);
            copies.extend(displaced.map(|(place, &node)| UnitCopy {
                pool,
                from: place_of(node),
                to: place_of(place),
                bytes: token_bytes,
            }));
        }
        copies
    }

    fn fit_pages(&mut self, id: SequenceId) {
        let (sequence, pools) = self.parts(id);
        let tokens = sequence.length + sequence.drafts.len() as u32;
        for (number, pool, allocator) in pools {
            let table = &mut sequence.units[number];
            let wanted = pool.units_for(tokens) as usize;
            table.drain(wanted.min(table.len())..).for_each(|page| allocator.release(page, Holder::Sequence));
            table.resize_with(wanted, || allocator.allocate(Holder::Sequence));
        }
    }

    /// Frees the pages that have left their windows. No pass may still need them.
    pub fn slide_windows(&mut self, id: SequenceId) {
        let (sequence, pools) = self.parts(id);
        for (number, pool, allocator) in pools {
            let Some(kept) = pool.kept_tokens() else { continue };
            let first_kept = (sequence.length.saturating_sub(kept) / PAGE_TOKENS) as usize;
            for place in sequence.freed_pages(number)..first_kept {
                allocator.release(
                    std::mem::replace(&mut sequence.units[number][place], NO_PAGE),
                    Holder::Sequence,
                );
            }
        }
    }
}
