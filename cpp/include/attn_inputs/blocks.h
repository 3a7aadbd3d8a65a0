// The cache blocks that each request owns, and how much of that the device already has.
#pragma once

#include <vector>

#include "support.h"

namespace attn_inputs {

using Ints = std::vector<int32_t>;

struct CacheGroup {
  CacheGroup(int32_t block_size, int32_t num_blocks, int32_t split, int32_t window, int32_t width)
      : block_size(block_size), num_blocks(num_blocks), split(split), window(window), width(width) {
    for (int bits = 0; bits < 31; ++bits) {
      if (block_size == 1 << bits) shift = bits;
    }
  }

  int32_t block_of(int32_t position) const {
    return shift >= 0 ? position >> shift : position / block_size;
  }

  // Checks ids and turns −1 into 0. `owner()` names them in an error. True if all are real.
  template <class Owner>
  bool normalize(int32_t* ids, size_t count, Owner owner) const {
    const Range range = check_range(ids, count, -1, num_blocks - 1, [&](size_t i) {
      refuse(owner(), ": block id ", ids[i], " at index ", i, " is outside -1 to ", num_blocks - 1,
             " (num_blocks=", num_blocks, ")");
    });
    if (range.lowest < 0) std::replace(ids, ids + count, -1, 0);
    return range.lowest > 0;
  }

  int32_t block_size;
  int32_t num_blocks;
  int32_t split;   // kernel blocks in a block
  int32_t window;  // max_seq_len where the group keeps everything
  int32_t width;   // blocks in max_seq_len tokens
  int32_t shift = -1;
};

// A stretch of a row known to hold only real blocks. It spares each step a scan of the context.
struct RealRun {
  int32_t begin = 0;
  int32_t end = 0;

  // The first index in [first, last] without a real block, or −1 if there is none.
  int32_t find_missing(const int32_t* ids, int32_t count, int32_t first, int32_t last) {
    if (first < begin || first > end) begin = end = first;
    while (end <= last) {
      if (end >= count || ids[end] == 0) return end;
      ++end;
    }
    return -1;
  }
};

// Where a request last wrote. It is all that a step reads of a request that stays in that block
// with its blocks unchanged, so these are kept small and side by side.
struct WritePosition {
  int32_t from = 0, to = 0;  // tokens that lie in `block`, and can see no missing one
  int32_t block = 0;
};

struct RowBlocks {
  const int32_t* ids = nullptr;
  int32_t count = 0;
};

struct RequestBlocks {
  Ints ids;  // once it holds any, with capacity for the group's width, so appending never moves it
  RealRun real;
  RowBlocks uploaded;    // as of the request's last step, and valid while that is the current one
  int32_t synced = 0;    // leading ids that the device's copy has
  bool changed = false;  // since `uploaded`
};

class BlockStore {
 public:
  BlockStore(std::vector<CacheGroup> groups, int32_t max_requests)
      : groups_(std::move(groups)),
        max_requests_(max_requests),
        requests_(groups_.size() * max_requests),
        positions_(requests_.size()) {}

  const std::vector<CacheGroup>& groups() const { return groups_; }
  int32_t max_requests() const { return max_requests_; }
  RequestBlocks* requests(size_t group) { return requests_.data() + group * max_requests_; }
  WritePosition* positions(size_t group) { return positions_.data() + group * max_requests_; }

  // `read(ids)` overwrites a vector with the new ids, which are then kept without another copy.
  template <class Read>
  void assign(int64_t request, int64_t group_index, Read read) {
    const CacheGroup& group = checked_group(group_index);
    check_request(request);
    Ints ids = spare_row(group);
    read(ids);
    check_room(group, request, ids.size());
    const bool all_real =
        group.normalize(ids.data(), ids.size(), [&] { return text("request ", request); });

    const RequestBlocks& old = requests(group_index)[request];
    const auto count = static_cast<int32_t>(ids.size());
    const auto comparable = ids.begin() + std::min(old.synced, count);
    const auto unchanged = std::mismatch(ids.begin(), comparable, old.ids.begin()).first;
    const auto synced = static_cast<int32_t>(unchanged - ids.begin());
    replace(group_index, request, std::move(ids), {0, all_real ? count : 0}, synced);
  }

