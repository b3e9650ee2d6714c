"""A tiny reranker, tagger and reader with random weights, and texts in their vocabulary."""

import random

import torch
import transformers

WORDS = [f"{a}{b}" for a in "bdfgkl" for b in ("a", "e", "i", "o", "u")]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##n", "the", *".,?#<>", *WORDS]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
POSITIONS = 32
HEADS = {
    "ranking": ("BertForSequenceClassification", {"num_labels": 1}),
    "tagging": ("BertForTokenClassification", {"id2label": dict(enumerate(TAGS))}),
    "question-answering": ("BertForQuestionAnswering", {}),
}


def tokenizer():
    return transformers.BertTokenizer(vocab={word: n for n, word in enumerate(VOCABULARY)})


def model(task):
    kind, fields = HEADS[task]
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=POSITIONS,
        initializer_range=0.2,
        **fields,
    )
    return getattr(transformers, kind)(config).eval()


def saved(task, folder):
    model(task).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def texts(count, fewest, most, seed=0):
    """Texts of so many words, of which some are two tokens."""
    draw = random.Random(seed)
    words = [*WORDS, *(f"{word}n" for word in WORDS[:8])]
    return [" ".join(draw.choices(words, k=draw.randint(fewest, most))) for _ in range(count)]
