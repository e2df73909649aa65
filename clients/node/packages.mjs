// Lays out the npm packages: one with the JavaScript, and one with the addon of each platform.
// Usage: node packages.mjs main FOLDER
//        node packages.mjs addon FOLDER LIBRARY [RUST-TARGET]
// Each makes its package in a subfolder of FOLDER.

import { cpSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";

const RELEASED = [
  "linux-x64-gnu",
  "linux-arm64-gnu",
  "linux-x64-musl",
  "linux-arm64-musl",
  "darwin-x64",
  "darwin-arm64",
];
const here = (file) => new URL(file, import.meta.url);
const { devDependencies, ...main } = JSON.parse(readFileSync(here("package.json"), "utf8"));
const [kind, folder, library, target] = process.argv.slice(2);

function layOut(manifest, files) {
  const root = join(folder, manifest.name);
  rmSync(root, { recursive: true, force: true });
  mkdirSync(root, { recursive: true });
  writeFileSync(join(root, "package.json"), JSON.stringify(manifest, null, 2));
  for (const [to, from] of Object.entries(files)) cpSync(from, join(root, to), { recursive: true });
}

function platform() {
  if (target) return ["linux", target.startsWith("x86_64") ? "x64" : "arm64", target.split("-")[3]];
  if (process.platform !== "linux") return [process.platform, process.arch];
  const hasGlibc = process.report.getReport().header.glibcVersionRuntime;
  return ["linux", process.arch, hasGlibc ? "gnu" : "musl"];
}

if (kind === "main") {
  const addons = RELEASED.map((each) => [`${main.name}-${each}`, main.version]);
  // An unsupported platform then fails at the install, and not at the first use.
  const scripts = { install: "node build/addon.js" };
  const files = ["build", "LICENSE", "README.md"].map((file) => [file, here(file)]);
  layOut(
    { ...main, scripts, optionalDependencies: Object.fromEntries(addons) },
    Object.fromEntries(files),
  );
} else {
  const [os, cpu, libc] = platform();
  const manifest = {
    name: [main.name, ...platform()].join("-"),
    version: main.version,
    description: `The native addon of ${main.name} for one platform`,
    license: main.license,
    main: "addon.node",
    os: [os],
    cpu: [cpu],
    libc: libc && [libc === "gnu" ? "glibc" : libc],
  };
  layOut(manifest, { "addon.node": library, LICENSE: here("LICENSE") });
}
