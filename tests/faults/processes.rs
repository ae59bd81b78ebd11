//! A service's sidecars and workers, started again whenever they end, as Kubernetes would.

use crate::support::{binary, setting};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fs::File,
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

const WINDOWS: [&str; 5] = ["after_receive", "before_commit", "before_ack", "after_publish", "before_delete"];

struct Process {
    child: Child,
    /// Where a sidecar will kill itself.
    window: Option<&'static str>,
    frozen_until: Option<Instant>,
}

pub struct Processes {
    dir: PathBuf,
    pub replicas: usize,
    worker_arguments: Vec<String>,
    /// The sidecars, and then as many workers.
    running: RefCell<Vec<Process>>,
    rng: RefCell<fastrand::Rng>,
    calm: Cell<bool>,
    pub crashes: RefCell<BTreeMap<&'static str, usize>>,
}

impl Processes {
    /// `dir` has the config, and gets the log. Unless it is `calm`, some sidecars are set to crash.
    pub fn start(dir: PathBuf, replicas: usize, worker_arguments: Vec<String>, seed: u64, calm: bool) -> Self {
        let (rng, (running, crashes)) = (fastrand::Rng::with_seed(seed).into(), Default::default());
        let processes = Self { dir, replicas, worker_arguments, running, rng, calm: calm.into(), crashes };
        processes.running.replace((0..2 * replicas).map(|index| processes.launch(index)).collect());
        processes
    }

    fn launch(&self, index: usize) -> Process {
        let (mut rng, mut window) = (self.rng.borrow_mut(), None);
        let mut command = if index < self.replicas {
            // With that signal ignored, a file size limit fails a write as a full disk does.
            let mut sidecar = Command::new("sh");
            sidecar.args(["-c", "trap '' XFSZ; exec \"$0\" run"]).arg(binary()).env_clear();
            sidecar.env("POSTBOX_CONFIG", self.dir.join("postbox.toml"));
            window = rng.choice(WINDOWS).filter(|_| !self.calm.get() && rng.u8(..4) == 0);
            sidecar.envs(window.map(|window| ("POSTBOX_FAILPOINT", format!("{window}=kill*{}", rng.u8(1..60)))));
            sidecar
        } else {
            let mut worker = Command::new("/proc/self/exe");
            worker.args(["worker", &rng.u64(..).to_string()]).args(&self.worker_arguments);
            worker
        };
        let log = File::options().create(true).append(true).open(self.dir.join("log")).unwrap();
        Process { child: command.stdin(Stdio::null()).stderr(log).spawn().unwrap(), window, frozen_until: None }
    }

    pub async fn supervise(&self) {
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            for (index, process) in self.running.borrow_mut().iter_mut().enumerate() {
                if let Some(status) = process.child.try_wait().unwrap() {
                    let by_us = [Signal::KILL, Signal::TERM].iter().any(|ours| status.signal() == Some(ours.as_raw()));
                    assert!(status.success() || by_us, "process {index} has failed: {status}");
                    if let Some(window) = process.window.filter(|_| !status.success()) {
                        *self.crashes.borrow_mut().entry(window).or_default() += 1;
                    }
                    *process = self.launch(index);
                } else if process.frozen_until.take_if(|until| Instant::now() > *until).is_some() {
                    kill_process(Pid::from_child(&process.child), Signal::CONT).unwrap();
                }
            }
        }
    }

    /// No more are set to crash.
    pub fn calm_down(&self) {
        self.calm.set(true);
    }

    pub fn pid(&self, index: usize) -> Pid {
        Pid::from_child(&self.running.borrow()[index].child)
    }

    /// Only `supervise` waits for a process, so its id is still its own.
    pub fn signal(&self, index: usize, signal: Signal) {
        kill_process(self.pid(index), signal).unwrap();
        if signal != Signal::STOP {
            self.running.borrow_mut()[index].window = None;
        }
    }

    pub fn freeze(&self, index: usize, spell: Duration) {
        self.signal(index, Signal::STOP);
        self.running.borrow_mut()[index].frozen_until = Some(Instant::now() + spell);
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        for process in self.running.get_mut() {
            let _ = process.child.kill().and_then(|()| process.child.wait());
        }
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.dir.join("log")).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            let name = self.dir.strip_prefix(setting("POSTBOX_TEST_DIR")).unwrap_or(&self.dir).display();
            eprintln!("--- the end of the log of {name}\n{}", lines[lines.len().saturating_sub(60)..].join("\n"));
        }
    }
}
