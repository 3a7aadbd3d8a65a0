"""`check_backend` passes a right backend, and catches each classic fault."""

from dataclasses import replace

import pytest
import torch

from attn_inputs.backends import UnsupportedError
from attn_inputs.backends.sdpa import SdpaBackend
from attn_inputs.testing import CASES, check_backend
from examples.custom_backend import RowByRow


def with_spec(change):
    class Faulty(SdpaBackend):
        def __init__(self, spec):
            super().__init__(replace(spec, **change(spec)))

    return Faulty


def with_output(change):
    class Faulty(SdpaBackend):
        def attend(self, q, k, v, inputs, cache):
            return change(super().attend(q, k, v, inputs, cache), inputs, cache)

    return Faulty


def with_option(name, change):
    class Faulty(SdpaBackend):
        def attend(self, *arguments, **options):
            return super().attend(*arguments, **options | {name: change(options[name])})

    return Faulty


def with_lse(change):
    return with_output(lambda result, *_: (result[0], change(result[1])))


def reads_unseen_slots(output, inputs, cache):
    return output + 0 * cache[1][inputs.kv_cache_kernel_block_id_device[:, 0]].sum()


def leaves_padding(output, inputs, cache):
    return output + (inputs.batch_id_per_token_device < 0)[:, None, None]


def writes_the_last_slot(output, inputs, cache):
    cache[0][-1, -1] = 0
    return output


@pytest.mark.parametrize(
    ("backend", "name", "message"),
    [
        (with_spec(lambda spec: {"window": None}), "window 16", "dense reference"),
        (with_spec(lambda spec: {"window": spec.window + 1}), "window 32", "dense reference"),
        (with_spec(lambda spec: {"causal": False}), "cacheless", "dense reference"),
        (with_spec(lambda spec: {"softcap": None}), "soft cap", "dense reference"),
        (with_spec(lambda spec: {"scale": 0.125}), "scale", "dense reference"),
        (with_output(reads_unseen_slots), "decode", "dense reference"),
        (with_output(leaves_padding), "decode, replayed", "padding is not zero"),
        (with_output(writes_the_last_slot), "decode", "new tokens and nothing else"),
        (with_output(lambda output, *_: output.double()), "decode", "contiguous torch.float"),
        (with_option("sinks", lambda sinks: None), "sinks", "output differs"),
        (with_option("kv_scales", lambda scales: scales.flip(0)), "fp8 cache", "output differs"),
        (with_lse(lambda lse: lse * 1.4427), "LSE", "LSE differs"),
        (with_lse(lambda lse: lse.nan_to_num(neginf=0)), "LSE, replayed", "LSE is not −inf"),
        (with_output(lambda result, *_: result[0]), "LSE", "must return the LSE"),
    ],
)
def test_faults_are_caught(device, backend, name, message):
    with pytest.raises(AssertionError, match=message) as caught:
        check_backend(backend, device=device, cases={name: CASES[name]})
    assert caught.value.__notes__ == [f"in the case {name!r}"]


@pytest.mark.gpu
def test_a_hidden_sync_is_caught():
    syncs = with_output(lambda output, inputs, _: output[: inputs.cu_seqlens_device[-1].item()])
    with pytest.raises(AssertionError, match="synchronized"):
        check_backend(syncs, device="cuda", cases={"mixed": CASES["mixed"]})


def test_refusing_everything_is_no_pass():
    class Idle(SdpaBackend):
        def __init__(self, spec):
            raise UnsupportedError("not today")

    with pytest.raises(AssertionError, match=r"passed no case.*not today"):
        check_backend(Idle, device="cpu", cases={"mixed": CASES["mixed"]})


def test_the_example_backend_passes(device):
    report = check_backend(RowByRow, device=device, dtype=torch.float32)
    assert {"prefill", "decode", "mixed", "MLA", "strided"} <= set(report.passed)
    assert "window" in report.refused["window 16"]
    assert "declares no sinks" in report.refused["sinks"]
    assert "graph" in report.refused["decode, replayed"]


@pytest.mark.parametrize("name", ["MLA", "cacheless prefixes"])
def test_any_case_can_be_strided(name):
    cases = {name: replace(CASES[name], strided=True)}
    assert check_backend("sdpa", device="cpu", cases=cases).passed == [name]
