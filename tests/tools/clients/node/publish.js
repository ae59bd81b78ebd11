// node publish.js QUEUE: publishes with amqplib, for test_producer_recipes.py.

import amqp from "amqplib";

const connection = await amqp.connect(process.env.AMQP_URL);
const channel = await connection.createConfirmChannel();
for (const messageId of ["EVT-47", "EVT-47", undefined]) {
  channel.sendToQueue(process.argv[2], Buffer.from('{"units": 7}'), { messageId, type: "reserved", persistent: true });
}
await channel.waitForConfirms();
await connection.close();
