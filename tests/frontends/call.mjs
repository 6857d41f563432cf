// Calls a method of the ollama client, and prints what came back. A stream is aborted after `limit` parts.
import { createRequire } from "node:module";

const { installs, settings, method, request, limit } = JSON.parse(process.argv[2]);
const { Ollama } = createRequire(`${installs}/`)("ollama");

async function call() {
  const reply = await new Ollama(settings)[method](request);
  if (!request.stream) return reply;
  const parts = [];
  try {
    for await (const part of reply) if (parts.push(part) === limit) reply.abort();
  } catch (error) {
    if (error.name !== "AbortError") throw error;
  }
  return parts;
}

const result = await call().catch((error) => ({ status: error.status_code, error: error.message }));
console.log(JSON.stringify(result));
