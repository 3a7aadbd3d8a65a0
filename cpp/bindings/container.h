// What a `PyAttentionInputs` holds: tensors of its own, or a way to its step's columns.
#pragma once

#include "buffers.h"

namespace attn_inputs::bindings {

using Fields = PyAttentionInputs<py::object, py::object>;

enum class Kind {
  HandFilled,
  Built,     // the builder's, good until its next step
  Captured,  // padded to a bucket, and showing whichever step is current
};

// Where a container's device sides live. An index of −1 takes any GPU.
struct Placement {
  bool on_cpu = true;
  int32_t index = -1;

  bool admits(dl::Device found) const {
    return on_cpu ? found.is_cpu() : !found.is_cpu() && (index < 0 || index == found.index);
  }
};

struct Container {
  // Shows the current step of `core`, a `Buffers` that belongs to `python_owner`.
  void attach(Kind as, py::handle python_owner, py::handle core, Buffers& table, Phase of_phase,
              const Totals& sizes) {
    kind = as;
    owner = borrow(python_owner);
    buffers_object = borrow(core);
    buffers = &table;
    device = table.device;
    config = table.config;
    placement = {table.place.is_cpu(), table.place.index};
    step = table.columns->step();
    phase = of_phase;
    totals = sizes;
    fields.batch_size = totals.rows;
    fields.total_tokens = totals.tokens;
    fields.context_total_kv_length = totals.kv_tokens;
    fields.max_seqlen = totals.max_input;
    fields.max_kv_seqlen = totals.max_kv;
    fields.is_prefill = phase != Phase::Decode;
    fields.is_target_verify = phase == Phase::TargetVerify;
    fields.is_cuda_graph = fields.is_s_padded = kind == Kind::Captured;
  }

  void place_on(py::object torch_device) {
    const py::object index = torch_device.attr("index");
    placement = {attribute_text(torch_device, "type") == "cpu",
                 index.is_none() ? -1 : index.cast<int32_t>()};
    device = std::move(torch_device);
  }

  void check_current(const char* name) const {
    if (kind == Kind::Built && step != buffers->columns->step()) {
      refuse<ExpiredInputsError>(name, ": these inputs expired when their builder built its next ",
                                 "step, which reuses their memory. clone() inputs to keep them");
    }
  }

  bool lengths_are_bounds() const {
    return buffers ? derived || buffers->lengths_are_bounds(for_attention)
                   : fields.lengths_are_bounds;
  }

  // Null where the container holds the field itself, or the config has no such field.
  Column* column_of(Field field, int of_group) const {
    const FieldInfo& about = info(field);
    const bool shared =
        about.is_table() || about.shape == Shape::Layers || field == Field::request_indices;
    if (!buffers || (derived && !shared)) return nullptr;
    return buffers->columns->find(field, of_group, for_attention);
  }

  py::object tensor(Field field, Side side) {
    const char* const name = info(field).name.on(side);
    begin_read(field, side, name);
    if (Column* const column = column_of(field, group)) return read(*column, side);
    const py::object& own = fields.pair(field).on(side);
    if (own && buffers && side == Side::Host) refuse_in_capture(name);
    if (own || !info(field).by_group()) return or_none(own);
    // Until it is assigned, the plain field shows its group's entry.
    const auto& list = fields.list(field).on(side);
    return static_cast<size_t>(group) < list.size() ? list[group] : py::none();
  }

  py::tuple list(Field field, Side side) {
    begin_read(field, side, info(field).list_name.on(side));
    // A copy: making a tuple may run any finalizer.
    std::vector<py::object> entries = fields.list(field).on(side);
    const int groups = buffers ? buffers->columns->groups() : 0;
    for (int g = 0; g < groups; ++g) {
      Column* const column = column_of(field, g);
      if (column == nullptr) continue;
      py::object entry = read(*column, side);
      if (entry.is_none()) {  // a host side that the step came without
        while (!entries.empty() && entries.back().is_none()) entries.pop_back();
        break;
      }
      entries.resize(groups, py::none());  // which stays for a group of the other kind
      entries[g] = std::move(entry);
    }
    py::tuple result(entries.size());
    for (size_t i = 0; i < entries.size(); ++i) result[i] = entries[i];
    return result;
  }

  py::object extra(Column& column, Side side) {
    check_current(column.name.c_str());
    if (derived && column.shape != Shape::Rows) return py::none();
    buffers->ring().share_with_current_stream();
    return read(column, side);
  }

