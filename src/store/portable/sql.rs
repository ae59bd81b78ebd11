//! Statements and rows, the same for both dialects.
//!
//! Numbers and fixed words are written into a statement. All other values are arguments. Where the dialects differ, a
//! statement has a word in square brackets, which [`Dialect::render`] spells out.

use crate::error::Result;
use sqlx::{Row as _, mysql::MySqlRow, sqlite::SqliteRow};
use std::fmt::Write;

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    MySql,
    Sqlite,
}

impl Dialect {
    pub fn render(self, template: &str) -> String {
        let (mut sql, mut opened) = (String::with_capacity(template.len() + 64), Vec::new());
        for piece in template.split_inclusive(['[', ']']) {
            sql.push_str(piece);
            if piece.ends_with('[') {
                opened.push(sql.len() - 1);
            } else if let Some(start) = opened.pop_if(|_| piece.ends_with(']'))
                && let Some(spelled) = self.spell(&sql[start + 1..sql.len() - 1])
            {
                sql.replace_range(start.., &spelled);
            }
        }
        sql
    }

    /// `TABLE KEY (1,2)`, for a statement that locks. InnoDB waits for every lock that a scan meets, and only a join
    /// rules a scan out.
    fn by_key(self, word: &str, words: &str) -> String {
        let [table, key, ids] = words.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("[{word} {words}]") };
        let rows = match self {
            Self::Sqlite if matches!(table, "postbox_attempts" | "postbox_quarantine_parts") => table.into(),
            // The others' key is the rowid.
            Self::Sqlite => format!("{table} not indexed"),
            Self::MySql => format!(
                "json_table('[{}]', '$[*]' columns (wanted bigint path '$')) given
                 straight_join {table} force index (primary) on {key} = wanted",
                ids.trim_matches(['(', ')'])
            ),
        };
        match (word, self) {
            ("rows", _) => rows,
            (_, Self::Sqlite) => format!("delete from {rows} where {key} in {ids}"),
            (_, Self::MySql) => format!("delete {table} from {rows} where true"),
        }
    }

    fn spell(self, words: &str) -> Option<String> {
        let (word, rest) = words.split_once(' ').unwrap_or((words, ""));
        let (mysql, sqlite) = match word {
            // Unix milliseconds.
            "now" => (
                "(timestampdiff(microsecond, '1970-01-01', utc_timestamp(3)) div 1000)",
                "cast((julianday('now') - 2440587.5) * 86400000 + 0.5 as integer)",
            ),
            "time" => (
                "timestampadd(microsecond, (_) * 1000, cast('1970-01-01' as datetime(3)))",
                "strftime('%Y-%m-%d %H:%M:%f', (_) / 1e3, 'unixepoch')",
            ),
            "text" => ("convert((_) using utf8mb4) collate utf8mb4_bin", "cast((_) as text)"),
            "bytes" => ("cast((_) as binary)", "cast((_) as blob)"),
            // Statistics on these tables are usually stale.
            "index" if rest == "primary" => ("force index (primary)", "not indexed"),
            "index" => ("force index ((_))", "indexed by (_)"),
            "rows" | "delete" => return Some(self.by_key(word, rest)),
            // SQLite's one writer has every row to itself.
            "for" => ("for update", ""),
            "try" => ("for update /*!80000 of (_) */ skip locked", ""), // MariaDB skips the comment
            // In this order.
            "then" => ("straight_join", "cross join"),
            // Starts an ORDER BY with a column that has one value. MySQL would sort all the rows without it, and SQLite
            // with it.
            "constant" => ("(_),", ""),
            "exact" => ("cast((_) as binary)", "cast((_) as text)"),
            "create" => ("create or replace view", "create view"),
            "role" => ("current_user()", "'sqlite'"),
            "outgoing" => {
                ("bytes", "coalesce(octet_length(payload), length(payload_bytes)) + coalesce(octet_length(headers), 0)")
            }
            _ => return None,
        };
        let is_name = matches!(word, "index" | "try" | "constant");
        let spelling = if self == Self::MySql { mysql } else { sqlite };
        Some(spelling.replace("(_)", &if is_name { rest.into() } else { format!("({rest})") }))
    }
}

/// MySQL gets text as bytes too, so that it compares exactly.
#[derive(Clone, Copy)]
pub enum Argument<'a> {
    Null,
    Text(&'a str),
    Bytes(&'a [u8]),
}

impl Argument<'_> {
    pub fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Null => None,
            Self::Text(text) => Some(text.as_bytes()),
            Self::Bytes(bytes) => Some(bytes),
        }
    }
}

