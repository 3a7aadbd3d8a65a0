"""Writing a step's keys and values to a paged cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from attn_inputs.kernels.dtypes import FP8_MAX, float8_as_bytes
from attn_inputs.ops import dispatch
from attn_inputs.ops.checks import check_dtype, check_kv_scales, check_same_device, check_shape
from attn_inputs.ops.slots import write_slots

_QUANTISABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _check(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    kv_scales: Tensor | None = None,
) -> None:
    check_same_device(k=k, v=v, k_cache=k_cache, v_cache=v_cache, slot_mapping=slot_mapping)
    check_dtype("slot_mapping", slot_mapping, torch.int64, torch.int32)
    check_shape("slot_mapping", slot_mapping, ("tokens",))
    check_shape("k_cache", k_cache, ("pages", "page_size", "kv_heads", "dim"))
    check_shape("v_cache", v_cache, (*k_cache.shape[:3], "dim"))
    if kv_scales is not None:
        check_kv_scales(kv_scales, k_cache, v_cache)
    for name, new, stored in ("k", k, k_cache), ("v", v, v_cache):
        if kv_scales is None and stored.dtype == torch.float8_e4m3fn:
            check_dtype(f"with no kv_scales, {name}", new, stored.dtype)
        check_dtype(name, new, *([stored.dtype] if kv_scales is None else _QUANTISABLE))
        check_shape(name, new, (*slot_mapping.shape, *stored.shape[2:]))


def _plan(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    kv_scales: Tensor | None = None,
) -> Callable[..., None]:
    if not (k.numel() and k_cache.numel()):
        return lambda *_: None
    if not dispatch.uses_triton(k_cache):
        return _write_with_torch
    from attn_inputs.ops.kv_cache_kernel import plan_write

    return plan_write(k, v, k_cache, v_cache, slot_mapping, kv_scales)


WRITES = dispatch.Plans(_check, _plan)


@dispatch.operation(_check, mutates=["k_cache", "v_cache"])
def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    kv_scales: Tensor | None = None,
) -> None:
    """Store token t's key and value at page `slot // page_size`, entry `slot % page_size`.

    `k` and `v` are tokens × kv_heads × dim and the caches pages × page_size × kv_heads × dim, all
    at any strides. `slot_mapping` has an integer for each token, on the same device. A slot that
    is negative or past the cache's end writes nothing. The call never syncs.

    With `kv_scales`, two positive float32 on that device, the caches are float8_e4m3fn. They store
    k / kv_scales[0] and v / kv_scales[1], clamped to ±448.
    """
    tensors = (k, v, k_cache, v_cache, slot_mapping)
    WRITES.run(tensors if kv_scales is None else (*tensors, kv_scales))


@dispatch.torch_form
def _write_with_torch(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    kv_scales: Tensor | None = None,
) -> None:
    if kv_scales is not None:
        # Without the clamp, some releases of torch cast a large value to NaN.
        k, v = (
            (x.float() / scale).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
            for x, scale in zip((k, v), kv_scales.unbind(), strict=True)
        )
    k, v, k_cache, v_cache = map(float8_as_bytes, (k, v, k_cache, v_cache))
    write_slots(slot_mapping, (k, k_cache), (v, v_cache))
