// The base classes of `PyAttentionInputs` and of a step's `extras`. They are made by hand, since a
// pybind11 instance costs a tenth of a step.
#pragma once

#include "groups.h"
#include "properties.h"

namespace attn_inputs::bindings {

template <class Function>
PyType_Slot slot(int id, Function function) {
  return {id, reinterpret_cast<void*>(+function)};
}

inline PyTypeObject* add_type(py::module_& module, const char* name, int size,
                              std::vector<PyType_Slot> slots) {
  slots.push_back({0, nullptr});
  PyType_Spec spec{name, size, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                   slots.data()};
  py::object type = checked(PyType_FromSpec(&spec));
  module.attr(type.attr("__name__")) = type;
  return reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

template <class Destroy>
void deallocate(PyObject* self, Destroy destroy) {
  PyTypeObject* const type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  destroy();
  type->tp_free(self);
  Py_DECREF(type);
}

// `inputs.extras` of a step. `container/extras.py` subclasses it, with two properties a name.
struct ExtrasObject {
  PyObject ob_base;
  PyObject* inputs;

  static inline PyTypeObject* type = nullptr;
  static ExtrasObject& of(py::handle object) {
    if (!PyObject_TypeCheck(object.ptr(), type)) throw py::type_error("expected a step's extras");
    return *reinterpret_cast<ExtrasObject*>(object.ptr());
  }
};

template <Side side>
py::object get_extra(py::handle name, Arguments arguments) {
  Container& inputs = container_of(ExtrasObject::of(arguments[0]).inputs);
  Column* const column = inputs.buffers->find_extra(name);
  if (column == nullptr) throw py::attribute_error(py::str(name));
  return inputs.extra(*column, side);
}

template <Side side>
py::object set_extra(py::handle name, Arguments arguments) {
  if (get_extra<side>(name, arguments).ptr() == arguments[1]) return py::none();  // as after `+=`
  refuse<py::attribute_error>("extras.", std::string(py::str(name)), " can't be rebound: it is a ",
                              "view of a fixed buffer. Pass extras= to the builder's call");
}

inline void bind_extras(py::module_& module) {
  const auto inputs_of = [](PyObject* self) -> PyObject*& { return ExtrasObject::of(self).inputs; };
  static constexpr PyObject*& (*inputs)(PyObject*) = inputs_of;
  ExtrasObject::type = add_type(
      module, "attn_inputs._native.StepExtras", sizeof(ExtrasObject),
      {slot(Py_tp_new,
            [](PyTypeObject*, PyObject*, PyObject*) -> PyObject* {
              return PyErr_Format(PyExc_TypeError, "a step's extras come from inputs.extras");
            }),
       slot(Py_tp_dealloc,
            [](PyObject* self) { deallocate(self, [&] { Py_XDECREF(inputs(self)); }); }),
       slot(Py_tp_traverse, [](PyObject* self, visitproc visit, void* arg) {
         Py_VISIT(Py_TYPE(self));
         Py_VISIT(inputs(self));
         return 0;
       })});
  module.def(
      "extra_properties",
      [](const py::str& name) {
        return py::make_tuple(
            make_property<get_extra<Side::Host>, set_extra<Side::Host>>(name, "On the host"),
            make_property<get_extra<Side::Device>, set_extra<Side::Device>>(name, "On the device"));
      },
      "name"_a);
}

// What is not a field, and is read as fields are.
enum class Member {
  Device,
  Config,
  Group,
  Kind,
  Extras,
  Token,
  Buffers,
  Plans,
  Sent,
  IsWhole,
  IsDerived
};

inline py::object get_member(py::handle index, Arguments arguments) {
  static const auto kinds = py::make_tuple("hand_filled", "built", "captured").release();
  Container& inputs = container_of(arguments[0]);
  switch (static_cast<Member>(PyLong_AsLong(index.ptr()))) {
    case Member::Device:
      return or_none(inputs.device);
    case Member::Config:
      return or_none(inputs.config);
    case Member::Group:
      return py::int_(inputs.group);
    case Member::Kind:
      return borrow(PyTuple_GET_ITEM(kinds.ptr(), static_cast<int>(inputs.kind)));
    case Member::Extras: {
      if (!inputs.buffers) return or_none(inputs.extras);
      inputs.check_current("extras");
      auto* const type = reinterpret_cast<PyTypeObject*>(inputs.buffers->extras_type.ptr());
      py::object extras = checked(type->tp_alloc(type, 0));
      ExtrasObject::of(extras).inputs = Py_NewRef(arguments[0]);
      return extras;
    }
    case Member::Token:
      if (!inputs.token) inputs.token = call(ContainerObject::make_token, arguments[0]);
      return inputs.token;
    case Member::Buffers:
      return or_none(inputs.owner);
    case Member::Plans:
      if (!inputs.plans) inputs.plans = py::dict();
      return inputs.plans;
    case Member::Sent:
      return or_none(inputs.sent);
    case Member::IsWhole: {
      const bool loaded = inputs.buffers && inputs.buffers->columns->has_attention_columns();
      const bool whole =
          inputs.buffers && (loaded ? inputs.for_attention : !inputs.buffers->edited);
      return py::bool_(whole || inputs.derived);
    }
    default:
      return py::bool_(inputs.derived);
  }
}

inline py::object set_member(py::handle index, Arguments arguments) {
  Container& inputs = container_of(arguments[0]);
  if (static_cast<Member>(PyLong_AsLong(index.ptr())) != Member::Sent) {
    throw py::attribute_error("device, config, group, kind and extras are read-only");
  }
  inputs.sent = borrow(arguments[1]);
  return py::none();
}

// (device, config, group, extras) makes a new container hand-filled.
inline py::object set_origin(py::handle self, Arguments arguments) {
  Container& inputs = container_of(self);
  if (inputs.buffers) refuse("only hand-filled inputs can be set up again");
  inputs.group = py::cast<uint16_t>(py::handle(arguments[2]));
  inputs.place_on(borrow(arguments[0]));
  inputs.config = borrow(arguments[1]);
  inputs.extras = borrow(arguments[3]);
  return py::none();
}

// (for_attention) gives a sibling, which with True shows the columns that only backends see.
inline py::object call_sibling(py::handle self, Arguments arguments) {
  py::object made = sibling_of(self);
  container_of(made).for_attention |= arguments[0] == Py_True;
  return made;
}

inline py::object call_switched(py::handle self, Arguments arguments) {
  return switched(self, read_integer(arguments[0], "group"));
}

// (device sides by name, each group's slots) gives the next decode of this step, which shares its
// tables. The caller sets the scalars.
inline py::object follower(py::handle self, Arguments arguments) {
  const Container& before = container_of(self);
  if (!before.buffers) refuse("hand-filled inputs have no next decode");
  const py::dict sides = borrow(arguments[0]);
  py::object made = ContainerObject::make(Py_TYPE(self.ptr()));
  Container& inputs = container_of(made);
  inputs.attach(before.kind, before.owner, before.buffers_object, *before.buffers, before.phase,
                before.totals);
  inputs.step = before.step;
  inputs.group = before.group;
  inputs.derived = true;

  Fields& fields = inputs.fields;
  fields.is_prefill = fields.is_target_verify = false;
  fields.is_cuda_graph = before.fields.is_cuda_graph;
  fields.is_s_padded = before.fields.is_s_padded;
  for (const auto& one : Fields::carried()) fields.*one.member = before.fields.*one.member;
  for (int index = 0; index < kFieldCount; ++index) {
    PyObject* const side = PyDict_GetItemString(sides.ptr(), kFields[index].name.host);
    fields.pair(static_cast<Field>(index)).device = borrow(side);
  }
  fields.slot_mapping_by_group.device = py::handle(arguments[1]).cast<std::vector<py::object>>();
  return made;
}

// What a plan was made from: see `container/plans.py`. None if a length was written in place.
inline py::object moment(py::handle self, Arguments) {
  Container& inputs = container_of(self);
  if (!inputs.buffers) refuse("hand-filled inputs have no steps");
  inputs.check_current("planned");
  Buffers& buffers = *inputs.buffers;
  buffers.ring().share_with_current_stream();
  if (buffers.lengths_were_written()) return py::none();
  static int64_t unknown_captures = 0;  // each counts as a new one
  const int64_t id = buffers.ring().capture_id();
  return py::make_tuple(inputs.group, inputs.for_attention, buffers.columns->step(),
                        buffers.revision, buffers.passes, buffers.version(Buffers::kRest),
                        id == Link::kUnknownCapture ? --unknown_captures : id);
}

inline void check_side(py::object device, const std::string& name, bool on_device,
                       py::handle tensor) {
  Container inputs;
  inputs.place_on(std::move(device));
  const std::string twin = name + "_device";
  inputs.check_side({name.c_str(), twin.c_str()}, on_device ? Side::Device : Side::Host, tensor);
}

// Turns the error for a name that the type lacks into one that offers the nearest field.
inline void explain_unknown_name(PyObject* self, PyObject* name) {
  if (!PyErr_ExceptionMatches(PyExc_AttributeError) || !PyUnicode_Check(name)) return;
  if (_PyType_Lookup(Py_TYPE(self), name) != nullptr || !ContainerObject::unknown_name) return;
  PyErr_Clear();
  translating_errors([&]() -> py::object {
    throw py::attribute_error(py::str(call(ContainerObject::unknown_name, name)));
  });
}

inline PyTypeObject* add_container_type(py::module_& module) {
  return add_type(
      module, "attn_inputs._native.Fields", sizeof(ContainerObject),
      {slot(Py_tp_new,
            [](PyTypeObject* type, PyObject*, PyObject*) {
              return translating_errors([&] { return ContainerObject::make(type); });
            }),
       slot(Py_tp_dealloc,
            [](PyObject* self) { deallocate(self, [&] { container_of(self).~Container(); }); }),
       slot(Py_tp_traverse,
            [](PyObject* self, visitproc visit, void* argument) {
              int status = visit(reinterpret_cast<PyObject*>(Py_TYPE(self)), argument);
              container_of(self).for_each_reference([&](py::object& held) {
                if (status == 0 && held) status = visit(held.ptr(), argument);
              });
              return status;
            }),
       slot(Py_tp_clear,
            [](PyObject* self) {
              container_of(self).for_each_reference([](py::object& held) { held = py::object(); });
              return 0;
            }),
       slot(Py_tp_getattro,
            [](PyObject* self, PyObject* name) {
              PyObject* const value = PyObject_GenericGetAttr(self, name);
              if (value == nullptr) explain_unknown_name(self, name);
              return value;
            }),
       slot(Py_tp_setattro, [](PyObject* self, PyObject* name, PyObject* value) {
         const int status = PyObject_GenericSetAttr(self, name, value);
         if (status != 0) explain_unknown_name(self, name);
         return status;
       })});
}

inline void bind_container(py::module_& module) {
  ContainerObject::base_type = ContainerObject::type = add_container_type(module);
  const py::handle type(reinterpret_cast<PyObject*>(ContainerObject::base_type));
  add_field_properties(type);
  int index = 0;
  const auto add = [&](const char* name, const char* doc) {
    type.attr(name) = make_property<get_member, set_member>(py::int_(index++), doc);
  };
  add("device", "Where the device sides are");
  add("config", "The `BatchConfig` of the step, or None if it was filled by hand from the start");
  add("group", "The group whose slots and tables the plain fields show; see `for_group`");
  add("kind", "One of \"built\", \"captured\" and \"hand_filled\"");
  add("extras", "The engine's own fields, as `extras.NAME` and `extras.NAME_device`");
  for (const char* name : {"_token", "_buffers", "_plans", "_sent", "_is_whole", "_is_derived"}) {
    add(name, "");
  }
  add_fast_method<set_origin, 4>(type, "_set_origin");
  add_fast_method<call_sibling, 1>(type, "_sibling");
  add_fast_method<call_switched, 1>(type, "_switched");
  add_fast_method<follower, 2>(type, "_follower");
  add_fast_method<moment, 0>(type, "_moment");
  module.def("check_side", &check_side, "device"_a, "name"_a, "on_device"_a, "tensor"_a);
  bind_extras(module);

  module.def(
      "install",
      [](const py::type& container, py::object unknown_name, py::object make_token) {
        auto* const subclass = reinterpret_cast<PyTypeObject*>(container.inc_ref().ptr());
        if (!PyType_IsSubtype(subclass, ContainerObject::base_type))
          throw py::type_error("container");
        ContainerObject::type = subclass;
        ContainerObject::unknown_name = unknown_name.release();
        ContainerObject::make_token = make_token.release();
      },
      "container"_a, "unknown_name"_a, "make_token"_a);

  module.def(
      "captured_inputs",
      [](py::handle owner, py::handle core, int phase, int64_t rows, int64_t tokens,
         int32_t max_seqlen, int32_t max_kv_seqlen, const std::map<int, py::object>& own) {
        auto& buffers = core.cast<Buffers&>();
        if (rows < 0 || rows > buffers.columns->find(Field::input_lengths)->capacity ||
            tokens < 0 || tokens > buffers.columns->find(Field::position_ids)->capacity ||
            phase < 0 || phase >= kPhaseCount) {
          throw std::logic_error("a view doesn't fit its buffers");
        }
        py::object made = ContainerObject::make();
        Container& inputs = container_of(made);
        inputs.attach(
            Kind::Captured, owner, core, buffers, static_cast<Phase>(phase),
            {rows, tokens, std::min(rows * max_kv_seqlen, kMaxInt32), max_seqlen, max_kv_seqlen});
        for (const auto& [field, tensor] : own)
          inputs.fields.pair(static_cast<Field>(field)).device = tensor;
        return made;
      },
      "owner"_a, "buffers"_a, "phase"_a, "rows"_a, "tokens"_a, "max_seqlen"_a, "max_kv_seqlen"_a,
      "own"_a);
}

}  // namespace attn_inputs::bindings
