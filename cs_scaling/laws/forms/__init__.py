"""The kinds of law. A new one is a subclass of `Form` or `Formula`, and an entry in FORMS."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.laws.forms.base import Form
from cs_scaling.laws.forms.curves import Broken, Downstream, Power
from cs_scaling.laws.forms.custom import Custom
from cs_scaling.laws.forms.experts import JointExperts, Routed
from cs_scaling.laws.forms.frontiers import Envelope, IsoFlop
from cs_scaling.laws.forms.hyperparameters import Hyperparameters
from cs_scaling.laws.forms.multi_power import MultiPower
from cs_scaling.laws.forms.repetition import DataConstrained
from cs_scaling.laws.forms.surfaces import Chinchilla, Coupled, Kaplan, Overtraining

FORMS: dict[str, type[Form]] = {
    form.name: form
    for form in (
        Chinchilla, Overtraining, Kaplan, Coupled, Power, Broken, IsoFlop, Envelope, DataConstrained, Hyperparameters,
        MultiPower, Downstream, Routed, JointExperts,
    )
}  # fmt: skip


def make_form(law: str | Callable[..., Any], options: Mapping[str, Any]) -> Form:
    """The form with this name, or for this function."""
    if not callable(law) and law not in FORMS:
        raise InputError(f"There is no law {law!r}. {did_you_mean(law, FORMS)}")
    kind = Custom if callable(law) else FORMS[law]
    known = [field.name for field in dataclasses.fields(kind) if field.name != "function"]
    if unknown := sorted(options.keys() - set(known)):
        name = getattr(law, "__name__", law)
        raise InputError(f"The {name} law has no option {unknown[0]!r}. Its options: {', '.join(known) or 'none'}.")
    return Custom(function=law, **options) if callable(law) else kind(**options)
