// Uses the server as a Node application would. It finds it by the E2B_ variables.
import assert from "node:assert/strict";
import http from "node:http";
import { Sandbox } from "@e2b/code-interpreter";
import { Secret, Volume } from "e2b";

const { SITE, VALUE, E2B_API_URL } = process.env;
const valueOf = async (sandbox, code, language) => (await sandbox.runCode(code, { language })).text;
const until = async (holds) => {
  while (!(await holds())) await new Promise((resolve) => setTimeout(resolve, 50));
};
const visit = (host, headers) =>
  new Promise((resolve) => http.get(E2B_API_URL, { headers: { host, ...headers } }, (r) => resolve(r.resume().statusCode)));

const volume = await Volume.create("from-node");
await volume.makeDir("/a/b", { force: true });
await volume.writeFile("/a/in", "from node");
await Secret.create("from-node", "an-earlier-value");
assert.equal((await Secret.update("from-node", VALUE)).version, 2);
assert.ok((await Secret.list().nextItems()).some((each) => each.name === "from-node"));

const sandbox = await Sandbox.create("online", {
  volumeMounts: { "/data": volume },
  lifecycle: { onTimeout: "pause", autoResume: true },
  network: { allowPublicTraffic: false, denyOut: ["0.0.0.0/0"] },
});
await sandbox.runCode("x = 42; open('/data/out', 'w').write(open('/data/a/in').read())");
assert.equal(await volume.readFile("/out"), "from node");
assert.deepEqual((await volume.list("/", { depth: 2 })).map((each) => each.path), ["/a", "/a/b", "/a/in", "/out"]);
assert.equal((await volume.updateMetadata("/out", { mode: 0o600 })).mode, 0o600);
await volume.remove("/a");
assert.equal(await volume.exists("/a"), false);

const headers = { Authorization: Secret.fill("from-node") };
await sandbox.updateNetwork({ allowOut: [SITE], denyOut: ["0.0.0.0/0"], rules: { [SITE]: [{ transform: { headers } }] } });
assert.match((await sandbox.commands.run(`curl -s https://${SITE}/echo`)).stdout, /\*{8}/);
await assert.rejects(sandbox.updateNetwork({ allowOut: ["wider.test"] }), /not widen/);

assert.deepEqual([await sandbox.pause(), await sandbox.pause()], [true, false]);
const paused = await Sandbox.list({ query: { state: ["paused"] } }).nextItems();
assert.ok(paused.some((each) => each.sandboxId === sandbox.sandboxId));
assert.equal(await valueOf(await Sandbox.connect(sandbox.sandboxId), "x"), "42");

const { snapshotId } = await sandbox.createSnapshot({ name: "from-node" });
assert.deepEqual((await sandbox.listSnapshots().nextItems()).map((each) => each.snapshotId), [snapshotId]);
for (const child of [...(await sandbox.fork({ count: 2 })), await Sandbox.create(snapshotId)]) {
  assert.equal(await valueOf(child, "x"), "42");
  await child.kill();
}
assert.deepEqual([await Sandbox.deleteSnapshot(snapshotId), await Sandbox.deleteSnapshot(snapshotId)], [true, false]);

await sandbox.runCode("const y: number = 6; void Deno.serve({ port: 3000 }, () => new Response())", { language: "typescript" });
await assert.rejects(sandbox.runCode("1", { language: "cobol" }), /no kernel for 'cobol'/);
assert.deepEqual((await sandbox.runCode("echo $PWD", { language: "bash" })).logs.stdout, ["/home/user\n"]);
await sandbox.setTimeout(1000);
await until(async () => (await sandbox.getInfo()).state === "paused");
const token = { "e2b-traffic-access-token": sandbox.trafficAccessToken };
assert.deepEqual([await visit(sandbox.getHost(3000)), await visit(sandbox.getHost(3000), token)], [403, 200]);
assert.equal(await valueOf(sandbox, "y * 7", "typescript"), "42");

assert.deepEqual([await sandbox.kill(), await Volume.destroy(volume.volumeId), await Secret.destroy("from-node")], [true, true, true]);
await assert.rejects(sandbox.files.read("x"), /was not found/);
process.exit(); // the SDK leaves a timer running after a refused cell
