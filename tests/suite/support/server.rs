//! A server of a test's own, for what would disturb the others: alarms, restarts, TLS.

use super::{Ran, setting};
use std::{path::PathBuf, process::Command};

/// Dropping it kills the server.
pub struct Server {
    kind: String,
    pub dir: PathBuf,
    /// Known once it has started.
    pub url: String,
}

impl Server {
    /// Makes its directory. `kind` is as for scripts/server.
    pub fn new(kind: &str) -> Self {
        let dir = PathBuf::from(setting("POSTBOX_TEST_DIR")).join(format!("{kind}-{:08x}", fastrand::u32(..)));
        std::fs::create_dir(&dir).unwrap();
        Self { kind: kind.into(), dir, url: String::new() }
    }

    /// Of the kind that the tests are running on.
    pub fn database() -> Self {
        Self::new(&setting("POSTBOX_DATABASE"))
    }

    /// Adds these lines to its configuration.
    pub async fn start_with(mut self, settings: &str) -> Self {
        std::fs::write(self.dir.join("extra.conf"), format!("{settings}\n")).unwrap();
        self.url = self.run("start", &[]).await.trim().into();
        self
    }

    /// start, stop, kill or ctl.
    pub async fn run(&self, action: &str, arguments: &[&str]) -> String {
        let mut command = self.command(action);
        command.args(arguments);
        let ran = tokio::task::spawn_blocking(move || Ran::from(&mut command)).await.unwrap();
        ran.expect(0, &[]).stdout.clone()
    }

    fn command(&self, action: &str) -> Command {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/server"));
        command.args([action, &self.kind]).arg(&self.dir);
        command
    }
}

/// Above those that scripts/server chooses, and below those that the kernel hands out, so that it stays free.
pub fn free_port() -> u16 {
    let is_free = |port: &u16| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok();
    std::iter::repeat_with(|| fastrand::u16(32000..32768)).find(is_free).unwrap()
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.command("kill").status();
        let _ = std::fs::remove_dir_all(&self.dir);
    }
}
