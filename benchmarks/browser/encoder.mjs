// Embeds sentences with the feature-extraction pipeline of transformers.js, at its defaults.

import { env, pipeline } from "./node_modules/@huggingface/transformers/dist/transformers.min.js";

export default async function embed(batches) {
  Object.assign(env, { allowRemoteModels: false, allowLocalModels: true, localModelPath: "/" });
  const runtime = `${location.origin}/node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded`;
  env.backends.onnx.wasm.wasmPaths = { mjs: `${runtime}.mjs`, wasm: `${runtime}.wasm` };
  const extract = await pipeline("feature-extraction", "model");
  const vectors = [];
  for (const batch of batches) {
    vectors.push(...(await extract(batch, { pooling: "mean", normalize: true })).tolist());
  }
  return { version: env.version, vectors };
}
