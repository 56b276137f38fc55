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
    by_case("", 1)
}

pub fn gpt4o() -> String {
    by_case(&format!("{CONTRACTION}?"), 3)
}

/// A capital starts a new word.
fn by_case(ending: &str, digits: u8) -> String {
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
    let words = format!("{BEFORE_A_WORD}{upper}*{lower}+{ending}|{BEFORE_A_WORD}{upper}+{lower}*{ending}");
    format!(r"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{BLANKS}")
}
