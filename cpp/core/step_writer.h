// The builder's columns: check a step, fill a slot from it and launch that.
#pragma once

#include "checker.h"
#include "cpu_lengths.h"
#include "loader.h"

namespace attn_inputs {

// One group's row of blocks for each request, on the device.
struct RequestTable {
  int32_t* ids;
  int64_t row_stride, width;
};

// What the builder keeps on the device besides its columns.
struct WriterMemory {
  std::vector<RequestTable> request_tables;
  int32_t* shown;   // groups × max_batch_size; see `GatherJob`
  int32_t* faults;  // likewise; null unless the request tables are the engine's own
  Records records;
  const TablePlace* tables;
  // Fields × `one_token_bytes`: the values that all decode steps share. See `follows_from_inputs`.
  HostDeviceTensor<char*> one_token;
  int64_t one_token_bytes;
  int64_t ids_per_slot;  // room for block ids in one upload; it holds at least a whole row
};

class StepWriter : public Columns {
 public:
  StepWriter(std::shared_ptr<Ring> ring, const std::vector<ColumnLayout>& layouts, Limits limits,
             std::vector<CacheGroup> groups, WriterMemory memory)
      : Columns(std::move(ring), layouts),
        limits(limits),
        store(std::move(groups), static_cast<int32_t>(memory.records.max_requests)),
        keeper(memory.records, limits.max_batch_size),
        extras(all.size()),
        checker_(limits, store),
        memory_(std::move(memory)) {
    fill_one_token_step();
  }

  bool reads_engine_tables() const { return memory_.faults != nullptr; }
  const Step& current() const { return step_; }

  void release(int64_t request) {
    store.release(request);
    keeper.forget(request);
  }

  // It only grows, so the ids that were accepted stay good.
  void set_num_blocks(int64_t group, int32_t count) {
    if (const int32_t had = store.checked_group(group).num_blocks; count < had) {
      refuse("num_blocks can only grow, but group ", group, " has ", had, " and was given ", count,
             ". Start with the fewest blocks that the largest step needs");
    }
    checker_.make_room(count);
    store.set_num_blocks(group, count);
  }

  // Throws for a `next` that breaks a rule, and changes nothing.
  void check() {
    checker_.check_rows(next, step_);
    keeper.check(next);
    if (!reads_engine_tables()) checker_.check_blocks(next);
  }

  // Makes `next`, once checked, the current step. `loader` has not been used yet.
  void upload(Loader& loader) {
    begin_step();
    std::swap(step_, next);
    lengths_are_bounds[false] = lengths_are_bounds[true] = step_.bounded;

    // Ids that one slot can't hold go ahead, so the fields always travel last.
    size_t done = 0;
    for (; step_.unsynced_ids > memory_.ids_per_slot; loader.next_slot()) {
      done = send_changes(loader, done);
    }
    add_columns(loader);
    send_changes(loader, done);
    keeper.note(step_, step());
    const RowsJob& job = loader.slot().rows();
    if (job.resolves && ring().runs_at_once()) resolve_on_cpu(job);
  }

  void keep_rows(int group, std::vector<KeptRow>& rows) override {
    rows.resize(step_.rows());
    for (int64_t row = 0; row < step_.rows(); ++row) {
      if (step_.stateful) {
        const KeptRow& uploaded = store.requests(group)[step_.request_indices[row]].uploaded;
        rows[row].keep(uploaded.owner, uploaded.blocks);
      } else {
        rows[row].keep(step_.given_ids, step_.changes[group * step_.rows() + row].blocks);
      }
    }
  }

  const Limits limits;
  BlockStore store;
  RecordKeeper keeper;
  Step next;                              // a refused step must leave the current one readable
  std::vector<std::vector<char>> extras;  // by column: what `next` gives it, or nothing

 private:
  bool resolves() const { return step_.bounded || (reads_engine_tables() && step_.rows() > 0); }

  char* one_token_start(Side side, int field) const {
    return memory_.one_token.on(side) + field * memory_.one_token_bytes;
  }

