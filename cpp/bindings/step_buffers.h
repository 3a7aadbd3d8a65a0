// The builder's buffers: read the arguments, check them, fill a slot and launch it.
#pragma once

#include "inputs.h"
#include "integers.h"

namespace attn_inputs::bindings {

class StepBuffers : public Buffers {
 public:
  // `ids_per_slot` is the room for block ids in one upload; it holds at least a whole row.
  StepBuffers(std::shared_ptr<Ring> ring, const Layout& layout, py::object allocate_host,
              py::object config, py::object device, Limits limits, BlockStore store,
              std::vector<Memory> request_tables, Memory shown, int64_t ids_per_slot)
      : Buffers(std::move(ring), layout, std::move(allocate_host), std::move(config),
                std::move(device)),
        limits_(limits),
        store_(std::move(store)),
        checker_(limits, store_),
        request_tables_(std::move(request_tables)),
        shown_(std::move(shown)),
        ids_per_slot_(ids_per_slot) {}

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
    checker_.check(next_);
    upload();
    return std::make_unique<Inputs>(Inputs::Kind::Step, self, *this, phase, step_.totals);
  }

  void note_graph_read(Buffer& buffer, Phase, py::handle, int64_t) override {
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
    begin_step();
    std::swap(step_, next_);
    store_.recycle_replaced();

    // Ids that one slot can't hold go ahead, so the fields always travel last.
    int64_t done = 0;
    while (step_.unsynced_ids > ids_per_slot_) {
      done = add_gathers(slot, done);
      ring().launch(slot);
      slot = ring().acquire();
    }
    add_fields(slot);
    add_gathers(slot, done);
    ring().launch(slot);
  }

  void add_fields(Slot& slot) {
    FillTargets targets;
    for (Buffer& buffer : buffers_) {
      const FieldInfo& field = buffer.field();
      if (field.is_table()) buffer.host_kind = Buffer::Host::Callback;
      if (field.is_table() || field.shape == Shape::Layers) continue;

      const int64_t count = length_of(buffer, step_.totals), bytes = count * field.item_bytes;
      void*& start = targets.start[static_cast<int>(buffer.id)];
      if (buffer.group == 0) start = slot.take(bytes * (field.by_group() ? groups() : 1));
      const char* const values = static_cast<char*>(start) + buffer.group * bytes;
      buffer.host_values = {values, 1, count};
      slot.add(buffer.copy_from({slot.staged(values), 1, count}));
    }
    fill(step_, store_.groups(), targets);
  }

  // Adds the rows of `step_.blocks` from `first` on, while their ids fit. Returns where it stopped.
  int64_t add_gathers(Slot& slot, int64_t first) {
    const int64_t rows = step_.totals.rows;
    auto end = static_cast<int64_t>(step_.blocks.size());
    int64_t id_count = step_.unsynced_ids;
    if (id_count > ids_per_slot_) {
      const auto unsynced = [&](int64_t i) { return step_.blocks[i].count - step_.blocks[i].synced; };
      for (end = first, id_count = 0; id_count + unsynced(end) <= ids_per_slot_; ++end) {
        id_count += unsynced(end);
      }
    }
    step_.unsynced_ids -= id_count;
    auto* entries = reinterpret_cast<GatherRow*>(slot.take((end - first) * sizeof(GatherRow)));
    auto* ids = reinterpret_cast<int32_t*>(slot.take(id_count * sizeof(int32_t)));

    for (int group = 0; group < groups(); ++group) {
      const int64_t first_row = std::max<int64_t>(first - group * rows, 0);
      const int64_t end_row = std::min(end - group * rows, rows);
      if (rows > 0 && first_row >= end_row) continue;
      // Whoever has a group's last row also empties the rows after it.
      slot.add(gather_job(group, slot.staged(entries), first_row,
                          end_row == rows ? limits_.max_batch_size : end_row));
      ids = write_rows(slot, group, first_row, end_row, entries, ids);
      entries += end_row - first_row;
    }
    return end;
  }

  int32_t* write_rows(const Slot& slot, int group, int64_t first_row, int64_t end_row,
                      GatherRow* __restrict entries, int32_t* ids) {
    const RowBlocks* const blocks = step_.blocks.data() + group * step_.totals.rows;
    const int32_t* const request_of = step_.stateful ? step_.request_indices.data() : nullptr;
    RequestBlocks* const requests = store_.requests(group);
    auto next_id = static_cast<int32_t>(slot.offset_of(ids) / sizeof(int32_t));
    for (int64_t row = first_row; row < end_row; ++row) {
      const auto [row_ids, count, synced] = blocks[row];
      const int32_t request = request_of ? request_of[row] : -1;
      *entries++ = {request, synced, count, next_id};
      if (count == synced) continue;
      ids = std::copy(row_ids + synced, row_ids + count, ids);
      next_id += count - synced;
      if (request >= 0) {
        requests[request].synced = count;
        requests[request].lent = true;
      }
    }
    return ids;
  }

  GatherJob gather_job(int group, const char* entries, int64_t first_row, int64_t end_row) {
    const auto ints = [](const Memory& memory) { return reinterpret_cast<int32_t*>(memory.data()); };
    return {reinterpret_cast<const GatherRow*>(entries),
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
      const RowBlocks& blocks = step_.blocks[buffer.group * rows + row];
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
  int64_t ids_per_slot_;
  Step step_, next_;  // a refused step must leave the current one readable
  Ints requests_, ids_;
};

}  // namespace attn_inputs::bindings
