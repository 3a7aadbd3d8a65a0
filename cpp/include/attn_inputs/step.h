// One step as the scheduler gave it, and the checks that make it safe to fill.
#pragma once

#include <cstdlib>
#include <memory>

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

struct RowBlocks {
  const int32_t* ids;
  int32_t count;
  int32_t synced;  // leading ids that need no upload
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
  std::vector<RowBlocks> blocks;  // groups × B
  Ints written_blocks;            // the blocks that the tokens go to, in order, group by group
  int64_t unsynced_ids = 0;
};

// A set of small integers whose cost follows its use, not its range.
class IndexSet {
 public:
  explicit IndexSet(int64_t range)
      : words_(static_cast<uint64_t*>(std::calloc(range / 64 + 1, 8)), &std::free) {
    if (!words_) throw std::bad_alloc();
  }

  // The position of the first value that an earlier one equals, or `count`.
  size_t find_repeat(const int32_t* values, size_t count) noexcept {
    uint64_t* const words = words_.get();
    size_t end = 0;
    for (; end < count; ++end) {
      uint64_t& word = words[values[end] >> 6];
      const uint64_t bit = uint64_t{1} << (values[end] & 63);
      if (word & bit) break;
      word |= bit;
    }
    for (size_t i = 0; i < end; ++i) words[values[i] >> 6] = 0;
    return end;
  }

 private:
  std::unique_ptr<uint64_t, void (*)(void*)> words_;
};

ATTN_INPUTS_VECTORIZED inline Totals totals_of(const int32_t* input, const int32_t* prefix,
                                               size_t rows) noexcept {
  Totals totals;
  uint32_t max_kv = 0;  // unsigned: two valid lengths may sum past int32
  for (size_t row = 0; row < rows; ++row) {
    const uint32_t kv = static_cast<uint32_t>(input[row]) + static_cast<uint32_t>(prefix[row]);
    totals.tokens += input[row];
    totals.kv_tokens += kv;
    max_kv = std::max(max_kv, kv);
  }
  totals.rows = static_cast<int64_t>(rows);
  totals.max_kv = static_cast<int32_t>(std::min<int64_t>(max_kv, kMaxInt32));
  return totals;
}

// Throws `std::invalid_argument` for a step that breaks a rule, and changes nothing but `step`.
class StepChecker {
 public:
  StepChecker(Limits limits, BlockStore& store)
      : limits_(limits), store_(store), seen_(largest_index(store)) {}

  void check(Step& step) {
    check_lengths(step);
    if (step.stateful) check_requests(step);
    const size_t groups = store_.groups().size();
    step.blocks.resize(groups * step.totals.rows);
    step.unsynced_ids = 0;
    size_t written = 0;
    for (size_t group = 0; group < groups; ++group) {
      // A row's tokens cover whole blocks but for the two at its ends.
      const size_t most = step.totals.tokens / store_.groups()[group].block_size;
      step.written_blocks.resize(
          std::max(step.written_blocks.size(), written + most + 2 * step.totals.rows));
      int32_t* const first = step.written_blocks.data() + written;
      const size_t count = step.stateful ? find_blocks<true>(step, group, first)
                                         : find_blocks<false>(step, group, first);
      const size_t repeat = seen_.find_repeat(first, count);
      if (repeat < count) refuse_shared_block(step, group, first[repeat]);
      written += count;
    }
  }

 private:
  static int64_t largest_index(const BlockStore& store) {
    int32_t largest = store.max_requests();
    for (const CacheGroup& group : store.groups()) largest = std::max(largest, group.num_blocks);
    return largest;
  }

  Range check_each(const char* name, const Ints& lengths) const {
    return check_range(lengths.data(), lengths.size(), 0, limits_.max_seq_len, [&](size_t row) {
      refuse("row ", row, ": ", name, " is ", lengths[row], ", outside 0 to max_seq_len=",
             limits_.max_seq_len);
    });
  }

