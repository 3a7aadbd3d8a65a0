// The builder's buffers: read the arguments, check them, fill a slot and launch it.
#pragma once

#include <attn_inputs/checker.h>

#include "inputs.h"
#include "integers.h"

namespace attn_inputs::bindings {

class StepBuffers : public Buffers {
 public:
  // `ids_per_slot` is the room for block ids in one upload; it holds at least a whole row.
  StepBuffers(std::shared_ptr<Ring> ring, const Layout& layout, py::object allocate_host,
              py::object config, py::object device, Limits limits, BlockStore store,
              std::vector<Memory> request_tables, Memory shown, HostDeviceTensor<Memory> one_token,
              int64_t ids_per_slot)
      : Buffers(std::move(ring), layout, std::move(allocate_host), std::move(config),
                std::move(device)),
        limits_(limits),
        store_(std::move(store)),
        checker_(limits, store_),
        request_tables_(std::move(request_tables)),
        shown_(std::move(shown)),
        one_token_(std::move(one_token)),
        ids_per_slot_(ids_per_slot) {
    fill_one_token_step();
  }

  void assign(py::handle request, py::handle ids, py::handle group) {
    const Ring::Turn turn(ring());
    const int64_t index = read_integer(group, "group");
    const Argument argument{"block_ids", store_.checked_group(index).width,
                            "the blocks in max_seq_len"};
    store_.assign(read_integer(request, "request_index"), index,
                  [&](Ints& row) { read_integers(ids, argument, row); });
  }

  void append(py::handle requests, py::handle ids, py::handle group) {
    const Ring::Turn turn(ring());
    const int64_t index = read_integer(group, "group");
    const int64_t room = int64_t{store_.checked_group(index).width} * store_.max_requests();
    const char* const limit = "the blocks that all requests can hold";
    read_one_or_more(requests, {"request_indices", room, limit}, requests_);
    read_one_or_more(ids, {"block_ids", room, limit}, ids_);
    store_.append(requests_, ids_, index);
  }

  void release(py::handle request) {
    const Ring::Turn turn(ring());
    store_.release(read_integer(request, "request_index"));
  }

  std::unique_ptr<Inputs> build(py::handle self, Phase phase, py::handle input_lengths,
                                py::handle prefix_lengths, py::handle request_indices,
                                py::handle block_ids, py::handle block_ids_by_group) {
    const Ring::Turn turn(ring());
    refuse_in_capture();
    read_lengths(phase, input_lengths, prefix_lengths);
    read_blocks(request_indices, block_ids, block_ids_by_group);
    checker_.check(next_, step_);
    upload();
    return std::make_unique<Inputs>(Inputs::Kind::Step, self, *this, phase, step_.totals);
  }

  void note_graph_read(Buffer& buffer, py::handle, int64_t) override {
    if (buffer.id == Field::padding_offset && in_capture()) {
      refuse<std::runtime_error>("padding_offset_device depends on the step's own max_seqlen, ",
                                 "which a graph would freeze. Use batch_id_per_token_device and ",
                                 "cu_seqlens_device");
    }
  }

 private:
  Argument per_row(const char* name) const {
    return {name, limits_.max_batch_size, "max_batch_size"};
  }

  void read_lengths(Phase phase, py::handle input_lengths, py::handle prefix_lengths) {
    if (phase != Phase::Decode) {
      read_integers(input_lengths, per_row("input_lengths"), next_.input_lengths);
    }
    if (phase == Phase::Prefill && prefix_lengths.is_none()) {
      next_.prefix_lengths.assign(next_.input_lengths.size(), 0);
    } else {
      read_integers(prefix_lengths, per_row("prefix_lengths"), next_.prefix_lengths);
    }
    if (phase == Phase::Decode) next_.input_lengths.assign(next_.prefix_lengths.size(), 1);
  }

