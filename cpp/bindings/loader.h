// Copies a step's per-token tensors to the addresses that a runner's graphs read.
#pragma once

#include "inputs.h"

namespace attn_inputs::bindings {

class TensorLoader {
 public:
  // `fixed` maps each name to a contiguous tensor, tokens first.
  TensorLoader(std::shared_ptr<Ring> ring, const py::dict& fixed) : ring_(std::move(ring)) {
    for (const auto& [name, tensor] : fixed) {
      targets_.push_back({py::reinterpret_borrow<py::object>(name), py::str(name),
                          py::reinterpret_borrow<py::object>(tensor), Memory(tensor)});
    }
  }

  // Copies `tokens` rows of each tensor, and zeroes the rest up to `padded_tokens`.
  void load(const py::dict& tensors, int64_t tokens, int64_t padded_tokens) {
    const Ring::Turn turn(*ring_);
    if (tensors.size() != targets_.size()) refuse_names(tensors);
    sources_.clear();
    for (const Target& target : targets_) {
      PyObject* const given = PyDict_GetItem(tensors.ptr(), target.key.ptr());
      if (given == nullptr) refuse_names(tensors);
      sources_.push_back(checked(given, target, tokens, padded_tokens));
    }

    Slot slot = ring_->acquire();
    for (size_t i = 0; i < targets_.size(); ++i) {
      if (!slot.has_room_for_copy()) {
        ring_->launch(slot);
        slot = ring_->acquire();
      }
      slot.add(sources_[i].second);
      ring_->keep(sources_[i].first);
    }
    // Also with nothing to copy: the launch orders this replay after the last, on any stream.
    ring_->launch(slot);
    sources_.clear();
  }

 private:
  struct Target {
    py::object key;
    std::string name;
    py::object tensor;
    Memory memory;
  };

  std::pair<py::object, CopyJob> checked(py::handle given, const Target& target, int64_t tokens,
                                         int64_t padded_tokens) const {
    const char* const name = target.name.c_str();
    const dl::Tensor& fixed = target.memory.tensor();
    if (tokens > padded_tokens || padded_tokens > fixed.shape[0]) {
      throw std::logic_error("the bucket doesn't fit its tensors");
    }
    auto source = py::reinterpret_borrow<py::object>(given);
    dl::Tensor found = describe(source, name);
    if (!(found.device == fixed.device)) {
      refuse<PlacementError>(name, " is on ", attribute_text(source, "device"),
                             ", but the graph reads it on ",
                             attribute_text(target.tensor, "device"));
    }
    if (!(found.dtype == fixed.dtype)) {
      refuse(name, " is ", attribute_text(source, "dtype"), ", but was captured as ",
             attribute_text(target.tensor, "dtype"));
    }
    if (found.rank != fixed.rank || found.shape[0] != tokens ||
        !std::equal(fixed.shape + 1, fixed.shape + fixed.rank, found.shape + 1)) {
      refuse(name, " has shape ", shape_text(found, 0),
             ", but must have one entry for each of the ", "step's ", tokens, " tokens, of shape ",
             shape_text(fixed, 1), " as captured");
    }
    // A complex tensor may be conjugated lazily, which its bytes don't show.
    if (found.dtype.code == dl::kComplex) source = source.attr("resolve_conj")();
    if (!found.is_contiguous()) source = source.attr("contiguous")();
    // With `copy_outputs=False`, an output that is fed back may be one of the fixed tensors.
    if (holds(found.data)) source = source.attr("clone")();
    if (!source.is(given)) found = describe(source, name);

    const int64_t token_bytes = fixed.items() / fixed.shape[0] * fixed.item_bytes();
    const uint64_t alignment = reinterpret_cast<uintptr_t>(found.data) | token_bytes;
    const int64_t word = alignment % 8 == 0 ? 8 : alignment % 4 == 0 ? 4 : 1;
    return {source, flat_copy(found.data, target.memory.data(), word, tokens * token_bytes / word,
                              padded_tokens * token_bytes / word, Padding::Zero)};
  }

  bool holds(const char* address) const {
    return std::any_of(targets_.begin(), targets_.end(), [&](const Target& target) {
      const dl::Tensor& fixed = target.memory.tensor();
      const char* const start = target.memory.data();
      return address >= start && address < start + fixed.items() * fixed.item_bytes();
    });
  }

  static std::string shape_text(const dl::Tensor& tensor, int first_dim) {
    std::string sizes;
    for (int dim = first_dim; dim < tensor.rank; ++dim) {
      sizes += text(dim > first_dim ? ", " : "", tensor.shape[dim]);
    }
    return "[" + sizes + "]";
  }

  [[noreturn]] void refuse_names(const py::dict& tensors) const {
    py::list captured;
    for (const Target& target : targets_) captured.append(target.key);
    refuse("run got the tensors ", std::string(py::str(py::list(tensors))),
           ", but this phase was captured with ", std::string(py::str(captured)));
  }

  std::shared_ptr<Ring> ring_;
  std::vector<Target> targets_;
  std::vector<std::pair<py::object, CopyJob>> sources_;  // during a call
};

}  // namespace attn_inputs::bindings
