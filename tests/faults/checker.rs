//! Compares what the broker confirmed with what the applications applied. It reads the applications' own tables, and
//! of postbox only the public status.

use crate::{
    database::Database,
    service::Service,
    transfer::{ACCOUNTS, OPENING_BALANCE, Transfer},
};
use std::time::{Duration, Instant};

/// Until both have applied as many as were confirmed, and hold nothing more. It gives up, and leaves the verdict to
/// `check`, when nothing has changed for `patience`.
pub async fn until_drained(database: &Database, services: &[Service; 2], confirmed: usize, patience: Duration) {
    let (mut last, mut changed) = (Vec::new(), Instant::now());
    while changed.elapsed() < patience {
        let mut now = Vec::new();
        for service in services {
            let db = database.connect(service).await;
            now.push((db.count("applied").await, db.count("postbox.status where pending > 0").await));
        }
        if now.iter().all(|(applied, busy)| *applied >= confirmed as i64 && *busy == 0) {
            return;
        } else if now != last {
            (last, changed) = (now, Instant::now());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

pub async fn check(database: &Database, services: &[Service; 2], seed: u64, confirmed: usize) {
    let mut expected = vec![OPENING_BALANCE; ACCOUNTS];
    for Transfer { from, to, amount, .. } in (0..confirmed).map(|n| Transfer::nth(seed, n)) {
        expected[from] -= amount;
        expected[to] += amount;
    }
    let mut faults = Vec::new();
    for (service, name) in services.iter().zip(["A", "B"]) {
        let db = database.connect(service).await;
        let (mut times, mut last, mut overtaken) = (vec![0; confirmed], vec![0; ACCOUNTS], Vec::new());
        for n in db.column::<usize>("select n from applied order by at").await {
            times[n] += 1;
            overtaken.extend((n < last[n % ACCOUNTS]).then_some(n));
            last[n % ACCOUNTS] = last[n % ACCOUNTS].max(n);
        }
        let with = |wanted: fn(u32) -> bool| (0..confirmed).filter(|n| wanted(times[*n])).collect::<Vec<_>>();
        let balances = db.column::<i64>("select balance from accounts order by id").await;
        let wrong = (0..ACCOUNTS).filter(|id| balances[*id] != expected[*id]).collect();
        for (what, which) in [
            ("transfers are lost", with(|times| times == 0)),
            ("transfers are doubled", with(|times| times > 1)),
            ("transfers are out of order", overtaken),
            ("balances are wrong", wrong),
        ] {
            let some = &which[..which.len().min(8)];
            faults.extend((!which.is_empty()).then(|| format!("in {name}, {} {what}: {some:?}", which.len())));
        }
        let left = "select name, pending, dead, quarantined from postbox.status where pending + dead + quarantined > 0";
        for row in db.run(left).await {
            let [place, pending, dead, quarantined] = [0, 1, 2, 3].map(|column| row.get::<String>(column));
            faults.push(format!("in {name}, {place} has {pending} pending, {dead} dead and {quarantined} quarantined"));
        }
    }
    assert!(faults.is_empty(), "of {confirmed} confirmed transfers:\n{}", faults.join("\n"));
}