  void read_blocks(py::handle request_indices, py::handle table, py::handle tables) {
    const auto rows = static_cast<int64_t>(next_.input_lengths.size());
    const int sources = !request_indices.is_none() + !table.is_none() + !tables.is_none();
    if (sources > 1 || (sources == 0 && groups() > 0 && rows > 0)) {
      refuse("pass exactly one of request_indices, block_ids and block_ids_by_group");
    }
    next_.stateful = !request_indices.is_none();
    next_.given_ends.clear();
    if (next_.stateful) {
      read_integers(request_indices, per_row("request_indices"), next_.request_indices);
    } else if (!table.is_none()) {
      if (groups() != 1) {
        refuse("block_ids is for one cache group, but the config has ", groups(),
               groups() > 1 ? "; pass block_ids_by_group" : "");
      }
      read_group(table, "block_ids", 0);
    } else if (!tables.is_none()) {
      if (!is_list_or_tuple(tables) && !as_integer_array(tables, {"block_ids_by_group"})) {
        refuse<py::type_error>("block_ids_by_group must be a list of tables, not ",
                               type_name(tables));
      }
      if (py::len(tables) != static_cast<size_t>(groups())) {
        refuse("block_ids_by_group has ", py::len(tables), " tables, but the config has ", groups(),
               " cache groups");
      }
      for (int group = 0; group < groups(); ++group) {
        const py::object one = tables[py::int_(group)];
        read_group(one, text("block_ids_by_group[", group, "]").c_str(), group);
      }
    }
  }

  void read_group(py::handle table, const char* name, int group) {
    // Engines round their tables up, so a row may run on in padding, within reason.
    const int64_t limit = 2 * int64_t{store_.groups()[group].width} + 65536;
    read_table(table, static_cast<int64_t>(next_.input_lengths.size()),
               {name, limit, "the longest padded row"}, next_.given_ids, next_.given_ends);
  }

  void upload() {
    Slot slot = ring().acquire();
    if (blank) refuse_in_capture();  // begun by another thread during the wait
    begin_step();
    std::swap(step_, next_);
    store_.recycle_replaced();

    // Ids that one slot can't hold go ahead, so the fields always travel last.
    size_t done = 0;
    while (step_.unsynced_ids > ids_per_slot_) {
      done = send_changes(slot, done);
      slot = ring().acquire();
    }
    add_fields(slot);
    send_changes(slot, done);
    for (Buffer& buffer : buffers_) {
      if (buffer.field().is_table()) buffer.host_kind = Buffer::Host::Callback;
    }
  }

  // Launches the slot with the changes from `first` on that fit, and returns where it stopped.
  size_t send_changes(Slot& slot, size_t first) {
    const size_t end = add_gathers(slot, first);
    ring().launch(slot);
    // Only now: if the launch raised, the next step must send them again.
    for (size_t i = first; step_.stateful && i < end; ++i) {
      const ChangedRow& change = step_.changes[i];
      store_.mark_uploaded(change.group, step_.request_indices[change.row], change.position);
    }
    return end;
  }

  // Where a field starts in either side of `one_token_`.
  static char* one_token_start(const Memory& side, Field field) {
    return side.data() + static_cast<int>(field) * side.tensor().shape[1];
  }

  void fill_one_token_step() {
    Step step;
    step.input_lengths.assign(limits_.max_batch_size, 1);
    step.totals = {limits_.max_batch_size, limits_.max_batch_size, 0, 1, 0};
    FillTargets targets;
    for (int field = 0; field < kFieldCount; ++field) {
      targets.start[field] = one_token_start(one_token_.host, static_cast<Field>(field));
    }
    fill_from_inputs(step, targets);
  }

  void add_fields(Slot& slot) {
    FillTargets targets;
    for (Buffer& buffer : buffers_) {
      const FieldInfo& field = buffer.field();
      if (field.is_table() || field.shape == Shape::Layers) continue;

      const int64_t count = length_of(buffer, step_.totals), bytes = count * field.item_bytes;
      const char *on_host, *on_device;
      if (step_.one_token_each && follows_from_inputs(buffer.id)) {
        on_host = one_token_start(one_token_.host, buffer.id);
        on_device = one_token_start(one_token_.device, buffer.id);
      } else {
        void*& start = targets.start[static_cast<int>(buffer.id)];
        start =
            targets.start[static_cast<int>(first_with_values_of(buffer.id, step_.one_token_each))];
        if (start == nullptr) start = slot.take(bytes * (field.by_group() ? groups() : 1));
        on_host = static_cast<char*>(start) + buffer.group * bytes;
        on_device = slot.staged(on_host);
      }
      buffer.host_values = {on_host, 1, count};
      slot.add(buffer.copy_from({on_device, 1, count}));
    }
    if (!step_.one_token_each) fill_from_inputs(step_, targets);
    fill_from_prefixes(step_, store_.groups(), targets);
  }

