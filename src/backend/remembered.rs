//! Files in the cache folder that hold what was measured or compiled on one adapter.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io::Write,
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    error::{Error, Result},
    system,
};

fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// One such file. Its first line is a checksum that also covers the driver and the shaders, so a
/// damaged or stale file reads as none.
pub struct Remembered {
    path: PathBuf,
    conditions: u64,
}

impl Remembered {
    /// `None` on a system with no cache folder.
    pub(super) fn new(device: impl Hash, conditions: impl Hash, subject: &str) -> Option<Self> {
        let folder = system::cache_folder()?
            .join(system::ADAPTERS_FOLDER)
            .join(format!("{:016x}", fingerprint(device)));
        Some(Self {
            path: folder.join(subject),
            conditions: fingerprint((conditions, env!("CARGO_PKG_VERSION"))),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn first_line(&self, content: &[u8]) -> String {
        format!("{:016x}\n", fingerprint((self.conditions, content)))
    }

    pub fn read_bytes(&self) -> Option<Vec<u8>> {
        let mut first_line = std::fs::read(&self.path).ok()?;
        let content = first_line.split_off(first_line.iter().position(|&byte| byte == b'\n')? + 1);
        (first_line == self.first_line(&content).as_bytes()).then_some(content)
    }

    /// Another process sees the old file or the new one, never a part.
    pub fn write_bytes(&self, content: &[u8]) -> Result<()> {
        let write = || {
            let folder = self.path.parent().unwrap_or(&self.path);
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(self.first_line(content).as_bytes())?;
            file.write_all(content)?;
            Ok(file.persist(&self.path).map(drop)?)
        };
        write().map_err(Error::io("write", &self.path))
    }

    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&self.read_bytes()?).ok()
    }

    pub fn write(&self, value: &impl Serialize) -> Result<()> {
        self.write_bytes(&serde_json::to_vec_pretty(value).expect("plain data"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_or_stale_file_reads_as_none() {
        let folder = tempfile::tempdir().unwrap();
        let file = Remembered { path: folder.path().join("card/rates"), conditions: 1 };
        assert_eq!(file.read::<Vec<u32>>(), None);
        file.write(&[3, 4]).unwrap();
        assert_eq!(file.read(), Some(vec![3, 4]));
        assert_eq!(Remembered { path: file.path.clone(), conditions: 2 }.read_bytes(), None);

        let saved = std::fs::read_to_string(&file.path).unwrap();
        for text in [&saved[..saved.len() - 1], &saved.replace(" 4", " 5"), &saved[..9], ""] {
            std::fs::write(&file.path, text).unwrap();
            assert_eq!(file.read_bytes(), None, "{text}");
        }
    }
}
