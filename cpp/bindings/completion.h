// Checks a container that isn't a builder's, and adds what attention reads and the host can derive.
// It runs on every step or layer. `container/door.py` adds what only the device can derive.
#pragma once

#include "groups.h"
#include "readings.h"

namespace attn_inputs::bindings {

class Completion {
 public:
  // Attention over a cache (`cached`) reads `kv_lengths`, and attention with none (`packed`) reads
  // `cu_kv_seqlens` too.
  Completion(py::handle given, bool cached, bool packed)
      : copy(has_stacked_table(container_of(given).fields)
                 ? switched(given, container_of(given).group)
                 : sibling_of(given)),
        inputs_(container_of(copy)),
        given_(inputs_),
        packed_(packed),
        is_rtp_decode_(given_.is_rtp_decode(inputs_.fields.is_prefill)),
        lengths_(host_lengths(inputs_, cached)) {
    if (is_rtp_decode_) {  // these mean something else there
      for (const Field field : {Field::input_lengths, Field::cu_seqlens, Field::cu_kv_seqlens}) {
        inputs_.set_tensor(field, Side::Host, py::none());
        inputs_.set_tensor(field, Side::Device, py::none());
      }
      for (const auto& scalar : Fields::scalars()) inputs_.fields.*scalar.member = 0;
    }
    if (lengths_) complete_from(*lengths_);
  }

  bool is_rtp_decode() const { return is_rtp_decode_; }
  bool has_lengths() const { return lengths_.has_value(); }

  // Kernels index by the scalars.
  void check_sizes() const {
    const int64_t rows = inputs_.fields.batch_size;
    for (const Field field : read_by_attention()) {
      const py::object tensor = inputs_.tensor(field, Side::Device);
      const int64_t needed = extent(info(field).shape, rows, 0);
      if (tensor.is_none() || length_of(tensor, field) == needed) continue;
      refuse(info(field).name.device, " has length ", length_of(tensor, field),
             ", but batch_size=", rows, " needs ", needed);
    }
  }

  // Checks a group's table against its cache, and its slots or else derives them. False if they are
  // needed and the host can't derive them.
  bool add_group(int group, int64_t pages, int32_t page_size, bool is_written) {
    const py::object held = group == inputs_.group ? copy : switched(copy, group);
    Container& inputs = container_of(held);
    check_table(inputs, pages, page_size);
    if (!is_written) return true;
    if (!either_side(inputs, Field::slot_mapping).is_none()) {
      return check_slots(inputs, pages * page_size), true;
    }
    const py::object table = inputs.tensor(kTable, Side::Host);
    if (!lengths_ || table.is_none()) return false;
    set_slots(group, Side::Host, derived_slots(table, page_size));
    return true;
  }

  void set_slots(int group, Side side, py::object slots) {
    std::vector<py::object>& list = inputs_.fields.slot_mapping_by_group.on(side);
    list.resize(std::max<size_t>(list.size(), group + 1), py::none());
    list[group] = std::move(slots);
    if (group == inputs_.group) inputs_.fields.slot_mapping.on(side) = py::object();
  }

  const py::object copy;  // of the container, which stays as it was

 private:
  static constexpr Field kTable = Field::kv_cache_kernel_block_id;

  std::vector<Field> read_by_attention() const {
    std::vector<Field> fields{Field::cu_seqlens, Field::kv_lengths, Field::cu_kv_seqlens};
    if (!packed_) fields.pop_back();
    return fields;
  }

  void complete_from(const Lengths& lengths) {
    Fields& fields = inputs_.fields;
    const Totals& totals = lengths.totals;
    // An engine's buffers may run on in empty rows.
    if (lengths.used_rows() <= fields.batch_size && fields.batch_size <= totals.rows) {
      fields.batch_size = totals.rows;
    }
    const bool is_padded = fields.is_s_padded || fields.is_cuda_graph;
    struct Scalar {
      const char* name;
      int64_t &given, derived;
      bool may_be_larger;
    };
    int64_t unread = 0;
    const Scalar scalars[] = {
        {"batch_size", fields.batch_size, totals.rows, is_padded},
        {"total_tokens", fields.total_tokens, totals.tokens, is_padded},
        {"context_total_kv_length", packed_ ? fields.context_total_kv_length : unread,
         totals.kv_tokens, is_padded},
        {"max_seqlen", fields.max_seqlen, totals.max_input, true},
        {"max_kv_seqlen", fields.max_kv_seqlen, totals.max_kv, true},
    };
    for (const Scalar& scalar : scalars) {
      if (scalar.given == 0) scalar.given = scalar.derived;
    }
    check_sizes();
    const DerivedRows derived(lengths);
    for (const Field field : read_by_attention()) add_or_compare(field, derived);
    for (const auto& [name, given, value, may_be_larger] : scalars) {
      if (given < value || (given > value && !may_be_larger)) disagree(name, given, value);
    }
  }

  void add_or_compare(Field field, const DerivedRows& derived) {
    const char* const name = info(field).name.host;
    const auto* const values = static_cast<const int32_t*>(derived.of(field));
    const int64_t count = extent(info(field).shape, lengths_->totals.rows, 0);
    if (!given_.has(field)) {
      return inputs_.set_tensor(field, Side::Host, host_tensor(Ints(values, values + count)));
    }
    const Ints given = given_.integers(field);
    if (given.size() != static_cast<size_t>(count)) {
      disagree(text("the length of ", name), given.size(), count);
    }
    const auto [found, expected] = std::mismatch(given.begin(), given.end(), values);
    if (found != given.end()) disagree(text(name, "[", expected - values, "]"), *found, *expected);
  }

