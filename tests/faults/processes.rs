//! A service's sidecars and workers, started again whenever they end, as Kubernetes would.

use crate::support::{binary, setting, until};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    cell::RefCell,
    fs::File,
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

pub const WINDOWS: [&str; 5] = ["after_receive", "before_commit", "before_ack", "after_publish", "before_delete"];

struct Process {
    child: Child,
    is_doomed: bool,
    frozen_until: Option<Instant>,
}

pub struct Processes {
    dir: PathBuf,
    pub replicas: usize,
    worker_arguments: Vec<String>,
    /// The sidecars, and then as many workers.
    running: RefCell<Vec<Process>>,
    rng: RefCell<fastrand::Rng>,
    /// While it is set, only the first sidecar starts again, and kills itself there.
    failpoint: RefCell<Option<String>>,
}

impl Processes {
    /// `dir` has the config, and gets the log.
    pub fn start(dir: PathBuf, replicas: usize, worker_arguments: Vec<String>, seed: u64) -> Self {
        let (rng, (running, failpoint)) = (fastrand::Rng::with_seed(seed).into(), Default::default());
        let processes = Self { dir, replicas, worker_arguments, running, rng, failpoint };
        processes.running.replace((0..2 * replicas).map(|index| processes.launch(index)).collect());
        processes
    }

    fn launch(&self, index: usize) -> Process {
        let failpoint = self.failpoint.borrow().clone().filter(|_| index == 0);
        let mut command = if index < self.replicas {
            // With that signal ignored, a file size limit fails a write as a full disk does.
            let mut sidecar = Command::new("sh");
            sidecar.args(["-c", "trap '' XFSZ; exec \"$0\" run"]).arg(binary()).env_clear();
            sidecar.env("POSTBOX_CONFIG", self.dir.join("postbox.toml"));
            sidecar.envs(failpoint.iter().map(|failpoint| ("POSTBOX_FAILPOINT", failpoint)));
            sidecar
        } else {
            let mut worker = Command::new("/proc/self/exe");
            worker.args(["worker", &self.rng.borrow_mut().u64(..).to_string()]).args(&self.worker_arguments);
            worker
        };
        let log = File::options().create(true).append(true).open(self.dir.join("log")).unwrap();
        Process {
            child: command.stdin(Stdio::null()).stderr(log).spawn().unwrap(),
            is_doomed: failpoint.is_some(),
            frozen_until: None,
        }
    }

    pub async fn supervise(&self) {
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            for (index, process) in self.running.borrow_mut().iter_mut().enumerate() {
                if let Some(status) = process.child.try_wait().unwrap() {
                    let by_us = [Signal::KILL, Signal::TERM].iter().any(|ours| status.signal() == Some(ours.as_raw()));
                    assert!(status.success() || by_us, "process {index} has failed: {status}");
                    if process.is_doomed {
                        self.failpoint.take();
                    }
                    if self.failpoint.borrow().is_none() || !(1..self.replicas).contains(&index) {
                        *process = self.launch(index);
                    }
                } else if process.frozen_until.take_if(|until| Instant::now() > *until).is_some() {
                    kill_process(Pid::from_child(&process.child), Signal::CONT).unwrap();
                }
            }
        }
    }

    /// Leaves all the work to one sidecar, until that has crashed in the window.
    pub async fn crash_in(&self, window: &str, passes: u8) {
        self.failpoint.replace(Some(format!("{window}=kill*{passes}")));
        (0..self.replicas).for_each(|index| self.signal(index, Signal::TERM));
        until(&format!("a sidecar crashes {window}"), async || self.failpoint.borrow().is_none()).await;
    }

    pub fn pid(&self, index: usize) -> Pid {
        Pid::from_child(&self.running.borrow()[index].child)
    }

    /// The id of a process that has ended may be another's by now.
    pub fn signal(&self, index: usize, signal: Signal) {
        let child = &mut self.running.borrow_mut()[index].child;
        if child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(child), signal).unwrap();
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
