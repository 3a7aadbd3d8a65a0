// The checks that make a step safe to fill.
#pragma once

#include <cstdlib>
#include <memory>

#include "fill.h"

namespace attn_inputs {

// Finds repeats among small integers, at a cost that follows their count and not their range.
class RepeatFinder {
 public:
  explicit RepeatFinder(int64_t range) : range_(range) { clear(); }

  // The position of the first value that an earlier one equals, or `count`.
  size_t find(const int32_t* values, size_t count) {
    if (++round_ == 0) clear();
    uint32_t* const last_seen = last_seen_.get();
    const uint32_t round = round_;
    for (size_t i = 0; i < count; ++i) {
      if (last_seen[values[i]] == round) return i;
      last_seen[values[i]] = round;
    }
    return count;
  }

  // Whether the last `find`, which found no repeat, was given this value.
  bool saw(int32_t value) const { return last_seen_.get()[value] == round_; }

 private:
  void clear() {
    auto* const zeros = static_cast<uint32_t*>(std::calloc(range_, 4));  // mapped only on use
    if (zeros == nullptr) throw std::bad_alloc();
    last_seen_.reset(zeros);
    round_ = 1;
  }

  int64_t range_;
  uint32_t round_ = 0;
  std::unique_ptr<uint32_t, void (*)(void*)> last_seen_{nullptr, &std::free};
};

// Throws `std::invalid_argument` for a step that breaks a rule, and changes no blocks.
class StepChecker {
 public:
  StepChecker(Limits limits, BlockStore& store)
      : limits_(limits), store_(store), repeats_(largest_index(store)) {}

  // Call before a group grows to `num_blocks`.
  void make_room(int32_t num_blocks) {
    repeats_ = RepeatFinder(std::max<int64_t>(largest_index(store_), num_blocks));
  }

  // `previous` is the last step that passed. If it had the same requests, they need no check.
  void check_rows(Step& step, const Step& previous) {
    check_lengths(step.lengths);
    if (step.stateful) check_requests(step, previous);
    find_spans(step);
    step.changes.clear();
    step.unsynced_ids = 0;
  }

  // After `check_rows`.
  void check_blocks(Step& step) {
    int64_t positions = step.spans.empty() ? step.lengths.totals.tokens : 0;
    for (const Span span : step.spans) positions += span.end - span.first;
    size_t written = 0;
    for (size_t group = 0; group < store_.groups().size(); ++group) {
      if (store_.groups()[group].is_state) {
        check_state(step, group);
        continue;
      }
      // A span covers whole blocks but for the two at its ends.
      const size_t most = positions / store_.groups()[group].block_size + 2 * step.rows();
      step.written_blocks.resize(std::max(step.written_blocks.size(), written + most));
      int32_t* const first = step.written_blocks.data() + written;
      const size_t count =
          (step.stateful ? check_stored(step, group, first) : check_given(step, group, first)) -
          first;
      const size_t repeat = repeats_.find(first, count);
      if (repeat < count) refuse_shared_block(step, group, first, repeat);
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
      refuse("row ", row, ": ", name, " is ", lengths[row],
             ", outside 0 to max_seq_len=", limits_.max_seq_len);
    });
  }

  void check_lengths(Lengths& lengths) const {
    const Ints &input = lengths.input, &prefix = lengths.prefix;
    if (prefix.size() != input.size()) {
      refuse("input_lengths has ", input.size(), " rows, but prefix_lengths has ", prefix.size());
    }
    if (input.size() > static_cast<size_t>(limits_.max_batch_size)) {
      refuse("the step has ", input.size(), " rows, above max_batch_size=", limits_.max_batch_size);
    }
    const Range inputs = check_each("input_lengths", input);
    check_each("prefix_lengths", prefix);
    lengths.measure(inputs);

    const Totals& totals = lengths.totals;
    // The last term bounds `padding_offset`.
    if (totals.max_kv > limits_.max_seq_len || totals.tokens > limits_.max_tokens ||
        totals.kv_tokens > kMaxInt32 || (totals.rows - 1) * totals.max_input > kMaxInt32) {
      check_sums_by_row(lengths);
    }
  }

