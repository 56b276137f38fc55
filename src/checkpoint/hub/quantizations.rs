//! Chooses one model among a folder's or a repository's GGUF files, by their names.

use super::files::stays_inside;
use crate::size::Size;

/// What `:latest` means to ollama.
const USUAL_TAG: &str = "Q4_K_M";
const ENDING: &str = ".gguf";

/// By their paths from the folder or the repository.
#[derive(Clone, Debug)]
pub struct GgufFiles {
    /// The model's one file, or each part of a split one.
    pub parts: Vec<String>,
    /// Those that may go with it.
    pub towers: Vec<String>,
    pub mtp_heads: Vec<String>,
}

pub fn is_gguf(name: &str) -> bool {
    name.to_lowercase().ends_with(ENDING)
}

fn file_name(path: &str) -> String {
    path.rsplit('/').next().unwrap_or(path).to_lowercase()
}

fn is_tower(path: &str) -> bool {
    file_name(path).contains("mmproj")
}

fn is_mtp_head(path: &str) -> bool {
    file_name(path).starts_with("mtp-")
}

pub fn is_companion(path: &str) -> bool {
    is_gguf(path) && (is_tower(path) || is_mtp_head(path))
}

/// `NAME` and 3, for `NAME-00002-of-00003.gguf`.
fn split(name: &str) -> Option<(&str, u16)> {
    let (rest, count) = name.strip_suffix(ENDING)?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let is_part = [number, count].iter().all(|digits| digits.len() == 5) && number.parse::<u16>().is_ok();
    Some((stem, count.parse().ok().filter(|&count| is_part && count > 0)?))
}

fn parts_of(name: &str) -> Vec<String> {
    match split(name) {
        Some((stem, count)) => {
            (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}{ENDING}")).collect()
        }
        None => vec![name.to_owned()],
    }
}

/// Without the part's number and the ending.
pub fn stem(name: &str) -> &str {
    split(name).map_or(name.get(..name.len().saturating_sub(ENDING.len())).unwrap_or(name), |(stem, _)| stem)
}

/// Whether the tag is whole words of the name: `F16` is not in `BF16`, nor `Q4_K` in `Q4_K_M`.
fn has_tag(name: &str, tag: &str) -> bool {
    let name = stem(name).to_lowercase();
    name.match_indices(tag).any(|(at, _)| {
        let is_start = at == 0 || name[..at].ends_with(['-', '.', '_', '/']);
        let rest = &name[at + tag.len()..];
        is_start && (rest.is_empty() || rest.starts_with(['-', '.', '/']))
    })
}

/// A file of each.
pub fn models_among(names: &[String]) -> Vec<&String> {
    let is_model = |name: &&String| {
        is_gguf(name)
            && stays_inside(name)
            && !is_tower(name)
            && !is_mtp_head(name)
            && !is_other_sidecar(name)
    };
    let mut models = Vec::from_iter(names.iter().filter(is_model));
    models.sort();
    models.dedup_by_key(|name| stem(name).to_owned());
    models
}

impl GgufFiles {
    /// The model that this file is, or is a part of.
    pub fn around(file: &str, names: &[String]) -> Self {
        let usable = || names.iter().filter(|name| is_gguf(name) && stays_inside(name)).cloned();
        Self {
            parts: parts_of(file),
            towers: usable().filter(|name| is_tower(name)).collect(),
            mtp_heads: usable().filter(|name| is_mtp_head(name)).collect(),
        }
    }

    /// If the tag does not settle it, the refusal lists the choices. `bytes` gives the size of some files.
    pub fn choose(
        names: &[String],
        tag: Option<&str>,
        bytes: impl Fn(&[String]) -> Option<u64>,
    ) -> Result<Self, String> {
        let files = || names.iter().filter(|name| is_gguf(name) && stays_inside(name));
        if let Some(file) = files().find(|name| tag.is_some_and(|tag| name.eq_ignore_ascii_case(tag))) {
            return Ok(Self::around(file, names));
        }
        let models = models_among(names);
        let mut matching = models.clone();
        if let Some(tag) = tag.filter(|&tag| tag != "latest" || models.len() > 1) {
            let tag = if tag == "latest" { USUAL_TAG } else { tag }.to_lowercase();
            matching.retain(|name| has_tag(name, &tag) || file_name(name) == tag);
            // Unsloth publishes some both plain and "dynamic", which has a tag of its own.
            let is_dynamic = |name: &&String| has_tag(name, &format!("ud-{tag}"));
            if !matching.iter().all(is_dynamic) {
                matching.retain(|name| !is_dynamic(name));
            }
        }
        let (problem, choices) = match (&matching[..], tag) {
            ([file], _) => return Ok(Self::around(file, names)),
            _ if models.is_empty() => return Err("it has no model in GGUF format".into()),
            ([], Some(tag)) => (format!("it has no GGUF file for `{tag}`"), &models),
            _ => (format!("it has {} GGUF models that could be meant", matching.len()), &matching),
        };
        let line = |name: &&String| {
            let size = bytes(&parts_of(name)).map_or(String::new(), |bytes| Size(bytes).to_string());
            format!("\n  {:<12} {size:>10}  {name}", shortest_tag(name, &models))
        };
        Err(format!(
            "{problem}; add one of these after a colon:{}",
            String::from_iter(choices.iter().map(line))
        ))
    }
}

