"""Tiny models that generate, with random weights, and their tokenizers and processors."""

import json

import tokenizers
import torch
import transformers

SPECIAL = ["<pad>", "</s>", "<unk>", "<s>"]
WORDS = ["user", "assistant", "a", "the", "very", "good", "bad", "film"]
WORDS += ["cat", "dog", "sees", "likes", ".", "?", "and", "not"]
VOCABULARY = [*SPECIAL, *WORDS]
TEXTS = ["a very good film .", "the cat sees a dog .", "the dog likes a bad cat and not a film ?"]
TEMPLATE = (
    "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<s> assistant {% endif %}"
)
WINDOW = 9
_TOKENS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3, "vocab_size": len(VOCABULARY)}
_DECODER = _TOKENS | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 160,
    "initializer_range": 0.3,
}
_BART = _TOKENS | {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "init_std": 0.3,
}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_WHISPER_WORDS = ["<|startoftranscript|>", "<|en|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
_START = len(VOCABULARY)
FIELDS = {
    "LlamaForCausalLM": _DECODER | {"tie_word_embeddings": True},
    "Qwen2ForCausalLM": _DECODER | _SLIDING | {"use_sliding_window": True},
    "Qwen3ForCausalLM": _DECODER | {"head_dim": 16},
    "MistralForCausalLM": _DECODER | {"sliding_window": WINDOW},
    "GemmaForCausalLM": _DECODER | {"head_dim": 16},
    "Gemma2ForCausalLM": _DECODER | _SLIDING | {"head_dim": 8},
    "Gemma3ForCausalLM": _DECODER | _SLIDING | {"head_dim": 16},
    "GPT2LMHeadModel": _TOKENS
    | {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 48, "initializer_range": 0.3},
    "T5ForConditionalGeneration": _TOKENS
    | {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_decoder_layers": 2}
    | {"num_heads": 2, "decoder_start_token_id": 0, "initializer_factor": 2.0},
    "MarianMTModel": _BART
    | {"max_position_embeddings": 64, "decoder_start_token_id": 0, "forced_eos_token_id": 1},
    "WhisperForConditionalGeneration": _BART
    | {"vocab_size": _START + len(_WHISPER_WORDS), "decoder_start_token_id": _START}
    | {"max_source_positions": 50, "max_target_positions": 32, "begin_suppress_tokens": None},
    "Wav2Vec2ForCTC": {
        "vocab_size": 8,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "conv_dim": (16, 16),
        "conv_stride": (20, 16),
        "conv_kernel": (40, 16),
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
        "initializer_range": 0.3,
    },
}


def model(kind, **fields):
    torch.manual_seed(0)
    built = getattr(transformers, kind)
    built = built(built.config_class(**FIELDS[kind] | fields)).eval()
    if "T5" in kind:  # With its table tied, it would only repeat the token that it starts with.
        built.generation_config.update(bad_words_ids=[[0]], _from_model_config=False)
    if "Whisper" in kind:
        vars(built.generation_config).update(
            is_multilingual=True,
            lang_to_id={"<|en|>": _START + 1, "<|de|>": _START + 2},
            task_to_id={"transcribe": _START + 3},
            no_timestamps_token_id=_START + 4,
            suppress_tokens=[0, 2, 3, *range(_START, _START + 5)],
            begin_suppress_tokens=[1],
            max_length=32,
            _from_model_config=False,
        )
    return built


def example(kind):
    """Arguments for the graph without a cache."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(4, len(VOCABULARY), (2, 7), generator=generator)
    if kind.endswith("ForCTC"):
        return {"input_values": torch.randn(2, 4000, generator=generator)}
    if "Whisper" in kind:
        features = torch.randn(2, 80, 100, generator=generator)
        return {"input_features": features, "decoder_input_ids": ids}
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return (
        text
        if kind.endswith(("CausalLM", "LMHeadModel"))
        else text | {"decoder_input_ids": ids[:, :5]}
    )


def tokenizer(kind):
    more = _WHISPER_WORDS if "Whisper" in kind else []
    numbers = {word: number for number, word in enumerate([*VOCABULARY, *more])}
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece(numbers, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.decoder = tokenizers.decoders.WordPiece(cleanup=False)
    is_decoder = kind.endswith(("CausalLM", "LMHeadModel"))
    if not is_decoder:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="$A </s>", special_tokens=[("</s>", 1)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        **dict(zip(("pad_token", "eos_token", "unk_token", "bos_token"), SPECIAL, strict=True)),
        extra_special_tokens=more,
        chat_template=TEMPLATE if is_decoder and "GPT2" not in kind else None,
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=FIELDS[kind].get("max_position_embeddings", 48),
    )


def save(kind, folder, **fields):
    """A model's folder, as it would come from a hub. Whisper's window is one second."""
    model(kind, **fields).save_pretrained(folder)
    if kind.endswith("ForCTC"):
        letters = {letter: number for number, letter in enumerate([*SPECIAL, *"|ABC"])}
        (folder / "vocab.json").write_text(json.dumps(letters))
        transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
        return folder
    tokenizer(kind).save_pretrained(folder)
    if "Whisper" in kind:
        transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    return folder
