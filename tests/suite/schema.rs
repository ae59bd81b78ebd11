//! Installing the schema.

use crate::support::*;
use futures_util::future::join_all;

#[tokio::test]
async fn replicas_that_start_together_install_it_once_beside_an_applications_migrations() {
    let world = World::new().await;
    world.db.run("create table _sqlx_migrations as select 7 as version").await;
    world.configure(&inbox(""));
    let replicas = join_all((0..5).map(|_| world.replica())).await;
    let logs: String = replicas.iter().map(Sidecar::log).collect();
    assert_eq!(
        (logs.matches("installed the schema").count(), logs.contains("\"database\",\"reason\"")),
        (1, false),
        "{logs}"
    );
    assert_eq!(world.db.column::<i32>("select * from _sqlx_migrations").await, [7]);
    world.cli(&["migrate"]).expect(0, &["up to date"]);
}

#[tokio::test]
async fn without_migrate_it_waits_for_a_dba_to_run_the_printed_script() {
    let world = World::new().await;
    world.configure(&format!("[database]\nmigrate = false\n{}", inbox("")));
    let sidecar = world.launch(&[]).await;
    sidecar.until_state("database", "run `postbox migrate`").await;
    world.cli(&["status"]).expect(1, &["is not installed"]);
    world.cli(&["check"]).expect(1, &["is not installed"]);

    let script = world.cli(&["migrate", "--print"]).stdout;
    let name = world.db.engine.pick("postgres", "mariadb", "sqlite");
    assert_eq!(world.cli(&["migrate", "--print", name, "--config", "unneeded.toml"]).stdout, script);
    // MySQL's client takes `delimiter` for itself.
    world.db.run(&script.replace("delimiter //", "").replace("delimiter ;", "").replace(" //\n", ";\n")).await;
    sidecar.until_healthy().await;
    world.publish([message("1", "{}")]).await;
    assert_eq!(world.db.handle().await.message_id, "1");
}

#[tokio::test]
async fn it_runs_on_a_newer_schema_only_if_that_is_compatible() {
    let world = World::new().await;
    world.start_inbox("").await.stop().await;
    world
        .db
        .run(
            "insert into postbox.migrations (version, compatible_from) select max(version) + 1, 1 \
        from postbox.migrations",
        )
        .await;
    world.replica().await.stop().await;
    world.db.run("update postbox.migrations set compatible_from = version").await;
    world.launch(&[]).await.until_state("database", "needs a newer postbox").await;
}

#[tokio::test]
async fn the_views_are_read_only() {
    let world = World::new().await;
    world.start_inbox("").await.stop().await;
    for view in
        ["inbox_messages", "inbox_attempts", "quarantined_messages", "outbox_messages", "operator_actions", "status"]
    {
        world.db.run(&format!("select * from postbox.{view}")).await;
        world
            .db
            .refuses(
                &format!("delete from postbox.{view}"),
                world.db.engine.pick("cannot delete from view", "", "is a view"),
            )
            .await;
    }
}
