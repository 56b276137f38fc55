//! `sluice bench`: measures this machine.

mod kernels;
mod link;
mod model;
mod page;

use super::outcome::Outcome;

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is only ever one")]
pub enum Command {
    /// Every kernel against the adapter's copy bandwidth and arithmetic peak; or tune them
    Kernels(kernels::Args),
    /// The disk's rate, and the upload rate by each path
    Link(link::Args),
    /// A model streamed against resident, with prefetch on and off
    Model(model::Args),
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::Kernels(args) => kernels::run(&args),
        Command::Link(args) => link::run(&args),
        Command::Model(args) => model::run(&args),
    }
}
