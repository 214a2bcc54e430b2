// An agent that speaks the wire protocol (docs/reference/protocol.md). Run it with `npm install && node agent.js`.
// It exits when it loses the broker, and leaves the restart to whatever runs it.
import { createHash, randomUUID } from "node:crypto";
import { hostname } from "node:os";
import { connect, namespace } from "./fabric.js";

const NAME = "slugs";
const POOL = `${NAME}@1.0.0`;
const INSTANCE = `${NAME}-${hostname()}-${process.pid}`;
const CONCURRENCY = 16;
const QUEUE_ARGUMENTS =
  process.env.REACH_QUEUE_TYPE === "quorum"
    ? { "x-queue-type": "quorum", "x-delivery-limit": 1_000_000_000 }
    : { "x-queue-type": "classic", "x-max-priority": 9 };

class Refusal extends Error {
  constructor(status, code, message) {
    super(message);
    Object.assign(this, { status, code });
  }
}

const description = {
  name: "text.slug",
  description: "Makes a URL slug of a title.",
  input_schema: { type: "object", properties: { text: { type: "string" } }, required: ["text"] },
  output_schema: { type: "object", properties: { slug: { type: "string" } }, required: ["slug"] },
};
const digest = createHash("sha256").update(JSON.stringify(description)).digest("hex");

async function slug({ text }) {
  if (typeof text !== "string") throw new Refusal("rejected", "invalid_params", "`text` must be a string.");
  const plain = text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").normalize("NFC").toLowerCase();
  return { slug: (plain.match(/[\p{L}\p{M}\p{N}]+/gu) ?? []).join("-") };
}

/** The JSON object in a message, or null. */
function read(message) {
  try {
    const data = JSON.parse(message.content);
    return typeof data === "object" && !Array.isArray(data) ? data : null;
  } catch {
    return null;
  }
}

async function run(request) {
  if (!request) throw new Refusal("rejected", "invalid_message", "The message is not a JSON object.");
  if (request.agent && ![NAME, POOL].includes(request.agent))
    throw new Refusal("rejected", "no_agent", `The task is for ${request.agent}, and reached ${POOL}.`);
  if (Date.parse(request.deadline) < Date.now())
    throw new Refusal("timeout", "timeout", "The task never started: its deadline passed in the queue.");
  return slug(request.params ?? {});
}

async function replyTo(request) {
  const began = performance.now();
  const outcome = await run(request).then(
    (result) => ({ status: "succeeded", result, error: null, attempts: 1 }),
    (error) =>
      error instanceof Refusal
        ? { status: error.status, result: null, error: { code: error.code, message: error.message } }
        : { status: "failed", result: null, error: { code: "handler_error", message: `${error}` }, attempts: 1 },
  );
  return {
    type: "reply",
    task_id: request?.task_id || randomUUID(),
    trace_id: request?.trace_id ?? "",
    capability: description.name,
    agent: POOL,
    instance: INSTANCE,
    runtime_ms: performance.now() - began,
    ...outcome,
  };
}

const { connection, channel, publish } = await connect();
const [tasks, control, dead, due] = ["tasks", "control", "dead", "due"].map((name) => `${namespace}.${name}`);
const shared = `${namespace}.cap.${description.name}`;
const queues = [shared, `${shared}@${POOL}`];
const running = new Set();

function lost(error) {
  console.error(`lost the broker: ${error?.message ?? "it closed the connection or a queue"}`);
  process.exit(3);
}
connection.on("error", lost).on("close", lost);

async function declare() {
  await channel.assertExchange(tasks, "topic");
  await channel.assertExchange(control, "topic");
  await channel.assertExchange(dead, "fanout");
  await channel.assertExchange(due, "direct", { alternateExchange: dead });
  for (const queue of queues) await channel.assertQueue(queue, { durable: true, arguments: QUEUE_ARGUMENTS });
  for (const exchange of [tasks, due]) await channel.bindQueue(shared, exchange, description.name);
}

async function serve(message) {
  const reply = await replyTo(read(message));
  const { replyTo: queue, correlationId } = message.properties;
  try {
    if (queue) await publish("", queue, reply, { correlationId, persistent: true });
    channel.ack(message);
  } catch {
    channel.nack(message); // unconfirmed, so the task comes again
  }
}

function take(message) {
  if (!message) lost();
  const job = serve(message).finally(() => running.delete(job));
  running.add(job);
}

// A broadcast that one listener misses is refused by the broker, though all others have it.
const announce = (key, message) => publish(control, key, message).catch(() => {});

function beat(key, leaving = false) {
  const offer = { digest, running: running.size, concurrency: CONCURRENCY };
  const capabilities = { [description.name]: offer };
  return announce(key, { type: "heartbeat", instance: INSTANCE, agent: POOL, capabilities, leaving });
}

function obey(message) {
  const order = message ? read(message) : lost();
  if (!/^[\w-]{1,100}$/.test(order?.sender ?? "")) return;
  if (order.type === "probe") beat(`to.${order.sender}`);
  if (order.type === "describe" && order.instance === INSTANCE)
    announce(`to.${order.sender}`, { type: "description", digest, ...description });
}

await declare();
await channel.prefetch(CONCURRENCY);
const { queue: orders } = await channel.assertQueue("", { exclusive: true, durable: false });
await channel.bindQueue(orders, control, "workers");
const consumers = [await channel.consume(orders, obey, { noAck: true })];
for (const queue of queues) consumers.push(await channel.consume(queue, take));
await beat("heartbeat");
const heart = setInterval(() => beat("heartbeat"), 5000);

async function stop() {
  clearInterval(heart);
  for (const { consumerTag } of consumers) await channel.cancel(consumerTag);
  await Promise.all(running);
  await beat("heartbeat", true);
  await connection.off("close", lost).close();
}
process.once("SIGTERM", stop).once("SIGINT", stop);
console.error(`agent ready: ${INSTANCE}`);
