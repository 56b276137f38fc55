//! Gets each tile onto the device in time: the tiers, the readers, prefetching and the expert cache.

mod experts;
mod order;
mod probe;
mod read_rate;
mod readers;
mod residence;
mod streamer;
mod throttle;
mod tiers;
mod transit;
mod trial;

pub use experts::ExpertCache;
pub use order::Order;
pub use probe::{choose_upload, measure_once, pinning_pays};
pub use read_rate::read_rate;
pub use streamer::{StreamOptions, Streamer};
pub use tiers::{Streamers, Tiers, divide};
pub use trial::Trial;
