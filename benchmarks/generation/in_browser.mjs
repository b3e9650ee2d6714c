// Greedy answers from saved folders in transformers.js, with no option for the model.

import * as library from "./node_modules/@huggingface/transformers/dist/transformers.min.js";

const PIPELINES = {
  "language-model": "text-generation",
  translation: "text2text-generation",
  transcription: "automatic-speech-recognition",
  letters: "automatic-speech-recognition",
};

async function answer(pipe, task, prompt, tokens, language) {
  const greedy = { max_new_tokens: tokens, do_sample: false };
  if (task === "language-model") {
    const [{ generated_text: chat }] = await pipe([{ role: "user", content: prompt }], greedy);
    return chat.at(-1).content;
  }
  if (task === "translation") return (await pipe(prompt, greedy))[0].generated_text;
  const samples = new Float32Array(await (await fetch(prompt)).arrayBuffer());
  if (task === "letters") return (await pipe(samples)).text;
  // It detects no language.
  const told = { ...greedy, language, task: "transcribe" };
  if (pipe.tokenizer._decode_asr) return (await pipe(samples, told)).text;
  const written = await pipe.model.generate({ ...(await pipe.processor(samples)), ...told });
  return pipe.tokenizer.batch_decode(written, { skip_special_tokens: true })[0];
}

export default async function run(cases) {
  const { env, pipeline } = library;
  Object.assign(env, { allowRemoteModels: false, allowLocalModels: true, localModelPath: "/saved" });
  const runtime = `${location.origin}/node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded`;
  env.backends.onnx.wasm.wasmPaths = { mjs: `${runtime}.mjs`, wasm: `${runtime}.wasm` };
  const found = [];
  for (const { folder, task, prompts, tokens, language = "en" } of cases) {
    const pipe = await pipeline(PIPELINES[task], folder);
    found.push([]);
    for (const prompt of prompts) found.at(-1).push(await answer(pipe, task, prompt, tokens, language));
    await pipe.dispose();
  }
  return found;
}
