"""Grid files as people write them, through the command that they type."""

import codecs
import json
import random
import sys
import textwrap

import pytest

from cs_scaling import InputError
from cs_scaling.store import Store
from cs_scaling.sweep.grid import load_grid, parse_settings
from cs_scaling.sweep.plan import expand, make_plan
from cs_scaling.sweep.plugins import make_runner
from tests.conftest import ROOT

GRID = """\
base:
  model: {hidden_size: 32, num_hidden_layers: 2, head_dim: 16}
  optimizer:
    eps_root: 0
    lr_scheduler: {kind: warmup_stable_decay, peak_value: 3e-4, warmup_steps: 50}
  seq_len: 64
  batch_size: 16
  tokens: 1024k
"""


@pytest.fixture
def plan(tmp_path):
    def make(text, *settings):
        path = tmp_path / "grid.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        grid = load_grid(path, parse_settings(settings))
        return make_plan(grid, make_runner(grid, Store(tmp_path / "runs"), dry_run=True), expand(grid))

    return make


def more(text):
    return GRID + textwrap.dedent(text)


def column(plan, name):
    return [run.info.columns[name] for run in plan.runs]


def ids(plan):
    return [run.info.run_id for run in plan.runs]


def test_numbers_are_numbers_and_names_are_text_in_files_and_in_settings(plan):
    made = plan(more("name: 12e45\nvariants: [{name: 1.10}, {name: 007, seed: 1}]"))
    assert (made.name, [run.variant for run in made.runs]) == ("12e45", ["1.10", "007"])
    assert column(made, "lr") == [3e-4, 3e-4]
    made = plan(GRID, "name=12e45", "optimizer.lr_scheduler.peak_value=1e-3")
    assert (made.name, column(made, "lr")) == ("12e45", [1e-3])


@pytest.mark.parametrize("spelling", ["2.048e9", "2_048_000_000", "2.048B", "2048M", "2048 m", "'2,048,000,000'"])
def test_a_count_can_be_spelt_in_many_ways(plan, spelling):
    assert column(plan(GRID, f"tokens={spelling}"), "tokens") == [2_048_000_000]


def test_an_id_follows_meaning_and_not_spelling_or_execution(plan):
    same = [
        ["tokens=null", "steps=1000"],
        ["tokens=1023001"],
        ["batch_size=null", "batch_tokens=1024"],
        ["model.num_key_value_heads=2", "model.intermediate_size=88", "model.base_hidden_size=8"],
        ["optimizer.kind=adamw", "optimizer.grad_clip_norm=1"],
        ["name=other", "execution.workers=7", "execution.micro_batch_size=2", "eval_tokens=100"],
    ]
    different = ["seed=1", "tokens=1025k", "model.dtype=bfloat16", "optimizer.beta2=0.9", "divergence.patience=3"]
    assert {ids(plan(GRID, *settings))[0] for settings in same} == set(ids(plan(GRID)))
    assert len({ids(plan(GRID, setting))[0] for setting in ["seed=0", *different]}) == 6


def test_variants_are_crossed_with_the_grid_and_with_each_other(plan):
    made = plan(more("""
        grid: {seed: [0, 1]}
        variants:
          size: [{name: small}, {name: wide, model.hidden_size: 64}]
          length: [{tokens: 512k}, {name: long}]
    """))  # fmt: skip
    names = ["small, tokens=512k", "small, long", "wide, tokens=512k", "wide, long"]
    assert [run.variant for run in made.runs] == [name for name in names for _ in range(2)]
    assert column(made, "seed") == [0, 1] * 4


def test_a_mapping_merges_into_its_own_kind_and_replaces_another_and_a_variant_has_its_own_grid(plan):
    made = plan(more("""
        grid: {optimizer.lr_scheduler.peak_value: [1e-3]}
        variants:
          - optimizer: {kind: adamw, beta2: 0.99}
          - optimizer: {kind: muon}
            grid: {optimizer.lr_scheduler.peak_value: [0.01, 0.02]}
    """))  # fmt: skip
    adamw, muon, _ = (run.config["optimizer"] for run in made.runs)
    assert (adamw["beta2"], adamw["eps_root"], adamw["lr_scheduler"]["warmup_steps"]) == (0.99, 0, 50)
    assert muon["lr_scheduler"]["kind"] == "warmup_cosine_decay"
    assert column(made, "lr") == [1e-3, 0.01, 0.02]


