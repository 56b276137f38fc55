//! Finds stop strings in text that arrives in pieces.

use std::ops::Range;

/// Passes text on until a stop string, holding back only what may turn out to begin one.
#[derive(Debug)]
pub struct StopScanner {
    stops: Vec<String>,
    held: String,
    /// The parts of `held` that count toward a stop string, but are never passed on.
    hidden: Vec<Range<usize>>,
    /// Its place among the stops.
    found: Option<usize>,
}

impl StopScanner {
    /// Empty stop strings are ignored.
    pub fn new(stops: &[String]) -> Self {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        Self { stops, held: String::new(), hidden: Vec::new(), found: None }
    }

    /// Whether a stop string has this special token in it.
    pub fn mentions(&self, token: &str) -> bool {
        self.stops.iter().any(|stop| stop.contains(token))
    }

    pub fn has_stopped(&self) -> bool {
        self.found.is_some()
    }

    pub fn found(&self) -> Option<&str> {
        self.found.map(|place| self.stops[place].as_str())
    }

    /// The text that is now safe to print. The match that starts first is dropped with all that follows it.
    pub fn push(&mut self, text: &str) -> String {
        if self.has_stopped() {
            return String::new();
        }
        self.held += text;
        let matches =
            self.stops.iter().enumerate().filter_map(|(place, stop)| Some((self.held.find(stop)?, place)));
        if let Some((start, place)) = matches.min() {
            self.found = Some(place);
            self.held.truncate(start);
            return self.flush();
        }
        let begins_a_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let start = self.held.char_indices().map(|(at, _)| at).find(begins_a_stop);
        self.release(start.unwrap_or(self.held.len()))
    }

    /// For a special token, which a stop string may spell but which is no part of the text.
    pub fn push_hidden(&mut self, token: &str) -> String {
        self.hidden.push(self.held.len()..self.held.len() + token.len());
        self.push(token)
    }

    /// The text held back for a stop string that cannot come any more.
    pub fn flush(&mut self) -> String {
        self.release(self.held.len())
    }

    fn release(&mut self, bytes: usize) -> String {
        let is_shown = |at: &usize| self.hidden.iter().all(|range| !range.contains(at));
        let text = self.held[..bytes].char_indices().filter(|(at, _)| is_shown(at)).map(|(_, c)| c).collect();
        self.held.drain(..bytes);
        self.hidden.retain_mut(|range| {
            *range = range.start.saturating_sub(bytes)..range.end.saturating_sub(bytes);
            range.end > 0
        });
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scanner(stops: &[&str]) -> StopScanner {
        StopScanner::new(&stops.iter().map(|&stop| stop.to_owned()).collect::<Vec<_>>())
    }

    #[test]
    fn a_stop_string_split_over_pieces_is_dropped_with_what_follows() {
        let mut scanner = scanner(&["終わり"]);
        assert_eq!(["a終", "わ"].map(|text| scanner.push(text)), ["a", ""]);
        assert!(!scanner.has_stopped());
        assert_eq!(["りb", "c"].map(|text| scanner.push(text)), ["", ""]);
        assert!(scanner.has_stopped() && scanner.flush().is_empty());
    }

    #[test]
    fn only_a_possible_start_is_held_back() {
        let mut scanner = scanner(&["aab", ""]);
        assert_eq!(["xaaa", "c", "a"].map(|text| scanner.push(text)), ["xa", "aac", ""]);
        assert!(!scanner.has_stopped() && scanner.flush() == "a");
    }

    #[test]
    fn the_earliest_match_wins() {
        assert_eq!(scanner(&["cd", "bcde"]).push("abcdef"), "a");
    }

    #[test]
    fn a_special_token_counts_but_never_shows() {
        for (role, shown, stops) in [("user", "a", true), ("tool", "a\ntool", false)] {
            let mut scanner = scanner(&["\n<|turn|>user"]);
            let text = [scanner.push("a\n"), scanner.push_hidden("<|turn|>"), scanner.push(role)].concat();
            assert_eq!((text.as_str(), scanner.has_stopped()), (shown, stops));
        }
    }
}
