// What the agent and the producer share: the settings, and a connection with confirms.
import amqp from "amqplib";

export const namespace = process.env.REACH_NAMESPACE || "reach";

export async function connect() {
  const url = process.env.REACH_URL || "amqp://guest:guest@localhost:5672/";
  const connection = await amqp.connect(url.split(",")[0].trim(), { noDelay: true });
  const channel = await connection.createConfirmChannel();

  /** Resolves once the broker has confirmed the message. */
  const publish = (exchange, key, message, options = {}) =>
    new Promise((resolve, reject) => {
      const body = Buffer.from(JSON.stringify({ version: 1, ...message }));
      const properties = { contentType: "application/json", ...options };
      channel.publish(exchange, key, body, properties, (error) => (error ? reject(error) : resolve()));
    });

  return { connection, channel, publish };
}
