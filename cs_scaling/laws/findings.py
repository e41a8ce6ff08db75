"""What a check of the audit gives: findings, or the reason that it cannot be made."""

from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True)
class Finding:
    """What a check found, what to do about it, and the rows concerned, counted from 1."""

    check: str
    message: str
    advice: str
    rows: tuple[int, ...] = ()


class CannotCheckError(Exception):
    """The table lacks what a check needs; the message says what."""


def row_numbers(rows: pd.DataFrame) -> tuple[int, ...]:
    return tuple(int(index) + 1 for index in rows.index)
