//! Walks a TOML document and collects every problem, each with its line and key.

use crate::text;
use std::{cell::RefCell, ops::Range, ops::RangeInclusive, time::Duration};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

/// Byte offsets and messages. A message never quotes the file's lines, which may hold secrets.
#[derive(Default)]
pub struct Problems(RefCell<Vec<(usize, String)>>);

impl Problems {
    pub fn add(&self, offset: usize, message: String) {
        self.0.borrow_mut().push((offset, message));
    }

    pub fn report(self, file: &str, source: &str) -> Result<(), String> {
        let mut problems = self.0.into_inner();
        problems.sort_by_key(|(offset, _)| *offset);
        problems.dedup();
        let line = |offset: usize| source.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        let lines: Vec<_> =
            problems.iter().map(|(at, why)| format!("{file}:{}: {}", line(*at), text::inert(why))).collect();
        if lines.is_empty() { Ok(()) } else { Err(lines.join("\n")) }
    }
}

/// One value. Each accessor reports a value that it cannot use, and then returns `None`.
#[derive(Clone)]
pub struct Item<'a> {
    path: String,
    value: &'a Spanned<DeValue<'a>>,
    problems: &'a Problems,
}

impl<'a> Item<'a> {
    pub fn refuse<T>(&self, why: impl std::fmt::Display) -> Option<T> {
        self.problems.add(self.value.span().start, format!("`{}`: {why}", self.path));
        None
    }

    fn expected<T>(&self, what: &str) -> Option<T> {
        self.refuse(format!("expected {what}, found {}", self.value.get_ref().type_str()))
    }

    pub fn check<T>(&self, result: Result<T, String>) -> Option<T> {
        result.map_or_else(|why| self.refuse(why), Some)
    }

    pub fn value(&self) -> &'a DeValue<'a> {
        self.value.get_ref()
    }

    /// With `${NAME}` left as it is.
    pub fn template(&self) -> Option<&'a str> {
        self.value().as_str().or_else(|| self.expected("a string in quotes"))
    }

    pub fn string(&self) -> Option<String> {
        self.check(super::secret::expand(self.template()?))
    }

    pub fn parsed<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        self.check(parse(&self.string()?))
    }

    /// A name that AMQP can carry.
    pub fn short_string(&self) -> Option<String> {
        let fits = |name: &String| name.len() <= 255 && !name.contains('\0');
        Some(self.string()?).filter(fits).or_else(|| self.refuse("the broker takes at most 255 bytes, and no NUL"))
    }

    pub fn boolean(&self) -> Option<bool> {
        self.value().as_bool().or_else(|| self.expected("true or false, without quotes"))
    }

    pub fn integer(&self, range: RangeInclusive<i64>) -> Option<i64> {
        let digits = self.value().as_integer().or_else(|| self.expected("a whole number, without quotes"))?;
        let number = i64::from_str_radix(digits.as_str(), digits.radix()).ok().filter(|number| range.contains(number));
        number.or_else(|| self.refuse(format!("must be from {} to {}", range.start(), range.end())))
    }

    pub fn duration(&self, range: RangeInclusive<Duration>) -> Option<Duration> {
        const EXAMPLE: &str = r#"a duration with a unit, such as "500ms", "30s", "5m" or "14d""#;
        self.value().as_str().or_else(|| self.expected(EXAMPLE))?;
        let duration =
            self.parsed(|typed| humantime::parse_duration(typed).map_err(|_| format!("expected {EXAMPLE}")))?;
        let [least, most] = [range.start(), range.end()].map(|bound| humantime::format_duration(*bound));
        range.contains(&duration).then_some(duration).or_else(|| self.refuse(format!("must be from {least} to {most}")))
    }

    pub fn choice<T: Copy>(&self, options: &[(&'static str, T)]) -> Option<T> {
        let typed = self.string()?;
        let names = || options.iter().map(|(name, _)| *name);
        let chosen = options.iter().find(|(name, _)| *name == typed).map(|(_, value)| *value);
        let all = names().collect::<Vec<_>>().join(", ");
        chosen.or_else(|| self.refuse(format!("`{typed}` is not one of {all}{}", text::suggestion(&typed, names()))))
    }

    /// An array's items, or this item alone.
    pub fn list(&self) -> Vec<Item<'a>> {
        match self.value().as_array() {
            Some(array) => array.iter().map(|value| Item { value, ..self.clone() }).collect(),
            None => vec![self.clone()],
        }
    }

    pub fn table(&self) -> Option<Table<'a>> {
        let entries = self.value().as_table().or_else(|| self.expected("a table"))?;
        Some(Table::new(format!("{}.", self.path), Some(entries), self.value.span(), self.problems))
    }
}

/// Dropping it reports the keys that nobody asked for.
pub struct Table<'a> {
    prefix: String,
    entries: Option<&'a DeTable<'a>>,
    start: usize,
    asked: Vec<&'a str>,
    problems: &'a Problems,
}

impl<'a> Table<'a> {
    pub fn new(prefix: String, entries: Option<&'a DeTable<'a>>, span: Range<usize>, problems: &'a Problems) -> Self {
        Self { prefix, entries, start: span.start, asked: Vec::new(), problems }
    }

    pub fn get(&mut self, key: &'a str) -> Option<Item<'a>> {
        if !self.asked.contains(&key) {
            self.asked.push(key);
        }
        Some(Item { path: format!("{}{key}", self.prefix), value: self.entries?.get(key)?, problems: self.problems })
    }

    /// A nested table, which is empty if it is missing.
    pub fn section(&mut self, key: &'a str) -> Table<'a> {
        let found = self.get(key).and_then(|item| item.table());
        found.unwrap_or_else(|| {
            Table::new(format!("{}{key}.", self.prefix), None, self.start..self.start, self.problems)
        })
    }

    pub fn exists(&self) -> bool {
        self.entries.is_some()
    }

    /// For a table whose keys the user chooses.
    pub fn all(&mut self) -> Vec<(&'a str, Item<'a>)> {
        let keys = self.entries.into_iter().flat_map(|entries| entries.keys()).map(|key| &**key.get_ref());
        keys.filter_map(|key| Some((key, self.get(key)?))).collect()
    }

    pub fn refuse(&self, why: impl std::fmt::Display) {
        self.problems.add(self.start, format!("`{}`: {why}", self.prefix.trim_end_matches('.')));
    }
}

impl Drop for Table<'_> {
    fn drop(&mut self) {
        for (key, value) in self.entries.into_iter().flatten() {
            let name: &str = key.get_ref();
            if self.asked.contains(&name) {
                continue;
            }
            let is_table = value.get_ref().is_table() && self.prefix.matches('.').count() == 2;
            let could_be = |key: &&str| !is_table || ["declare", "retry", "senders"].contains(key);
            let mut advice = text::suggestion(name, self.asked.iter().copied().filter(could_be));
            if advice.is_empty() {
                advice = match self.prefix.split_once('.') {
                    Some((side @ ("inbox" | "outbox"), rest)) if value.get_ref().is_table() => {
                        format!("; a name with a dot needs quotes: [{side}.\"{rest}{name}\"]")
                    }
                    _ => format!("; the keys here are {}", self.asked.join(", ")),
                };
            }
            self.problems.add(key.span().start, format!("unknown key `{}{name}`{advice}", self.prefix));
        }
    }
}
