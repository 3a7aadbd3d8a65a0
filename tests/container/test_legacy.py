import copy
import pickle
import warnings

import pytest

from attn_inputs import InputsBuilder, PlacementError, PyAttentionInputs, legacy_view
from tests.support.reference import Scheduler, mixed_config
from tests.support.tensors import ints

ALIASES = {
    "input_lengths_d": "input_lengths_device",
    "prefix_lengths_d": "prefix_lengths_device",
    "sequence_lengths_plus_1_d": "sequence_lengths_plus_1_device",
    "decode_cu_seqlens_d": "decode_cu_seqlens_device",
    "cu_seqlens_host": "cu_seqlens",
    "decode_cu_seqlens_host": "decode_cu_seqlens",
    "kv_cache_block_id_host": "kv_cache_block_id",
    "kv_cache_kernel_block_id_host": "kv_cache_kernel_block_id",
    "kv_cache_kernel_block_id_host_by_group": "kv_cache_kernel_block_id_by_group",
}
WERE_ON_DEVICE = ("cu_seqlens", "cu_kv_seqlens", "padding_offset", "combo_position_ids")
OLD_NAMES = ALIASES | {name: f"{name}_device" for name in WERE_ON_DEVICE}


def same(one, other):
    return all(map(same, one, other)) if isinstance(one, tuple) else one is other


@pytest.fixture
def built():
    inputs, _ = Scheduler(InputsBuilder(mixed_config()), seed=5).step("prefill")
    inputs.combo_position_ids_device = ints(1)
    return inputs


@pytest.mark.parametrize(("old", "new"), ALIASES.items())
def test_aliases_read_write_and_warn_at_the_callers_line(built, old, new):
    filled = PyAttentionInputs("cpu")
    with pytest.warns(DeprecationWarning, match=f"{old} is deprecated: use {new}") as caught:
        setattr(filled, old, getattr(built, old))
    with pytest.warns(DeprecationWarning, match=old) as by_keyword:
        made = PyAttentionInputs("cpu", **{old: getattr(built, new)})
    assert [warning.filename for warning in (*caught, *by_keyword)] == [__file__] * 3
    assert same(getattr(filled, new), getattr(built, new))
    assert same(getattr(made, new), getattr(built, new))


@pytest.mark.parametrize(("old", "new"), OLD_NAMES.items())
def test_the_view_has_the_old_meanings_and_is_quiet(built, old, new):
    filled = PyAttentionInputs("cpu")
    with warnings.catch_warnings(action="error"):
        setattr(legacy_view(filled), old, getattr(legacy_view(built), old))
    assert same(getattr(filled, new), getattr(built, new))


def test_what_a_view_returns_is_a_view(built):
    view = legacy_view(built)
    for other in (
        *(view.for_group(1), view.clone(), legacy_view(view), view.planned("k", lambda v: v)),
        *(copy.copy(view), copy.deepcopy(view), pickle.loads(pickle.dumps(view))),
    ):
        assert other.cu_seqlens is other.cu_seqlens_device
    assert view.batch_size == built.batch_size


def test_the_view_keeps_the_checks():
    view = legacy_view(PyAttentionInputs("cuda"))
    with pytest.raises(PlacementError):
        view.cu_seqlens = ints(0)
    with pytest.raises(AttributeError, match="did you mean"):
        view.cu_seqlen = ints(0)