impl<'a> From<&'a str> for Argument<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text)
    }
}

impl<'a> From<&'a [u8]> for Argument<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self::Bytes(bytes)
    }
}

impl<'a, T: Into<Argument<'a>>> From<Option<T>> for Argument<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// With one argument for each `?`.
#[derive(Default)]
pub struct Sql<'a> {
    pub text: String,
    pub arguments: Vec<Argument<'a>>,
}

macro_rules! sql {
    ($text:literal $(, $argument:expr)* $(,)?) => {
        $crate::store::portable::sql::Sql { text: format!($text), arguments: vec![$($argument.into()),*] }
    };
}
pub(super) use sql;

impl<'a> Sql<'a> {
    pub fn and(mut self, more: Self) -> Self {
        self.text.push_str(&more.text);
        self.arguments.extend(more.arguments);
        self
    }

    pub fn joined(parts: impl IntoIterator<Item = Self>, separator: &str) -> Self {
        let join = |mut all: Self, part| {
            all.text.push_str(separator);
            all.and(part)
        };
        parts.into_iter().reduce(join).unwrap_or_default()
    }

    pub fn argument_bytes(&self) -> usize {
        self.arguments.iter().filter_map(Argument::bytes).map(<[u8]>::len).sum()
    }
}

/// `(1,2,3)`, for `in`. An empty list matches nothing, and with `not in` everything: no id is 0.
pub fn list(ids: impl IntoIterator<Item = i64>) -> String {
    let mut list = String::from("(");
    ids.into_iter().for_each(|id| write!(list, "{id},").expect("a string takes any text"));
    if list.pop() == Some('(') { "(0)".into() } else { list + ")" }
}

/// `(?,?,?)`, likewise.
pub fn names<'a>(names: impl IntoIterator<Item = &'a str>) -> Sql<'a> {
    sql!("(").and(Sql::joined(names.into_iter().chain([""]).map(|name| sql!("?", name)), ",")).and(sql!(")"))
}

pub enum Row {
    MySql(MySqlRow),
    Sqlite(SqliteRow),
}

macro_rules! get {
    ($row:expr, $column:expr) => {
        Ok(match $row {
            Row::MySql(row) => row.try_get_unchecked($column)?,
            Row::Sqlite(row) => row.try_get_unchecked($column)?,
        })
    };
}

impl Row {
    pub fn optional_int(&self, column: usize) -> Result<Option<i64>> {
        get!(self, column)
    }

    pub fn optional_real(&self, column: usize) -> Result<Option<f64>> {
        get!(self, column)
    }

    pub fn optional_bytes(&self, column: usize) -> Result<Option<&[u8]>> {
        get!(self, column)
    }

    /// SQLite lets an application store anything as text.
    pub fn optional_text(&self, column: usize) -> Result<Option<String>> {
        Ok(self.optional_bytes(column)?.map(|bytes| String::from_utf8_lossy(bytes).into_owned()))
    }

    /// Text, with '' as absent.
    pub fn given(&self, column: usize) -> Result<Option<String>> {
        Ok(self.optional_text(column)?.filter(|text| !text.is_empty()))
    }

    /// RFC 3339, from Unix milliseconds.
    pub fn optional_time(&self, column: usize) -> Result<Option<String>> {
        Ok(self.optional_int(column)?.map(time))
    }

    pub fn int(&self, column: usize) -> Result<i64> {
        self.optional_int(column).map(Option::unwrap_or_default)
    }

    pub fn count(&self, column: usize) -> Result<u64> {
        self.int(column).map(|count| count.max(0) as u64)
    }

    pub fn flag(&self, column: usize) -> Result<bool> {
        self.int(column).map(|flag| flag != 0)
    }

    pub fn bytes(&self, column: usize) -> Result<&[u8]> {
        self.optional_bytes(column).map(Option::unwrap_or_default)
    }

    pub fn text(&self, column: usize) -> Result<String> {
        self.optional_text(column).map(Option::unwrap_or_default)
    }
}

pub fn time(unix_ms: i64) -> String {
    const END_OF_9999: i64 = 253_402_300_799_999;
    let since_1970 = std::time::Duration::from_millis(unix_ms.clamp(0, END_OF_9999) as u64);
    humantime::format_rfc3339_millis(std::time::UNIX_EPOCH + since_1970).to_string()
}
