//! Chooses the faults, causes them, and times how soon work goes on.

use crate::{
    Plan,
    broker::Broker,
    checker,
    database::Database,
    processes::WINDOWS,
    producer::Producer,
    service::Service,
    support::{Engine, Flow, Proxy},
};
use rustix::process::{Resource, Rlimit, Signal, prlimit};
use std::{
    cell::RefCell,
    collections::BTreeMap,
    time::{Duration, Instant},
};
use tokio::time::sleep;

/// After the network is back.
const RESUME_WITHIN: Duration = Duration::from_secs(30);
const GIVE_UP_AFTER: Duration = Duration::from_secs(150);
const STALLED_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    SidecarKill,
    SidecarTerm,
    SidecarFreeze,
    SidecarCrash(&'static str),
    WorkerKill,
    WorkerTerm,
    WorkerFreeze,
    RollingRestart,
    KilledSessions,
    LostCommitAnswer,
    // After each of the rest, the run waits until work has gone on.
    NetworkReset,
    NetworkDelay,
    /// Only between A and the broker, while A's outbox fills.
    NetworkSilentBroker,
    NetworkBlackHole,
    DatabaseRestart,
    DatabaseKill,
    DatabaseReadOnly,
    DatabaseDiskFull,
    DatabaseOutOfConnections,
    DatabaseFailover,
    BrokerRestart,
    BrokerKill,
    BrokerMemoryAlarm,
    BrokerLeaderLoss,
    QueueDeleted,
}

pub struct Injector<'a> {
    plan: Plan,
    database: &'a Database,
    broker: &'a Broker,
    services: &'a [Service; 2],
    producer: &'a Producer<'a>,
    /// How often each has happened, and the longest that work took to go on.
    log: RefCell<BTreeMap<Fault, (usize, Duration)>>,
}

impl<'a> Injector<'a> {
    pub fn new(
        plan: Plan,
        database: &'a Database,
        broker: &'a Broker,
        services: &'a [Service; 2],
        producer: &'a Producer,
    ) -> Self {
        Self { plan, database, broker, services, producer, log: RefCell::default() }
    }

    /// Every fault that this setup allows, the quick ones several times.
    fn deck(&self) -> Vec<Fault> {
        use Fault::*;
        let mut deck = [SidecarKill, SidecarTerm, SidecarFreeze, WorkerKill, WorkerTerm, WorkerFreeze].repeat(4);
        deck.extend(WINDOWS.map(SidecarCrash));
        deck.extend([NetworkReset, NetworkDelay, NetworkBlackHole].repeat(2));
        deck.extend([RollingRestart, DatabaseDiskFull, BrokerRestart, BrokerKill, BrokerMemoryAlarm, QueueDeleted]);
        if self.database.engine != Engine::Sqlite {
            deck.extend([KilledSessions, LostCommitAnswer].repeat(4));
            deck.extend([DatabaseRestart, DatabaseKill, DatabaseReadOnly, DatabaseOutOfConnections]);
        }
        deck.extend(self.database.has_standby().then_some(DatabaseFailover));
        deck.extend(self.broker.is_cluster().then_some(BrokerLeaderLoss));
        deck
    }

    pub async fn run(&self) {
        let (mut rng, mut deck) = (fastrand::Rng::with_seed(self.plan.seed), Vec::new());
        self.until_work_goes_on().await;
        self.broker.flush().await;
        let goes_on = |count: &usize| *count <= self.plan.faults || self.producer.confirmed() < self.plan.messages;
        for count in (1..).take_while(goes_on) {
            if deck.is_empty() {
                deck = self.deck();
                rng.shuffle(&mut deck);
                // Even a short run has the two that expose an early ack and an early delete.
                deck.extend([Fault::SidecarCrash("before_commit"), Fault::NetworkSilentBroker]);
            }
            let fault = deck.pop().unwrap();
            sleep(Duration::from_millis(rng.u64(200..1200))).await;
            eprintln!("fault {count}, after {} transfers: {fault:?}", self.producer.confirmed());
            self.cause(fault, &mut rng.fork()).await;
            let waited = if fault >= Fault::NetworkReset { self.until_work_goes_on().await } else { Duration::ZERO };
            let mut log = self.log.borrow_mut();
            let (times, longest) = log.entry(fault).or_default();
            (*times, *longest) = (*times + 1, waited.max(*longest));
        }
    }