  void check_sums_by_row(const Lengths& lengths) const {
    int64_t tokens = 0, kv_tokens = 0;
    for (int64_t row = 0; row < lengths.totals.rows; ++row) {
      const int64_t input = lengths.input[row], prefix = lengths.prefix[row];
      if (prefix + input > limits_.max_seq_len) {
        refuse("row ", row, ": ", prefix, " cached and ", input, " new tokens make ",
               prefix + input, ", above max_seq_len=", limits_.max_seq_len);
      }
      const int64_t offset = row * lengths.totals.max_input - tokens;
      if (input > 0 && offset > kMaxInt32) {
        refuse("row ", row, ": padding_offset is ", offset, ", above int32's ", kMaxInt32);
      }
      if ((tokens += input) > limits_.max_tokens) {
        refuse("row ", row, ": the step's ", lengths.totals.tokens,
               " tokens pass max_tokens=", limits_.max_tokens, " here");
      }
      if ((kv_tokens += prefix + input) > kMaxInt32) {
        refuse("row ", row, ": kv_lengths sum to ", kv_tokens, ", above int32's ", kMaxInt32);
      }
    }
  }

  void check_requests(const Step& step, const Step& previous) {
    const Ints& requests = step.request_indices;
    if (requests.size() != step.lengths.input.size()) {
      refuse("the step has ", step.rows(), " rows, but request_indices has ", requests.size());
    }
    if (previous.stateful && requests == previous.request_indices) return;
    const int32_t limit = store_.max_requests();
    check_range(requests.data(), requests.size(), 0, limit - 1, [&](size_t row) {
      refuse("row ", row, ": request index ", requests[row], " is outside 0 to ", limit - 1,
             " (max_requests=", limit, ")");
    });
    const size_t row = repeats_.find(requests.data(), requests.size());
    if (row < requests.size()) {
      const auto earlier = std::find(requests.begin(), requests.end(), requests[row]);
      refuse("rows ", earlier - requests.begin(), " and ", row, " repeat request index ",
             requests[row], "; a request may appear once in a step");
    }
  }

  // With `unconfirmed` or `lookahead`, a row may write before or after the tokens that it was
  // given.
  void find_spans(Step& step) const {
    step.spans.clear();
    step.bounded = check_each("unconfirmed", step.unconfirmed).highest > 0;
    for (size_t group = 0; step.bounded && group < store_.groups().size(); ++group) {
      if (!store_.groups()[group].is_state) continue;
      refuse("unconfirmed must be 0, since group ", group,
             " is a StateGroup: a recurrent state can't be rolled back by a length");
    }
    if (step.bounded && !step.stateful) {
      refuse("unconfirmed needs request_indices: the device records each request's length");
    }
    if (!step.bounded && step.lookahead == 0) return;
    step.unconfirmed.resize(step.rows());
    step.spans.resize(step.rows());
    widen(step, limits_.max_seq_len);
  }

  ATTN_INPUTS_VECTORIZED static void widen(Step& step, int32_t limit) noexcept {
    const int32_t *input = step.lengths.input.data(), *prefix = step.lengths.prefix.data();
    const int32_t *unconfirmed = step.unconfirmed.data(), lookahead = step.lookahead;
    Span* __restrict spans = step.spans.data();
    for (int64_t row = 0, rows = step.rows(); row < rows; ++row) {
      const int32_t first = std::max(prefix[row] - unconfirmed[row], 0);
      const int32_t kv = prefix[row] + input[row];
      spans[row] = {first, input[row] > 0 ? kv + std::min(lookahead, limit - kv) : first};
    }
  }

  // These two check one group's rows, list the blocks written at `written`, and return their end.
  int32_t* check_stored(Step& step, size_t group, int32_t* __restrict written) {
    const WritePosition* const positions = store_.positions(group);
    const int32_t* const request_of = step.request_indices.data();
    const int32_t *input = step.lengths.input.data(), *prefix = step.lengths.prefix.data();
    const Span* const spans = step.spans.empty() ? nullptr : step.spans.data();
    const bool is_one_token = step.lengths.one_token_each && !spans;
    for (int64_t row = 0, rows = step.rows(); is_one_token && row < rows; ++row) {
      const WritePosition& known = positions[request_of[row]];
      if (prefix[row] >= known.start && prefix[row] < known.to) {
        *written++ = known.block;
      } else {
        written = check_request_row(step, group, row, written);
      }
    }
    for (int64_t row = 0, rows = step.rows(); !is_one_token && row < rows; ++row) {
      const WritePosition& known = positions[request_of[row]];
      const Span span = spans ? spans[row] : Span{prefix[row], prefix[row] + input[row]};
      if (span.first >= known.from && span.first < span.end && span.end <= known.to) {
        // No branch, since which rows cross a block can't be predicted.
        *written = known.earlier, written += span.first < known.start;
        *written = known.block, written += span.end > known.start;
      } else {
        written = check_request_row(step, group, row, written);
      }
    }
    return written;
  }

