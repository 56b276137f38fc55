//! Which pages and which recurrent state belong to which sequence.
//!
//! A sequence only grows, so its full pages never change and forks can share them. Drafted tokens
//! lie after its end, as a branch, until some are accepted.

use std::collections::BTreeSet;

use crate::{kernels::attention::PAGE_TOKENS, program::Memory};

/// The kernels' masks have so many bits.
pub const MAX_BRANCH: u32 = 128;

/// Also the number of the sequence's recurrent state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SequenceId(pub(super) u32);

#[derive(Default)]
pub struct Sequence {
    pub pages: Vec<u32>,
    pub length: u32,
    /// For each node, a bit for itself and for each of its ancestors.
    pub branch: Vec<u128>,
}

impl Sequence {
    /// Where in the cache a token lies.
    pub fn slot(&self, index: u32) -> u32 {
        self.pages[(index / PAGE_TOKENS) as usize] * PAGE_TOKENS + index % PAGE_TOKENS
    }
}

/// A copy within every stage's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// Cache slots that lie in one page on either side.
    Tokens {
        from: u32,
        to: u32,
        count: u32,
    },
    State {
        from: u32,
        to: u32,
    },
}

/// Numbers from 0, the lowest free one first, so that those in use stay in the first buffers.
#[derive(Default)]
struct Pool {
    users: Vec<u32>,
    free: BTreeSet<u32>,
}

impl Pool {
    fn take(&mut self) -> u32 {
        let number = self.free.pop_first().unwrap_or(self.end());
        self.users.resize(self.users.len().max(number as usize + 1), 0);
        self.share(number)
    }

    fn share(&mut self, number: u32) -> u32 {
        self.users[number as usize] += 1;
        number
    }

    fn give_back(&mut self, number: u32) {
        self.users[number as usize] -= 1;
        if self.users[number as usize] == 0 {
            self.free.insert(number);
        }
        while self.users.pop_if(|users| *users == 0).is_some() {
            self.free.remove(&self.end());
        }
    }

    fn end(&self) -> u32 {
        self.users.len() as u32
    }
}

#[derive(Default)]
pub struct Sequences {
    sequences: Vec<Sequence>,
    ids: Pool,
    pages: Pool,
    /// Forks' copies wait for the next pass, so that many forks cost one change of plan. Each
    /// keeps both its ends in use.
    moves: Vec<Move>,
}

impl Sequences {
    pub fn open(&mut self) -> SequenceId {
        let id = self.ids.take();
        self.sequences.resize_with(self.sequences.len().max(id as usize + 1), Sequence::default);
        SequenceId(id)
    }

    /// A new sequence of another's first tokens. A recurrent state can be forked only at its end.
    pub fn fork(&mut self, source: SequenceId, length: u32, is_recurrent: bool) -> SequenceId {
        assert!(length == self.get(source).length || (length < self.get(source).length && !is_recurrent));
        let id = self.open();
        let whole = (length / PAGE_TOKENS) as usize;
        let count = length % PAGE_TOKENS;
        let original = &self.sequences[source.0 as usize].pages;
        let mut pages: Vec<u32> = original[..whole].iter().map(|&page| self.pages.share(page)).collect();
        if count > 0 {
            pages.push(self.pages.take());
            let [from, to] = [original[whole], pages[whole]].map(|page| self.pages.share(page) * PAGE_TOKENS);
            self.moves.push(Move::Tokens { from, to, count });
        }
        if is_recurrent {
            self.moves.push(Move::State { from: self.ids.share(source.0), to: self.ids.share(id.0) });
        }
        self.sequences[id.0 as usize] = Sequence { pages, length, branch: Vec::new() };
        id
    }

    pub fn close(&mut self, id: SequenceId) {
        let sequence = std::mem::take(&mut self.sequences[id.0 as usize]);
        sequence.pages.into_iter().for_each(|page| self.pages.give_back(page));
        self.ids.give_back(id.0);
        // A copy whose target has no other user is of no use, and may be all that keeps its source.
        for place in (0..self.moves.len()).rev() {
            let (pool, ends @ [_, to]) = self.ends(self.moves[place]);
            if pool.users[to as usize] == 1 {
                ends.into_iter().for_each(|end| pool.give_back(end));
                self.moves.remove(place);
            }
        }
    }

    /// The pages or the states that a copy keeps in use.
    fn ends(&mut self, copy: Move) -> (&mut Pool, [u32; 2]) {
        match copy {
            Move::Tokens { from, to, .. } => (&mut self.pages, [from, to].map(|slot| slot / PAGE_TOKENS)),
            Move::State { from, to } => (&mut self.ids, [from, to]),
        }
    }

