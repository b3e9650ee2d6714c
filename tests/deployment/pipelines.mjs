// Runs saved folders through transformers.js with no option for the model, in Node or in a browser.

const LIBRARY = "./node_modules/@huggingface/transformers/dist/transformers.min.js";

export default async function run({ root, texts, pair, picture, question, passages }) {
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
  const rank = await pipeline("text-classification", "ranking");
  const tag = await pipeline("token-classification", "tagging");
  const answer = await pipeline("question-answering", "question-answering");
  // That pipeline takes no pairs, so a reranker is called as its model card shows.
  const asked = rank.tokenizer(passages.map(() => question), { text_pair: passages, padding: true });
  const tokens = extract.tokenizer(texts, { padding: true, truncation: true });
  const pairTokens = classify.tokenizer(pair[0], { text_pair: pair[1] });
  return {
    first_tokens: (await extract(texts, { pooling: "cls" })).tolist(),
    embeddings: (await extract.model(tokens)).sentence_embedding.tolist(),
    labels: await classify(texts),
    long_text: (await extract("cat ".repeat(100))).dims,
    pair_logits: (await classify.model(pairTokens)).logits.tolist(),
    ranking: (await rank.model(asked)).logits.tolist().flat(),
    tags: (await tag(passages[0])).map(({ index, entity }) => [index, entity]),
    answer: (await answer(question, passages[0])).answer,
    image_labels: await classifyImage(await RawImage.read(`${root}/${picture}`), { top_k: 1 }),
  };
}
