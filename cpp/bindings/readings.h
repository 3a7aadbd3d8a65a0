// Each row's new and cached tokens, from whichever host fields give them. Nothing else derives
// these: `Attention`, `copy_from`, `upload`, `validate` and `show` all ask here.
#pragma once

#include "../core/given_lengths.h"
#include "container.h"
#include "integers.h"

namespace attn_inputs::bindings {

// The fields to take lengths from. No `queries` means one token a row, and no `keys` no prefix.
struct Reading {
  std::optional<Field> queries, keys;
};

// In order of trust: what kernels read comes first.
inline constexpr Field kQueryFields[] = {Field::cu_seqlens, Field::input_lengths};
inline constexpr Field kKeyFields[] = {Field::kv_lengths, Field::cu_kv_seqlens,
                                       Field::prefix_lengths, Field::sequence_lengths};

// The fields of a container, or the host tensors that `validate` has gathered by name.
class GivenFields {
 public:
  explicit GivenFields(Container& inputs) : inputs_(&inputs) {}
  explicit GivenFields(const py::dict& on_host) : on_host_(on_host) {}

  // None if it is unset, or a host side that only the device could give.
  py::object get(Field field, Side side = Side::Host) const {
    if (!inputs_) {
      return or_none(borrow(PyDict_GetItemString(on_host_.ptr(), info(field).name.on(side))));
    }
    const bool is_unknown =
        side == Side::Host && info(field).needs_prefix && inputs_->lengths_are_bounds();
    return is_unknown ? py::none() : inputs_->tensor(field, side);
  }

  // An empty tensor is RTP-LLM's way to leave a field out.
  bool has(Field field, Side side = Side::Host) const {
    const py::object tensor = get(field, side);
    return !tensor.is_none() && describe(tensor, info(field).name.on(side)).items() > 0;
  }
  bool has_either(Field field) const { return has(field) || has(field, Side::Device); }

  // RTP-LLM's decode form: prompt lengths in `input_lengths`, no prefix, and zeros for sums.
  bool is_rtp_decode(bool is_prefill) const {
    if (is_prefill || has_either(Field::prefix_lengths)) return false;
    if (!has_either(Field::sequence_lengths)) return false;
    const py::object sums = get(Field::cu_seqlens);
    return sums.is_none() || extremes(sums) == std::pair<int64_t, int64_t>{0, 0};
  }

  // The ways that the host fields give the lengths, the most trusted first.
  std::vector<Reading> readings(bool is_prefill, size_t most) const {
    std::vector<Reading> found;
    if (is_rtp_decode(is_prefill)) {
      if (has(Field::sequence_lengths)) found.push_back({std::nullopt, Field::sequence_lengths});
      return found;
    }
    for (const Field queries : kQueryFields) {
      if (found.size() == most || !has(queries)) continue;
      const size_t before = found.size();
      for (const Field keys : kKeyFields) {
        if (found.size() < most && has(keys)) found.push_back({queries, keys});
      }
      if (found.size() == before) found.push_back({queries, std::nullopt});
    }
    return found;
  }

  Lengths lengths(const Reading& reading) const {
    Ints input = reading.queries ? row_lengths(*reading.queries) : Ints();
    Ints keys = reading.keys ? row_lengths(*reading.keys) : Ints(input.size());
    if (!reading.queries) input.assign(keys.size(), 1);
    const bool with_new = reading.keys == Field::kv_lengths || reading.keys == Field::cu_kv_seqlens;
    return given_lengths(std::move(input), std::move(keys), with_new);
  }

  // Whether a field that no reading takes may hold a prefix, which must then not be taken for 0.
  bool hints_at_prefix() const {
    const auto on_device = [&](Field keys) { return has(keys, Side::Device); };
    return has_either(Field::sequence_lengths_plus_1) ||
           std::any_of(std::begin(kKeyFields), std::end(kKeyFields), on_device);
  }

  Ints integers(Field field) const {
    Ints values;
    read_integers(get(field), {info(field).name.host, kMaxInt32, "int32's "}, values);
    return values;
  }

 private:
  Ints row_lengths(Field field) const {
    Ints values = integers(field);
    to_row_lengths(field, values);
    return values;
  }

  Container* inputs_ = nullptr;
  py::object on_host_;
};

// Empty if the host lacks them. With a cache, a prefix is stated and never taken for 0.
inline std::optional<Lengths> host_lengths(Container& inputs, bool cached) {
  const GivenFields given(inputs);
  const std::vector<Reading> best = given.readings(inputs.fields.is_prefill, 1);
  if (best.empty() || (!best[0].keys && (cached || given.hints_at_prefix()))) return std::nullopt;
  return given.lengths(best[0]);
}

// The rows and their tokens alone, which the host may know without the prefixes.
inline std::optional<Lengths> query_lengths(Container& inputs) {
  const GivenFields given(inputs);
  std::vector<Reading> best = given.readings(inputs.fields.is_prefill, 1);
  if (best.empty()) return std::nullopt;
  if (best[0].queries) best[0].keys.reset();
  return given.lengths(best[0]);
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

// Refuses ids or slots on the host that lie past a cache's end.
inline void check_below(Container& inputs, Field field, int64_t limit, const char* unit) {
  const py::object values = GivenFields(inputs).get(field);
  if (values.is_none()) return;
  if (const int64_t largest = extremes(values).second; largest >= limit) {
    refuse(info(field).name.host, " holds ", largest, ", but the cache has ", limit, " ", unit);
  }
}

inline void bind_readings(py::module_& module) {
  py::class_<Reading>(module, "Reading")
      .def_property_readonly("has_queries", [](const Reading& of) { return bool(of.queries); })
      .def_property_readonly("has_keys", [](const Reading& of) { return bool(of.keys); })
      .def(
          "lengths",
          [](const Reading& of, const py::dict& fields) { return GivenFields(fields).lengths(of); },
          "fields"_a);
  module.def(
      "readings",
      [](const py::dict& fields, bool is_prefill) {
        return GivenFields(fields).readings(is_prefill, SIZE_MAX);
      },
      "fields"_a, "is_prefill"_a);
  module.def(
      "host_lengths", [](py::handle inputs) { return host_lengths(container_of(inputs), false); },
      "inputs"_a);
  module.def(
      "query_lengths", [](py::handle inputs) { return query_lengths(container_of(inputs)); },
      "inputs"_a);
}

}  // namespace attn_inputs::bindings
