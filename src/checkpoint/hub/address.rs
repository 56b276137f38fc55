//! The ways to name a model on the hub.

use percent_encoding::percent_decode_str;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Address {
    pub id: String,
    pub revision: Option<String>,
    /// A quantization, or the path of a GGUF file or of its folder.
    pub tag: Option<String>,
}

impl Address {
    /// `OWNER/NAME[:TAG]`, perhaps behind the hub's name; or the URL of a page or a file there.
    pub fn parse(model: &str, endpoint: &str) -> Option<Self> {
        let hostless = |url: &'_ str| url.split_once("://").map_or(url, |(_, rest)| rest).to_owned();
        let hosts = ["huggingface.co", "www.huggingface.co", "hf.co", &hostless(endpoint)];
        let plain = hostless(model);
        let Some(url) = hosts.iter().find_map(|host| plain.strip_prefix(host)?.strip_prefix('/')) else {
            return Self::tagged(model);
        };
        let url = url.split('#').next()?;
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let parts = Vec::from_iter(path.trim_end_matches('/').splitn(5, '/'));
        let (id, rest) = parts.split_at(parts.len().min(2));
        let mut address = Self::tagged(&id.join("/"))?;
        match rest {
            [] => {}
            ["blob" | "resolve" | "tree", revision, file @ ..] => {
                address.revision = Some(decoded(revision));
                // The page of any other file stands for the whole model.
                let is_choice = |file: &&&str| rest[0] == "tree" || file.ends_with(".gguf");
                address.tag = file.first().filter(is_choice).map(|file| decoded(file));
            }
            [file] if file.ends_with(".gguf") => address.tag = Some(decoded(file)),
            _ => return None,
        }
        let shown = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info="));
        address.tag = shown.filter(|file| file.ends_with(".gguf")).map(decoded).or(address.tag);
        Some(address)
    }

    fn tagged(name: &str) -> Option<Self> {
        let (id, tag) = name.split_once(':').map_or((name, None), |(id, tag)| (id, Some(tag)));
        let is_sound = is_hub_id(id) && tag.is_none_or(|tag| id.contains('/') && !tag.is_empty());
        is_sound.then(|| Self { id: id.into(), revision: None, tag: tag.map(Into::into) })
    }
}

/// The hub's rule for `OWNER/NAME`, or the bare `NAME` of its oldest models.
fn is_hub_id(model: &str) -> bool {
    let is_name = |part: &str| {
        (1..=96).contains(&part.len())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && part.trim_matches(['-', '.']) == part
    };
    model.split('/').count() <= 2 && model.split('/').all(is_name) && !model.contains("--")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_name_a_model_is_understood() {
        for (name, revision, tag) in [
            ("a/b", None, None),
            ("a/b:Q4_K_M", None, Some("Q4_K_M")),
            ("hf.co/a/b:iq3_s", None, Some("iq3_s")),
            ("https://huggingface.co/a/b/", None, None),
            ("https://huggingface.co/a/b/tree/main", Some("main"), None),
            ("https://huggingface.co/a/b/tree/main/Q8_0", Some("main"), Some("Q8_0")),
            ("https://huggingface.co/a/b/blob/v1/config.json#L3", Some("v1"), None),
            (
                "https://hf.co/a/b/resolve/refs%2Fpr%2F1/c/d%20e.gguf?download=true",
                Some("refs/pr/1"),
                Some("c/d e.gguf"),
            ),
            ("https://huggingface.co/a/b?show_file_info=c.gguf", None, Some("c.gguf")),
            ("http://mirror.test:81/a/b/blob/main/c.gguf", Some("main"), Some("c.gguf")),
        ] {
            let expected =
                Address { id: "a/b".into(), revision: revision.map(Into::into), tag: tag.map(Into::into) };
            assert_eq!(Address::parse(name, "http://mirror.test:81"), Some(expected), "{name}");
        }
        for name in ["https://elsewhere.test/a/b", "a/b:", "llama3:8b", "hf.co/datasets/a/b", r"C:\absent"] {
            assert_eq!(Address::parse(name, "http://mirror.test:81"), None, "{name}");
        }
    }
}
