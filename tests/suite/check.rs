//! `postbox check`.

use crate::support::*;

#[tokio::test]
async fn a_sound_setup_passes_and_is_left_untouched() {
    let world = World::new().await;
    world.configure(&(inbox("ordering_key = 'routing_key'") + &outbox("")));
    world.cli(&["check"]).expect(0, &["will install", "will be declared"]);
    assert_eq!(
        world
            .db
            .count(world.db.engine.pick(
                "pg_namespace where nspname = 'postbox'",
                "information_schema.tables where table_schema = database()",
                "sqlite_schema"
            ))
            .await,
        0
    );

    world.replica().await.stop().await;
    world.publish([message("1", "{}")]).await;
    let findings = world.json(&["check"]);
    assert!(
        findings.iter().all(|finding| finding["severity"] == "ok" || finding["subject"] == "database"),
        "{findings:?}"
    );
    assert_eq!(world.amqp.left_in(&world.queue).await, 1);
    assert!(!world.amqp.receive(&world.queue, 1).await[0].redelivered);
}

#[tokio::test]
async fn it_finds_queues_that_can_lose_or_reorder_and_what_is_missing() {
    let world = World::new().await;
    let quorum = ("x-queue-type", "quorum");
    for (n, (arguments, settings, code, phrase)) in [
        (&[quorum][..], "", 0, "drops a message after a few deliveries"),
        (
            &[quorum, ("x-dead-letter-exchange", "d")],
            "ordering_key = 'routing_key'",
            0,
            "lacks x-single-active-consumer",
        ),
        (&[("x-max-length", "10")], "", 0, "drops its oldest messages"),
        (&[("x-message-ttl", "1000")], "", 0, "expire"),
        (&[], "on_conflict = 'dead_letter'", 0, "no argument names a dead-letter exchange"),
        (&[("x-queue-type", "stream")], "", 1, "is a stream"),
    ]
    .into_iter()
    .enumerate()
    {
        world.amqp.declare(&format!("{}.{n}", world.queue), arguments).await;
        world.configure(&format!("[inbox.orders]\nqueue = '{{q}}.{n}'\n{settings}"));
        let ran = world.cli(&["check"]);
        ran.expect(code, &[phrase]);
        assert_eq!(ran.stdout.matches("inbox orders").count(), 2, "{}", ran.stdout);
    }
    world.configure("[inbox.a]\nqueue = '{q}'\n[outbox.b]\nexchange = '{q}'\n[outbox.c]\nrouting_key = '{q}'");
    world.cli(&["check"]).expect(
        1,
        &["the queue `t", "the exchange `t", "does not exist: create it, or add `declare`", "there is no queue"],
    );
}

#[tokio::test]
async fn a_closed_pipe_does_not_turn_a_failure_into_success() {
    let world = World::new().await;
    world.configure("[inbox.orders]\nqueue = '{q}'");
    let closed = std::io::pipe().unwrap().1;
    Ran::from(world.command().arg("check").stdout(closed)).expect(141, &[]);
}
