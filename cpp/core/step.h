// One step as the scheduler gave it, and what checking it found.
#pragma once

#include "blocks.h"

namespace attn_inputs {

enum class Phase { Decode, Prefill, TargetVerify };
inline constexpr int kPhaseCount = 3;

struct Limits {
  int32_t max_batch_size;
  int32_t max_tokens;
  int32_t max_seq_len;
};

struct Totals {
  int64_t rows = 0;
  int64_t tokens = 0;
  int64_t kv_tokens = 0;
  int32_t max_input = 0;
  int32_t max_kv = 0;
};

// Each row's new and cached tokens, from which every other length follows.
struct Lengths {
  Ints input, prefix;
  Totals totals;
  bool one_token_each = false;

  // The lengths must not be negative. `inputs` is their range.
  ATTN_INPUTS_VECTORIZED void measure(Range inputs) noexcept {
    const int32_t *const news = input.data(), *const cached = prefix.data();
    const size_t rows = input.size();
    int64_t tokens = 0, kv_tokens = 0;
    uint32_t max_kv = 0;  // unsigned: two valid lengths may sum past int32
    for (size_t row = 0; row < rows; ++row) {
      const uint32_t kv = static_cast<uint32_t>(news[row]) + static_cast<uint32_t>(cached[row]);
      tokens += news[row];
      kv_tokens += kv;
      max_kv = std::max(max_kv, kv);
    }
    totals = {static_cast<int64_t>(rows), tokens, kv_tokens,
              static_cast<int32_t>(std::max<int64_t>(inputs.highest, 0)),
              static_cast<int32_t>(std::min<int64_t>(max_kv, kMaxInt32))};
    one_token_each = inputs.lowest == 1 && inputs.highest == 1;
  }
  void measure() noexcept { measure(range_of(input.data(), input.size())); }

  // Without the empty rows at the end.
  int64_t used_rows() const {
    return input.rend() - std::find_if(input.rbegin(), input.rend(), [](int n) { return n > 0; });
  }
};

// The positions [first, end) at which a row may write.
struct Span {
  int32_t first, end;
};

// A row whose blocks the device doesn't have yet.
struct ChangedRow {
  int32_t group, row;
  RowBlocks blocks;
  int32_t synced;  // leading ids that need no upload
  WritePosition position;

  int32_t unsynced() const { return blocks.count - synced; }
};

struct Step {
  // From the caller. Blocks come from the store by `request_indices`, or else from `given_ids`.
  Lengths lengths;
  bool stateful = false;  // `request_indices` were given
  Ints request_indices;
  std::shared_ptr<Ints> given_ids;  // every row's ids end to end, group by group
  std::vector<size_t> given_ends;   // groups × B: where each row's ids end
  Ints unconfirmed;                 // by row, or empty
  int32_t lookahead = 0;

  // From `StepChecker`.
  bool bounded = false;               // some row's prefix is an upper bound
  std::vector<Span> spans;            // by row, if any reaches past the row's own tokens
  std::vector<ChangedRow> changes;    // by group, then by row; every row unless `stateful`
  Ints written_blocks;                // the blocks of each row's span, in order, group by group
  Ints state_sources, state_targets;  // groups × B; only the state groups' parts are written
  int64_t unsynced_ids = 0;           // in `changes`, and still to be sent

  int64_t rows() const { return lengths.totals.rows; }
  Span tokens(int64_t row) const {
    return {lengths.prefix[row], lengths.prefix[row] + lengths.input[row]};
  }
  Span span(int64_t row) const { return spans.empty() ? tokens(row) : spans[row]; }
};

}  // namespace attn_inputs
