"""Messages in the states that the page shows, put there as a producer and a worker would."""

import json
import secrets

from world import until

ORDERS = '[inbox.orders]\nqueue = "{q}"\nordering_key = "json:/sku"\ndeclare = { type = "classic" }\n'


def arrived(world):
    return world.value(
        "select (select count(*) from postbox.inbox_messages) + (select count(*) from postbox.quarantined_messages)"
    )


def deliver(world, messages, **properties):
    """Publishes pairs of a message id and a body, and waits until they are stored. A dict is sent as JSON."""
    total = arrived(world) + len(messages)
    for message_id, body in messages:
        world.publish(json.dumps(body) if isinstance(body, dict) else body, message_id=message_id, **properties)
    until("the messages are stored", lambda: arrived(world) >= total)


def begin_and_claim(world, inbox):
    db = world.db
    if world.engine == "postgres":
        db.execute("begin")
        return db.execute("select * from postbox.claim(%s)", [inbox])
    if world.engine == "sqlite":
        ticket = secrets.token_hex()
        db.execute("insert into postbox_next values (%s, 1, %s)", [inbox, ticket])
        db.execute("begin immediate")
        db.execute("insert into postbox_claim values (%s)", [ticket])
        return db.execute("select * from postbox_claimed")
    ticket = world.value("call postbox_next(%s, 1)", inbox)
    db.execute("begin")
    return db.execute("call postbox_claim(%s)", [ticket])


def call(world, verb, *arguments):
    spellings = {"postgres": "select postbox.{}({})", "sqlite": "insert into postbox_{} values ({})"}
    sql = spellings.get(world.engine, "call postbox_{}({})")
    return world.value(sql.format(verb, ", ".join(["%s"] * len(arguments))), *arguments)


def work(world, verb="complete", error=None, inbox="orders"):
    """Claims the next message, and completes, fails or rejects it. Returns its message id."""

    def attempt():
        claimed = begin_and_claim(world, inbox)
        names = [column[0] for column in claimed.description]
        rows = [dict(zip(names, row, strict=True)) for row in claimed.fetchall()]
        if rows and verb == "complete":
            call(world, verb, rows[0]["id"])
        world.db.execute("commit" if verb == "complete" else "rollback")
        return rows

    [message] = until("there is a message to claim", attempt)
    if verb != "complete":
        in_time = call(world, verb, message["id"], message["attempt"], error)
        assert world.value("select in_time from postbox_reported") if world.engine == "sqlite" else in_time
    return message["message_id"]


def kill(world, errors):
    """A dead message, with a key of its own, for each message id and error."""
    deliver(world, [(message_id, {"sku": message_id}) for message_id in errors])
    for message_id, error in errors.items():
        assert work(world, "reject", error) == message_id


def states(world):
    return dict(world.db.execute("select message_id, state from postbox.inbox_messages").fetchall())
