// Prints the messages a second that pg-transactional-outbox moves, tuned for throughput. It polls: its replication
// listener is no faster.
// node peer.cjs ingest|through|relay COUNT QUEUE DATABASE_URL AMQP_URL
const amqp = require('amqplib');
const { Pool } = require('pg');
const box = require('pg-transactional-outbox');

const [stage, countText, queue, connectionString, amqpUrl] = process.argv.slice(2);
const count = Number(countText);
const side = stage === 'relay' ? 'outbox' : 'inbox';
const db = { connectionString, max: 10 };
const pool = new Pool(db);
const logger = box.getDisabledLogger();
const settings = {
  dbSchema: 'peer', dbTable: side, messageCleanupIntervalInMs: 0,
  enableMaxAttemptsProtection: side === 'inbox', enablePoisonousMessageProtection: side === 'inbox',
  nextMessagesFunctionSchema: 'peer', nextMessagesFunctionName: 'next_messages',
  nextMessagesBatchSize: 100, nextMessagesPollingIntervalInMs: 10,
};
const config = { outboxOrInbox: side, dbListenerConfig: db, dbHandlerConfig: db, settings };
const store = box.initializeMessageStorage(config, logger);
const envelope = (id, payload) => ({
  id, aggregateType: 'stock', aggregateId: payload.sku, messageType: 'reserve', concurrency: 'parallel', payload,
});

function countdown() {
  let left = count, tick;
  const done = new Promise((resolve) => { tick = () => --left === 0 && resolve(); });
  return { tick, done };
}

async function prepare() {
  const setup = {
    outboxOrInbox: side, schema: 'peer', table: side, listenerRole: 'postgres',
    nextMessagesName: 'next_messages',
  };
  await pool.query(box.DatabaseSetup.dropAndCreateTable(setup));
  await pool.query(box.DatabaseSetup.createPollingFunction(setup) + box.DatabaseSetup.setupPollingIndexes(setup));
}

async function ingest(channel) {
  const { tick, done } = countdown();
  await channel.prefetch(250);
  await channel.consume(queue, async (delivery) => {
    await store(envelope(delivery.properties.messageId, JSON.parse(delivery.content)), pool);
    channel.ack(delivery);
    tick();
  });
  return done;
}

function listen(work) {
  const { tick, done } = countdown();
  const handler = { handle: async (message, client) => { await work(message, client); tick(); } };
  box.initializePollingMessageListener(config, handler, logger, { batchSizeStrategy: async () => 100 });
  return done;
}

const reserve = ({ payload }, client) =>
  client.query('update stock set available = available - $1 where sku = $2', [payload.units, payload.sku.slice(4)]);

async function main() {
  await prepare();
  const channel = await (await amqp.connect(amqpUrl, { noDelay: true })).createConfirmChannel();
  const publish = (message) => new Promise((resolve, reject) =>
    channel.sendToQueue(queue, Buffer.from(JSON.stringify(message.payload)),
      { persistent: true, messageId: message.id }, (error) => (error ? reject(error) : resolve())));
  if (stage === 'relay') {
    await pool.query(`insert into peer.outbox (id, aggregate_type, aggregate_id, message_type, concurrency, payload)
      select gen_random_uuid(), 'stock', n, 'reserve', 'parallel', jsonb_build_object('pad', repeat('x', 240))
      from generate_series(1, $1) n`, [count]);
  }
  await pool.query(`analyze peer.${side}`);
  const start = performance.now();
  if (stage === 'ingest') await ingest(channel);
  else if (stage === 'relay') await listen(publish);
  else await Promise.all([listen(reserve), ingest(channel)]);
  console.log(Math.round(count / ((performance.now() - start) / 1000)));
  await channel.close();
  process.exit(0);
}
main();
