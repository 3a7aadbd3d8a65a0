// Moves values into columns, in as few uploads as they fit. The builder, `copy_from` and a runner's
// tensors all load through this.
#pragma once

#include "columns.h"

namespace attn_inputs {

class Loader {
 public:
  // Waits for a slot. `ids_per_slot` is its room for host tables, and holds at least a whole row.
  explicit Loader(Ring& ring, int64_t ids_per_slot = 0)
      : ring_(ring), slot_(ring.acquire()), ids_per_slot_(ids_per_slot), ids_left_(ids_per_slot) {}

  Slot& slot() { return slot_; }
  void send() { ring_.launch(slot_); }

  // Sends what has been added, and goes on in the next slot.
  void send_ahead() {
    send();
    next_slot();
  }
  void next_slot() {
    slot_ = ring_.acquire();
    ids_left_ = ids_per_slot_;
  }

  // From memory that the device can read. Pads the column out to `entries`.
  void add(const ColumnLayout& column, const Strided& values, int64_t entries) {
    if (!slot_.has_room_for_copy()) send_ahead();
    CopyJob job = column.flat_copy(values, column.device, entries * column.width);
    const int64_t bytes = values.columns * column.item_bytes;
    const uint64_t sizes = reinterpret_cast<uintptr_t>(values.data) | column.entry_bytes() | bytes;
    if (sizes % 8 == 0 && column.padding == 0 && values.column_stride == 1) {
      job.item_bytes = 8;  // the device moves one item at a time, so wide entries go as words
      job.columns = bytes / 8;
      job.padded_columns = entries * column.entry_bytes() / 8;
    }
    slot_.add(job);
  }
  void add(const ColumnLayout& column, const Strided& values) {
    add(column, values, column.capacity);
  }

  // From `count` items in the slot, which are also the step's host side.
  void add_staged(Column& column, const char* start, int64_t count) {
    show(column, {start, 1, count});
    add(column, {slot_.staged(start), 1, count});
  }

  // From anywhere on the host.
  void add_from_host(Column& column, const Strided& values) {
    char* const start = slot_.take(values.columns * column.item_bytes);
    pack(values, column.item_bytes, start, values.columns);
    add_staged(column, start, values.columns);
  }

  // Zeroes the rest of `rows` × `columns`. A host table that the slot can't hold goes ahead, some
  // rows at a time. Returns where the last of it lies in the slot.
  Strided add_table(const Column& column, Strided rest, bool on_host, int64_t rows,
                    int64_t columns) {
    for (int64_t first = 0;; send_ahead()) {
      Strided part = rest, packed;
      if (on_host && part.columns > 0) {
        part.rows = std::min(rest.rows, ids_left_ / part.columns);
        ids_left_ -= part.rows * part.columns;
        char* const start = slot_.take(part.rows * part.columns * column.item_bytes);
        part = packed = pack(part, column.item_bytes, start, part.columns);
        part.data = slot_.staged(part.data);
      }
      const bool last = part.rows == rest.rows;
      slot_.add(CopyJob{part.data, column.device + first * column.entry_bytes(), column.item_bytes,
                        part.rows, part.columns, part.row_stride, part.column_stride, column.width,
                        last ? rows - first : part.rows, columns, 0, false});
      if (last) return packed;
      first += part.rows;
      rest.rows -= part.rows;
      rest.data += part.rows * rest.row_stride * column.item_bytes;
    }
  }

  static void show(Column& column, const Strided& host_values) {
    column.host_source = HostSource::Values;
    column.host_values = host_values;
  }

 private:
  Ring& ring_;
  Slot slot_;
  int64_t ids_per_slot_, ids_left_;
};

}  // namespace attn_inputs
