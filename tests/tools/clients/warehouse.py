"""The examples' own schema and config, on a test's database, queue and exchange."""

import json

from world import ROOT, until


class Warehouse:
    def __init__(self, world, **settings):
        self.world, self.events = world, f"{world.name}.events"
        if world.engine == "postgres":
            world.db.execute((ROOT / "examples/schema.sql").read_text())
        else:
            dialect = world.database_url.split(":")[0]
            world.db.executescript((ROOT / f"examples/schema_{dialect}.sql").read_text())
        inbox = "[inbox.reservations]\n"
        sections = (ROOT / "examples/postbox.toml").read_text().split(inbox)[1]
        sections = sections.replace('exchange = "stock"', 'exchange = "{q}"')
        self.sidecar = world.start(inbox + 'queue = "{q}"\n' + sections, **settings)
        world.channel.queue_declare(self.events, exclusive=True)
        world.channel.queue_bind(self.events, world.name, "stock.changed")

    def order(self, message_id, sku, units):
        """Publishes a reservation, and waits until the inbox has its id."""
        self.world.publish(json.dumps({"sku": sku, "units": units}), message_id=message_id)
        until(f"{message_id} is in the inbox", lambda: self.message(message_id, "state"))

    def message(self, message_id, column):
        return self.world.value(f"select {column} from postbox.inbox_messages where message_id = %s", message_id)

    def wait(self, message_id, state):
        until(f"{message_id} is {state}", lambda: self.message(message_id, "state") == state, seconds=20)

    def stock(self):
        return dict(self.world.db.execute("select sku, units from stock"))

    def published(self):
        """The properties and the body of each event, once the outbox is empty."""
        until("the outbox is empty", lambda: self.world.value("select count(*) = 0 from postbox.outbox_messages"))
        deliveries = iter(lambda: self.world.channel.basic_get(self.events, auto_ack=True), (None, None, None))
        return [(properties, body) for _, properties, body in deliveries]

    def published_json(self):
        return [json.loads(body) for _, body in self.published()]
