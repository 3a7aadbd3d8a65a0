// Shallow copies of a container, and `for_group`.
#pragma once

#include "container.h"

namespace attn_inputs::bindings {

inline constexpr int64_t kMaxGroups = 256;  // as in a config

// It shares the plans, and a hand-filled container's `extras` object.
inline py::object sibling_of(py::handle self) {
  Container& inputs = container_of(self);
  if (!inputs.plans) inputs.plans = py::dict();
  py::object made = ContainerObject::make(Py_TYPE(self.ptr()));
  (container_of(made) = inputs).token = py::object();
  return made;
}

// A hand-filled table may be groups × B × width. Gives its groups, or −1 for any other field.
inline int64_t stacked_groups(Fields& fields, Field field, Side side) {
  const py::object& plain = fields.pair(field).on(side);
  if (!info(field).is_table() || !plain || plain.is_none()) return -1;
  const dl::Tensor table = describe(plain, info(field).name.on(side));
  return table.rank == 3 ? table.shape[0] : -1;
}

inline bool has_stacked_table(Fields& fields) {
  for (const Field field : {Field::kv_cache_block_id, Field::kv_cache_kernel_block_id}) {
    for (const Side side : {Side::Host, Side::Device}) {
      if (stacked_groups(fields, field, side) >= 0) return true;
    }
  }
  return false;
}

// Makes a stacked table's groups its list, if that is unset.
inline void unstack(Fields& fields, Field field, Side side) {
  const int64_t count = stacked_groups(fields, field, side);
  if (count > kMaxGroups) {
    refuse(info(field).name.on(side), " has ", count, " groups, above the limit of ", kMaxGroups);
  }
  if (count < 0 || !fields.list(field).on(side).empty()) return;
  const py::object tables = fields.pair(field).on(side).attr("unbind")();
  fields.list(field).on(side) = tables.cast<std::vector<py::object>>();
}

// A sibling whose plain fields show this group's entries. A plain field that was assigned stays
// only for the same group, and only if its list is unset.
inline py::object switched(py::handle self, int64_t group) {
  py::object made = sibling_of(self);
  Container& inputs = container_of(made);
  inputs.check_current("for_group");
  int64_t count = inputs.buffers ? inputs.buffers->columns->groups() : 0;
  for (int index = 0; index < kFieldCount; ++index) {
    const auto field = static_cast<Field>(index);
    if (!info(field).by_group()) continue;
    for (const Side side : {Side::Host, Side::Device}) {
      unstack(inputs.fields, field, side);
      const auto listed = static_cast<int64_t>(inputs.fields.list(field).on(side).size());
      count = std::max(count, listed);
      if (group != inputs.group || listed > 0) inputs.fields.pair(field).on(side) = py::object();
    }
  }
  if (group != inputs.group && (group < 0 || group >= count)) {
    refuse("there is no cache group ", group, ": these inputs have ", count);
  }
  inputs.group = static_cast<int>(group);
  return made;
}

}  // namespace attn_inputs::bindings
