"""What all readers share: opening a file, within a limit, so that any fault in it is one line that names it."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TextIO, TypeVar

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import MAX_RANKS
from nccl_tuner_offline.units import GIB, MIB

MAX_LOG_BYTES = 4 * GIB
"""For files that are read as a stream."""
MAX_TABLE_BYTES = 64 * MIB
"""For files that are read whole."""

_LONGEST_LINE_CHARS = 2**20
_FIRST_CHARS = 2**16
_ARCHIVE_STARTS = ("PK\x03", "\x1f\ufffd")  # Zip, which includes .xlsx, and gzip, as they decode.
_MOST_NUL_SHARE = 0.25  # In UTF-16, every other byte of ASCII text is NUL.

Count = Annotated[int, Field(ge=1, le=MAX_RANKS)]
Schema = TypeVar("Schema", bound=BaseModel)


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    try:
        if path.stat().st_size > MAX_LOG_BYTES:
            raise InvalidInputError(f"over the limit of {MAX_LOG_BYTES // GIB} GiB")
        # Logs hold stray bytes, but only in text that is not needed.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            yield file
    except OSError as error:
        raise InvalidInputError(f"{path}: {error.strerror}") from None
    except (InvalidInputError, csv.Error) as error:
        raise InvalidInputError(f"{path}: {error}") from None


def first_lines(file: TextIO) -> str:
    """Enough of a file to tell its kind. The rest is still to be read."""
    start = file.read(_FIRST_CHARS) + file.readline(_LONGEST_LINE_CHARS)
    if start.count("\0") > _MOST_NUL_SHARE * len(start) or start.startswith(_ARCHIVE_STARTS):
        raise InvalidInputError("not UTF-8 text: unpack it, or save it as text or CSV in UTF-8")
    return start


def lines(file: TextIO) -> Iterator[str]:
    """Overlong lines come in pieces, so that memory is bounded."""
    return iter(partial(file.readline, _LONGEST_LINE_CHARS), "")


def whole(start: str, file: TextIO) -> str:
    """All of a file whose `start` has been read already."""
    text = start + file.read(MAX_TABLE_BYTES + 1)
    if len(text) > MAX_TABLE_BYTES:
        raise InvalidInputError(f"over the limit of {MAX_TABLE_BYTES // MIB} MiB for a table or a JSON file")
    return text


def json_lines(text: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Each line's number and value."""
    for number, line in enumerate(text, 1):
        if line.isspace():
            continue
        try:
            yield number, from_json(line)
        except ValueError as error:
            raise InvalidInputError(f"line {number}: not one JSON value on a line: {error}") from None


def validated(schema: type[Schema], content: object, where: str) -> Schema:
    """The message names the field but never its value, which could be a secret."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise InvalidInputError(f"{where}: {field}: {fault['msg']}") from None
