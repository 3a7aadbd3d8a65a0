// The host's formulas, for hand-filled lengths and for steps on the CPU that the host can't see.
#pragma once

#include "../core/cpu_lengths.h"
#include "readings.h"

namespace attn_inputs::bindings {

// Every field that follows from the lengths alone, by name.
inline py::dict derive(const Lengths& lengths, bool by_token) {
  py::dict arrays;
  FillTargets targets;
  for (int index = 0; index < kFieldCount; ++index) {
    const FieldInfo& field = kFields[index];
    const bool flat = field.shape == Shape::Rows || field.shape == Shape::Bounds ||
                      (field.shape == Shape::Tokens && by_token);
    if (!flat || field.by_group() || static_cast<Field>(index) == Field::request_indices) continue;
    py::array values(field.item_bytes == 8 ? py::dtype::of<int64_t>() : py::dtype::of<int32_t>(),
                     std::vector{extent(field.shape, lengths.totals.rows, lengths.totals.tokens)});
    targets.start[index] = values.mutable_data();
    arrays[field.name.host] = std::move(values);
  }
  fill_from_inputs(lengths, targets);
  fill_from_prefixes(lengths, targets);
  fill_positions(lengths, targets);
  return arrays;
}

inline py::array_t<int64_t> derive_slots(const Lengths& lengths, py::handle table,
                                         int32_t block_size) {
  py::array_t<int64_t> slots(lengths.totals.tokens);
  fill_table_slots(lengths, host_table(lengths, table, block_size), slots.mutable_data());
  return slots;
}

inline py::dict derive_state(const Lengths& lengths, py::handle table, int32_t block_size) {
  py::array_t<int32_t> sources(lengths.totals.rows), targets(lengths.totals.rows);
  fill_table_state(lengths, host_table(lengths, table, block_size), sources.mutable_data(),
                   targets.mutable_data());
  return py::dict("state_source"_a = sources, "state_target"_a = targets);
}

// `container/advance.py` has checked these tensors, and made them contiguous.
template <class Item>
Item* items_of(py::handle tensor) {
  return reinterpret_cast<Item*>(describe(tensor, "an argument").data);
}

inline Rejection read_rejection(py::handle records, py::handle reports, py::handle requests,
                                py::handle input, py::handle kv, py::handle counts) {
  const int64_t rows = describe(kv, "kv_lengths").items();
  Rejection step{{items_of<int32_t>(records), items_of<int64_t>(reports),
                  describe(records, "records").items() - 1},
                 rows,
                 items_of<int64_t>(requests),
                 items_of<int32_t>(input),
                 items_of<int32_t>(kv),
                 std::vector<int64_t>(rows)};
  if (!counts.is_none()) std::copy_n(items_of<int64_t>(counts), rows, step.counts.data());
  return step;
}

inline void bind_formulas(py::module_& module) {
  const auto total = [](auto member) {
    return [=](const Lengths& of) { return of.totals.*member; };
  };
  py::class_<Lengths>(module, "Lengths")
      .def_property_readonly("batch_size", total(&Totals::rows))
      .def_property_readonly("total_tokens", total(&Totals::tokens))
      .def_property_readonly("context_total_kv_length", total(&Totals::kv_tokens))
      .def_property_readonly("max_seqlen", total(&Totals::max_input))
      .def_property_readonly("max_kv_seqlen", total(&Totals::max_kv))
      .def_property_readonly("used_rows", &Lengths::used_rows)
      .def("derive", &derive, "by_token"_a = false)
      .def("slots", &derive_slots, "table"_a, "block_size"_a)
      .def("state", &derive_state, "table"_a, "block_size"_a);

  module.def("extremes", &extremes, "tensor"_a);
  module.def("reject", [](py::handle records, py::handle reports, py::handle requests,
                          py::handle input, py::handle kv, py::handle counts) {
    run_reject(read_rejection(records, reports, requests, input, kv, counts));
  });
  module.def("next_decode",
             [](py::handle records, py::handle reports, py::handle requests, py::handle input,
                py::handle kv, py::handle counts, py::handle tables, int64_t groups,
                int64_t max_seq_len, int64_t slot_stride, const py::kwargs& outputs) {
               DerivedFields fields{{}, slot_stride, items_of<TablePlace>(tables), groups};
               for (int index = 0; index < kFieldCount; ++index) {
                 const char* const name = kFields[index].name.host;
                 if (outputs.contains(name))
                   fields.targets.start[index] = items_of<char>(outputs[name]);
               }
               run_next_decode(read_rejection(records, reports, requests, input, kv, counts),
                               fields, max_seq_len);
             });
}

}  // namespace attn_inputs::bindings