  void fill_one_token_step() {
    Lengths ones{Ints(limits.max_batch_size, 1), Ints(limits.max_batch_size)};
    ones.measure();
    FillTargets targets;
    for (int field = 0; field < kFieldCount; ++field) {
      targets.start[field] = one_token_start(Side::Host, field);
    }
    fill_from_inputs(ones, targets);
  }

  // Whether the host leaves this field to the device.
  bool is_left_to_device(const Column& column) const {
    if (kFields[column.field].needs_prefix && step_.bounded) return true;
    return kFields[column.field].by_group() && resolves() && reads_engine_tables();
  }

  void add_columns(Loader& loader) {
    const Lengths& lengths = step_.lengths;
    FillTargets targets;
    const int32_t* written = step_.written_blocks.data();
    for (Column& column : all) {
      if (column.is_constant()) continue;
      if (column.field == Column::kExtra) {
        const std::vector<char>& given = extras[index_of(column)];
        const int64_t count = static_cast<int64_t>(given.size()) / column.item_bytes;
        loader.add_from_host(column, {given.data(), 1, count});
        continue;
      }
      const auto field = static_cast<Field>(column.field);
      const int64_t count = column.length(lengths.totals);
      column.is_set = field != Field::request_indices || step_.stateful;
      if (is_left_to_device(column)) {
        column.host_source = HostSource::Unknown;
        if (!column.is_table()) loader.add(column, {});
      } else if (column.is_table()) {
        column.host_source = HostSource::BlockRows;
      } else if (!column.is_set) {
        loader.add_from_host(column, {});
      } else if (field == Field::state_source || field == Field::state_target) {
        const Ints& slots =
            field == Field::state_source ? step_.state_sources : step_.state_targets;
        const auto* const own = reinterpret_cast<const char*>(slots.data() + column.group * count);
        loader.add_from_host(column, {own, 1, count});
      } else if (lengths.one_token_each && follows_from_inputs(field)) {
        Loader::show(column, {one_token_start(Side::Host, column.field), 1, count});
        loader.add(column, {one_token_start(Side::Device, column.field), 1, count});
      } else {
        void*& start = targets[field];
        start = targets[first_with_values_of(field, lengths.one_token_each)];
        if (start == nullptr || column.group > 0) {
          start = loader.slot().take(count * column.item_bytes);
        }
        loader.add_staged(column, static_cast<char*>(start), count);
        if (field != Field::slot_mapping) continue;
        written = fill_checked_slots(step_, store.groups()[column.group], written,
                                     targets.of<Field::slot_mapping>());
      }
    }
    if (!lengths.one_token_each) fill_from_inputs(lengths, targets);
    if (!step_.bounded) fill_from_prefixes(lengths, targets), fill_positions(lengths, targets);
    if (step_.stateful) fill_requests(step_, store.max_requests(), targets);
    add_rows_job(loader.slot(), targets);
  }

  void add_rows_job(Slot& slot, const FillTargets& targets) {
    RowsJob& job = slot.rows();
    job.step = step();
    job.max_requests = store.max_requests();
    job.records = memory_.records.lengths;
    if (!step_.stateful) return;

    const auto staged = [&](const Ints& values, auto zero) {
      auto* const start = slot.take_items<decltype(zero)>(values.size());
      std::copy(values.begin(), values.end(), start);
      return slot.staged(start);
    };
    job.rows = step_.rows();
    // The field shows padding for an empty row, so a step that may have one sends its own list.
    job.requests = step_.lengths.one_token_each ? slot.staged(targets.of<Field::request_indices>())
                                                : staged(step_.request_indices, int64_t{});
    job.input = step_.lengths.one_token_each
                    ? reinterpret_cast<const int32_t*>(
                          one_token_start(Side::Device, static_cast<int>(Field::input_lengths)))
                    : slot.staged(targets.of<Field::input_lengths>());
    job.prefix = step_.bounded ? staged(step_.lengths.prefix, 0)
                               : slot.staged(targets.of<Field::prefix_lengths>());
    if (!(job.resolves = resolves())) return;
    step_.unconfirmed.resize(step_.rows());
    job.unconfirmed = staged(step_.unconfirmed, 0);
    job.tokens = step_.lengths.totals.tokens;
    job.lookahead = step_.lookahead;
    job.max_seq_len = limits.max_seq_len;
  }

