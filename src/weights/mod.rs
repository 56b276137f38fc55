//! Gets each tile onto the device in time: the tiers, the readers, prefetching and the expert cache.

mod experts;
mod probe;
mod read_rate;
mod readers;
mod residence;
mod streamer;
mod tiers;
mod transit;
mod trial;

pub use experts::ExpertCache;
pub use probe::{choose_upload, pinning_pays};
pub use read_rate::read_rate;
pub use streamer::StreamOptions;
pub use tiers::Tiers;
pub use trial::Trial;
