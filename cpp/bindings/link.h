// The ring as Python makes it, and the launching of graphs on a GPU.
#pragma once

#include <pybind11/stl.h>

#include "../core/ring.h"
#include "calls.h"

namespace attn_inputs::bindings {

inline Owner owner_of(py::handle object) {
  return {object.inc_ref().ptr(), [](void* held) { Py_DECREF(static_cast<PyObject*>(held)); }};
}

// The CUDA driver's calls that a step makes without torch in between. Each returns 0 or an error.
struct Driver {
  using Addresses = std::map<std::string, uintptr_t>;  // from `compat.driver_addresses`

  explicit Driver(const Addresses& found) : context_(found.at("context")) {
    const auto take = [&](auto& function, const char* name) {
      function = reinterpret_cast<std::decay_t<decltype(function)>>(found.at(name));
    };
    take(launch_graph, "cuGraphLaunch");
    take(copy_to_host, "cuMemcpyDtoHAsync_v2");
    take(record_event, "cuEventRecord");
    take(capture_info_, "cuStreamGetCaptureInfo_v2");
    take(current_context_, "cuCtxGetCurrent");
  }

  // False on a new thread, or while another GPU is the current one.
  bool usable() const {
    uintptr_t current = 0;
    return current_context_(&current) == 0 && current == context_;
  }

  // 0 outside a capture, and `Link::kUnknownCapture` if the driver won't say.
  int64_t capture_id(void* stream) const {
    int status = 0;
    uint64_t id = 0;
    if (capture_info_(stream, &status, &id, nullptr, nullptr, nullptr) != 0) {
      return Link::kUnknownCapture;
    }
    return status == 0 ? 0 : static_cast<int64_t>(id + 1);
  }

  int (*launch_graph)(uintptr_t graph, void* stream);
  int (*copy_to_host)(void* host, const void* device, size_t bytes, void* stream);
  int (*record_event)(uintptr_t event, void* stream);

 private:
  int (*capture_info_)(void* stream, int* status, uint64_t* id, void*, void*, void*);
  int (*current_context_)(uintptr_t* context);
  uintptr_t context_;
};

// `step/link.py` gives these. They are called only off the fast path.
struct LinkCalls {
  py::object launch, capturing, add_reader, take_over, drain, idle;
  py::object current_stream;  // None for torch's
  std::optional<Driver::Addresses> driver;
  std::vector<uintptr_t> graphs;  // for the driver
};

class TorchLink : public Link {
 public:
  TorchLink(const LinkCalls& calls, dl::Device device)
      : calls_(calls), driver_(calls.driver), device_(device) {}

  void* current_stream() override {
    if (calls_.current_stream.is_none()) return bindings::current_stream(device_);
    return reinterpret_cast<void*>(calls_.current_stream().cast<uintptr_t>());
  }

  void launch(int64_t slot, bool resolves, void* stream) override {
    const int64_t graph = 2 * slot + resolves;
    if (driver_ && driver_->usable() && driver_->launch_graph(calls_.graphs[graph], stream) == 0) {
      return;
    }
    calls_.launch(graph);  // torch can, or raises the driver's error in its usual words
  }

  int64_t capture_id(void* stream) override {
    const int64_t id = driver_ ? driver_->capture_id(stream) : kUnknownCapture;
    return id != kUnknownCapture || calls_.capturing().cast<bool>() ? id : 0;
  }

  void add_reader() override { calls_.add_reader(); }
  void take_over() override { calls_.take_over(); }
  void drain() override { calls_.drain(); }
  bool idle() override { return calls_.idle().cast<bool>(); }

  void let_others_run(const std::function<void()>& wait) override {
    {
      const py::gil_scoped_release others_may_run;
      wait();
    }
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

 private:
  LinkCalls calls_;
  std::optional<Driver> driver_;
  dl::Device device_;
};

// Replays a runner's graph through the driver. `runner/replay.py` says which graphs that suits.
struct DirectReplay {
  Driver driver;
  uintptr_t graph;
  dl::Device device;
  py::object with_torch;  // which also keeps the graph

