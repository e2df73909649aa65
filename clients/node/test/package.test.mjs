// The packed package, in a project outside the checkout.

import assert from "node:assert/strict";
import { mkdtemp, readdir, readFile, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";

import { PACKAGE, TIMEOUT_MS, run, server } from "./support.mjs";

test("the package", async (t) => {
  const { url } = await server(t);
  const project = await mkdtemp(join(tmpdir(), "node-package-"));
  t.after(() => rm(project, { recursive: true }));
  const options = { cwd: project, timeout: TIMEOUT_MS, env: { ...process.env, REDIS_URL: url } };
  const node = async (...words) => (await run(process.execPath, words, options)).stdout;
  await writeFile(join(project, "package.json"), "{}");
  const built = ["-s", "-C", join(PACKAGE, "../.."), "-o", "build-node", "PROFILE=dev"];
  await run("make", [...built, "dist-node", `DIST=${project}`], {
    ...options,
    env: { ...process.env, MAKEFLAGS: "" },
  });
  const packed = (await readdir(project)).filter((name) => name.endsWith(".tgz")).sort();
  const install = (files) =>
    run(
      "npm",
      ["install", "--offline", "--no-audit", ...files.map((file) => `./${file}`)],
      options,
    );

  await t.test("fails at its install, with the cure, on a platform that has no addon", async () => {
    await assert.rejects(install(packed.slice(0, 1)), /no addon that loads on .*make dist-node/);
  });
  await install(packed);

  await t.test("is the same to ESM and to CommonJS", async () => {
    const source = `
      import * as imported from "redis-semaphore-native";
      import { createRequire } from "node:module";
      const required = createRequire(import.meta.url)("redis-semaphore-native");
      console.log(Object.keys(required).every((name) => imported[name] === required[name]));
      console.log(await new required.Client("${url}").mutex("m").hold(() => "held"));`;
    await writeFile(join(project, "both.mjs"), source);
    assert.equal(await node("both.mjs"), "true\nheld\n");
  });

  await t.test("compiles and runs the manual's examples as strict TypeScript", async () => {
    const manual = await readFile(join(PACKAGE, "../../docs/guides/node.md"), "utf8");
    const [opening, ...rest] = [...manual.matchAll(/^```ts\n(.*?)^```/gms)].map(([, code]) => code);
    const source = `${opening}\n${rest.map((code) => `{\n${code}}\n`).join("")}`;
    const prelude = await readFile(join(PACKAGE, "test/manual-prelude.ts"), "utf8");
    await writeFile(join(project, "manual.mts"), `${prelude}${source}console.log("done");`);
    const commonJs = `import { Client } from "redis-semaphore-native"; new Client("${url}");`;
    await writeFile(join(project, "required.cts"), commonJs);
    const tools = join(PACKAGE, "node_modules");
    const flags = `--strict --module node16 --target es2022 --types node manual.mts required.cts`;
    const tsc = [`${tools}/typescript/bin/tsc`, "--typeRoots", `${tools}/@types`];
    await node(...tsc, ...flags.split(" ")).catch(({ stdout }) => assert.fail(stdout));
    assert.match(await node("manual.mjs"), /done\n$/);
  });

  await t.test("names the cure if a bundler has left the addon out", async () => {
    const installed = await readdir(join(project, "node_modules"));
    const addon = installed.find((name) => name.startsWith("redis-semaphore-native-"));
    await rm(join(project, "node_modules", addon), { recursive: true });
    await assert.rejects(node("both.mjs"), /have a bundler treat it as external/);
  });
});
