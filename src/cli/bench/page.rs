//! A benchmark's report as plain text, or as Markdown to share.

use crate::{
    bench::{Adapter, Host},
    cli::output,
    error::Result,
    size::Size,
};

#[derive(clap::Args)]
pub struct Page {
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    /// Print Markdown, to paste into an issue or a forum
    #[arg(long, conflicts_with = "json")]
    pub markdown: bool,
}

impl Page {
    pub fn heading(&self, title: &str, host: &Host, device: &Adapter) -> Result<()> {
        let (mark, gap, bullet) = if self.markdown { ("### ", "\n", "- ") } else { ("", "", "") };
        let Host { version, system, cpu, cores, ram_bytes } = host;
        output::print(format_args!(
            "{mark}Sluice {version}: {title}\n{gap}{bullet}device: {device}\n\
             {bullet}host: {cpu}, {cores} cores, {} of RAM, {system}\n\n",
            Size(*ram_bytes)
        ))
    }

    pub fn table(&self, header: &[&str], rows: &[Vec<String>]) -> Result<()> {
        if !self.markdown {
            return output::print_table(header, rows);
        }
        output::print(format_args!("| {} |\n|{}\n", header.join(" | "), "---|".repeat(header.len())))?;
        rows.iter().try_for_each(|row| output::print(format_args!("| {} |\n", row.join(" | "))))
    }
}
