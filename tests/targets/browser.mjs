// Runs models in LiteRT.js: `node browser.mjs PACKAGE FOLDER...`.
// Each folder holds model.tflite and inputs.json, and gets outputs.json: for each sample, the
// flat stored values by name.
import fs from "node:fs";
import module from "node:module";
import path from "node:path";
import url from "node:url";
import vm from "node:vm";

const [root, ...folders] = process.argv.slice(2);
const wasm = path.resolve(root, "wasm");

// What the package expects of a web worker, and its WebAssembly loader of Node.
Object.assign(globalThis, {
  self: globalThis,
  importScripts: (file) => vm.runInThisContext(fs.readFileSync(file, "utf8")),
  require: module.createRequire(import.meta.url),
  __dirname: wasm,
});
if (typeof navigator === "undefined") globalThis.navigator = {};

const litert = await import(url.pathToFileURL(path.resolve(root, "dist/index.js")));
await litert.loadLiteRt(wasm);
const arrays = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array };

for (const folder of folders) {
  const read = (name) => fs.readFileSync(path.join(folder, name));
  const model = await litert.loadAndCompile(read("model.tflite"), { accelerator: "wasm" });
  const results = [];
  for (const sample of JSON.parse(read("inputs.json"))) {
    const feed = {};
    for (const { name, dtype, shape } of model.getInputDetails()) {
      feed[name] = new litert.Tensor(arrays[dtype].from(sample[name]), [...shape]);
    }
    const found = Object.entries(await model.run(feed));
    results.push(Object.fromEntries(found.map(([name, y]) => [name, [...y.toTypedArray()]])));
  }
  fs.writeFileSync(path.join(folder, "outputs.json"), JSON.stringify(results));
  model.delete();
}
