// The formula of every field. Each value is derived here and nowhere else.
#pragma once

#include <type_traits>

#include "attention_inputs.h"
#include "step.h"

namespace attn_inputs {

template <Field F>
using Item = std::conditional_t<info(F).item_bytes == 8, int64_t, int32_t>;

// Where the fill writes. `start[field]` has room for the step's extent, and the groups of a
// `by_group` field lie one after another.
struct FillTargets {
  void* start[kFieldCount] = {};
};

// How many items, or table rows, a step has in a field of this shape.
constexpr int64_t extent(Shape shape, int64_t rows, int64_t tokens) {
  if (shape == Shape::Tokens || shape == Shape::Any) return tokens;
  return shape == Shape::Bounds ? rows + 1 : rows;
}

// The ways to walk a step. Formulas capture by value, which lets the loops be vectorized.
class Filler {
 public:
  Filler(const Step& step, const FillTargets& targets) : step_(step), targets_(targets) {}

  template <Field F>
  Item<F>* start() const {
    return static_cast<Item<F>*>(targets_.start[static_cast<int>(F)]);
  }

  template <Field F, class Formula>
  void per_row(Formula formula) const {
    Item<F>* __restrict out = start<F>();
    const auto count = static_cast<int32_t>(extent(info(F).shape, step_.totals.rows, 0));
    for (int32_t row = 0; row < count; ++row) out[row] = formula(row);
  }

  template <Field F, class Formula>
  void running_sum(Formula term) const {
    Item<F>* __restrict out = start<F>();
    const int64_t rows = step_.totals.rows;
    Item<F> sum = out[0] = 0;
    for (int64_t row = 0; row < rows; ++row) out[row + 1] = sum += term(row);
  }

  // `formula(row, index within the row)`
  template <Field F, class Formula>
  void per_token(Formula formula) const {
    Item<F>* __restrict out = start<F>();
    const auto rows = static_cast<int32_t>(step_.totals.rows);
    if (step_.one_token_each) {
      for (int32_t row = 0; row < rows; ++row) out[row] = formula(row, 0);
      return;
    }
    for (int32_t row = 0; row < rows; ++row) {
      const int32_t length = step_.input_lengths[row];
      for (int32_t i = 0; i < length; ++i) out[i] = formula(row, i);
      out += length;
    }
  }

 private:
  const Step& step_;
  const FillTargets& targets_;
};

// Writes one group's slots, and returns where the next group's written blocks start.
inline const int32_t* fill_slots(const Step& step, const CacheGroup group, const int32_t* written,
                                 int64_t* __restrict out) {
  const int64_t rows = step.totals.rows, size = group.block_size;
  const int32_t* const prefix = step.prefix_lengths.data();
  const auto slot = [=](int32_t block, int32_t position) {
    return block * size + (position - group.block_of(position) * group.block_size);
  };
  if (step.one_token_each) {
    for (int64_t row = 0; row < rows; ++row) out[row] = slot(written[row], prefix[row]);
    return written + rows;
  }
  for (int64_t row = 0; row < rows; ++row) {
    const int32_t end = prefix[row] + step.input_lengths[row];
    for (int32_t position = prefix[row]; position < end;) {
      const int64_t first = slot(*written++, position);
      const auto run = std::min<int64_t>(end, (group.block_of(position) + 1) * size) - position;
      for (int64_t i = 0; i < run; ++i) out[i] = first + i;
      out += run;
      position += static_cast<int32_t>(run);
    }
  }
  return written;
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

// These two write the 1-D fields of a step that `StepChecker` has passed.
ATTN_INPUTS_VECTORIZED inline void fill_from_inputs(const Step& step,
                                                    const FillTargets& targets) noexcept {
  const Filler out(step, targets);
  const int32_t* const input = step.input_lengths.data();
  const int32_t* const cu_seqlens = out.start<Field::cu_seqlens>();
  const int64_t max_seqlen = step.totals.max_input;

  out.per_row<Field::input_lengths>([=](int row) { return input[row]; });
  out.running_sum<Field::cu_seqlens>([=](int64_t row) { return input[row]; });
  out.per_row<Field::decode_cu_seqlens>([](int row) { return row; });
  out.per_row<Field::last_token_index>(
      [=](int row) { return (cu_seqlens[row + 1] - 1) * (input[row] > 0); });
  out.per_token<Field::batch_id_per_token>([](int row, int) { return row; });
  out.per_token<Field::padding_offset>(
      [=](int row, int) { return static_cast<int32_t>(row * max_seqlen - cu_seqlens[row]); });
}

ATTN_INPUTS_VECTORIZED inline void fill_from_prefixes(const Step& step,
                                                      const std::vector<CacheGroup>& groups,
                                                      const FillTargets& targets) noexcept {
  const Filler out(step, targets);
  const int32_t* const input = step.input_lengths.data();
  const int32_t* const prefix = step.prefix_lengths.data();

  out.per_row<Field::prefix_lengths>([=](int row) { return prefix[row]; });
  out.per_row<Field::kv_lengths>([=](int row) { return prefix[row] + input[row]; });
  out.per_row<Field::sequence_lengths>([=](int row) { return prefix[row]; });
  out.per_row<Field::sequence_lengths_plus_1>([=](int row) { return prefix[row] + 1; });
  out.running_sum<Field::cu_kv_seqlens>([=](int64_t row) { return prefix[row] + input[row]; });
  out.per_token<Field::position_ids>([=](int row, int i) { return prefix[row] + i; });

  const int32_t* written = step.written_blocks.data();
  for (size_t group = 0; group < groups.size(); ++group) {
    int64_t* const slots = out.start<Field::slot_mapping>() + group * step.totals.tokens;
    written = fill_slots(step, groups[group], written, slots);
  }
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