  [[noreturn]] static void disagree(const std::string& name, int64_t found, int64_t expected) {
    refuse(name, " is ", found, ", but the rows' lengths make it ", expected);
  }

  void check_table(Container& inputs, int64_t pages, int32_t page_size) const {
    const char* const name = info(kTable).name.host;
    const py::object table = either_side(inputs, kTable);
    if (table.is_none()) refuse("the inputs lack ", name, ", which attention over a cache reads");
    const dl::Tensor form = describe(table, name);
    if (form.rank != 2) refuse(name, " must be 2-D, not ", form.rank, "-D");
    const int64_t rows = inputs.fields.batch_size, width = form.shape[1];
    if (form.shape[0] < rows) {
      refuse(name, " has length ", form.shape[0], ", but batch_size=", rows, " needs ", rows);
    }
    const int64_t room = std::min(std::min(width, kMaxInt32) * page_size, kMaxInt32);
    if (lengths_ && lengths_->totals.max_kv > room) {
      refuse("a row has ", lengths_->totals.max_kv, " keys, but ", name, " has room for ", width,
             " blocks of ", page_size);
    }
    if (inputs.fields.max_kv_seqlen == 0) inputs.fields.max_kv_seqlen = room;
    cut(inputs, kTable, rows);
    check_below(inputs, kTable, pages, "kernel blocks");
  }

  static void check_slots(Container& inputs, int64_t limit) {
    constexpr Field kSlots = Field::slot_mapping;
    check_below(inputs, kSlots, limit, "slots");
    const int64_t tokens = inputs.fields.total_tokens;
    const int64_t length = length_of(either_side(inputs, kSlots), kSlots);
    const py::object known = GivenFields(inputs).get(kSlots);
    const bool writes_on = !known.is_none() && length_of(known, kSlots) > tokens &&
                           known[py::slice(tokens, {}, {})].attr("max")().cast<int64_t>() >= 0;
    if (length < tokens || writes_on) {
      refuse("slot_mapping has length ", length, ", but total_tokens=", tokens, " needs ", tokens);
    }
    cut(inputs, kSlots, tokens);
  }

  py::object derived_slots(py::handle table, int32_t page_size) const {
    std::vector<int64_t> slots(inputs_.fields.total_tokens, -1);  // with any padding
    fill_table_slots(*lengths_, host_table(*lengths_, table, page_size), slots.data());
    auto slot = slots.begin();
    for (int64_t row = 0; !inputs_.fields.is_s_padded && row < lengths_->totals.rows; ++row) {
      const auto first = std::exchange(slot, slot + lengths_->input[row]);
      if (std::find(first, slot, -1) == slot) continue;
      refuse("row ", row, " has no block in ", info(kTable).name.host, " for its new tokens");
    }
    return host_tensor(std::move(slots));
  }

  // The one that kernels will read.
  static py::object either_side(Container& inputs, Field field) {
    py::object twin = inputs.tensor(field, Side::Device);
    return twin.is_none() ? GivenFields(inputs).get(field) : twin;
  }

  // An engine may hand over a whole buffer, of which the step is the start.
  static void cut(Container& inputs, Field field, int64_t length) {
    for (const Side side : {Side::Host, Side::Device}) {
      const py::object tensor = GivenFields(inputs).get(field, side);
      if (tensor.is_none() || length_of(tensor, field) <= length) continue;
      inputs.set_tensor(field, side, py::object(tensor[py::slice(0, length, 1)]));
    }
  }

  static int64_t length_of(py::handle tensor, Field field) {
    const dl::Tensor form = describe(tensor, info(field).name.host);
    return form.rank > 0 ? form.shape[0] : 0;
  }

  Container& inputs_;
  const GivenFields given_;
  const bool packed_, is_rtp_decode_;
  const std::optional<Lengths> lengths_;
};

inline void bind_completion(py::module_& module) {
  py::class_<Completion>(module, "Completion")
      .def(py::init<py::handle, bool, bool>(), "given"_a, "cached"_a, "packed"_a)
      .def_readonly("inputs", &Completion::copy)
      .def_property_readonly("is_rtp_decode", &Completion::is_rtp_decode)
      .def_property_readonly("has_lengths", &Completion::has_lengths)
      .def("check_sizes", &Completion::check_sizes)
      .def("add_group", &Completion::add_group, "group"_a, "pages"_a, "page_size"_a, "is_written"_a)
      .def(
          "set_device_slots",
          [](Completion& completion, uint16_t group, py::object slots) {
            completion.set_slots(group, Side::Device, std::move(slots));
          },
          "group"_a, "slots"_a);
  module.def(
      "check_below",
      [](py::handle inputs, int field, int64_t limit, const char* unit) {
        if (field < 0 || field >= kFieldCount) refuse("there is no field ", field);
        check_below(container_of(inputs), static_cast<Field>(field), limit, unit);
      },
      "inputs"_a, "field"_a, "limit"_a, "unit"_a);
}

}  // namespace attn_inputs::bindings
