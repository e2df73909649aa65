// Reads what the Rust client wrote with serde: names become camelCase, and times milliseconds.

/** The names are those of a few structs' fields, so this stays small. */
const camelNames = new Map<string, string>();

export function fromRust<T>(json: string): T {
  // A reviver would take five times as long, during which the event loop stands still.
  return convert(JSON.parse(json)) as T;
}

function convert(value: unknown): unknown {
  if (typeof value !== "object" || value === null) return value;
  if (Array.isArray(value)) return value.map(convert);
  const fields = value as Record<string, number | undefined>;
  const secs = fields.secs ?? fields.secs_since_epoch;
  const nanos = fields.nanos ?? fields.nanos_since_epoch;
  if (secs !== undefined && nanos !== undefined) return secs * 1e3 + Math.floor(nanos / 1e6);
  const converted: Record<string, unknown> = {};
  for (const name of Object.keys(fields)) converted[camelCase(name)] = convert(fields[name]);
  return converted;
}

function camelCase(name: string): string {
  let camel = camelNames.get(name);
  if (camel === undefined) {
    camel = name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
    camelNames.set(name, camel);
  }
  return camel;
}
