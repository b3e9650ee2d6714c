"""Rows of text, tokenised a batch at a time by the model's own tokenizer."""

from collections.abc import Sequence

import pyarrow as pa

from quantize_tool.inputs.datasets.source import FITTED_TOKENS, DataOptions, LoadedData, Split
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.tables.tagged_rows import Sentence, tagged_rows
from quantize_tool.inputs.tables.tokenizing import NO_LIMIT, cleaned, model_limit, reads_spans
from quantize_tool.support.batches import Batch, Rows
from quantize_tool.support.options import Option


class Texts:
    """Columns of text in turns, row by row. They stay in Arrow's form, which is far smaller."""

    def __init__(self, *columns: pa.ChunkedArray) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return sum(map(len, self._columns))

    def __getitem__(self, index: int) -> str:
        row, column = divmod(int(index), len(self._columns))
        return cleaned(self._columns[column][row].as_py())


class TextRows(Rows):
    """Tokenised rows of one column of texts, or of two for a model that compares a pair."""

    def __init__(self, columns: Sequence[Texts], options: DataOptions, max_length: int) -> None:
        self._columns, self._max_length = columns, max_length
        assert options.tokenizer is not None
        self._tokenizer = options.tokenizer
        self._names = ["input_ids", "attention_mask"]
        # For a single text the segment IDs are all zero, which is their default.
        if len(columns) > 1 and "token_type_ids" in options.input_names:
            self._names.append("token_type_ids")
        self._decoder_inputs, self._prompt = options.decoder_inputs, options.prompt

    def __len__(self) -> int:
        return len(self._columns[0])

    def take(self, indices: Sequence[int]) -> Batch:
        first, *second = ([column[index] for index in indices] for column in self._columns)
        encoded = self._tokenizer(
            [self._prompt + text.removeprefix(self._prompt) for text in first],
            *second,
            padding="longest",
            truncation=True,
            max_length=self._max_length,
            return_attention_mask=True,
            return_tensors="pt",
        )
        inputs = {name: encoded[name] for name in self._names if name in encoded}
        if self._decoder_inputs:
            inputs["decoder_input_ids"] = self._decoder_inputs(inputs["input_ids"])
        return Batch((), inputs)


def tokenized(
    columns: Sequence[Texts], options: DataOptions, source: str, notify: Notify
) -> LoadedData:
    limit = model_limit(options)
    scored = min(options.max_length or limit, limit)
    fitted = min(options.max_length or FITTED_TOKENS, limit)
    cause = "the model's limit" if scored == limit else str(Option("max_length"))
    cuts = [f"are cut to at most {scored} tokens ({cause})"] * (scored < NO_LIMIT)
    if fitted < scored and options.split is Split.TRAINING:
        cuts.append(
            f"are fitted on by their first {fitted} tokens ({Option('max_length')} sets that)"
        )
    if cuts:
        notify(f"{source}: texts {', and '.join(cuts)}.")
    whole = TextRows(columns, options, scored)
    return LoadedData(TextRows(columns, options, fitted), whole=whole)


def rows_of_texts(texts: list[str], options: DataOptions, name: str, notify: Notify) -> LoadedData:
    if reads_spans(options, "tagging", notify):
        sentences = [Sentence(f"Text {n} of {name}", text) for n, text in enumerate(texts)]
        return tagged_rows(sentences, options, name, notify)
    return tokenized([Texts(pa.chunked_array([texts], pa.large_string()))], options, name, notify)
