//! `sluice rm`: removes downloads and compressed copies.

use std::{io::IsTerminal, path::Path};

use super::{
    flags::StoreFlags,
    input,
    outcome::{Failure, Outcome},
    output,
};
use crate::{
    checkpoint::hub::Removal,
    compress::{KeptCopy, kept_copies},
    error::{Error, Result},
    size::Size,
};

#[derive(clap::Args)]
pub struct Args {
    /// As `sluice list` shows them; OWNER/REPO with no :QUANT means all of its files
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    store: StoreFlags,
}

enum Doomed {
    Download(Removal),
    Copy(KeptCopy),
}

impl Doomed {
    fn find(name: &str, store: &StoreFlags) -> Result<Self> {
        if let Some(copy) = kept_copies(store.shard_dir.as_deref()).into_iter().find(|copy| copy.name == name)
        {
            return Ok(Self::Copy(copy));
        }
        // As everywhere, a path means itself.
        if Path::new(name).exists() {
            return Err(Error::InvalidInput(format!(
                "{name} is a path here, and `sluice rm` removes only what `sluice list` shows; give a download's full name"
            )));
        }
        let unknown =
            || Error::InvalidInput(format!("{name} is not downloaded; `sluice list` shows what is"));
        Removal::find(name, &store.hub())?.map(Self::Download).ok_or_else(unknown)
    }

    fn label(&self) -> String {
        match self {
            Self::Download(removal) if removal.name.contains(':') => {
                format!("{} ({})", removal.name, Size(removal.bytes))
            }
            Self::Download(removal) => format!("{} (all its files, {})", removal.name, Size(removal.bytes)),
            Self::Copy(copy) => format!("the compressed copy {} ({})", copy.name, Size(copy.bytes)),
        }
    }

    fn remove(&self, store: &StoreFlags) -> Result<()> {
        let removal = match self {
            Self::Copy(copy) => return copy.remove(),
            Self::Download(removal) => removal,
        };
        removal.perform()?;
        let is_orphan = |copy: &&KeptCopy| {
            let source = Path::new(&copy.source);
            source.starts_with(removal.folder()) && !source.exists()
        };
        for copy in kept_copies(store.shard_dir.as_deref()).iter().filter(is_orphan) {
            output::note(format_args!(
                "its compressed copy stays in {}; `sluice rm {}` removes it",
                copy.folder, copy.name
            ));
        }
        Ok(())
    }
}

pub fn run(args: &Args) -> Outcome {
    // A slip in any name removes nothing.
    args.names.iter().try_for_each(|name| Doomed::find(name, &args.store).map(drop))?;
    for name in &args.names {
        // An earlier removal may have changed what this one covers.
        let doomed = Doomed::find(name, &args.store)?;
        let label = doomed.label();
        if !args.yes && !std::io::stdin().is_terminal() {
            return Err(Failure::Usage(format!(
                "there is no terminal to ask on; add --yes to remove {label}"
            )));
        }
        if args.yes || input::confirm(&format!("remove {label}?"))? {
            doomed.remove(&args.store)?;
            output::print(format_args!("removed {label}\n"))?;
        } else {
            output::note(format_args!("kept {label}"));
        }
    }
    Ok(())
}
