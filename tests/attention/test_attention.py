import copy
import pickle

import pytest
import torch

from attn_inputs import (
    Attention,
    BatchConfig,
    CacheGroup,
    ExpiredInputsError,
    GraphRunner,
    InputsBuilder,
    PyAttentionInputs,
)
from attn_inputs.backends import UnsupportedError, load_backend
from attn_inputs.testing import dense_attention


def make_builder(device="cpu", **group):
    groups = [CacheGroup(block_size=4, num_blocks=8, **group)]
    return InputsBuilder(
        BatchConfig(max_batch_size=4, max_tokens=16, max_seq_len=16, groups=groups, device=device)
    )


def make_call(device="cpu", **group):
    """Five tokens in two rows, for `Attention(4, 2, 8)`."""
    torch.manual_seed(0)
    return {
        "q": torch.randn(5, 4, 8, device=device),
        "k": torch.randn(5, 2, 8, device=device),
        "v": torch.randn(5, 2, 8, device=device),
        "inputs": make_builder(device, **group).prefill([3, 2], block_ids=[[7], [2]]),
        "cache": tuple(torch.zeros(8, 4, 2, 8, device=device) for _ in range(2)),
    }


def assert_matches_reference(output, call):
    expected = dense_attention(call["q"], call["k"], call["v"], [3, 2])
    torch.testing.assert_close(output.cpu(), expected.float())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_kv_heads": 3}, r"num_heads \(4\) must be a multiple of num_kv_heads \(3\)"),
        ({"head_dim": 0}, "head_dim"),
        ({"window": 0}, "window"),
        ({"window": -1}, "window"),
        ({"softcap": 0}, "softcap"),
        ({"scale": float("nan")}, "scale"),
        ({"group": -1}, "group"),
        ({"backend": "flash"}, "auto, sdpa, triton, flashinfer, varlen"),
        ({"backend": dict}, "attend"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Attention(**{"num_heads": 4, "num_kv_heads": 2, "head_dim": 8, **settings})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(5, 32)}, r"q must have shape \[tokens, 4, 8\], not \[5, 32\]"),
        ({"q": torch.ones(5, 4, 8).long()}, "floating-point"),
        ({"q": torch.ones(4, 4, 8)}, "q has 4 tokens, but total_tokens is 5"),
        ({"k": torch.ones(5, 4, 8)}, r"k must have shape \[tokens, 2, 8\]"),
        ({"v": torch.ones(6, 2, 8)}, "k has 5 tokens, but v has 6"),
        ({"k": torch.ones(6, 2, 8), "v": torch.ones(6, 2, 8)}, "the step's 5 new tokens, not 6"),
        ({"v": torch.ones(5, 2, 8).half()}, "v is torch.float16, but q is torch.float32"),
        ({"cache": torch.zeros(2, 7, 4, 2, 8)}, "has 7 kernel blocks, but group 0 addresses 8"),
        ({"cache": torch.zeros(2, 16, 2, 2, 8)}, "hold 2 tokens, .* kernel_block_size=4"),
        ({"cache": torch.zeros(2, 8, 2, 4, 8)}, r"k_cache must have shape \[kernel blocks, "),
        ({"cache": torch.zeros(3, 8, 4, 2, 8)}, "it has 3 items"),
        ({"cache": (torch.zeros(8, 4, 2, 8), torch.zeros(9, 4, 2, 8))}, r"v_cache .* \[8, 4, "),
    ],
)
def test_bad_tensors_are_refused_and_nothing_is_written(change, message):
    attention = Attention(4, 2, 8)
    good = make_call()
    attention(**good)  # so that no check may be skipped as already made
    call = {**make_call(), "inputs": good["inputs"], **change}
    with pytest.raises(ValueError, match=message):
        attention(**call)
    assert not any(tensor.any() for tensor in call["cache"])


@pytest.mark.parametrize("name", ["q", "v", "inputs"])
def test_an_argument_of_the_wrong_type_is_named(name):
    with pytest.raises(TypeError, match=f"{name} must be a .*, not list"):
        Attention(4, 2, 8)(**{**make_call(), name: []})


