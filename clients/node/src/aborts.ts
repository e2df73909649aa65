// One listener for each signal: Node warns of a leak from the eleventh on, and a server may well
// give the same shutdown signal to thousands of waits.

interface Abortable {
  fail(reason: unknown): void;
}

const waiting = new WeakMap<AbortSignal, Set<Abortable>>();

/** Fails the wait when the signal aborts. Returns the way to undo that. */
export function abortWith(signal: AbortSignal, wait: Abortable): () => void {
  const waits = waiting.get(signal) ?? listenTo(signal);
  waits.add(wait);
  return () => {
    waits.delete(wait);
    if (waits.size > 0) return;
    waiting.delete(signal);
    signal.removeEventListener("abort", onAbort);
  };
}

function listenTo(signal: AbortSignal): Set<Abortable> {
  const waits = new Set<Abortable>();
  waiting.set(signal, waits);
  signal.addEventListener("abort", onAbort);
  return waits;
}

function onAbort(this: AbortSignal): void {
  for (const wait of waiting.get(this) ?? []) wait.fail(this.reason);
}
