// The container's attributes, made from the field table.
#pragma once

#include <map>
#include <string_view>

#include "inputs.h"
#include "integers.h"

namespace attn_inputs::bindings {

// The parts of the container that are written in Python, in `attn_inputs.container`.
inline py::handle python_part(const char* module, const char* name) {
  static std::map<std::pair<std::string_view, std::string_view>, py::handle> found;  // never freed
  py::handle& part = found[{module, name}];
  if (!part) {
    const std::string path = std::string("attn_inputs.container.") + module;
    part = py::object(py::module_::import(path.c_str()).attr(name)).release();
  }
  return part;
}

using Getter = py::object (*)(Inputs&, int index);
using Setter = void (*)(Inputs&, int index, py::handle value);

// Plain C functions: pybind11's dispatcher would cost more than the read itself. They stand in an
// ordinary `property`, which `torch.compile` traces.
template <Getter get>
PyObject* call_getter(PyObject* index, PyObject* self) {
  try {
    return get(unwrap<Inputs>(self), static_cast<int>(PyLong_AsLong(index))).release().ptr();
  } catch (...) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }
}

template <Setter set>
PyObject* call_setter(PyObject* index, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (count != 2) throw py::type_error("a setter takes the container and a value");
    set(unwrap<Inputs>(arguments[0]), static_cast<int>(PyLong_AsLong(index)), arguments[1]);
    Py_RETURN_NONE;
  } catch (...) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }
}

template <Getter get, Setter set>
void add_property(py::handle type, const char* name, int index, const char* doc) {
  static PyMethodDef getter{"get", call_getter<get>, METH_O, nullptr};
  static PyMethodDef setter{
      "set", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_setter<set>)),
      METH_FASTCALL, nullptr};
  const auto bound = [&](PyMethodDef& function) {
    return py::reinterpret_steal<py::object>(PyCFunction_New(&function, py::int_(index).ptr()));
  };
  const py::handle property(reinterpret_cast<PyObject*>(&PyProperty_Type));
  type.attr(name) = property(bound(getter), bound(setter), py::none(), doc);
}

template <Side side>
py::object get_tensor(Inputs& inputs, int field) {
  return inputs.tensor(static_cast<Field>(field), side);
}
template <Side side>
void set_tensor(Inputs& inputs, int field, py::handle value) {
  inputs.set_tensor(static_cast<Field>(field), side, value);
}

template <Side side>
py::object get_list(Inputs& inputs, int field) {
  return inputs.list(static_cast<Field>(field), side);
}
template <Side side>
void set_list(Inputs& inputs, int field, py::handle values) {
  inputs.set_list(static_cast<Field>(field), side, values);
}

template <class Member>
auto& current(Inputs& inputs, const Member& member) {
  inputs.check_current(member.name);
  return inputs.fields.*member.member;
}

inline py::object get_scalar(Inputs& inputs, int index) {
  return py::int_(current(inputs, Fields::scalars()[index]));
}
inline void set_scalar(Inputs& inputs, int index, py::handle value) {
  const auto scalar = Fields::scalars()[index];
  const int64_t number = read_integer(value, scalar.name);
  if (number < 0 || number > kMaxInt32) {
    refuse(scalar.name, " is ", std::string(py::str(value)), ", outside 0 to ", kMaxInt32);
  }
  current(inputs, scalar) = number;
}

inline py::object get_flag(Inputs& inputs, int index) {
  return py::bool_(current(inputs, Fields::flags()[index]));
}
inline void set_flag(Inputs& inputs, int index, py::handle value) {
  const auto flag = Fields::flags()[index];
  py::detail::make_caster<bool> truth;  // takes numpy's too
  if (!truth.load(value, false)) {
    refuse<py::type_error>(flag.name, " must be True or False, not ", type_name(value));
  }
  const bool is_phase =
      flag.member == &Fields::is_prefill || flag.member == &Fields::is_target_verify;
  if (is_phase && inputs.buffers && current(inputs, flag) != static_cast<bool>(truth)) {
    refuse<py::attribute_error>(flag.name, " can't be changed: the phase is that of the call that ",
                                "made these inputs, and picks their graph");
  }
  current(inputs, flag) = truth;
}

inline py::object get_carried(Inputs& inputs, int index) {
  return or_none(current(inputs, Fields::carried()[index]));
}
inline void set_carried(Inputs& inputs, int index, py::handle value) {
  current(inputs, Fields::carried()[index]) = py::reinterpret_borrow<py::object>(value);
}

template <Side side>
void add_tensor_properties(py::handle type) {
  for (int index = 0; index < kFieldCount; ++index) {
    const FieldInfo& field = kFields[index];
    add_property<get_tensor<side>, set_tensor<side>>(type, field.name.on(side), index, field.doc);
    if (field.by_group()) {
      add_property<get_list<side>, set_list<side>>(type, field.list_name.on(side), index,
                                                   field.doc);
    }
  }
}

template <Getter get, Setter set, class Members>
void add_member_properties(py::handle type, const Members& members) {
  for (size_t index = 0; index < members.size(); ++index) {
    add_property<get, set>(type, members[index].name, static_cast<int>(index), members[index].doc);
  }
}

inline void add_field_properties(py::handle type) {
  add_tensor_properties<Side::Host>(type);
  add_tensor_properties<Side::Device>(type);
  add_member_properties<get_scalar, set_scalar>(type, Fields::scalars());
  add_member_properties<get_flag, set_flag>(type, Fields::flags());
  add_member_properties<get_carried, set_carried>(type, Fields::carried());
}

// Turns the error for a name that the type lacks into one that offers the nearest field.
inline void explain_unknown_name(PyObject* self, PyObject* name) {
  if (!PyErr_ExceptionMatches(PyExc_AttributeError) || !PyUnicode_Check(name)) return;
  if (_PyType_Lookup(Py_TYPE(self), name) != nullptr) return;
  PyErr_Clear();
  try {
    PyErr_SetObject(PyExc_AttributeError, python_part("names", "unknown")(py::handle(name)).ptr());
  } catch (...) {
    py::detail::try_translate_exceptions();
  }
}

inline void suggest_near_names(PyTypeObject& type) {
  type.tp_getattro = [](PyObject* self, PyObject* name) {
    PyObject* const value = PyObject_GenericGetAttr(self, name);
    if (value == nullptr) explain_unknown_name(self, name);
    return value;
  };
  type.tp_setattro = [](PyObject* self, PyObject* name, PyObject* value) {
    const int status = PyObject_GenericSetAttr(self, name, value);
    if (status != 0) explain_unknown_name(self, name);
    return status;
  };
}

}  // namespace attn_inputs::bindings