  void append(const Ints& request_indices, Ints& ids, int64_t group_index) {
    const CacheGroup& group = checked_group(group_index);
    const bool one_for_all = request_indices.size() == 1;
    if (!one_for_all && request_indices.size() != ids.size()) {
      refuse("append got ", request_indices.size(), " request indices for ", ids.size(),
             " block ids; pass one index for each id, or one for all");
    }
    for (const int32_t request : request_indices) check_request(request);
    group.normalize(ids.data(), ids.size(), [] { return "append"; });

    const auto request_of = [&](size_t i) { return request_indices[one_for_all ? 0 : i]; };
    RequestBlocks* const all = requests(group_index);
    size_t done = 0;
    try {
      for (; done < ids.size(); ++done) {
        RequestBlocks& blocks = all[request_of(done)];
        check_room(group, request_of(done), blocks.ids.size() + 1);
        if (blocks.ids.capacity() == 0) (blocks.ids = spare_row(group)).clear();
        blocks.ids.push_back(ids[done]);
        mark_changed(group_index, request_of(done));
      }
    } catch (...) {
      while (done > 0) all[request_of(--done)].ids.pop_back();
      throw;
    }
  }

  void release(int64_t request) {
    check_request(request);
    for (size_t group = 0; group < groups_.size(); ++group) replace(group, request, {}, {}, 0);
  }

  void mark_uploaded(size_t group, int32_t request, WritePosition position) {
    RequestBlocks& blocks = requests(group)[request];
    blocks.synced = static_cast<int32_t>(blocks.ids.size());
    blocks.uploaded = {blocks.ids.data(), blocks.synced};
    blocks.changed = false;
    positions(group)[request] = position;
  }

  // Call once no step points into replaced rows any more.
  void recycle_replaced() {
    for (Ints& row : replaced_) spare_.push_back(std::move(row));
    replaced_.clear();
  }

  const CacheGroup& checked_group(int64_t group) const {
    if (group < 0 || group >= static_cast<int64_t>(groups_.size())) {
      refuse("there is no cache group ", group, ": the config has ", groups_.size());
    }
    return groups_[group];
  }

 private:
  // Rows are recycled, since fresh memory costs more in page faults than filling it does.
  Ints spare_row(const CacheGroup& group) {
    Ints row;
    if (!spare_.empty()) {
      row = std::move(spare_.back());
      spare_.pop_back();
    }
    row.reserve(group.width);
    return row;
  }

  void replace(size_t group, int64_t request, Ints ids, RealRun real, int32_t synced) {
    RequestBlocks& blocks = requests(group)[request];
    if (blocks.ids.capacity() > 0) {
      // The current step's host tables are made on first read, so its ids must outlive this.
      const bool shown = blocks.ids.data() == blocks.uploaded.ids;
      (shown ? replaced_ : spare_).push_back(std::move(blocks.ids));
    }
    blocks = {std::move(ids), real, blocks.uploaded, synced};
    mark_changed(group, request);
  }

  void mark_changed(size_t group, int64_t request) {
    requests(group)[request].changed = true;
    positions(group)[request] = {};
  }

  void check_request(int64_t request) const {
    if (request < 0 || request >= max_requests_) {
      refuse("request index ", request, " is outside 0 to ", max_requests_ - 1,
             " (max_requests=", max_requests_, ")");
    }
  }

  static void check_room(const CacheGroup& group, int64_t request, size_t count) {
    if (count > static_cast<size_t>(group.width)) {
      refuse("request ", request, " would hold ", count, " blocks, but max_seq_len needs at most ",
             group.width);
    }
  }

  std::vector<CacheGroup> groups_;
  int32_t max_requests_;
  std::vector<RequestBlocks> requests_;   // groups × max_requests
  std::vector<WritePosition> positions_;  // likewise
  std::vector<Ints> replaced_, spare_;
};

}  // namespace attn_inputs
