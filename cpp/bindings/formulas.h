// The host's formulas, for hand-filled lengths and for steps on the CPU that the host can't see.
#pragma once

#include "../core/cpu_lengths.h"
#include "../core/given_lengths.h"
#include "calls.h"
#include "integers.h"

namespace attn_inputs::bindings {

inline Field field_at(int index) {
  if (index < 0 || index >= kFieldCount) refuse("there is no field ", index);
  return static_cast<Field>(index);
}

// A field's index, and its host tensor.
using Given = std::optional<std::pair<int, py::object>>;

inline Ints row_lengths(const Given& given) {
  const Field field = field_at(given->first);
  Ints values;
  read_integers(given->second, {info(field).name.host, kMaxInt32, "int32's "}, values);
  to_row_lengths(field, values);
  return values;
}

// With no `queries` each row has one token, and with no `keys` none has a prefix.
inline Lengths read_given(const Given& queries, const Given& keys) {
  if (!queries && !keys) refuse("lengths need queries or keys");
  Ints input = queries ? row_lengths(queries) : Ints();
  Ints held = keys ? row_lengths(keys) : Ints(input.size());
  if (!queries) input.assign(held.size(), 1);
  const Field of_keys = keys ? field_at(keys->first) : Field::prefix_lengths;
  return given_lengths(std::move(input), std::move(held),
                       of_keys == Field::kv_lengths || of_keys == Field::cu_kv_seqlens);
}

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

inline TableView host_table(const Lengths& lengths, py::handle table, int32_t block_size) {
  const dl::Tensor ids = describe(table, "a block table");
  if (!ids.device.is_cpu() || ids.rank != 2 || !(ids.dtype == dl::Dtype{dl::kInt, 32, 1}) ||
      ids.shape[0] < lengths.totals.rows || block_size < 1) {
    refuse("slots need an int32 table on the host, with a row for each of the ",
           lengths.totals.rows);
  }
  const auto* const first = reinterpret_cast<const int32_t*>(ids.data);
  return {first, ids.strides[0], ids.strides[1], ids.shape[1], block_size};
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

// The lowest and the highest of 0 and a host tensor's values, without numpy's 3 µs a call.
inline std::pair<int64_t, int64_t> extremes(py::handle tensor) {
  const auto array = as_integer_array(tensor, {"a field"});
  if (!array || array->rank < 1 || array->rank > 2 || !array->is_signed || array->item_bytes < 4) {
    refuse<py::type_error>("expected a host tensor of int32 or int64, 1-D or 2-D");
  }
  int64_t lowest = 0, highest = 0;
  const int64_t rows = array->rank == 1 ? 1 : array->shape[0] * (array->shape[1] > 0);
  for (int64_t index = 0; index < rows; ++index) {
    const IntegerArray row = array->rank == 1 ? *array : array->row(index);
    const int64_t count = row.shape[0], stride = row.byte_strides[0];
    if (row.item_bytes == 4 && stride == 4) {
      const Range range = range_of(reinterpret_cast<const int32_t*>(row.data), count);
      lowest = std::min(lowest, range.lowest), highest = std::max(highest, range.highest);
      continue;
    }
    for (int64_t i = 0; i < count; ++i) {
      const char* const item = row.data + i * stride;
      const int64_t value = row.item_bytes == 4 ? load<int32_t>(item) : load<int64_t>(item);
      lowest = std::min(lowest, value), highest = std::max(highest, value);
    }
  }
  return {lowest, highest};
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
      .def(py::init(&read_given), "queries"_a, "keys"_a)
      .def_property_readonly("batch_size", total(&Totals::rows))
      .def_property_readonly("total_tokens", total(&Totals::tokens))
      .def_property_readonly("context_total_kv_length", total(&Totals::kv_tokens))
      .def_property_readonly("max_seqlen", total(&Totals::max_input))
      .def_property_readonly("max_kv_seqlen", total(&Totals::max_kv))
      .def_property_readonly("used_rows",
                             [](const Lengths& lengths) {
                               const auto last =
                                   std::find_if(lengths.input.rbegin(), lengths.input.rend(),
                                                [](int32_t n) { return n > 0; });
                               return lengths.input.rend() - last;
                             })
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
