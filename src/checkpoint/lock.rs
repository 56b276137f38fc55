//! Keeps two programs from writing the same files at once.

use std::{
    fs::{File, TryLockError},
    path::Path,
    sync::Once,
    time::Duration,
};

use crate::error::{Error, Result};

const POLL: Duration = Duration::from_millis(100);

/// Waits for whoever is `doing` the work. The lock lasts until the file is dropped or the process ends.
pub fn wait_for_lock(path: &Path, doing: &str, check_interrupt: impl Fn() -> Result<()>) -> Result<File> {
    wait_with(path, doing, check_interrupt, File::try_lock)
}

fn wait_with(
    path: &Path,
    doing: &str,
    check_interrupt: impl Fn() -> Result<()>,
    try_lock: fn(&File) -> Result<(), TryLockError>,
) -> Result<File> {
    static NO_LOCKS: Once = Once::new();
    let file = File::options().create(true).truncate(false).write(true).open(path);
    let file = file.map_err(Error::io("create", path))?;
    let waiting = Once::new();
    loop {
        match try_lock(&file) {
            Ok(()) => return Ok(file),
            // Lustre, NFS and shared folders may have no locks, and each says so with another code.
            Err(TryLockError::Error(cause)) => {
                NO_LOCKS.call_once(|| {
                    let path = path.display();
                    tracing::warn!("cannot lock {path} ({cause}); let no other program write there meanwhile")
                });
                return Ok(file);
            }
            Err(TryLockError::WouldBlock) => check_interrupt()?,
        }
        waiting.call_once(|| tracing::warn!("waiting for another program that is {doing}"));
        std::thread::sleep(POLL);
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;

    #[test]
    fn a_held_lock_is_waited_for_unless_the_file_system_has_none() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lock");
        let interrupt = || Err(Error::Interrupted);
        let _held = wait_for_lock(&path, "testing", interrupt).unwrap();
        assert!(matches!(wait_for_lock(&path, "testing", interrupt), Err(Error::Interrupted)));
        let unsupported = |_: &File| Err(TryLockError::Error(ErrorKind::Unsupported.into()));
        assert!(wait_with(&path, "testing", interrupt, unsupported).is_ok());
    }
}
