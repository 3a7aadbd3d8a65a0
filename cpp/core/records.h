// The length that the device has recorded for each request, and the rows that it has refused.
#pragma once

#include <map>
#include <utility>

#include "step.h"

namespace attn_inputs {

enum class Fault : int32_t { None, Prefix, Count, MissingBlock, BadBlock };

// A report is one word, so that the host never sees half of one. From the lowest bit: the fault,
// its cache group, the low bits of the step's number, and the row.
inline constexpr int kGroupShift = 3, kStepShift = 11, kRowShift = 32;
inline constexpr int64_t kStepMask = (int64_t{1} << (kRowShift - kStepShift)) - 1;

constexpr int32_t fault_in(Fault fault, int64_t group = 0) {
  return static_cast<int32_t>(fault) | static_cast<int32_t>(group << kGroupShift);
}

// The records and the reports, as the device reads and writes them.
struct Records {
  static constexpr int32_t kLost = -1;  // the record, or the prefix, of a row that was refused

  int32_t* lengths;  // one for each request, and last the low bits of the current step's number
  // Host memory. The first word is set for good with the first report, so that until then a step
  // checks only that. A cell follows for each request, and one for each row of a step with none.
  int64_t* reports;
  int64_t max_requests;

  int64_t* cells() const { return reports + 1; }

  // False for the padding, and for any other value that a hand-filled step may hold.
  bool is_request(int64_t index) const { return index >= 0 && index < max_requests; }

  void refuse_row(int64_t request, int64_t row, int32_t fault) const {
    const bool has_request = is_request(request);
    if (has_request && lengths[request] == kLost) return;  // it has been reported
    if (has_request) lengths[request] = kLost;
    reports[0] = 1;
    cells()[has_request ? request : max_requests + row] =
        fault | int64_t{lengths[max_requests]} << kStepShift | row << kRowShift;
  }
};

struct RefusedRows : std::invalid_argument {
  RefusedRows(const std::string& message, Ints requests)
      : std::invalid_argument(message), requests(std::move(requests)) {}
  Ints requests;
};

// What the host knows of the records without asking the device.
class RecordKeeper {
 public:
  RecordKeeper(Records records, int64_t max_rows)
      : records_(records),
        cells_(records.max_requests + max_rows),
        exact_at_(records.max_requests) {}

  const Records& records() const { return records_; }
  void forget(int64_t request) { exact_at_[request] = 0; }

  void check(const Step& step) const {
    for (int64_t row = 0; step.bounded && row < step.rows(); ++row) {
      if (step.unconfirmed[row] > 0 && exact_at_[step.request_indices[row]] == 0) {
        refuse("row ", row, " has unconfirmed tokens, but the device has no length for request ",
               step.request_indices[row], ": it is new, was released, or was refused. Give it an ",
               "exact prefix, with unconfirmed 0");
      }
    }
  }

  void note(const Step& step, int64_t number) {
    const int32_t* const requests = step.request_indices.data();
    int64_t* const exact_at = exact_at_.data();
    for (int64_t row = 0, rows = step.stateful ? step.rows() : 0; row < rows; ++row) {
      if (!step.bounded || step.unconfirmed[row] == 0) exact_at[requests[row]] = number;
    }
  }

  // Throws for all that the device has reported since the last call. `now` is the latest step.
  // With `forgets`, `check` then refuses the requests too.
  void raise_reports(int64_t now, bool forgets) {
    if (!has_reports()) return;
    constexpr int kMostNamed = 4;
    std::string message;
    Ints requests;
    int64_t count = 0;
    for (int64_t cell = 0; cell < cells_; ++cell) {
      const int64_t report = __atomic_exchange_n(records_.cells() + cell, 0, __ATOMIC_ACQ_REL);
      if (report == 0) continue;
      const int64_t step = refused_at_[cell] = step_of(report, now);
      const bool has_request = cell < records_.max_requests;
      if (forgets && has_request && exact_at_[cell] <= step) forget(cell);
      if (has_request) requests.push_back(static_cast<int32_t>(cell));
      if (++count > kMostNamed) continue;
      message += text(count > 1 ? "; " : "", "step ", step, ", row ", report >> kRowShift,
                      has_request ? text(" (request ", cell, ")") : "", ": ", cause(report));
    }
    throw RefusedRows(text("the device refused ", message,
                           count > kMostNamed ? text("; and ", count - kMostNamed, " more") : "",
                           ". A refused row writes nothing, and its request needs an exact prefix"),
                      std::move(requests));
  }

  // The latest refused step in each cell that has been raised since the last call, or is yet to be.
  std::map<int64_t, int64_t> take_refusals(int64_t now) {
    const bool any = has_reports();
    for (int64_t cell = 0; any && cell < cells_; ++cell) {
      const int64_t report = __atomic_load_n(records_.cells() + cell, __ATOMIC_ACQUIRE);
      if (report != 0) refused_at_[cell] = step_of(report, now);
    }
    return std::exchange(refused_at_, {});
  }

 private:
  bool has_reports() const {
    return __atomic_load_n(records_.reports, __ATOMIC_ACQUIRE) && any_set(records_.cells(), cells_);
  }

  static int64_t step_of(int64_t report, int64_t now) {
    return now - ((now - (report >> kStepShift)) & kStepMask);
  }

  ATTN_INPUTS_VECTORIZED static bool any_set(const int64_t* words, int64_t count) noexcept {
    int64_t bits = 0;
    for (int64_t i = 0; i < count; ++i) bits |= words[i];
    return bits != 0;
  }

  static std::string cause(int64_t report) {
    const int64_t group = (report & ((1 << kStepShift) - 1)) >> kGroupShift;
    switch (static_cast<Fault>(report & ((1 << kGroupShift) - 1))) {
      case Fault::Prefix:
        return "its recorded length is outside prefix_lengths - unconfirmed to prefix_lengths";
      case Fault::Count:
        return "its count of rejected tokens is outside 0 to input_lengths";
      case Fault::MissingBlock:
        return text("a block or state slot that it needs in group ", group,
                    " is missing (block 0 is reserved, and next_decode needs lookahead)");
      default:
        return text("an id in its table of group ", group,
                    " is outside -1 to num_blocks - 1, or to num_slots - 1");
    }
  }

  Records records_;
  int64_t cells_;
  std::vector<int64_t> exact_at_;          // by request: the last step that gave its length, or 0
  std::map<int64_t, int64_t> refused_at_;  // by cell
};

}  // namespace attn_inputs
