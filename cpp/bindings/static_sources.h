// Finds, in any container, the values that belong in one static buffer.
#pragma once

#include "inputs.h"

namespace attn_inputs::bindings {

struct Source {
  explicit operator bool() const { return present; }

  bool present = false;
  Strided values;
  dl::Device device;
  py::object owner;  // none where the values lie in a builder's buffers
};

class SourceFinder {
 public:
  explicit SourceFinder(Inputs& inputs) : inputs_(inputs) {}

  // A builder's host tables are left out: it makes them only when asked.
  Source find(const Buffer& buffer, Side side) {
    const FieldInfo& field = buffer.field();
    if (inputs_.kind == Inputs::Kind::Step && field.shape != Shape::Any) {
      return in_builder(buffer, side);
    }
    if (field.by_group()) {
      if (inputs_.buffers) inputs_.list(buffer.id, side);
      const auto& list = inputs_.fields.list(buffer.id).on(side);
      if (static_cast<size_t>(buffer.group) < list.size()) {
        return in_tensor(list[buffer.group], buffer, side);
      }
      if (!list.empty()) return {};
    }
    const py::object plain = inputs_.tensor(buffer.id, side);
    if (plain.is_none()) return {};
    const bool stacked = field.is_table() && describe(plain, field.name.on(side)).rank == 3;
    const bool other_group = field.by_group() && !stacked && buffer.group != inputs_.group;
    return other_group ? Source{} : in_tensor(plain, buffer, side);
  }

  static Source in_tensor(const py::object& object, const Buffer& buffer, Side side) {
    const FieldInfo& field = buffer.field();
    const char* const name = field.name.on(side);
    dl::Tensor tensor = describe(object, name);
    if (field.is_table() && tensor.rank == 3) {
      if (buffer.group >= tensor.shape[0]) return {};
      tensor.data += buffer.group * tensor.strides[0] * field.item_bytes;
      ++tensor.shape, ++tensor.strides, --tensor.rank;
    }
    // Assignment checked these, but a tensor can be changed in place.
    if (tensor.item_bytes() != field.item_bytes || tensor.dtype.code != dl::kInt ||
        (side == Side::Host && !tensor.device.is_cpu())) {
      refuse(name, " has changed its dtype or device since it was assigned");
    }
    if (tensor.rank != (field.is_table() ? 2 : 1)) {
      refuse(name, " is ", tensor.rank, "-D, which doesn't fit its buffer",
             field.shape == Shape::Any ? "; flatten it, token by token" : "");
    }
    const int64_t *shape = tensor.shape, *strides = tensor.strides;
    return {true,
            field.is_table() ? Strided{tensor.data, shape[0], shape[1], strides[0], strides[1]}
                             : Strided{tensor.data, 1, shape[0], 0, strides[0]},
            tensor.device, object};
  }

 private:
  Source in_builder(const Buffer& buffer, Side side) const {
    Buffers& buffers = *inputs_.buffers;
    if (buffer.field().by_group() && buffer.group >= buffers.groups()) return {};
    Buffer* const theirs = buffers.find(buffer.id, buffer.group);
    if (theirs == nullptr) return {};
    const int64_t length = Buffers::length_of(*theirs, inputs_.totals);
    if (side == Side::Host) {
      if (buffer.field().is_table()) return {};
      if (buffer.field().shape == Shape::Layers) return {true, {theirs->host.data(), 1, length}};
      const bool was_read = theirs->host_step == buffers.step();  // and so may have been edited
      return {true, was_read ? Strided{buffers.host_data(*theirs, length), 1, length}
                             : theirs->host_values};
    }
    const char* const data = theirs->device.data();
    return {true,
            buffer.field().is_table() ? Strided{data, length, theirs->width, theirs->width}
                                      : Strided{data, 1, length},
            buffers.ring().device()};
  }

  Inputs& inputs_;
};

}  // namespace attn_inputs::bindings
