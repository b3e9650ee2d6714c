"""The readers of rerankers', taggers' and readers' data."""

import json

import pyarrow as pa
import pytest
import tokenizers
import transformers
from pyarrow import parquet

from quantize_tool.inputs import for_scoring
from quantize_tool.support.errors import InputError
from tests import text_models as tiny
from tests.inputs.tables.test_text import written

TOKENIZER = tiny.tokenizer()
OPTIONS = {
    "ranking": {"outputs": 1},
    "tagging": {"task": "tagging", "class_names": tiny.TAGS},
    "question-answering": {"task": "question-answering"},
}


@pytest.fixture
def load(data_from):
    def loaded(kind, name, content=None, **options):
        name = name if content is None else written(content, name)
        return data_from(name, tokenizer=TOKENIZER, token_limit=32, **OPTIONS[kind] | options)

    return loaded


def everything(loaded):
    rows = for_scoring(loaded)
    return rows.take(range(len(rows)))


def lines(*objects):
    return "\n".join(map(json.dumps, objects))


PAIRS = "ba be,da,0,1\nbi bo,de,1,1\nba be,di,2,2\nbu bu,do,1,1\nbi bo,du,0,2\n"


def test_a_querys_passages_are_gathered_and_lone_ones_are_counted(load, notices):
    loaded = load("ranking", "d.csv", "query,passage,relevance,rank\n" + PAIRS)
    batch = everything(loaded)
    assert [origin.text for origin in batch.origins] == ["da", "di", "de", "du", "do"]
    assert TOKENIZER.decode(batch.kwargs["input_ids"][1]) == "[CLS] ba be [SEP] di [SEP]"
    assert batch.labels.tolist() == [0, 2, 1, 0, 1] and loaded.task_hint == "ranking"
    (lone,) = (notice for notice in notices if "1 of 3 queries have one passage" in notice)
    # Notes go into the report, which holds none of the user's rows.
    assert "Line 5" in lone and "bu bu" not in lone


@pytest.mark.parametrize("name", ["rank", "docno", "product_id", "chunkId", "Passage Index"])
def test_an_earlier_searchs_rank_or_an_id_is_no_relevance(load, name):
    rows = f"query,passage,{name}\nba be,da,1\nba be,di,2\n"
    assert everything(load("ranking", "d.csv", rows)).labels is None


@pytest.mark.parametrize(
    "rows",
    [
        "sentence1,sentence2,score\nba,be,1\nba,bi,2\nda,de,3\nfa,fe,4\nga,ge,5\n",
        "query,passage,score\nba,be,-1.5\nba,bi,2\n",
        "query,passage\nba,be\nbi,bo\n",
    ],
    ids=["similarity", "a teacher's scores", "lone passages"],
)
def test_other_pairs_are_not_taken_for_a_ranking(load, rows):
    assert load("ranking", "d.csv", rows).task_hint is None


def test_queries_without_their_passages_are_not_taken_for_single_texts(load):
    with pytest.raises(InputError, match="'passage' is empty"):
        load("ranking", "d.csv", "query,passage,relevance\nba be,,1\nba be,,0\n")


WORDS, TAGS = [["ban", "be", "#"], [",", "do"]], [["B-PER", "I-PER", "O"], ["O", "B-LOC"]]
SENTENCES = list(zip(WORDS, TAGS, strict=True))
TAGGED = {
    "2003.txt": "-DOCSTART- -X- -X- O\n\nban NN B-NP B-PER\nbe NN I-NP I-PER\n# # O O\n\n\n"
    ", , O O\ndo NN B-NP B-LOC",
    "comments.tsv": "# id = 1\n1\tban\tB-PER\n2\tbe\tI-PER\n3\t#\tO\n\t\t\n1\t,\tO\n2\tdo\tB-LOC\n",
    "tags first.txt": "B-PER ban\nI-PER be\nO #\n\nO ,\nB-LOC do\n",
    "header.tsv": "word\ttag\nban\tB-PER\nbe\tE-PER\n#\tO\n\n,\tO\ndo\tS-LOC\n",
    "numbers.txt": "ban 1\nbe 2\n# 0\n\n, 0\ndo 3\n",
    "words.csv": 'Sentence #,Word,POS,Tag\nS 1,ban,N,B-PER\n,be,N,I-PER\n,#,X,O\nS 2,",",X,O\n'
    ",do,N,B-LOC\n",
    "blank rows.csv": 'token,label\nban,B-PER\nbe,I-PER\n#,O\n,\n",",O\ndo,B-LOC\n',
    "spaced.csv": 'Sentence Id, word, tag\n7, ban, B-PER\n7, be, I-PER\n7, #, O\n8, ",", O\n'
    "8, do, B-LOC\n",
    "spaces.csv": 'text,labels\nban be #,B-PER I-PER O\n", do",O B-LOC\n',
    "pandas.csv": "tokens,ner_tags\n" + "".join(f'"{w}","{t}"\n' for w, t in SENTENCES),
    "arrays.csv": "tokens,ner_tags\n['ban' 'be' '#'],[1 2 0]\n\"[',' 'do']\",[0 3]\n",
    "lists.jsonl": lines(*({"pos_tags": w, "tokens": w, "ner_tags": t} for w, t in SENTENCES)),
    "list.json": json.dumps([{"words": w, "labels": t} for w, t in SENTENCES], indent=1),
}
TOKEN_TAGS = [[-100, 1, -100, 2, 0, -100], [-100, 0, 3, -100, -100, -100]]


