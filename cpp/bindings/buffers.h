// The fixed buffers of one config, and views of them. `StepBuffers` fills them from lengths and
// blocks, and `StaticBuffers` from another container.
#pragma once

#include <array>

#include "ring.h"

namespace attn_inputs::bindings {

struct ExpiredInputsError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Rows × columns of a field, wherever they lie. A 1-D field is one row.
struct Strided {
  const char* data = nullptr;
  int64_t rows = 0, columns = 0;
  int64_t row_stride = 0, column_stride = 1;  // in items
};

// Copies host values into rows of `width` items, with 0 after each, and returns where they lie.
inline Strided pack(const Strided& values, int64_t item_bytes, char* out, int64_t width) {
  run_copy({values.data, out, item_bytes, values.rows, values.columns, values.row_stride,
            values.column_stride, width, values.rows, width, 0, false});
  return {out, values.rows, width, width};
}

// One field of one cache group.
struct Buffer {
  // Where this step's host side comes from, if anyone asks for it.
  enum class Host { Values, Callback, Unknown };

  const FieldInfo& field() const { return info(id); }
  int64_t row_bytes() const { return width * field().item_bytes; }
  int64_t items() const { return capacity * width; }

  CopyJob copy_from(const Strided& source) const {
    CopyJob job = flat_copy(source.data, device.data(), field().item_bytes, source.columns, items(),
                            field().padding);
    job.source_column_stride = source.column_stride;
    return job;
  }

  Field id;
  int group;
  Memory device;     // capacity × width
  Memory host;       // ring depth × at least as much; a table's is allocated on first read
  int64_t capacity;  // rows or tokens
  int64_t width;     // of a table, or items per token; else 1

  Host host_kind = Host::Values;
  Strided host_values;
  int64_t host_step = -1;  // the step that `host_filled` counts for
  int64_t host_filled = 0;
  Memory host_padding;  // shown instead while the buffers are blank

  bool needed[kPhaseCount] = {};  // read by a graph of that phase, or by one of its plans

  // Recent device views, by length. Their addresses never change, so steps can share them.
  std::array<py::object, 512> views;
};

class Buffers {
 public:
  // A field's index, its group, and its device and host memory.
  using Layout = std::vector<std::tuple<int, int, py::object, py::object>>;

  Buffers(std::shared_ptr<Ring> ring, const Layout& layout, py::object allocate_host,
          py::object config, py::object device)
      : config(std::move(config)),
        device(std::move(device)),
        ring_(std::move(ring)),
        allocate_host_(std::move(allocate_host)) {
    first_.fill(-1);
    buffers_.reserve(layout.size());
    for (const auto& [field, group, on_device, on_host] : layout) {
      if (group == 0) first_.at(field) = static_cast<int>(buffers_.size());
      groups_ = std::max(groups_, kFields[field].by_group() ? group + 1 : 0);
      const Memory memory(on_device);
      const int64_t* const shape = memory.tensor().shape;
      buffers_.push_back({static_cast<Field>(field), group, memory,
                          on_host.is_none() ? Memory() : Memory(on_host), shape[0], shape[1]});
    }
  }
  Buffers(const Buffers&) = delete;
  virtual ~Buffers() = default;

  Ring& ring() const { return *ring_; }
  int groups() const { return groups_; }
  int64_t step() const { return step_; }
  bool in_capture() const { return frozen || ring_->capturing(); }

  // Null if the config has no such field.
  Buffer* find(Field field, int group) {
    const int first = first_[static_cast<int>(field)];
    return first < 0 ? nullptr : &buffers_[first + (info(field).by_group() ? group : 0)];
  }

  static int64_t length_of(const Buffer& buffer, const Totals& totals) {
    const Shape shape = buffer.field().shape;
    return shape == Shape::Layers ? buffer.capacity : extent(shape, totals.rows, totals.tokens);
  }

  py::object device_view(Buffer& buffer, int64_t length) {
    py::object& cached = buffer.views[length % buffer.views.size()];
    if (!cached || !is_intact(cached, buffer, length)) {
      // Made inside `inference_mode`, it would be refused by a later step outside it.
      const py::object torch = py::module_::import("torch");
      const bool inference = torch.attr("is_inference_mode_enabled")().cast<bool>();
      const auto make = [&] { return view(buffer, buffer.device, buffer.device.data(), length); };
      cached = inference ? torch.attr("inference_mode")(false)(py::cpp_function(make))() : make();
    }
    return cached;
  }

