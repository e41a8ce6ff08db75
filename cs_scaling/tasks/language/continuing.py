"""A language run that starts from another's weights: whether they fit, and what it inherits with them."""

from collections.abc import Callable
from dataclasses import replace

from cs_scaling.config.base import digest
from cs_scaling.config.training import TrainingConfig
from cs_scaling.errors import InputError
from cs_scaling.runner import Columns
from cs_scaling.store.parents import Parent
from cs_scaling.train.task import Start, TaskSpec


def continued(
    config: TrainingConfig,
    spec: TaskSpec,
    parent: Parent,
    spec_of: Callable[[TrainingConfig], TaskSpec],
    tokenizer_of: Callable[[TrainingConfig], str | None],
) -> TaskSpec:
    """`spec`, which is that of a fresh run, for the run that goes on from `parent`.

    `spec_of` gives any config's under this run's vocabulary.
    """
    assert config.init_from
    given, theirs = config.init_from, _config_of(parent)
    their_spec, step = spec_of(theirs), theirs.total_optimizer_steps if parent.step is None else parent.step
    known = parent.info.inputs if parent.info else {}
    warnings = _check_tokenizer(parent, spec.inputs.get("tokenizer"), known.get("tokenizer") or tokenizer_of(theirs))
    _check_shapes(parent, config, spec, theirs, their_spec)
    if step > theirs.total_optimizer_steps:
        raise ValueError(f"init_from.step is {step:,}, and {parent.id} has {theirs.total_optimizer_steps:,} steps")
    if given.keeps_optimizer and _moments(config, spec) != _moments(theirs, their_spec):
        raise ValueError(
            f"init_from: the moments of {parent.id}'s {theirs.optimizer.kind} do not fit this run's optimizer. "
            "Use the same kind and groups, or set init_from.optimizer: fresh"
        )

    def inherited(total: str, own: str) -> float:
        """What the parent had from its own ancestors."""
        columns = {"flops": parent.info.flops, **parent.info.columns} if parent.info else {}
        return float(columns[total] or 0) - float(columns[own] or 0) if total in columns else 0.0

    taken = [(min(max(step - phase.start, 0), phase.stop - phase.start), phase) for phase in their_spec.phases]
    tokens, flops = (sum(n * getattr(phase, name) for n, phase in taken) for name in ("step_tokens", "step_flops"))
    began = int(parent.info.columns.get("data_position") or 0) if parent.info else 0
    position = (began + round(tokens)) * (given.data_position == "keep") + given.skip_tokens
    position = -(-position // config.row_tokens) * config.row_tokens
    columns: Columns = {
        "parent": parent.id,
        "parent_step": step,
        "data_position": position,
        "tokens_total": round(inherited("tokens_total", "tokens") + tokens + config.total_tokens),
        "flops_total": inherited("flops_total", "flops") + flops + spec.flops,
    }
    return replace(
        spec,
        meaning=digest(spec.meaning, parent.id, parent.step, given.keeps_optimizer, position),
        columns=spec.columns | columns,
        warnings=(*spec.warnings, *warnings),
        start=Start(parent, given.keeps_optimizer),
        first_token=position,
    )


def _config_of(parent: Parent) -> TrainingConfig:
    try:
        return TrainingConfig.model_validate(parent.config).replace(init_from=None)
    except ValueError:
        cure = "If it is a language model, name its plugins in this grid file too"
        raise InputError(
            f"init_from: the config of {parent.id}, of the task {parent.task}, cannot be read. {cure}"
        ) from None


def _check_tokenizer(parent: Parent, ours: str | None, theirs: str | None) -> list[str]:
    if ours and theirs and ours != theirs:
        raise ValueError(
            f"init_from: {parent.id} was trained with another tokenizer. A BPE differs with the text that it is "
            "trained on; `cs-scaling export` writes the parent's tokenizer.json, which data.tokenizer can name"
        )
    return [f"The tokenizer of {parent.id} is not known, since its data is gone. Check that this run has the same."] * (
        not theirs
    )


def _check_shapes(
    parent: Parent, config: TrainingConfig, spec: TaskSpec, theirs: TrainingConfig, their_spec: TaskSpec
) -> None:
    def shapes(run: TrainingConfig, its_spec: TaskSpec) -> dict[str, object]:
        named = {name: getattr(run.model, name) for name in ("kind", "hidden_size", "num_hidden_layers")}
        sizes = {"heads and head size": run.model.attention_sizes, "number of weights": its_spec.weights}
        return named | sizes | {"parameters": sorted(its_spec.infos)}

    for (name, ours), other in zip(shapes(config, spec).items(), shapes(theirs, their_spec).values(), strict=True):
        if ours != other:
            raise ValueError(f"init_from: the model's {name} must be {parent.id}'s, which is {other}, and not {ours}")
    if spec.copies:
        raise ValueError("init_from: a continued run cannot tie its embedding again; remove stages.untie_stage")


def _moments(config: TrainingConfig, spec: TaskSpec) -> object:
    optimizer = config.optimizer
    return optimizer.kind, optimizer.destinations(spec.infos), optimizer.state_arrays(spec.infos)
