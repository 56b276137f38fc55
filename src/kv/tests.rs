use std::sync::Arc;

use super::{layer::UnitCopy, *};
use crate::plan::{CacheShape, Pool};

const FULL: Pool = Pool::Pages { token_bytes: 16, window: None };
const WINDOWED: Pool = Pool::Pages { token_bytes: 16, window: Some(32) };
const STATES: Pool = Pool::States { bytes: 256 };

fn cache(pools: &[Pool]) -> KvCache {
    let layers = Vec::from_iter(0..pools.len());
    KvCache::new(Arc::new(CacheShape {
        most_short_tokens: None,
        cache_type: Default::default(),
        pools: pools.to_vec(),
        layers,
        stage_layers: Vec::new(),
    }))
}

fn text(first: u32, length: u32) -> Vec<u32> {
    (first..first + length).collect()
}

/// Computes the tokens and keeps them. Gives how many were cached before.
fn compute(cache: &mut KvCache, tokens: &[u32]) -> u32 {
    let sequence = cache.open(&tokens[..tokens.len() - 1], 0);
    let reused = cache.get(sequence).length;
    cache.take_copies();
    cache.grow(sequence, tokens.len() as u32 - reused);
    cache.slide_windows(sequence);
    cache.close_and_keep(sequence, tokens);
    reused
}

#[test]
fn any_number_of_prefixes_are_found_to_the_token() {
    let mut cache = cache(&[FULL]);
    assert!((0..50).all(|first| compute(&mut cache, &text(1000 * first, 41)) == 0));
    assert!((0..50).all(|first| compute(&mut cache, &text(1000 * first, 70)) == 41));
    assert_eq!(compute(&mut cache, &[text(0, 21), text(7, 9)].concat()), 21);
    assert!(cache.clear_prefixes());
    assert_eq!(cache.ends(), [0]);
}

#[test]
fn a_recurrent_state_serves_only_where_it_was_taken() {
    let mut cache = cache(&[FULL, STATES]);
    compute(&mut cache, &text(0, 20));
    compute(&mut cache, &text(0, 48));
    let found = |length| cache.find(&text(0, length)).length;
    assert_eq!([19, 20, 47, 48, 99].map(found), [0, 20, 20, 48, 48]);
    assert_eq!(cache.find(&text(0, 47)).seen, 47);
}

#[test]
fn a_windowed_layer_keeps_its_window_and_resumes_only_near_its_end() {
    let mut cache = cache(&[FULL, WINDOWED]);
    compute(&mut cache, &text(0, 1000));
    assert_eq!(Vec::from_iter(cache.idle_units()), [63, 7]);
    assert_eq!([500, 950, 1000].map(|length| cache.find(&text(0, length)).length), [0, 950, 1000]);
}

#[test]
fn the_least_recently_used_prefix_goes_first_and_from_its_end() {
    let mut cache = cache(&[FULL]);
    compute(&mut cache, &text(0, 64));
    compute(&mut cache, &text(100, 64));
    let reader = cache.open(&text(0, 64), 0);
    cache.close(reader);
    assert!(cache.evict());
    assert_eq!([0, 100].map(|first| cache.find(&text(first, 64)).length), [64, 32]);
    while cache.evict() {}
    assert!(cache.ends() == [0] && !cache.clear_prefixes());
}

#[test]
fn a_sequence_that_is_closed_before_its_copies_frees_all_that_it_took() {
    let mut cache = cache(&[FULL, STATES]);
    compute(&mut cache, &text(0, 3));
    let follower = cache.open(&text(0, 9), 0);
    cache.clear_prefixes();
    assert_eq!(cache.ends(), [2, 2], "the copies keep their sources");
    cache.close(follower);
    assert_eq!((cache.ends(), cache.take_copies()), (vec![0, 0], Vec::new()));
}

#[test]
fn compacting_renumbers_every_holder() {
    let mut cache = cache(&[FULL]);
    let [first, second] = [0, 0].map(|expected| cache.open(&[], expected));
    cache.grow(first, 32);
    cache.grow(second, 16);
    cache.publish(second, &text(0, 16), false);
    cache.close(first);
    assert_eq!(cache.compact(&[1]), [UnitCopy { pool: 0, from: (2, 0), to: (0, 0), bytes: 256 }]);
    let follower = cache.open(&text(0, 16), 0);
    assert!([second, follower].iter().all(|&sequence| cache.get(sequence).units == [[0]]));
}
