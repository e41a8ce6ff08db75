import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from cs_scaling import InputError
from cs_scaling.data.benchmarks import read_benchmark
from cs_scaling.data.vocabulary import BYTE_VOCABULARY, Vocabulary
from cs_scaling.tasks.language.benchmark_scores import padded_lengths, score_benchmark
from cs_scaling.tasks.language.prompts import make_prompts

GOOD = {"query": "Größe?", "choices": ["ja", "nein"], "gold": 1}


def write(tmp_path, *items, name="items.jsonl", encoding="utf-8", end="\n"):
    lines = [item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for item in items]
    (tmp_path / name).write_bytes("".join(line + end for line in lines).encode(encoding))
    return read_benchmark(str(tmp_path / name))


def spelt(prompts):
    return [(bytes(row.tokens[: row.first]).decode(), bytes(row.tokens[row.first :]).decode()) for row in prompts.rows]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (GOOD | {"gold": 2}, "gold is 2, and must be a whole number from 0 to 1"),
        (GOOD | {"gold": True}, "gold is True"),
        (GOOD | {"gold": "B"}, "gold is 'B'"),
        (GOOD | {"choices": ["ja"]}, "choices must list from 2"),
        (GOOD | {"choices": ["ja", " "]}, "choices has an empty answer"),
        (GOOD | {"choices": ["ja", 4]}, "choices has 4, which is no text"),
        ({"query": "a", "choices": ["b", "c"]}, "an item with choices also needs gold"),
        ({"context": "a", "continuation": "b"}, "items with choices and without are mixed"),
        ({"question": "a"}, "an item is an object with the keys query"),
        ('{"context": "\\ud800", "continuation": "b"}', "context has half of a surrogate"),
        ('{"query": ', "not valid JSON"),
    ],
)
def test_a_malformed_item_is_named_by_its_line(tmp_path, item, message):
    with pytest.raises(InputError, match=f"items.jsonl, line 3: {message}"):
        write(tmp_path, GOOD, "", item)


def test_a_file_is_known_by_its_items_however_it_is_saved(tmp_path):
    plain = write(tmp_path, GOOD, GOOD).fingerprint
    spaced = GOOD | {"query": "Größe? ", "choices": [" ja", " nein"], "gold": "1", "id": 7}
    assert write(tmp_path, GOOD, spaced, name="windows.jsonl", encoding="utf-16", end="\r\n").fingerprint == plain
    assert write(tmp_path, json.dumps([GOOD, GOOD], indent=1), name="list.json").fingerprint == plain
    assert write(tmp_path, GOOD, GOOD | {"gold": 0}, name="other.jsonl").fingerprint != plain


def test_the_earliest_context_is_cut_equally_for_all_choices(tmp_path):
    file = write(tmp_path, {"query": "0123456789abcdef", "choices": ["x", "long"], "gold": 0}, GOOD)
    prompts = make_prompts(file, 0, BYTE_VOCABULARY, 16, False)
    assert spelt(prompts)[:2] == [("456789abcdef", " x"), ("456789abcdef", " long")]
    assert prompts.cut_items == 1


def test_an_answer_longer_than_a_row_is_scored_whole_in_several(tmp_path):
    file = write(tmp_path, {"context": "0123456789", "continuation": "abcdefghijk"})
    rows = spelt(make_prompts(file, 0, BYTE_VOCABULARY, 8, False))
    assert rows == [("6789", " abcd"), ("abcd", "efghi"), ("fghi", "jk")]


def test_shots_are_other_items_with_their_right_answers(tmp_path):
    file = write(tmp_path, *({"query": f"q{n}", "choices": ["no", f"a{n}"], "gold": 1} for n in range(4)))
    for number, (context, _) in enumerate(spelt(make_prompts(file, 3, BYTE_VOCABULARY, 64, False))[::2]):
        *shots, question = context.split("\n\n")
        assert question == f"q{number}" and sorted(shots) == [f"q{n} a{n}" for n in range(4) if n != number]
    with pytest.raises(InputError, match="4 shots need more than its 4 items"):
        make_prompts(file, 4, BYTE_VOCABULARY, 64, False)


def test_an_item_starts_as_a_document_did_and_a_token_across_the_join_is_the_answer_s(tmp_path):
    tokens = {"<|endoftext|>": 0, "a": 1, "b": 2, " ": 3, "a ": 4, "a b": 5}
    vocabulary = Vocabulary(6, 0, Tokenizer(models.BPE(tokens, [("a", " "), ("a ", "b")])).to_str())
    file = write(tmp_path, {"context": "ba", "continuation": "b"})
    (plain,), (masked,) = (make_prompts(file, 0, vocabulary, 8, masked).rows for masked in (False, True))
    assert (plain.tokens.tolist(), plain.first, masked.tokens.tolist(), masked.first) == ([0, 2, 5], 2, [2, 5], 1)
    with pytest.raises(InputError, match="line 1: no token is left of its context"):
        make_prompts(write(tmp_path, {"context": "", "continuation": "b"}, name="e"), 0, BYTE_VOCABULARY, 8, False)


def test_accuracy_is_normalised_by_characters_and_bits_by_bytes(tmp_path):
    def a_bit_a_token(batch):
        return {"loss": np.full(batch["tokens"][:, 1:].shape, np.log(2))}

    # With the space, the first has 7 tokens for 2 characters, and the second 8 for 7.
    file = write(tmp_path, {"query": "q", "choices": ["七七", "abcdefg"], "gold": 0}, GOOD | {"choices": ["ab", "ab"]})
    scores = score_benchmark("x", make_prompts(file, 0, BYTE_VOCABULARY, 32, False), [32], False, a_bit_a_token, None)
    assert scores == pytest.approx({"x.acc": (1 + 0.5) / 2, "x.acc_norm": (0 + 0.5) / 2, "x.bpb": 1})


def test_rows_are_padded_to_few_lengths():
    assert padded_lengths(2048, "splash") == [128, 512, 2048]
    assert padded_lengths(2048, "plain") == [32, 128, 512, 2048]
    assert padded_lengths(300, "plain") == [300]
