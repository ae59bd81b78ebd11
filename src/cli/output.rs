//! Everything that a command prints goes through here, so that message content cannot act on the terminal.

use crate::text;
use serde::Serialize;
use std::io::{self, Write};
use unicode_width::UnicodeWidthStr;

pub fn line(content: impl AsRef<str>) -> io::Result<()> {
    writeln!(io::stdout(), "{}", text::inert(content.as_ref()).trim_end())
}

/// For the person, beside what a pipe would read.
pub fn note(content: impl AsRef<str>) {
    let _ = writeln!(io::stderr(), "{}", text::inert(content.as_ref()));
}

pub fn json<T: Serialize>(values: impl IntoIterator<Item = T>) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    for value in values {
        writeln!(out, "{}", text::inert(&serde_json::to_string(&value)?))?;
    }
    out.flush()
}

/// A heading that ends in `>` has its column aligned right. A column with nothing in it is left out.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    let mut rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| text::inert(&cell).into_owned())).collect();
    let shown: Vec<_> = (0..N).filter(|column| rows.iter().any(|row| !row[*column].is_empty())).collect();
    rows.insert(0, headings.map(|heading| heading.trim_end_matches('>').to_owned()));
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let cell = |column: &usize| {
            let (content, padding) = (&row[*column], " ".repeat(widths[*column] - row[*column].width()));
            if headings[*column].ends_with('>') { padding + content } else { content.clone() + &padding }
        };
        line(shown.iter().map(cell).collect::<Vec<_>>().join("  "))
    })
}

pub fn age(seconds: f64) -> String {
    match seconds.max(0.0) as u64 {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// From RFC 3339 in UTC.
pub fn time(stamp: &str) -> String {
    format!("{} UTC", stamp.get(..19).unwrap_or(stamp).replace('T', " "))
}

pub fn messages(count: u64) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}
