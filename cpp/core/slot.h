// A slot is one of the ring's pinned buffers, and holds one upload: a header, jobs, then their
// data. The device *stages* it, which is to copy it whole to its own memory, and runs the jobs from
// there.
#pragma once

#include "cpu_jobs.h"

namespace attn_inputs {

// The room that a ring's slots have for jobs.
struct SlotShape {
  int64_t max_copies, max_gathers;

  static constexpr int64_t kCopiesOffset = sizeof(SlotHeader) + sizeof(RowsJob);
  int64_t gathers_offset() const { return kCopiesOffset + max_copies * sizeof(CopyJob); }
  int64_t data_offset() const { return gathers_offset() + max_gathers * sizeof(GatherJob); }
};

// Writes one slot, front to back.
class Slot {
 public:
  static constexpr int64_t kAlignment = 32;

  // `staged` is where the jobs will find this slot's bytes when they run.
  Slot(char* start, int64_t bytes, const char* staged, SlotShape shape)
      : start_(start), bytes_(bytes), staged_(staged), shape_(shape) {
    header() = {shape.data_offset(), 0, 0, 0};
    rows() = {};
  }

  SlotHeader& header() const { return *reinterpret_cast<SlotHeader*>(start_); }
  RowsJob& rows() const { return *reinterpret_cast<RowsJob*>(start_ + sizeof(SlotHeader)); }
  bool has_room_for_copy() const { return header().copies < shape_.max_copies; }

  // Room for data that the jobs read.
  char* take(int64_t bytes) {
    const int64_t offset = (header().staged_bytes + kAlignment - 1) / kAlignment * kAlignment;
    if (offset + bytes > bytes_) throw std::logic_error("a staging slot is too small for its step");
    header().staged_bytes = offset + bytes;
    return start_ + offset;
  }

  template <class Item>
  Item* take_items(int64_t count) {
    return reinterpret_cast<Item*>(take(count * sizeof(Item)));
  }

  // Where the jobs will find data that lies in this slot: its address, or its index in int32.
  template <class Item>
  const Item* staged(const Item* data) const {
    return reinterpret_cast<const Item*>(staged_ + offset_of(data));
  }
  int32_t index_of(const void* data) const { return static_cast<int32_t>(offset_of(data) / 4); }

  void add(const CopyJob& job) {
    if (!has_room_for_copy()) throw std::logic_error("a staging slot has too few jobs");
    copies()[header().copies++] = job;
  }
  void add(const GatherJob& job) { gathers()[header().gathers++] = job; }

  void run_jobs() const {
    std::for_each_n(copies(), header().copies, run_copy);
    for (int64_t i = 0; i < header().gathers; ++i) {
      run_gather(gathers()[i], rows(), reinterpret_cast<const int32_t*>(start_));
    }
    run_record(rows());
  }

 private:
  int64_t offset_of(const void* data) const { return static_cast<const char*>(data) - start_; }
  CopyJob* copies() const { return reinterpret_cast<CopyJob*>(start_ + SlotShape::kCopiesOffset); }
  GatherJob* gathers() const {
    return reinterpret_cast<GatherJob*>(start_ + shape_.gathers_offset());
  }

  char* start_;
  int64_t bytes_;
  const char* staged_;
  SlotShape shape_;
};

}  // namespace attn_inputs
