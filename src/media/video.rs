//! Videos, which the `ffmpeg` program decodes.

use std::{
    ffi::OsString,
    io::{BufRead, BufReader, ErrorKind},
    path::Path,
    process::{Command, Stdio},
};

use image::RgbImage;

use super::limits::{MAX_PIXELS, refusal};
use crate::error::{Error, Result};

/// Containers that hold their own frames. A playlist would have ffmpeg open other files.
const FORMATS: &str = "mov,matroska,avi,mpegts,mpeg,flv,ogg,gif,asf";
/// A packet that is only there for its neighbours, before the start of a trimmed video.
const DISCARDED: u32 = 4;
const NO_TIME: i64 = i64::MIN;

pub struct Video {
    pub name: String,
    input: OsString,
    pub frames: u32,
    pub frames_per_second: f64,
}

impl Video {
    /// Counts the frames without decoding them.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        if !path.metadata().map_err(Error::io("read", path))?.is_file() {
            return Err(refusal(&name, "is not a file"));
        }
        // With this prefix no name can be taken for a protocol or an option.
        let mut input = OsString::from("file:");
        input.push(std::path::absolute(path).map_err(Error::io("read", path))?);
        let mut video = Self { name, input, frames: 0, frames_per_second: 0.0 };
        let mut tick = 0.0;
        let mut packets = Vec::new();
        video.run(&["-c", "copy", "-f", "framecrc"], |listing| {
            for line in listing.lines().map_while(Result::ok) {
                match line.strip_prefix("#tb 0: ").and_then(|base| base.split_once('/')) {
                    Some((ticks, second)) => {
                        tick = ticks.parse().unwrap_or(0.0) / second.parse().unwrap_or(1.0)
                    }
                    None => packets.extend(packet_times(&line)),
                }
            }
            Ok(())
        })?;
        // AVI and MPEG may record only when a frame is decoded.
        let column = usize::from(packets.iter().all(|[_, shown]| *shown != NO_TIME));
        let times = packets.iter().map(|times| times[column]);
        // What would be shown before the first key frame cannot be decoded.
        let first = times.clone().find(|&time| time != NO_TIME).unwrap_or(0);
        let last = times.clone().fold(first, i64::max);
        video.frames = 1 + times.filter(|&time| time > first).count() as u32;
        if first >= last || tick <= 0.0 {
            return Err(refusal(&video.name, "has fewer than two frames; give a single picture as an image"));
        }
        video.frames_per_second = frame_rate(video.frames, (last as f64 - first as f64) * tick, tick);
        Ok(video)
    }

    /// Gives `take` the frames with these ascending numbers, upright.
    pub fn decode(&self, numbers: &[u32], mut take: impl FnMut(RgbImage) -> Result<()>) -> Result<()> {
        let filter = format!("select='{}',setpts=N/TB", any_of(numbers));
        let options = ["-vf", &filter, "-r", "1", "-pix_fmt", "rgb24", "-c:v", "ppm", "-f", "image2pipe"];
        let decoded = self.run(&options, |frames| {
            let mut frames = std::iter::from_fn(|| read_frame(frames));
            let count = frames
                .by_ref()
                .take(numbers.len())
                .try_fold(0, |count, frame| take(frame).map(|()| count + 1))?;
            Ok(count + frames.count())
        })?;
        match decoded < numbers.len() {
            true => {
                Err(refusal(&self.name, "is damaged (some frames do not decode); save or download it again"))
            }
            false => Ok(()),
        }
    }

    fn run<T>(&self, options: &[&str], read: impl FnOnce(&mut dyn BufRead) -> Result<T>) -> Result<T> {
        let mut command = Command::new("ffmpeg");
        command.args([
            "-nostdin",
            "-v",
            "error",
            "-protocol_whitelist",
            "file",
            "-format_whitelist",
            FORMATS,
        ]);
        command.args(["-max_pixels", &MAX_PIXELS.to_string(), "-i"]).arg(&self.input);
        command.args(["-map", "0:V:0"]).args(options).arg("pipe:1");
        let started = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = started.map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => Error::Unsupported(
                "a video needs the ffmpeg program, which is not on the PATH; install it (Debian and Ubuntu: apt \
                 install ffmpeg)"
                    .into(),
            ),
            _ => Error::io("run", Path::new("ffmpeg"))(cause),
        })?;
        let (output, log) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        let complaint = std::thread::spawn(|| {
            BufReader::new(log)
                .split(b'\n')
                .map_while(Result::ok)
                .reduce(|first, _| first)
                .unwrap_or_default()
        });
        let outcome = read(&mut BufReader::new(output));
        if outcome.is_err() {
            child.kill().ok();
        }
        let status = child.wait().map_err(Error::io("run", Path::new("ffmpeg")))?;
        let complaint = complaint.join().unwrap_or_default();
        match outcome? {
            value if status.success() => Ok(value),
            _ => Err(refusal(
                &self.name,
                format_args!(
                    "is damaged or no video; ffmpeg says: {}",
                    String::from_utf8_lossy(&complaint).trim()
                ),
            )),
        }
    }
}

/// A line lists a packet's stream, decoding time, showing time, and later any flags.
fn packet_times(line: &str) -> Option<[i64; 2]> {
    let mut fields = line.strip_prefix("0,")?.split(',').map(str::trim);
    let times = [fields.next()?.parse().ok()?, fields.next()?.parse().ok()?];
    let flags = fields.find_map(|field| u32::from_str_radix(field.strip_prefix("F=0x")?, 16).ok());
    (flags.unwrap_or(0) & DISCARDED == 0).then_some(times)
}

/// Times are rounded to ticks, so a usual rate that explains them to a tick is the true one.
fn frame_rate(frames: u32, first_to_last: f64, tick: f64) -> f64 {
    let steps = f64::from(frames - 1);
    let measured = steps / first_to_last;
    let miss = |rate: f64| (steps / rate - first_to_last).abs();
    let usual = [measured.round(), (measured * 1.001).round() / 1.001]
        .into_iter()
        .min_by(|a, b| miss(*a).total_cmp(&miss(*b)));
    usual.filter(|&rate| miss(rate) <= tick.min(1e-3)).unwrap_or(measured)
}

/// A balanced sum, since ffmpeg limits how deep an expression may be.
fn any_of(numbers: &[u32]) -> String {
    match numbers.split_at(numbers.len() / 2) {
        ([], [number]) => format!("eq(n,{number})"),
        (low, high) => format!("({}+{})", any_of(low), any_of(high)),
    }
}

/// ffmpeg writes a PPM's header as three lines.
fn read_frame(frames: &mut dyn BufRead) -> Option<RgbImage> {
    let size = frames.lines().take(3).collect::<Result<Vec<_>, _>>().ok()?.into_iter().nth(1)?;
    let (width, height) = size.split_once(' ')?;
    let mut frame = RgbImage::new(width.parse().ok()?, height.parse().ok()?);
    frames.read_exact(&mut frame).ok().map(|()| frame)
}
