// Runs saved folders through transformers.js with no option for the model, in Node or in a browser.

const LIBRARY = "./node_modules/@huggingface/transformers/dist/transformers.min.js";

export default async function run({ root, texts, pair, picture }) {
  const inBrowser = "document" in globalThis;
  const { env, pipeline, RawImage } = await import(inBrowser ? LIBRARY : "@huggingface/transformers");
  Object.assign(env, { allowRemoteModels: false, allowLocalModels: true, localModelPath: root });
  if (inBrowser) {
    const runtime = `${location.origin}/node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded`;
    env.backends.onnx.wasm.wasmPaths = { mjs: `${runtime}.mjs`, wasm: `${runtime}.wasm` };
  }
  const extract = await pipeline("feature-extraction", "encoder");
  const classify = await pipeline("text-classification", "classifier");
  const classifyImage = await pipeline("image-classification", "images");
  const tokens = extract.tokenizer(texts, { padding: true, truncation: true });
  const pairTokens = classify.tokenizer(pair[0], { text_pair: pair[1] });
  return {
    first_tokens: (await extract(texts, { pooling: "cls" })).tolist(),
    embeddings: (await extract.model(tokens)).sentence_embedding.tolist(),
    labels: await classify(texts),
    long_text: (await extract("cat ".repeat(100))).dims,
    pair_logits: (await classify.model(pairTokens)).logits.tolist(),
    image_labels: await classifyImage(await RawImage.read(`${root}/${picture}`), { top_k: 1 }),
  };
}
