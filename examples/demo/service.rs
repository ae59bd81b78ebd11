//! One service of the demo: its own database, and a real `postbox run` beside it.

use crate::database::Database;
use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use std::{
    env,
    fs::{self, DirBuilder, File},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::{Child, Command},
};

const PATIENCE: Duration = Duration::from_secs(60);

/// Its sidecar ends when it is dropped.
pub struct Service {
    pub config: PathBuf,
    pub admin_address: String,
    http_address: String,
    database_url: String,
    _sidecar: Child,
}

/// Returns the condition's first value.
pub async fn until<T>(what: &str, mut condition: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    let started = Instant::now();
    loop {
        if let Some(value) = condition().await? {
            return Ok(value);
        }
        ensure!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// What scripts/with-servers says about the servers that it has started.
pub fn setting(name: &str) -> Result<String> {
    env::var(format!("POSTBOX_TEST_{name}")).context("run the demo with scripts/demo")
}

/// A program in cargo's output directory, in whose `examples` this one is.
pub fn built(program: &str) -> Result<PathBuf> {
    Ok(env::current_exe()?.ancestors().nth(2).context("the demo is not where cargo put it")?.join(program))
}

impl Service {
    /// `schemas` are for `Database::pick`. `sections` are its inboxes and outboxes. Returns once they all work.
    pub async fn start(name: &str, schemas: [&str; 3], sections: &str) -> Result<Self> {
        let (server, broker) = (setting("DATABASE_URL")?, setting("AMQP_URL")?);
        let directory = Path::new(&setting("DIR")?).join(name);
        DirBuilder::new().mode(0o700).create(&directory)?; // the config holds passwords
        let database_url = Database::create(&server, name, &directory).await?;
        let mut db = Database::connect(&database_url).await?;
        db.script(db.pick(schemas)).await?;

        let (config, log) = (directory.join("postbox.toml"), directory.join("postbox.log"));
        let any_port = "listen = \"127.0.0.1:0\"";
        let connections = format!("[database]\nurl = \"{database_url}\"\n\n[broker]\nurl = \"{broker}\"");
        fs::write(&config, format!("{connections}\n\n[http]\n{any_port}\n\n[admin]\n{any_port}\n\n{sections}"))?;
        let sidecar = postbox(&config)?.arg("run").stderr(File::create(&log)?).kill_on_drop(true).spawn()?;

        let ready = async {
            let (http_address, admin_address) = (address(&log, "http").await?, address(&log, "admin").await?);
            let service = Self { config, admin_address, http_address, database_url, _sidecar: sidecar };
            let healthy = async || Ok(service.get("/healthz").await?.starts_with("HTTP/1.0 200").then_some(()));
            until("the sidecar is healthy", healthy).await?;
            anyhow::Ok(service)
        };
        let logged = || format!("the sidecar of {name} logged:\n{}", fs::read_to_string(&log).unwrap_or_default());
        ready.await.with_context(logged)
    }

    pub async fn connect(&self) -> Result<Database> {
        Database::connect(&self.database_url).await
    }

    /// What a postbox command prints.
    pub async fn command(&self, words: &str) -> Result<String> {
        let output = postbox(&self.config)?.args(words.split(' ')).output().await?;
        if !output.status.success() {
            bail!("postbox {words} failed: {}", String::from_utf8_lossy(&output.stderr));
        }
        Ok(String::from_utf8(output.stdout)?)
    }

    /// The sum of the sidecar's metrics whose name and labels contain the text.
    pub async fn count(&self, text: &str) -> Result<u64> {
        let metrics = self.get("/metrics").await?;
        let samples = metrics.lines().filter(|line| !line.starts_with('#') && line.contains(text));
        samples.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<u64>()?)).sum()
    }

    /// The whole response, from its status line on.
    pub async fn get(&self, path: &str) -> Result<String> {
        let (mut stream, mut response) = (TcpStream::connect(&self.http_address).await?, String::new());
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        stream.read_to_string(&mut response).await?;
        Ok(response)
    }
}

fn postbox(config: &Path) -> Result<Command> {
    let mut command = Command::new(built("postbox")?);
    command.arg("--config").arg(config);
    Ok(command)
}

/// The sidecar logs the port that it was given.
async fn address(log: &Path, section: &str) -> Result<String> {
    until("the sidecar listens", async || {
        let logged = fs::read_to_string(log)?;
        let mut events = logged.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        Ok(events.find(|event| event["section"] == section).and_then(|event| event["address"].as_str().map(Into::into)))
    })
    .await
}