  int32_t* check_given(Step& step, size_t group, int32_t* written) {
    for (int64_t row = 0; row < step.rows(); ++row) {
      RealRun real;
      const RowBlocks blocks = given_blocks(step, group, row, real);
      written = list_written(step, group, row, blocks, real, written);
      add_change(step, group, row, blocks, 0, {});
    }
    return written;
  }

  // For a row that has left its `WritePosition`, or has new blocks. It notes the next one.
  [[gnu::noinline]] int32_t* check_request_row(Step& step, size_t group_index, int64_t row,
                                               int32_t* written) {
    const CacheGroup& group = store_.groups()[group_index];
    const int32_t index = step.request_indices[row];
    RequestBlocks& request = store_.requests(group_index)[index];
    const RowBlocks blocks = request.now.blocks;
    written = list_written(step, group_index, row, blocks, request.real, written);

    WritePosition position;
    if (const Span span = step.span(row); span.first < span.end) {
      const int32_t block_start = group.block_of(span.end - 1) * group.block_size;
      const int64_t block_end = int64_t{block_start} + group.block_size;
      position = {std::max(span.first, block_start - group.block_size),
                  std::max(span.first, block_start),
                  static_cast<int32_t>(std::min(block_end, kMaxInt32)),
                  span.first < block_start ? written[-2] : 0, written[-1]};
    }
    if (request.changed) {
      add_change(step, group_index, row, blocks, request.synced, position);
    } else {
      store_.positions(group_index)[index] = position;
    }
    return written;
  }

  static void add_change(Step& step, size_t group, int64_t row, RowBlocks blocks, int32_t synced,
                         WritePosition position) {
    step.changes.push_back(
        {static_cast<int32_t>(group), static_cast<int32_t>(row), blocks, synced, position});
    step.unsynced_ids += blocks.count - synced;
  }

  // Checks that a row has every block it can see, and adds those that it writes at `out`.
  int32_t* list_written(const Step& step, size_t group_index, int64_t row, RowBlocks blocks,
                        RealRun& real, int32_t* out) const {
    const auto [start, end] = step.span(row);
    if (start == end) return out;
    const CacheGroup& group = store_.groups()[group_index];
    const int32_t oldest = group.oldest_block(start), last = group.block_of(end - 1);
    const int32_t missing = real.find_missing(blocks.ids, blocks.count, oldest, last);
    if (missing >= 0) refuse_missing_block(step, group_index, row, missing, blocks.count);
    for (int32_t i = group.block_of(start); i <= last; ++i) *out++ = blocks.ids[i];
    return out;
  }

  RowBlocks given_blocks(Step& step, size_t group_index, int64_t row, RealRun& real) const {
    const CacheGroup& group = store_.groups()[group_index];
    const size_t index = group_index * step.rows() + row;
    const size_t begin = index == 0 ? 0 : step.given_ends[index - 1];
    int32_t* const ids = step.given_ids->data() + begin;
    const size_t count = step.given_ends[index] - begin;
    const auto owner = [&] { return text("row ", row, ", group ", group_index); };
    const auto kept = static_cast<int32_t>(std::min<size_t>(count, group.width));
    if (group.normalize(ids, count, owner)) real.end = kept;
    return {ids, kept};
  }

