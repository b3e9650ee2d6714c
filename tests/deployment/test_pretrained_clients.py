"""Folders from `save_pretrained` in transformers.js, Optimum and sentence-transformers."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import quantize_tool as qt
from benchmarks.browser import chromium
from tests import hugging_face_models as tiny
from tests import text_models

pytestmark = pytest.mark.deployment
HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "sentence_search"
PAIR = ["a good cat", "a very bad film"]
LABELS = {0: "dull", 1: "fine", 2: "très bien"}

QUESTION, PASSAGES = "ba be ?", ["do fa gi ko lu da fe", "ki la", "bu du fu gu"]

PYTHON_CLIENTS = """
import json, sys
from optimum import onnxruntime as optimum
from PIL import Image
from sentence_transformers import SentenceTransformer
from transformers import AutoImageProcessor, AutoTokenizer, pipeline

root, texts, pair, picture, question, passages = json.loads(sys.argv[1]).values()
encoder, classifier, images = (f"{root}/{name}" for name in ("encoder", "classifier", "images"))
tokens = AutoTokenizer.from_pretrained(encoder)(texts, padding=True, return_tensors="pt")
states = optimum.ORTModelForFeatureExtraction.from_pretrained(encoder)(**tokens).last_hidden_state
sentences = SentenceTransformer(encoder, backend="onnx")
assert sentences.prompts["query"] == "a "
model = optimum.ORTModelForSequenceClassification.from_pretrained(classifier)
tokenizer = AutoTokenizer.from_pretrained(classifier)
classify_image = pipeline(
    "image-classification",
    optimum.ORTModelForImageClassification.from_pretrained(images),
    image_processor=AutoImageProcessor.from_pretrained(images),
)


def text_pipeline(kind, folder, head):
    model = getattr(optimum, f"ORTModelFor{head}").from_pretrained(f"{root}/{folder}")
    return pipeline(kind, model, tokenizer=AutoTokenizer.from_pretrained(f"{root}/{folder}"))


rank = text_pipeline("text-classification", "ranking", "SequenceClassification")
ranked = rank([{"text": question, "text_pair": x} for x in passages], function_to_apply="none")
tag = text_pipeline("token-classification", "tagging", "TokenClassification")
answer = text_pipeline("question-answering", "question-answering", "QuestionAnswering")
print(json.dumps({
    "ranking": [each["score"] for each in ranked],
    "tags": [[each["index"], each["entity"]] for each in tag(passages[0])],
    "answer": answer(question=question, context=passages[0])["answer"],
    "first_tokens": states[:, 0].tolist(),
    "embeddings": sentences.encode(texts).tolist(),
    "labels": pipeline("text-classification", model, tokenizer=tokenizer)(texts),
    "long_text": [1, *sentences.encode("cat " * 100, output_value="token_embeddings").shape],
    "pair_logits": model(**tokenizer(*pair, return_tensors="pt")).logits.tolist(),
    "image_labels": classify_image(Image.open(f"{root}/{picture}"), top_k=1),
}))
"""


def best_labels(logits):
    scores, classes = logits.softmax(1).max(1)
    return [LABELS[index] for index in classes.tolist()], scores


def save_text_models(root, source):
    """A reranker, a tagger and a reader, saved by a whole run. Returns what a client must find."""
    pairs = source / "pairs.csv"
    pairs.write_text("\n".join(["question,passage", *(f"{QUESTION},{x}" for x in PASSAGES)]))
    tokenizer, outputs = text_models.tokenizer(), {}
    for task in text_models.HEADS:
        result = qt.quantize(
            text_models.saved(task, source / task),
            str(pairs),
            "int4",
            plain_rounding=True,
            output=source / f"{task}.onnx",
            save_pretrained=root / task,
        )
        assert result.quality.task == task
        texts = [PASSAGES] if task == "tagging" else [[QUESTION] * len(PASSAGES), PASSAGES]
        tokens = tokenizer(*texts, padding=True, return_tensors="pt")
        if task == "tagging":
            del tokens["token_type_ids"]
        with torch.no_grad():
            outputs[task] = list(result.model(**tokens).values())
    words = PASSAGES[0].split()
    classes = outputs["tagging"][0][0, 1:-1].argmax(1).tolist()
    starts, ends = (logits[0, -len(words) - 1 : -1] for logits in outputs["question-answering"])
    first, last = divmod(int((starts[:, None] + ends).exp().triu().argmax()), len(words))
    return {
        "ranking": pytest.approx(outputs["ranking"][0].flatten().tolist(), abs=1e-4),
        "tags": [[at, text_models.TAGS[tag]] for at, tag in enumerate(classes, 1) if tag],
        "answer": " ".join(words[first : last + 1]),
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Six folders, and a check of a client's results against the quantized PyTorch models."""
    root, source = tmp_path_factory.mktemp("saved"), tmp_path_factory.mktemp("source")
    tokenizer = tiny.tokenizer()
    tokens = dict(tokenizer(tiny.TEXTS, padding=True, return_tensors="pt"))

    # A tokenizer of no particular class, whose name differs between releases of transformers.
    plain = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        pad_token="[PAD]",
        extra_special_tokens=["[MASK]"],
        model_input_names=tokenizer.model_input_names,
    )
    # Converted without its head, a mask and segments: saving has to add all three.
    head = tiny.save_sentence_encoder(source)
    original = transformers.AutoModel.from_pretrained(source)
    encoder = qt.convert(original, tokens["input_ids"].int(), "ttq")
    with pytest.warns(UserWarning, match="return_token_type_ids"):
        qt.save_pretrained(encoder, original, root / "encoder", processor=plain)

    @torch.no_grad()
    def states_of(texts):
        rows = (torch.tensor([ids]).int() for ids in tokenizer(texts)["input_ids"])
        return torch.cat([encoder(ids).last_hidden_state[:, :1] for ids in rows])

    original = tiny.bert("BertForSequenceClassification", id2label=LABELS)
    classifier = qt.convert(original, tokens, "twn")
    qt.save_pretrained(classifier, original, root / "classifier", processor=tokenizer)

    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32})
    picture = Image.new("RGB", (60, 48), (250, 20, 90))
    picture.save(root / "picture.png")
    pixels = processor(images=[picture] * 2, return_tensors="pt")["pixel_values"]
    original = tiny.resnet(id2label=LABELS)
    images = qt.convert(original, pixels, "twn")
    qt.save_pretrained(images, original, root / "images", processor=processor, target="standard")

    of_texts = save_text_models(root, tmp_path_factory.mktemp("texts"))

    @torch.no_grad()
    def check(found):
        assert {name: found[name] for name in of_texts} == of_texts and of_texts["tags"]
        states, pair = states_of(tiny.TEXTS), tokenizer(*PAIR, return_tensors="pt")
        arrays = {
            "first_tokens": states[:, 0],
            "embeddings": head(states),
            "pair_logits": classifier(**pair).logits,
        }
        for name, expected in arrays.items():
            np.testing.assert_allclose(found[name], expected, atol=1e-4, err_msg=name)
        logits = {"labels": classifier(**tokens).logits, "image_labels": images(pixels[:1]).logits}
        for name, (labels, scores) in zip(logits, map(best_labels, logits.values()), strict=True):
            assert [each["label"] for each in found[name]] == labels
            np.testing.assert_allclose([each["score"] for each in found[name]], scores, atol=1e-4)
        assert found["long_text"] == [1, 24, 16]

    job = {"root": str(root), "texts": tiny.TEXTS, "pair": PAIR, "picture": "picture.png"}
    job |= {"question": QUESTION, "passages": PASSAGES}
    return SimpleNamespace(root=root, job=job, check=check, embed=lambda x: head(states_of(x)))


