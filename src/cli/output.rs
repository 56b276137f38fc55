//! Results on standard output; warnings and progress on standard error.

use std::{
    fmt::Display,
    io::{IsTerminal, Write},
    path::Path,
    time::{Duration, Instant},
};

use tracing::{Level, Subscriber};
use tracing_subscriber::{
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    prelude::*,
    registry::LookupSpan,
};

use crate::{
    backend::{self, Api, Device, DeviceChoice, gpu::GpuDevice},
    error::{Error, Result},
    scheduler::Event,
    size::Size,
};

/// A terminal obeys control characters, and a model, its files or a path may hold any. They are shown
/// as JSON escapes them, except that a carriage return is dropped.
fn harmless(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        match character {
            '\r' => {}
            '\n' | '\t' => shown.push(character),
            _ if character.is_control() => shown += &format!("\\u{:04x}", u32::from(character)),
            _ => shown.push(character),
        }
    }
    shown
}

/// What goes to a file or a pipe stays as it is.
fn for_stdout(text: impl Display) -> String {
    let text = text.to_string();
    if std::io::stdout().is_terminal() { harmless(&text) } else { text }
}

/// Unlike `print!`, this fails without a panic when the reader has gone.
fn write_out(text: impl Display) -> Result<()> {
    let mut out = std::io::stdout().lock();
    write!(out, "{text}")
        .and_then(|()| out.flush())
        .map_err(Error::io("write to", Path::new("standard output")))
}

pub fn print(text: impl Display) -> Result<()> {
    write_out(for_stdout(text))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(format_args!("{}\n", serde_json::to_string(value).expect("reports are plain data")))
}

pub fn note(text: impl Display) {
    note_inline(format_args!("{text}\n"));
}

pub fn note_inline(text: impl Display) {
    std::io::stderr().write_all(harmless(&text.to_string()).as_bytes()).ok();
}

pub fn download_size(bytes: u64, missing_bytes: u64) -> String {
    match missing_bytes {
        0 => format!("{}, on this machine already", Size(bytes)),
        _ if missing_bytes == bytes => format!("{} to download", Size(bytes)),
        _ => format!("{}, of which {} is still to download", Size(bytes), Size(missing_bytes)),
    }
}

/// Prints rows in columns as wide as their contents.
pub fn print_table(header: &[&str], rows: &[Vec<String>]) -> Result<()> {
    let header: Vec<String> = header.iter().map(|&title| title.into()).collect();
    let all = || std::iter::once(&header).chain(rows);
    let width = |column: usize| all().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..header.len()).map(width));
    all().try_for_each(|row| {
        let cells: Vec<_> =
            row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", widths[column])).collect();
        print(format_args!("{}\n", cells.join("  ").trim_end()))
    })
}

struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, F: for<'a> FormatFields<'a> + 'static> FormatEvent<S, F>
    for Plain
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, F>,
        mut out: Writer<'_>,
        event: &tracing::Event<'_>,
    ) -> std::fmt::Result {
        out.write_str(if *event.metadata().level() == Level::WARN { "warning: " } else { "" })?;
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        writeln!(out, "{}", harmless(&message))
    }
}

/// `SLUICE_LOG=debug` shows more.
pub fn show_warnings() {
    let level = std::env::var("SLUICE_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(Level::INFO);
    let lines = tracing_subscriber::fmt::layer().event_format(Plain).with_writer(std::io::stderr);
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("sluice", level)).init();
}

pub fn open_device(choice: &DeviceChoice) -> Result<std::sync::Arc<dyn Device>> {
    let device = backend::open(choice)?;
    let Some(GpuDevice { gpu, .. }) = GpuDevice::of(&*device) else { return Ok(device) };
    if gpu.info.software {
        tracing::warn!(
            "{} is a software adapter: the answers are right, but --device cpu or a GPU is far faster",
            gpu.info.name
        );
    }
    if gpu.info.backend == Api::Dx12 && !gpu.capabilities.subgroups && !gpu.info.software {
        tracing::warn!(
            "DX12 has no subgroup or half-precision kernels without Microsoft's DXC compiler; put its \
             dxcompiler.dll on the PATH, or use --backend vulkan"
        );
    }
    Ok(device)
}