@pytest.mark.parametrize("name", TAGGED)
def test_each_form_of_tagged_words_gives_the_same_rows(load, name):
    batch = everything(load("tagging", name, TAGGED[name]))
    expected = TOKENIZER(WORDS, is_split_into_words=True, padding=True)
    assert {n: x.tolist() for n, x in batch.kwargs.items()}.items() <= dict(expected).items()
    assert batch.labels.tolist() == TOKEN_TAGS


def test_a_list_that_json_wrote_into_a_cell_keeps_its_words(load):
    words = ["ba", "\U0001f600", "do/de"]
    cell = json.dumps(words).replace("/", "\\/").replace('"', '""')
    batch = everything(load("tagging", "d.csv", f'tokens,tags\n"{cell}",O O B-LOC\n'))
    assert batch.origins[0].text.split() == words


def test_numbered_tags_follow_the_names_that_a_parquet_file_keeps(load):
    names = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]
    facts = {"info": {"features": {"ner_tags": {"feature": {"names": names}}}}}
    table = pa.table({"tokens": WORDS, "ner_tags": [list(map(names.index, x)) for x in TAGS]})
    parquet.write_table(table.replace_schema_metadata({"huggingface": json.dumps(facts)}), "d.pq")
    assert everything(load("tagging", "d.pq")).labels.tolist() == TOKEN_TAGS


def test_a_long_text_is_tagged_whole_and_cut_between_entities(load, notices):
    row = {"tokens": ["ban", "be", "do", "do", "do"] * 20, "tags": [1, 2, 0, 0, 0] * 20}
    batch = everything(load("tagging", "d.jsonl", lines(row)))
    assert batch.labels[batch.labels >= 0].tolist() == row["tags"] and len(batch) > 3
    assert batch.labels.shape[1] <= 32 and not batch.labels[1:, 1].any()
    assert any("1 text(s) are longer than 32 tokens" in notice for notice in notices)


def test_plain_text_has_the_tokenizers_words(load):
    batch = everything(load("tagging", "d.txt", "ban, do\nthe de.\n"))
    assert batch.origins[0].spans[1:-1].tolist() == [[0, 3], [0, 3], [3, 4], [5, 7]]
    assert batch.labels is None and len(batch) == 2


def test_words_are_found_where_the_tokenizer_sees_only_one(data_from):
    vocabulary = {piece: n for n, piece in enumerate(["_", "a", "b", "\u4e1c", "\u4eac", "_b"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("_", "b")]))
    core.normalizer = tokenizers.normalizers.Replace(" ", "_")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    name = written("ab ba ab\u4e1c\u4eac\n", "d.txt")
    (origin,) = everything(data_from(name, tokenizer=tokenizer, task="tagging")).origins
    words = dict.fromkeys(origin.text[start:end] for start, end in origin.spans)
    assert list(words) == ["ab", " ba", " ab", "\u4e1c", "\u4eac"]


