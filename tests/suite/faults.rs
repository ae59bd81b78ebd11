//! Transfers pass through two services while their sidecars, sessions and network fail at random.
//!
//! `POSTBOX_FAULTS=SEED,SECONDS` chooses another run.

use crate::support::*;
use futures_util::future::join_all;
use rustix::process::Signal;
use std::{cell::Cell, time::Duration};
use tokio::time::{Instant, sleep};

const ACCOUNTS: usize = 50;
const REPLICAS: usize = 3;
const ORDERED: &str = "ordering_key = 'json:/account'\nretry = { max_attempts = 1000, first = '10ms', max = '100ms' }";

struct Service {
    world: World,
    proxies: [Proxy; 2],
}

impl Service {
    async fn new(sections: &str) -> Self {
        let mut world = World::new().await;
        let proxies = [Proxy::to(&world.database_url).await, Proxy::to(&world.amqp_url).await];
        [world.database_url, world.amqp_url] = [0, 1].map(|n| proxies[n].url.clone());
        world.db.run(&format!("create table applied (at {}, n int, account int)", world.db.serial())).await;
        world.start(sections).await.stop().await;
        Self { world, proxies }
    }

    /// Applies each message, and passes it on if `forward` is set. It rolls back at random, and reconnects.
    async fn work(&self, forward: bool, seed: u64, done: &Cell<bool>) {
        let mut rng = fastrand::Rng::with_seed(seed);
        while !done.get() {
            let db = self.world.connect().await;
            while !done.get() {
                let Ok(batch) = db.try_claim("begin", rng.usize(1..20)).await else { break };
                let apply = |Claim { id, json, .. }: &Claim| {
                    let (n, account, complete) = (&json["n"], &json["account"], db.completing(&[*id]));
                    let send =
                        db.sending(serde_json::json!({"payload": json, "ordering_key": account.to_string()})) + ";";
                    format!(
                        "insert into applied (n, account) values ({n}, {account}); {} {complete};",
                        if forward { &send } else { "" }
                    )
                };
                let end = if rng.u8(..20) == 0 { "rollback" } else { "commit" };
                if batch.is_empty() {
                    sleep(Duration::from_millis(10)).await;
                } else if db.attempt(&(batch.iter().map(apply).collect::<String>() + end)).await.is_err() {
                    break;
                }
            }
        }
    }

    /// Returns the replicas, all running, and how many faults there were.
    async fn suffer(&self, seed: u64, end: Instant) -> (Vec<Sidecar>, usize) {
        let (mut rng, mut faults) = (fastrand::Rng::with_seed(seed), 0);
        let mut replicas = join_all((0..REPLICAS).map(|_| self.world.launch(&[]))).await;
        while Instant::now() < end {
            sleep(Duration::from_millis(rng.u64(300..1500))).await;
            let (replica, proxy) = (&mut replicas[rng.usize(..REPLICAS)], &self.proxies[rng.usize(..2)]);
            let spell = Duration::from_millis(rng.u64(..1000));
            faults += 1;
            match rng.u8(..16) {
                0 => replica.signal(Signal::KILL),
                1..6 => replica.signal(Signal::TERM),
                6 => {
                    replica.signal(Signal::STOP);
                    sleep(spell * 15).await;
                    replica.signal(Signal::CONT);
                }
                kind @ 7..12 => {
                    proxy.set(if kind == 7 { Flow::BlackHole } else { Flow::Cut });
                    sleep(spell).await;
                    proxy.set(Flow::Open);
                }
                12 => self.proxies[0].lose_next_commit_answer(),
                _ => self.world.db.end_other_sessions(|| rng.bool()).await,
            }
            self.replace_exited(&mut replicas).await;
        }
        // One that was told to stop may still be on its way out.
        replicas.push(self.world.launch(&[]).await);
        (replicas, faults)
    }

    async fn replace_exited(&self, replicas: &mut Vec<Sidecar>) {
        for replica in replicas {
            if replica.has_exited() {
                assert!(replica.exited().await.code().is_none_or(|code| code == 0), "a sidecar has failed");
                *replica = self.world.launch(&[]).await;
            }
        }
    }
}

#[tokio::test]
async fn nothing_is_lost_doubled_or_reordered_under_random_faults() {
    let setting = std::env::var("POSTBOX_FAULTS").unwrap_or_else(|_| "1,20".into());
    let (seed, seconds) =
        setting.split_once(',').map(|(a, b)| (a.parse::<u64>().unwrap(), b.parse().unwrap())).unwrap();
    let second = Service::new(&(inbox(ORDERED) + &outbox(""))).await;
    let first =
        Service::new(&format!("{}[outbox.events]\nrouting_key = '{}'", inbox(ORDERED), second.world.queue)).await;
    let (end, done) = (Instant::now() + Duration::from_secs(seconds), Cell::new(false));

    let produce = async {
        let mut sent = 0;
        while Instant::now() < end {
            let transfer = |n: usize| message(n, format!(r#"{{"n": {n}, "account": {}}}"#, n * 7 % ACCOUNTS));
            first.world.publish((sent..sent + 25).chain([sent / 2]).map(transfer)).await;
            sent += 25;
            sleep(Duration::from_millis(50)).await;
        }
        sent as i64
    };
    let run = async {
        let (sent, a, b) = tokio::join!(produce, first.suffer(seed, end), second.suffer(seed + 1000, end));
        for service in [&first, &second] {
            service.world.db.until(&format!("(select count(distinct n) from applied) = {sent}")).await;
            service.world.db.until("(select sum(pending + dead + quarantined) = 0 from postbox.status)").await;
        }
        done.set(true);
        println!("{sent} transfers, {} faults", a.1 + b.1);
        sent
    };
    let workers =
        (0..6).map(|n| if n < 3 { first.work(true, seed + n, &done) } else { second.work(false, seed + n, &done) });
    let (sent, _) = tokio::join!(run, join_all(workers));

    for service in [&first, &second] {
        let overtaken =
            "(select n <= lag(n) over (partition by account order by at) as wrong from applied) a where wrong";
        assert_eq!((service.world.db.count("applied").await, service.world.db.count(overtaken).await), (sent, 0));
    }
}
