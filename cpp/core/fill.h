// The formula of every field, for the host. `container/device_formulas.py` has the device's.
#pragma once

#include <attn_inputs/attention_inputs.h>

#include <type_traits>

#include "step.h"

namespace attn_inputs {

template <Field F>
using Item = std::conditional_t<info(F).item_bytes == 8, int64_t, int32_t>;

// Where the fill writes. Each field has room for the step's extent; one by token may be null.
struct FillTargets {
  void* start[kFieldCount] = {};

  void*& operator[](Field field) { return start[static_cast<int>(field)]; }
  template <Field F>
  Item<F>* of() const {
    return static_cast<Item<F>*>(start[static_cast<int>(F)]);
  }
};

// How many items, or table rows, a step has in a field of this shape.
constexpr int64_t extent(Shape shape, int64_t rows, int64_t tokens) {
  if (shape == Shape::Tokens || shape == Shape::Any) return tokens;
  return shape == Shape::Bounds ? rows + 1 : rows;
}

// Writes `value(0)` to `value(count - 1)`, and may write on over the `room` items at `out` that the
// caller fills next: a short run, such as a row of drafts, is then one vector and not a loop.
template <class T, class Value>
void write_run(T* __restrict out, int64_t count, int64_t room, Value value) {
  constexpr int64_t kShort = 8;
  if (count <= kShort && room >= kShort) {
    for (int64_t i = 0; i < kShort; ++i) out[i] = static_cast<T>(value(i));
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<T>(value(i));
  }
}

// Writes a field from its formula, row by row or token by token. Formulas capture by value, which
// lets the loops be vectorized.
class Filler {
 public:
  Filler(const Lengths& lengths, const FillTargets& targets)
      : lengths_(lengths), targets_(targets) {}

  template <Field F, class Formula>
  void per_row(Formula formula) const {
    Item<F>* __restrict out = targets_.of<F>();
    const auto count = static_cast<int32_t>(extent(info(F).shape, lengths_.totals.rows, 0));
    for (int32_t row = 0; row < count; ++row) out[row] = formula(row);
  }

  template <Field F, class Formula>
  void running_sum(Formula term) const {
    Item<F>* __restrict out = targets_.of<F>();
    const int64_t rows = lengths_.totals.rows;
    Item<F> sum = out[0] = 0;
    for (int64_t row = 0; row < rows; ++row) out[row + 1] = sum += term(row);
  }

  // `formula(row, index within the row)`
  template <Field F, class Formula>
  void per_token(Formula formula) const {
    Item<F>* __restrict out = targets_.of<F>();
    if (out == nullptr) return;
    const auto rows = static_cast<int32_t>(lengths_.totals.rows);
    if (lengths_.one_token_each) {
      for (int32_t row = 0; row < rows; ++row) out[row] = formula(row, 0);
      return;
    }
    const int32_t* const input = lengths_.input.data();
    for (int32_t row = 0, left = static_cast<int32_t>(lengths_.totals.tokens); row < rows; ++row) {
      write_run(out, input[row], left, [=](int64_t i) { return formula(row, i); });
      out += input[row];
      left -= input[row];
    }
  }

 private:
  const Lengths& lengths_;
  const FillTargets& targets_;
};

// Writes one group's slots. `block_at(row, index)` is a block of the row, or 0 if it has none
// there. It is called once for each block that a row's tokens lie in.
template <class BlockAt>
void fill_slots(const Lengths& lengths, const CacheGroup group, BlockAt block_at,
                int64_t* __restrict out) {
  const int64_t rows = lengths.totals.rows, size = group.block_size;
  const int32_t* const prefix = lengths.prefix.data();
  const auto slot = [=](int64_t row, int32_t position) {
    const int32_t index = group.block_of(position), block = block_at(row, index);
    return block > 0 ? block * size + (position - index * group.block_size) : -1;
  };
  if (lengths.one_token_each) {
    for (int64_t row = 0; row < rows; ++row) out[row] = slot(row, prefix[row]);
    return;
  }
  const int64_t* const last = out + lengths.totals.tokens;
  for (int64_t row = 0; row < rows; ++row) {
    const int32_t end = prefix[row] + lengths.input[row];
    for (int32_t position = prefix[row]; position < end;) {
      const int64_t first = slot(row, position);
      const auto run = std::min<int64_t>(end, (group.block_of(position) + 1) * size) - position;
      write_run(out, run, last - out, [=](int64_t i) { return first < 0 ? -1 : first + i; });
      out += run;
      position += static_cast<int32_t>(run);
    }
  }
}

// Writes one group's slots from the blocks that `StepChecker` listed at `written`. Returns where
// the next group's blocks start.
ATTN_INPUTS_VECTORIZED inline const int32_t* fill_checked_slots(const Step& step,
                                                                const CacheGroup group,
                                                                const int32_t* written,
                                                                int64_t* out) noexcept {
  if (step.spans.empty()) {  // the list has just the blocks that are asked for, in that order
    fill_slots(step.lengths, group, [&](int64_t, int32_t) { return *written++; }, out);
    return written;
  }
  int64_t reached = 0;  // the row whose blocks are at `written`
  const auto skip_to = [&](int64_t row) {
    for (; reached < row; ++reached) {
      const auto [first, end] = step.span(reached);
      if (first < end) written += group.block_of(end - 1) - group.block_of(first) + 1;
    }
  };
  const auto block_at = [&](int64_t row, int32_t index) {
    skip_to(row);
    return written[index - group.block_of(step.lengths.prefix[row])];
  };
  fill_slots(step.lengths, group, block_at, out);
  skip_to(step.rows());
  return written;
}

// One group's table, wherever it lies.
struct TableView {
  const int32_t* ids;
  int64_t row_stride, column_stride, width, block_size;

