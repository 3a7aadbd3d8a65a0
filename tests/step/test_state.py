import copy
import io
import pickle
from functools import partial

import pytest
import torch

from attn_inputs import (
    Attention,
    BatchConfig,
    CacheGroup,
    GraphRunner,
    InputsBuilder,
    PyAttentionInputs,
    RefusedRowsError,
    StateGroup,
    StaticInputs,
    show,
)
from attn_inputs.container.device_formulas import ROWS
from attn_inputs.step.shapes import COPY_TILE
from attn_inputs.testing import no_sync
from tests.support.reference import expected_fields, small_config
from tests.support.state import (
    SOURCES,
    Engine,
    Recurrence,
    assert_outputs,
    assert_state,
    expected_state,
    hybrid_config,
    state_after,
)
from tests.support.tensors import ints

sources = pytest.mark.parametrize("source", SOURCES)
ONLY_STATE = [StateGroup(200, every=4), StateGroup(20)]


def sides_of(source):
    return ["_device"] if source == "block_tables" else ["", "_device"]


def builder_with(*groups, device="cpu", **settings):
    return InputsBuilder(hybrid_config(device, list(groups)), **settings)


@sources
@pytest.mark.parametrize("groups", [None, ONLY_STATE], ids=["hybrid", "only state"])
def test_an_engine_gets_the_states_of_a_plain_recurrence(kernel_device, source, groups, request):
    config = hybrid_config(kernel_device, groups)
    engine, model = Engine(config, source, seed=1), Recurrence(config, Engine.MOST_TOKENS)
    for _ in range(5 if "interpreted" in request.node.name else 150):
        inputs, slots, states = engine.step()
        assert_state(inputs, slots, sides_of(source))
        assert_outputs(model(inputs), states)
    inputs.validate()


@sources
def test_through_a_runners_graphs(graph_device, source):
    config = hybrid_config(graph_device)
    engine, model = Engine(config, source, seed=2), Recurrence(config, Engine.MOST_TOKENS)
    runner = GraphRunner(engine.builder, model, [2, 4], [(4, 36)], outputs="rows")
    for _ in range(40):  # each bucket is captured amid live states, and must leave them alone
        inputs, _, states = engine.step()
        assert_outputs(runner.run(inputs), states)
    assert (runner.stats.eager, runner.stats.hits) == (0, 40)


@sources
def test_compiled_whole(device, source):
    config = hybrid_config(device)
    engine, model = Engine(config, source, seed=3), Recurrence(config, Engine.MOST_TOKENS)
    torch.compiler.reset()
    compiled = torch.compile(model.__call__, fullgraph=True, backend="aot_eager")
    runner = GraphRunner(engine.builder, compiled, [4], [(4, 36)], outputs="rows")
    for _ in range(12):
        inputs, _, states = engine.step()
        assert_outputs(runner.run_in(runner.bucket_for("prefill", 4, 36), inputs), states)


@sources
@pytest.mark.parametrize("form", [lambda step: step, PyAttentionInputs.clone], ids=["built", "own"])
def test_through_static_inputs(device, source, form):
    config = hybrid_config(device)
    engine, model = Engine(config, source, seed=4), Recurrence(config, Engine.MOST_TOKENS)
    static = StaticInputs(config)
    view = static.view(4, 36, "prefill")
    for _ in range(30):
        inputs, slots, states = engine.step()
        static.copy_from(form(inputs))
        assert_state(view, slots, sides_of(source) if inputs.batch_size else ["_device"], rows=4)
        assert_outputs(model(view), states)


@pytest.mark.parametrize("own_tables", [False, True])
def test_cache_groups_between_state_groups_keep_their_fields(kernel_device, own_tables):
    config = hybrid_config(kernel_device)
    tables = [[[3], [5]], [[7, 8], [2, 0]], [[4, 9], [6, 0]], [[11], [12]]]
    if own_tables:
        padded = [torch.nn.functional.pad(ints(*table), (0, 0, 0, 10)) for table in tables]
        builder = InputsBuilder(config, [table.to(kernel_device) for table in padded])
        inputs = builder.prefill([3, 2], [5, 0], [0, 1])
    else:
        inputs = InputsBuilder(config).prefill([3, 2], [5, 0], block_ids_by_group=tables)
    caches = small_config(groups=config.groups[1::2])
    first, second = expected_fields(caches, [3, 2], [5, 0], tables[1::2])["slot_mapping"]
    found = [x if x is None else x.tolist() for x in inputs.slot_mapping_device_by_group]
    assert (found, inputs.slot_mapping_device) == ([None, first, None, second], None)
    assert inputs.kv_cache_block_id_device.tolist() == [[3], [5]]
    assert inputs.for_group(2).kv_cache_block_id_device[:, :3].tolist() == [[4, 9, 0], [6, 0, 0]]


