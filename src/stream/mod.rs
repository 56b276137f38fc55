//! Gets each tile onto the device in time: cutting, placing, reading and uploading.

mod kept;
mod parcels;
mod placement;
mod popular;
mod probe;
mod read_rate;
mod readers;
mod streamer;
mod transit;
mod trial;

pub use parcels::Parcels;
pub use placement::{Home, Layout, place};
pub use probe::{choose_upload, pinning_pays, uploads};
pub use read_rate::read_rate;
pub use streamer::{StreamOptions, Streamer};
pub use transit::Upload;
pub use trial::Trial;
