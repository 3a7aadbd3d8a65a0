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
  Ints input_lengths;
  Ints prefix_lengths;
  bool stateful = false;
  Ints request_indices;
  Ints given_ids;                  // every row's ids end to end, group by group
  std::vector<size_t> given_ends;  // groups × B: where each row's ids end

  // From `StepChecker`.
  Totals totals;
  bool one_token_each = false;
  std::vector<ChangedRow> changes;  // by group, then by row; every row unless `stateful`
  Ints written_blocks;              // the blocks that the tokens go to, in order, group by group
  int64_t unsynced_ids = 0;
};

}  // namespace attn_inputs
