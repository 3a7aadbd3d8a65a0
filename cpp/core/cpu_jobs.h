// The CPU's twins of the upload's kernels, `step/kernels.py`.
#pragma once

#include <cstring>

#include "fill.h"
#include "jobs.h"
#include "records.h"

namespace attn_inputs {

template <class Word>
void run_copy_of(const CopyJob job) {
  for (int64_t row = 0; row < job.padded_rows; ++row) {
    Word* const target = reinterpret_cast<Word*>(job.target) + row * job.target_row_stride;
    const int64_t count = row < job.rows ? job.columns : 0;
    if (count > 0) {
      const char* const source = job.source + row * job.source_row_stride * job.item_bytes;
      if (job.source_column_stride == 1) {
        std::memmove(target, source, count * sizeof(Word));
      } else {
        for (int64_t i = 0; i < count; ++i) {
          std::memcpy(target + i, source + i * job.source_column_stride * job.item_bytes,
                      sizeof(Word));
        }
      }
    }
    const Word padding =
        job.repeat_last && count > 0 ? target[count - 1] : static_cast<Word>(job.padding);
    if (padding != 0 && padding != -1) {
      std::fill(target + count, target + job.padded_columns, padding);
    } else if (job.padded_columns > count) {
      std::memset(target + count, static_cast<int>(padding),
                  (job.padded_columns - count) * sizeof(Word));
    }
  }
}

inline void run_copy(const CopyJob& job) {
  if (job.item_bytes == 8) return run_copy_of<int64_t>(job);
  if (job.item_bytes == 4) return run_copy_of<int32_t>(job);
  job.item_bytes == 2 ? run_copy_of<int16_t>(job) : run_copy_of<int8_t>(job);
}

// A row's real prefix, in a job that `resolves`. It is `Records::kLost` if the device refuses the
// row.
struct FoundPrefix {
  int32_t prefix, fault;
};

inline FoundPrefix find_prefix(const RowsJob& job, int64_t row) {
  const int32_t bound = job.prefix[row], unconfirmed = job.unconfirmed[row];
  const int32_t prefix = unconfirmed > 0 ? job.records[job.requests[row]] : bound;
  if (prefix == Records::kLost) return {prefix, 0};
  if (prefix <= bound && prefix >= bound - unconfirmed) return {prefix, 0};
  return {Records::kLost, fault_in(Fault::Prefix)};
}

// A row's blocks from our copy of the request's, which the slot's `RowChange` first updates.
inline RowBlocks updated_row(const GatherJob& job, int32_t entry, const int32_t* slot) {
  const auto kept_row = [&](int32_t request) {
    return job.requests + request * job.request_stride;
  };
  if (entry >= 0) return {kept_row(entry), kept_row(entry)[job.width]};
  const auto& change = *reinterpret_cast<const RowChange*>(slot - entry);
  if (change.request < 0) return {slot + change.first_unsynced, change.count};
  int32_t* const kept = kept_row(change.request);
  std::copy_n(slot + change.first_unsynced, change.count - change.synced, kept + change.synced);
  return {kept, kept[job.width] = change.count};
}

// The part of an engine's row that the step can reach. The rest may hold anything, and shows as 0.
inline RowBlocks checked_row(const GatherJob& job, const RowsJob& rows, int64_t row, Ints& ids) {
  const int64_t prefix = find_prefix(rows, row).prefix;
  Fault worst = Fault::None;
  ids.clear();
  const int32_t* const theirs = job.requests + rows.requests[row] * job.request_stride;
  const auto show = [&](int64_t i) {
    const int32_t id = i < job.request_width ? theirs[i] : 0;
    if (id > 0 && id < job.num_blocks) {
      ids[i] = id;
    } else if (rows.input[row] > 0) {
      worst = std::max(worst, id == 0 || id == -1 ? Fault::MissingBlock : Fault::BadBlock);
    }
  };
  const CacheGroup group(job.block_size, job.num_blocks, job.split, job.window, job.width);
  if (job.is_state) {
    const StateCells cells(group, prefix, rows.input[row]);
    ids.resize(std::max(cells.source, cells.target) + 1);
    if (cells.source >= 0) show(cells.source);
    if (cells.target >= 0) show(cells.target);
  } else if (prefix != Records::kLost && rows.input[row] > 0) {
    const int64_t end = std::min(prefix + rows.input[row] + rows.lookahead, rows.max_seq_len);
    ids.resize(group.block_of(end - 1) + 1);
    for (size_t i = group.oldest_block(prefix); i < ids.size(); ++i) show(i);
  }
  job.faults[row] = fault_in(worst);
  return {ids.data(), static_cast<int32_t>(ids.size())};
}

inline void run_gather(const GatherJob& job, const RowsJob& rows, const int32_t* slot) {
  Ints checked;
  for (int64_t row = job.first_row; row < job.end_row; ++row) {
    const auto [ids, count] = row >= job.rows ? RowBlocks{}
                              : job.faults
                                  ? checked_row(job, rows, row, checked)
                                  : updated_row(job, job.entries[row - job.first_row], slot);
    if (count == 0 && job.shown[row] == 0) continue;
    const int64_t stale = std::max(job.shown[row] - count, 0);
    for (const auto& [table, split] :
         {std::pair{job.table, int64_t{1}}, std::pair{job.kernel_table, job.split}}) {
      int32_t* const out = table + row * job.width * split;
      split_blocks(ids, count, split, out);
      std::fill_n(out + count * split, stale * split, 0);
    }
    job.shown[row] = count;
  }
}

inline void run_record(const RowsJob& job) {
  if (job.records == nullptr) return;
  job.records[job.max_requests] = static_cast<int32_t>(job.step & kStepMask);
  for (int64_t row = 0; !job.resolves && row < job.rows; ++row) {
    job.records[job.requests[row]] = job.prefix[row] + job.input[row];
  }
}

}  // namespace attn_inputs
