// What a staging slot holds: a header, jobs, then their data. `buffers/kernels.py` runs the jobs on
// a GPU and must agree with these structs word for word; `run_jobs` is its twin for the CPU.
#pragma once

#include <attn_inputs/fill.h>

#include <cstring>

namespace attn_inputs::bindings {

struct SlotHeader {
  int64_t staged_bytes;
  int64_t sequence;  // written back to the host once the slot has been read
  int64_t copies;
  int64_t gathers;
};

// Copies rows × columns items, and pads them out to padded_rows × padded_columns.
struct CopyJob {
  const char* source;
  char* target;
  int64_t item_bytes;  // 1, 4 or 8
  int64_t rows, columns;
  int64_t source_row_stride, source_column_stride, target_row_stride;  // in items
  int64_t padded_rows, padded_columns;
  int64_t padding;
  int64_t repeat_last;  // pad with the row's last item instead
};

// A changed row of a block table. Its first `synced` ids come from the request's row on the device,
// and the rest from the slot, to be kept there too.
struct RowChange {
  int32_t request;  // −1: keep nothing
  int32_t synced;
  int32_t count;
  int32_t first_unsynced;  // index into the slot, seen as int32
};

// Rebuilds rows [first_row, end_row) of one group's two tables. Rows from `rows` on are empty.
struct GatherJob {
  // From `first_row` on: the request whose row to show, or minus the index of a `RowChange`.
  const int32_t* entries;
  int64_t first_row, end_row, rows;
  int32_t* requests;  // max_requests × (width + 1); the last cell counts the row's blocks
  int32_t* table;
  int32_t* kernel_table;
  int32_t* shown;  // per row, how many blocks the tables hold now
  int64_t width, split;
};

inline CopyJob flat_copy(const char* source, char* target, int64_t item_bytes, int64_t count,
                         int64_t padded_count, Padding padding) {
  return {source,
          target,
          item_bytes,
          1,
          count,
          0,
          1,
          0,
          1,
          padded_count,
          padding == Padding::MinusOne ? -1 : 0,
          padding == Padding::RepeatLast};
}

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
    if (job.repeat_last && count > 0) {
      std::fill(target + count, target + job.padded_columns, Word{target[count - 1]});
    } else if (job.padded_columns > count) {
      // Every byte of 0, and of −1, is the same.
      std::memset(target + count, static_cast<int>(job.padding),
                  (job.padded_columns - count) * sizeof(Word));
    }
  }
}

inline void run_copy(const CopyJob& job) {
  if (job.item_bytes == 8) return run_copy_of<int64_t>(job);
  job.item_bytes == 4 ? run_copy_of<int32_t>(job) : run_copy_of<int8_t>(job);
}

inline RowBlocks updated_row(const GatherJob& job, int32_t entry, const int32_t* slot) {
  const auto kept_row = [&](int32_t request) { return job.requests + request * (job.width + 1); };
  if (entry >= 0) return {kept_row(entry), kept_row(entry)[job.width]};
  const auto& change = *reinterpret_cast<const RowChange*>(slot - entry);
  if (change.request < 0) return {slot + change.first_unsynced, change.count};
  int32_t* const kept = kept_row(change.request);
  std::copy_n(slot + change.first_unsynced, change.count - change.synced, kept + change.synced);
  return {kept, kept[job.width] = change.count};
}

inline void run_gather(const GatherJob& job, const int32_t* slot) {
  for (int64_t row = job.first_row; row < job.end_row; ++row) {
    const auto [ids, count] =
        row < job.rows ? updated_row(job, job.entries[row - job.first_row], slot) : RowBlocks{};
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

// The room that a ring's slots have for jobs.
struct SlotShape {
  int64_t max_copies, max_gathers;

  int64_t gathers_offset() const { return sizeof(SlotHeader) + max_copies * sizeof(CopyJob); }
  int64_t data_offset() const { return gathers_offset() + max_gathers * sizeof(GatherJob); }
};

// Writes one slot, front to back.
class Slot {
 public:
  static constexpr int64_t kAlignment = 32;

  // `staged` is where the jobs will find this slot's bytes when they run.
  Slot(char* start, int64_t bytes, const char* staged, SlotShape shape)
      : start_(start), bytes_(bytes), staged_(staged), shape_(shape), used_(shape.data_offset()) {
    header() = {used_, 0, 0, 0};
  }

  SlotHeader& header() const { return *reinterpret_cast<SlotHeader*>(start_); }
  bool has_room_for_copy() const { return header().copies < shape_.max_copies; }

  // Room for data that stays on the host. Take it last, so that it isn't staged.
  char* take_unstaged(int64_t bytes) {
    const int64_t offset = (used_ + kAlignment - 1) / kAlignment * kAlignment;
    if (offset + bytes > bytes_) throw std::logic_error("a staging slot is too small for its step");
    used_ = offset + bytes;
    return start_ + offset;
  }

  char* take(int64_t bytes) {
    char* const room = take_unstaged(bytes);
    header().staged_bytes = used_;
    return room;
  }

  template <class Item>
  Item* take_items(int64_t count) {
    return reinterpret_cast<Item*>(take(count * sizeof(Item)));
  }

  const char* staged(const void* data) const { return staged_ + offset_of(data); }
  int32_t index_of(const void* data) const { return static_cast<int32_t>(offset_of(data) / 4); }

  void add(const CopyJob& job) {
    if (!has_room_for_copy()) throw std::logic_error("a staging slot has too few jobs");
    copies()[header().copies++] = job;
  }
  void add(const GatherJob& job) { gathers()[header().gathers++] = job; }

  void run_jobs() const {
    std::for_each_n(copies(), header().copies, run_copy);
    for (int64_t i = 0; i < header().gathers; ++i) {
      run_gather(gathers()[i], reinterpret_cast<const int32_t*>(start_));
    }
  }

 private:
  int64_t offset_of(const void* data) const { return static_cast<const char*>(data) - start_; }
  CopyJob* copies() const { return reinterpret_cast<CopyJob*>(start_ + sizeof(SlotHeader)); }
  GatherJob* gathers() const {
    return reinterpret_cast<GatherJob*>(start_ + shape_.gathers_offset());
  }

  char* start_;
  int64_t bytes_;
  const char* staged_;
  SlotShape shape_;
  int64_t used_;
};

}  // namespace attn_inputs::bindings
