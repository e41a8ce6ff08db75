"""The coordinate check: after a few steps, do activations and their changes keep their size as a model grows?

python -m experiments.coordinate_check
"""

import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from cs_scaling import ExecutionConfig
from cs_scaling.config.devices import Hardware
from cs_scaling.models.kernels import Kernels
from cs_scaling.models.options import ForwardOptions
from cs_scaling.runner import Job, Monitor, RunContext
from cs_scaling.tasks.language.runner import LanguageRunner
from cs_scaling.train.loop import read_inputs

BASE_WIDTH, BASE_DEPTH, STEPS = 64, 2, 4


def sizes(parameterization, width, depth, cache):
    """Root mean squares after four steps of the real trainer: of the residual stream, and of changes since step 0."""
    model = {"hidden_size": width, "num_hidden_layers": depth, "head_dim": 16, "parameterization": parameterization}
    config = {
        "model": model | {"base_hidden_size": BASE_WIDTH, "base_num_hidden_layers": BASE_DEPTH},
        "optimizer": {"eps_root": 0, "lr_scheduler": {"kind": "warmup_decay", "peak_value": 1e-3}},
        "seq_len": 32,
        "batch_size": 4,
        "steps": STEPS,
    }
    execution = ExecutionConfig(steps_per_call=STEPS, scan_layers=True, micro_batch_size=4)
    runner = LanguageRunner(RunContext(execution, Hardware("cpu", "CPU", 1, 1e10), cache))
    compiled, (run,) = runner.prepare([Job(config, cache, cache)], Monitor())
    inputs, state = read_inputs(compiled, [run], 0, np.arange(STEPS)), compiled.initial_state(0)

    @jax.jit
    def activations(params, tokens):
        bound = run.task.model.bind(params)
        options = ForwardOptions(kernels=Kernels(scan=True), spans=run.spec.phases[0].shape.spans)
        embedded = bound.embed(tokens)
        scores = run.config.model.logits(256, bound(tokens, options), params["head"])
        return embedded, bound.residual_stream(embedded, options)[0], scores

    tokens = inputs.micro_batches["tokens"][0, 0]
    before = jax.device_get(activations(state.params, tokens))
    state, _ = compiled.executable(0, 1, state, inputs)(state, inputs, np.int32(STEPS))
    after = jax.device_get(activations(state.params, tokens))
    names = ("embedding change", "stream change", "logit change")
    found = {"stream": after[1]} | {name: new - old for name, new, old in zip(names, after, before, strict=True)}
    return {name: float(np.sqrt(np.mean(x**2))) for name, x in found.items()}


def main():
    shapes = [(width, BASE_DEPTH) for width in (64, 128, 256, 512, 1024)] + [(BASE_WIDTH, n) for n in (8, 32)]
    with tempfile.TemporaryDirectory() as cache:
        cases = [(name, *shape) for name in ("standard", "completep") for shape in shapes]
        table = pd.DataFrame({case: sizes(*case, Path(cache)) for case in cases}).T
    print(table.rename_axis(["parameterization", "width", "depth"]).to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
