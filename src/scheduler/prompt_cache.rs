//! Moves a sequence's cache to the disk and back, in whole blocks.

use std::{ops::Range, time::Instant};

use super::job::{Job, Running};
use crate::{
    backend::tables::PAGE_TOKENS,
    error::Result,
    kv::{
        SequenceId,
        disk::{BLOCK_TOKENS, Digest, Folder, Kind, Name, digest_of, names},
        needed_pages,
    },
    plan::Pool,
    runtime::{PassSize, Retention, Runtime},
};

/// A state costs a pause in the prefill and a large file, so it must save so many tokens.
const WORTH_A_STATE: usize = 256;

pub struct PromptCache {
    pub folder: Folder,
    /// Of all that decides the cache's content, but the tokens.
    pub model: Digest,
}

/// What one file holds: by pool, some places in a sequence's table.
struct Part(Vec<Range<usize>>);

fn keeps_all(pool: &Pool) -> bool {
    matches!(pool, Pool::Pages { window: None, .. })
}

impl Part {
    fn of(runtime: &Runtime, kind: Kind, block: usize) -> Self {
        let end = (block + 1) * BLOCK_TOKENS;
        let places = |pool: &Pool| match kind {
            _ if keeps_all(pool) != (kind == Kind::Pages) => 0..0,
            Kind::Pages => (end - BLOCK_TOKENS) / PAGE_TOKENS as usize..end / PAGE_TOKENS as usize,
            Kind::State if pool.is_recurrent() => 0..1,
            Kind::State => needed_pages(*pool, end),
        };
        Self(runtime.kv.shape.pools.iter().map(places).collect())
    }

    fn bytes(&self, runtime: &Runtime) -> u64 {
        self.0
            .iter()
            .enumerate()
            .map(|(pool, places)| places.len() as u64 * runtime.kv.shape.unit_bytes(pool))
            .sum()
    }

    fn units(&self, runtime: &Runtime, sequence: SequenceId) -> Vec<Vec<u32>> {
        self.0
            .iter()
            .zip(&runtime.kv.get(sequence).units)
            .map(|(places, table)| table[places.clone()].to_vec())
            .collect()
    }
}

impl PromptCache {
    fn names(&self, job: &Job, tokens: usize, is_long: bool) -> Vec<Name> {
        names(digest_of(&(self.model, is_long)), &job.tokens[..tokens], &job.picture_digests)
    }

    /// Replaces the job's sequence if the disk has clearly more of its prompt. Gives the lengths at which the
    /// prefill should pause for a state.
    pub fn restore(
        &self,
        runtime: &mut Runtime,
        job: &mut Job,
        sequence: &mut SequenceId,
        retention: Retention,
    ) -> Vec<usize> {
        let in_memory = runtime.kv.get(*sequence).length as usize;
        let is_long = runtime.kv.shape.is_long(job.tokens.len());
        let names = self.names(job, job.reusable_tokens().len(), is_long);
        let needs_state = !runtime.kv.shape.pools.iter().all(keeps_all);
        let stored = names.iter().take_while(|name| self.folder.has(name, Kind::Pages)).count();
        let mut blocks = stored;
        loop {
            let can_resume =
                |&blocks: &usize| !needs_state || self.folder.has(&names[blocks - 1], Kind::State);
            blocks = (1..=blocks).rev().find(can_resume).unwrap_or(0);
            // All of it is read again, so a little more is not worth it.
            if blocks * BLOCK_TOKENS <= in_memory + in_memory / 16 {
                break;
            }
            runtime.kv.close(*sequence);
            *sequence =
                runtime.kv.open_unwritten((blocks * BLOCK_TOKENS) as u32, job.expected_length(), is_long);
            blocks = match self.fill(runtime, job, *sequence, &names[..blocks], needs_state, retention) {
                Ok(None) => break,
                Ok(Some(damaged)) => {
                    // What damaged one file may have damaged the rest, and they are all computed again anyway.
                    self.folder.remove(&names[damaged..]);
                    damaged
                }
                // The pass that follows meets any lasting fault again.
                Err(_) => 0,
            };
            runtime.kv.close(*sequence);
            *sequence = runtime.kv.open(job.reusable_tokens(), job.expected_length());
        }
        let mut reached = runtime.kv.get(*sequence).length as usize;
        // Pages with no state after them are a start that has come twice.
        let ends = [Some(stored * BLOCK_TOKENS), job.shared_start, Some(usize::MAX)];
        let last = job.turn_snapshot.unwrap_or(usize::MAX).min(names.len() * BLOCK_TOKENS);
        let mut pauses =
            Vec::from_iter(ends.into_iter().flatten().map(|end| end.min(last) / BLOCK_TOKENS * BLOCK_TOKENS));
        pauses.sort_unstable();
        pauses.retain(|&end| {
            let is_worthwhile = needs_state && end >= reached + WORTH_A_STATE;
            reached = if is_worthwhile { end } else { reached };
            is_worthwhile
        });
        pauses
    }

    /// Gives the first block that is missing or damaged, if there is one.
    fn fill(
        &self,
        runtime: &mut Runtime,
        job: &mut Job,
        sequence: SequenceId,
        names: &[Name],
        needs_state: bool,
        retention: Retention,
    ) -> Result<Option<usize>> {
        runtime.reserve(&[], PassSize::new(1, 1), retention)?;
        job.started.get_or_insert_with(|| (Instant::now(), runtime.counts()));
        let state = needs_state.then_some((names.len() - 1, Kind::State));
        for (block, kind) in (0..names.len()).map(|block| (block, Kind::Pages)).chain(state) {
            let part = Part::of(runtime, kind, block);
            let Some(content) = self.folder.read(&names[block], kind, part.bytes(runtime)) else {
                return Ok(Some(block));
            };
            runtime.write_cache(&part.units(runtime, sequence), &content)?;
        }
        self.folder.touch(names);
        Ok(None)
    }

    /// Stores the blocks that the disk lacks. `with_state` is for a sequence that has paused at a block's end.
    pub fn save(&self, runtime: &mut Runtime, running: &Running, with_state: bool) -> Result<()> {
        let Running { job, sequence, computed, .. } = running;
        let mut names = self.names(job, *computed, runtime.kv.get(*sequence).is_long);
        let file_bytes = |kind, block| Folder::file_bytes(Part::of(runtime, kind, block).bytes(runtime));
        let state = names.len().checked_sub(1).filter(|_| with_state);
        let room =
            self.folder.most_bytes.saturating_sub(state.map_or(0, |block| file_bytes(Kind::State, block)));
        names.truncate((room / file_bytes(Kind::Pages, 0)) as usize);
        let pages = (0..names.len()).map(|block| (block, Kind::Pages));
        let state = state.filter(|&block| block < names.len()).map(|block| (block, Kind::State));
        let lacking =
            Vec::from_iter(pages.chain(state).filter(|&(block, kind)| !self.folder.has(&names[block], kind)));
        self.folder.touch(&names);
        if lacking.is_empty() {
            return Ok(());
        }
        self.folder.make_room(lacking.iter().map(|&(block, kind)| file_bytes(kind, block)).sum());
        for (block, kind) in lacking {
            let units = Part::of(runtime, kind, block).units(runtime, *sequence);
            self.folder.write(&names[block], kind, runtime.read_cache(&units)?);
        }
        self.folder.touch(&names);
        self.folder.make_room(0);
        Ok(())
    }
}
