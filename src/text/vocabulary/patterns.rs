//! The patterns by which byte-level vocabularies split a text into words.

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const BEFORE_A_WORD: &str = r"[^\r\n\p{L}\p{N}]?";
const BLANKS: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

/// The families differ in how many digits stay together.
pub fn gpt4(digits: u8) -> String {
    format!(
        r"{CONTRACTION}|{BEFORE_A_WORD}\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{BLANKS}"
    )
}

/// Marks stay with their letters.
pub fn qwen3_5() -> String {
    format!(
        r"{CONTRACTION}|{BEFORE_A_WORD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{BLANKS}"
    )
}

pub fn tekken() -> String {
    by_case("", 1, "", "/")
}

pub fn gpt4o() -> String {
    by_case(&format!("{CONTRACTION}?"), 3, "", "/")
}

/// Chinese characters stay among themselves.
pub fn kimi() -> String {
    format!(r"\p{{Han}}+|{}", by_case(&format!("{CONTRACTION}?"), 3, r"&&[^\p{Han}]", ""))
}

/// Each splits what the one before it left.
pub fn deepseek_v3() -> Vec<String> {
    let words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*";
    vec![r"\p{N}{1,3}".into(), "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+".into(), format!("{words}|{BLANKS}")]
}

/// A capital starts a new word.
fn by_case(ending: &str, digits: u8, but: &str, after_signs: &str) -> String {
    let upper = format!(r"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]");
    let lower = format!(r"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]");
    let words = format!("{BEFORE_A_WORD}{upper}*{lower}+{ending}|{BEFORE_A_WORD}{upper}+{lower}*{ending}");
    format!(r"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|{BLANKS}")
}

#[cfg(test)]
mod tests {
    use tokenizers::{
        OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Tokenizer, models::bpe::BPE,
    };

    use super::{super::tiktoken::split_by, *};

    fn words(patterns: &[String], text: &str) -> String {
        let mut tokenizer = Tokenizer::new(BPE::default());
        split_by(&mut tokenizer, patterns).unwrap();
        let mut split = PreTokenizedString::from(text);
        tokenizer.get_pre_tokenizer().unwrap().pre_tokenize(&mut split).unwrap();
        let places = split.get_splits(OffsetReferential::Original, OffsetType::Byte);
        Vec::from_iter(places.into_iter().map(|(_, (start, end), _)| &text[start..end])).join("|")
    }

    #[test]
    fn kimi_and_deepseek_part_chinese_from_other_letters() {
        let text = "It's aWeir水门かな 12345.net/\n x";
        assert_eq!(words(&[kimi()], text), "It's| a|Weir|水门|かな| |123|45|.net|/\n| x");
        assert_eq!(words(&deepseek_v3(), text), "It|'s| aWeir|水门かな| |123|45|.net|/\n| x");
    }
}
