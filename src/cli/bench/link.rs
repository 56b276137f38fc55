//! `sluice bench link`.

use std::path::PathBuf;

use serde::Serialize;

use super::page::Page;
use crate::{
    bench::{
        Adapter, Host,
        link::{self, DiskRates, UploadRate},
        sheet,
    },
    check::case::Harness,
    cli::{
        flags::DeviceFlags,
        outcome::{INTERRUPT, Outcome},
        output,
    },
    error::{Error, Result},
    plan,
    size::Size,
    system,
};

#[derive(clap::Args)]
pub struct Args {
    /// A folder on the disk that holds the models; a test file is written there and deleted
    /// [default: Sluice's cache folder]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The test file's size; 0 leaves the disk out
    #[arg(long, value_name = "SIZE", default_value = "2GiB")]
    size: Size,
    /// Also write this machine's rates to a file, for `sluice plan --machine`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    page: Page,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(Serialize)]
struct Report {
    host: Host,
    device: Adapter,
    disk: Option<DiskRates>,
    uploads: Vec<UploadRate>,
}

pub fn run(args: &Args) -> Outcome {
    if let Some(path) = &args.save {
        // A bad path fails before the wait, and an old file stays whole until then.
        std::fs::File::options().create(true).append(true).open(path).map_err(Error::io("write", path))?;
    }
    let device = output::open_device(&args.device.choice())?;
    let mut harness = Harness::new(&device, &INTERRUPT)?;
    let folder = args.dir.clone().or_else(system::cache_folder).unwrap_or_else(|| ".".into());
    let disk = (args.size.0 > 0).then(|| {
        output::note("timing the disk");
        link::disk(&folder, args.size.0, harness.backend.monitor())
    });
    let disk = disk.transpose()?;
    let uploads = device.uploads().into_iter().map(|upload| {
        output::note(format_args!("timing the {} upload path", upload.name()));
        link::upload(&mut harness, upload)
    });
    let uploads = uploads.collect::<Result<_>>()?;
    let report = Report { host: Host::here(), device: Adapter::of(&*device), disk, uploads };
    if let Some(path) = &args.save {
        let measured = |disk: &DiskRates| plan::DiskRates {
            bytes_per_second: 1e9 * disk.readers_gb_per_second,
            is_cached: false,
        };
        let disk = report.disk.as_ref().map_or(plan::DiskRates::ASSUMED, measured);
        let sheet = sheet::describe(&device, args.device.choice().threads, disk, &INTERRUPT)?;
        let text = serde_json::to_string_pretty(&sheet).expect("plain data") + "\n";
        std::fs::write(path, text).map_err(Error::io("write", path))?;
    }
    if args.page.json {
        return Ok(output::print_json(&report)?);
    }
    args.page.heading("the disk and the link", &report.host, &report.device)?;
    if let Some(DiskRates { direct_gb_per_second: direct, readers_gb_per_second: readers }) = report.disk {
        let share = 100.0 * readers / direct;
        output::print(format_args!(
            "disk: {direct:.2} GB/s by direct reads; Sluice's readers reach {readers:.2} ({share:.0}%)\n\n"
        ))?;
    }
    let rows = report.uploads.iter().map(|rate| {
        let times = [rate.transfer_seconds, rate.compute_seconds, rate.both_seconds]
            .map(|seconds| format!("{:.1}", 1e3 * seconds));
        [
            &[rate.upload.name().into(), format!("{:.2}", rate.gb_per_second)],
            &times[..],
            &[format!("{:.0}%", 100.0 * rate.overlap)],
        ]
        .concat()
    });
    Ok(args.page.table(
        &["upload", "GB/s", "transfer ms", "64 rows ms", "both ms", "overlap"],
        &Vec::from_iter(rows),
    )?)
}
