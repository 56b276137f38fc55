//! Describes the machine's cards without opening them.

use serde::Serialize;

use super::{
    adapter::{CardKind, cards, driver_of},
    heaps,
    opening::offered_features,
};
use crate::backend::info::Api;

#[derive(Serialize)]
pub struct CardDescription {
    pub index: usize,
    pub name: String,
    pub kind: CardKind,
    pub software: bool,
    pub total_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    /// The preferred one first.
    pub backends: Vec<AdapterDescription>,
}

#[derive(Serialize)]
pub struct AdapterDescription {
    pub backend: Api,
    pub driver: String,
    pub features: Vec<&'static str>,
}

pub fn describe_cards() -> Vec<CardDescription> {
    let features = [
        (wgpu::Features::SUBGROUP, "subgroups"),
        (wgpu::Features::SHADER_F16, "f16"),
        (wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX, "cooperative matrices"),
        (wgpu::Features::TIMESTAMP_QUERY, "timestamps"),
    ];
    let describe = |adapter: &wgpu::Adapter| AdapterDescription {
        backend: Api::of(&adapter.get_info()),
        driver: driver_of(adapter),
        features: features
            .iter()
            .filter(|feature| offered_features(adapter).contains(feature.0))
            .map(|feature| feature.1)
            .collect(),
    };
    let cards = cards().into_iter().enumerate().map(|(index, card)| {
        let info = card.adapters[0].get_info();
        let memory = card.adapters.iter().find_map(heaps::query);
        CardDescription {
            index,
            kind: CardKind::of(&info),
            software: CardKind::of(&info) == CardKind::Software,
            name: info.name,
            total_bytes: memory.map(|memory| memory.total_bytes),
            free_bytes: memory.map(|memory| memory.free_bytes),
            backends: card.adapters.iter().map(describe).collect(),
        }
    });
    cards.collect()
}
