"""Cuts a step into batches of like-sized pieces, so that no mask spans the whole step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attn_inputs.backends.protocol import AttentionSpec

# Limits on one call. A single piece may pass them, but grows only with its row's length.
_MAX_MASK = 2**25
_MAX_SCORES = 2**26  # where every head's scores are held in memory
_MAX_KEYS = 2**17
_FEWEST_QUERIES = 16
# The padding, in mask entries, that takes about as long as one more call.
_CALL_COST = {"cpu": 2**13}
_ACCELERATOR_CALL_COST = 2**21
# Gathering a key takes about as long as this many queries' attention to it.
_GATHER_COST = 16


class Piece(NamedTuple):
    """`queries` query tokens of a row, from its `offset`-th on, and how many keys they see."""

    queries: int
    keys: int
    row: int
    offset: int


class EvenCut(NamedTuple):
    """Equal pieces, enough for any step within some bounds."""

    pieces: int
    queries: int
    keys: int
    longest: int  # the most keys in a row
    pieces_per_call: int


def split(
    spec: AttentionSpec, q_lengths: Sequence[int], kv_lengths: Sequence[int]
) -> list[list[Piece]]:
    """Batches of pieces that cover every query."""
    max_mask, reach = _max_mask(spec), spec.reach
    most = _most_queries(spec)
    # With fewer queries, a call over a very long row leaves most of an accelerator idle.
    fewest = _FEWEST_QUERIES if spec.device.type == "cpu" or holds_scores(spec) else 128
    pieces = []
    for row, (q_len, kv_len) in enumerate(zip(q_lengths, kv_lengths, strict=True)):
        step = min(max(max_mask // max(kv_len, 1), fewest), most)
        for offset in range(0, q_len, step):
            queries = min(step, q_len - offset)
            unseen = max(q_len - offset - queries - reach.ahead, 0)
            pieces.append(Piece(queries, min(kv_len - unseen, reach.span(queries)), row, offset))
    call_cost = _CALL_COST.get(spec.device.type, _ACCELERATOR_CALL_COST)
    return list(_batches(sorted(pieces, reverse=True), max_mask, call_cost))


def cut_evenly(
    spec: AttentionSpec, rows: int, tokens: int, most_queries: int, longest: int
) -> EvenCut:
    """A piece takes about the mean row's queries, since each row may leave one almost empty."""
    max_mask, longest = _max_mask(spec), max(longest, 1)
    wanted = max(min(-(-tokens // rows), max_mask // longest), _FEWEST_QUERIES)
    queries = min(wanted, most_queries, _most_queries(spec))
    pieces = min(rows * -(-most_queries // queries), tokens // queries + rows)
    keys = min(longest, spec.reach.span(queries))
    per_call = max(min(_MAX_KEYS, max_mask // queries) // keys, 1)
    return EvenCut(pieces, queries, keys, longest, per_call)


def holds_scores(spec: AttentionSpec) -> bool:
    """`scaled_dot_product_attention` has no soft cap and gives no LSE, so products stand in."""
    return spec.softcap is not None or spec.lse or spec.sinks


def _max_mask(spec: AttentionSpec) -> int:
    per_key_head = _MAX_SCORES // spec.num_kv_heads if holds_scores(spec) else _MAX_MASK
    return per_key_head * spec.num_kv_heads // spec.num_heads


def _most_queries(spec: AttentionSpec) -> int:
    return 128 if spec.device.type == "cpu" else 1024


def _batches(pieces: list[Piece], max_mask: int, call_cost: int) -> Iterator[list[Piece]]:
    """`pieces` come longest first, so a batch is padded to the queries of its first."""
    batch: list[Piece] = []
    keys = useful = 0
    for piece in pieces:
        cost = (piece.queries + _GATHER_COST) * piece.keys
        if batch:
            queries, gathered = batch[0].queries, (len(batch) + 1) * max(keys, piece.keys)
            padding = (queries + _GATHER_COST) * gathered - useful - cost
            if padding > call_cost or gathered > _MAX_KEYS or queries * gathered > max_mask:
                yield batch
                batch, keys, useful = [], 0, 0
        batch.append(piece)
        keys, useful = max(keys, piece.keys), useful + cost
    if batch:
        yield batch
