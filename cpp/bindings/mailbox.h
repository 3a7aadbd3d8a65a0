// A small download through the driver, which takes a fraction of the host time of torch's.
#pragma once

#include "link.h"

namespace attn_inputs::bindings {

// Pinned memory and an event, for copies on one stream. `container/memory.py` keeps and lends them.
class Mailbox {
 public:
  Mailbox(py::handle memory, uintptr_t event, uintptr_t stream, const Driver::Addresses& driver)
      : memory_(memory), event_(event), stream_(reinterpret_cast<void*>(stream)), driver_(driver) {}

  // Starts the copy of a tensor on the stream's GPU. False if it must be left to torch.
  bool post(py::handle source) {
    dl::Tensor tensor;
    if (!is_tensor(source) || exchange->export_borrowed(source.ptr(), &tensor) != 0) {
      return PyErr_Clear(), false;
    }
    bytes_ = tensor.items() * tensor.item_bytes();
    if (bytes_ == 0 || bytes_ > memory_.tensor().items() || !tensor.is_contiguous()) return false;
    return driver_.usable() && (stream_ == nullptr || driver_.capture_id(stream_) == 0) &&
           driver_.copy_to_host(memory_.data(), tensor.data + tensor.byte_offset, bytes_,
                                stream_) == 0 &&
           driver_.record_event(event_, stream_) == 0;
  }

  // Once the event has fired. `target` is a new host tensor like the source.
  void read(py::handle target) const {
    const dl::Tensor tensor = describe(target, "a download");
    if (!tensor.device.is_cpu() || tensor.items() * tensor.item_bytes() != bytes_) {
      throw std::logic_error("a download doesn't fit its tensor");
    }
    std::memcpy(tensor.data, memory_.data(), bytes_);
  }

 private:
  Memory memory_;
  uintptr_t event_;
  void* stream_;
  Driver driver_;
  int64_t bytes_ = 0;
};

inline py::object call_post(py::handle self, Arguments arguments) {
  return py::bool_(unwrap<Mailbox>(self).post(arguments[0]));
}

inline void bind_mailbox(py::module_& module) {
  py::class_<Mailbox> type(module, "Mailbox");
  type.def(py::init<py::handle, uintptr_t, uintptr_t, const Driver::Addresses&>(), "memory"_a,
           "event"_a, "stream"_a, "driver"_a)
      .def("read", &Mailbox::read, "target"_a);
  add_fast_method<call_post, 1>(type, "post");
}

}  // namespace attn_inputs::bindings
