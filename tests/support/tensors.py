import torch

from attn_inputs import PyAttentionInputs


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def rtp_prefill(device="cpu"):
    """RTP-LLM's forms, host sides only: two groups, and a groups × B × width table."""
    return PyAttentionInputs(
        device,
        is_prefill=True,
        input_lengths=ints(3, 1),
        prefix_lengths=ints(0, 4),
        sequence_lengths=ints(),
        cu_seqlens=ints(0, 3, 4),
        cu_kv_seqlens=ints(0, 3, 8),
        padding_offset=ints(0, 0, 0, 0),
        kv_cache_block_id=ints([[1, 0], [2, 3]], [[4, 0], [-1, 6]]),
        kv_cache_kernel_block_id_by_group=[ints([1, 0], [2, 3]), ints([4, 0], [-1, 6])],
        total_tokens=4,
        context_total_kv_length=8,
    )


def rtp_decode(device="cpu"):
    return PyAttentionInputs(
        device,
        input_lengths=ints(9, 2, 5),  # the prompts' lengths
        prefix_lengths=ints(),
        sequence_lengths=ints(11, 2, 6),
        sequence_lengths_plus_1=ints(12, 3, 7),
        cu_seqlens=ints(0, 0, 0, 0),
        cu_kv_seqlens=ints(0, 0, 0, 0),
        decode_cu_seqlens=ints(0, 1, 2, 3),
        padding_offset=ints(),
        kv_cache_kernel_block_id=ints([1, 2, 3], [4, 0, 0], [5, 6, 0]),
    )
