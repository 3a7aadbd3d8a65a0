import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import attn_inputs
from attn_inputs import CacheGroup, InputsBuilder, PyAttentionInputs, StateGroup
from tests.support.reference import small_config
from tests.support.tensors import ints

EXAMPLE = Path(__file__).parents[2] / "examples/cpp_engine"


def test_a_libtorch_extension_trades_the_struct_without_copies(tmp_path, monkeypatch):
    assert (Path(attn_inputs.get_include()) / "attn_inputs/torch.h").is_file()
    cmake = [sys.executable, "-m", "cmake"]
    for arguments in (
        ["-S", EXAMPLE, "-B", tmp_path, f"-DPython_EXECUTABLE={sys.executable}"],
        ["--build", tmp_path],
    ):
        done = subprocess.run(cmake + arguments, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
    monkeypatch.syspath_prepend(os.fspath(tmp_path))
    engine = import_module("cpp_engine")

    builder = InputsBuilder(small_config(None))
    lengths, table = ints(3, 2), ints([1], [2])
    filled = engine.prefill(lengths, [table], builder.device.type)
    assert type(filled) is PyAttentionInputs
    assert filled.input_lengths is lengths
    assert filled.kv_cache_block_id_by_group[0] is table
    assert (filled.cu_seqlens_device.tolist(), filled.total_tokens) == ([0, 3, 5], 5)
    filled.validate()

    built = builder.prefill([3, 2], block_ids=table)
    cu_seqlens, blocks, max_seqlen = engine.kernel_arguments(built)
    assert cu_seqlens is built.cu_seqlens_device
    assert (blocks.data_ptr(), max_seqlen) == (built.kv_cache_block_id_device.data_ptr(), 3)

    # Lists that have None for a group of the other kind.
    hybrid = InputsBuilder(small_config(None, groups=[StateGroup(3), CacheGroup(4, 3)]))
    built = hybrid.prefill([3, 2], block_ids_by_group=[table, table])
    assert engine.kernel_arguments(built)[1].tolist() == [[1], [2]]

    with pytest.raises(TypeError, match=r"input_lengths must be torch\.int32"):
        engine.prefill(lengths.long(), [], "cpu")