def test_a_config_with_no_state_group_has_no_state_fields():
    inputs = InputsBuilder(small_config()).decode([1], block_ids=[[1]])
    assert (inputs.state_source, inputs.state_target_device_by_group) == (None, ())


def test_a_prefix_hit_starts_two_requests_from_one_slot(device):
    builder = builder_with(StateGroup(10, every=4), device=device)
    model, prefix = Recurrence(builder.config, 4), [5, 6, 7, 8]
    model(builder.prefill([4], block_ids=[[3]], extras={"ids": prefix}))
    for _ in range(2):  # the shared state is still there afterwards
        inputs = builder.prefill(
            [1, 2], [4, 4], block_ids=[[3, 1], [3, 2]], extras={"ids": [1, 2, 3]}
        )
        assert_state(inputs, {0: ([3, 3], [1, 2])})
        assert model(inputs).tolist() == [[state_after([*prefix, *new])] for new in ([1], [2, 3])]
        inputs.validate()


def test_a_row_may_carry_its_own_slot_past_a_boundary():
    inputs = builder_with(StateGroup(10, every=4)).decode([4], block_ids=[[3, 3]])
    assert_state(inputs, {0: ([3], [3])})


def test_an_empty_row_needs_no_slot_and_clashes_with_none(kernel_device):
    table = ints([0], [2], [2], *[[0]] * 9).to(kernel_device)
    group = StateGroup(10)
    own = builder_with(group, device=kernel_device, block_tables=[table])
    for inputs in (
        builder_with(group, device=kernel_device).prefill(
            [0, 0, 1], [5] * 3, block_ids=[[], [2], [2]]
        ),
        own.prefill([0, 0, 1], [5] * 3, [0, 1, 2]),
    ):
        assert_state(inputs, {0: ([0, 2, 2], [0, 0, 2])}, ["_device"])
        inputs.validate()


def test_lookahead_asks_nothing_of_a_state_group(kernel_device):
    group, table = StateGroup(10, every=4), ints(*[[2, 0]] * 12).to(kernel_device)
    for inputs in (
        builder_with(group, device=kernel_device).decode([3], block_ids=[[2]], lookahead=3),
        builder_with(group, device=kernel_device, block_tables=[table]).decode(
            [3], [0], lookahead=3
        ),
    ):
        assert_state(inputs, {0: ([2], [2])}, ["_device"])


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize(
    ("prefixes", "table", "message"),
    [
        ([0, 0], [[3], [3]], "rows 0 and 1 both write slot 3 of state group 0"),
        ([2, 2], [[3], [3]], "rows 0 and 1 both write slot 3"),  # a hit between two boundaries
        ([4, 3], [[3, 5], [3]], "row 0 reads slot 3 of state group 0, which row 1 writes"),
        ([4, 4], [[3, 3], [3, 5]], "row 1 reads slot 3 of state group 0, which row 0 writes"),
        ([1, 4], [[3], [0, 5]], "row 1.*no slot at index 0 for its state after 4 tokens"),
        ([1, 4], [[3], [5]], "row 1.*no slot at index 1 for its state after 5 tokens"),
        ([0, 0], [[-1], [5]], "row 0.*no slot at index 0"),
    ],
)
def test_a_refused_step_changes_nothing(stateful, prefixes, table, message):
    builder = builder_with(StateGroup(10, every=4))
    before = builder.decode([1], block_ids=[[9]])
    for request, row in enumerate(table):
        builder.blocks.assign(request, row)
    with pytest.raises(ValueError, match=message):
        builder.decode(
            prefixes, **{"request_indices": [0, 1]} if stateful else {"block_ids": table}
        )
    assert_state(before, {0: ([9], [9])})


