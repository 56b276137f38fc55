//! The prefix cache: pages that are named by a hash of all the tokens that lead to them.
//!
//! An entry is a full page or the first tokens of one. It holds that page in each pool, and a
//! recurrent state if one was taken at its last token. Each unit ages by itself.

use std::{
    cmp::Reverse,
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use super::allocator::{Allocator, Holder};
use crate::{
    backend::tables::{NO_PAGE, PAGE_TOKENS},
    plan::Pool,
};

const PAGE: usize = PAGE_TOKENS as usize;

/// The hash of no tokens. Long sequences are rotated in another way, so they have their own.
fn root(is_long: bool) -> u128 {
    is_long.into()
}

pub fn common_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

#[derive(Clone, Copy)]
struct Held {
    unit: u32,
    last_used: u64,
}

struct Entry {
    parent: u128,
    /// The pages before it.
    depth: usize,
    tokens: Vec<u32>,
    /// By pool.
    held: Vec<Option<Held>>,
}

/// The longest start of some tokens from which every layer can go on.
#[derive(Default)]
pub struct Hit {
    pub length: usize,
    /// The longest start that was seen before, usable or not.
    pub seen: usize,
    /// An entry for each page that it touches.
    path: Vec<u128>,
}

#[derive(Default)]
pub struct Prefixes {
    entries: HashMap<u128, Entry>,
    children: HashMap<u128, Vec<u128>>,
    /// Secret, so that no client can make tokens that pass for another's.
    keys: [RandomState; 2],
    clock: u64,
}

/// The entries whose units a pool needs, to go on after so many tokens.
pub fn needed_pages(pool: Pool, length: usize) -> std::ops::Range<usize> {
    let end = length.div_ceil(PAGE);
    match pool {
        Pool::States { .. } => end.saturating_sub(1)..end,
        Pool::Pages { window, .. } => {
            window.map_or(0, |window| (length + 1).saturating_sub(window as usize) / PAGE)..end
        }
    }
}

impl Prefixes {
    fn hash(&self, parent: u128, tokens: &[u32]) -> u128 {
        bytemuck::cast(self.keys.each_ref().map(|key| key.hash_one((parent, tokens))))
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn find(&self, pools: &[Pool], tokens: &[u32], is_long: bool) -> Hit {
        let mut path = Vec::new();
        for page in tokens.chunks_exact(PAGE) {
            let hash = self.hash(path.last().copied().unwrap_or(root(is_long)), page);
            if !self.entries.contains_key(&hash) && !self.children.contains_key(&hash) {
                break;
            }
            path.push(hash);
        }
        let mut seen = path.len() * PAGE;
        loop {
            let start = path.len() * PAGE;
            let children =
                self.children.get(path.last().unwrap_or(&root(is_long))).map_or(&[][..], Vec::as_slice);
            let matched = |&child: &u128| {
                (start + common_length(&self.entries[&child].tokens, &tokens[start..]), child)
            };
            let mut ends = Vec::from_iter(children.iter().map(matched).filter(|end| end.0 > start));
            ends.sort_by_key(|end| Reverse(end.0));
            for (length, child) in ends {
                seen = seen.max(length);
                path.push(child);
                if self.can_resume(pools, &path, length) {
                    return Hit { length, seen, path };
                }
                path.pop();
            }
            if path.pop().is_none() {
                return Hit { seen, ..Hit::default() };
            }
        }
    }

    fn can_resume(&self, pools: &[Pool], path: &[u128], length: usize) -> bool {
        let has = |number: usize, depth: usize| {
            self.entries.get(&path[depth]).is_some_and(|entry| entry.held[number].is_some())
        };
        let last = &self.entries[&path[path.len() - 1]];
        let ends_entry = last.depth * PAGE + last.tokens.len() == length;
        // States first, since they are the quickest to rule out.
        let mut pools = Vec::from_iter(pools.iter().enumerate());
        pools.sort_by_key(|(_, pool)| !pool.is_recurrent());
        pools.into_iter().all(|(number, &pool)| {
            (ends_entry || !pool.is_recurrent())
                && needed_pages(pool, length).rev().all(|depth| has(number, depth))
        })
    }

    /// By pool, the hit's page table or its state. They count as used now.
    pub fn units(&mut self, pools: &[Pool], hit: &Hit) -> Vec<Vec<u32>> {
        self.clock += 1;
        let mut tables = Vec::new();
        for (number, &pool) in pools.iter().enumerate() {
            let needed = needed_pages(pool, hit.length);
            let mut table = vec![NO_PAGE; if pool.is_recurrent() { 0 } else { needed.start }];
            for hash in &hit.path[needed] {
                if let Some(held) = self.entries.get_mut(hash).and_then(|entry| entry.held[number].as_mut()) {
                    held.last_used = self.clock;
                    table.push(held.unit);
                }
            }
            tables.push(table);
        }
        tables
    }

    /// Notes that these tokens were computed. `offer` is asked for a pool's unit at a depth, unless
    /// the cache has one, and must have made the cache a holder of what it gives.
    pub fn insert(
        &mut self,
        pools: &[Pool],
        tokens: &[u32],
        is_long: bool,
        mut offer: impl FnMut(usize, usize) -> Option<u32>,
    ) {
        self.clock += 1;
        let last_depth = tokens.len().saturating_sub(1) / PAGE;
        let mut parent = root(is_long);
        for (depth, page) in tokens.chunks(PAGE).enumerate() {
            let hash = self.hash(parent, page);
            let known = self.entries.get(&hash).map(|entry| entry.held.clone());
            let mut held = known.clone().unwrap_or_else(|| vec![None; pools.len()]);
            for (number, &pool) in pools.iter().enumerate() {
                let is_current = match pool.kept_tokens() {
                    _ if pool.is_recurrent() => depth == last_depth,
                    Some(kept) => (depth + 1) * PAGE + kept as usize > tokens.len(),
                    None => true,
                };
                if is_current {
                    let unit = held[number].map(|held| held.unit).or_else(|| offer(number, depth));
                    held[number] = unit.map(|unit| Held { unit, last_used: self.clock });
                }
            }
            if known.is_none() {
                self.children.entry(parent).or_default().push(hash);
            }
            self.entries.insert(hash, Entry { parent, depth, tokens: page.to_vec(), held });
            parent = hash;
        }
        self.forget_if_useless(parent);
    }

    /// Gives up the least recently used quarter of the units that no sequence holds; of a prefix, its
    /// end first. Says whether there were any.
    pub fn evict(&mut self, allocators: &mut [Allocator]) -> bool {
        let mut idle = Vec::new();
        for (&hash, entry) in &self.entries {
            let held = entry.held.iter().enumerate().filter_map(|(pool, held)| Some((pool, (*held)?)));
            let held = held.filter(|(pool, held)| !allocators[*pool].is_live(held.unit));
            idle.extend(held.map(|(pool, held)| {
                (held.last_used, Reverse(entry.depth), Reverse(entry.tokens.len()), pool, hash)
            }));
        }
        idle.sort_unstable();
        for &(.., pool, hash) in &idle[..idle.len().div_ceil(4)] {
            if let Some(held) = self.entries.get_mut(&hash).and_then(|entry| entry.held[pool].take()) {
                allocators[pool].release(held.unit, Holder::PrefixCache);
            }
            self.forget_if_useless(hash);
        }
        !idle.is_empty()
    }

    /// Removes an entry that holds nothing and leads to nothing, and likewise its ancestors.
    fn forget_if_useless(&mut self, mut hash: u128) {
        while let Some(entry) = self.entries.get(&hash)
            && entry.held.iter().all(Option::is_none)
            && !self.children.contains_key(&hash)
        {
            let parent = entry.parent;
            self.entries.remove(&hash);
            let siblings = self.children.entry(parent).or_default();
            siblings.retain(|&sibling| sibling != hash);
            if siblings.is_empty() {
                self.children.remove(&parent);
            }
            hash = parent;
        }
    }

    pub fn clear(&mut self, allocators: &mut [Allocator]) {
        self.children.clear();
        for (_, entry) in self.entries.drain() {
            for (held, allocator) in entry.held.into_iter().zip(&mut *allocators) {
                held.inspect(|held| allocator.release(held.unit, Holder::PrefixCache));
            }
        }
    }

    /// Every mention of a pool's units.
    pub fn units_mut(&mut self, pool: usize) -> impl Iterator<Item = &mut u32> {
        self.entries.values_mut().filter_map(move |entry| Some(&mut entry.held[pool].as_mut()?.unit))
    }
}
