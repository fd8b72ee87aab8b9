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

MAX_LOG_BYTES = 4 * 2**30  # For files that are read as a stream,
MAX_TABLE_BYTES = 64 * 2**20  # and for those that are read whole.
_LONGEST_LINE = 2**20

Count = Annotated[int, Field(ge=1, le=MAX_RANKS)]
Model = TypeVar("Model", bound=BaseModel)


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    try:
        if path.stat().st_size > MAX_LOG_BYTES:
            raise InvalidInputError(f"over the limit of {MAX_LOG_BYTES // 2**30} GiB")
        # Logs hold stray bytes, but only in text that is not needed.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            yield file
    except OSError as error:
        raise InvalidInputError(f"{path}: {error.strerror}") from None
    except (InvalidInputError, csv.Error) as error:
        raise InvalidInputError(f"{path}: {error}") from None


def lines(file: TextIO) -> Iterator[str]:
    """Overlong lines come in pieces, so that memory is bounded."""
    return iter(partial(file.readline, _LONGEST_LINE), "")


def whole(start: str, file: TextIO) -> str:
    text = start + file.read(MAX_TABLE_BYTES + 1)
    if len(text) > MAX_TABLE_BYTES:
        raise InvalidInputError(f"over the limit of {MAX_TABLE_BYTES // 2**20} MiB for a table or a JSON file")
    return text


def first_lines(file: TextIO) -> str:
    """Enough of a file to tell its kind. The rest is still to be read."""
    start = file.read(2**16) + file.readline(_LONGEST_LINE)
    if start.count("\0") > len(start) / 4 or start.startswith(("PK\x03", "\x1f\ufffd")):
        raise InvalidInputError("not UTF-8 text: unpack it, or save it as text or CSV in UTF-8")
    return start


def json_lines(text: Iterable[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text, 1):
        if not line.isspace():
            try:
                yield number, from_json(line)
            except ValueError as error:
                raise InvalidInputError(f"line {number}: not one JSON value on a line: {error}") from None


def validated(model: type[Model], content: object, where: str) -> Model:
    """The message names the field but never its value, which could be a secret."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidInputError(f"{where}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