@pytest.mark.parametrize("window", [None, 7])
def test_a_window_wider_than_the_groups_is_refused(window):
    attention = Attention(4, 2, 8, window=window)
    attention(**make_call())
    with pytest.raises(ValueError, match="wider than that of cache group 0, which keeps 6"):
        attention(**make_call(window=6))


def test_a_group_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="group 1, but the config has 1"):
        Attention(4, 2, 8, group=1)(**make_call())


@pytest.mark.parametrize("replayed", [False, True])
def test_a_prefix_is_never_dropped_for_want_of_a_cache(device, replayed):
    builder, attention = make_builder(device), Attention(2, 2, 8)

    def forward(inputs, x):
        return attention(x, x, x, inputs)

    run = GraphRunner(builder, forward, [2], [4]).run if replayed else forward
    x = torch.randn(3, 2, 8, device=device)
    run(builder.prefill([3], block_ids=[[1]]), x=x)
    with pytest.raises(ValueError, match="must hold all 7 keys"):
        run(builder.prefill([3], [4], block_ids=[[1, 2]]), x=x)


def test_expired_inputs_are_refused():
    builder = make_builder()
    call = {**make_call(), "inputs": builder.prefill([3, 2], block_ids=[[7], [2]])}
    builder.decode([0], block_ids=[[1]])
    with pytest.raises(ExpiredInputsError):
        Attention(4, 2, 8)(**call)


def hand_filled(device):
    return PyAttentionInputs(
        device,
        cu_seqlens=torch.tensor([0, 3, 5], dtype=torch.int32),
        kv_lengths=torch.tensor([3, 2], dtype=torch.int32),
        slot_mapping=torch.tensor([28, 29, 30, 8, 9]),
        kv_cache_kernel_block_id=torch.tensor([[7], [2]], dtype=torch.int32),
        batch_size=2,
        total_tokens=5,
        max_seqlen=3,
        max_kv_seqlen=3,
    )


def test_a_hand_filled_container_works_with_or_without_an_upload(device):
    call = {**make_call(device), "inputs": hand_filled(device)}
    attention = Attention(4, 2, 8)
    assert_matches_reference(attention(**call), call)
    call["inputs"].upload()
    assert_matches_reference(attention(**call), call)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("max_kv_seqlen", 2, "max_kv_seqlen is 2, but the rows' lengths make it 3"),
        ("kv_lengths", [3, 1], "row 1 has 2 query tokens, but only 1 keys"),
        ("kv_lengths", [3, -2], "kv_lengths must not be negative"),
        ("kv_lengths", [3], "are for 2 rows, the keys' for 1"),
        ("cu_seqlens", [1, 3, 5], "cu_seqlens must start at 0 and never fall"),
        ("cu_seqlens", [0, 3, 4], "total_tokens is 5, but the rows' lengths make it 4"),
        ("batch_size", 3, "has length 3, but batch_size=3 needs 4"),
        ("slot_mapping", torch.tensor([28, 29, 32, 8, 9]), "holds 32, but the cache has 32 slots"),
        ("kv_cache_kernel_block_id", [[7], [8]], "holds 8, but the cache has 8 kernel blocks"),
        ("kv_cache_kernel_block_id_device", [[], []], "3 keys, but .* room for 0 blocks of 4"),
    ],
)
def test_hand_filled_fields_must_agree_before_anything_is_written(field, value, message):
    call = {**make_call(), "inputs": hand_filled("cpu")}
    call["inputs"].upload()
    setattr(call["inputs"], field, torch.tensor(value).int() if isinstance(value, list) else value)
    with pytest.raises(ValueError, match=message):
        Attention(4, 2, 8)(**call)
    assert not any(tensor.any() for tensor in call["cache"])


def lengths_only(device="cpu", **fields):
    return PyAttentionInputs(device, **{k: torch.tensor(v).int() for k, v in fields.items()})


