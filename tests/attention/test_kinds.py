"""Every kind of container passes one door, and no edit leaves attention with old lengths."""

import copy

import pytest
import torch

from attn_inputs import (
    Attention,
    BatchConfig,
    CacheGroup,
    GraphRunner,
    InputsBuilder,
    PyAttentionInputs,
    StaticInputs,
)
from attn_inputs.backends import UnsupportedError, load_backend
from attn_inputs.backends.planning import host_lengths
from attn_inputs.container.door import Pages, for_attention
from attn_inputs.testing import dense_attention
from tests.support.graphs import graph_device  # noqa: F401
from tests.support.tensors import ints

TABLE = [[1, 2, 3], [4, 5, 6]]
backends = pytest.mark.parametrize("backend", ["sdpa", "triton"])


class Layer:
    """Two rows over a cache full of keys, with the answer from the dense reference."""

    def __init__(self, device, backend="sdpa", groups=1, window=None):
        torch.manual_seed(0)
        self.config = BatchConfig(4, 8, 12, [CacheGroup(4, 8)] * groups, device)
        self.builder, self.device, self.window = InputsBuilder(self.config), device, window
        self.cache = tuple(torch.randn(8, 4, 1, 16, device=device) for _ in "kv")
        self.qkv = torch.randn(3, 8, 1, 16, device=device)
        self.attention = Attention(1, 1, 16, window=window, backend=backend)

    def __call__(self, inputs, tokens=None):
        return self.attention(*self.qkv[:, : tokens or inputs.total_tokens], inputs, self.cache)

    def check(self, output, inputs, prefixes):
        """The new tokens are in the cache, and `output` attends to them and their prefixes."""
        keys, start = [[], []], 0
        for row, (new, prefix) in enumerate(zip(inputs, prefixes, strict=True)):
            for part, cache, fresh in zip(keys, self.cache, self.qkv[1:], strict=True):
                part.append(cache[TABLE[row]].flatten(0, 1)[: prefix + new])
                assert torch.equal(part[-1][prefix:], fresh[start : start + new])
            start += new
        q = self.qkv[0, :start]
        expected = dense_attention(q, *map(torch.cat, keys), inputs, prefixes, window=self.window)
        torch.testing.assert_close(output[:start].cpu().double(), expected, atol=1e-4, rtol=0)
        assert not output[start:].any()

    def captured(self, view):
        self(view)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = self(view)
        return lambda: graph.replay() or output


def rtp_decode(device, prefixes, sides):
    inputs = PyAttentionInputs(
        device,
        input_lengths=ints(9, 2),
        prefix_lengths=ints(),
        sequence_lengths=ints(*prefixes),
        cu_seqlens=ints(0, 0, 0),
        cu_kv_seqlens=ints(0, 0, 0),
        decode_cu_seqlens=ints(0, 1, 2),
        kv_cache_kernel_block_id=ints(*TABLE),
    )
    if sides != "host":
        inputs.upload()
    if sides in ("device table", "device"):
        inputs.kv_cache_kernel_block_id = None
    if sides == "device":
        inputs.sequence_lengths = inputs.cu_seqlens = inputs.input_lengths = None
    return inputs


@backends
@pytest.mark.parametrize("sides", ["host", "both", "device table", "device"])
def test_rtp_llms_decode_form_attends_by_hand_and_through_a_view(graph_device, backend, sides):  # noqa: F811
    layer = Layer(graph_device, backend)
    layer.check(layer(rtp_decode(graph_device, [6, 0], sides), tokens=2), [1, 1], [6, 0])

    static = StaticInputs(layer.config)
    replay = layer.captured(view := static.view(3, 3))
    static.copy_from(rtp_decode(graph_device, [11, 2], sides), view)
    layer.check(replay(), [1, 1], [11, 2])
    assert view.cu_seqlens_device.tolist() == [0] * 4
    assert view.input_lengths_device.tolist() == [9, 2, 0]
    static.copy_from(layer.builder.decode([4, 7], block_ids=TABLE))
    layer.check(replay(), [1, 1], [4, 7])


@backends
def test_in_that_form_a_row_that_the_device_finds_past_its_table_is_padding(device, backend):
    layer = Layer(device, backend)
    layer.check(layer(rtp_decode(device, [6, 500], "device"), tokens=2), [1], [6])


@pytest.mark.parametrize("sides", ["host", "device table", "device"])
def test_a_view_derives_that_forms_slots_for_every_group(device, sides):
    layer, source = Layer(device, groups=2), rtp_decode(device, [5, 9], sides)
    static = StaticInputs(layer.config)
    for group in range(2):
        layer(static.view(2, 2).for_group(group))
    side, place = ("", "cpu") if sides == "host" else ("_device", device)
    setattr(source, f"kv_cache_kernel_block_id{side}", ints(TABLE[::-1], TABLE).to(place))
    static.copy_from(source)
    slots = [x.tolist() for x in static.view(2, 2).slot_mapping_device_by_group]
    assert slots == [[5 * 4 + 1, 3 * 4 + 1], [2 * 4 + 1, 6 * 4 + 1]]