def test_a_setting_pins_an_axis_or_replaces_it_and_beats_a_variant(plan):
    text = more("grid: {seed: [0, 1]}\nvariants: [{model.hidden_size: 64}]")
    assert column(plan(text, "seed=5"), "seed") == [5]
    assert column(plan(text, "seed=[3, 4, 5]"), "seed") == [3, 4, 5]
    assert column(plan(GRID, "grid.seed=[7, 8]"), "seed") == [7, 8]
    assert plan(text, "base.model.hidden_size=16").runs[0].config["model"]["hidden_size"] == 16


def test_relative_paths_start_at_the_grid_file_unless_typed_where_they_exist(plan, tmp_path, monkeypatch):
    (tmp_path / "elsewhere" / "mine").mkdir(parents=True)
    (tmp_path / "elsewhere" / "mine" / "a.txt").write_text("words")
    monkeypatch.chdir(tmp_path / "elsewhere")
    text = GRID + "  data: {kind: text, path: books}"
    assert plan(text).runs[0].config["data"]["path"] == [str(tmp_path / "books")]
    assert plan(text, "data.path=mine").runs[0].config["data"]["path"] == [str(tmp_path / "elsewhere" / "mine")]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: f"# café\n{text}".encode("cp1252"),
        lambda text: text.replace("  ", "\xa0\xa0").replace(": ", ":\xa0"),
        lambda text: f"---\n{text}grid:\nvariants: []\n\n---\n",
        lambda text: text.replace("model: {", "model: {<<: &shared {head_dim: 8}, "),
    ],
    ids=["mark", "utf-16", "bare utf-16", "cp1252", "pasted", "empty parts", "merge key"],
)
def test_a_file_as_people_save_it_gives_the_clean_file_s_runs(plan, save):
    assert ids(plan(save(GRID))) == ids(plan(GRID))


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
BAD = {
    "misspelt key": (GRID.replace("seq_len", "seq_lne"), "grid.yaml:6: seq_lne: unknown key. Did you mean 'seq_len'?"),
    "misspelt deep key": (
        GRID.replace("peak_value", "peak_valu"),
        ":5: optimizer.lr_scheduler.peak_valu: unknown key. Did you mean 'peak_value'?",
    ),
    "misspelt axis": (more("grid:\n  modle.hidden_size: [32]"), ":10: modle: unknown key. Did you mean 'model'?"),
    "misspelt section": (more("gird: {}"), ":9: gird: unknown key. Did you mean 'grid'?"),
    "misspelt execution": (
        more("execution:\n  worker: 2"),
        ":10: execution.worker: unknown key. Did you mean 'workers'?",
    ),
    "misspelt kind": (GRID.replace("stable", "stabel"), "Did you mean 'warmup_stable_decay'?"),
    "misspelt task": (more("task: rolout"), ":9: unknown task 'rolout'. Did you mean 'rollout'?"),
    "misplaced key": (GRID + "  dtype: bfloat16", "Did you mean 'model.dtype'?"),
    "long warmup": (more("grid: {tokens: [1M, 20k]}"), "(in the run tokens=20k)"),
    "undivided batch": (more("execution: {devices_per_run: 6}"), "use a batch_size of 12 or 18, or 2 devices"),
    "half a step": (GRID.replace("1024k", "10.5"), ":8: tokens: expected a whole number"),
    "two lengths": (GRID + "  steps: 5", "tokens and steps each set the run's length"),
    "bad workers": (more("execution: {workers: many}"), "or 'auto'"),
    "repeated key": (GRID + "  seq_len: 8", ":9: the key 'seq_len' is already given on line 6"),
    "tab": (GRID.replace("  seq_len", "\tseq_len"), "not tabs"),
    "set twice": (more("grid: {seed: [0]}\nvariants: [{seed: 1}]"), ":10: seed is set by this variant and also"),
    "empty axis": (more("grid: {seed: []}"), ":9: grid.seed"),
    "decimal comma": (more("grid: {optimizer.weight_decay: [0,01, 0,1]}"), ":9: 0,01 would be two values"),
    "list in base": (GRID + "  seed: [0,1,2]", ":9: seed: should be a valid integer, found [0, 1, 2]. To try each"),
    "escaping name": (more("name: ../up"), "cannot name this sweep's folder"),
    "reserved name": (more("name: store"), "cannot name this sweep's folder"),
    "missing plug-in": (more("plugins: [absent.py]"), ":9: absent.py cannot be imported"),
    "missing data": (GRID + "  data: {kind: text, path: absent.txt}", "absent.txt: no such file"),
    "code": (more("name: !!python/object/apply:os.getcwd []"), "are not read"),
    "empty": ("", "a grid file is a mapping"),
    "deep": ("base: " + "[" * 100_000, "nested more than 32 deep"),
    "aliases": (BOMB, "values with aliases expanded"),
    "aliases of a long text": (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 10_000}]", "values with aliases expanded"),
    "deep path": (more(f"grid:\n  ? {'a.' * 5000}a\n  : [1]"), "nested more than 32 deep"),
    "endless number": (GRID.replace("1024k", "1" * 200_000 + "x"), "is not a number"),
    "self-reference": ("base: &a {model: *a}", "no &a stands before this alias"),
    "huge file": ("#" * 1_000_001, "larger than the limit of 1 MB"),
    "huge grid": (more("grid:\n" + "".join(f"  a{n}: {list(range(100))}\n" for n in range(9))), "the limit is 100,000"),
}


