"""Messages in the states that the page shows, put there as a producer and a worker would."""

import json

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


def work(world, verb="complete", error=None, inbox="orders"):
    """Claims the next message, and completes, fails or rejects it. Returns its message id."""

    def attempt():
        with world.db.transaction(force_rollback=verb != "complete"):
            row = world.db.execute("select id, attempt, message_id from postbox.claim(%s)", [inbox]).fetchone()
            if row and verb == "complete":
                world.db.execute("select postbox.complete(%s)", [row[0]])
        return row

    row, number, message_id = until("there is a message to claim", attempt)
    if verb != "complete":
        assert world.value(f"select postbox.{verb}(%s, %s, %s)", row, number, error)
    return message_id


def kill(world, errors):
    """A dead message, with a key of its own, for each message id and error."""
    deliver(world, [(message_id, {"sku": message_id}) for message_id in errors])
    for message_id, error in errors.items():
        assert work(world, "reject", error) == message_id


def states(world):
    return dict(world.db.execute("select message_id, state from postbox.inbox_messages").fetchall())
