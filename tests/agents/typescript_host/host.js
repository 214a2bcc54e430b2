// A host on either major version of the TypeScript SDK. It prints what it has got, as JSON.
const [version, url, authorization] = process.argv.slice(2);
const capabilities = { elicitation: { form: {} } };
const asked = [];

function answer({ params }) {
  asked.push(params.message);
  return { action: "accept", content: { ok: true, seat: "window" } };
}

async function connect() {
  const isFirst = version === "1";
  const { Client } = await import(isFirst ? "@modelcontextprotocol/sdk/client/index.js" : "@modelcontextprotocol/client");
  const { StreamableHTTPClientTransport } = await import(
    isFirst ? "@modelcontextprotocol/sdk/client/streamableHttp.js" : "@modelcontextprotocol/client"
  );
  const { ElicitRequestSchema } = await import("@modelcontextprotocol/sdk/types.js");
  const client = new Client({ name: "host", version }, { capabilities, versionNegotiation: { mode: "auto" } });
  client.setRequestHandler(isFirst ? ElicitRequestSchema : "elicitation/create", answer);
  await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit: { headers: { authorization } } }));
  return client;
}

const client = await connect();
// The SDK checks a result only against a schema that it has listed.
const { tools } = await client.listTools();
const ticket = await client.callTool({ name: "trip_book", arguments: { to: '{"city": "Oslo"}' } });
const refund = await client.callTool({ name: "trip_refund", arguments: {} });
console.log(JSON.stringify({ tools, ticket, refund, asked }));
await client.close();