  // Finds each row's two slots. No row may write a slot that another row reads or writes: which of
  // the two came first would be up to the engine's kernel.
  void check_state(Step& step, size_t group_index) {
    const CacheGroup& group = store_.groups()[group_index];
    const int64_t rows = step.rows();
    const int32_t *input = step.lengths.input.data(), *prefix = step.lengths.prefix.data();
    step.state_sources.resize(store_.groups().size() * rows);
    step.state_targets.resize(step.state_sources.size());
    int32_t* const sources = step.state_sources.data() + group_index * rows;
    int32_t* const targets = step.state_targets.data() + group_index * rows;
    written_slots_.clear();
    for (int64_t row = 0; row < rows; ++row) {
      const RowBlocks slots = state_row(step, group_index, row);
      const StateCells cells(group, prefix[row], input[row]);
      sources[row] = slots.at(cells.source);
      targets[row] = slots.at(cells.target);
      if (input[row] == 0) continue;
      if (prefix[row] > 0 && sources[row] == 0) {
        refuse_missing_slot(step, group_index, row, cells.source, prefix[row]);
      }
      if (targets[row] == 0) {
        refuse_missing_slot(step, group_index, row, cells.target, prefix[row] + input[row]);
      }
      written_slots_.push_back(targets[row]);
    }

    const auto writer = [&](int32_t slot, int64_t from = 0) {
      return std::find(targets + from, targets + rows, slot) - targets;
    };
    const size_t repeat = repeats_.find(written_slots_.data(), written_slots_.size());
    if (repeat < written_slots_.size()) {
      const int32_t slot = written_slots_[repeat];
      refuse("rows ", writer(slot), " and ", writer(slot, writer(slot) + 1), " both write slot ",
             slot, " of state group ", group_index, "; a target can't be shared");
    }
    for (int64_t row = 0; row < rows; ++row) {
      if (sources[row] == targets[row] || input[row] == 0 || !repeats_.saw(sources[row])) continue;
      refuse("row ", row, " reads slot ", sources[row], " of state group ", group_index,
             ", which row ", writer(sources[row]),
             " writes in the same step; share a slot only once its state is final");
    }
  }

  RowBlocks state_row(Step& step, size_t group, int64_t row) {
    if (!step.stateful) {
      RealRun unused;
      const RowBlocks slots = given_blocks(step, group, row, unused);
      add_change(step, group, row, slots, 0, {});
      return slots;
    }
    const RequestBlocks& request = store_.requests(group)[step.request_indices[row]];
    if (request.changed) add_change(step, group, row, request.now.blocks, request.synced, {});
    return request.now.blocks;
  }

  static std::string name_row(const Step& step, size_t group, int64_t row) {
    return text("row ", row,
                step.stateful ? text(" (request ", step.request_indices[row], ")") : "", ", group ",
                group);
  }

  [[noreturn, gnu::cold]] static void refuse_missing_slot(const Step& step, size_t group,
                                                          int64_t row, int32_t index,
                                                          int32_t tokens) {
    refuse(name_row(step, group, row), ": no slot at index ", index, " for its state after ",
           tokens, " tokens. Slot 0 is reserved: 0 and -1 mean no slot");
  }

  [[noreturn, gnu::cold]] void refuse_missing_block(const Step& step, size_t group, int64_t row,
                                                    int32_t missing, int32_t count) const {
    const CacheGroup& about = store_.groups()[group];
    const int64_t size = about.block_size;
    const Span tokens = step.tokens(row), span = step.span(row);
    const bool behind = missing < about.oldest_block(tokens.first);
    refuse(name_row(step, group, row), ": no block at index ", missing, " for tokens ",
           missing * size, " to ", (missing + 1) * size - 1, "; its ", tokens.end, " tokens",
           span.end > tokens.end ? text(" and ", span.end - tokens.end, " of lookahead") : "",
           " span ", (span.end + size - 1) / size, " blocks",
           missing < count ? "" : text(", but it has ", count),
           behind ? text(". Its prefix may be as short as ", span.first,
                         ", so free a window's blocks from prefix - unconfirmed")
                  : ". Block 0 is reserved: 0 and -1 mean no block");
  }

  [[noreturn, gnu::cold]] void refuse_shared_block(const Step& step, size_t group_index,
                                                   const int32_t* written, size_t repeat) const {
    const CacheGroup& group = store_.groups()[group_index];
    std::vector<int64_t> writers;  // beside `written`
    for (int64_t row = 0; row < step.rows(); ++row) {
      const auto [start, end] = step.span(row);
      if (start == end) continue;
      writers.insert(writers.end(), group.block_of(end - 1) - group.block_of(start) + 1, row);
    }
    const int32_t id = written[repeat];
    const int64_t earlier = writers[std::find(written, written + repeat, id) - written];
    if (earlier == writers[repeat]) {
      refuse("row ", earlier, " writes block ", id, " of group ", group_index, " twice");
    }
    refuse("rows ", earlier, " and ", writers[repeat], " both write block ", id, " of group ",
           group_index);
  }

  Limits limits_;
  BlockStore& store_;
  RepeatFinder repeats_;
  Ints written_slots_;  // during `check_state`
};

}  // namespace attn_inputs
