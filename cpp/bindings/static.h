// Finds, in any container, the values that belong in each of `StepCopier`'s columns.
#pragma once

#include "../core/step_copier.h"
#include "container.h"

namespace attn_inputs::bindings {

class StaticBuffers : public Buffers {
 public:
  StaticBuffers(const Setup& setup, int64_t ids_per_slot)
      : Buffers(setup, std::make_unique<StepCopier>(setup.ring, setup.layouts())),
        copier(static_cast<StepCopier&>(*columns)),
        ids_per_slot_(ids_per_slot) {
    for (const Column& column : copier.all) {
      names_.push_back({py::str(column.name), py::str(column.name + "_device")});
    }
  }

  // `completed` is `source` with what attention needs: it fills the gaps, and attention's columns.
  void copy_from(Container& source, Container& completed) {
    const Ring::Turn turn(ring());
    refuse_in_capture();
    if (source.buffers == this) refuse("copy_from was given a view of the same StaticInputs");
    check_views_in_place();
    // The wait comes first: another thread could move the source's memory while it lasts.
    Loader loader(ring(), ids_per_slot_);
    source.check_current("copy_from");
    check_all_have_columns(source);
    Owners owners;
    find_loads(source, completed, owners);
    if (source.buffers) {
      source.buffers->ring().share_with_current_stream();
      owners.on_device.push_back(source.owner);
    }

    expire_views();
    rest_version_ = version(kRest);
    copier.lengths_are_bounds[false] = source.lengths_are_bounds();
    copier.lengths_are_bounds[true] = completed.lengths_are_bounds();
    copier.add_loads(loader, ids_per_slot_);
    for (const py::object& owner : owners.on_device) ring().keep(owner_of(owner));
    loader.send();
    copier.finish();
  }

  StepCopier& copier;

 private:
  // What keeps the loads' memory alive. The host's is read during the call, and the device's later.
  struct Owners {
    std::vector<py::object> on_host, on_device;
  };

  // Resizing or moving a view counts as a write to it, so the views are only examined after one.
  void check_views_in_place() {
    if (!lengths_were_written() && version(kRest) == rest_version_) return;
    if (const Column* const moved = find_moved_view()) {
      refuse<std::runtime_error>(moved->name, "_device of a view has moved: it was resized or ",
                                 "given other memory, so a graph may read a stale address. Make ",
                                 "a new StaticInputs and capture again");
    }
  }

  // Refuses a tensor of the source's own that would be dropped in silence.
  void check_all_have_columns(Container& source) const {
    for (int index = 0; index < kFieldCount; ++index) {
      const auto field = static_cast<Field>(index);
      if (info(field).shape == Shape::Layers) continue;
      const auto check = [&](const py::object& tensor, int group) {
        if (!tensor || tensor.is_none() || copier.find(field, group)) return;
        if (describe(tensor, info(field).name.host).items() > 0) refuse_field(field, group);
      };
      for (const Side side : {Side::Host, Side::Device}) {
        const size_t listed =
            info(field).by_group() ? source.fields.list(field).on(side).size() : 0;
        for (size_t g = 0; g < listed; ++g) check(source.fields.list(field).on(side)[g], g);
        if (listed == 0) check(source.fields.pair(field).on(side), source.group);
      }
    }
  }

  [[noreturn]] void refuse_field(Field field, int group) const {
    const std::string has = text("the source has ", info(field).name.host);
    if (!info(field).by_group()) {
      refuse(has, ", but StaticInputs has no buffer for it; pass combo_positions_per_token");
    }
    if (copier.groups() == 0) refuse(has, ", but the config has no cache group");
    check_groups(group + 1);
    refuse(has, " for group ", group, ", which is not a ",
           field == Field::slot_mapping ? "CacheGroup" : "StateGroup", " in the config");
  }

  void find_loads(Container& source, Container& completed, Owners& owners) {
    const Phase phase = source.fields.is_target_verify ? Phase::TargetVerify
                        : source.fields.is_prefill     ? Phase::Prefill
                                                       : Phase::Decode;
    for (const Column& column : copier.all) {
      Load& load = copier.loads[copier.index_of(column)] = {};
      if (column.is_constant()) continue;
      if (!column.for_attention) load = find(source, column, owners);
      if (!load.is_set() && (column.for_attention || &completed != &source)) {
        load = find(completed, column, owners);
        load.fills_gap = true;
      }
      const bool is_idle = source.buffers && source.totals.rows == 0;
      if (!load.is_set() && column.needed[static_cast<int>(phase)] &&
          column.field != Column::kExtra && !is_idle) {
        refuse("the source has neither ", column.name, " nor ", column.name, "_device",
               kFields[column.field].by_group() ? text(" for cache group ", column.group) : "",
               ", but a graph of its phase, or a plan, reads it");
      }
      if (load.host) StepCopier::check_fit(column, *load.host);
      if (load.device) StepCopier::check_fit(column, *load.device);
    }
  }

  Load find(Container& source, const Column& column, Owners& owners) {
    const py::handle name = names_[copier.index_of(column)].host;
    const bool is_extra = column.field == Column::kExtra;
    Column* const theirs = !is_extra
                               ? source.column_of(static_cast<Field>(column.field), column.group)
                           : source.buffers ? source.buffers->find_extra(name)
                                            : nullptr;
    if (theirs) return in_column(source, *theirs, column);

    Load load;
    for (const Side side : {Side::Host, Side::Device}) {
      py::object tensor = own_tensor(source, column, side);
      if (!tensor || tensor.is_none()) continue;
      dl::Tensor found = describe(tensor, column.name.c_str());
      const bool flattens = is_extra && found.rank > 1;
      if (copier.holds(found.data) || (flattens && !found.is_contiguous())) {
        tensor = tensor.attr("contiguous")().attr("clone")();  // the load would overwrite it
        found = describe(tensor, column.name.c_str());
      }
      const std::optional<Strided> values = values_in(found, column, side);
      const bool on_host = side == Side::Host || is_host_memory(column, found.device);
      (on_host ? load.host : load.device) = values;
      (on_host ? owners.on_host : owners.on_device).push_back(std::move(tensor));
    }
    return load;
  }