    async fn cause(&self, fault: Fault, rng: &mut fastrand::Rng) {
        let Self { database, broker, .. } = *self;
        let (service, spell) = (&self.services[rng.usize(..2)], Duration::from_millis(rng.u64(200..2500)));
        let (processes, setup) = (&service.processes, &service.setup);
        let sidecar = rng.usize(..processes.replicas);
        let worker = processes.replicas + sidecar;
        let paths: Vec<&Proxy> = match rng.u8(..3) {
            _ if fault == Fault::NetworkSilentBroker => self.services[0].setup.broker_paths.iter().collect(),
            0 => setup.database_paths.iter().collect(),
            1 => setup.broker_paths.iter().collect(),
            _ => setup.database_paths.iter().chain(&setup.broker_paths).collect(),
        };
        let disturb = async |flow, spell| {
            for path in &paths {
                path.switch(flow).await;
            }
            sleep(spell).await;
            paths.iter().for_each(|path| path.set(Flow::Open));
        };
        match fault {
            Fault::SidecarKill => processes.signal(sidecar, Signal::KILL),
            Fault::SidecarTerm => processes.signal(sidecar, Signal::TERM),
            Fault::SidecarFreeze => processes.freeze(sidecar, spell * 7),
            // Only A has both an inbox and an outbox.
            Fault::SidecarCrash(window) => self.services[0].processes.crash_in(window, rng.u8(1..6)).await,
            Fault::WorkerKill => processes.signal(worker, Signal::KILL),
            Fault::WorkerTerm => processes.signal(worker, Signal::TERM),
            Fault::WorkerFreeze => processes.freeze(worker, spell * 4),
            Fault::RollingRestart => {
                setup.configure(rng.usize(20..2000));
                for index in 0..processes.replicas {
                    processes.signal(index, Signal::TERM);
                    sleep(spell / 2).await;
                }
            }
            Fault::KilledSessions => database.connect(service).await.end_other_sessions(|| rng.bool()).await,
            Fault::LostCommitAnswer => setup.database_paths.iter().for_each(Proxy::lose_next_commit_answer),
            Fault::NetworkReset => disturb(Flow::Cut, spell).await,
            Fault::NetworkDelay => disturb(Flow::Delayed(spell / 10), spell).await,
            Fault::NetworkBlackHole => disturb(Flow::BlackHole, spell * 2).await,
            Fault::NetworkSilentBroker => {
                // A's workers fall behind first, so that they have something to send.
                let a = &self.services[0].processes;
                (a.replicas..2 * a.replicas).for_each(|worker| a.freeze(worker, Duration::from_millis(1500)));
                sleep(Duration::from_millis(1200)).await;
                disturb(Flow::BlackHole, spell * 2).await
            }
            Fault::DatabaseRestart => database.restart("stop", spell).await,
            Fault::DatabaseKill => database.restart("kill", spell).await,
            Fault::DatabaseReadOnly => database.read_only(spell).await,
            Fault::DatabaseDiskFull if database.engine == Engine::Sqlite => {
                for limit in [Some(1 << 12), None] {
                    for pid in (0..processes.replicas).map(|index| processes.pid(index)) {
                        // It may just have ended.
                        let _ = prlimit(Some(pid), Resource::Fsize, Rlimit { current: limit, maximum: None });
                    }
                    sleep(limit.map_or(Duration::ZERO, |_| spell)).await;
                }
            }
            Fault::DatabaseDiskFull => database.fill_disk(spell).await,
            Fault::DatabaseOutOfConnections => database.use_up_connections(service, spell).await,
            Fault::DatabaseFailover => database.fail_over().await,
            Fault::BrokerRestart => broker.restart(Some(sidecar), spell).await,
            Fault::BrokerKill => broker.restart(None, spell).await,
            Fault::BrokerMemoryAlarm => broker.memory_alarm(spell).await,
            Fault::BrokerLeaderLoss => broker.lose_leader(&service.queue, spell * 2).await,
            Fault::QueueDeleted => self.replace_queue(spell).await,
        }
    }

    /// Deleting a queue destroys what it holds, so the producer waits until A has all that was confirmed.
    async fn replace_queue(&self, spell: Duration) {
        let (_paused, queue) = (self.producer.pause().await, &self.services[0].queue);
        self.until_a_has_all().await;
        self.broker.connect().await.delete(queue).await;
        sleep(spell).await;
        self.broker.declare(queue).await;
        self.broker.flush().await;
    }

    /// A failure tells a stall, a loss and a wrong count apart. Only a backlog that has stopped shrinking is one.
    async fn until_a_has_all(&self) {
        let (confirmed, mut stored, mut grew) = (self.producer.confirmed(), 0, Instant::now());
        while stored < confirmed && grew.elapsed() < STALLED_AFTER {
            sleep(Duration::from_millis(200)).await;
            if let Some([now, _]) = self.progress().await.filter(|[now, _]| *now > stored) {
                (stored, grew) = (now, Instant::now());
            }
        }
        if stored < confirmed {
            eprintln!("A's status counts {stored} of {confirmed}. The broker has:\n{}", self.broker.queues().await);
            checker::until_drained(self.database, self.services, confirmed, STALLED_AFTER).await;
            checker::check(self.database, self.services, self.plan.seed, confirmed).await;
            panic!("every transfer is applied, so A had stalled, or its status counts too few");
        }
    }

    /// How many messages A and B have stored.
    async fn progress(&self) -> Option<[usize; 2]> {
        let stored = async |service| {
            let sql = "select handled + pending + dead from postbox.status where side = 'inbox'";
            Some(self.database.connect(service).await.attempt(sql).await.ok()?.pop()?.get(0))
        };
        Some([stored(&self.services[0]).await?, stored(&self.services[1]).await?])
    }

    /// Until both have stored more, which takes A's intake, workers and relay, and B's intake.
    async fn until_work_goes_on(&self) -> Duration {
        let (began, mut before) = (Instant::now(), None::<[usize; 2]>);
        loop {
            sleep(Duration::from_millis(300)).await;
            match (before, self.progress().await) {
                (None, now) => before = now,
                (Some([a, b]), Some(now)) if now[0] > a && now[1] > b => return began.elapsed(),
                _ => assert!(began.elapsed() < GIVE_UP_AFTER, "work has not gone on"),
            }
        }
    }

    pub fn report(&self) {
        for (fault, (times, longest)) in &*self.log.borrow() {
            let waited = format!("; work went on within {:.0} s", longest.as_secs_f64().ceil());
            println!("  {times:3} {fault:?}{}", if longest.is_zero() { "" } else { &waited });
        }
        let network =
            self.log.borrow().range(Fault::NetworkReset..=Fault::NetworkBlackHole).map(|(_, (_, took))| *took).max();
        assert!(
            !self.plan.long || network < Some(RESUME_WITHIN),
            "after a network fault, work took {network:?} to go on"
        );
    }
}
