"""The engine's own fields."""

import copy
import pickle
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

from attn_inputs import (
    BatchConfig,
    ExpiredInputsError,
    Extra,
    GraphRunner,
    InputsBuilder,
    PlacementError,
    PyAttentionInputs,
    StaticInputs,
)
from attn_inputs.runner import CaptureError

EXTRAS = {
    "ids": Extra("tokens", torch.int64),
    "temperature": Extra("rows", torch.float32, padding=1.0),
    "mrope": Extra("tokens", torch.int32, shape=(3,), padding=-1),
    "greedy": Extra("rows", torch.bool, padding=True),
    "gain": Extra("rows", torch.bfloat16, padding=0.5),
}
GIVEN = {
    "ids": [2**40, 5, -6],
    "temperature": [0.25, 3],
    "mrope": [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
    "greedy": [False, True],
    "gain": [-2.0, 1.5],
}
PADDING = {"ids": 0, "temperature": 1.0, "mrope": [-1] * 3, "greedy": True, "gain": 0.5}


def make_builder(device="cpu", extras=EXTRAS):
    return InputsBuilder(BatchConfig(4, 8, 16, device=device, extras=extras))


def read(inputs, suffix):
    return {name: getattr(inputs.extras, name + suffix).tolist() for name in EXTRAS}


def padded(given, rows, tokens):
    sizes = {name: rows if extra.per == "rows" else tokens for name, extra in EXTRAS.items()}
    return {n: (given.get(n, []) + [PADDING[n]] * size)[:size] for n, size in sizes.items()}


def strided(values):
    return np.repeat(np.array(values), 2, axis=0)[::2]


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, strided])
def test_values_ride_in_the_step_and_what_is_left_out_is_padding(kernel_device, form):
    builder = make_builder(kernel_device)
    whole = builder._buffers.captured_inputs("prefill", 4, 8)
    inputs = builder.prefill([2, 1], extras={name: form(x) for name, x in GIVEN.items()})
    assert read(inputs, "") == read(inputs, "_device") == GIVEN
    assert read(whole, "") == read(whole, "_device") == padded(GIVEN, 4, 8)
    inputs.validate()
    inputs = builder.decode([3], extras={"gain": form([4.0])})
    assert read(inputs, "") == read(inputs, "_device") == padded({"gain": [4.0]}, 1, 1)


DTYPES = (
    *(torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64),
    *(
        torch.uint64,
        torch.float8_e4m3fn,
        torch.float8_e5m2,
        torch.half,
        torch.float32,
        torch.double,
    ),
)