  // A `by_group` list wins over the plain field.
  py::object own_tensor(Container& source, const Column& column, Side side) const {
    if (column.field == Column::kExtra) {
      if (source.buffers) return {};
      return py::getattr(source.extras, names_[copier.index_of(column)].on(side), py::none());
    }
    const auto field = static_cast<Field>(column.field);
    const py::object& plain = source.fields.pair(field).on(side);
    if (!info(field).by_group()) return plain;
    const auto& list = source.fields.list(field).on(side);
    check_groups(static_cast<int64_t>(list.size()));
    if (!list.empty())
      return static_cast<size_t>(column.group) < list.size() ? list[column.group] : py::object();
    if (!plain || plain.is_none()) return {};
    const bool stacked = column.is_table() && describe(plain, column.name.c_str()).rank == 3;
    return stacked || column.group == source.group ? plain : py::object();
  }

  std::optional<Strided> values_in(dl::Tensor tensor, const Column& column, Side side) const {
    const dl::Tensor& form = form_of(column);
    const auto name = [&] { return column.name + (side == Side::Host ? "" : "_device"); };
    if (column.is_table() && tensor.rank == 3) {
      check_groups(tensor.shape[0]);
      if (column.group >= tensor.shape[0]) return std::nullopt;
      tensor.data += column.group * tensor.strides[0] * tensor.item_bytes();
      ++tensor.shape, ++tensor.strides, --tensor.rank;
    }
    // Assignment checked a field, but a tensor can be changed in place.
    if (!(tensor.dtype == form.dtype) || (side == Side::Host && !tensor.device.is_cpu())) {
      refuse(name(), " doesn't have the dtype or the device of its buffer");
    }
    if (tensor.rank != form.rank) {
      refuse(name(), " is ", tensor.rank, "-D, which doesn't fit its buffer",
             column.shape == Shape::Any ? "; flatten it, token by token" : "");
    }
    const int64_t *shape = tensor.shape, *strides = tensor.strides;
    if (column.is_table()) return Strided{tensor.data, shape[0], shape[1], strides[0], strides[1]};
    if (!std::equal(shape + 1, shape + tensor.rank, form.shape + 1)) {
      refuse(name(), " doesn't have the trailing shape that the config gives it");
    }
    return Strided{tensor.data, 1, tensor.items(), 0, tensor.rank == 1 ? strides[0] : 1};
  }

  Load in_column(Container& source, Column& theirs, const Column& column) const {
    if ((source.kind == Kind::Built && !theirs.is_set) ||
        (source.derived && theirs.field == Column::kExtra && theirs.shape != Shape::Rows))
      return {};
    if (theirs.padding != column.padding && column.is_needed()) {
      refuse(column.name, " is padded differently in the source's config and in this one");
    }
    Buffers& buffers = *source.buffers;
    const int64_t length = theirs.length(source.totals);
    const auto whole = [&](const char* data) {
      return theirs.is_table() ? Strided{data, length, theirs.width, theirs.width}
                               : Strided{data, 1, length * theirs.width};
    };
    Load load;
    if (is_host_memory(column, buffers.place)) return load.host = whole(theirs.device), load;
    load.device = whole(theirs.device);
    if (source.derived || theirs.host_source == HostSource::Unknown) return load;
    // A host side that was read may have been edited, and a graph's runs on into padding.
    if (buffers.columns->host_was_read(theirs) || source.kind == Kind::Captured) {
      load.host = whole(buffers.host_data(theirs, length));
    } else if (theirs.host_source == HostSource::BlockRows) {
      load.block_rows = buffers.columns.get();
    } else {
      load.host = theirs.host_values;
    }
    return load;
  }

  // Whether a device side is the CPU's, while these buffers are on a GPU.
  bool is_host_memory(const Column& column, dl::Device found) const {
    if (found == place) return false;
    if (found.is_cpu()) return true;
    refuse<PlacementError>(column.name, "_device is on GPU ", found.index,
                           ", but the buffers are on ", std::string(py::str(device)));
  }

  void check_groups(int64_t count) const {
    if (count <= copier.groups()) return;
    refuse("the source has ", count, " cache groups, but the config has ", copier.groups());
  }

  int64_t ids_per_slot_;
  std::vector<HostDeviceTensor<py::object>> names_;  // by column
  int64_t rest_version_ = version(kRest);
};

inline py::object call_copy_from(py::handle self, Arguments arguments) {
  unwrap<StaticBuffers>(self).copy_from(container_of(arguments[0]), container_of(arguments[1]));
  return py::none();
}

inline void bind_static(py::module_& module) {
  py::class_<StaticBuffers, Buffers> type(module, "StaticBuffers");
  type.def(py::init<const Buffers::Setup&, int64_t>(), "setup"_a, "ids_per_slot"_a)
      .def("loaded_lengths", [](const StaticBuffers& buffers) {
        std::vector<std::optional<int64_t>> lengths;
        for (const Column& column : buffers.copier.all) {
          lengths.push_back(column.is_set ? std::optional(buffers.copier.loaded_length(column))
                                          : std::nullopt);
        }
        return lengths;
      });
  add_fast_method<call_copy_from, 2>(type, "copy_from");
}

}  // namespace attn_inputs::bindings
