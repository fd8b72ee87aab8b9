"""Numbers in a table's cells, as spreadsheets write them in any country."""

import math
import re
from collections.abc import Mapping, Sequence

from nccl_tuner.errors import InvalidInputError

_LARGEST_DECIMAL = 1e12

_WHOLE = re.compile(r"(?P<digits>[0-9]{1,20}|[1-9][0-9]{0,2}(?:[,.\s'][0-9]{3}){1,5})(?:[.,]00?)?")
_NOT_A_DIGIT = re.compile(r"\D")
_THOUSANDS_BY_COMMAS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_GROUPING = {mark: re.compile(rf"(?<=\d)[{mark}\s'](?=\d{{3}}(?!\d))") for mark in ",."}
"""By the mark for thousands. A space or an apostrophe may stand in for it."""


def has_decimal_commas(times: Sequence[str]) -> bool:
    """Whether a comma in a time is a decimal mark. `1,234` alone cannot tell, but its neighbours can."""
    with_commas = [time for time in times if "," in time]
    if not all(map(_THOUSANDS_BY_COMMAS.fullmatch, with_commas)):
        return True
    if with_commas and not any("." in time for time in times):
        raise InvalidInputError(
            f"the time {with_commas[0]!r} may hold a decimal comma or thousands: write it without commas"
        )
    return False


def whole_number(cells: Mapping[str, str], column: str, least: int, most: int) -> int:
    """Takes `1048576`, `1,048,576` and `1048576.0`. A spreadsheet's `1.05E+06` has lost digits, and is refused."""
    text = cells[column]
    match = _WHOLE.fullmatch(text)
    if match:
        value = int(_NOT_A_DIGIT.sub("", match["digits"]))
        if least <= value <= most:
            return value
    raise InvalidInputError(f"{column} must be a whole number from {least} to {most}, not {text[:40]!r}")


def decimal_number(cells: Mapping[str, str], column: str, least: float, decimal_comma: bool) -> float:
    text = cells[column]
    value = _parse_decimal(text, decimal_comma)
    if not least <= value <= _LARGEST_DECIMAL:
        hint = ", with a decimal comma like the other rows" if decimal_comma else ""
        raise InvalidInputError(f"{column} must be a number from {least:g} to 1e12{hint}, not {text[:40]!r}")
    return value


def _parse_decimal(text: str, decimal_comma: bool) -> float:
    """NaN for what is not a number."""
    thousands_mark = "." if decimal_comma else ","
    ungrouped = _GROUPING[thousands_mark].sub("", text)
    if thousands_mark in ungrouped:
        return math.nan
    try:
        return float(ungrouped.replace(",", "."))
    except ValueError:
        return math.nan
