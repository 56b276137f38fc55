//! Reads what the user types, a message at a time.

use std::{io::IsTerminal, path::PathBuf};

use rustyline::{Cmd, DefaultEditor, KeyCode, KeyEvent, Modifiers, error::ReadlineError};

use crate::{
    cli::output,
    error::{Error, Result},
    system,
};

const FENCE: &str = "\"\"\"";

pub struct Editor {
    lines: DefaultEditor,
    /// What comes through a pipe is no one's history.
    history: Option<PathBuf>,
}

fn unreadable(cause: ReadlineError) -> Error {
    Error::InvalidInput(format!("cannot read standard input: {cause}"))
}

/// What is fenced is never a command, so a slash that starts it is escaped.
fn unfenced(inner: &str) -> String {
    let text = inner.trim_matches('\n');
    if text.starts_with('/') { format!("/{text}") } else { text.to_owned() }
}

impl Editor {
    pub fn new() -> Result<Self> {
        let mut lines = DefaultEditor::new().map_err(unreadable)?;
        lines.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        let folder = system::cache_folder().filter(|_| std::io::stdin().is_terminal());
        let folder = folder.filter(|folder| std::fs::create_dir_all(folder).is_ok());
        let history = folder.map(|folder| folder.join(system::CHAT_HISTORY));
        history.iter().for_each(|path| _ = lines.load_history(path));
        Ok(Self { lines, history })
    }

    /// The next message that is not blank, or nothing at the end of the input.
    pub fn read(&mut self) -> Result<Option<String>> {
        loop {
            match self.read_lines() {
                Ok(text) if text.trim().is_empty() => {}
                Ok(text) => {
                    self.lines.add_history_entry(&text).map_err(unreadable)?;
                    self.history.iter().for_each(|path| _ = self.lines.append_history(path));
                    return Ok(Some(text));
                }
                Err(ReadlineError::Interrupted) => output::note("Ctrl-D or /exit ends the chat"),
                Err(ReadlineError::Eof) => return Ok(None),
                Err(cause) => return Err(unreadable(cause)),
            }
        }
    }

    fn read_lines(&mut self) -> rustyline::Result<String> {
        let shows = std::io::stdin().is_terminal();
        let [first, further] = if shows { ["> ", ". "] } else { ["", ""] };
        let mut text = self.lines.readline(first)?.trim_start_matches('\u{feff}').to_owned();
        loop {
            match text.strip_prefix(FENCE) {
                Some(rest) if let Some(inner) = rest.trim_end().strip_suffix(FENCE) => {
                    return Ok(unfenced(inner));
                }
                Some(_) => {}
                None if text.ends_with('\\') => _ = text.pop(),
                None => return Ok(text),
            }
            match self.lines.readline(further) {
                Err(ReadlineError::Eof) => {
                    return Ok(text.strip_prefix(FENCE).map_or(text.clone(), unfenced));
                }
                line => text = format!("{text}\n{}", line?),
            }
        }
    }
}
