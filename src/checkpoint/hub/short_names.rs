//! A downloaded model's name without its owner.

use crate::error::{Error, Result};

/// The one of `names` that `short` stands for, in either case. It may leave the quantization out too.
pub fn full_name<'a>(short: &str, names: impl IntoIterator<Item = &'a str>) -> Result<Option<&'a str>> {
    let is_meant = |name: &&str| {
        let Some((_, own)) = name.split_once('/').filter(|(owner, _)| !owner.contains(':')) else {
            return false;
        };
        let untagged = own.split_once(':').map_or(own, |(repository, _)| repository);
        !short.contains(['/', '\\']) && [own, untagged].iter().any(|form| form.eq_ignore_ascii_case(short))
    };
    match Vec::from_iter(names.into_iter().filter(is_meant))[..] {
        [] => Ok(None),
        [only] => Ok(Some(only)),
        ref several => {
            Err(Error::InvalidInput(format!("{short} could be {}; give the full name", several.join(" or "))))
        }
    }
}

/// For a name like `qwen3:8b`, what to type in its place.
pub fn ollama_advice(name: &str) -> Option<String> {
    let (model, tag) = name.split_once(':')?;
    let is_word =
        |word: &str| word.len() > 1 && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    (is_word(model) && is_word(tag)).then(|| {
        format!(
            "{name} is no downloaded model, and looks like one of ollama's names; search Hugging Face for \
             \"{model} GGUF\" and type OWNER/REPO:QUANT, such as unsloth/Qwen3-8B-GGUF:Q4_K_M. If ollama has the \
             model already, give the path that `ollama show --modelfile {name}` prints after FROM"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_means_a_model_only_if_it_means_no_other() {
        let names = ["a/one", "a/two:Q4_0", "a/two:Q8_0", "a/three:F16", "a/four", "b/four", "five"];
        let full = |short| full_name(short, names).map_err(|error| error.to_string());
        for (short, meant) in [("ONE", "a/one"), ("two:q8_0", "a/two:Q8_0"), ("three", "a/three:F16")] {
            assert_eq!(full(short), Ok(Some(meant)));
        }
        for other in ["b/one", "./one", "on", "two:F16", "five", ""] {
            assert_eq!(full(other), Ok(None), "{other}");
        }
        assert!(full("two").unwrap_err().contains("a/two:Q4_0 or a/two:Q8_0"));
        assert!(full("four").unwrap_err().contains("a/four or b/four"));
    }

    #[test]
    fn a_path_is_not_taken_for_one_of_ollamas_names() {
        assert!(
            ollama_advice("qwen3:8b").is_some() && ollama_advice("llama3.1:70b-instruct-q4_K_M").is_some()
        );
        assert_eq!(
            [r"C:\absent", "c:absent", "./a:b", "absent"].map(ollama_advice),
            [None, None, None, None]
        );
    }
}
