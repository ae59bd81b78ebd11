//! A test's own database, queue and sidecars, on the servers that `scripts/with-servers` has started.

mod amqp;
mod proxy;
mod server;
mod sessions;
mod sidecar;
mod sql;
mod verbs;

pub use amqp::{Amqp, Message, message};
pub use proxy::{Flow, Proxy};
pub use server::{Server, free_port};
pub use sidecar::{Response, Sidecar, request};
pub use sql::{Column, Db, Engine, Row};
pub use verbs::Claim;

use std::{
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, Instant},
};
use url::Url;

pub const PATIENCE: Duration = Duration::from_secs(60);

/// `POSTBOX_TEST_BINARY` names another build, such as one with a planted bug.
pub fn binary() -> String {
    std::env::var("POSTBOX_TEST_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_postbox").into())
}

pub fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run the tests with scripts/test"))
}

/// Waits for a condition, and fails the test if it does not come.
pub async fn until(what: &str, holds: impl AsyncFnMut() -> bool) {
    wait(PATIENCE, what, holds).await;
}

/// The same for the end of a workload, which takes as long as the machine needs.
pub async fn until_worked_off(what: &str, holds: impl AsyncFnMut() -> bool) {
    wait(PATIENCE * 5, what, holds).await;
}

async fn wait(limit: Duration, what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + limit;
    while !holds().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub struct World {
    /// Unique. It names the database and the inbox's queue, and replaces `{q}` in a config.
    pub queue: String,
    pub dir: PathBuf,
    pub db: Db,
    pub amqp: Amqp,
    /// What the next config says. A test may point them at a proxy, or at another role.
    pub database_url: String,
    pub amqp_url: String,
}

pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl World {
    pub async fn new() -> Self {
        Self::on(&setting("POSTBOX_TEST_DATABASE_URL"), &setting("POSTBOX_TEST_AMQP_URL")).await
    }

    pub async fn on(server_url: &str, amqp_url: &str) -> Self {
        let queue = format!("t{:012x}", fastrand::u64(..1 << 48));
        let (mut url, dir) = (Url::parse(server_url).unwrap(), PathBuf::from(setting("POSTBOX_TEST_DIR")).join(&queue));
        if Engine::of(server_url) == Engine::Sqlite {
            url.set_path(dir.join("app.db").to_str().unwrap());
        } else {
            Db::connect(server_url).await.run(&format!("create database {queue}")).await;
            url.set_path(&queue);
        }
        std::fs::create_dir(&dir).unwrap();
        let (db, amqp) = (Db::connect(url.as_str()).await, Amqp::connect(amqp_url).await);
        Self { queue, dir, db, amqp, database_url: url.into(), amqp_url: amqp_url.into() }
    }

    /// Another connection, as the database's owner.
    pub async fn connect(&self) -> Db {
        Db::connect(&self.db.url).await
    }

    /// The next config reaches the database through this.
    pub async fn proxy_database(&mut self) -> Proxy {
        reroute(&mut self.database_url).await
    }

    pub async fn proxy_broker(&mut self) -> Proxy {
        reroute(&mut self.amqp_url).await
    }

    pub fn config_path(&self) -> PathBuf {
        self.dir.join("postbox.toml")
    }

    /// Writes the config that commands and the next sidecar use. The sections may use `[database]`, `[broker]`,
    /// `[http]` and `[admin]` to add keys.
    pub fn configure(&self, sections: &str) {
        let mut text = sections.replace("{q}", &self.queue);
        for (section, line) in [
            ("[database]", format!("url = {:?}", self.database_url)),
            ("[broker]", format!("url = {:?}", self.amqp_url)),
            ("[http]", "listen = '127.0.0.1:0'".into()),
            ("[admin]", "listen = '127.0.0.1:0'".into()),
        ] {
            match text.split_once(section) {
                Some((_, rest)) if rest.trim_start().starts_with(&line[..3]) => {}
                Some(_) => text = text.replacen(section, &format!("{section}\n{line}"), 1),
                None => text += &format!("\n{section}\n{line}\n"),
            }
        }
        // A sidecar may be starting.
        std::fs::write(self.dir.join("next.toml"), text).unwrap();
        std::fs::rename(self.dir.join("next.toml"), self.config_path()).unwrap();
    }

    /// Starts a sidecar without waiting for it to be healthy.
    pub async fn launch(&self, environment: &[(&str, &str)]) -> Sidecar {
        Sidecar::launch(self.command().envs(environment.iter().copied())).await
    }

    /// Starts one more sidecar with the last config.
    pub async fn replica(&self) -> Sidecar {
        let sidecar = self.launch(&[]).await;
        sidecar.until_healthy().await;
        sidecar
    }

    pub async fn start(&self, sections: &str) -> Sidecar {
        self.configure(sections);
        self.replica().await
    }

    /// The inbox `orders`, on a quorum queue, with these settings.
    pub async fn start_inbox(&self, settings: &str) -> Sidecar {
        self.start(&inbox(settings)).await
    }

    /// The outbox `events`, which publishes to a quorum queue, with these settings.
    pub async fn start_outbox(&self, settings: &str) -> Sidecar {
        self.amqp.declare(&self.queue, &[("x-queue-type", "quorum")]).await;
        self.start(&outbox(settings)).await
    }

    pub async fn publish(&self, messages: impl IntoIterator<Item = Message>) {
        self.amqp.publish("", &self.queue, messages).await;
    }

    /// Waits until the inbox has stored this many events.
    pub async fn until_stored(&self, count: usize) {
        let stored = async || self.db.count("postbox.inbox_messages").await as usize;
        until_worked_off(&format!("{count} are stored"), async || stored().await == count).await;
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(binary());
        command.env_clear().env("POSTBOX_CONFIG", self.config_path()).env("USER", "oncall").stdin(Stdio::null());
        command
    }

    pub fn cli(&self, arguments: &[&str]) -> Ran {
        Ran::from(self.command().args(arguments))
    }

    /// A command that has to succeed, with `--json`.
    pub fn json(&self, arguments: &[&str]) -> Vec<serde_json::Value> {
        let ran = Ran::from(self.command().args(arguments).arg("--json"));
        assert_eq!(ran.code, 0, "postbox {arguments:?}: {}{}", ran.stdout, ran.stderr);
        ran.lines()
    }
}

async fn reroute(url: &mut String) -> Proxy {
    let proxy = Proxy::to(url).await;
    url.clone_from(&proxy.url);
    proxy
}

pub fn inbox(settings: &str) -> String {
    format!("[inbox.orders]\nqueue = '{{q}}'\ndeclare = {{}}\n{settings}\n")
}

pub fn outbox(settings: &str) -> String {
    format!("[outbox.events]\nrouting_key = '{{q}}'\n{settings}\n")
}

impl From<&mut Command> for Ran {
    fn from(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code().unwrap_or(-1), stdout, stderr }
    }
}

impl Ran {
    pub fn lines(&self) -> Vec<serde_json::Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Asserts the exit code, and that the output has each of the phrases.
    #[track_caller]
    pub fn expect(&self, code: i32, phrases: &[&str]) -> &Self {
        let output = format!("{}{}", self.stdout, self.stderr);
        assert_eq!(self.code, code, "{output}");
        phrases.iter().for_each(|phrase| assert!(output.contains(phrase), "no {phrase:?} in:\n{output}"));
        self
    }
}