FORMS = {
    "array": lambda x: x,
    "transposed": lambda x: x.T.copy().T,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "tensor": lambda x: torch.from_numpy(x.T.copy()).T,
    "lists": np.ndarray.tolist,
    "tuples of numpy's numbers": lambda x: tuple(map(tuple, x)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_type_is_taken_if_the_column_holds_its_values(form):
    integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    names = ["bool", *integers, "float32", "float64"]
    builder = make_builder(extras={f"x{n}": Extra("rows", n, shape=(3,)) for n in names})
    for source, target in product(names, repeat=2):
        for edge in (1, np.iinfo(source).min, np.iinfo(source).max) if "int" in source else (1,):
            values = np.array([[0, 1, 0], [1, 1, edge]], source)
            call = partial(builder.decode, [0, 0], extras={f"x{target}": form(values)})
            room = range(2) if target == "bool" else None
            if "int" in target:
                room = range(np.iinfo(target).min, np.iinfo(target).max + 1)
            if (source == "bool" != target) or ("float" in source and room):
                with pytest.raises(TypeError):
                    call()
            elif room and edge not in room:
                with pytest.raises(ValueError, match="can't hold"):
                    call()
            else:
                found = getattr(call().extras, f"x{target}_device").numpy()
                np.testing.assert_array_equal(found, values.astype(target), strict=True)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_range_and_a_lazily_negated_tensor_give_their_values(rows):
    negated = (torch.ones(rows) * 2j).conj().imag
    inputs = make_builder().decode([0] * rows, extras={"ids": range(rows), "temperature": negated})
    assert inputs.extras.ids.tolist() == [0, 1][:rows]
    assert inputs.extras.temperature.tolist() == [-2] * rows


def test_every_dtype_holds_its_extremes(kernel_device):
    infos = {
        f"x{n}": (torch.finfo if d.is_floating_point else torch.iinfo)(d)
        for n, d in enumerate(DTYPES)
    }
    extras = {n: Extra("rows", d, padding=infos[n].max) for n, d in zip(infos, DTYPES, strict=True)}
    builder = make_builder(kernel_device, extras)
    builder.decode([0, 0], extras={name: [info.min, 1] for name, info in infos.items()})
    whole = builder._buffers.captured_inputs("decode", 3, 3)
    for name, info in infos.items():
        assert getattr(whole.extras, f"{name}_device").cpu().tolist() == [info.min, 1, info.max]


@pytest.mark.parametrize(
    ("extras", "error", "message"),
    [
        ({"temprature": [1, 1]}, ValueError, "no extra 'temprature'; did you mean 'temperature'"),
        ({"temperature": [1]}, ValueError, r"shape \[1\], but the step's 2 rows need \[2\]"),
        ({"mrope": np.zeros((3, 2), int)}, ValueError, r"shape \[3, 2\].*need \[3, 3\]"),
        ({"mrope": [[1, 2, 3], [4], [5]]}, ValueError, "entries of different shapes"),
        (
            {"mrope": np.full((3, 3), 2**31)},
            ValueError,
            r"\[0, 0\] is 2147483648, which torch.int32",
        ),
        ({"ids": [0, 2**63, -1]}, ValueError, r"\[1\] is 9223372036854775808"),
        ({"temperature": [0.0, 1e39]}, ValueError, "which torch.float32 can't hold"),
        ({"temperature": np.array([1e39, 0])}, ValueError, "which torch.float32 can't hold"),
        ({"greedy": [0, 2]}, ValueError, "which torch.bool can't hold"),
        ({"ids": [1.0, 2.0, 3.0]}, TypeError, "must hold int64 values, not float64"),
        ({"ids": [True, False, True]}, TypeError, "must hold int64 values, not bool"),
        ({"temperature": ["a", "b"]}, TypeError, "must hold float32"),
        ({"temperature": [1.0, None]}, TypeError, "must hold float32"),
        ({"temperature": 0.5}, TypeError, "must be a list, an array or a host tensor, not float"),
        ([0.5, 0.5], TypeError, "must map names to values"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(extras, error, message):
    builder = make_builder()
    inputs = builder.prefill([2, 1], extras=GIVEN)
    with pytest.raises(error, match=message):
        builder.prefill(
            [1, 2], extras={"gain": [9, 9]} | extras if isinstance(extras, dict) else extras
        )
    assert read(inputs, "") == read(inputs, "_device") == GIVEN
    assert read(builder.decode([0]), "_device") == padded({}, 1, 1)


@pytest.mark.gpu
def test_values_on_the_device_are_refused():
    with pytest.raises(PlacementError, match="would sync"):
        make_builder("cuda").decode([0], extras={"gain": torch.ones(1, device="cuda")})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Extra("layers", torch.int32), "'rows' or 'tokens'"),
        (lambda: Extra("rows", torch.complex64), "integers or floats"),
        (lambda: Extra("rows", torch.uint8, padding=-1), "which torch.uint8 can't hold"),
        (lambda: Extra("rows", torch.int32, padding=0.5), "must hold int32"),
        (lambda: Extra("rows", torch.int32, shape=(0,)), "greater than 0"),
        (lambda: make_builder(extras={"x_device": EXTRAS["ids"]}), "can't name an extra"),
        (lambda: make_builder(extras={"x": Extra("tokens", torch.int64, (2**30, 2**20))}), "GiB"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_config_with_extras_stays_frozen_and_hashable():
    given = dict(EXTRAS)
    config = BatchConfig(4, 8, 16, extras=given)
    given.clear()
    assert {config} == {BatchConfig(**config.model_dump()), pickle.loads(pickle.dumps(config))}
    with pytest.raises(TypeError):
        config.extras["other"] = EXTRAS["ids"]


@pytest.mark.parametrize(
    "duplicate", [PyAttentionInputs.clone, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_extras_expire_and_copies_keep_them(device, duplicate):
    builder = make_builder(device)
    inputs = builder.prefill([2, 1], extras=GIVEN)
    extras, kept = inputs.extras, duplicate(inputs)
    assert repr(inputs).endswith("extras: ids, temperature, mrope, greedy, gain")
    with pytest.raises(AttributeError, match="can't be rebound"):
        extras.ids_device = extras.ids_device.clone()
    builder.decode([0])
    with pytest.raises(ExpiredInputsError):
        _ = extras.ids_device
    assert read(kept, "") == read(kept, "_device") == GIVEN
    assert kept.config == builder.config


def test_an_edit_can_be_uploaded_and_a_next_decode_shares_those_by_row(device):
    inputs = make_builder(device).prefill([2, 1], extras=GIVEN)
    inputs.extras.temperature *= 2
    inputs.pair("temperature").upload()
    later = inputs.next_decode().extras
    assert (later.temperature_device.tolist(), later.ids_device) == ([0.5, 6], None)


def test_a_replay_reads_each_steps_own(graph_device):
    builder = make_builder(graph_device)

    def forward(inputs):
        scale = inputs.extras.temperature_device[inputs.batch_id_per_token_device]
        return inputs.extras.mrope_device.sum(1) * scale

    runner = GraphRunner(builder, forward, [4], [8])
    assert runner.run(builder.prefill([2, 1], extras=GIVEN)).tolist() == [1.5, 3.75, 72]
    assert runner.run(builder.prefill([2], extras={"temperature": [2]})).tolist() == [-6, -6]
    with pytest.raises(CaptureError, match="gain is a host tensor"):
        GraphRunner(builder, lambda inputs: inputs.extras.gain, [4]).capture()


def test_a_compiled_model_reads_them_without_compiling_again(device):
    builder = make_builder(device)
    forward = torch.compile(
        lambda inputs: inputs.extras.ids_device + inputs.position_ids_device,
        fullgraph=True,
        dynamic=True,
        backend="eager",
    )
    assert forward(builder.prefill([2], extras={"ids": [10, 20]})).tolist() == [10, 21]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert forward(builder.prefill([3], extras={"ids": [1, 1, 1]})).tolist() == [1, 2, 3]
    assert forward(builder.decode([5, 6], extras={"ids": [1, 2]}).clone()).tolist() == [6, 8]


@pytest.mark.parametrize("source", ["built", "clone", "host", "device"])
def test_copy_from_loads_them(kernel_device, source):
    builder = make_builder(kernel_device)
    static, inputs = StaticInputs(builder.config), builder.prefill([2, 1], extras=GIVEN)
    if source != "built":
        inputs = inputs.clone()
        for name in EXTRAS if source != "clone" else ():
            setattr(inputs.extras, name + "_device" * (source == "host"), None)
    static.copy_from(inputs)
    view = static.view(4, 8, "prefill")
    assert read(view, "_device") == padded(GIVEN, 4, 8)
    assert (
        view.extras.mrope is None if source == "device" else read(view, "") == padded(GIVEN, 4, 8)
    )
    static.copy_from(PyAttentionInputs(kernel_device))
    assert read(view, "_device") == padded({}, 4, 8)


@pytest.mark.parametrize("paddings", [(0, 0.0), (float("nan"), float("nan"))])
def test_copy_from_takes_an_extra_whose_padding_has_the_same_bits(paddings):
    ours, theirs = (
        make_builder(extras={"gain": Extra("rows", torch.half, (), p)}) for p in paddings
    )
    static = StaticInputs(ours.config)
    static.copy_from(theirs.decode([0], extras={"gain": [1.5]}))
    assert static.view(1, 1).extras.gain_device.tolist() == [1.5]


def test_copy_from_refuses_extras_that_the_config_lacks_or_has_otherwise():
    static, own = StaticInputs(make_builder().config), PyAttentionInputs("cpu")
    other = make_builder(extras={"gain": Extra("tokens", torch.bfloat16)})
    with pytest.raises(ValueError, match=r"gain is .*per='tokens'"):
        static.copy_from(other.decode([0]))
    own.extras.gain = torch.ones(1)
    with pytest.raises(ValueError, match="gain doesn't have the dtype"):
        static.copy_from(own)
    own.extras.seed = torch.ones(1)
    with pytest.raises(ValueError, match="has the extra 'seed'"):
        static.copy_from(own)
    with pytest.raises(PlacementError, match=r"it fits seed$"):
        PyAttentionInputs("cuda").extras.seed_device = torch.ones(1)
