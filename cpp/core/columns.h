// A step as a table of columns: the built-in fields, then the engine's own.
#pragma once

#include <array>

#include "ring.h"

namespace attn_inputs {

// Rows × columns of items, on the host or the device. Anything but a block table is one row.
struct Strided {
  const char* data = nullptr;
  int64_t rows = 0, columns = 0;
  int64_t row_stride = 0, column_stride = 1;  // in items
};

// Copies host values into rows of `width` items, with 0 after each, and returns where they lie.
inline Strided pack(const Strided& values, int64_t item_bytes, char* out, int64_t width) {
  const bool is_dense =
      values.column_stride == 1 && values.row_stride == width && values.columns == width;
  if (is_dense && values.rows > 1 &&
      width > 0) {  // one long copy needn't read the lines that it overwrites
    std::memmove(out, values.data, values.rows * width * item_bytes);
  } else {
    run_copy({values.data, out, item_bytes, values.rows, values.columns, values.row_stride,
              values.column_stride, width, values.rows, width, 0, false});
  }
  return {out, values.rows, width, width};
}

// What never changes of a column. `schema/columns.py` describes each.
struct ColumnLayout {
  static constexpr int kExtra = -1;

  std::string name;
  int field = kExtra;  // its index in `kFields`
  int group = 0;
  bool for_attention = false;  // see `StepCopier`
  Shape shape = Shape::Tokens;
  int64_t capacity = 0;  // entries: rows, rows + 1, tokens or layers
  int64_t width = 1;     // items in an entry
  int64_t split = 1;     // of a table: its cells for one block
  int64_t item_bytes = 1;
  int64_t padding = 0;  // an item's bits
  bool repeats_last = false;
  char* device = nullptr;  // capacity × width

  bool is(Field id) const { return field == static_cast<int>(id); }
  bool is_table() const { return shape == Shape::Blocks || shape == Shape::KernelBlocks; }
  bool is_constant() const { return shape == Shape::Layers; }
  int64_t items() const { return capacity * width; }
  int64_t entry_bytes() const { return width * item_bytes; }

  int64_t length(const Totals& totals) const {
    return is_constant() ? capacity : extent(shape, totals.rows, totals.tokens);
  }

  // Copies one row of `source` to `target`, and pads that out to `padded` items.
  CopyJob flat_copy(const Strided& source, char* target, int64_t padded) const {
    return {source.data,          target, item_bytes, 1,      source.columns, 0,
            source.column_stride, 0,      1,          padded, padding,        repeats_last};
  }
};

// Where a step's host side comes from, if anyone asks for it.
enum class HostSource {
  Values,     // `host_values`
  BlockRows,  // `Columns::keep_rows`
  Unknown,
};

struct Column : ColumnLayout {
  explicit Column(ColumnLayout layout) : ColumnLayout(std::move(layout)) {}

  // In the current step.
  bool is_set = true;  // if not, a built step shows None
  HostSource host_source = HostSource::Values;
  Strided host_values;

  // The host tensor that users see. It is filled on first read, in one of several turns: see
  // `Columns::host_start`.
  char* host = nullptr;  // ring depth × `host_turn_bytes`; a table's is allocated on first read
  int64_t host_turn_bytes = 0;
  int64_t host_step = -1;  // the step that `host_filled` counts for
  int64_t host_filled = 0;

  bool host_is_wanted = false;    // has ever been asked for, even of a step that lacked it
  bool needed[kPhaseCount] = {};  // read by a graph of that phase, or by one of its plans

  bool is_needed() const { return std::count(needed, needed + kPhaseCount, true) > 0; }
};

// The base of a builder's columns, `StepWriter`, and of `StaticInputs`', `StepCopier`.
class Columns {
 public:
  Columns(std::shared_ptr<Ring> ring, const std::vector<ColumnLayout>& layouts)
      : all(layouts.begin(), layouts.end()), ring_(std::move(ring)) {
    for (Column& column : all) {
      if (column.field == Column::kExtra) continue;
      has_attention_columns_ |= column.for_attention;
      if (kFields[column.field].by_group()) groups_ = std::max(groups_, column.group + 1);
      by_group_.resize(std::max(groups_, 1));
      auto& found = by_group_[column.group][column.field];
      if (!column.for_attention) found[false] = &column;
      if (column.for_attention || !found[true]) found[true] = &column;
    }
  }
  Columns(const Columns&) = delete;
  virtual ~Columns() = default;

  Ring& ring() const { return *ring_; }
  int groups() const { return groups_; }
  int64_t step() const { return step_; }
  bool has_attention_columns() const { return has_attention_columns_; }
  size_t index_of(const Column& column) const { return &column - all.data(); }

  // Null if the config has no such field, or not in this group.
  Column* find(Field field, int group = 0, bool for_attention = false) {
    const size_t index = info(field).by_group() ? group : 0;
    if (index >= by_group_.size()) return nullptr;
    return by_group_[index][static_cast<int>(field)][for_attention];
  }

  // Steps take turns at the host memory as they do at the slots. A turn comes round only after the
  // device has passed the next step's upload, and with it any copy enqueued from this memory.
  char* host_start(const Column& column) const {
    return column.host + step_ % ring_->depth() * column.host_turn_bytes;
  }
  bool host_was_read(const Column& column) const { return column.host_step == step_; }

  // The step's host values, padded to at least `length` entries. The column must have `host`.
  char* host_data(Column& column, int64_t length) {
    char* const start = host_start(column);
    if (!host_was_read(column)) {
      column.host_filled = write_host(column, start);
      column.host_step = step_;
    }
    pad(column, start, column.host_filled, length * column.width);
    column.host_filled = std::max(column.host_filled, length * column.width);
    return start;
  }

  static void pad(const Column& column, char* start, int64_t from, int64_t to) {
    if (from >= to) return;
    // A copy of the last real item onto itself, with padding after it.
    const int64_t kept = std::min<int64_t>(from, 1);
    char* const last = start + (from - kept) * column.item_bytes;
    run_copy(column.flat_copy({last, 1, kept}, last, to - from + kept));
  }

  // Fills `rows` with the current step's blocks in one group.
  virtual void keep_rows(int group, std::vector<KeptRow>& rows) = 0;

  std::vector<Column> all;
  bool lengths_are_bounds[2] = {};  // by `for_attention`

 protected:
  // Expires the last step.
  void begin_step() { ++step_; }

 private:
  // Returns how many items that took.
  int64_t write_host(const Column& column, char* start) {
    if (column.host_source == HostSource::Values) {
      const int64_t width = column.is_table() ? column.width : column.host_values.columns;
      return pack(column.host_values, column.item_bytes, start, width).rows * width;
    }
    std::vector<KeptRow> rows;
    keep_rows(column.group, rows);
    auto* out = reinterpret_cast<int32_t*>(start);
    for (const KeptRow& row : rows) {
      split_blocks(row.blocks.ids, row.blocks.count, column.split, out);
      std::fill(out + row.blocks.count * column.split, out + column.width, 0);
      out += column.width;
    }
    return static_cast<int64_t>(rows.size()) * column.width;
  }

  std::shared_ptr<Ring> ring_;
  // Then by field, and by `for_attention`. A field with no groups is under group 0.
  std::vector<std::array<std::array<Column*, 2>, kFieldCount>> by_group_;
  bool has_attention_columns_ = false;
  int groups_ = 0;
  int64_t step_ = 0;
};

}  // namespace attn_inputs
