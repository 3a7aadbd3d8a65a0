"""The paged cache of DeepSeek's multi-head latent attention (MLA)."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from attn_inputs.ops import dispatch, mla_torch
from attn_inputs.ops.checks import check_dtype, check_same_device, check_shape
from attn_inputs.ops.mla_layout import ENTRY_SIZES, LATENT, ROPE

_VALUE_DTYPES = (torch.float16, torch.bfloat16)


def quant_of(kv_cache: Tensor) -> str:
    return "fp8_ds_mla" if kv_cache.dtype.itemsize == 1 else "none"


def check_cache(kv_cache: Tensor, quant: str) -> None:
    if quant not in ENTRY_SIZES:
        raise ValueError(f"quant must be {' or '.join(map(repr, ENTRY_SIZES))}, not {quant!r}")
    name, entry = f"kv_cache with quant={quant!r}", ENTRY_SIZES[quant]
    dtypes = _VALUE_DTYPES if quant == "none" else (torch.uint8, torch.float8_e4m3fn)
    check_dtype(name, kv_cache, *dtypes)
    check_shape(
        name,
        kv_cache,
        ("blocks", "block_size", entry),
        ("blocks", 1, "block_size", entry),
        ("blocks", "block_size", 1, entry),
    )
    if kv_cache.numel() == 0:
        raise ValueError(f"kv_cache has no slots: its shape is {list(kv_cache.shape)}")
    if kv_cache.stride(-1) != 1:
        raise ValueError(f"kv_cache's last stride must be 1, not {kv_cache.stride(-1)}")


def _check_cache(kv_cache: Tensor, slot_mapping: Tensor, quant: str) -> None:
    check_same_device(kv_cache=kv_cache, slot_mapping=slot_mapping)
    check_cache(kv_cache, quant)
    check_dtype("slot_mapping", slot_mapping, torch.int64, torch.int32)
    check_shape("slot_mapping", slot_mapping, ("tokens",))


def _check_write(
    kv_nope: Tensor, kv_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant: str
) -> None:
    _check_cache(kv_cache, slot_mapping, quant)
    check_same_device(kv_cache=kv_cache, kv_nope=kv_nope, kv_pe=kv_pe)
    dtypes = (kv_cache.dtype,) if quant == "none" else _VALUE_DTYPES
    tokens = slot_mapping.shape[0]
    for name, values, width in ("kv_nope", kv_nope, LATENT), ("kv_pe", kv_pe, ROPE):
        check_dtype(f"{name} for a {kv_cache.dtype} cache", values, *dtypes)
        check_shape(f"{name} for {tokens} slots", values, (tokens, width), (tokens, 1, width))


def _fake_write(
    kv_nope: Tensor,
    kv_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    scale: Tensor | None = None,
    quant: str = "fp8_ds_mla",
) -> None:
    _check_write(kv_nope, kv_pe, kv_cache, slot_mapping, quant)


def _plan_write(
    kv_nope: Tensor, kv_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant: str
) -> Callable[..., None]:
    if not dispatch.uses_triton(kv_cache):
        return functools.partial(mla_torch.write, quantized=quant != "none")
    from attn_inputs.ops import mla_triton

    return mla_triton.plan_write(kv_nope, kv_pe, kv_cache, slot_mapping, quant != "none")


WRITES = dispatch.Plans(_check_write, _plan_write)


@dispatch.operation(_fake_write, mutates=["kv_cache"])
def write_mla_cache(
    kv_nope: Tensor,
    kv_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    scale: Tensor | None = None,
    quant: str = "fp8_ds_mla",
) -> None:
    """Write each token's latent and RoPE values to its slot of `kv_cache`, in place.

    Args:
        kv_nope: T × 512 or T × 1 × 512, float16 or bfloat16, at any strides.
        kv_pe: T × 64 or T × 1 × 64, likewise.
        kv_cache: blocks × block_size × entry, with or without a head dimension of 1 on either
            side of block_size.
        slot_mapping: T slots, as in `inputs.slot_mapping_device`. One that is negative or past
            the cache's end writes nothing.
        scale: Unused, as in FastDeploy's `dsk_attn_write_cache`: neither format has an outside
            scale.
        quant: "fp8_ds_mla" for FlashMLA's 656-byte entry in a uint8 or float8 cache, or "none"
            for the 576 values as they are.
    """
    WRITES.run((kv_nope, kv_pe, kv_cache, slot_mapping), quant)


def _empty_values(kv_cache: Tensor, slot_mapping: Tensor, quant: str) -> tuple[Tensor, Tensor]:
    dtype = kv_cache.dtype if quant == "none" else torch.bfloat16
    tokens = slot_mapping.shape[0]
    kv_nope = kv_cache.new_empty((tokens, LATENT), dtype=dtype)
    return kv_nope, kv_nope.new_empty((tokens, ROPE))


def _fake_read(
    kv_cache: Tensor, slot_mapping: Tensor, quant: str = "fp8_ds_mla"
) -> tuple[Tensor, Tensor]:
    _check_cache(kv_cache, slot_mapping, quant)
    return _empty_values(kv_cache, slot_mapping, quant)


def _plan_read(
    kv_cache: Tensor, slot_mapping: Tensor, quant: str
) -> Callable[..., tuple[Tensor, Tensor]]:
    fill: Callable[..., None] = functools.partial(mla_torch.read, quantized=quant != "none")
    if dispatch.uses_triton(kv_cache):
        from attn_inputs.ops import mla_triton

        fill = mla_triton.plan_read(kv_cache, slot_mapping, quant != "none")

    def read(kv_cache: Tensor, slot_mapping: Tensor) -> tuple[Tensor, Tensor]:
        values = _empty_values(kv_cache, slot_mapping, quant)
        fill(*values, kv_cache, slot_mapping)
        return values

    return read


_READS = dispatch.Plans(_check_cache, _plan_read)


@dispatch.operation(_fake_read)
def read_mla_cache(
    kv_cache: Tensor, slot_mapping: Tensor, quant: str = "fp8_ds_mla"
) -> tuple[Tensor, Tensor]:
    """Give back `kv_nope` (T × 512) and `kv_pe` (T × 64) from T slots of `kv_cache`.

    The arguments are those of `write_mla_cache`. An fp8_ds_mla cache reads as bfloat16, which
    holds what that call stores exactly; an unquantised one reads in its own dtype. A slot that is
    negative or past the cache's end reads as zeros.
    """
    return _READS.run((kv_cache, slot_mapping), quant)
