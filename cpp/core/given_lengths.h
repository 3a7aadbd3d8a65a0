// Rows' lengths, read back from whichever fields a hand-filled container gives them in.
#pragma once

#include "fill.h"

namespace attn_inputs {

// Turns a field's values into one length a row.
inline void to_row_lengths(Field field, Ints& values) {
  const char* const name = info(field).name.host;
  if (info(field).shape != Shape::Bounds) {
    check_range(values.data(), values.size(), 0, kMaxInt32, [&](size_t row) {
      refuse(name, " must not be negative, but holds ", values[row]);
    });
    return;
  }
  if (values.empty() || values[0] != 0 || !std::is_sorted(values.begin(), values.end())) {
    refuse(name, " must start at 0 and never fall");
  }
  for (size_t row = 0; row + 1 < values.size(); ++row) values[row] = values[row + 1] - values[row];
  values.pop_back();
}

// `keys` are each row's cached tokens, or all its keys if `with_new`.
inline Lengths given_lengths(Ints input, Ints keys, bool with_new) {
  if (input.size() != keys.size()) {
    refuse("the query lengths are for ", input.size(), " rows, the keys' for ", keys.size());
  }
  for (size_t row = 0; with_new && row < keys.size(); ++row) {
    if (keys[row] < input[row]) {
      refuse("row ", row, " has ", input[row], " query tokens, but only ", keys[row], " keys");
    }
    keys[row] -= input[row];
  }
  Lengths lengths{std::move(input), std::move(keys)};
  lengths.measure();
  if (lengths.totals.kv_tokens >= kMaxInt32) {
    refuse("the rows' keys sum to ", lengths.totals.kv_tokens, ", above int32's ", kMaxInt32);
  }
  return lengths;
}

// Every field by row that follows from the lengths alone.
class DerivedRows {
 public:
  explicit DerivedRows(const Lengths& lengths)
      : memory_(new char[kFieldCount * (lengths.totals.rows + 1) * sizeof(int64_t)]) {
    for (int index = 0; index < kFieldCount; ++index) {
      if (kFields[index].shape != Shape::Rows && kFields[index].shape != Shape::Bounds) continue;
      targets_.start[index] = &memory_[index * (lengths.totals.rows + 1) * sizeof(int64_t)];
    }
    fill_from_inputs(lengths, targets_);
    fill_from_prefixes(lengths, targets_);
  }

  const void* of(Field field) const { return targets_.start[static_cast<int>(field)]; }

 private:
  std::unique_ptr<char[]> memory_;
  FillTargets targets_;
};

}  // namespace attn_inputs
