"""The types of arrays, and how a policy's are saved."""

from array import array
from collections.abc import Callable, MutableSequence
from functools import partial
from operator import methodcaller
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import GetPydanticSchema
from pydantic_core import core_schema

Array = NDArray[np.float64]
Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]


def _saved_as_list(make: Callable[[list[Any]], object]) -> GetPydanticSchema:
    saved = core_schema.plain_serializer_function_ser_schema(methodcaller("tolist"))
    return GetPydanticSchema(lambda *_: core_schema.no_info_plain_validator_function(make, serialization=saved))


Stored = Annotated[Array, _saved_as_list(partial(np.array, dtype=float))]
Floats = Annotated[MutableSequence[float], _saved_as_list(partial(array, "d"))]
"""A quarter of the size of a list of floats, and quicker to index than a numpy array."""