  void resolve_on_cpu(const RowsJob& job) {
    DerivedFields fields{{}, 0, memory_.tables, 0};
    for (const Column& column : all) {
      if (column.field == Column::kExtra) continue;
      void*& start = fields.targets.start[column.field];
      if (start == nullptr) start = column.device;
      // A field's groups lie evenly spaced, so the second one's offset is the stride.
      const int64_t offset = (column.device - static_cast<char*>(start)) / column.item_bytes;
      if (column.is(Field::slot_mapping) && ++fields.groups == 2) fields.slot_stride = offset;
      if (column.is(Field::state_source) && ++fields.state_groups == 2)
        fields.state_stride = offset;
    }
    run_resolve(job, memory_.records, fields, memory_.faults, limits.max_batch_size);
  }

  // Sends the slot with the changes from `first` on that fit, and returns where it stopped.
  size_t send_changes(Loader& loader, size_t first) {
    const size_t end = add_gathers(loader.slot(), first);
    loader.send();
    // Only now: if the launch raised, the next step must send them again.
    for (size_t i = first; step_.stateful && i < end; ++i) {
      const ChangedRow& change = step_.changes[i];
      store.mark_uploaded(change.group, step_.request_indices[change.row], change.position);
    }
    return end;
  }

  // Adds `step_.changes` from `first` on, while their ids fit, with the unchanged rows between
  // them. Returns where it stopped.
  size_t add_gathers(Slot& slot, size_t first) {
    const std::vector<ChangedRow>& changes = step_.changes;
    const int64_t room = memory_.ids_per_slot;
    size_t end = changes.size();
    int64_t id_count = step_.unsynced_ids;
    if (id_count > room) {
      for (end = first, id_count = 0; id_count + changes[end].unsynced() <= room; ++end) {
        id_count += changes[end].unsynced();
      }
    }
    step_.unsynced_ids -= id_count;

    const int64_t rows = step_.rows();
    const auto place = [&](size_t i) { return changes[i].group * rows + changes[i].row; };
    const int64_t from = first == 0 ? 0 : place(first);
    const int64_t to = end == changes.size() ? groups() * rows : place(end);
    auto* const entries = slot.take_items<int32_t>(to - from);
    for (int group = 0; group < groups(); ++group) {
      const int64_t first_row = std::max<int64_t>(from - group * rows, 0);
      const int64_t end_row = std::min(to - group * rows, rows);
      if (rows > 0 && first_row >= end_row) continue;
      int32_t* const own = entries + (group * rows + first_row - from);
      if (step_.stateful) {
        std::copy_n(step_.request_indices.data() + first_row, end_row - first_row, own);
      }
      // Whoever has a group's last row also empties the rows after it.
      slot.add(gather_job(group, slot.staged(own), first_row,
                          end_row == rows ? limits.max_batch_size : end_row));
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

  GatherJob gather_job(int group, const int32_t* entries, int64_t first_row, int64_t end_row) {
    const auto table = [&](Field field) {
      return reinterpret_cast<int32_t*>(find(field, group)->device);
    };
    const CacheGroup& about = store.groups()[group];
    const RequestTable& requests = memory_.request_tables[group];
    const int64_t by_row = int64_t{group} * limits.max_batch_size;
    return {entries,
            first_row,
            end_row,
            step_.rows(),
            requests.ids,
            requests.row_stride,
            table(Field::kv_cache_block_id),
            table(Field::kv_cache_kernel_block_id),
            memory_.shown + by_row,
            about.width,
            about.split,
            memory_.faults ? memory_.faults + by_row : nullptr,
            requests.width,
            about.block_size,
            about.window,
            about.num_blocks,
            about.is_state};
  }

  StepChecker checker_;
  WriterMemory memory_;
  Step step_;
};

}  // namespace attn_inputs