  // Adds `step_.changes` from `first` on, while their ids fit, with the unchanged rows between
  // them. Returns where it stopped.
  size_t add_gathers(Slot& slot, size_t first) {
    const std::vector<ChangedRow>& changes = step_.changes;
    size_t end = changes.size();
    int64_t id_count = step_.unsynced_ids;
    if (id_count > ids_per_slot_) {
      for (end = first, id_count = 0; id_count + changes[end].unsynced() <= ids_per_slot_; ++end) {
        id_count += changes[end].unsynced();
      }
    }
    step_.unsynced_ids -= id_count;

    const int64_t rows = step_.totals.rows;
    const auto place = [&](size_t i) { return changes[i].group * rows + changes[i].row; };
    const int64_t from = first == 0 ? 0 : place(first);
    const int64_t to = end == changes.size() ? groups() * rows : place(end);
    auto* const entries = slot.take_items<int32_t>(to - from);
    for (int group = 0; group < groups(); ++group) {
      const int64_t first_row = std::max<int64_t>(from - group * rows, 0);
      const int64_t end_row = std::min(to - group * rows, rows);
      if (rows > 0 && first_row >= end_row) continue;
      int32_t* const own = entries + (group * rows + first_row - from);
      if (step_.stateful)
        std::copy_n(step_.request_indices.data() + first_row, end_row - first_row, own);
      // Whoever has a group's last row also empties the rows after it.
      slot.add(gather_job(group, slot.staged(own), first_row,
                          end_row == rows ? limits_.max_batch_size : end_row));
    }

    auto* record = slot.take_items<RowChange>(end - first);
    auto* ids = slot.take_items<int32_t>(id_count);
    for (size_t i = first; i < end; ++i, ++record) {
      const ChangedRow& change = changes[i];
      const int32_t request = step_.stateful ? step_.request_indices[change.row] : -1;
      entries[place(i) - from] = -slot.index_of(record);
      *record = {request, change.synced, change.blocks.count, slot.index_of(ids)};
      ids = std::copy_n(change.blocks.ids + change.synced, change.unsynced(), ids);
    }
    return end;
  }

  GatherJob gather_job(int group, const char* entries, int64_t first_row, int64_t end_row) {
    const auto ints = [](const Memory& memory) {
      return reinterpret_cast<int32_t*>(memory.data());
    };
    return {reinterpret_cast<const int32_t*>(entries),
            first_row,
            end_row,
            step_.totals.rows,
            ints(request_tables_[group]),
            ints(find(Field::kv_cache_block_id, group)->device),
            ints(find(Field::kv_cache_kernel_block_id, group)->device),
            ints(shown_) + int64_t{group} * limits_.max_batch_size,
            store_.groups()[group].width,
            store_.groups()[group].split};
  }

  int64_t write_host_table(Buffer& buffer, char* start) override {
    const int64_t rows = step_.totals.rows;
    const int64_t split = buffer.width / store_.groups()[buffer.group].width;
    auto* out = reinterpret_cast<int32_t*>(start);
    for (int64_t row = 0; row < rows; ++row, out += buffer.width) {
      const RowBlocks& blocks =
          step_.stateful ? store_.requests(buffer.group)[step_.request_indices[row]].uploaded
                         : step_.changes[buffer.group * rows + row].blocks;
      split_blocks(blocks.ids, blocks.count, split, out);
      std::fill(out + blocks.count * split, out + buffer.width, 0);
    }
    return rows * buffer.width;
  }

  Limits limits_;
  BlockStore store_;
  StepChecker checker_;
  std::vector<Memory> request_tables_;  // the device's copy of `store_`, by group
  Memory shown_;                        // groups × max_batch_size; see `GatherJob`
  HostDeviceTensor<Memory> one_token_;  // fields × bytes; see `follows_from_inputs`
  int64_t ids_per_slot_;
  Step step_, next_;  // a refused step must leave the current one readable
  Ints requests_, ids_;
};

}  // namespace attn_inputs::bindings
