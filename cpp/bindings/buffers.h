// A config's columns as tensors: views of either side, and what reading one records.
#pragma once

#include <unordered_map>

#include "../core/columns.h"
#include "link.h"

namespace attn_inputs::bindings {

struct ExpiredInputsError : std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct UnsupportedError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A column with its memory. `step/arena.py` makes these.
struct PlacedColumn {
  ColumnLayout layout;
  Memory device;  // capacity × the trailing shape, or all that flat
  Memory host;    // ring depth × at least as much; a table has none until it is read
  int counter;    // which of `Buffers`' version counters its views share
};

// Torch's side of `Buffers`. Views of all columns share two version counters, the lengths' and the
// rest's, so that one read shows a write to any of them, and one call expires them for autograd.
struct TorchCalls {
  py::object allocate_host;  // (bytes) → pinned memory
  py::object share_counter;  // (view, counter) → a normal tensor
  py::object version_of, bump_versions;
  py::tuple counters;
};

class Buffers {
 public:
  static constexpr int kLengths = 0, kRest = 1;
  enum class Reader { Eager, Capture, Plan };  // who is reading: see `container/reading.py`

  struct Setup {
    std::shared_ptr<Ring> ring;
    std::vector<PlacedColumn> columns;
    TorchCalls torch;
    py::object config, device, extras_type;

    std::vector<ColumnLayout> layouts() const {
      std::vector<ColumnLayout> all;
      for (const PlacedColumn& column : columns) all.push_back(column.layout);
      return all;
    }
  };

  Buffers(const Setup& setup, std::unique_ptr<Columns> table)
      : config(setup.config),
        device(setup.device),
        extras_type(setup.extras_type),
        place(setup.columns.front().device.tensor().device),
        columns(std::move(table)),
        torch_(setup.torch) {
    for (Column& column : columns->all) {
      const PlacedColumn& placed = setup.columns[columns->index_of(column)];
      views_.push_back({placed.device, {}, {}, placed.counter});
      if (placed.host) set_host(column, placed.host);
      if (column.field == Column::kExtra) extras[column.name.c_str()] = columns->index_of(column);
    }
    accept_lengths();
  }
  Buffers(const Buffers&) = delete;
  virtual ~Buffers() = default;

  Ring& ring() const { return columns->ring(); }
  bool in_capture() const {
    return reader == Reader::Capture || (reader == Reader::Eager && ring().capture_id() != 0);
  }
  bool lengths_are_bounds(bool for_attention) const {
    return !blank && columns->lengths_are_bounds[for_attention];
  }

  // The whole of a column's device side.
  const dl::Tensor& form_of(const Column& column) const {
    return views_[columns->index_of(column)].device.tensor();
  }

  Column* find_extra(py::handle name) const {
    PyObject* const index = PyDict_GetItem(extras.ptr(), name.ptr());
    return index ? &columns->all[PyLong_AsLong(index)] : nullptr;
  }

  // Making a view costs microseconds, so they are cached by length: a graph's for good, and a
  // step's until another length takes its place.
  py::object device_view(Column& column, int64_t length, bool for_graph) {
    Views& views = views_[columns->index_of(column)];
    py::object& held = for_graph ? views.of_graphs[length] : views.recent(Side::Device, length);
    if (held && is_intact(held, column, column.device, length)) return held;
    if (held && for_graph) moved_ = &column;
    return held = new_view(column, views.device, column.device, length);
  }

  // None if the step came without this host side.
  py::object host_view(Column& column, int64_t length) {
    Views& views = views_[columns->index_of(column)];
    column.host_is_wanted = true;
    const bool padding_only = blank && !column.is_constant();
    if (!padding_only && column.host_source == HostSource::Unknown) return py::none();
    if (padding_only && !views.padding) {
      views.padding = Memory(torch_.allocate_host(column.capacity * column.entry_bytes()));
    }
    if (padding_only) Columns::pad(column, views.padding.data(), 0, length * column.width);
    char* const start = padding_only           ? views.padding.data()
                        : column.is_constant() ? column.host
                                               : host_data(column, length);
    const int64_t depth = ring().depth();
    py::object& held = views.recent(Side::Host, length * depth + columns->step() % depth);
    if (held && is_intact(held, column, start, length)) return held;
    return held = new_view(column, padding_only ? views.padding : views.host, start, length);
  }

  char* host_data(Column& column, int64_t length) {
    if (column.host == nullptr) {
      const int64_t turn = (column.capacity * column.entry_bytes() + 127) / 128 * 128;
      const Memory memory(torch_.allocate_host(ring().depth() * turn));
      if (column.host == nullptr) set_host(column, memory);  // another thread may have been quicker
    }
    return columns->host_data(column, length);
  }

  // Whether a torch operation has written to a length or a table since `accept_lengths`.
  bool lengths_were_written() const { return version(kLengths) != accepted_version_; }
  void accept_lengths(bool accept = true) { accepted_version_ = accept ? version(kLengths) : -1; }
  int64_t version(int counter) const {
    return PyLong_AsLongLong(
        call(torch_.version_of, PyTuple_GET_ITEM(torch_.counters.ptr(), counter)).ptr());
  }

  py::object config;  // a builder's is replaced when a group grows
  const py::object device, extras_type;
  const dl::Device place;
  const std::unique_ptr<Columns> columns;
  py::dict extras;  // each one's column, by name