  // Whether a device view still shows its buffer: `set_`, `resize_` and the like work in place.
  static bool is_intact(py::handle view, const Buffer& buffer, int64_t length) {
    const dl::Tensor now = describe(view, buffer.field().name.device);
    const bool table = buffer.field().is_table();
    return (length == 0 || now.data == buffer.device.data()) && now.rank == (table ? 2 : 1) &&
           now.items() == length * buffer.width && (!table || now.shape[0] == length) &&
           now.dtype == buffer.device.tensor().dtype && now.is_contiguous();
  }

  // None if the step came without this host side.
  py::object host_view(Buffer& buffer, int64_t length) {
    if (buffer.field().shape == Shape::Layers) {
      return view(buffer, buffer.host, buffer.host.data(), length);
    }
    if (blank) {
      Memory& padding = buffer.host_padding;
      if (!padding) padding = Memory(allocate_host_(buffer.items(), buffer.field().item_bytes));
      pad(buffer, padding.data(), 0, length * buffer.width);
      return view(buffer, padding, padding.data(), length);
    }
    if (buffer.host_kind == Buffer::Host::Unknown) return py::none();
    char* const start = host_data(buffer, length);
    return view(buffer, buffer.host, start, length);
  }

  // The step's host values, padded to at least `length`.
  char* host_data(Buffer& buffer, int64_t length) {
    if (!buffer.host) {
      const int64_t per_step = (buffer.items() + 31) / 32 * 32;  // keeps 128-byte boundaries
      Memory table(allocate_host_(ring_->depth() * per_step, buffer.field().item_bytes));
      if (!buffer.host) buffer.host = std::move(table);  // another thread may have been quicker
    }
    char* const start = host_start(buffer);
    if (buffer.host_step != step_) {
      buffer.host_filled = buffer.host_kind == Buffer::Host::Callback
                               ? write_host_table(buffer, start)
                               : write_host_values(buffer, buffer.host_values, start);
      buffer.host_step = step_;
    }
    pad(buffer, start, buffer.host_filled, length * buffer.width);
    buffer.host_filled = std::max(buffer.host_filled, length * buffer.width);
    return start;
  }

  // Called as a graph's container hands out a device field.
  virtual void note_graph_read(Buffer& buffer, py::handle view, int64_t length) = 0;

  const py::object config;
  const py::object device;
  bool frozen = false;    // a runner is warming up or capturing, or standing in for that on the CPU
  bool planning = false;  // a graph's plan is running
  bool blank = false;     // the device buffers hold only padding, for a capture

 protected:
  void refuse_in_capture() const {
    if (blank || in_capture()) {
      refuse<std::runtime_error>(
          "a step can't be built or loaded during a graph capture: a replay "
          "would not repeat it. Do it before the capture");
    }
  }

  // Expires the last step.
  void begin_step() {
    ++step_;
    for (Buffer& buffer : buffers_) {
      buffer.host_kind = Buffer::Host::Values;
      buffer.host_values = {};
    }
  }

  // Writes a table whose `host_kind` is `Callback`, and returns how many items that took.
  virtual int64_t write_host_table(Buffer& buffer, char* out) = 0;

  static int64_t write_host_values(const Buffer& buffer, const Strided& values, char* out) {
    const int64_t columns = buffer.field().is_table() ? buffer.width : values.columns;
    pack(values, buffer.field().item_bytes, out, columns);
    return values.rows * columns;
  }

  std::vector<Buffer> buffers_;  // in the field table's order, a field's groups side by side

 private:
  // Steps take turns at the host memory as they do at the slots. A turn comes round only after the
  // device has passed the next step's upload, and with it any copy enqueued from this memory.
  char* host_start(const Buffer& buffer) const {
    const int64_t per_step = buffer.host.tensor().items() / ring_->depth();
    return buffer.host.data() + step_ % ring_->depth() * per_step * buffer.field().item_bytes;
  }

  static void pad(const Buffer& buffer, char* start, int64_t from, int64_t to) {
    if (from >= to) return;
    // A copy of the last real item onto itself, with padding after it.
    const int64_t kept = std::min<int64_t>(from, 1), item_bytes = buffer.field().item_bytes;
    char* const last = start + (from - kept) * item_bytes;
    run_copy(flat_copy(last, last, item_bytes, kept, to - from + kept, buffer.field().padding));
  }

  static py::object view(const Buffer& buffer, const Memory& memory, char* start, int64_t length) {
    return buffer.field().is_table() ? memory.view(start, length, buffer.width)
                                     : memory.view(start, length * buffer.width);
  }

  std::shared_ptr<Ring> ring_;
  py::object allocate_host_;
  std::array<int, kFieldCount> first_;
  int groups_ = 0;
  int64_t step_ = 0;
};

}  // namespace attn_inputs::bindings
