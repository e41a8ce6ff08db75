import json
import random
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from cs_scaling.config.data import TextFiles, TokenFiles, TrainedBPE
from cs_scaling.data import open_corpus, peek_corpus, prepare_text
from cs_scaling.data.store import Store, read_store
from cs_scaling.errors import InputError
from tests.data.samples import documents, epoch, gpt2_file, prose, stored, validation_text, write_jsonl, write_tokens

ODD_TEXT = "Naïve 日本語 🙂\x01\x7f\xad\t and <|endoftext|> as text\n\n  indented"


def opened(tmp_path, texts, **fields):
    return open_corpus(TextFiles(path=write_jsonl(tmp_path / "a.jsonl", texts), **fields), tmp_path / "cache")


def test_bytes_have_256_ids_and_a_tokenizer_json_that_agrees(tmp_path):
    corpus = opened(tmp_path, documents())
    tokenizer = Tokenizer.from_str(corpus.tokenizer_json())
    assert (corpus.facts.vocab_size, tokenizer.get_vocab_size(), corpus.end_of_text) == (256, 256, None)
    assert corpus.token_bytes() == [bytes([byte]) for byte in range(256)]
    text = ODD_TEXT + "".join(map(chr, range(0x800)))
    assert tokenizer.encode(text).ids == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text


def test_a_trained_bpe_compresses_and_loses_nothing(tmp_path):
    texts = [ODD_TEXT, *documents(), prose(1000, 20_000)]
    config = TextFiles(path=write_jsonl(tmp_path / "a.jsonl", texts), tokenizer=TrainedBPE(vocab_size=400))
    prepared = prepare_text(config, tmp_path / "out")
    corpus = open_corpus(TokenFiles(path=tmp_path / "out"), tmp_path / "cache")
    spelt, ids = corpus.token_bytes(), stored(tmp_path / "out", "<u2")
    assert len(spelt) == corpus.facts.vocab_size == 400
    assert prepared.tokens < 0.6 * prepared.text_bytes
    assert [b"".join(spelt[token] for token in each).decode() for each in ids] == texts
    assert [np.flatnonzero(each == corpus.end_of_text).tolist() for each in ids] == [[len(each) - 1] for each in ids]
    assert ids[-1][:-1].tolist() == Tokenizer.from_str(corpus.tokenizer_json()).encode(texts[-1]).ids
    assert corpus.facts == open_corpus(config, tmp_path / "other cache").facts


def test_every_tokenizer_holds_out_the_same_documents_and_a_bpe_never_sees_them(tmp_path):
    texts = [f"{text} " + chr(0x4E00 + 64 * number) * 40 for number, text in enumerate(documents(40))]
    held_out = validation_text(opened(tmp_path, texts))
    corpus = opened(tmp_path, texts, tokenizer=TrainedBPE(vocab_size=1500))
    spelt, rows = corpus.token_bytes(), corpus.validation_rows(10**9, 1)["validation"].tokens
    assert b"".join(spelt[token] for token in rows[:, 0]).decode() == "".join(held_out)
    assert [text for text in texts if not any(text[-1].encode() in token for token in spelt)] == held_out


def test_a_bpe_learns_no_token_that_spans_two_documents(tmp_path):
    corpus = opened(tmp_path, ["ab", "cde"] * 5000, tokenizer={"vocab_size": 270})
    assert {token for token in corpus.token_bytes() if len(token) > 1} - {b"cd", b"de"} == {b"ab", b"cde"}


def test_a_bpe_larger_than_its_text_can_fill_is_a_warning(tmp_path):
    config = TextFiles(path=write_jsonl(tmp_path / "a.jsonl", ["abc."] * 100), tokenizer={"vocab_size": 300})
    expected = "only 259 of the BPE's 300 tokens"  # the bytes, the end of text, and two merges
    assert expected in prepare_text(config, tmp_path / "out").warnings[0]
    assert expected in open_corpus(config, tmp_path / "cache").facts.warnings[0]
    assert prepare_text(config.replace(tokenizer={"vocab_size": 259}), tmp_path / "full").warnings == ()


def test_training_a_bpe_stops_reading_after_enough_distinct_words(tmp_path, monkeypatch):
    monkeypatch.setattr("cs_scaling.data.bpe._DISTINCT_BYTES", 20_000)
    for words, reads in [([f"{number:09}" for number in range(10_000)], 2), (["the", "same", "words"] * 6500, 6)]:
        config = TextFiles(path=write_jsonl(tmp_path / "a.jsonl", [" ".join(words)]), tokenizer={"vocab_size": 260})
        doings = []
        open_corpus(config, tmp_path / "cache", lambda doing, _, doings=doings: doings.append(doing))
        assert doings.count("Training the tokenizer") == reads


def test_gpt2_gives_its_known_ids_and_is_fetched_once(tmp_path, monkeypatch):
    reference = Tokenizer.from_file(gpt2_file())
    texts = ["Hello world", prose(0, 20_000)]
    corpus = opened(tmp_path, texts, tokenizer="gpt2", validation=tmp_path / "a.jsonl")
    expected = [15496, 995, 50256, *reference.encode(texts[1]).ids, 50256]
    assert epoch(corpus, len(expected) - 1).tokens.tolist() == [expected]
    assert [corpus.token_bytes()[token] for token in (995, 50256)] == [b" world", b""]
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    assert opened(tmp_path, texts, tokenizer="gpt2", validation=tmp_path / "a.jsonl").facts == corpus.facts


