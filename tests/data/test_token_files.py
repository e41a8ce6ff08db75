import io
import random

import numpy as np
import psutil
import pytest

from cs_scaling.config.data import TokenFiles
from cs_scaling.data import open_corpus
from cs_scaling.errors import InputError
from tests.data.samples import epoch, write_tokens

TOKENS = np.random.default_rng(0).permutation(1000)


def llmc(tokens, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    return header.tobytes() + tokens.astype(dtype).tobytes()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.fixture
def opened(tmp_path):
    def opened(name, content, **fields):
        path = tmp_path / name
        path.write_bytes(content)
        return open_corpus(TokenFiles(path=path, validation=path, **{"vocab_size": 1000} | fields), tmp_path / "cache")

    return opened


def test_every_format_gives_the_same_tokens_and_fingerprint(opened):
    corpora = [
        opened("flat.bin", TOKENS.astype("<u2").tobytes()),
        opened("wide.tokens", TOKENS.astype("<u4").tobytes(), dtype="uint32"),
        opened("long.bin", TOKENS.astype("<i8").tobytes(), dtype="int64"),
        opened("gpt2.bin", llmc(TOKENS)),
        opened("llama.bin", llmc(TOKENS, 20240801, 7, "<u4")),
        opened("long.npy", npy(TOKENS)),
        opened("rows.npy", npy(TOKENS.astype(">u2").reshape(10, 100))),
    ]
    assert [epoch(corpus, 999).tokens.tolist() for corpus in corpora] == [[TOKENS.tolist()]] * 7
    assert len({corpus.facts.train_fingerprint for corpus in corpora}) == 1


def test_a_large_vocabulary_means_wide_tokens(opened):
    corpus = opened("a.bin", (TOKENS + 100_000).astype("<u4").tobytes(), vocab_size=128_256)
    assert epoch(corpus, 999).tokens.tolist() == [(TOKENS + 100_000).tolist()]
    assert corpus.token_bytes() is corpus.tokenizer_json() is corpus.end_of_text is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.bin",
            llmc(TOKENS)[:-2],
            r"a\.bin: truncated: it ends at byte 3,022, but its 1,000 tokens end at byte 3,024",
        ),
        ("a.bin", llmc(TOKENS)[:500], "truncated"),
        ("a.bin", llmc(TOKENS) + b"xx", "too long"),
        ("a.bin", llmc(TOKENS, version=2), "version 2"),
        ("a.bin", TOKENS.astype("<u2").tobytes()[:-1], "truncated: it ends at byte 1,999"),
        ("a.bin", b"", "no tokens"),
        ("a.bin", llmc(np.insert(TOKENS, 77, 1000)), r"a\.bin: token 1000 at position 77 is outside .* 1,000"),
        ("a.npy", npy(np.insert(TOKENS, 5, -100)), "token -100 at position 5"),
        ("a.npy", npy(TOKENS)[:-8], "truncated"),
        ("a.npy", npy(TOKENS / 2), "float64"),
        ("a.npy", npy(np.array([{}, 1], object)), "object"),
        ("a.npy", npy(TOKENS.reshape(10, 100).T), "column by column"),
        ("a.txt", b"some text.", "kind: text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_file_and_place(opened, name, content, message):
    with pytest.raises(InputError, match=message):
        opened(name, content)


@pytest.mark.parametrize(
    ("dtype", "fields"),
    [
        ("uint16", {"dtype": "uint8"}),
        ("uint32", {}),
        ("int64", {}),
        ("int64", {"dtype": "uint32"}),
        ("int64", {"vocab_size": 128_256}),
    ],
)
def test_tokens_wider_than_they_are_read_are_refused_with_their_dtype(opened, dtype, fields):
    with pytest.raises(InputError, match=f"Give dtype: {dtype}"):
        opened("a.bin", (TOKENS % 256).astype(dtype).tobytes(), **fields)


def test_a_file_is_read_once_in_place_yet_a_smaller_vocabulary_is_still_refused(tmp_path):
    config, doings = TokenFiles(path=write_tokens(tmp_path / "a.bin", TOKENS), vocab_size=1000), []
    open_corpus(config, tmp_path / "cache", lambda doing, _: doings.append(doing))
    assert "Checking tokens" in doings
    assert not list((tmp_path / "cache").rglob("*.bin"))
    open_corpus(config, tmp_path / "cache", lambda doing, _: pytest.fail(f"{doing} again"))
    with pytest.raises(InputError, match="token 999 at position"):
        open_corpus(config.replace(vocab_size=999), tmp_path / "cache")


def test_hundreds_of_shards_are_read_without_holding_all_open(tmp_path):
    for number in range(300):
        write_tokens(tmp_path / f"{number:03}.bin", range(30 * number, 30 * number + 30))
    config = TokenFiles(path=tmp_path / "*.bin", validation=tmp_path / "000.bin", vocab_size=9000)
    before = psutil.Process().num_fds()
    rows = epoch(open_corpus(config, tmp_path / "cache"), 8).tokens
    assert sorted(rows.tolist()) == [list(range(start, start + 9)) for start in range(0, 8992, 8)]
    assert psutil.Process().num_fds() <= before + 128  # half of the 256 that macOS allows


def test_one_changed_token_changes_the_fingerprint(opened):
    changed = np.where(np.arange(1000) == 500, 1, TOKENS)
    assert (
        opened("a.bin", llmc(TOKENS)).facts.train_fingerprint != opened("a.bin", llmc(changed)).facts.train_fingerprint
    )


def test_documents_end_with_the_separator(opened):
    content = npy(np.array([5, 6, 0, 7, 0, 0, 8, 9]))
    assert epoch(opened("a.npy", content, end_of_text=0), 7, documents=True).segments.tolist() == [
        [0, 0, 0, 1, 1, 2, 3, 3]
    ]
    with pytest.raises(InputError, match=r"a\.npy: masking .* end_of_text"):
        opened("a.npy", content).check(7, documents=True)


def test_files_must_say_what_their_vocabulary_is(opened):
    with pytest.raises(InputError, match=r"Give tokenizer or vocab_size.*--tokenizer or --vocab-size"):
        opened("a.bin", llmc(TOKENS), vocab_size=None)


@pytest.mark.parametrize(("name", "content"), [("a.npy", npy(TOKENS)), ("a.bin", llmc(TOKENS))], ids=["npy", "llm.c"])
def test_a_damaged_header_gives_valid_tokens_or_a_message(opened, name, content):
    rng = random.Random(0)
    for _ in range(100):
        damaged = bytearray(content)
        damaged[rng.randrange(rng.choice([12, 80]))] = rng.choice([*b"0-(,'9S", rng.randrange(256)])
        try:
            tokens = epoch(opened(name, damaged), 4).tokens
        except InputError as error:
            assert name in str(error)
        else:
            assert 0 <= tokens.min() <= tokens.max() < 1000
