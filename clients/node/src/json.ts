// Reads what the Rust client wrote with serde: names become camelCase, and times milliseconds.

export function fromRust<T>(json: string): T {
  return JSON.parse(json, (_, value: unknown) => {
    if (typeof value !== "object" || value === null || Array.isArray(value)) return value;
    const entries = Object.entries(value);
    const [first, second] = entries;
    if (first?.[0].startsWith("secs") && second)
      return first[1] * 1e3 + Math.floor(second[1] / 1e6);
    return Object.fromEntries(entries.map(([name, field]) => [camelCase(name), field]));
  });
}

function camelCase(name: string): string {
  return name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
}