/// The quantization's name as it is pulled, or else the file's.
pub fn tag_of<'a>(file: &'a str, names: &[String]) -> &'a str {
    let stem = stem(file);
    let start = stem.rfind("UD-").or(stem.rfind(['-', '.', '/']).map(|end| end + 1)).unwrap_or(0);
    let is_meant = GgufFiles::choose(names, Some(&stem[start..]), |_| None)
        .is_ok_and(|chosen| chosen.parts.iter().any(|part| part == file));
    if is_meant { &stem[start..] } else { file }
}

/// An importance matrix, or a drafter of a kind that Sluice does not run.
fn is_other_sidecar(path: &str) -> bool {
    let name = file_name(path);
    let is_quantization = |word: &str| {
        word.trim_start_matches('i').strip_prefix('q').is_some_and(|rest| rest.starts_with(char::is_numeric))
    };
    let is_matrix = name.contains("imatrix") && !name.split(['-', '.']).any(is_quantization);
    is_matrix || ["dflash-", "eagle3-", "dspark-"].iter().any(|kind| name.contains(kind))
}

/// The fewest of a name's last words that no other model has.
fn shortest_tag<'a>(name: &'a str, models: &[&String]) -> &'a str {
    let stem = stem(name);
    let is_own = |tag: &&str| models.iter().filter(|other| has_tag(other, &tag.to_lowercase())).count() == 1;
    // The dot in `1.7B` starts no word.
    let starts = stem
        .rmatch_indices(['-', '.', '/'])
        .filter(|&(at, mark)| mark != "." || !stem[at + 1..].starts_with(char::is_numeric));
    starts.map(|(at, _)| &stem[at + 1..]).find(is_own).unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(tag: Option<&str>) -> Result<GgufFiles, String> {
        let names = [
            "README.md",
            "m-BF16.gguf",
            "m-F16.gguf",
            "m-IQ2_M.gguf",
            "m-UD-IQ2_M.gguf",
            "m-UD-Q4_K_XL.gguf",
            "m.q4_k_m.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "mmproj-F16.gguf",
            "mtp-m-Q8_0.gguf",
            "m-Qwen.imatrix.gguf",
            "eagle3-m-Q8_0.gguf",
            "../m-Q5_0.gguf",
        ];
        GgufFiles::choose(&names.map(String::from), tag, |parts| Some(parts.len() as u64 * (1 << 30)))
    }

    #[test]
    fn a_tag_is_whole_words_in_either_case() {
        for (tag, file) in [
            ("f16", "m-F16.gguf"),
            ("Q4_K_M", "m.q4_k_m.gguf"),
            ("latest", "m.q4_k_m.gguf"),
            ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
            ("IQ2_M", "m-IQ2_M.gguf"),
            ("UD-IQ2_M", "m-UD-IQ2_M.gguf"),
            ("m-BF16.gguf", "m-BF16.gguf"),
            ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
            ("m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
            ("Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ] {
            assert_eq!(choose(Some(tag)).unwrap().parts[0], file);
        }
    }

    #[test]
    fn a_name_that_settles_nothing_lists_the_choices_with_their_sizes() {
        for tag in [None, Some("Q4_K"), Some("Q5_0")] {
            let refusal = choose(tag).unwrap_err();
            assert_eq!(refusal.lines().count(), 8, "{refusal}");
            assert!(
                refusal.lines().any(|line| line.starts_with("  Q8_0 ") && line.contains("2.00 GiB")),
                "{refusal}"
            );
        }
    }
}