def test_a_released_request_is_refused_and_a_slot_out_of_range_until_the_group_grows():
    builder = builder_with(StateGroup(10))
    builder.blocks.assign(2, [4])
    builder.decode([0], [2])
    builder.blocks.release(2)
    with pytest.raises(ValueError, match=r"row 0 \(request 2\), group 0: no slot"):
        builder.decode([1], [2])
    with pytest.raises(ValueError, match=r"slot 10 at index 0 is outside -1 to 9 \(num_slots=10"):
        builder.blocks.assign(0, [10])
    builder.set_num_blocks(11)
    assert builder.config.groups == (StateGroup(11),)
    assert_state(builder.decode([1], block_ids=[[10]]), {0: ([10], [10])})


@pytest.mark.parametrize(
    ("group", "row", "message"),
    [
        (0, [0, 5], "needs in group 0 is missing"),
        (0, [4, 10], "id in its table of group 0 is outside"),
        (1, [7, 0], "needs in group 1 is missing"),
    ],
)
def test_a_row_that_the_device_refuses_touches_no_state(kernel_device, group, row, message):
    tables = [ints([1, 2], [4, 5], *[[0, 0]] * 10).to(kernel_device) for _ in range(2)]
    tables[group][1] = ints(*row)
    groups = StateGroup(10, every=4), CacheGroup(4, 10)
    inputs = builder_with(*groups, device=kernel_device, block_tables=tables).decode([4, 4], [0, 1])
    assert_state(inputs, {0: ([1, 0], [2, 0])}, ["_device"])
    assert inputs.for_group(1).slot_mapping_device.tolist() == [8, -1]
    with pytest.raises(RefusedRowsError, match=f"row 1.*{message}"):
        inputs.validate()


def test_an_engines_table_wider_than_a_tile_shows_only_the_two_slots(kernel_device):
    width = COPY_TILE + 9
    table = torch.full((1, width), 2**30, dtype=torch.int32, device=kernel_device)
    table[0, 3], table[0, -1] = 4, 5
    config = BatchConfig(1, width, width, [StateGroup(6, every=1)], kernel_device)
    inputs = InputsBuilder(config, [table]).prefill([width - 4], [4], [0])
    assert_state(inputs, {0: ([4], [5])}, ["_device"])
    assert inputs.kv_cache_block_id_device.nonzero().tolist() == [[0, 3], [0, width - 1]]


def test_more_rows_than_one_round_of_the_kernel(device):
    rows, groups = ROWS.value + 9, [StateGroup(5000), StateGroup(5000, every=3)]
    tables = [torch.arange(1, 1 + rows * n, dtype=torch.int32).view(rows, n) for n in (1, 3)]
    config = BatchConfig(rows, 2 * rows, 9, groups, device)
    builder = InputsBuilder(config, [table.to(device) for table in tables])
    new, cached = [row % 3 for row in range(rows)], [row % 7 for row in range(rows)]
    with no_sync():
        inputs = builder.prefill(new, cached, range(rows))
    slots = {g: expected_state(groups[g], new, cached, tables[g].tolist()) for g in range(2)}
    assert_state(inputs, slots, ["_device"])


@pytest.mark.parametrize("compiled", [False, True])
def test_what_would_roll_a_state_back_is_refused(compiled):
    builder = builder_with(CacheGroup(4, 10), StateGroup(10))
    for group in range(2):
        builder.blocks.assign(0, [1], group)
    inputs = builder.decode([1], [0], unconfirmed=[0])
    wrap = partial(torch.compile, fullgraph=True, backend="aot_eager") if compiled else lambda f: f
    for call in (
        lambda: builder.decode([2], [0], unconfirmed=1),
        partial(wrap(lambda step: step.reject(ints(0))), inputs),
        partial(wrap(lambda step: step.next_decode().kv_lengths_device + 1), inputs),
        StaticInputs(builder.config).view(1, 1).next_decode,
    ):
        with pytest.raises(ValueError, match=r"group 1 is a StateGroup.*can't be rolled back"):
            call()


