//! The config file, as people write and save it.

use crate::support::*;

/// `check` fails with 2 only for the config.
fn load(world: &World, content: impl AsRef<[u8]>) -> Ran {
    std::fs::write(world.config_path(), content).unwrap();
    Ran::from(world.command().arg("check").env("DATABASE_URL", &world.database_url).env("AMQP_URL", &world.amqp_url))
}

const URLS: &str = "[database]\nurl = '${DATABASE_URL}'\n[broker]\nurl = '${AMQP_URL}'\n";

#[tokio::test]
async fn the_example_config_runs_with_and_without_its_commented_defaults() {
    let world = World::new().await;
    let example = include_str!("../../config.example.toml");
    let is_default = |line: &&str| line.split(' ').nth(2) == Some("=") && !line.contains("# example");
    let uncommented = example
        .lines()
        .map(|line| Some(line).filter(is_default).and_then(|line| line.strip_prefix("# ")).unwrap_or(line));
    let uncommented = uncommented.collect::<Vec<_>>().join("\n");
    assert!(uncommented.contains("\nkeep_ids ="));
    load(&world, uncommented).expect(0, &["inbox reservations", "outbox stock-events"]);

    let listen = "listen = '127.0.0.1:0'";
    let private =
        example.replace("[http]", &format!("[http]\n{listen}")).replace("[admin]", &format!("[admin]\n{listen}"));
    load(&world, private).expect(0, &[]);
    world.launch(&[("DATABASE_URL", &world.database_url), ("AMQP_URL", &world.amqp_url)]).await.until_healthy().await;
}

#[tokio::test]
async fn all_mistakes_are_reported_together_with_file_line_and_key() {
    let world = World::new().await;
    let mistakes = [
        ("[inbox.orders]", ""),
        ("ordering_kye = 'json:/sku'", "unknown key `inbox.orders.ordering_kye`; did you mean `ordering_key`?"),
        (
            "tenant = 'json:customer.id'",
            "`inbox.orders.tenant`: a JSON pointer starts with a slash; did you mean `json:/customer/id`?",
        ),
        (
            "message_id = 'property:messageId'",
            "`inbox.orders.message_id`: AMQP has no property `messageId`; did you mean `message_id`?",
        ),
        ("keep_ids = 14", "`inbox.orders.keep_ids`: expected a duration with a unit"),
        ("retry = { max_attempts = 0 }", "`inbox.orders.retry.max_attempts`: must be from 1 to"),
        (
            "on_dead = 'contine'",
            "`inbox.orders.on_dead`: `contine` is not one of hold, continue; did you mean `continue`?",
        ),
        ("queue = '${UNSET}'", "`inbox.orders.queue`: the environment variable UNSET is not set"),
        (
            "[inbox.orders.created]",
            "unknown key `inbox.orders.created`; a name with a dot needs quotes: [inbox.\"orders.created\"]",
        ),
        ("[inbox.second]", "`inbox.second`: inbox `orders` reads the same queue"),
        ("queue = 'orders'", ""),
        ("[admin]", ""),
        (
            "listen = '0.0.0.0:9465'",
            "`admin.listen`: the page shows payloads and changes data, so off loopback it needs a `token`",
        ),
        ("[outboxes.events]", "unknown key `outboxes`; did you mean `outbox`?"),
    ];
    let ran = load(&world, URLS.to_owned() + &mistakes.map(|(line, _)| line).join("\n"));
    let expected = mistakes.iter().zip(5..).filter(|((_, message), _)| !message.is_empty());
    let expected: Vec<_> =
        expected.map(|((_, message), line)| format!("{}:{line}: {message}", world.config_path().display())).collect();
    ran.expect(2, &expected.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(ran.stderr.lines().count(), expected.len(), "{}", ran.stderr);
}

#[tokio::test]
async fn a_file_as_editors_save_it_works_or_names_the_cause() {
    let world = World::new().await;
    let clean = format!("{URLS}[inbox.{}]\ndeclare = {{}}\n", world.queue);
    for saved in [format!("\u{feff}{clean}"), clean.replace('\n', "\r\n"), clean.replace(' ', "\t").trim().into()] {
        load(&world, saved).expect(0, &["will be declared"]);
    }
    let utf16: Vec<u8> = clean.encode_utf16().flat_map(u16::to_le_bytes).collect();
    load(&world, [b"\xff\xfe", &utf16[..]].concat()).expect(2, &["not UTF-8"]);
    load(&world, utf16).expect(2, &["not UTF-8"]);
    load(&world, format!("{clean}queue = “orders”")).expect(2, &[":7: ", "curly quotes"]);
    load(&world, format!("{clean}queue\u{a0}= 'orders'")).expect(2, &[":7: ", "no-break space"]);
    load(&world, "").expect(2, &["`database`: needs a `url`", "`broker`: needs a `url`", "nothing to do"]);
    world.cli(&["run", "--config", "missing.toml"]).expect(2, &["cannot read missing.toml", "--config"]);
}

#[tokio::test]
async fn commands_need_only_the_database() {
    let world = World::new().await;
    world.configure("[broker]\nurl = '${UNSET}'\n[inbox.orders]");
    world.cli(&["migrate"]).expect(0, &["Installed"]);
    world.cli(&["status"]).expect(0, &["orders"]);
    world.cli(&["run"]).expect(2, &["UNSET is not set"]);
}
