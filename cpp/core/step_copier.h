// `StaticInputs`' columns: load any container's values as they are.
//
// Some sources hold sums that mean nothing to attention, such as the zeros of RTP-LLM's decode
// form. So those fields have a second column, `for_attention`, which only backends see.
#pragma once

#include <optional>

#include "loader.h"

namespace attn_inputs {

// What a source has for one column.
struct Load {
  std::optional<Strided> host, device;
  Columns* block_rows = nullptr;  // a table's host side, in place of `host`
  bool fills_gap = false;         // it was derived, since the source lacks it

  bool is_set() const { return host || device; }
  Strided values() const { return device ? *device : host.value_or(Strided{}); }
};

class StepCopier : public Columns {
 public:
  StepCopier(std::shared_ptr<Ring> ring, const std::vector<ColumnLayout>& layouts)
      : Columns(std::move(ring), layouts),
        loads(all.size()),
        loaded_(all.size()),
        block_rows_(groups()) {}

  static void check_fit(const Column& column, const Strided& values) {
    if (column.is_table() && (values.rows > column.capacity || values.columns > column.width)) {
      refuse(column.name, " of group ", column.group, " is ", values.rows, " x ", values.columns,
             ", but the config has room for ", column.capacity, " x ", column.width);
    }
    if (!column.is_table() && values.columns > column.items()) {
      refuse(column.name, " has ", values.columns, " entries, but the config has room for ",
             column.items());
    }
  }

  // The columns lie one after another.
  bool holds(const char* address) const {
    const Column& last = all.back();
    return address >= all.front().device &&
           address < last.device + last.capacity * last.entry_bytes();
  }

  // Makes `loads` the current step. The caller sends the last slot.
  void add_loads(Loader& loader, int64_t ids_per_slot) {
    begin_step();
    add_tables(loader, ids_per_slot);
    for (Column& column : all) {
      const Load& load = loads[index_of(column)];
      if (column.is_constant()) continue;
      column.is_set = load.is_set() && !load.fills_gap;
      if (column.is_table()) continue;
      if (!load.device) loader.add_from_host(column, load.values());
      if (load.device) loader.add(column, *load.device);
      if (load.device) column.host_source = HostSource::Unknown;
      if (load.device && load.host) keep_host_side(column, *load.host);
    }
  }

  // Call once the last slot has been sent.
  void finish() {
    for (const Column& column : all) {
      const Strided values = loads[index_of(column)].values();
      Loaded& loaded = loaded_[index_of(column)];
      loaded.rows = values.rows, loaded.columns = values.columns;
    }
  }

  // How many entries of a column the last source gave.
  int64_t loaded_length(const Column& column) const {
    const Loaded& loaded = loaded_[index_of(column)];
    return column.is_table() ? loaded.rows : loaded.columns / column.width;
  }

  void keep_rows(int group, std::vector<KeptRow>& rows) override { rows = block_rows_[group]; }

  std::vector<Load> loads;  // by column, during a call

 private:
  struct Loaded {
    int64_t rows = 0, columns = 0;  // the part that may hold values
    std::vector<char> host;         // see `keep_host_side`
  };

  // For a host side that isn't sent, or that the slot doesn't hold whole.
  void keep_host_side(Column& column, const Strided& values) {
    std::vector<char>& kept = loaded_[index_of(column)].host;
    kept.resize(std::max<size_t>(values.rows * values.columns * column.item_bytes, 1));
    Loader::show(column, pack(values, column.item_bytes, kept.data(), values.columns));
  }

  void add_tables(Loader& loader, int64_t ids_per_slot) {
    int64_t host_ids = 0;
    for (const Column& column : all) {
      const Load& load = loads[index_of(column)];
      if (column.is_table() && !load.device) host_ids += load.values().rows * load.values().columns;
    }
    // Keeping the host side of a table that the device already has costs more than all the rest.
    // Once there are graphs their plans have run, so it is kept only if it has been asked for.
    const bool has_graphs = std::any_of(all.begin(), all.end(), std::mem_fn(&Column::is_needed));
    int kept_group = -1;
    for (Column& column : all) {
      if (!column.is_table()) continue;
      const Load& load = loads[index_of(column)];
      Loaded& loaded = loaded_[index_of(column)];
      const Strided values = load.values();
      // Until the last upload is launched, both the old and the new ids may be there.
      loaded.rows = std::max(loaded.rows, values.rows);
      loaded.columns = std::max(loaded.columns, values.columns);
      Loader::show(column,
                   loader.add_table(column, values, !load.device, loaded.rows, loaded.columns));

      if (load.block_rows) {
        column.host_source = HostSource::BlockRows;
        if (column.group > kept_group) {  // a group's two tables show the same rows
          load.block_rows->keep_rows(column.group, block_rows_[kept_group = column.group]);
        }
      } else if (load.device && (!load.host || (has_graphs && !column.host_is_wanted))) {
        column.host_source = HostSource::Unknown;
      } else if (load.host && (load.device || host_ids > ids_per_slot)) {
        keep_host_side(column, *load.host);
      }
    }
  }

  std::vector<Loaded> loaded_;                    // by column
  std::vector<std::vector<KeptRow>> block_rows_;  // by group
};

}  // namespace attn_inputs
