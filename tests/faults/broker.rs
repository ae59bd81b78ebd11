//! The broker, as one node or a cluster of three, and what can befall it.

use crate::support::{Amqp, Server, setting};
use futures_util::future::join_all;
use std::{path::Path, time::Duration};
use tokio::time::{sleep, timeout};

pub struct Broker {
    nodes: Vec<Server>,
}

impl Broker {
    pub async fn start(cluster: bool) -> Self {
        let shared = Path::new(&setting("POSTBOX_TEST_DIR")).join("rabbitmq");
        let node = async |_| {
            // The nodes find each other through the tests' usual broker's port mapper, which no fault touches.
            let node = Server::new("rabbitmq");
            for file in ["epmd_port", ".erlang.cookie", "password"] {
                std::fs::copy(shared.join(file), node.dir.join(file)).unwrap();
            }
            node.start_with("").await
        };
        let nodes = join_all((0..if cluster { 3 } else { 1 }).map(node)).await;
        for node in &nodes[1..] {
            // Until it has been stopped cleanly once, a node forgets in a crash that it has joined.
            for (action, arguments) in [
                ("ctl", &["stop_app"][..]),
                ("ctl", &["join_cluster", &name_of(&nodes[0])]),
                ("stop", &[]),
                ("start", &[]),
            ] {
                node.run(action, arguments).await;
            }
        }
        Self { nodes }
    }

    pub fn is_cluster(&self) -> bool {
        self.nodes.len() > 1
    }

    pub fn urls(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.url.clone()).collect()
    }

    /// Waits until some node is there.
    pub async fn connect(&self) -> Amqp {
        for node in self.nodes.iter().cycle() {
            if let Ok(Ok(amqp)) = timeout(Duration::from_secs(5), Amqp::try_connect(&node.url)).await {
                return amqp;
            }
            sleep(Duration::from_millis(200)).await;
        }
        unreachable!()
    }

    pub async fn declare(&self, queue: &str) {
        self.connect().await.declare(queue, &[("x-queue-type", "quorum")]).await;
    }

    /// A node writes its list of quorum queues to disk only every few minutes, and forgets a newer one in a crash.
    pub async fn flush(&self) {
        join_all(
            self.nodes.iter().map(|node| node.run("ctl", &["eval", "[dets:sync(Table) || Table <- dets:all()]."])),
        )
        .await;
    }

    pub async fn queues(&self) -> String {
        self.nodes[0].run("ctl", &["list_queues", "name", "messages_ready", "messages_unacknowledged"]).await
    }

    /// One node is stopped, or all are killed at once.
    pub async fn restart(&self, stopped: Option<usize>, spell: Duration) {
        let (how, nodes) = match stopped {
            Some(n) => ("stop", std::slice::from_ref(&self.nodes[n % self.nodes.len()])),
            None => ("kill", &self.nodes[..]),
        };
        join_all(nodes.iter().map(|node| node.run(how, &[]))).await;
        sleep(spell).await;
        join_all(nodes.iter().map(|node| node.run("start", &[]))).await;
    }

    pub async fn lose_leader(&self, queue: &str, spell: Duration) {
        let leaders = self.nodes[0].run("ctl", &["list_queues", "name", "leader"]).await;
        let line = leaders.lines().find(|line| line.starts_with(queue)).unwrap_or_default();
        let leader = self.nodes.iter().find(|node| line.contains(&name_of(node)));
        let leader = leader.unwrap_or_else(|| panic!("{queue} has no leader in {leaders}"));
        leader.run("kill", &[]).await;
        sleep(spell).await;
        leader.run("start", &[]).await;
    }

    pub async fn memory_alarm(&self, spell: Duration) {
        self.nodes[0].run("ctl", &["set_vm_memory_high_watermark", "0.0001"]).await;
        sleep(spell).await;
        self.nodes[0].run("ctl", &["set_vm_memory_high_watermark", "0.6"]).await;
    }
}

fn name_of(node: &Server) -> String {
    format!("rabbit{}@localhost", std::fs::read_to_string(node.dir.join("node_port")).unwrap().trim())
}
