//! `cargo bench [-- PART... DATABASE... peers]`: postbox beside its ceilings and baselines, on the same servers in one run.
//! docs/speed.md has the method.

mod baselines;
mod broker;
mod operator;
mod peers;
mod report;
mod sql;
mod strain;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/suite/support/mod.rs"]
mod support;
mod through;
mod tickets;
mod timing;
mod workload;

use std::{os::unix::process::CommandExt, process::Command};
use workload::Load;

const USUAL: [&str; 7] = ["ingest", "relay", "claim", "through", "send", "latency", "idle"];
const DATABASES: [&str; 4] = ["postgres", "mariadb", "mysql", "sqlite"];
/// The others run only on PostgreSQL.
const EVERYWHERE: [&str; 5] = ["ingest", "relay", "claim", "distance", "operator"];
/// These take minutes each, and up to 5 GB of disk.
const LONG: [&str; 7] = ["sizes", "backlogs", "kept", "snapshot", "distance", "operator", "takeover"];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut parts: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let with_peers = parts.extract_if(.., |word| word == "peers").count() > 0;
    if let Some(unknown) =
        parts.iter().find(|part| !USUAL.iter().chain(&LONG).chain(&DATABASES).any(|known| known == part))
    {
        eprintln!(
            "no part `{unknown}`; the usual ones are {USUAL:?}, the long ones {LONG:?}, and the databases {DATABASES:?}"
        );
        std::process::exit(2);
    }
    if std::env::var_os("POSTBOX_TEST_DIR").is_none() {
        let with_servers = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/with-servers");
        panic!("{}", Command::new(with_servers).env_remove("POSTBOX_DATABASE").args(std::env::args()).exec());
    }
    if with_peers {
        peers::install();
    }
    let mut databases: Vec<_> = parts.extract_if(.., |word| DATABASES.contains(&&**word)).collect();
    if databases.is_empty() {
        databases = ["postgres", "mariadb", "sqlite"].map(String::from).into();
    }
    if parts.is_empty() {
        parts = USUAL.map(String::from).into();
    }
    for database in databases {
        let (server, url) = match &*database {
            "postgres" => (None, None),
            "sqlite" => (None, Some("sqlite:///".to_owned())),
            kind => {
                let server = support::Server::new(kind).start_with("").await;
                let url = server.url.clone();
                (Some(server), Some(url))
            }
        };
        println!("\n== {database}");
        let load = Load { server: url.map(|url| &*url.leak()), ..Load::USUAL };
        for part in parts.iter().filter(|part| load.server.is_none() || EVERYWHERE.contains(&part.as_str())) {
            run(part, load).await;
        }
        drop(server);
    }
}

async fn run(part: &str, load: Load) {
    match part {
        "ingest" => broker::ingest(load).await,
        "relay" => broker::relay(load).await,
        "claim" if load.server.is_some() => tickets::claim(load).await,
        "claim" => sql::claim().await,
        "send" => sql::send().await,
        "takeover" => timing::takeover().await,
        "latency" => timing::latency().await,
        "idle" => timing::idle().await,
        "sizes" => broker::sizes().await,
        "through" => through::through(load).await,
        "backlogs" => strain::backlogs().await,
        "kept" => strain::kept().await,
        "snapshot" => strain::snapshot().await,
        "distance" if load.server.is_some_and(|url| url.starts_with("sqlite")) => {}
        "distance" => strain::distance(load).await,
        _ => operator::commands(load).await,
    }
}