def test_transformers_js_in_chromium(saved):
    site = {"saved": saved.root, **chromium.transformers_js()}
    saved.check(chromium.run_module(HERE / "pipelines.mjs", saved.job | {"root": "/saved"}, site))


def test_transformers_js_in_node(saved):
    program = """
    import run from "./pipelines.mjs";
    console.log(JSON.stringify(await run(JSON.parse(process.argv[1]))));
    """
    command = ["node", "--input-type=module", "--eval", program, json.dumps(saved.job)]
    saved.check(json.loads(subprocess.check_output(command, cwd=HERE)))


def test_optimum_and_sentence_transformers(saved, optimum):
    saved.check(json.loads(optimum.run("python", "-c", PYTHON_CLIENTS, json.dumps(saved.job))))


def test_the_example_page_ranks_by_cosine_and_shows_text_as_text(saved):
    wanted, tested = (json.loads((each / "package.json").read_text()) for each in (EXAMPLE, HERE))
    assert wanted["dependencies"].items() <= tested["dependencies"].items()
    files = {name: EXAMPLE / name for name in ("index.html", "search.js")}
    files |= {"model": saved.root / "encoder", **chromium.transformers_js()}
    site = {f"page/{name}": file for name, file in files.items()}
    sentences, query = [*tiny.TEXTS, "<b>good</b> &amp; <img src=x>"], "good cat"
    job = {"sentences": [*sentences, " "], "query": query}
    shown = chromium.run_module(HERE / "search_page.mjs", job, site, timeout=120)
    assert shown["status"] == "The closest 5 of 5:"
    cosines, order = (saved.embed(sentences) @ saved.embed([query])[0]).sort(descending=True)
    assert [text for _, text in shown["rows"]] == [sentences[at] for at in order]
    assert [float(score) for score, _ in shown["rows"]] == pytest.approx(cosines.tolist(), abs=1e-3)
    assert set(shown["tags"]) == {"li", "span"} and set(shown["hosts"]) == {"127.0.0.1"}
