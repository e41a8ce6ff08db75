"""What a run takes of each source of its mixture."""

from cs_scaling.config.data import DataSource, Mixture
from cs_scaling.data.corpus import CorpusFacts
from cs_scaling.data.order import rows_dealt, shares_of
from cs_scaling.data.sources import sources_of
from cs_scaling.runner import Columns


def mixture_columns(data: DataSource, facts: CorpusFacts, rows: int, seq_len: int) -> tuple[Columns, list[str]]:
    """Each source's weight, the tokens that it really gives, and those that it has; and warnings."""
    if not isinstance(data, Mixture):
        return {}, []
    sources = sources_of(data)
    used = [source for source in sources if source.weight]
    dealt = rows_dealt(rows, shares_of([source.weight for source in used]))
    given = {source.name: count * seq_len for source, count in zip(used, dealt, strict=True)}
    columns: Columns = {f"weight.{source.name}": source.weight for source in sources}
    columns |= {f"tokens.{source.name}": given.get(source.name, 0) for source in sources}
    columns |= {f"unique_tokens.{name}": size for name, size in zip(data.names, facts.source_tokens, strict=False)}
    return columns, [
        f"The source {name!r} has so small a weight that a run draws no row from it. Raise it, or set it to 0."
        for name, tokens in given.items()
        if not tokens
    ]
