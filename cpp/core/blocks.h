// The cache blocks that each request owns, and how much of that the device already has.
#pragma once

#include <memory>
#include <vector>

#include "support.h"

namespace attn_inputs {

using Ints = std::vector<int32_t>;

// A state group is one too: its slots are blocks, each of which serves `block_size` tokens.
struct CacheGroup {
  CacheGroup(int32_t block_size, int32_t num_blocks, int32_t split, int32_t window, int32_t width,
             bool is_state = false)
      : block_size(block_size),
        num_blocks(num_blocks),
        split(split),
        window(window),
        width(width),
        is_state(is_state) {
    for (int bits = 0; bits < 31; ++bits) {
      if (block_size == 1 << bits) shift = bits;
    }
  }

  int32_t block_of(int32_t position) const {
    return shift >= 0 ? position >> shift : position / block_size;
  }

  // The block of the oldest key that a query at `position` sees.
  int32_t oldest_block(int32_t position) const {
    return block_of(std::max(position - window + 1, 0));
  }

  // Engines round their tables up, and hold spare blocks for speculation, so a row may run on past
  // `width`, within reason. No step can reach that part, and it is dropped.
  int64_t longest_row() const { return 2 * int64_t{width} + 65536; }

  // Checks ids and turns −1 into 0. `owner()` names them in an error. True if all are real.
  template <class Owner>
  bool normalize(int32_t* ids, size_t count, Owner owner) const {
    const Range range = check_range(ids, count, -1, num_blocks - 1, [&](size_t i) {
      refuse(owner(), is_state ? ": slot " : ": block id ", ids[i], " at index ", i,
             " is outside -1 to ", num_blocks - 1,
             is_state ? " (num_slots=" : " (num_blocks=", num_blocks, ")");
    });
    if (range.lowest < 0) std::replace(ids, ids + count, -1, 0);
    return range.lowest > 0;
  }

  int32_t block_size;
  int32_t num_blocks;
  int32_t split;   // kernel blocks in a block
  int32_t window;  // max_seq_len where the group keeps everything
  int32_t width;   // blocks in max_seq_len tokens
  bool is_state;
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

// The last two blocks that a request wrote to. While it goes on writing there and is given no other
// blocks, a step reads nothing else of the request, so these are kept small and side by side.
struct WritePosition {
  // The positions [from, start) lie in `earlier` and [start, to) in `block`. Every block that a
  // query at one of them can see has been checked.
  int32_t from = 0, start = 0, to = 0;
  int32_t earlier = 0, block = 0;
};

// A row of block ids, borrowed.
struct RowBlocks {
  const int32_t* ids = nullptr;
  int32_t count = 0;

  int32_t at(int32_t index) const { return index >= 0 && index < count ? ids[index] : 0; }
};

// A row that shares ownership of its ids, so that a later `assign` or `release` doesn't change it.
// A step's host tables are made from these on first read, so building the step copies no ids.
struct KeptRow {
  std::shared_ptr<Ints> owner;
  RowBlocks blocks;

  void keep(const std::shared_ptr<Ints>& from, RowBlocks shown) {
    if (owner != from) owner = from;  // spares most steps an atomic operation a row
    blocks = shown;
  }
};

struct RequestBlocks {
  KeptRow now;  // with capacity for the group's width, so appending never moves it
  RealRun real;
  int32_t synced = 0;    // leading ids that the device's copy has
  bool changed = false;  // since `uploaded`
  KeptRow uploaded;      // as of the request's last step
};

// What `builder.blocks` holds: a row of ids for each group and request.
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
    std::shared_ptr<Ints> row = spare_row(group);
    Ints& ids = *row;
    read(ids);
    const bool all_real =
        group.normalize(ids.data(), ids.size(), [&] { return text("request ", request); });
    const auto count = static_cast<int32_t>(std::min<size_t>(ids.size(), group.width));
    ids.resize(count);

    const RequestBlocks& old = requests(group_index)[request];
    const auto comparable = ids.begin() + std::min(old.synced, count);
    const auto unchanged = std::mismatch(ids.begin(), comparable, old.now.blocks.ids).first;
    replace(group_index, request, {row, {ids.data(), count}}, {0, all_real ? count : 0},
            static_cast<int32_t>(unchanged - ids.begin()));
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

    for (const int32_t request : request_indices) {  // first all that can fail
      KeptRow& row = requests(group_index)[request].now;
      if (row.owner) continue;
      (row.owner = spare_row(group))->clear();
    }
    const size_t each = one_for_all ? ids.size() : 1;
    for (size_t i = 0; i < request_indices.size(); ++i) {
      KeptRow& row = requests(group_index)[request_indices[i]].now;
      const auto count =
          static_cast<int32_t>(std::min<size_t>(each, group.width - row.blocks.count));
      if (count == 0) continue;
      row.owner->insert(row.owner->end(), ids.begin() + i, ids.begin() + i + count);
      row.blocks = {row.owner->data(), row.blocks.count + count};
      mark_changed(group_index, request_indices[i]);
    }
  }

  void release(int64_t request) {
    check_request(request);
    for (size_t group = 0; group < groups_.size(); ++group) replace(group, request, {}, {}, 0);
  }

  void set_num_blocks(size_t group, int32_t count) { groups_[group].num_blocks = count; }

  // The device now has the request's whole row.
  void mark_uploaded(size_t group, int32_t request, WritePosition position) {
    RequestBlocks& blocks = requests(group)[request];
    if (blocks.uploaded.owner != blocks.now.owner) recycle(blocks.uploaded.owner);
    blocks.uploaded.keep(blocks.now.owner, blocks.now.blocks);
    blocks.synced = blocks.now.blocks.count;
    blocks.changed = false;
    positions(group)[request] = position;
  }

  const CacheGroup& checked_group(int64_t group) const {
    if (group < 0 || group >= static_cast<int64_t>(groups_.size())) {
      refuse("there is no cache group ", group, ": the config has ", groups_.size());
    }
    return groups_[group];
  }

 private:
  // Rows are recycled, since fresh memory costs more in page faults than filling it does.
  std::shared_ptr<Ints> spare_row(const CacheGroup& group) {
    if (spare_.empty()) spare_.push_back(std::make_shared<Ints>());
    std::shared_ptr<Ints> row = std::move(spare_.back());
    spare_.pop_back();
    row->reserve(group.width);
    return row;
  }

  void recycle(std::shared_ptr<Ints>& row) {
    if (row.use_count() == 1) spare_.push_back(std::move(row));
  }

  void replace(size_t group, int64_t request, KeptRow row, RealRun real, int32_t synced) {
    RequestBlocks& blocks = requests(group)[request];
    recycle(blocks.now.owner);
    blocks.now = std::move(row);
    blocks.real = real;
    blocks.synced = synced;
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

  std::vector<CacheGroup> groups_;
  int32_t max_requests_;
  std::vector<RequestBlocks> requests_;   // groups × max_requests
  std::vector<WritePosition> positions_;  // likewise
  std::vector<std::shared_ptr<Ints>> spare_;
};

}  // namespace attn_inputs
