//! Text from a file or standard input.

use std::{
    io::Read,
    path::Path,
    sync::{atomic::Ordering, mpsc},
    time::Duration,
};

use super::{outcome::INTERRUPT, output};
use crate::error::{Error, Result};

/// Reads UTF-8 as Python's text mode would, so a file saved on Windows gives the same tokens. With
/// no path, or `-`, it reads standard input. It stops soon after `limit` bytes.
pub fn read_text(path: Option<&Path>, limit: usize) -> Result<String> {
    let path = path.filter(|path| *path != Path::new("-")).map(Path::to_owned);
    let name = path.clone().unwrap_or_else(|| "standard input".into());
    // A read from a terminal or a pipe would outlast Ctrl-C.
    let bytes = unless_interrupted(move || {
        let source: Box<dyn Read> = match path {
            Some(path) => Box::new(std::fs::File::open(path)?),
            None => Box::new(std::io::stdin()),
        };
        let mut bytes = Vec::new();
        source.take((limit as u64).saturating_add(1)).read_to_end(&mut bytes).map(|_| bytes)
    })?
    .map_err(Error::io("read", &name))?;
    if bytes.len() > limit {
        return Err(Error::InvalidInput(format!(
            "{} has more than {limit} bytes, far beyond the context; shorten it",
            name.display()
        )));
    }
    // They are valid UTF-8, but they mean UTF-16, or a file that was never written.
    if bytes.contains(&0) {
        return Err(Error::InvalidInput(format!(
            "{} is not UTF-8 text (it has NUL bytes); save it as UTF-8",
            name.display()
        )));
    }
    let text = String::from_utf8(bytes).map_err(|cause| {
        Error::InvalidInput(format!("{} is not UTF-8 text ({cause}); save it as UTF-8", name.display()))
    })?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(&text).replace("\r\n", "\n").replace('\r', "\n"))
}

/// Whether standard input is a pipe or a file. Node gives its children a socket for a pipe.
#[cfg(unix)]
pub fn stdin_is_redirected() -> bool {
    use std::os::{fd::AsFd, unix::fs::FileTypeExt};

    let metadata =
        std::io::stdin().as_fd().try_clone_to_owned().and_then(|fd| std::fs::File::from(fd).metadata());
    metadata
        .map(|metadata| metadata.file_type())
        .is_ok_and(|kind| kind.is_file() || kind.is_fifo() || kind.is_socket())
}

/// Whether standard input is a pipe or a file.
#[cfg(windows)]
pub fn stdin_is_redirected() -> bool {
    use std::os::windows::io::AsRawHandle;

    use windows_sys::Win32::Storage::FileSystem::{FILE_TYPE_DISK, FILE_TYPE_PIPE, GetFileType};

    // SAFETY: the call only looks at the handle, and takes an invalid one too.
    matches!(unsafe { GetFileType(std::io::stdin().as_raw_handle()) }, FILE_TYPE_DISK | FILE_TYPE_PIPE)
}

/// Whether it is redirected, and not known to be empty. Nothing is read.
pub fn stdin_may_hold_text() -> bool {
    #[cfg(unix)]
    {
        let mut stdin = libc::pollfd { fd: libc::STDIN_FILENO, events: libc::POLLIN, revents: 0 };
        let mut bytes: libc::c_int = 0;
        // SAFETY: each call fills what it is given, and neither waits.
        let is_ready = unsafe {
            libc::poll(&mut stdin, 1, 0) == 1 && libc::ioctl(stdin.fd, libc::FIONREAD, &mut bytes) == 0
        };
        if is_ready && bytes == 0 {
            return false;
        }
    }
    stdin_is_redirected()
}

/// Asks on the terminal. Anything but a yes is a no.
pub fn confirm(question: &str) -> Result<bool> {
    output::note_inline(format_args!("{question} [y/N] "));
    let line = unless_interrupted(|| std::io::stdin().lines().next())?;
    let line = line.transpose().map_err(Error::io("read", Path::new("standard input")))?;
    Ok(line.is_some_and(|line| ["y", "yes"].contains(&line.trim().to_lowercase().as_str())))
}

fn unless_interrupted<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(work()));
    while !INTERRUPT.load(Ordering::Relaxed) {
        if let Ok(outcome) = receiver.recv_timeout(Duration::from_millis(50)) {
            return Ok(outcome);
        }
    }
    Err(Error::Interrupted)
}

/// An editor or `echo` ends the text with a newline that is no part of the prompt.
pub fn read_prompt(file: Option<&Path>, max_bytes: usize) -> Result<String> {
    let text = read_text(file, max_bytes)?;
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}
