// The struct with `at::Tensor`s, for engines that link libtorch. With this header included, a
// pybind11 function takes and returns it as Python's `PyAttentionInputs`. Tensors are shared.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>

#include "attention_inputs.h"

namespace attn_inputs::aten {

using HostDeviceTensor = attn_inputs::HostDeviceTensor<at::Tensor>;
using PyAttentionInputs = attn_inputs::PyAttentionInputs<at::Tensor, pybind11::object>;

// Calls `visit(Python name, member, is a device side)` on every member of `inputs`.
template <class Visit>
void for_each_member(PyAttentionInputs& inputs, Visit visit) {
  for (int index = 0; index < kFieldCount; ++index) {
    const auto field = static_cast<Field>(index);
    for (const Side side : {Side::Host, Side::Device}) {
      visit(info(field).name.on(side), inputs.pair(field).on(side), side == Side::Device);
      if (!info(field).by_group()) continue;
      visit(info(field).list_name.on(side), inputs.list(field).on(side), side == Side::Device);
    }
  }
  const auto each = [&](const auto& members) {
    for (const auto& one : members) visit(one.name, inputs.*one.member, false);
  };
  each(PyAttentionInputs::scalars());
  each(PyAttentionInputs::flags());
  each(PyAttentionInputs::carried());
}

// The two extensions meet only in Python's attributes, so their compilers needn't match.
inline pybind11::object python_type() {
  return pybind11::module_::import("attn_inputs").attr("PyAttentionInputs");
}

// Checks each tensor as an assignment in Python does. The device is that of the device sides.
inline pybind11::object to_python(PyAttentionInputs inputs) {
  pybind11::dict fields;
  const auto note_device = [&](const at::Tensor& tensor) {
    if (tensor.defined() && !fields.contains("device")) fields["device"] = tensor.device().str();
  };
  for_each_member(inputs, [&](const char* name, auto& member, bool on_device) {
    using Member = std::decay_t<decltype(member)>;
    if constexpr (std::is_same_v<Member, at::Tensor>) {
      if (!member.defined()) return;
      if (on_device) note_device(member);
    } else if constexpr (std::is_same_v<Member, std::vector<at::Tensor>>) {
      if (on_device) std::for_each(member.begin(), member.end(), note_device);
    } else if constexpr (std::is_same_v<Member, pybind11::object>) {
      if (!member) return;
    }
    fields[name] = member;
  });
  return python_type()(**fields);
}

// Reads every field, host sides included, so call it outside a graph capture. Host sides that only
// the device knows stay undefined.
inline PyAttentionInputs from_python(pybind11::handle object) {
  const auto needs_exact_prefix = [](const char* name) {
    return std::any_of(std::begin(kFields), std::end(kFields), [&](const FieldInfo& field) {
      return field.needs_prefix && (name == field.name.host || name == field.list_name.host);
    });
  };
  const bool bounds = object.attr("lengths_are_bounds").cast<bool>();
  PyAttentionInputs inputs;
  for_each_member(inputs, [&](const char* name, auto& member, bool) {
    if (bounds && needs_exact_prefix(name)) return;
    const pybind11::object value = object.attr(name);
    using Member = std::decay_t<decltype(member)>;
    if constexpr (std::is_same_v<Member, std::vector<at::Tensor>>) {
      for (const pybind11::handle entry : value) {
        member.push_back(entry.is_none() ? at::Tensor() : entry.cast<at::Tensor>());
      }
    } else if (!value.is_none()) {
      member = value.cast<Member>();
    }
  });
  return inputs;
}

}  // namespace attn_inputs::aten

namespace pybind11::detail {

template <>
struct type_caster<attn_inputs::aten::PyAttentionInputs> {
  PYBIND11_TYPE_CASTER(attn_inputs::aten::PyAttentionInputs,
                       const_name("attn_inputs.PyAttentionInputs"));

  bool load(handle source, bool) {
    if (!isinstance(source, attn_inputs::aten::python_type())) return false;
    value = attn_inputs::aten::from_python(source);
    return true;
  }

  static handle cast(attn_inputs::aten::PyAttentionInputs inputs, return_value_policy, handle) {
    return attn_inputs::aten::to_python(std::move(inputs)).release();
  }
};

}  // namespace pybind11::detail