@pytest.mark.parametrize("queries", [{"input_lengths": [3, 2]}, {"cu_seqlens": [0, 3, 5]}], ids=str)
@pytest.mark.parametrize(
    "keys",
    [{}, {"prefix_lengths": [0, 4]}, {"kv_lengths": [3, 6]}, {"cu_kv_seqlens": [0, 3, 9]}],
    ids=str,
)
def test_what_follows_from_hand_filled_lengths_is_derived(device, queries, keys):
    inputs, prefixes = lengths_only(device, **queries, **keys), [0, 4 if keys else 0]
    q = make_call(device)["q"]
    k, v = torch.randn(2, 5 + sum(prefixes), 2, 8, device=device)
    output = Attention(4, 2, 8, backend="sdpa")(q, k, v, inputs)
    expected = dense_attention(q, k, v, [3, 2], prefixes).float()
    torch.testing.assert_close(output.cpu(), expected, atol=1e-4, rtol=1e-4)
    assert (inputs.total_tokens, inputs.cu_seqlens_device) == (0, None)


def test_with_a_cache_the_prefixes_are_stated_not_assumed():
    call = {**make_call(), "inputs": lengths_only(input_lengths=[3, 2])}
    inputs, complete = call["inputs"], hand_filled("cpu")
    inputs.slot_mapping_device = complete.slot_mapping
    inputs.kv_cache_kernel_block_id_device = complete.kv_cache_kernel_block_id
    with pytest.raises(ValueError, match="or prefix_lengths"):
        Attention(4, 2, 8)(**call)
    inputs.prefix_lengths = torch.zeros(2, dtype=torch.int32)
    assert_matches_reference(Attention(4, 2, 8)(**call), call)


def test_packed_keys_must_agree_with_kv_lengths():
    inputs = lengths_only(cu_seqlens=[0, 3, 5], kv_lengths=[3, 2], cu_kv_seqlens=[0, 2, 5])
    with pytest.raises(ValueError, match=r"cu_kv_seqlens\[1\] is 2, .* make it 3"):
        Attention(4, 2, 8)(**make_call() | {"inputs": inputs, "cache": None})


def test_one_tensor_cannot_be_both_caches():
    cache = torch.zeros(8, 4, 2, 8).expand(2, -1, -1, -1, -1).unbind()
    with pytest.raises(ValueError, match="k_cache and v_cache are one tensor"):
        Attention(4, 2, 8)(**make_call() | {"cache": cache})
    assert not cache[0].any()


@pytest.mark.parametrize("group", [0, 1])
def test_a_hand_filled_table_may_hold_every_group(device, group):
    call = {**make_call(device), "inputs": hand_filled(device)}
    inputs = call["inputs"]
    tables = torch.ones(2, 2, 1, dtype=torch.int32)
    tables[group] = inputs.kv_cache_kernel_block_id
    inputs.kv_cache_kernel_block_id = tables
    inputs.slot_mapping_by_group = [inputs.slot_mapping] * 2
    inputs.upload()
    assert_matches_reference(Attention(4, 2, 8, group=group)(**call), call)


def test_a_clone_of_a_step_works(device):
    call = make_call(device)
    assert_matches_reference(Attention(4, 2, 8)(**call | {"inputs": call["inputs"].clone()}), call)


def test_gradients_are_refused_and_the_cache_keeps_no_history():
    call = make_call()
    call["k"].requires_grad_()
    output = Attention(4, 2, 8)(**call)
    assert_matches_reference(output.detach(), call)
    assert not call["cache"][0].requires_grad
    with pytest.raises(RuntimeError, match="no autograd formula"):
        output.sum().backward()


def test_autocast_does_not_change_the_result():
    call = make_call()
    with torch.autocast("cpu"):
        assert_matches_reference(Attention(4, 2, 8)(**call), call)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_layer_can_be_copied(duplicate):
    attention, call = Attention(4, 2, 8, window=3), make_call()
    attention(**call)
    twin = duplicate(attention)
    assert "window=3" in repr(twin)
    assert_matches_reference(twin(**call), call)


def test_a_missing_library_is_named(monkeypatch):
    def import_module(name):
        raise ModuleNotFoundError(name="flashinfer")

    monkeypatch.setattr("attn_inputs.backends.choice.import_module", import_module)
    with pytest.raises(UnsupportedError, match="needs flashinfer, which is not installed"):
        load_backend("flashinfer")
