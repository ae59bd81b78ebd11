//! A TCP proxy on loopback that can misbehave. SQLite has no network: its outage is a write lock that stays.

use super::{Db, Engine};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, tcp},
    sync::{Mutex, mpsc, watch},
    task::JoinHandle,
    time::Instant,
};
use url::Url;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Flow {
    Open,
    /// Each way.
    Delayed(Duration),
    /// About 10 MB a second.
    Narrow,
    /// Ends every connection, and refuses new ones.
    Cut,
    /// Connections stay open and carry nothing, ever again.
    BlackHole,
}

impl Flow {
    /// A key relays at most 25 messages a second, so a backlog lasts until the test has interfered.
    pub const SLOW: Self = Self::Delayed(Duration::from_millis(20));
}

pub struct Proxy {
    /// The target's URL, with the proxy's port.
    pub url: String,
    flow: watch::Sender<Flow>,
    lose_commit: Arc<AtomicBool>,
    listener: JoinHandle<()>,
    lock: Mutex<Option<Db>>,
}

impl Proxy {
    pub async fn to(target: &str) -> Self {
        let (mut url, listener) = (Url::parse(target).unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let port = url.port().unwrap_or_default();
        if Engine::of(target) != Engine::Sqlite {
            url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        }
        if Engine::of(target) == Engine::Mysql {
            url.set_query(Some("ssl-mode=disabled")); // so that a commit can be told from other statements
        }
        let ((flow, flows), lose_commit) = (watch::channel(Flow::Open), Arc::new(AtomicBool::new(false)));
        let lose = lose_commit.clone();
        let listener = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, port, flows.clone(), lose.clone()));
            }
        });
        Self { url: url.into(), flow, lose_commit, listener, lock: Mutex::default() }
    }

    pub fn set(&self, flow: Flow) {
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::scope(|scope| drop(scope.spawn(|| runtime().block_on(self.switch(flow)))));
    }

    /// As `set`, but other tasks run while it waits for SQLite's lock.
    pub async fn switch(&self, flow: Flow) {
        self.flow.send_replace(flow);
        let mut lock = self.lock.lock().await;
        if !matches!(flow, Flow::Cut | Flow::BlackHole) {
            *lock = None;
        } else if Engine::of(&self.url) == Engine::Sqlite && lock.is_none() {
            lock.insert(Db::connect(&self.url).await).block_intake().await;
        }
    }

    /// Passes on the next COMMIT of a batch or a relay's step, and ends that connection before the answer.
    pub fn lose_next_commit_answer(&self) {
        self.lose_commit.store(true, Relaxed);
    }

    pub fn has_lost_it(&self) -> bool {
        !self.lose_commit.load(Relaxed)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

async fn carry(mut client: TcpStream, port: u16, mut flows: watch::Receiver<Flow>, lose_commit: Arc<AtomicBool>) {
    let Ok(mut server) = TcpStream::connect(("127.0.0.1", port)).await else { return };
    [&client, &server].iter().for_each(|socket| socket.set_nodelay(true).unwrap());
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let (current, doomed, has_written) = (flows.clone(), AtomicBool::new(false), AtomicBool::new(false));
    let upward = |bytes: &[u8]| {
        let has = |text: &[u8]| bytes.len() < 400 && bytes.windows(text.len()).any(|window| window == text);
        has_written.fetch_or(has(b"accepted = accepted +") || has(b"published = published +"), Relaxed);
        let is_commit = bytes == b"Q\0\0\0\x0bcommit\0" || has(b"\x03commit;") && has_written.swap(false, Relaxed);
        doomed.fetch_or(is_commit && lose_commit.swap(false, Relaxed), Relaxed);
        true
    };
    let is_black_hole = tokio::select! {
        biased;
        flow = flows.wait_for(|flow| matches!(flow, Flow::Cut | Flow::BlackHole)) => flow.is_ok_and(|flow| *flow == Flow::BlackHole),
        () = pump(from_client, to_server, &current, upward) => false,
        () = pump(from_server, to_client, &current, |_| !doomed.load(Relaxed)) => false,
    };
    if is_black_hole {
        let _ = flows.wait_for(|flow| *flow == Flow::Cut).await;
    }
}

async fn pump(
    mut from: tcp::ReadHalf<'_>,
    mut to: tcp::WriteHalf<'_>,
    flow: &watch::Receiver<Flow>,
    passes: impl Fn(&[u8]) -> bool,
) {
    let (sender, mut on_the_way) = mpsc::channel::<(Instant, Vec<u8>)>(256);
    let read = async move {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            let delay = if let Flow::Delayed(delay) = *flow.borrow() { delay } else { Duration::ZERO };
            if !passes(&buffer[..count]) || sender.send((Instant::now() + delay, buffer[..count].into())).await.is_err()
            {
                break;
            }
        }
    };
    let write = async move {
        while let Some((at, bytes)) = on_the_way.recv().await {
            if at > Instant::now() {
                tokio::time::sleep_until(at).await;
            }
            if *flow.borrow() == Flow::Narrow {
                tokio::time::sleep(Duration::from_micros(bytes.len() as u64 / 10)).await;
            }
            if to.write_all(&bytes).await.is_err() {
                break;
            }
        }
    };
    tokio::join!(read, write);
}