    pub(super) fn take_moves(&mut self) -> Vec<Move> {
        let moves = std::mem::take(&mut self.moves);
        for &copy in &moves {
            let (pool, ends) = self.ends(copy);
            ends.into_iter().for_each(|end| pool.give_back(end));
        }
        moves
    }

    pub fn get(&self, id: SequenceId) -> &Sequence {
        &self.sequences[id.0 as usize]
    }

    /// The pages and sequences that the cache must have for these sequences to grow by so many tokens.
    pub fn units_after(&self, growth: &[(SequenceId, u32)]) -> (u32, u32) {
        let new_pages = growth.iter().map(|&(id, tokens)| {
            (self.get(id).length + tokens)
                .div_ceil(PAGE_TOKENS)
                .saturating_sub(self.get(id).pages.len() as u32)
        });
        (
            self.pages.end() + new_pages.sum::<u32>().saturating_sub(self.pages.free.len() as u32),
            self.ids.end(),
        )
    }

    /// Lengthens a sequence, and drops its branch.
    pub fn grow(&mut self, id: SequenceId, tokens: u32) {
        let sequence = &mut self.sequences[id.0 as usize];
        sequence.length += tokens;
        sequence.branch.clear();
        self.fit_pages(id);
    }

    /// Adds nodes to the branch, each after an earlier node or after the sequence's end.
    pub(super) fn branch(&mut self, id: SequenceId, parents: &[Option<u32>]) {
        let branch = &mut self.sequences[id.0 as usize].branch;
        for parent in parents {
            branch.push(parent.map_or(0, |parent| branch[parent as usize]) | 1 << branch.len());
        }
        self.fit_pages(id);
    }

    fn fit_pages(&mut self, id: SequenceId) {
        let sequence = &mut self.sequences[id.0 as usize];
        let wanted = (sequence.length + sequence.branch.len() as u32).div_ceil(PAGE_TOKENS) as usize;
        sequence.pages.drain(wanted.min(sequence.pages.len())..).for_each(|page| self.pages.give_back(page));
        sequence.pages.resize_with(wanted, || self.pages.take());
    }

    /// Every unit in use is below this.
    pub fn used(&self, memory: Memory) -> u32 {
        match memory {
            Memory::Cache { .. } => self.pages.end(),
            Memory::Recurrent { .. } => self.ids.end(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_pages_are_used_again_before_the_cache_grows() {
        let mut sequences = Sequences::default();
        let first = sequences.open();
        let second = sequences.open();
        sequences.grow(first, 2 * PAGE_TOKENS);
        sequences.grow(second, 1);
        sequences.close(first);
        assert_eq!(sequences.units_after(&[(second, 3 * PAGE_TOKENS)]), (4, 2));
        sequences.grow(second, 3 * PAGE_TOKENS);
        assert_eq!(sequences.get(second).pages, [2, 0, 1, 3]);
        sequences.close(second);
        assert_eq!(sequences.units_after(&[]), (0, 0));
    }

    #[test]
    fn a_fork_that_is_closed_before_its_copy_frees_all_that_it_took() {
        let mut sequences = Sequences::default();
        let source = sequences.open();
        sequences.grow(source, 3);
        let first = sequences.fork(source, 3, true);
        let second = sequences.fork(first, 3, true);
        sequences.close(first);
        assert_eq!(sequences.units_after(&[]), (3, 3));
        sequences.close(second);
        assert_eq!((sequences.units_after(&[]), sequences.take_moves()), ((1, 1), Vec::new()));
    }

    #[test]
    fn a_fork_shares_full_pages_and_keeps_its_source_until_the_rest_is_copied() {
        let mut sequences = Sequences::default();
        let source = sequences.open();
        sequences.grow(source, PAGE_TOKENS + 3);
        let fork = sequences.fork(source, PAGE_TOKENS + 3, true);
        sequences.close(source);
        assert_eq!(sequences.get(fork).pages, [0, 2]);
        assert_eq!(sequences.units_after(&[(fork, PAGE_TOKENS)]), (4, 2));
        let copies = [
            Move::Tokens { from: PAGE_TOKENS, to: 2 * PAGE_TOKENS, count: 3 },
            Move::State { from: 0, to: 1 },
        ];
        assert_eq!(sequences.take_moves(), copies);
        assert_eq!(sequences.units_after(&[(fork, PAGE_TOKENS)]), (3, 2));
    }
}
