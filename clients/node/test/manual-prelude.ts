// The application that the examples in docs/guides/node.md take for granted.

async function charge(_token: number, _signal: AbortSignal): Promise<string> {
  return "charged";
}

async function train(_gpu: number, _signal: AbortSignal): Promise<void> {}

async function writeReport(): Promise<void> {}

const shutdown = new AbortController();

async function askTheModel(_signal?: AbortSignal): Promise<{ tokens: number }> {
  return { tokens: 700 };
}
