// Lengths that only the device knows, where the device is the CPU. These are the twins of the
// kernels in `container/device_formulas.py` and of `resolve` in `step/kernels.py`.
#pragma once

#include "cpu_jobs.h"

namespace attn_inputs {

// The fields that depend on a prefix, and the tables that their slots come from.
struct DerivedFields {
  FillTargets targets;  // of a field by group, the first group's that has it
  int64_t slot_stride;  // in items, from one group's `slot_mapping` to the next
  const TablePlace* tables;
  int64_t groups;  // cache groups
  int64_t state_groups = 0, state_stride = 0;

  TableView table(int64_t group) const {
    const TablePlace& place = tables[group];
    return {place.ids, place.row_stride, 1, place.width, place.block_size};
  }

  // A row whose prefix is `Records::kLost` keeps its tokens, but has no keys and writes nothing.
  void derive(Lengths lengths) const {
    Lengths kept = lengths;
    for (size_t row = 0; row < lengths.input.size(); ++row) {
      if (lengths.prefix[row] != Records::kLost) continue;
      kept.input[row] = kept.prefix[row] = lengths.prefix[row] = 0;
    }
    lengths.measure();
    kept.measure();
    fill_from_prefixes(kept, targets);
    fill_positions(lengths, targets);
    int64_t* const slots = targets.of<Field::slot_mapping>();
    for (int64_t group = 0; group < groups; ++group) {
      fill_table_slots(lengths, table(group), slots + group * slot_stride);
    }
    for (int64_t group = 0; group < state_groups; ++group) {
      fill_table_state(kept, table(groups + group),
                       targets.of<Field::state_source>() + group * state_stride,
                       targets.of<Field::state_target>() + group * state_stride);
    }
    for (int64_t row = 0, token = 0; row < lengths.totals.rows; token += lengths.input[row++]) {
      if (kept.input[row] == lengths.input[row]) continue;
      targets.of<Field::sequence_lengths_plus_1>()[row] = 0;
      std::fill_n(targets.of<Field::position_ids>() + token, lengths.input[row], 0);
      for (int64_t group = 0; group < groups; ++group) {
        std::fill_n(slots + group * slot_stride + token, lengths.input[row], -1);
      }
    }
  }
};

// `faults` is groups × `max_rows`, or null.
inline void run_resolve(const RowsJob& job, const Records& records, const DerivedFields& fields,
                        const int32_t* faults, int64_t max_rows) {
  Lengths lengths{Ints(job.input, job.input + job.rows), Ints(job.rows)};
  for (int64_t row = 0; row < job.rows; ++row) {
    auto [prefix, fault] = find_prefix(job, row);
    const int64_t groups = fields.groups + fields.state_groups;
    for (int64_t group = 0; faults && fault == 0 && group < groups; ++group) {
      const auto found = static_cast<Fault>(faults[group * max_rows + row]);
      if (found != Fault::None) fault = fault_in(found, group);
    }
    const int64_t request = job.requests[row];
    if (prefix != Records::kLost || fault != 0) records.lengths[request] = 0;
    if (fault != 0) records.refuse_row(request, row, fault);
    const bool lives = records.lengths[request] != Records::kLost;
    lengths.prefix[row] = lives ? prefix : job.input[row] > 0 ? Records::kLost : 0;
    if (lives) records.lengths[request] = prefix + job.input[row];
    if (!lives) fields.targets.of<Field::request_indices>()[row] = records.max_requests;
  }
  fields.derive(std::move(lengths));
  int32_t* const sums = fields.targets.of<Field::cu_kv_seqlens>();
  std::fill(sums + job.rows + 1, sums + max_rows + 1, sums[job.rows]);
}

// The rows of a step that has run, and how many of each one's tokens don't count.
struct Rejection {
  Records records;
  int64_t rows;
  const int64_t* requests;
  const int32_t *input, *kv;
  std::vector<int64_t> counts;

  // What the row has cached, or `Records::kLost` if it is padding, empty or refused.
  int32_t kept(int64_t row) const {
    if (input[row] == 0 || kv[row] == 0) return Records::kLost;
    if (counts[row] >= 0 && counts[row] <= input[row]) {
      return kv[row] - static_cast<int32_t>(counts[row]);
    }
    records.refuse_row(requests[row], row, fault_in(Fault::Count));
    return Records::kLost;
  }
};

inline void run_reject(const Rejection& step) {
  for (int64_t row = 0; row < step.rows; ++row) {
    const int32_t kept = step.kept(row);
    if (kept == Records::kLost || !step.records.is_request(step.requests[row])) continue;
    int32_t& record = step.records.lengths[step.requests[row]];
    if (record != Records::kLost) record = kept;
  }
}

inline void run_next_decode(const Rejection& step, const DerivedFields& fields,
                            int64_t max_seq_len) {
  Lengths lengths{Ints(step.rows, 1), Ints(step.rows)};
  for (int64_t row = 0; row < step.rows; ++row) {
    int32_t& prefix = lengths.prefix[row] = step.kept(row);
    if (prefix >= max_seq_len) prefix = Records::kLost;
    for (int64_t group = 0; prefix != Records::kLost && group < fields.groups; ++group) {
      const TableView table = fields.table(group);
      if (table.at(row, prefix / table.block_size) > 0) continue;
      step.records.refuse_row(step.requests[row], row, fault_in(Fault::MissingBlock, group));
      prefix = Records::kLost;
    }
  }
  fields.derive(lengths);
  lengths.totals = {step.rows, step.rows, 0, 1, 0};
  fill_from_inputs(lengths, fields.targets);
  for (int64_t row = 0; row < step.rows; ++row) {
    if (lengths.prefix[row] < 0) fields.targets.of<Field::batch_id_per_token>()[row] = -1;
  }
}

}  // namespace attn_inputs
