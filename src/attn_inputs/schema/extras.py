"""The engine's own fields: what describes one, and which values it can hold."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, PlainSerializer, WrapSerializer, model_validator

from attn_inputs.schema.model import Count, Frozen

if TYPE_CHECKING:
    import torch

_MAX_EXTRAS = 256
_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
)


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _parse_dtype(dtype: object) -> "torch.dtype":
    import torch

    if not isinstance(dtype, torch.dtype | str) or _dtype_name(dtype) not in _DTYPES:
        raise ValueError(f"must be torch's bool, or one of its integers or floats, not {dtype!r}")
    parsed: torch.dtype = getattr(torch, _dtype_name(dtype))
    return parsed


class Extra(Frozen):
    """A field of the engine's own, with one entry for each of a step's `"rows"` or `"tokens"`.

    An entry has `shape`. `padding` is what a graph sees past the real step, and what a step that
    leaves the field out has in every entry.
    """

    per: Literal["rows", "tokens"]
    if TYPE_CHECKING:
        dtype: torch.dtype

        def __init__(
            self,
            per: Literal["rows", "tokens"],
            dtype: torch.dtype,
            shape: Sequence[int] = (),
            padding: float = 0,
        ) -> None: ...

    else:
        dtype: Annotated[Any, AfterValidator(_parse_dtype), PlainSerializer(_dtype_name)]
    shape: tuple[Count, ...] = Field(default=(), max_length=7)
    padding: bool | int | float = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            self.padding_bits()
        except TypeError as error:
            raise ValueError(str(error)) from None
        return self

    def padding_bits(self) -> int:
        """The padding's bytes, as a signed integer."""
        import torch

        item = as_tensor(self.padding, self.dtype, "padding").reshape(1)
        return int(item.view(getattr(torch, f"int{8 * item.element_size()}")))


class ExtrasByName(Mapping[str, Extra]):
    """Can't be changed, so that a config stays frozen and hashable."""

    def __init__(self, extras: Mapping[str, Extra] | None = None) -> None:
        self._extras = dict(extras or {})
        if len(self._extras) > _MAX_EXTRAS:
            raise ValueError(f"a config takes at most {_MAX_EXTRAS} extras")
        for name in self._extras:
            if not name.isidentifier() or name.startswith("_") or name.endswith("_device"):
                raise ValueError(
                    f"{name!r} can't name an extra: it must be an identifier that neither starts"
                    " with _ nor ends with _device"
                )

    def __getitem__(self, name: str) -> Extra:
        return self._extras[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._extras)

    def __len__(self) -> int:
        return len(self._extras)

    def __hash__(self) -> int:
        return hash(frozenset(self._extras))

    def __repr__(self) -> str:
        return repr(self._extras)


Extras = Annotated[
    Mapping[str, Extra],
    AfterValidator(ExtrasByName),
    WrapSerializer(lambda extras, serialize: serialize(dict(extras))),
]


def as_tensor(values: Any, dtype: "torch.dtype", label: str) -> "torch.Tensor":
    """`values` on the host as `dtype`. Floats are rounded to it, and nothing else may change."""
    import torch

    if isinstance(values, torch.Tensor):
        if values.dtype == dtype:
            return torch.Tensor.contiguous(values.detach().resolve_neg())
        values = values.detach()
        values = (values.double() if values.is_floating_point() else values).numpy(force=True)
    array = _numbers(values, label)
    kinds = "iuf" if dtype.is_floating_point else "biu" if dtype == torch.bool else "iu"
    if array.size and array.dtype.kind not in kinds and not _holds_huge_integers(array):
        raise TypeError(f"{label} must hold {_dtype_name(dtype)} values, not {array.dtype}")

    if dtype.is_floating_point:
        highest, array = torch.finfo(dtype).max, array.astype(np.float64)
        has_infinity = dtype != torch.float8_e4m3fn
        outside = (np.abs(array) > highest) & (np.isfinite(array) | (not has_infinity))
    elif dtype == torch.bool:
        outside = (array != 0) & (array != 1)
    else:
        outside = (array < torch.iinfo(dtype).min) | (array > torch.iinfo(dtype).max)
    if np.any(outside):
        place = tuple(np.argwhere(outside)[0].tolist())
        index = str(list(place)) if place else ""
        raise ValueError(f"{label}{index} is {array[place]}, which {dtype} can't hold")
    plain = array if dtype.is_floating_point else array.astype(_dtype_name(dtype))
    tensor: torch.Tensor = torch.from_numpy(plain)
    return tensor.to(dtype).contiguous()


def _numbers(values: Any, label: str) -> "np.ndarray[Any, Any]":
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{label} has entries of different shapes") from None
    if array.dtype.kind == "f" and not isinstance(values, np.ndarray):
        exact = np.asarray(values, dtype=object)  # numpy makes floats of integers past int64
        return exact if _holds_huge_integers(exact) else array
    return array


def _holds_huge_integers(array: "np.ndarray[Any, Any]") -> bool:
    return array.dtype == object and all(type(value) is int for value in array.flat)
