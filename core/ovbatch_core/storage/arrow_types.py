"""The Arrow types in which dataclasses are stored, derived from their annotations.

Stored files outlive the classes. So a new field needs a default, which older files take, and no field changes its type.
"""

from dataclasses import is_dataclass
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import pyarrow as pa

from ovbatch_core.domain.results import Alternative

_SCALARS = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string(), bytes: pa.binary()}
_NARROWER: dict[tuple[Any, str], pa.DataType] = {(Alternative, "id"): pa.int32()}


def arrow_type(hint: Any) -> pa.DataType:
    """Of a scalar, a Literal, a dataclass, or an optional or a tuple of one such type."""
    if hint in _SCALARS:
        return _SCALARS[hint]
    if get_origin(hint) is Literal:
        return _SCALARS[type(get_args(hint)[0])]
    if is_dataclass(hint):
        fields = get_type_hints(hint).items()
        return pa.struct({name: _NARROWER.get((hint, name), arrow_type(field)) for name, field in fields})
    (inner,) = set(get_args(hint)) - {NoneType, ...}
    return pa.list_(arrow_type(inner)) if get_origin(hint) is tuple else arrow_type(inner)
