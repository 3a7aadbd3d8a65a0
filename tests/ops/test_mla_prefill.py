import pytest
import torch

from attn_inputs import Attention, BatchConfig, CacheGroup, InputsBuilder
from attn_inputs.ops import read_mla_cache, write_mla_cache
from attn_inputs.testing import dense_attention
from tests.ops import reference

HEADS, WINDOW, BLOCK_SIZE = 2, 24, 16
BLOCK_IDS = [[5, 2, 7, 1], [3, 6, 4]]
CHUNKS = [[37, 9], [20, 30]]  # each row's tokens in the first step, and in the second


def expand(kv_nope, kv_pe, projection):
    """DeepSeek's keys (128 values a head, then the shared RoPE values) and its values."""
    k, v = (kv_nope.float() @ projection).view(-1, HEADS, 256).split(128, dim=2)
    k = torch.cat([k, kv_pe[:, None].expand(-1, HEADS, -1)], dim=2)
    return k.bfloat16(), v.bfloat16()


def pack(rows, starts, ends):
    return torch.cat([row[start:end] for row, start, end in zip(rows, starts, ends, strict=True)])


@pytest.mark.parametrize("quant", ["fp8_ds_mla", "none"])
def test_two_chunks_attend_to_the_cached_prefix_through_a_window(device, quant):
    builder = InputsBuilder(BatchConfig(2, 64, 64, [CacheGroup(BLOCK_SIZE, 8)], device))
    attention = Attention(HEADS, HEADS, 192, v_head_dim=128, window=WINDOW)
    cache = torch.full((8, BLOCK_SIZE, 576), torch.nan, dtype=torch.bfloat16, device=device)
    if quant != "none":
        cache = cache.new_full((8, BLOCK_SIZE, 656), 255, dtype=torch.uint8)  # NaN too
    projection = torch.randn(512, HEADS * 256, device=device) / 512**0.5
    queries = torch.randn(2, 64, HEADS, 192, device=device).bfloat16()
    latents = torch.randn(2, 64, 576, device=device).bfloat16()
    stored = latents.clone()
    if quant != "none":
        entries = reference.fp8_entries(*latents.flatten(0, 1).split([512, 64], dim=1))
        stored[..., :512] = torch.from_numpy(reference.fp8_values(entries)[0]).view(2, 64, 512)

    prefixes = [0, 0]
    for lengths in CHUNKS:
        inputs = builder.prefill(lengths, prefixes, block_ids=BLOCK_IDS)
        ends = inputs.kv_lengths.tolist()
        new = pack(latents, prefixes, ends).split([512, 64], dim=1)
        write_mla_cache(*new, cache, inputs.slot_mapping_device, quant=quant)
        blocks = inputs.kv_cache_block_id_device[:, :, None]
        slots = (blocks * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=device)).flatten(1)
        k, v = expand(*read_mla_cache(cache, pack(slots, [0, 0], ends), quant), projection)
        q = pack(queries, prefixes, ends)

        keys = expand(*pack(stored, [0, 0], ends).split([512, 64], dim=1), projection)
        expected = dense_attention(q, *keys, lengths, prefixes, window=WINDOW)
        actual = attention(q, k, v, inputs).cpu().double()
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-2)
        prefixes = ends
