//! Commands and their exit codes.

mod arguments;
mod change;
mod list;
mod output;
mod setup;
mod show;

pub use arguments::Arguments;

use crate::{
    config::{Config, Needs},
    daemon,
    error::Error,
    log,
    operator::Operator,
    store::{self, records::Action},
};
use anyhow::Result;
use arguments::Command;
use clap::CommandFactory;
use std::{
    io::{self, Write},
    process::ExitCode,
};

#[derive(Clone, Copy)]
enum Exit {
    Done = 0,
    Failed = 1,
    Usage = 2,
    NoMatch = 3,
    Incomplete = 4,
    /// What a shell reports for SIGPIPE. The command did not finish, so it must not look as if it had succeeded.
    PipeClosed = 141,
}

/// What the commands that use the database share.
struct Session<'a> {
    operator: Operator<'a>,
    json: bool,
    /// Recorded with each change.
    actor: String,
}

pub async fn run(arguments: Arguments) -> ExitCode {
    let exit = match dispatch(arguments).await {
        Ok(exit) => exit,
        // As after `| head`.
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            Exit::PipeClosed
        }
        Err(error) => {
            output::note(format!("postbox: {error:#}"));
            Exit::Failed
        }
    };
    ExitCode::from(exit as u8)
}

async fn dispatch(Arguments { config: path, json, command }: Arguments) -> Result<Exit> {
    let needs = match &command {
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Arguments::command(), "postbox", &mut script);
            return Ok(io::stdout().write_all(&script).map(|()| Exit::Done)?);
        }
        Command::Migrate(migrate) if migrate.print.is_some() => return setup::print_schema(migrate, &path),
        Command::Run | Command::Check => Needs::Everything,
        _ => Needs::Database,
    };
    let config = match Config::load(&path, needs) {
        Ok(config) => config,
        Err(problems) => return setup::refuse_config(&path, &problems, json && matches!(command, Command::Check)),
    };
    if let Command::Run = command {
        log::init(if json { Some(true) } else { config.log_json }, config.log_level);
        return daemon::run(config).await.map(|()| Exit::Done);
    }

    let store = store::open(&config);
    let session = Session { operator: Operator { store: &*store, config: &config }, json, actor: actor() };
    if !matches!(command, Command::Check | Command::Migrate(_)) {
        let is_denied = |error: &Error| {
            error.to_string().contains("permission denied") || error.to_string().contains("command denied")
        };
        store.prepare(false).await.map_err(|error| match is_denied(&error) {
            true => error.context("this role needs `postbox migrate --grant-sidecar ROLE`"),
            false => error,
        })?;
    }
    match command {
        Command::Check => session.check().await,
        Command::Migrate(migrate) => session.migrate(&migrate).await,
        Command::Confirm { name } => session.confirm(&name).await,
        Command::Status { name } => session.status(name).await,
        Command::List(list) => session.list(list).await,
        Command::Show(show) => session.show(show).await,
        Command::Retry { target, as_new } => session.change(Action::Retry, target, as_new).await,
        Command::Discard(target) => session.change(Action::Discard, target, false).await,
        Command::Pause(place) => session.set_paused(place, true).await,
        Command::Resume(place) => session.set_paused(place, false).await,
        Command::Run | Command::Completions { .. } => unreachable!("handled above"),
    }
}

fn actor() -> String {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    variable("POSTBOX_ACTOR").unwrap_or_else(|| {
        let user = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(variable);
        format!("{}@{}", user.as_deref().unwrap_or("someone"), crate::host_name())
    })
}
