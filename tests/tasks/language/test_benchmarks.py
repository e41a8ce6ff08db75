import json
import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from cs_scaling import InputError, evaluate, export_run, show_run
from cs_scaling.tasks.language.task import LanguageTask
from tests import tiny
from tests.tasks.language.llama import llama_logits

ITEMS = {
    "choice": [{"query": f"Größe {n}", "choices": ["the end", "七 é", "zq"], "gold": n % 3} for n in range(7)],
    "schema": [
        {"context_options": ["a cat" * 9, f"ü{n}" * 16], "continuation": "sät", "gold": n % 2} for n in range(3)
    ],
}
RUN = {"seq_len": 128, "batch_size": 4}  # the choices are scored at a quarter of it


def save(path, items):
    path.write_text("".join(json.dumps(item) + "\n" for item in items))
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A store, its run's log-probabilities after any text by plain NumPy, and benchmarks of the three shapes."""
    folder = tmp_path_factory.mktemp("benchmarks")
    (run,) = tiny.sweep(folder / "runs", RUN).itertuples()
    export = export_run(run.run_id, folder / "export", runs=folder / "runs").folder
    config, tensors = json.loads((export / "config.json").read_text()), load_file(export / "model.safetensors")

    def logs(text):
        logits = llama_logits(config, tensors, list(text))
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    return folder / "runs", logs, {name: save(folder / f"{name}.jsonl", items) for name, items in ITEMS.items()}


@pytest.fixture
def runs(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "runs")


def expected(logs, name):
    scores = []
    for item in ITEMS[name]:
        contexts, answers = (
            item.get("context_options") or [item["query"]],
            item.get("choices") or [item["continuation"]],
        )
        pairs = [(context.encode(), f" {answer}".encode(), len(answer)) for context in contexts for answer in answers]
        totals = np.array([sum(logs(c + a[:i])[-1, a[i]] for i in range(len(a))) for c, a, _ in pairs])
        normed, gold = totals / [characters for *_, characters in pairs], item["gold"]
        scores.append(
            [totals.argmax() == gold, normed.argmax() == gold, -totals[gold] / np.log(2) / len(pairs[gold][1])]
        )
    return dict(zip((f"{name}.{each}" for each in ("acc", "acc_norm", "bpb")), np.mean(scores, 0), strict=True))


@pytest.mark.parametrize(
    "execution", [{"micro_batch_size": 1}, pytest.param({"mesh": {"fsdp": 4, "tensor": 2}}, marks=pytest.mark.slow)]
)
def test_a_grid_s_benchmarks_are_scored_on_the_kept_weights_as_numpy_scores_them(trained, runs, execution):
    _, logs, files = trained
    found = tiny.sweep(runs, RUN | {"benchmarks": {n: str(f) for n, f in files.items()}}, execution=execution).iloc[0]
    wanted = expected(logs, "choice") | expected(logs, "schema") | {"choice.chance": 1 / 3, "schema.items": 3}
    assert found[list(wanted)].to_dict() == pytest.approx(wanted, abs=1e-5)
    assert len(list((runs / "store").iterdir())) == 1


@pytest.mark.slow
def test_a_continuation_is_right_only_if_greedy_decoding_gives_all_of_it(tmp_path):
    (tmp_path / "text.txt").write_text("one two three " * 500)
    answers = ["three", "three one", "thres", "one"]
    file = save(tmp_path / "next.jsonl", [{"context": "one two", "continuation": answer} for answer in answers])
    data = {"data.path": str(tmp_path / "text.txt"), "steps": 100}
    assert tiny.sweep(tmp_path, RUN | data | {"benchmarks": str(file)})["next.acc"].item() == 0.5


def test_evaluate_trains_nothing_and_knows_a_file_by_its_content(trained, runs, tmp_path, cli, monkeypatch):
    _, logs, files = trained
    monkeypatch.setattr(LanguageTask, "loss", None)
    status, out, _ = cli(
        "evaluate", runs / "tiny", "--benchmark", files["choice"], f"the-schema={files['schema']}", "--json"
    )
    (found,), wanted = json.loads(out)["runs"], expected(logs, "choice")
    assert status == 0 and {name: found[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)

    monkeypatch.setattr(LanguageTask, "score", None)
    again = evaluate(runs / "store" / found["run_id"], {"renamed": shutil.copy(files["choice"], tmp_path / "copy")})
    assert again["renamed.bpb"].item() == found["choice.bpb"]
    for table in (pd.read_csv(runs / "tiny" / "results.csv"), tiny.sweep(runs, RUN)):
        assert table[["choice.acc", "the-schema.bpb", "renamed.bpb"]].notna().all(axis=None)
    assert show_run(found["run_id"], runs)["choice.bpb"] == found["choice.bpb"]


def test_shots_change_the_score_and_damaged_weights_are_not_trained_again(trained, runs, cli):
    schema = trained[2]["schema"]
    with pytest.warns(UserWarning, match="of its 3 items are longer than seq_len"):
        assert (
            evaluate(runs, schema, shots=2)["schema_2shot.bpb"].item() != expected(trained[1], "schema")["schema.bpb"]
        )
    next(runs.glob("store/*/result/weights/losses.npy")).write_bytes(b"torn")
    status, _, error = cli("evaluate", runs, "--benchmark", schema)
    assert status == 1 and "could not be scored: Its weights are gone or damaged" in error
    assert not list(runs.glob("store/*/*/**/weights"))


def test_every_item_is_checked_before_anything_is_scored_or_trained(trained, runs, tmp_path):
    bad = save(tmp_path / "bad.jsonl", [*ITEMS["choice"], {"query": "a"}])
    with pytest.raises(InputError, match=r"bad\.jsonl, line 8"):
        evaluate(runs, [trained[2]["schema"], bad])
    with pytest.raises(InputError, match=r"bad\.jsonl, line 8"):
        tiny.sweep(tmp_path / "new", {"benchmarks": {"bad": str(bad)}})
    with pytest.raises(InputError, match="other columns begin with 'weight'"):
        evaluate(runs, {"weight": trained[2]["schema"]})
    assert not list(runs.glob("store/*/scores")) and not (tmp_path / "new" / "store").exists()


@pytest.mark.parametrize("tokenizer", ["bytes", {"kind": "bpe", "vocab_size": 600}])
def test_items_that_occur_in_the_training_data_are_counted(tmp_path, tokenizer):
    text = (tiny.CORPUS / "train.txt").read_text()
    copied = [{"context": text[start : start + 150].rpartition(" ")[0], "continuation": "zq"} for start in (5000, 9001)]
    fresh = [{"context": text[200:330][::-1], "continuation": "zq"}]
    file = save(tmp_path / "leaked.jsonl", fresh + copied)
    _, run = tiny.prepared(tmp_path, {"benchmarks": str(file), "data.tokenizer": tokenizer})
    assert "the text of 2 of its 3 items occurs in the training data, as that of line 2" in run.spec.warnings[-1]
