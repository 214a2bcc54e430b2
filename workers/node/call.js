// A producer that speaks the wire protocol (docs/reference/protocol.md), and prints the reply:
//   node call.js text.slug '{"text": "Hello, world"}'
import { randomUUID } from "node:crypto";
import { connect, namespace } from "./fabric.js";

const TIMEOUT_MS = 60_000;
const PRIORITY = 4;

async function call({ channel, publish }, capability, params) {
  const { queue } = await channel.assertQueue("", { exclusive: true, durable: false });
  const taskId = randomUUID();
  const { promise, resolve } = deferred();
  const end = (status, code, message) => resolve({ task_id: taskId, status, error: { code, message } });

  channel.on("return", () => end("rejected", "capability_not_found", `No capability ${capability}.`));
  setTimeout(() => end("timeout", "timeout", "No reply by the deadline."), TIMEOUT_MS).unref();
  await channel.consume(queue, (message) => resolve(JSON.parse(message.content)), { noAck: true });

  const deadline = new Date(Date.now() + TIMEOUT_MS).toISOString();
  const request = { type: "request", task_id: taskId, params, deadline, priority: PRIORITY };
  const options = { replyTo: queue, correlationId: taskId, priority: PRIORITY };
  await publish(`${namespace}.tasks`, capability, request, { ...options, persistent: true, mandatory: true });
  return promise;
}

function deferred() {
  let resolve;
  return { promise: new Promise((settle) => (resolve = settle)), resolve };
}

const [capability, json = "{}"] = process.argv.slice(2);
if (!capability) {
  console.error("Usage: node call.js CAPABILITY [PARAMS_AS_JSON]");
  process.exit(2);
}
const params = JSON.parse(json);
const fabric = await connect();
await fabric.channel.assertExchange(`${namespace}.tasks`, "topic");
const reply = await call(fabric, capability, params);
await fabric.connection.close();
console.log(JSON.stringify(reply));
process.exitCode = reply.status === "succeeded" ? 0 : 1;
