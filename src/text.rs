//! Small helpers for text that people read or type.

use std::fmt::Display;
use std::time::Duration;

pub fn join<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// The candidate that is fewest edits away from `word`, with that distance.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<(&'a str, usize)> {
    let word: String = word.to_lowercase().chars().take(200).collect();
    candidates
        .into_iter()
        .map(|candidate| (candidate, strsim::damerau_levenshtein(&word, &candidate.to_lowercase())))
        .min_by_key(|&(_, distance)| distance)
}

/// The line of a byte offset, counted from 1.
pub fn line_of(text: &[u8], offset: usize) -> usize {
    text.iter().take(offset).filter(|&&byte| byte == b'\n').count() + 1
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn bytes(count: u64) -> String {
    indicatif::HumanBytes(count).to_string()
}

pub fn duration(time: Duration) -> String {
    match time.as_secs() {
        0..10 => format!("{:.1}s", time.as_secs_f64()),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ 3600..86400 => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d", seconds / 86400),
    }
}

/// Rows as lines with their cells lined up.
pub fn table(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| {
        rows.iter()
            .filter(|row| column + 1 < row.len())
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<usize> =
        (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(|column| width(column).min(200)).collect();
    let line = |row: &Vec<String>| {
        join(row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")), "  ")
            .trim_end()
            .to_owned()
    };
    rows.iter().map(line).collect()
}

/// A word as a shell would need it typed.
pub fn shell_word(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-+=:,./@%".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nearest_forgives_case_and_swapped_letters() {
        assert_eq!(nearest("Bacth", ["dims", "batch", "batching"]), Some(("batch", 1)));
    }

    #[test]
    fn durations_keep_two_units() {
        let shown = [1500, 42_000, 185_000, 7_260_000].map(|ms| duration(Duration::from_millis(ms)));
        assert_eq!(shown, ["1.5s", "42s", "3m05s", "2h01m"]);
    }

    #[test]
    fn shell_words_are_quoted_only_when_needed() {
        assert_eq!(shell_word("--dim=a=1:2:3"), "--dim=a=1:2:3");
        assert_eq!(shell_word("it's"), r"'it'\''s'");
    }
}
