//! Message content, made safe to show.

use std::{borrow::Cow, fmt::Write};

/// Escapes what a terminal or a log viewer would act on: control characters, and the marks that reorder text.
pub fn inert(text: &str) -> Cow<'_, str> {
    let acts = |c: char| {
        c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    if !text.chars().any(acts) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        match c {
            '\n' => safe.push_str("\\n"),
            '\t' => safe.push_str("\\t"),
            // The JSON spelling, so that this also applies to a line of JSON.
            c if acts(c) => drop(write!(safe, "\\u{:04x}", c as u32)),
            c => safe.push(c),
        }
    }
    safe.into()
}

/// The bytes as text that a database can store, if they are that.
pub fn storable(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|_| !bytes.contains(&0))
}

/// The bytes as storable text, with `\xNN` escapes if need be.
pub fn escaped(bytes: &[u8]) -> Cow<'_, str> {
    storable(bytes).map_or_else(|| bytes.escape_ascii().to_string().into(), Cow::from)
}

pub fn shortened(text: &str, max_chars: usize) -> Cow<'_, str> {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// "; did you mean `x`?" for the nearest candidate, or nothing if none is near.
pub fn suggestion<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let typed = typed.to_lowercase();
    let scored = candidates.into_iter().map(|candidate| (strsim::jaro_winkler(&typed, candidate), candidate));
    let best = scored.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(score, _)| *score > 0.8);
    best.map_or_else(String::new, |(_, candidate)| format!("; did you mean `{candidate}`?"))
}