  void replay() const {
    void* const stream = current_stream(device);
    bool is_launched = false;
    if (driver.usable()) {
      const py::gil_scoped_release others_may_run;  // a launch waits while the queue is full
      is_launched = driver.launch_graph(graph, stream) == 0;
    }
    if (!is_launched) with_torch();  // torch can, or raises the driver's error in its usual words
  }
};

inline py::object call_replay(py::handle self, Arguments) {
  return unwrap<DirectReplay>(self).replay(), py::none();
}

inline std::shared_ptr<Ring> make_ring(py::handle slots, py::handle staging,
                                       py::handle acknowledged, int64_t max_copies,
                                       int64_t max_gathers, const LinkCalls* link) {
  const std::array<Memory, 3> held{Memory(slots), Memory(staging), Memory(acknowledged)};
  const int64_t* const shape = held[0].tensor().shape;
  const RingMemory memory{held[0].data(), shape[0], shape[1], held[1].data(),
                          held[2].items<int64_t>()};
  auto linked = link ? std::make_unique<TorchLink>(*link, held[1].tensor().device) : nullptr;
  return {new Ring(memory, {max_copies, max_gathers}, std::move(linked)),
          [held](Ring* ring) { delete ring; }};
}

template <class... Structs>
py::dict word_names() {
  py::dict names;
  const auto add = [&](const char* name, const auto& words) {
    names[name] = std::vector<const char*>(std::begin(words), std::end(words));
  };
  (add(Structs::kName, Structs::kWords), ...);
  return names;
}

inline py::object call_take_over(py::handle self, Arguments) {
  return unwrap<Ring>(self).take_over(), py::none();
}

inline void bind_ring(py::module_& module) {
  module.attr("WORDS") =
      word_names<SlotHeader, RowsJob, CopyJob, GatherJob, RowChange, TablePlace>();
  module.attr("SLOT_ALIGNMENT") = Slot::kAlignment;
  module.attr("REPORT") = py::dict(
      "group_shift"_a = kGroupShift, "step_shift"_a = kStepShift, "row_shift"_a = kRowShift,
      "step_mask"_a = kStepMask, "lost"_a = Records::kLost, "prefix"_a = fault_in(Fault::Prefix),
      "count"_a = fault_in(Fault::Count), "missing_block"_a = fault_in(Fault::MissingBlock),
      "bad_block"_a = fault_in(Fault::BadBlock));

  using Call = py::object;
  py::class_<LinkCalls>(module, "Link")
      .def(py::init<Call, Call, Call, Call, Call, Call, Call, std::optional<Driver::Addresses>,
                    std::vector<uintptr_t>>(),
           "launch"_a, "capturing"_a, "add_reader"_a, "take_over"_a, "drain"_a, "idle"_a,
           "current_stream"_a, "driver"_a, "graphs"_a);
  py::class_<Ring, std::shared_ptr<Ring>> ring(module, "Ring");
  ring.def(py::init(&make_ring), "slots"_a, "staging"_a, "acknowledged"_a, "max_copies"_a,
           "max_gathers"_a, "link"_a)
      .def("drain", &Ring::drain);
  add_fast_method<call_take_over, 0>(ring, "take_over");
  py::class_<DirectReplay> direct(module, "DirectReplay");
  direct.def(py::init([](const Driver::Addresses& driver, uintptr_t graph, int32_t device_index,
                         py::object with_torch) {
               return DirectReplay{
                   Driver(driver), graph, {dl::Device::kCuda, device_index}, with_torch};
             }),
             "driver"_a, "graph"_a, "device_index"_a, "with_torch"_a);
  add_fast_method<call_replay, 0>(direct, "replay");
  module.def(
      "emulate_capture",
      [](bool on) {
        static int64_t captures = 0;
        emulated_capture = on ? ++captures : 0;
      },
      "on"_a);
}

}  // namespace attn_inputs::bindings
