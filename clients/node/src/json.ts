// Reads what the Rust client wrote with serde: names become camelCase, and times milliseconds.

export function fromRust<T>(json: string): T {
  return JSON.parse(json, (_, value: unknown) => {
    if (typeof value !== "object" || value === null || Array.isArray(value)) return value;
    const fields = value as Record<string, number | undefined>;
    const [secs, nanos] = [
      fields.secs ?? fields.secs_since_epoch,
      fields.nanos ?? fields.nanos_since_epoch,
    ];
    if (secs !== undefined && nanos !== undefined) return secs * 1e3 + Math.floor(nanos / 1e6);
    return Object.fromEntries(
      Object.entries(value).map(([name, field]) => [camelCase(name), field]),
    );
  });
}

function camelCase(name: string): string {
  return name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
}
