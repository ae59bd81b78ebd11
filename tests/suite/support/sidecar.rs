//! A running `postbox run`.

use super::{Db, Engine, setting, until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::{
    path::PathBuf,
    process::{Child, Command, ExitStatus},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// Dropping it kills the process. A failing test prints its log.
pub struct Sidecar {
    process: Child,
    /// A file, so that whatever the sidecar has logged can be read at once.
    log: PathBuf,
    pub http: String,
    pub admin: String,
}

pub struct Response {
    pub status: u16,
    pub head: String,
    pub body: String,
}

/// `line` is a method and a path. A `Host` among the headers replaces the usual one.
pub async fn request(address: &str, line: &str, headers: &[&str], body: &str) -> Response {
    let host = format!("Host: {address}");
    let usual = (!headers.iter().any(|header| header.starts_with("Host:"))).then_some(host.as_str());
    let headers: String = headers.iter().copied().chain(usual).map(|header| format!("{header}\r\n")).collect();
    let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
    socket
        .write_all(format!("{line} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .await
        .unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    Response { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
}

impl Response {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("{} {}", self.status, self.body))
    }
}

impl Sidecar {
    /// Waits only until it listens.
    pub async fn launch(postbox: &mut Command) -> Self {
        let log = PathBuf::from(setting("POSTBOX_TEST_DIR")).join(format!("{:016x}.log", fastrand::u64(..)));
        let process = postbox.arg("run").stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap();
        let mut sidecar = Self { process, log, http: String::new(), admin: String::new() };
        until("the sidecar listens", async || {
            let has_exited = sidecar.process.try_wait().unwrap().is_some_and(|status| status.code().is_some());
            let events = sidecar.events();
            let address = |section: &str| {
                Some(events.iter().find(|event| event["section"] == section)?["address"].as_str()?.to_owned())
            };
            (sidecar.http, sidecar.admin) = address("http").zip(address("admin")).unwrap_or_default();
            let listens = !sidecar.http.is_empty();
            assert!(listens || !has_exited, "the sidecar has exited");
            listens
        })
        .await;
        sidecar
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy_owned(std::fs::read(&self.log).unwrap())
    }

    pub fn events(&self) -> Vec<Value> {
        self.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    pub async fn get(&self, path: &str) -> Response {
        request(&self.http, &format!("GET {path}"), &[], "").await
    }

    pub async fn until_healthy(&self) {
        until("the sidecar is healthy", async || self.get("/healthz").await.status == 200).await;
    }

    /// "state: reason" of an inbox, an outbox or a connection.
    pub async fn state_of(&self, name: &str) -> String {
        let health = self.get("/healthz").await.json();
        let part = health["parts"].as_array().unwrap().iter().find(|part| part["name"] == name);
        part.map_or_else(String::new, |part| {
            format!("{}: {}", part["state"].as_str().unwrap(), part["reason"].as_str().unwrap_or(""))
        })
    }

    pub async fn until_state(&self, name: &str, phrase: &str) {
        until(&format!("{name} is {phrase}"), async || self.state_of(name).await.contains(phrase)).await;
    }

    /// The sum of the series whose line has all these parts. `None` if there is none.
    pub async fn metric(&self, parts: &[&str]) -> Option<f64> {
        let text = self.get("/metrics").await.body;
        let series = text.lines().filter(|line| !line.starts_with('#') && parts.iter().all(|part| line.contains(part)));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).reduce(|sum, value| sum + value)
    }

    pub async fn until_metric(&self, parts: &[&str], value: usize) {
        until(&format!("{parts:?} is {value}"), async || self.metric(parts).await == Some(value as f64)).await;
    }

    /// A line of /proc/PID/status, such as VmHWM, in MiB.
    pub fn memory_mib(&self, name: &str) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with(name)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// A process that is frozen with SQLite's write lock stops every other, so there it is frozen without it.
    pub async fn freeze(&self, db: &Db) {
        db.run(db.engine.pick("select", "do 0", "begin immediate")).await;
        self.signal(Signal::STOP);
        until("every thread has stopped", async || {
            let threads = std::fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
            let mut states = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("status")).ok());
            states.all(|status| status.contains("State:\tT"))
        })
        .await;
        if db.engine == Engine::Sqlite {
            db.run("rollback").await;
        }
    }

    pub fn has_exited(&mut self) -> bool {
        self.process.try_wait().unwrap().is_some()
    }

    pub async fn exited(&mut self) -> ExitStatus {
        until("the sidecar exits", async || self.has_exited()).await;
        self.process.wait().unwrap()
    }

    /// SIGTERM, which has to end in exit code 0.
    pub async fn stop(mut self) {
        self.signal(Signal::TERM);
        assert_eq!(self.exited().await.code(), Some(0));
    }
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            eprintln!("--- the log of sidecar {}\n{}", self.pid(), self.log());
        }
        let _ = std::fs::remove_file(&self.log);
    }
}
