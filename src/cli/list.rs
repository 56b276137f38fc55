//! `sluice list`: what lies on the disk.

use std::path::PathBuf;

use serde::Serialize;

use super::{flags::StoreFlags, outcome::Outcome, output};
use crate::{
    checkpoint::{
        hub::{Download, State, downloads},
        usage::bytes_in,
    },
    compress::{KeptCopy, kept_copies},
    model,
    size::Size,
    system,
};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    store: StoreFlags,
    /// Count this prompt cache too
    #[arg(long, value_name = "DIR")]
    prompt_cache: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    downloads: Vec<Download>,
    compressed: Vec<KeptCopy>,
    caches: Vec<Cache>,
}

#[derive(Serialize)]
struct Cache {
    name: &'static str,
    bytes: u64,
    path: String,
}

fn caches(prompt_cache: Option<PathBuf>) -> Vec<Cache> {
    let own = |name| Some(system::cache_folder()?.join(name));
    let all = [
        ("shaders and timings", own(system::ADAPTERS_FOLDER)),
        ("typed chat lines", own(system::CHAT_HISTORY)),
        ("prompt cache", prompt_cache),
    ];
    let cache = |(name, path): (_, Option<PathBuf>)| {
        path.filter(|path| path.exists()).map(|path| Cache {
            name,
            bytes: bytes_in(&path),
            path: path.to_string_lossy().into(),
        })
    };
    all.into_iter().filter_map(cache).collect()
}

pub fn run(args: &Args) -> Outcome {
    let report = Report {
        downloads: downloads(&args.store.hub(), model::is_known)?,
        compressed: kept_copies(args.store.shard_dir.as_deref()),
        caches: caches(args.prompt_cache.clone()),
    };
    if args.json {
        return Ok(output::print_json(&report)?);
    }
    let downloads = report.downloads.iter().map(|download| {
        let state = match download.state {
            State::Ready => "model",
            State::Adapter => "LoRA adapter",
            State::Incomplete => "incomplete download",
            State::Other => "other files",
        };
        (download.name.as_str(), download.bytes, state.to_owned())
    });
    let copies = report
        .compressed
        .iter()
        .map(|copy| (copy.name.as_str(), copy.bytes, format!("compressed copy in {}", copy.folder)));
    let caches =
        report.caches.iter().map(|cache| (cache.name, cache.bytes, format!("cache in {}", cache.path)));
    let mut rows = Vec::from_iter(downloads.chain(copies).chain(caches));
    if !rows.is_empty() {
        rows.push(("in all", rows.iter().map(|row| row.1).sum(), String::new()));
        let cells = rows
            .into_iter()
            .map(|(name, bytes, kind)| vec![name.into(), format!("{:>10}", Size(bytes)), kind]);
        output::print_table(&["name", "      size", "kind"], &Vec::from_iter(cells))?;
    }
    if report.downloads.is_empty() {
        output::note("no model is downloaded yet; `sluice pull OWNER/REPO` adds one");
    }
    Ok(())
}