  void check_lengths(Step& step) const {
    const Ints &input = step.input_lengths, &prefix = step.prefix_lengths;
    if (prefix.size() != input.size()) {
      refuse("input_lengths has ", input.size(), " rows, but prefix_lengths has ", prefix.size());
    }
    if (input.size() > static_cast<size_t>(limits_.max_batch_size)) {
      refuse("the step has ", input.size(), " rows, above max_batch_size=", limits_.max_batch_size);
    }
    const Range inputs = check_each("input_lengths", input);
    check_each("prefix_lengths", prefix);
    Totals& totals = step.totals = totals_of(input.data(), prefix.data(), input.size());
    totals.max_input = static_cast<int32_t>(std::max<int64_t>(inputs.highest, 0));
    step.one_token_each = inputs.lowest == 1 && inputs.highest == 1;

    // The last term bounds `padding_offset`.
    if (totals.max_kv > limits_.max_seq_len || totals.tokens > limits_.max_tokens ||
        totals.kv_tokens > kMaxInt32 || (totals.rows - 1) * totals.max_input > kMaxInt32) {
      check_sums_by_row(step);
    }
  }

  void check_sums_by_row(const Step& step) const {
    int64_t tokens = 0, kv_tokens = 0;
    for (int64_t row = 0; row < step.totals.rows; ++row) {
      const int64_t input = step.input_lengths[row], prefix = step.prefix_lengths[row];
      if (prefix + input > limits_.max_seq_len) {
        refuse("row ", row, ": ", prefix, " cached and ", input, " new tokens make ",
               prefix + input, ", above max_seq_len=", limits_.max_seq_len);
      }
      const int64_t offset = row * step.totals.max_input - tokens;
      if (input > 0 && offset > kMaxInt32) {
        refuse("row ", row, ": padding_offset is ", offset, ", above int32's ", kMaxInt32);
      }
      if ((tokens += input) > limits_.max_tokens) {
        refuse("row ", row, ": the step's ", step.totals.tokens, " tokens pass max_tokens=",
               limits_.max_tokens, " here");
      }
      if ((kv_tokens += prefix + input) > kMaxInt32) {
        refuse("row ", row, ": kv_lengths sum to ", kv_tokens, ", above int32's ", kMaxInt32);
      }
    }
  }

  void check_requests(const Step& step) {
    const Ints& requests = step.request_indices;
    if (requests.size() != step.input_lengths.size()) {
      refuse("the step has ", step.totals.rows, " rows, but request_indices has ", requests.size());
    }
    const int32_t limit = store_.max_requests();
    check_range(requests.data(), requests.size(), 0, limit - 1, [&](size_t row) {
      refuse("row ", row, ": request index ", requests[row], " is outside 0 to ", limit - 1,
             " (max_requests=", limit, ")");
    });
    const size_t row = seen_.find_repeat(requests.data(), requests.size());
    if (row < requests.size()) {
      const auto earlier = std::find(requests.begin(), requests.end(), requests[row]);
      refuse("rows ", earlier - requests.begin(), " and ", row, " repeat request index ",
             requests[row], "; a request may appear once in a step");
    }
  }

  // Sets one group's part of `step.blocks`, lists the blocks written and returns their count.
  template <bool Stateful>
  size_t find_blocks(Step& step, size_t group_index, int32_t* written) {
    const CacheGroup group = store_.groups()[group_index];
    const int64_t rows = step.totals.rows;
    RequestBlocks* const requests = store_.requests(group_index);
    RowBlocks* const found = step.blocks.data() + group_index * rows;
    const int32_t* const request_of = step.request_indices.data();
    const int32_t *input = step.input_lengths.data(), *prefix = step.prefix_lengths.data();
    int64_t unsynced = 0;
    int32_t* next = written;
    for (int64_t row = 0; row < rows; ++row) {
      const int32_t start = prefix[row], end = start + input[row];
      if constexpr (Stateful) {
        RequestBlocks& request = requests[request_of[row]];
        const auto owned = static_cast<int32_t>(request.ids.size());
        found[row] = {request.ids.data(), owned, request.synced};
        unsynced += owned - request.synced;
        if (start == end) continue;
        WritePosition& known = request.last_write;
        if (start >= known.from && end <= known.to) {
          *next++ = known.block;
          continue;
        }
        next = list_written(step, group_index, row, request.real, next);
        const int64_t block_end = (group.block_of(end - 1) + int64_t{1}) * group.block_size;
        known = {end - 1, static_cast<int32_t>(std::min(block_end, kMaxInt32)), next[-1]};
      } else {
        RealRun real;
        found[row] = given_blocks(step, group_index, row, real);
        unsynced += found[row].count;
        if (start < end) next = list_written(step, group_index, row, real, next);
      }
    }
    step.unsynced_ids += unsynced;
    return next - written;
  }

