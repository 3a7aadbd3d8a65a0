// Notices what has happened to a hand-filled container's sides since we made them equal.
// `container/sides.py` keeps the notes, and decides what follows.
#pragma once

#include "container.h"
#include "integers.h"

namespace attn_inputs::bindings {

// Two equal sides: a tensor each, or a tuple of them.
struct Sent {
  py::object place;  // Python's name for where they are
  HostDeviceTensor<py::object> names, sides;
  bool is_extra;

  // Only of rows' lengths, which are small enough to keep.
  std::optional<Ints> lengths;
  py::object version_of;  // None if the device side counts no writes
  int64_t version = 0;

  Ints lengths_now() const {
    Ints values;
    read_integers(sides.host, {"a host side", kMaxInt32, "int32's "}, values);
    return values;
  }
  int64_t version_now() const {
    return version_of.is_none() ? 0 : PyLong_AsLongLong(call(version_of, sides.device).ptr());
  }

  py::object side_now(py::handle inputs, Side side) const {
    const py::handle owner = is_extra ? py::handle(container_of(inputs).extras) : inputs;
    return checked(PyObject_GetAttr(owner.ptr(), names.on(side).ptr()));
  }

  // A list is read as a new tuple each time.
  bool is_same(py::handle now, Side side) const {
    PyObject *const one = now.ptr(), *const other = sides.on(side).ptr();
    if (one == other || !PyTuple_Check(one) || !PyTuple_Check(other)) return one == other;
    PyObject **const first = PySequence_Fast_ITEMS(one),
                     **const second = PySequence_Fast_ITEMS(other);
    return std::equal(first, first + Py_SIZE(one), second, second + Py_SIZE(other));
  }
  bool is_in_place(py::handle inputs, Side side) const {
    return is_same(side_now(inputs, side), side);
  }
};

// Calls `visit` with each of a container's notes.
template <class Visit>
void for_each_sent(py::handle inputs, Visit visit) {
  const py::object notes = container_of(inputs).sent;
  if (!notes || notes.is_none()) return;
  for (const auto& [key, note] : py::dict(notes)) visit(unwrap<Sent>(note));
}

// The places whose host side is another tensor by now, while the device side is the old one's.
inline py::object rebound_places(py::handle self, Arguments) {
  py::list places;
  for_each_sent(self, [&](const Sent& sent) {
    const py::object host = sent.side_now(self, Side::Host);
    const bool is_unset = host.is_none() || (PyTuple_Check(host.ptr()) && py::len(host) == 0);
    if (is_unset || sent.is_same(host, Side::Host)) return;
    if (sent.is_in_place(self, Side::Device)) places.append(sent.place);
  });
  return std::move(places);
}

// The lengths that were edited in place on one side alone: each place, and if that is the host.
inline py::object edited_places(py::handle self, Arguments) {
  py::list places;
  for_each_sent(self, [&](const Sent& sent) {
    if (!sent.lengths || !sent.is_in_place(self, Side::Device)) return;
    const bool on_host = sent.is_in_place(self, Side::Host) && sent.lengths_now() != *sent.lengths;
    const bool on_device = sent.version_now() != sent.version;
    if (on_host != on_device) places.append(py::make_tuple(sent.place, on_host));
  });
  return std::move(places);
}

inline void bind_sent(py::module_& module) {
  using Sides = std::pair<py::object, py::object>;
  py::class_<Sent>(module, "Sent")
      .def(py::init([](py::object place, Sides names, Sides sides, bool is_extra, bool is_lengths,
                       py::object version_of) {
             Sent sent{
                 place,     {names.first, names.second}, {sides.first, sides.second}, is_extra, {},
                 version_of};
             if (is_lengths) sent.lengths = sent.lengths_now(), sent.version = sent.version_now();
             return sent;
           }),
           "place"_a, "names"_a, "sides"_a, "is_extra"_a, "is_lengths"_a, "version_of"_a);
  const py::handle type(reinterpret_cast<PyObject*>(ContainerObject::base_type));
  add_fast_method<rebound_places, 0>(type, "_rebound_places");
  add_fast_method<edited_places, 0>(type, "_edited_places");
}

}  // namespace attn_inputs::bindings
