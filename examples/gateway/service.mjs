// What gateway.py does, in Node.js. The names are the same, so the limits are shared.
import { readFileSync } from "node:fs";
import { createServer } from "node:http";

import { BusyError, Client, ConfigError, SemaphoreError } from "redis-semaphore-native";

const LIMITS = JSON.parse(readFileSync(new URL("limits.json", import.meta.url), "utf8"));
const UPSTREAM = process.env.UPSTREAM_URL ?? "http://127.0.0.1:8000";

const client = new Client(process.env.REDIS_URL ?? "redis://127.0.0.1:6379");
const calls = client.semaphore("{llm}:calls", { limit: LIMITS.calls_at_once });
const tokens = client.rateLimiter("{llm}:tokens", {
  limit: LIMITS.tokens_a_minute,
  window: 60_000,
});
const quotas = new Map(
  Object.entries(LIMITS.tenants).map(([tenant, plan]) => [
    tenant,
    client.rateLimiter(`{llm}:requests:${tenant}`, { limit: plan.requests_a_second, window: 1000 }),
  ]),
);

function refusal(status, detail, retryAfterMs) {
  return [status, { detail }, { "Retry-After": Math.ceil((retryAfterMs || 1000) / 1000) }];
}

async function complete({ tenant, estimate = 400, wait = Infinity }, signal) {
  if (!quotas.has(tenant)) return [403, { detail: "unknown tenant" }];
  const turn = {
    group: tenant,
    groupLimit: LIMITS.calls_at_once_for_a_tenant,
    groupWeight: LIMITS.tenants[tenant].weight,
    maxWaiters: LIMITS.most_waiters_for_a_tenant,
    and: [quotas.get(tenant), { of: tokens, permits: Number(estimate) }],
    timeout: Math.min(wait, LIMITS.longest_wait_seconds) * 1000,
    signal,
  };
  return await calls.hold(turn, async (lease) => {
    const answer = await fetch(`${UPSTREAM}/complete?tenant=${tenant}`, { method: "POST" });
    if (answer.status === 429) {
      // Before the release, so that no waiter gets the permit in between.
      const pause = await calls.pause(answer.headers.get("Retry-After") * 1000);
      await lease.share(tokens).settle(0);
      return refusal(429, "paused", pause);
    }
    const { tokens: spent } = await answer.json();
    await lease.share(tokens).settle(spent);
    return [200, { tokens: spent }];
  });
}

function answerTo(error) {
  if (error instanceof BusyError) return refusal(429, error.reason, error.retryAfter);
  // An outage or a grace period, which is no fault of the tenant's.
  if (error instanceof SemaphoreError && error.transient) return refusal(503, "unavailable");
  const isCallers = error instanceof ConfigError || error.code === "SEMLIMIT";
  return [isCallers ? 422 : 500, { detail: error.message }];
}

createServer(async (request, response) => {
  // A caller that hangs up leaves the queue.
  const gone = new AbortController();
  response.on("close", () => gone.abort());
  const query = Object.fromEntries(new URLSearchParams(request.url.split("?")[1]));
  const [status, body, headers] = await complete(query, gone.signal).catch(answerTo);
  response.writeHead(status, { "Content-Type": "application/json", ...headers });
  response.end(JSON.stringify(body));
}).listen(process.env.PORT ?? 8002, "127.0.0.1");