def test_attention_takes_only_a_cache_group():
    builder = builder_with(StateGroup(10), CacheGroup(4, 10))
    inputs, x = builder.decode([0], block_ids_by_group=[[[1]], [[2]]]), torch.ones(1, 1, 8)
    cache = torch.zeros(2, 10, 4, 1, 8)
    with pytest.raises(ValueError, match="group 0, which is a StateGroup"):
        Attention(1, 1, 8)(x, x, x, inputs, cache)
    static = StaticInputs(builder.config)
    hand_filled = inputs.clone()
    hand_filled.slot_mapping_by_group = hand_filled.slot_mapping_device_by_group = None
    static.copy_from(hand_filled)
    for step in inputs, hand_filled, static.view(1, 1):
        assert torch.equal(Attention(1, 1, 8, group=1)(x, x, x, step, cache.zero_()), x)
        assert cache[0, 2, 0].all()
    assert_state(static.view(1, 1), {0: ([0], [1])})


def two_rows(device="cpu"):
    builder = builder_with(CacheGroup(4, 10), StateGroup(10, every=4), device=device)
    return builder.prefill([3, 2], [0, 4], block_ids_by_group=[[[7], [2, 9]], [[1], [5, 6]]])


@pytest.mark.parametrize(
    "duplicate", [PyAttentionInputs.clone, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_keep_the_groups_and_can_be_edited(device, duplicate):
    inputs = two_rows(device)
    kept = duplicate(inputs.for_group(1))
    assert (kept.config, kept.slot_mapping) == (inputs.config, None)
    kept.validate()
    kept.state_source[1] = 4
    kept.upload()
    assert_state(kept, {1: ([0, 4], [1, 6])})
    assert_state(inputs, {1: ([0, 5], [1, 6])})
    with pytest.raises(ValueError, match=r"state_source_by_group\[1\]\[1\] is 4, but .* make it 5"):
        kept.validate()


def test_an_edited_step_is_checked_as_it_is_uploaded(device):
    inputs = two_rows(device).for_group(1)
    inputs.state_target[0] = 10
    with pytest.raises(ValueError, match="state_target holds 10, but the cache has 10 slots"):
        inputs.upload()
    inputs.state_target[0] = 9
    inputs.upload()
    assert inputs.state_target_device.tolist() == [9, 6]


@pytest.mark.parametrize(("source", "target"), [((0, 0), (3, 3)), ((3, 0), (1, 3))])
def test_validate_finds_a_shared_target(source, target):
    inputs = PyAttentionInputs("cpu", state_source=ints(*source), state_target=ints(*target))
    with pytest.raises(ValueError, match=r"state_target\[1\] is 3, which row 0 uses too"):
        inputs.validate()


def test_repr_and_show_give_the_slots():
    inputs, file = two_rows(), io.StringIO()
    header, _, last = repr(inputs.for_group(1)).splitlines()[1:4]
    assert header.split()[-3:] == ["state_source", "state_target", "blocks"]
    assert last.split()[-4:] == ["5", "6", "5", "6"]
    show(inputs, file=file)
    assert all(text in file.getvalue() for text in ("state of group 1", "0 -> 1", "5 -> 6"))


def test_copy_from_drops_nothing_in_silence(graph_device):
    config = two_rows(graph_device).config
    static, slots = StaticInputs(config), ints(1)
    for fields, message in [
        ({"state_source": slots}, "state_source for group 0, which is not a StateGroup"),
        ({"slot_mapping_by_group": [None, slots.long()]}, "group 1, which is not a CacheGroup"),
        ({"state_target_by_group": [None, None, slots]}, "the source has 3 cache groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            static.copy_from(PyAttentionInputs(graph_device, **fields))
    other = builder_with(CacheGroup(4, 10), CacheGroup(4, 10), device=graph_device)
    with pytest.raises(ValueError, match=r"cache group 1 is .* in the source, but \(num_slots=10"):
        static.copy_from(other.decode([]))
    static.copy_from(PyAttentionInputs(graph_device, state_target_by_group=[None, slots]))
    assert static.view(2, 2).for_group(1).state_target_device.tolist() == [1, 0]


@pytest.mark.parametrize("settings", [(1,), (4, 0), (True,), (4, 2.5)])
def test_a_state_group_checks_its_sizes(settings):
    with pytest.raises(ValueError, match="StateGroup"):
        StateGroup(*settings)