  int32_t at(int64_t row, int64_t index) const {
    return index >= 0 && index < width ? ids[row * row_stride + index * column_stride] : 0;
  }
  CacheGroup group() const { return {static_cast<int32_t>(block_size), 0, 1, 0, 0}; }
};

inline void fill_table_slots(const Lengths& lengths, const TableView& table, int64_t* out) {
  fill_slots(lengths, table.group(), [&](int64_t row, int32_t i) { return table.at(row, i); }, out);
}

// The indices in a row of a state group's table of `state_source` and `state_target`, or −1.
struct StateCells {
  int32_t source, target;

  StateCells(const CacheGroup& group, int32_t prefix, int32_t input)
      : source(prefix > 0 ? group.block_of(prefix - 1) : -1),
        target(input > 0 ? group.block_of(prefix + input - 1) : -1) {}
};

inline void fill_table_state(const Lengths& lengths, const TableView& table, int32_t* sources,
                             int32_t* targets) {
  const CacheGroup group = table.group();
  for (int64_t row = 0; row < lengths.totals.rows; ++row) {
    const StateCells cells(group, lengths.prefix[row], lengths.input[row]);
    sources[row] = std::max(table.at(row, cells.source), 0);
    targets[row] = std::max(table.at(row, cells.target), 0);
  }
}

// The fields that `fill_from_inputs` writes. With one token in each row, they are the first items
// of the same lists in every step, so a decode step needn't fill or upload them.
constexpr bool follows_from_inputs(Field field) {
  return field == Field::input_lengths || field == Field::cu_seqlens ||
         field == Field::decode_cu_seqlens || field == Field::last_token_index ||
         field == Field::batch_id_per_token || field == Field::padding_offset;
}

// An earlier field that holds the same values in this step, or else `field`. Both can be filled
// in one place: writing pinned memory is most of what a row costs.
constexpr Field first_with_values_of(Field field, bool one_token_each) {
  if (field == Field::sequence_lengths) return Field::prefix_lengths;
  return field == Field::sequence_lengths_plus_1 && one_token_each ? Field::kv_lengths : field;
}

ATTN_INPUTS_VECTORIZED inline void fill_from_inputs(const Lengths& lengths,
                                                    const FillTargets& targets) noexcept {
  const Filler out(lengths, targets);
  const int32_t* const input = lengths.input.data();
  const int32_t* const cu_seqlens = targets.of<Field::cu_seqlens>();
  const int64_t max_seqlen = lengths.totals.max_input;

  out.per_row<Field::input_lengths>([=](int row) { return input[row]; });
  out.running_sum<Field::cu_seqlens>([=](int64_t row) { return input[row]; });
  out.per_row<Field::decode_cu_seqlens>([](int row) { return row; });
  out.per_row<Field::last_token_index>(
      [=](int row) { return (cu_seqlens[row + 1] - 1) * (input[row] > 0); });
  out.per_token<Field::batch_id_per_token>([](int row, int64_t) { return row; });
  out.per_token<Field::padding_offset>(
      [=](int row, int64_t) { return static_cast<int32_t>(row * max_seqlen - cu_seqlens[row]); });
}

ATTN_INPUTS_VECTORIZED inline void fill_from_prefixes(const Lengths& lengths,
                                                      const FillTargets& targets) noexcept {
  const Filler out(lengths, targets);
  const int32_t *const input = lengths.input.data(), *const prefix = lengths.prefix.data();

  out.per_row<Field::prefix_lengths>([=](int row) { return prefix[row]; });
  out.per_row<Field::kv_lengths>([=](int row) { return prefix[row] + input[row]; });
  out.per_row<Field::sequence_lengths>([=](int row) { return prefix[row]; });
  out.per_row<Field::sequence_lengths_plus_1>([=](int row) { return prefix[row] + 1; });
  out.running_sum<Field::cu_kv_seqlens>([=](int64_t row) { return prefix[row] + input[row]; });
}

ATTN_INPUTS_VECTORIZED inline void fill_positions(const Lengths& lengths,
                                                  const FillTargets& targets) noexcept {
  const int32_t* const prefix = lengths.prefix.data();
  Filler(lengths, targets).per_token<Field::position_ids>([=](int row, int64_t i) {
    return prefix[row] + i;
  });
}

ATTN_INPUTS_VECTORIZED inline void fill_requests(const Step& step, int32_t max_requests,
                                                 const FillTargets& targets) noexcept {
  const int32_t *const input = step.lengths.input.data(), *request = step.request_indices.data();
  Filler(step.lengths, targets).per_row<Field::request_indices>([=](int row) {
    const int32_t index = request[row];
    return input[row] > 0 ? index : max_requests;
  });
}

// Writes `count` blocks as `split` kernel blocks each.
inline void split_blocks(const int32_t* ids, int64_t count, int64_t split, int32_t* out) {
  if (split == 1) {
    std::copy_n(ids, count, out);
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t part = 0; part < split; ++part) {
      *out++ = ids[i] == 0 ? 0 : static_cast<int32_t>(ids[i] * split + part);
    }
  }
}

}  // namespace attn_inputs