@pytest.mark.parametrize(("text", "message"), BAD.values(), ids=BAD)
def test_a_bad_grid_exits_with_2_and_says_why_before_anything_trains(cli, tmp_path, text, message):
    (tmp_path / "grid.yaml").write_text(text)
    status, out, error = cli("sweep", tmp_path / "grid.yaml", "--out", tmp_path / "runs")
    assert (status, out) == (2, "")
    assert message in error
    assert not (tmp_path / "runs" / "store").exists()


def test_a_plug_in_that_another_module_hides_is_refused(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "random.py").write_text("SEARCH = 'random'")
    with pytest.raises(InputError, match=r":9: random.py is hidden by another module named random.*Rename it"):
        plan(more("plugins: [random.py]"))


def test_an_empty_name_is_the_file_s(plan):
    assert plan(more("name:")).name == "grid"


def test_all_problems_are_listed_at_once_and_each_once(plan):
    text = more("grid:\n  seed: [0, 1, 2, -1]\n  model.hidden_size: [32, 40]\n  tokens: [1M, 2M]")
    with pytest.raises(InputError) as refusal:
        plan(text.replace("eps_root: 0", "beta1: 1"))
    heading, *problems = str(refusal.value).splitlines()
    assert heading == "the grid has 3 problems:"
    assert [problem.split(":")[1:3] for problem in problems] == [
        ["4", " optimizer.beta1"], ["11", " model"], ["10", " seed"]
    ]  # fmt: skip


def test_a_sweep_over_sizes_with_eps_root_on_is_warned_about(plan):
    text = more("grid: {model.hidden_size: [32, 64]}")
    assert not any("eps_root" in warning for warning in plan(text).warnings)
    assert any("eps_root" in warning for warning in plan(text, "optimizer.eps_root=1e-8").warnings)


def test_entries_that_mean_the_same_run_are_one_row_and_a_warning(plan):
    made = plan(more("grid: {tokens: [1024000, 1023999]}"))
    assert len(made.runs) == 1
    assert "mean the same run" in made.warnings[-1]


def test_a_mangled_grid_is_planned_or_refused_and_never_crashes(plan):
    clean = more("grid: {seed: [0, 1]}\nvariants:\n  - {name: a, model: {head_dim: 8}}\nexecution: {mesh: {data: 2}}\n")
    scraps = [*"{}[]:,&*!|>'\"#%@-?.\n\t 0\x00é", "null", "<<", "1e999", ".nan", "true", "-1", "kind", "[[", ": {"]
    chance, refused = random.Random(0), 0
    for _ in range(500):
        text = clean
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice(scraps) + text[at + chance.choice([0, 1, 2, 8]) :]
        try:
            plan(text)
        except InputError:
            refused += 1
    assert 0 < refused < 500


@pytest.mark.parametrize("grid", sorted((ROOT / "sweeps").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_grid_can_be_priced_without_its_data(cli, tmp_path, grid, own_models):
    status, out, error = cli("sweep", grid, "--dry-run", "--json", "--out", tmp_path / "runs")
    assert status == 0
    assert json.loads(out)["runs"] >= 1
    assert "eps_root" not in error
    assert not (tmp_path / "runs").exists()


def test_the_speedrun_s_grid_is_the_record_s_schedule(plan):
    record = json.loads((ROOT / "tests" / "reference" / "staged.json").read_text())[0]
    made = plan((ROOT / "sweeps" / "speedrun.yaml").read_text())
    assert (column(made, "steps"), column(made, "tokens")) == ([record["total_steps"]], [record["total_tokens"]])