  // `container/reading.py` sets these.
  Reader reader = Reader::Eager;
  py::object reads = py::none();  // a set: the names that a graph's container hands out
  bool blank = false;             // the device's columns hold only padding, for a capture
  bool edited = false;            // `upload()` has changed the step
  int64_t revision = 0;           // counts changes of `blank`
  int64_t passes = 0;             // counts a runner's calls of `forward`

 protected:
  void refuse_in_capture() const {
    if (blank || reader == Reader::Capture || ring().capture_id() != 0) {
      refuse<std::runtime_error>(
          "a step can't be built or loaded during a graph capture: a replay "
          "would not repeat it. Do it before the capture");
    }
  }

  // Call as the columns are overwritten, so that a backward pass that saved one raises.
  void expire_views() {
    call(torch_.bump_versions, torch_.counters);
    accept_lengths();
    edited = false;
  }

  // The column of a graph's view that `set_`, `resize_` or the like has changed, or null.
  const Column* find_moved_view() {
    for (const Column& column : columns->all) {
      for (const auto& [length, view] : views_[columns->index_of(column)].of_graphs) {
        if (view && !is_intact(view, column, column.device, length)) moved_ = &column;
      }
    }
    return moved_;
  }

 private:
  struct Views {
    Memory device, host, padding;
    int counter;
    std::vector<py::object> by_key;
    std::unordered_map<int64_t, py::object> of_graphs;

    py::object& recent(Side side, int64_t key) {
      constexpr int64_t kCount = 512;
      by_key.resize(2 * kCount);
      return by_key[(side == Side::Host) * kCount + key % kCount];
    }
  };

  void set_host(Column& column, const Memory& memory) {
    views_[columns->index_of(column)].host = memory;
    column.host = memory.data();
    column.host_turn_bytes = memory.tensor().items() / ring().depth();
  }

  int64_t first_size(const Column& column, int64_t length) const {
    return form_of(column).rank == 1 ? length * column.width : length;
  }

  bool is_intact(py::handle view, const Column& column, const char* start, int64_t length) const {
    const dl::Tensor now = describe(view, column.name.c_str());
    const dl::Tensor& form = form_of(column);
    return (length == 0 || now.data == start) && now.rank == form.rank &&
           now.shape[0] == first_size(column, length) && now.dtype == form.dtype &&
           std::equal(now.shape + 1, now.shape + now.rank, form.shape + 1) && now.is_contiguous();
  }

  py::object new_view(const Column& column, const Memory& memory, char* start, int64_t length) {
    return torch_.share_counter(memory.view(start, first_size(column, length), form_of(column)),
                                torch_.counters[views_[columns->index_of(column)].counter]);
  }

  TorchCalls torch_;
  std::vector<Views> views_;  // by column
  int64_t accepted_version_ = 0;
  const Column* moved_ = nullptr;
};

inline PlacedColumn place_column(std::string name, int field, int group, bool for_attention,
                                 int shape, int64_t capacity, int64_t split, int64_t padding,
                                 bool repeats_last, bool is_length, py::handle device,
                                 py::handle host) {
  const Memory memory(device);
  const dl::Tensor& form = memory.tensor();
  return {{std::move(name), field, group, for_attention, static_cast<Shape>(shape), capacity,
           form.items() / capacity, split, form.item_bytes(), padding, repeats_last, memory.data()},
          memory,
          host.is_none() ? Memory() : Memory(host),
          is_length ? Buffers::kLengths : Buffers::kRest};
}

inline void bind_buffers(py::module_& module) {
  py::class_<PlacedColumn>(module, "Column")
      .def(py::init(&place_column), "name"_a, "field"_a, "group"_a, "for_attention"_a, "shape"_a,
           "capacity"_a, "split"_a, "padding"_a, "repeats_last"_a, "is_length"_a, "device"_a,
           "host"_a);
  py::class_<TorchCalls>(module, "TorchCalls")
      .def(py::init<py::object, py::object, py::object, py::object, py::tuple>(), "allocate_host"_a,
           "share_counter"_a, "version_of"_a, "bump_versions"_a, "counters"_a);
  py::class_<Buffers::Setup>(module, "Setup")
      .def(py::init<std::shared_ptr<Ring>, std::vector<PlacedColumn>, TorchCalls, py::object,
                    py::object, py::object>(),
           "ring"_a, "columns"_a, "torch"_a, "config"_a, "device"_a, "extras_type"_a);

  module.attr("CAPTURE_READER") = static_cast<int>(Buffers::Reader::Capture);
  module.attr("PLAN_READER") = static_cast<int>(Buffers::Reader::Plan);
  py::class_<Buffers>(module, "Buffers")
      .def_property(
          "reader", [](const Buffers& buffers) { return static_cast<int>(buffers.reader); },
          [](Buffers& buffers, int reader) {
            buffers.reader = static_cast<Buffers::Reader>(reader);
          })
      .def_readwrite("reads", &Buffers::reads)
      .def_readwrite("blank", &Buffers::blank)
      .def_readwrite("edited", &Buffers::edited)
      .def_readwrite("revision", &Buffers::revision)
      .def_readwrite("passes", &Buffers::passes)
      .def("in_capture", &Buffers::in_capture)
      .def("lengths_were_written", &Buffers::lengths_were_written)
      .def("accept_lengths", &Buffers::accept_lengths, "accept"_a = true);
}

}  // namespace attn_inputs::bindings