def test_without_a_network_a_dry_run_knows_gpt2_and_a_real_one_says_what_to_do(tmp_path, monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    config = TokenFiles(path=write_tokens(tmp_path / "a.bin", range(99)), tokenizer="gpt2")
    assert peek_corpus(config, tmp_path).vocab_size == 50257
    with pytest.raises(InputError, match=r"no network.*tokenizer\.json"):
        open_corpus(config, tmp_path)
    with pytest.raises(InputError, match="Did you mean 'bytes'"):
        open_corpus(config.replace(tokenizer="byte"), tmp_path)
    with pytest.raises(InputError, match="vocabulary is unknown"):
        peek_corpus(config.replace(tokenizer="someone/else"), tmp_path)


@pytest.fixture
def words(tmp_path):
    """A SentencePiece-like tokenizer, saved with settings that would spoil a corpus."""
    vocab = [("<unk>", 0), ("<stop>", 0), ("▁a", -1), ("b", -1), ("<0x63>", -9)]
    tokenizer = Tokenizer(models.Unigram(vocab, 0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(["<unk>", "<stop>"])
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=50)
    folder = tmp_path / "words"
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<stop>"}}))
    return folder


def test_a_tokenizer_file_neither_pads_nor_truncates_and_brings_its_end_of_text(tmp_path, words):
    corpus = opened(tmp_path, ["ab ac", "a"], tokenizer=words, validation=tmp_path / "a.jsonl")
    assert epoch(corpus, 6).tokens.tolist() == [[2, 3, 2, 4, 1, 2, 1]]
    assert corpus.token_bytes() == [b"", b"", b" a", b"b", b"c"]


def test_vocab_size_may_enlarge_a_tokenizer_but_not_shrink_it(tmp_path, words):
    config = TokenFiles(path=write_tokens(tmp_path / "a.bin", [2, 3, 1] * 50), tokenizer=words, vocab_size=8)
    assert open_corpus(config, tmp_path / "cache").token_bytes()[4:] == [b"c", b"", b"", b""]
    with pytest.raises(InputError, match="less than the tokenizer's 5"):
        open_corpus(config.replace(vocab_size=4), tmp_path / "cache")


def test_a_damaged_tokenizer_gives_tokens_or_a_message(tmp_path, words):
    path, rng, refused = words / "tokenizer.json", random.Random(0), 0
    content = json.dumps(json.loads(path.read_bytes())).encode()
    for _ in range(60):
        damaged = bytearray(content)
        damaged[rng.randrange(len(content))] = rng.choice(b'019"{x ')
        path.write_bytes(damaged)
        try:
            corpus = opened(tmp_path, ["ab ac"] * 30, tokenizer=path)
        except InputError as error:
            assert "tokenizer" in str(error)
            refused += 1
        else:
            assert epoch(corpus, 4).tokens.max() < len(corpus.token_bytes())
    assert refused


def test_naming_the_tokenizer_of_token_files_scores_them_again_but_keeps_the_runs(tmp_path, words):
    path = write_tokens(tmp_path / "a.bin", [2, 3, 1] * 50)
    bare = open_corpus(TokenFiles(path=path, validation=path, vocab_size=5), tmp_path / "cache").facts
    named = open_corpus(TokenFiles(path=path, validation=path, tokenizer=words), tmp_path / "cache").facts
    assert bare.batch_fingerprint(documents=False) == named.batch_fingerprint(documents=False)
    assert bare.validation_fingerprint != named.validation_fingerprint


def test_another_separator_is_another_run_if_it_masks_documents_or_chooses_what_is_held_out(tmp_path):
    path = write_tokens(tmp_path / "a.bin", np.random.default_rng(0).integers(0, 20, 5000))

    def fingerprints(documents, **fields):
        configs = (TokenFiles(path=path, vocab_size=20, end_of_text=token, **fields) for token in (0, 1))
        return {open_corpus(config, tmp_path / "cache").facts.batch_fingerprint(documents) for config in configs}

    assert len(fingerprints(False, validation=path)) == 1
    assert len(fingerprints(True, validation=path)) == len(fingerprints(False)) == 2


def test_a_tokenizer_is_the_same_however_the_library_wrote_it_down(tmp_path, words):
    text = TextFiles(path=write_jsonl(tmp_path / "a.jsonl", ["ab ac", "ab"] * 30), tokenizer=words)
    folder = prepare_text(text, tmp_path / "out").path
    store = read_store(folder)
    older = replace(store.vocabulary(), definition=json.dumps(json.loads(store.vocabulary().definition), indent=1))
    (folder / "tokenizer.json").write_text(older.definition)
    Store(folder, replace(store.manifest, tokenizer_fingerprint=older.fingerprint)).publish()
    for config in TokenFiles(path=folder), TokenFiles(path=folder, tokenizer=words):
        assert open_corpus(config, tmp_path / "cache").facts == open_corpus(text, tmp_path / "cache").facts