/// Shows how far slow work has come, after the text on the current line, and takes itself away.
pub struct Progress {
    started: Instant,
    drawn: Instant,
    visible: bool,
    /// The terminal's width and the answer's last line, if standard error is a terminal.
    terminal: Option<(usize, String)>,
}

impl Progress {
    pub fn new() -> Self {
        // Asking for colours also turns escape codes on in a Windows console.
        let term = console::Term::stderr();
        let terminal = term.features().colors_supported().then(|| (term.size().1.into(), String::new()));
        Self { started: Instant::now(), drawn: Instant::now(), visible: false, terminal }
    }

    /// Prints some of the answer in the counter's place.
    pub fn print(&mut self, text: &str) -> Result<()> {
        self.print_styled(text, &console::Style::new())
    }

    pub fn print_styled(&mut self, text: &str, style: &console::Style) -> Result<()> {
        self.clear();
        let text = &for_stdout(text);
        if let Some((_, line)) = self.terminal.as_mut().filter(|_| std::io::stdout().is_terminal()) {
            line.push_str(text);
            line.drain(..line.rfind('\n').map_or(0, |newline| newline + 1));
        }
        write_out(style.apply_to(text))
    }

    /// Shows any event but text.
    pub fn follow(&mut self, event: Event) {
        match event {
            Event::Pictures(share) => self.show("pictures", share),
            Event::Prompt(share) => self.show("prompt", share),
            Event::Pass(share) => self.show("token", share),
            Event::Text(_) => {}
        }
    }

    pub fn show(&mut self, what: &str, share: f32) {
        self.show_text(format_args!("{what} {:.0}%", share * 100.0));
    }

    pub fn show_text(&mut self, text: impl Display) {
        // A log gets a line now and then; a terminal, a counter.
        let (delay, interval) = if self.terminal.is_some() { (700, 100) } else { (10_000, 10_000) };
        if self.started.elapsed() < Duration::from_millis(delay)
            || self.drawn.elapsed() < Duration::from_millis(interval)
        {
            return;
        }
        self.drawn = Instant::now();
        let text = format!("[{text}]");
        let Some((width, line)) = &self.terminal else { return note(text) };
        // A counter that wrapped, or that stood in the last column, would overwrite the answer.
        if column_after(line, *width) + text.len() + 2 < *width {
            self.visible = true;
            // Wrapping is off meanwhile, for an answer that reaches the terminal through a pipe.
            let counter = format!("\x1b7\x1b[?7l\x1b[K {text}\x1b[?7h\x1b8");
            std::io::stderr().write_all(counter.as_bytes()).ok();
        }
    }

    pub fn clear(&mut self) {
        if std::mem::take(&mut self.visible) {
            write!(std::io::stderr(), "\x1b[K").ok();
        }
        self.started = Instant::now();
    }
}

/// Where a terminal's cursor stands after a line. At `width`, the next character wraps.
fn column_after(line: &str, width: usize) -> usize {
    line.chars().fold(0, |column, character| match character {
        '\r' => 0,
        '\t' => (column + 1).next_multiple_of(8).min(width.saturating_sub(1)).max(column),
        _ if character.is_control() => column,
        _ => {
            let cells = console::measure_text_width(character.encode_utf8(&mut [0; 4]));
            if column + cells > width { cells } else { column + cells }
        }
    })
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cursor_follows_tabs_wide_characters_and_wrapping() {
        let lines = ["", "a\tb", "\t\t", "abc\rd", "0123456789", "0123456789a", "012345678水"];
        assert_eq!(lines.map(|line| column_after(line, 10)), [0, 9, 9, 1, 10, 1, 2]);
    }
}