@pytest.mark.parametrize("sides", ["host", "device"])
def test_a_step_loaded_before_attention_first_saw_the_view(device, sides):
    layer = Layer(device)
    static = StaticInputs(layer.config)
    static.copy_from(rtp_decode(device, [5, 9], sides))
    layer.check(layer(static.view(4, 4)), [1, 1], [5, 9])


def test_a_source_with_only_device_sides_fits_a_decode_view(graph_device):  # noqa: F811
    layer = Layer(graph_device)
    static, step = StaticInputs(layer.config), layer.builder.decode([4, 7], block_ids=TABLE).clone()
    replay = layer.captured(view := static.view(2, 2))
    names = ("cu_seqlens", "kv_lengths", "slot_mapping", "kv_cache_kernel_block_id")
    sides = {f"{name}_device": getattr(step, f"{name}_device") for name in names}
    static.copy_from(PyAttentionInputs(graph_device, **sides), view)
    layer.check(replay(), [1, 1], [4, 7])


def test_a_prefill_with_only_lengths_and_a_whole_stacked_table(graph_device):  # noqa: F811
    layer = Layer(graph_device, groups=2)
    static = StaticInputs(layer.config)
    replay = layer.captured(static.view(3, 6, "prefill").for_group(1))
    tables = torch.full((2, 4, 3), 7, dtype=torch.int32)
    tables[1, :2] = ints(*TABLE)
    fields = {"input_lengths": ints(3, 2), "prefix_lengths": ints(2, 7)}
    static.copy_from(
        PyAttentionInputs(graph_device, is_prefill=True, kv_cache_kernel_block_id=tables, **fields)
    )
    layer.check(replay(), [3, 2], [2, 7])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_cache_kernel_block_id": None}, "lack kv_cache_kernel_block_id"),
        ({"sequence_lengths": None, "cu_seqlens": None, "cu_kv_seqlens": None}, "lack kv_lengths"),
        ({"kv_cache_kernel_block_id": ints([1, 0, 0], [4, 5, 6])}, "row 0 has no block"),
        ({"slot_mapping": torch.tensor([32, 1])}, "holds 32, but the cache has 32 slots"),
    ],
)
def test_a_view_refuses_what_a_hand_filled_container_does(fields, message):
    layer = Layer("cpu")
    source, early, late = (
        rtp_decode("cpu", [5, 2], "host"),
        *(StaticInputs(layer.config) for _ in "ab"),
    )
    for name, value in fields.items():
        setattr(source, name, value)
    early.copy_from(source)
    layer(late.view(2, 2))
    for call in (
        lambda: layer(source, 2),
        lambda: layer(early.view(2, 2)),
        lambda: late.copy_from(source),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_a_clone_is_hand_filled_and_checked_as_one():
    layer = Layer("cpu")
    inputs = layer.builder.decode([3, 5], block_ids=TABLE)
    kept = inputs.clone()
    kinds = [x.kind for x in (inputs, kept, StaticInputs(layer.config).view(1, 1))]
    assert (kinds, kept.config) == (["built", "hand_filled", "captured"], layer.config)
    kept.slot_mapping[0] = 32
    with pytest.raises(ValueError, match="holds 32"):
        layer(kept)


def advance(inputs, suffix):
    for name in "kv_lengths", "slot_mapping":
        getattr(inputs, name + suffix).add_(1)


@backends
@pytest.mark.parametrize("kind", ["built", "captured"])
def test_editing_and_uploading_plans_again(device, backend, kind):
    layer = Layer(device, backend)
    inputs = layer.builder.decode([2, 5], block_ids=TABLE)
    if kind == "captured":
        static = StaticInputs(layer.config)
        static.copy_from(inputs)
        inputs = static.view(2, 2)
    layer(inputs)
    advance(inputs, "")
    with pytest.raises(RuntimeError, match=r"next_decode\(\).*upload\(\)"):
        layer(inputs)
    inputs.upload()
    layer.check(layer(inputs), [1, 1], [3, 6])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("slot_mapping", 32, "holds 32"),
        ("kv_lengths", 13, "above max_seq_len=12"),
        ("cu_seqlens", 3, "the edited rows have 3 tokens"),
    ],
)
def test_an_edit_that_leads_outside_is_not_sent(name, value, message):
    inputs = Layer("cpu").builder.decode([2, 5], block_ids=TABLE)
    getattr(inputs, name)[-1] = value
    with pytest.raises(ValueError, match=message):
        inputs.upload()
    assert getattr(inputs, f"{name}_device")[-1] != value


@backends
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_steps_lengths_points_at_next_decode(device, backend, mode):
    layer = Layer(device, backend)
    with mode():
        step = layer.builder.decode([2, 5], block_ids=TABLE)
        for inputs in step.next_decode(), step:
            inputs.position_ids_device.add_(100)  # no plan is made from these
            layer(inputs)
            advance(inputs, "_device")
            with pytest.raises(RuntimeError, match="next_decode"):
                layer(inputs)
        layer.check(layer(layer.builder.decode([3, 6], block_ids=TABLE)), [1, 1], [3, 6])