ASKED = {"question": "ba?", "context": " do de, do de"}
ANSWERS = {"text": ["do de", "de"], "answer_start": [8, 11]}
QAS = [{"question": "ba?", "answers": [{"text": "do de", "answer_start": 8}, {"text": "de"}]}]
SQUAD = {"version": "1.1", "data": [{"paragraphs": [{"context": ASKED["context"], "qas": QAS}]}]}
ANSWERED = {
    "squad.json": json.dumps(SQUAD),
    "indented.json": json.dumps(SQUAD, indent=2),
    "flat.json": json.dumps({"data": [ASKED | {"answers": ANSWERS}]}),
    "datasets.jsonl": lines({"id": "x", "title": "A title"} | ASKED | {"answers": ANSWERS}),
    "pandas.csv": 'context,question,answers\n"do de, do de",ba?,'
    "\"{'text': array(['do de', 'de'], dtype=object), "
    "'answer_start': array([7, 10], dtype=int32)}\"\n",
    "flattened.csv": "question,context,answers.text,answers.answer_start\n"
    "ba?,\"do de, do de\",['do de' 'de'],[ 7 10]\n",
    "strings.json": json.dumps(SQUAD).replace('"answers"', '"is_impossible": "false", "answers"'),
    "plain.csv": 'question,context,answer,answer_start\nba?,"do de, do de",do de,7\n',
}


@pytest.mark.parametrize("name", ANSWERED)
def test_each_form_of_answered_questions_gives_the_same_rows(load, name):
    batch = everything(load("question-answering", name, ANSWERED[name]))
    assert batch.kwargs["input_ids"].tolist() == [TOKENIZER(*ASKED.values())["input_ids"]]
    assert batch.labels.tolist() == [[7, 8]]
    assert batch.origins[0].answers == ("do de", "de")[: 1 if name == "plain.csv" else 2]


def test_a_long_context_is_read_in_windows_that_overlap(load, notices):
    rows = [{"question": "ba?", "context": "do " * 70 + "fa fe" + " do" * 20, "answer": "fa fe"}]
    rows.append(ASKED | {"answer": ""})
    batch = everything(load("question-answering", "d.jsonl", lines(*rows)))
    *windows, other = batch.origins
    starts = [set(window.spans[:, 0]) - {-1} for window in windows]
    assert set.union(*starts) == set(range(0, 276, 3)) and len(starts[0] & starts[1]) == 9
    marked = zip(batch.kwargs["input_ids"], batch.labels.tolist(), strict=True)
    assert {TOKENIZER.decode(ids[a : b + 1]) for ids, (a, b) in marked} == {"[CLS]", "fa fe"}
    assert other.may_lack_answer and not other.answers
    assert any("1 context(s) are longer than 32 tokens" in notice for notice in notices)
    assert any("Line 2" in notice and "has no answer" in notice for notice in notices)


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("ranking", "d.csv", "query,passage,rel\nba,be,1\nba,bi,-1\n", "Line 3 .* 0 or more"),
        ("ranking", "d.csv", "query,passage,rel\nba,be,1\nba,bi,\n", "Line 3 .* no usable value"),
        ("ranking", "d.txt", "ba be\nbi bo\n", "a query and a passage"),
        ("tagging", "d.csv", "text,tags\nba,O\nba be,O\n", r"Line 3 .* 1 tag\(s\) for 2 word"),
        ("tagging", "d.csv", "text,tags\n,O O\n", "holds tags"),
        ("tagging", "d.jsonl", lines({"tokens": ["ba"], "tags": [5]}), "Line 1 .* has 5 tags"),
        ("tagging", "d.txt", "ba O\n" * 9 + "be\n", "Line 10 .* do not line up"),
        ("tagging", "d.txt", "ba O\nbe B-DATE\n", "Line 2 .* 'B-DATE', which the model does not"),
        ("question-answering", "d.csv", "question,context,answer\nba,do,fa\n", "Line 2 .* not in"),
        (
            "question-answering",
            "d.json",
            json.dumps(SQUAD).replace('"de"', '"fa"'),
            "Entry 1 .*'fa'",
        ),
        ("question-answering", "d.json", json.dumps(SQUAD)[:-3], "not valid JSON at line"),
        ("question-answering", "d.json", '{"data": [{"paragraphs": [{}]}]}', "Article 1 .* 'qas'"),
        ("question-answering", "d.csv", "question,context\nba,do\nbe,\n", "Line 3 .* no usable"),
        ("question-answering", "d.csv", f"question,context\n{'ba ' * 30},do\n", "Line 2 .* room"),
    ],
)
def test_bad_input_names_the_row_and_the_cause(load, task, name, content, message):
    with pytest.raises(InputError, match=message):
        load(task, name, content, task=task)