  // Checks that a row has every block it can see, and adds those that it writes at `out`.
  [[gnu::noinline]] int32_t* list_written(const Step& step, size_t group_index, int64_t row,
                                          RealRun& real, int32_t* out) const {
    const CacheGroup& group = store_.groups()[group_index];
    const RowBlocks& blocks = step.blocks[group_index * step.totals.rows + row];
    const int32_t start = step.prefix_lengths[row];
    const int32_t oldest = group.block_of(std::max(start - group.window + 1, 0));
    const int32_t last = group.block_of(start + step.input_lengths[row] - 1);
    const int32_t missing = real.find_missing(blocks.ids, blocks.count, oldest, last);
    if (missing >= 0) refuse_missing_block(step, group_index, row, missing, blocks.count);
    for (int32_t i = group.block_of(start); i <= last; ++i) *out++ = blocks.ids[i];
    return out;
  }

  RowBlocks given_blocks(Step& step, size_t group_index, int64_t row, RealRun& real) const {
    const CacheGroup& group = store_.groups()[group_index];
    const size_t index = group_index * step.totals.rows + row;
    const size_t begin = index == 0 ? 0 : step.given_ends[index - 1];
    int32_t* const ids = step.given_ids.data() + begin;
    const size_t count = step.given_ends[index] - begin;
    const auto owner = [&] { return text("row ", row, ", group ", group_index); };
    if (count > static_cast<size_t>(group.width)) {
      refuse(owner(), ": ", count, " blocks, but max_seq_len needs at most ", group.width);
    }
    if (group.normalize(ids, count, owner)) real.end = static_cast<int32_t>(count);
    return {ids, static_cast<int32_t>(count), 0};
  }

  [[noreturn, gnu::cold]] void refuse_missing_block(const Step& step, size_t group, int64_t row,
                                                    int32_t missing, int32_t count) const {
    const int64_t size = store_.groups()[group].block_size;
    const int32_t kv = step.prefix_lengths[row] + step.input_lengths[row];
    refuse("row ", row, step.stateful ? text(" (request ", step.request_indices[row], ")") : "",
           ", group ", group, ": no block at index ", missing, " for tokens ", missing * size,
           " to ", (missing + 1) * size - 1, "; its ", kv, " tokens span ", (kv + size - 1) / size,
           " blocks, ",
           missing < count ? "and 0 and -1 mean no block" : text("but it has ", count));
  }

  [[noreturn, gnu::cold]] void refuse_shared_block(const Step& step, size_t group_index,
                                                   int32_t id) const {
    const CacheGroup& group = store_.groups()[group_index];
    std::vector<int64_t> writers;
    for (int64_t row = 0; row < step.totals.rows; ++row) {
      const int32_t start = step.prefix_lengths[row], end = start + step.input_lengths[row];
      if (start == end) continue;
      const int32_t* ids = step.blocks[group_index * step.totals.rows + row].ids;
      const auto uses =
          std::count(ids + group.block_of(start), ids + group.block_of(end - 1) + 1, id);
      writers.insert(writers.end(), uses, row);
    }
    if (writers[0] == writers[1]) {
      refuse("row ", writers[0], " writes block ", id, " of group ", group_index, " twice");
    }
    refuse("rows ", writers[0], " and ", writers[1], " both write block ", id, " of group ",
           group_index);
  }

  Limits limits_;
  BlockStore& store_;
  IndexSet seen_;
};

}  // namespace attn_inputs
