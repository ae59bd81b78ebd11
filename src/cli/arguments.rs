//! The command line.

use crate::{
    operator::Shelf,
    store::records::{Filter, Side},
};
use clap::{Args, Parser, Subcommand};
use std::{path::PathBuf, time::Duration};

const EXIT_CODES: &str = "Exit codes:
  0  done
  1  it failed, or `check` found an error
  2  the command line or the config is wrong
  3  no message matched
  4  some messages were left as they were, or the change was not confirmed";

/// A transactional inbox and outbox between RabbitMQ and your application's own database.
#[derive(Parser)]
#[command(version, after_help = EXIT_CODES)]
pub struct Arguments {
    /// The config file
    #[arg(
        long,
        short,
        global = true,
        env = "POSTBOX_CONFIG",
        default_value = "postbox.toml",
        value_name = "FILE",
        display_order = 100
    )]
    pub config: PathBuf,
    /// Print JSON, one object a line
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the sidecar
    Run,
    /// Test the config, the database and the broker, and say what to change
    Check,
    /// Install or upgrade the schema, and register the config's inboxes and outboxes
    Migrate(Migrate),
    /// Show the backlog of each inbox and outbox
    Status {
        /// Only this inbox or outbox
        name: Option<String>,
    },
    /// List messages, oldest first
    List(List),
    /// Show where a message is, with its attempts and errors
    Show(Show),
    /// Give dead messages new attempts, or put quarantined ones through today's rules
    Retry {
        #[command(flatten)]
        target: Target,
        /// Admit a conflict as a new event. Its effect then applies as well as the original's
        #[arg(long)]
        as_new: bool,
    },
    /// Drop messages for good. A dead or pending event keeps its id, so that a redelivery stays a duplicate
    Discard(Target),
    /// Stop consuming and claiming for an inbox, or publishing for an outbox, on every replica
    Pause(Place),
    /// Undo pause
    Resume(Place),
    /// Accept an inbox's changed identity selectors. An earlier message runs again if it is redelivered
    Confirm {
        /// The inbox
        name: String,
    },
    /// Print a completion script for a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub struct Migrate {
    /// Print the SQL for a DBA to run, without connecting. By default for the config's database, or else PostgreSQL
    #[arg(long, value_name = "DATABASE")]
    pub print: Option<Option<crate::config::Engine>>,
    /// With --print: the schema version that the database already has
    #[arg(long, requires = "print", default_value_t = 0, value_name = "VERSION")]
    pub from: usize,
    /// Let this role claim and send
    #[arg(long, value_name = "ROLE")]
    pub grant: Vec<String>,
    /// Let this role run the sidecar and these commands, without owning the schema
    #[arg(long, value_name = "ROLE")]
    pub grant_sidecar: Vec<String>,
}

#[derive(Args)]
pub struct List {
    pub state: Shelf,
    /// Only this inbox or outbox
    #[arg(id = "place", value_name = "NAME", conflicts_with = "name")]
    pub name: Option<String>,
    #[command(flatten)]
    pub filters: Filters,
    /// At most this many [default: 100 in a table, all as JSON]
    #[arg(long, short = 'n', value_name = "COUNT")]
    pub limit: Option<usize>,
}

#[derive(Args)]
pub struct Show {
    /// The id that its producer, or `send`, gave it
    #[arg(required_unless_present = "id", conflicts_with = "id")]
    pub message_id: Option<String>,
    /// A row as `list` prints it, such as quarantine:12, for a message without an id of its own
    #[arg(long, value_parser = parse_row, value_name = "SIDE:NUMBER")]
    pub id: Option<(Side, i64)>,
    /// Only in this inbox or outbox
    #[arg(long)]
    pub name: Option<String>,
    /// Only of this tenant
    #[arg(long)]
    pub tenant: Option<String>,
}

#[derive(Args)]
pub struct Target {
    /// The message. Without it, all that match the filters
    pub message_id: Option<String>,
    /// Which messages [default: dead and quarantine; for `retry MESSAGE_ID`, one that waits for an attempt too]
    #[arg(long, value_delimiter = ',')]
    pub state: Vec<Shelf>,
    /// One row as `list` prints it, such as quarantine:12
    #[arg(long, value_parser = parse_row, value_name = "SIDE:NUMBER", conflicts_with = "side")]
    pub id: Option<(Side, i64)>,
    #[command(flatten)]
    pub filters: Filters,
    /// Only say what would change
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask before a change by filter, or to several messages
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Filters")]
pub struct Filters {
    /// The inbox or outbox
    #[arg(long)]
    pub name: Option<String>,
    /// Only inboxes, or only outboxes
    #[arg(long)]
    pub side: Option<Side>,
    /// The tenant
    #[arg(long)]
    pub tenant: Option<String>,
    /// The ordering key
    #[arg(long)]
    pub key: Option<String>,
    /// Part of the error or of the quarantine reason, in any letter case
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub reason: Option<String>,
    /// Received or sent longer ago than this, such as 2h
    #[arg(long, value_parser = humantime::parse_duration, value_name = "AGE")]
    pub older_than: Option<Duration>,
    /// Received or sent within this time
    #[arg(long, value_parser = humantime::parse_duration, value_name = "AGE")]
    pub newer_than: Option<Duration>,
}

#[derive(Args)]
pub struct Place {
    /// The inbox or outbox
    pub name: String,
    /// Which, if an inbox and an outbox share the name
    #[arg(long)]
    pub side: Option<Side>,
}

impl Filters {
    pub fn filter(&self) -> Filter {
        Filter {
            name: self.name.clone(),
            tenant: self.tenant.clone(),
            key: self.key.clone(),
            reason: self.reason.clone(),
            older_than_seconds: self.older_than.map(|age| age.as_secs_f64()),
            newer_than_seconds: self.newer_than.map(|age| age.as_secs_f64()),
            ..Filter::default()
        }
    }
}

fn parse_row(typed: &str) -> Result<(Side, i64), &'static str> {
    let parsed = typed.split_once(':').and_then(|(name, id)| {
        [Side::Inbox, Side::Outbox, Side::Quarantine].into_iter().find(|side| side.name() == name).zip(id.parse().ok())
    });
    parsed.ok_or("expected inbox:NUMBER, outbox:NUMBER or quarantine:NUMBER")
}
