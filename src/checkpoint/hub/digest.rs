//! Checks a file against the hash that the hub names it by.

use std::{fs::File, io::Read, path::Path};

use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};

const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;

/// A mirror may give an ETag of its own making.
pub fn is_digest(etag: &str) -> bool {
    [SHA1_DIGITS, SHA256_DIGITS].contains(&etag.len()) && etag.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The hub gives a large file's SHA-256, and git's hash of a small one, which covers a header too.
/// Mirrors and repositories differ in which form goes with which algorithm, so the other is tried next.
pub fn matches(path: &Path, digest: &str, check_interrupt: impl Fn() -> Result<()>) -> Result<bool> {
    let bytes = path.metadata().map_err(Error::io("read", path))?.len();
    let git_header = format!("blob {bytes}\0");
    let is_sha1 = digest.len() == SHA1_DIGITS;
    let hash = if is_sha1 { hash::<Sha1> } else { hash::<Sha256> };
    let headers = if is_sha1 { [&git_header, ""] } else { ["", &git_header] };
    for header in headers {
        if hash(header, path, &check_interrupt)?.eq_ignore_ascii_case(digest) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn hash<D: Digest>(header: &str, path: &Path, check_interrupt: &dyn Fn() -> Result<()>) -> Result<String> {
    let mut file = File::open(path).map_err(Error::io("read", path))?;
    let mut hasher = D::new_with_prefix(header);
    let mut buffer = vec![0; 1 << 20];
    loop {
        check_interrupt()?;
        match file.read(&mut buffer).map_err(Error::io("read", path))? {
            0 => return Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()),
            count => hasher.update(&buffer[..count]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digests_are_those_of_git_and_of_sha256sum() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for digest in [
            "ce013625030ba8dba906f756967f9e9ca394464a",
            "f572d396fae9206628714fb2ce00f72e94f2258f",
            "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03",
            "2cf8d83d9ee29543b34a87727421fdecb7e3f3a183d337639025de576db9ebb4",
        ] {
            assert!(is_digest(digest));
            for (content, is_right) in [("hello\n", true), ("hello\0", false)] {
                std::fs::write(&file, content).unwrap();
                assert_eq!(matches(file.path(), digest, || Ok(())).unwrap(), is_right, "{digest}");
            }
        }
    }
}
