//! An application, in a process of its own: it moves the money, notes the transfer, and may send it on.

use crate::{
    database::writable,
    support::{Claim, Db},
    transfer::Transfer,
};
use std::{collections::BTreeMap, time::Duration};
use tokio::time::{sleep, timeout};

/// The arguments are a seed, `forward` or `keep`, and the database's URLs.
pub async fn run(arguments: &[String]) {
    let [seed, role, urls @ ..] = arguments else { panic!("{arguments:?}") };
    let mut rng = fastrand::Rng::with_seed(seed.parse().unwrap());
    loop {
        if let Some(db) = writable(urls).await {
            while let Ok(Ok(())) = timeout(Duration::from_secs(40), step(&db, role == "forward", &mut rng)).await {}
        }
        sleep(Duration::from_millis(300)).await;
    }
}

async fn step(db: &Db, forward: bool, rng: &mut fastrand::Rng) -> sqlx::Result<()> {
    let batch = db.try_claim("begin", rng.usize(1..100)).await?;
    if batch.is_empty() {
        sleep(Duration::from_millis(100)).await;
        return Ok(());
    }
    db.attempt(&changes(db, &batch, forward)).await?;
    // A handler's own failures: it reports half of them.
    let fate = rng.u8(..200);
    db.attempt(if fate < 2 { "rollback" } else { "commit" }).await?;
    if fate == 0 {
        db.attempt(&db.reporting("fail", &batch[0], "'at random'")).await?;
    }
    Ok(())
}

fn changes(db: &Db, batch: &[Claim], forward: bool) -> String {
    let (mut deltas, mut notes, mut sends) = (BTreeMap::<usize, i64>::new(), Vec::new(), String::new());
    for claim in batch {
        let transfer: Transfer = serde_json::from_value(claim.json.clone()).unwrap();
        *deltas.entry(transfer.from).or_default() -= transfer.amount;
        *deltas.entry(transfer.to).or_default() += transfer.amount;
        notes.push(format!("({})", transfer.n));
        if forward {
            // With a random message id: an event that is sent twice is two events.
            sends += &db.sending(serde_json::json!({"payload": claim.json, "ordering_key": transfer.from.to_string()}));
            sends += ";";
        }
    }
    // In order of account, so that workers do not deadlock.
    let moves =
        deltas.iter().map(|(id, delta)| format!("update accounts set balance = balance + {delta} where id = {id};"));
    let complete = db.completing(&batch.iter().map(|claim| claim.id).collect::<Vec<_>>());
    format!("{} insert into applied (n) values {}; {sends} {complete}", moves.collect::<String>(), notes.join(","))
}
