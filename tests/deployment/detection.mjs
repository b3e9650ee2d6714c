// Runs a saved detector through the pipeline of transformers.js, in Node or in a browser.

const LIBRARY = "./node_modules/@huggingface/transformers/dist/transformers.min.js";

export default async function run({ root, pictures }) {
  const inBrowser = "document" in globalThis;
  const { env, pipeline, RawImage } = await import(inBrowser ? LIBRARY : "@huggingface/transformers");
  Object.assign(env, { allowRemoteModels: false, allowLocalModels: true, localModelPath: root });
  if (inBrowser) {
    const runtime = `${location.origin}/node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded`;
    env.backends.onnx.wasm.wasmPaths = { mjs: `${runtime}.mjs`, wasm: `${runtime}.wasm` };
  }
  const detect = await pipeline("object-detection", "detector");
  const found = [];
  for (const name of pictures) {
    found.push(await detect(await RawImage.read(`${root}/${name}`), { threshold: 0.5 }));
  }
  return found;
}