  void set_tensor(Field field, Side side, py::handle value) {
    check_rebinding(field, info(field).name.on(side));
    if (!value.is_none()) check_tensor(field, side, value, false);
    fields.pair(field).on(side) = borrow(value);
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
        entries.push_back(borrow(value));
        // Every group has tables, but the other fields are for one kind of group.
        if (!value.is_none() || info(field).is_table()) check_tensor(field, side, value, true);
      }
    }
    fields.list(field).on(side).swap(entries);
  }

  void check_side(HostDeviceTensor<const char*> names, Side side, py::handle value) const {
    const dl::Device found = describe(value, names.on(side)).device;
    if (side == Side::Host ? found.is_cpu() : placement.admits(found)) return;
    const bool fits_twin = side == Side::Host || found.is_cpu();
    refuse<PlacementError>(
        names.on(side), " takes a tensor on ",
        side == Side::Host ? "the host" : std::string(py::str(device)), ", but this one is on ",
        attribute_text(value, "device"),
        fits_twin ? text("; it fits ", side == Side::Host ? names.device : names.host) : "");
  }

  // A graph's container says what a capture or a plan has read of it.
  void note_read(const char* name) const {
    if (kind != Kind::Captured || buffers->reads.is_none()) return;
    if (PySet_Add(buffers->reads.ptr(), py::str(name).ptr()) != 0) throw py::error_already_set();
  }

  // Calls `visit` on each reference that could lead back here, for the garbage collector.
  template <class Visit>
  void for_each_reference(Visit visit) {
    for (py::object* held : {&plans, &extras, &owner}) visit(*held);
    for (const auto& carried : Fields::carried()) visit(fields.*carried.member);
  }

  Fields fields{};
  Kind kind = Kind::HandFilled;
  py::object device, config;
  Placement placement;
  int group = 0;
  py::object token;   // stands for the container in an operator's arguments
  py::object extras;  // if hand-filled
  py::object sent;    // likewise: see `container/sides.py`

  // Unless hand-filled.
  py::object owner, buffers_object;
  Buffers* buffers = nullptr;
  int64_t step = 0;
  Phase phase = Phase::Decode;  // of the step, also if `derived`
  Totals totals;
  bool for_attention = false;  // shows the columns that only backends see
  bool derived = false;        // from `next_decode`: it holds all but the step's tables itself
  py::object plans;

 private:
  void begin_read(Field field, Side side, const char* name) const {
    if (!buffers) return;
    check_current(name);
    if (side == Side::Host && info(field).needs_prefix && lengths_are_bounds()) {
      refuse<UnsupportedError>(name, " is known only on the device in this step, whose host ",
                               "lengths are upper bounds (lengths_are_bounds). Read ",
                               info(field).name.device, "; the triton and sdpa backends do");
    }
    buffers->ring().share_with_current_stream();
  }

  void refuse_in_capture(const char* name) const {
    if (buffers->in_capture()) {
      refuse<std::runtime_error>(name, " is a host tensor, and a graph would freeze its values. ",
                                 "Read ", name, "_device, or do the host work in ",
                                 "inputs.planned(key, fn)");
    }
  }

  py::object read(Column& column, Side side) {
    if (side == Side::Host && derived) return py::none();
    if (side == Side::Host && !column.is_constant()) refuse_in_capture(column.name.c_str());
    if (kind == Kind::Built && !column.is_set) return py::none();
    if (kind == Kind::Captured &&
        (buffers->reader == Buffers::Reader::Plan || buffers->in_capture())) {
      note_need(column, side);
    }
    const int64_t length = column.length(totals);
    return side == Side::Host ? buffers->host_view(column, length)
                              : buffers->device_view(column, length, kind == Kind::Captured);
  }

  void note_need(Column& column, Side side) const {
    // A builder's offset is made from the step's own `max_seqlen`. Only an engine that uses
    // `copy_from` can give one that was made for the bucket.
    const bool is_builders = !buffers->columns->has_attention_columns();
    if (column.is(Field::padding_offset) && side == Side::Device && is_builders &&
        buffers->in_capture()) {
      refuse<std::runtime_error>("padding_offset_device depends on the step's own max_seqlen, ",
                                 "which a graph would freeze. Use batch_id_per_token_device and ",
                                 "cu_seqlens_device");
    }
    column.needed[static_cast<int>(phase)] = true;
    if (column.field != Column::kExtra) note_read(column.name.c_str());
  }

  // A builder has no column for a field of any shape, so on its step the engine may assign that.
  void check_rebinding(Field field, const char* name) const {
    check_current(name);
    if (buffers && (kind == Kind::Captured || info(field).shape != Shape::Any)) {
      refuse<py::attribute_error>(
          name, " can't be rebound: it is a view of a fixed buffer, and a graph would go on ",
          "reading that address. Write to it in place, or clone() the inputs");
    }
  }

  void check_tensor(Field field, Side side, py::handle value, bool in_list) const {
    const FieldInfo& about = info(field);
    const auto& names = in_list ? about.list_name : about.name;
    const char* const name = names.on(side);
    check_side(names, side, value);
    const dl::Tensor found = describe(value, name);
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
    if (found.rank == 1 && found.shape[0] > kMaxInt32) {
      refuse(name, " has length ", found.shape[0], ", above int32's ", kMaxInt32);
    }
  }
};

// Python's object. `container/inputs.py` subclasses its type, and hands back what is made here.
struct ContainerObject {
  PyObject ob_base;
  Container container;

  static inline PyTypeObject *base_type = nullptr, *type = nullptr;
  static inline py::handle unknown_name, make_token;

  static py::object make(PyTypeObject* of = type) {
    py::object made = checked(of->tp_alloc(of, 0));
    new (&reinterpret_cast<ContainerObject*>(made.ptr())->container) Container;
    return made;
  }
};

inline Container& container_of(py::handle object) {
  if (!PyObject_TypeCheck(object.ptr(), ContainerObject::base_type)) {
    refuse<py::type_error>("expected PyAttentionInputs, not ", type_name(object));
  }
  return reinterpret_cast<ContainerObject*>(object.ptr())->container;
}

}  // namespace attn_inputs::bindings
