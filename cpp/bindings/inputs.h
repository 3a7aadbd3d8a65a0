// Python's `PyAttentionInputs`: the struct, either filled by hand or caching views of buffers.
#pragma once

#include "buffers.h"

namespace attn_inputs::bindings {

inline constexpr int kMaxGroups = 256;

using Fields = PyAttentionInputs<py::object, py::object>;

inline py::object or_none(const py::object& object) { return object ? object : py::none(); }

// The C++ object behind a Python one. pybind11's own cast is slower, and would hand out raw memory
// for an instance whose `__init__` never ran.
template <class Bound>
Bound& unwrap(py::handle object) {
  static const py::detail::type_info* const type = py::detail::get_type_info(typeid(Bound));
  if (!PyObject_TypeCheck(object.ptr(), type->type)) {
    refuse<py::type_error>("expected ", type->type->tp_name, ", not ", type_name(object));
  }
  auto held = reinterpret_cast<py::detail::instance*>(object.ptr())->get_value_and_holder(type);
  if (!held.holder_constructed()) refuse<py::type_error>(type_name(object), " is uninitialised");
  return *held.template value_ptr<Bound>();
}

// Where a container's device sides live. An index of −1 takes any GPU.
struct Placement {
  bool on_cpu;
  int32_t index;

  static Placement of(py::handle device) {
    const py::object index = device.attr("index");
    return {attribute_text(device, "type") == "cpu", index.is_none() ? -1 : index.cast<int32_t>()};
  }
  bool admits(dl::Device found) const {
    return on_cpu ? found.is_cpu() : !found.is_cpu() && (index < 0 || index == found.index);
  }
};

struct Inputs {
  enum class Kind {
    HandFilled,
    Step,   // the builder's, good until its next step
    Graph,  // padded to a bucket, and showing whichever step is current
  };

  explicit Inputs(py::object torch_device)
      : device(std::move(torch_device)), placement(Placement::of(device)) {}

  Inputs(Kind kind, py::handle buffers_object, Buffers& buffers, Phase phase, const Totals& totals)
      : kind(kind),
        device(buffers.device),
        placement{buffers.ring().device().is_cpu(), buffers.ring().device().index},
        config(buffers.config),
        owner(py::reinterpret_borrow<py::object>(buffers_object)),
        buffers(&buffers),
        step(buffers.step()),
        phase(phase),
        totals(totals) {
    fields.batch_size = totals.rows;
    fields.total_tokens = totals.tokens;
    fields.context_total_kv_length = totals.kv_tokens;
    fields.max_seqlen = totals.max_input;
    fields.max_kv_seqlen = totals.max_kv;
    fields.is_prefill = phase != Phase::Decode;
    fields.is_target_verify = phase == Phase::TargetVerify;
    fields.is_cuda_graph = fields.is_s_padded = kind == Kind::Graph;
  }

  void check_current(const char* name) const {
    if (kind == Kind::Step && step != buffers->step()) {
      refuse<ExpiredInputsError>(name, ": these inputs expired when their builder built its next ",
                                 "step, which reuses their memory. clone() inputs to keep them");
    }
  }

  py::object tensor(Field field, Side side) {
    check_current(info(field).name.on(side));
    py::object& slot = fields.pair(field).on(side);
    if (!is_buffered(field)) {
      if (buffers && slot && side == Side::Host) check_host_read(field, info(field).name.host);
      if (slot || !info(field).by_group()) return or_none(slot);
      // Until it is assigned, the plain field shows its group's entry.
      const auto& list = fields.list(field).on(side);
      return static_cast<size_t>(group) < list.size() ? list[group] : py::none();
    }
    prepare_read(field, side, info(field).name.on(side));
    if (!slot) slot = read(field, side, group);
    if (kind == Kind::Graph) note_read(field, side, group, slot);
    return slot;
  }

  py::tuple list(Field field, Side side) {
    check_current(info(field).list_name.on(side));
    std::vector<py::object>& entries = fields.list(field).on(side);
    if (is_buffered(field)) {
      prepare_read(field, side, info(field).list_name.on(side));
      if (entries.empty()) entries = read_groups(field, side);
      for (size_t g = 0; kind == Kind::Graph && g < entries.size(); ++g) {
        note_read(field, side, static_cast<int>(g), entries[g]);
      }
    }
    const std::vector<py::object> shown = entries;  // making a tuple may run any finalizer
    py::tuple result(shown.size());
    for (size_t i = 0; i < shown.size(); ++i) result[i] = shown[i];
    return result;
  }