@backends
@pytest.mark.parametrize("edit", ["rebind", "on the host", "on the device"])
def test_an_uploaded_container_follows_an_edit_to_either_side(device, backend, edit):
    layer = Layer(device, backend)
    fields = {"cu_seqlens": ints(0, 1, 2), "kv_lengths": ints(3, 6)}
    inputs = PyAttentionInputs(device, kv_cache_kernel_block_id=ints(*TABLE), **fields)
    inputs.slot_mapping = torch.tensor([6, 21])
    inputs.upload()
    if edit == "on the device":
        advance(inputs, "_device")
    elif edit == "rebind":
        inputs.kv_lengths, inputs.slot_mapping = ints(4, 7), torch.tensor([7, 22])
    else:
        inputs.kv_lengths.numpy()[:] += 1
        inputs.slot_mapping = torch.tensor([7, 22])
    layer.check(layer(copy.copy(inputs), 2), [1, 1], [3, 6])
    if edit != "on the host":  # after an upload the host is free to change, so this can't tell
        static = StaticInputs(layer.config)
        layer(static.view(2, 2))
        static.copy_from(inputs)
        layer.check(layer(static.view(2, 2)), [1, 1], [3, 6])


def test_layers_share_an_upload_only_while_its_values_hold(device):
    layer, inputs = Layer(device), rtp_decode(device, [6, 0], "host")
    first, second = (for_attention(inputs.for_group(0), Pages(8, 4)) for _ in "ab")
    assert first.slot_mapping_device is second.slot_mapping_device
    first.kv_lengths_device.zero_()  # as a backend might
    layer.check(layer(inputs, 2), [1, 1], [6, 0])
    inputs.sequence_lengths.numpy()[:] = 9, 4
    layer.check(layer(inputs, 2), [1, 1], [9, 4])
    assert second.slot_mapping_device.tolist() == [10, 16]  # work in flight may still read it


def test_with_no_group_of_its_own_a_layer_keeps_the_containers():
    layer = Layer("cpu", groups=2)
    inputs = layer.builder.decode([2, 5], block_ids_by_group=[[[7], [2, 1]], TABLE])
    layer.check(layer(inputs.for_group(1)), [1, 1], [2, 5])


@backends
@pytest.mark.parametrize("compiled", [False, True])
def test_a_speculative_round_attends_eagerly_and_in_a_graph(graph_device, backend, compiled):  # noqa: F811
    layer = Layer(graph_device, backend, window=5)
    for request, blocks in enumerate(TABLE):
        layer.builder.blocks.assign(request, blocks)
    rejected = torch.tensor([2, 0, 0], device=graph_device)

    def speculate(inputs):
        verified, counts = layer(inputs), rejected[: inputs.batch_size]
        inputs.reject(counts)
        return verified, layer(inputs.next_decode(counts))

    if compiled:
        torch.compiler.reset()
        speculate = torch.compile(speculate, fullgraph=True, backend="aot_eager")
    runner = GraphRunner(layer.builder, speculate, [3], outputs=("tokens", "rows"), verify_length=3)
    for run in speculate, runner.run:
        run(layer.builder.target_verify([3, 3], [1, 2], [0, 1], lookahead=1))
        inputs = layer.builder.target_verify([3, 3], [4, 5], [0, 1], unconfirmed=2, lookahead=1)
        layer.check(layer(inputs), [3, 3], [2, 5])
        layer.check(layer(inputs.clone()), [3, 3], [2, 5])
        layer.check(run(inputs)[1], [1, 1], [3, 8])
    assert runner.stats.hits == 2


@backends
def test_refused_and_empty_rows_give_zeros_and_write_nothing(device, backend):
    layer = Layer(device, backend)
    inputs = layer.builder.prefill([2, 0, 1], [3, 0, 11], block_ids=[TABLE[0], [], TABLE[1]])
    before = [cache.clone() for cache in layer.cache]
    output = layer(inputs.next_decode(torch.tensor([3, 0, 0], device=device)))
    assert not output.any()
    assert all(map(torch.equal, before, layer.cache))


def test_a_backend_that_needs_exact_lengths_refuses_bounds_also_in_a_replay(graph_device):  # noqa: F811
    class PlansOnTheHost(load_backend("sdpa")):
        def attend(self, q, k, v, inputs, cache):
            inputs.planned("lengths", lambda step: host_lengths(step, 12) and None)
            return super().attend(q, k, v, inputs, cache)

    layer = Layer(graph_device, PlansOnTheHost)
    layer.builder.blocks.assign(0, TABLE[0])
    runner = GraphRunner(layer.builder, layer, [1])
    runner.run(layer.builder.decode([3], [0]))
    inputs = layer.builder.decode([4], [0], unconfirmed=1)
    for call in layer, runner.run:
        with pytest.raises(UnsupportedError, match="exact host lengths"):
            call(inputs)
