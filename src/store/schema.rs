//! Schema versions, which are the same on every database. A released migration is never edited.

use super::records::{Finding, Severity};
use crate::error::{Error, Result};

/// For each version from 1: the oldest one whose binary still works on it.
const COMPATIBLE_FROM: [usize; 1] = [1];
pub const VERSION: usize = COMPATIBLE_FROM.len();
pub const INSTALLED: &str = "installed the schema";

#[derive(Clone, Copy)]
pub enum Grant {
    /// May claim and send.
    Application,
    /// May run the sidecar and the operator's commands, but not migrate.
    Sidecar,
}

macro_rules! files {
    ($directory:literal: $($name:literal),+) => {
        concat!($(include_str!(concat!("../../../migrations/", $directory, "/", $name, ".sql")), "\n"),+)
    };
}
pub(super) use files;

/// The migrations after version `from`, each followed by its entry in `table`.
pub fn steps(migrations: [impl std::fmt::Display; VERSION], table: &str, from: usize) -> String {
    let step = |((version, sql), compatible_from)| {
        format!("{sql}insert into {table} (version, compatible_from) values ({version}, {compatible_from});\n")
    };
    (1..).zip(migrations).zip(COMPATIBLE_FROM).skip(from).map(step).collect()
}

/// An error if the schema is too new for this binary.
pub fn usable(version: usize, compatible_from: usize) -> Result<usize> {
    let too_new = format!("the schema is at version {version}, which needs a newer postbox than this");
    if compatible_from > VERSION { Err(Error::NeedsOperator(too_new)) } else { Ok(version) }
}

pub fn outdated(version: usize) -> Error {
    let state = if version == 0 { "is not installed".into() } else { format!("is at version {version} of {VERSION}") };
    Error::NeedsOperator(format!("the postbox schema {state}: run `postbox migrate`"))
}

pub fn grant_advice(role: &str) -> String {
    format!("have the schema's owner run `postbox migrate --grant-sidecar {role}`")
}

/// What `postbox check` says about the version.
pub fn finding(version: &Result<usize>, will_migrate: bool, role: &str) -> Finding {
    let (severity, message) = match version {
        Ok(version @ VERSION..) => (Severity::Ok, format!("the schema is at version {version}")),
        Ok(_) if will_migrate => (Severity::Ok, "`postbox run` will install or upgrade the schema".into()),
        Ok(version) => (Severity::Error, format!("{}, as a role that may create it", outdated(*version))),
        Err(error) => (Severity::Error, format!("{error}; if rights are missing, {}", grant_advice(role))),
    };
    severity.finding("database", message)
}