  void set_tensor(Field field, Side side, py::handle value) {
    const char* const name = info(field).name.on(side);
    check_rebinding(field, name);
    if (!value.is_none()) check_tensor(field, side, value, false);
    fields.pair(field).on(side) = py::reinterpret_borrow<py::object>(value);
  }

  void set_list(Field field, Side side, py::handle values) {
    const char* const name = info(field).list_name.on(side);
    check_rebinding(field, name);
    std::vector<py::object> entries;
    if (!values.is_none()) {
      if (!PyList_Check(values.ptr()) && !PyTuple_Check(values.ptr())) {
        refuse<py::type_error>(name, " must be a list or tuple of tensors, not ",
                               type_name(values));
      }
      for (const py::handle value : values) {
        entries.push_back(py::reinterpret_borrow<py::object>(value));
        check_tensor(field, side, value, true);
      }
    }
    fields.list(field).on(side).swap(entries);
  }

  // A shallow copy that shares the step's plans.
  std::unique_ptr<Inputs> sibling() {
    if (buffers && !plans) plans = py::dict();
    auto copy = std::make_unique<Inputs>(*this);
    copy->token = 0;
    return copy;
  }

  int64_t group_count() { return buffers ? buffers->groups() : given_groups(); }

  std::unique_ptr<Inputs> for_group(int64_t wanted) {
    check_current("for_group");
    const int64_t groups = group_count();
    if (wanted != group && (wanted < 0 || wanted >= groups)) {
      refuse("there is no cache group ", wanted, ": these inputs have ", groups);
    }
    auto other = sibling();
    other->group = static_cast<int>(wanted);
    for_each_grouped([&](Field field, Side side) {
      py::object& slot = other->fields.pair(field).on(side);
      std::vector<py::object>& entries = other->fields.list(field).on(side);
      if (entries.empty() && !buffers && stacked_groups(field, slot) > 0) {
        for (const py::handle table : slot)
          entries.push_back(py::reinterpret_borrow<py::object>(table));
      }
      if (!entries.empty() || wanted != group) slot = py::object();
    });
    return other;
  }

  // Calls `visit` on each reference that could lead back here, for the garbage collector.
  template <class Visit>
  void for_each_reference(Visit visit) {
    visit(plans);
    for (const auto& carried : Fields::carried()) visit(fields.*carried.member);
  }

  Fields fields{};
  Kind kind = Kind::HandFilled;
  py::object device;
  Placement placement;
  py::object config;
  int group = 0;
  int64_t token = 0;

  // Unless hand-filled.
  py::object owner;  // keeps `buffers` alive
  Buffers* buffers = nullptr;
  int64_t step = 0;  // for a graph's container, the step that its cached host views show
  Phase phase = Phase::Decode;
  Totals totals;
  py::object plans;  // dict

 private:
  // The engine's own field is its to set, unless it has a buffer.
  bool is_buffered(Field field) const {
    return buffers && (info(field).shape != Shape::Any || buffers->find(field, 0));
  }

  void check_host_read(Field field, const char* name) const {
    if (info(field).shape != Shape::Layers && buffers->in_capture()) {
      refuse<std::runtime_error>(name, " is a host tensor, and a graph would freeze its values. ",
                                 "Read ", info(field).name.device,
                                 ", or do the host work in inputs.planned(key, fn)");
    }
  }

  void prepare_read(Field field, Side side, const char* name) {
    if (side == Side::Host) {
      check_host_read(field, name);
      if (step != buffers->step() || saw_blank_ != buffers->blank) forget_host_views();
    }
    buffers->ring().share_with_current_stream();
  }

  void forget_host_views() {
    for (int index = 0; index < kFieldCount; ++index) {
      const auto field = static_cast<Field>(index);
      if (is_buffered(field)) fields.pair(field).host = py::object();
      if (info(field).by_group()) fields.list(field).host.clear();
    }
    step = buffers->step();
    saw_blank_ = buffers->blank;
  }

