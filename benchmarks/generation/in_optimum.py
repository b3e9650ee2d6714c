"""Greedy answers from saved folders in Optimum. Run by a Python that has it, with a job as JSON."""

import json
import sys

import soundfile
import transformers
from optimum import onnxruntime as optimum


def answers(folder, task, prompts, tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    greedy = {"max_new_tokens": tokens, "do_sample": False, "num_beams": 1}
    if task == "language-model":
        model = optimum.ORTModelForCausalLM.from_pretrained(folder)
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        batch = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )
        written = model.generate(**batch, **greedy)[:, batch["input_ids"].shape[1] :]
        return tokenizer.batch_decode(written, skip_special_tokens=True)
    if task == "translation":
        model = optimum.ORTModelForSeq2SeqLM.from_pretrained(folder)
        batch = tokenizer(prompts, padding=True, padding_side="right", return_tensors="pt")
        return tokenizer.batch_decode(model.generate(**batch, **greedy), skip_special_tokens=True)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    clips = (soundfile.read(prompt, dtype="float32") for prompt in prompts)
    heard = [extractor(clip, sampling_rate=rate, return_tensors="pt") for clip, rate in clips]
    if task == "letters":
        model = optimum.ORTModelForCTC.from_pretrained(folder)
        return [tokenizer.decode(model(**each).logits[0].argmax(1)) for each in heard]
    model = optimum.ORTModelForSpeechSeq2Seq.from_pretrained(folder)
    written = (model.generate(**each, **greedy, task="transcribe")[0] for each in heard)
    return [tokenizer.decode(each, skip_special_tokens=True) for each in written]


if __name__ == "__main__":
    print(json.dumps([answers(**case) for case in json.loads(sys.argv[1])]))
