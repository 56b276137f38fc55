//! Finds a model in a folder or on the Hugging Face hub, and downloads what it needs.

mod address;
mod cache;
mod choices;
mod client;
mod digest;
mod download;
mod files;
mod inventory;
mod local;
mod options;
mod proxy;
mod quantizations;
mod refusal;
mod remote;
mod removal;
mod repository;
mod settings;
mod short_names;

#[cfg(test)]
mod mock;
#[cfg(test)]
mod mock_proxy;
#[cfg(test)]
mod tests;

pub use cache::create_parent;
pub use choices::{Choices, Quantization};
pub use files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODULES, POOLING_CONFIG};
pub use files::{Index, NAMED_TEMPLATES, is_named_template, names_in, shard_names, shards_with};
pub use inventory::{Download, State, downloads};
pub use local::{LocalModel, local_models};
pub use options::HubOptions;
pub use quantizations::is_gguf;
pub use removal::Removal;
pub use repository::Repository;
pub use short_names::full_name;