  py::object read(Field field, Side side, int of_group) {
    Buffer* const buffer = buffers->find(field, of_group);
    if (buffer == nullptr) return py::none();
    const int64_t length = Buffers::length_of(*buffer, totals);
    return side == Side::Host ? buffers->host_view(*buffer, length)
                              : buffers->device_view(*buffer, length);
  }

  std::vector<py::object> read_groups(Field field, Side side) {
    std::vector<py::object> entries;
    for (int g = 0; g < buffers->groups(); ++g) {
      py::object& plain = fields.pair(field).on(side);
      if (g == group && !plain) plain = read(field, side, g);
      py::object entry = g == group ? plain : read(field, side, g);
      if (entry.is_none()) break;
      entries.push_back(std::move(entry));
    }
    return entries;
  }

  void note_read(Field field, Side side, int of_group, py::handle view) {
    Buffer* const buffer = buffers->find(field, of_group);
    if (buffer == nullptr) return;
    if (buffers->planning || buffers->in_capture()) buffer->needed[static_cast<int>(phase)] = true;
    if (side == Side::Host) return;
    buffers->note_graph_read(*buffer, view, Buffers::length_of(*buffer, totals));
  }

  void check_rebinding(Field field, const char* name) const {
    check_current(name);
    if (is_buffered(field) || (kind == Kind::Graph && info(field).shape == Shape::Any)) {
      refuse<py::attribute_error>(
          name, " can't be rebound: it is a view of a fixed buffer, and a graph would go on ",
          "reading that address. Write to it in place, or clone() the inputs");
    }
  }

  void check_tensor(Field field, Side side, py::handle value, bool in_list) const {
    const FieldInfo& about = info(field);
    const auto& names = in_list ? about.list_name : about.name;
    const char* const name = names.on(side);
    const dl::Tensor found = describe(value, name);
    if (side == Side::Host ? !found.device.is_cpu() : !placement.admits(found.device)) {
      const bool fits_twin = side == Side::Host || found.device.is_cpu();
      const char* const twin = side == Side::Host ? names.device : names.host;
      refuse<PlacementError>(name, " takes a tensor on ",
                             side == Side::Host ? "the host" : std::string(py::str(device)),
                             ", but this one is on ", attribute_text(value, "device"),
                             fits_twin ? text("; it fits ", twin) : "");
    }
    if (!(found.dtype == dl::Dtype{dl::kInt, static_cast<uint8_t>(about.item_bytes * 8), 1})) {
      refuse<py::type_error>(name, " must be torch.int", about.item_bytes * 8, ", not ",
                             attribute_text(value, "dtype"));
    }
    const int rank = about.is_table() ? 2 : 1;
    const bool stacked = about.is_table() && !in_list && found.rank == 3;
    if (about.shape != Shape::Any && found.rank != rank && !stacked) {
      refuse(name, " must be ", rank, "-D", about.is_table() && !in_list ? " or 3-D" : "", ", not ",
             found.rank, "-D");
    }
  }

  template <class Visit>
  static void for_each_grouped(Visit visit) {
    for (int index = 0; index < kFieldCount; ++index) {
      if (!kFields[index].by_group()) continue;
      for (const Side side : {Side::Host, Side::Device}) visit(static_cast<Field>(index), side);
    }
  }

  // How many groups a groups × B × width table holds; 0 for anything else.
  static int64_t stacked_groups(Field field, const py::object& tensor) {
    if (!tensor || tensor.is_none()) return 0;
    const dl::Tensor found = describe(tensor, info(field).name.host);
    const int64_t groups = found.rank == 3 ? found.shape[0] : 0;
    if (groups > kMaxGroups) {
      refuse(info(field).name.host, " has ", groups, " groups, above the limit of ", kMaxGroups);
    }
    return groups;
  }

  int64_t given_groups() {
    int64_t most = 0;
    for_each_grouped([&](Field field, Side side) {
      most = std::max({most, static_cast<int64_t>(fields.list(field).on(side).size()),
                       stacked_groups(field, fields.pair(field).on(side))});
    });
    return most;
  }

  bool saw_blank_ = false;
};

}  // namespace attn_inputs::bindings
