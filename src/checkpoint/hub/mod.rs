//! Finds a model in a folder or on the Hugging Face hub, and downloads what it needs.

mod address;
mod cache;
mod client;
mod digest;
mod download;
mod files;
mod local;
mod options;
mod proxy;
mod quantizations;
mod refusal;
mod remote;
mod repository;
mod settings;

#[cfg(test)]
mod mock;
#[cfg(test)]
mod mock_proxy;
#[cfg(test)]
mod tests;

pub use cache::create_parent;
pub use files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODULES, POOLING_CONFIG};
pub use files::{Index, NAMED_TEMPLATES, is_named_template, names_in, shard_names, shards_with};
pub use local::{LocalModel, local_models};
pub use options::HubOptions;
pub use quantizations::is_gguf;
pub use repository::Repository;
