"""A call as `torch.compile` and autograd see it: opaque, and with no backward pass.

An operator takes neither a container nor a dispatcher, so a token and a name stand for them. There
is one for each set of tensors written, since Inductor fails on a written argument that is None.
Each returns the output and the LSE, which is empty unless it was asked for.
"""

from typing import Any

import torch
from torch import Tensor

from attn_inputs.attention.dispatcher import Dispatcher, Result, mla_pages
from attn_inputs.attention.settings import Arguments
from attn_inputs.container.inputs import PyAttentionInputs
from attn_inputs.container.tokens import TOKEN_TAGS, inputs_with
from attn_inputs.kernels.operators import register


def call_operator(name: str, inputs: PyAttentionInputs, call: Arguments) -> Result:
    q, k, v, cache, sinks, kv_scales, return_lse = call
    head = (name, inputs._token, return_lse, *_detached(q, k, v, sinks, kv_scales))
    if cache is None:
        results = _CACHELESS(*head)
    else:
        results = (_READ_ONLY if k is None else _CACHED)(*head, *cache)
    return _tied(results, return_lse, q, k, v, sinks)


def call_mla_operator(
    name: str,
    q: Tensor,
    kv_nope: Tensor | None,
    kv_pe: Tensor | None,
    inputs: PyAttentionInputs,
    kv_cache: Tensor,
    return_lse: bool,
) -> Result:
    results = _MLA(name, inputs._token, return_lse, *_detached(q, kv_nope, kv_pe), kv_cache)
    return _tied(results, return_lse, q, kv_nope, kv_pe)


def attention(
    name: str,
    token: Tensor,
    return_lse: bool,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    sinks: Tensor | None,
    kv_scales: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor,
) -> tuple[Tensor, Tensor]:
    return _run(name, token, Arguments(q, k, v, (k_cache, v_cache), sinks, kv_scales, return_lse))


def cacheless_attention(
    name: str,
    token: Tensor,
    return_lse: bool,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    sinks: Tensor | None,
    kv_scales: Tensor | None,
) -> tuple[Tensor, Tensor]:
    return _run(name, token, Arguments(q, k, v, None, sinks, kv_scales, return_lse))


def mla_attention(
    name: str,
    token: Tensor,
    return_lse: bool,
    q: Tensor,
    kv_nope: Tensor | None,
    kv_pe: Tensor | None,
    kv_cache: Tensor,
) -> tuple[Tensor, Tensor]:
    cache = mla_pages(kv_cache)
    return _run(name, token, Arguments(q, kv_nope, kv_pe, cache, None, None, return_lse))


def _run(name: str, token: Tensor, call: Arguments) -> tuple[Tensor, Tensor]:
    q, k, v, *rest = call
    result = Dispatcher.by_name[name].run(q, k, v, inputs_with(token), *rest)  # type: ignore[arg-type]
    return result if isinstance(result, tuple) else (result, q.new_empty(0, dtype=torch.float32))


def _results(name: str, token: Tensor, return_lse: bool, q: Tensor, *_: Any) -> tuple[Tensor, ...]:
    output = q.new_empty(*q.shape[:-1], Dispatcher.by_name[name].v_head_dim)
    return output, q.new_empty(q.shape[:-1] if return_lse else 0, dtype=torch.float32)


def attention_backward(gradient: Tensor) -> Tensor:
    """An operator too, so that it raises when a backward pass runs, and not when one is traced."""
    raise RuntimeError(
        "Attention has no autograd formula: call it under torch.no_grad() or inference_mode()"
    )


_CACHED = register(attention, _results, mutates=("k_cache", "v_cache"), tags=TOKEN_TAGS)
_READ_ONLY = register(attention, _results, tags=TOKEN_TAGS, name="read_only_attention")
_CACHELESS = register(cacheless_attention, _results, tags=TOKEN_TAGS)
_MLA = register(mla_attention, _results, mutates=("kv_cache",), tags=TOKEN_TAGS)
_BACKWARD = register(attention_backward, lambda gradient: gradient.new_empty(()))


def _detached(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.detach() for tensor in tensors]


def _tied(results: tuple[Tensor, Tensor], return_lse: bool, *given: Tensor | None) -> Result:
    output, lse = results
    sources = [tensor for tensor in given if tensor is not None and tensor.requires_grad]
    if sources and torch.is_grad_enabled():
        output, lse = (_NoBackward.apply(x, *sources) for x in results)  # type: ignore[no-untyped-call]
    return (output, lse) if return_lse else output


class _NoBackward(torch.autograd.Function):
    """Ties an output to its sources, so that a backward pass can't skip the layer in silence."""

    @staticmethod
    def forward(context: Any, output: Tensor, *sources: Tensor) -> Tensor:
        context.shapes = [source.shape for source in sources]
        return output.clone()  # an input that is returned as it is can't be written to

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        never = _BACKWARD(gradient)
        return None, *[never.expand(shape) for shape in context.shapes]
