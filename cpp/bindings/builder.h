// Reads a builder's arguments for `StepWriter`.
#pragma once

#include "../core/step_writer.h"
#include "container.h"
#include "extras.h"

namespace attn_inputs::bindings {

class StepBuffers : public Buffers {
 public:
  StepBuffers(const Setup& setup, std::unique_ptr<StepWriter> table, std::vector<Memory> held,
              py::object convert_extra)
      : Buffers(setup, std::move(table)),
        writer(static_cast<StepWriter&>(*columns)),
        held_(std::move(held)),
        convert_extra_(std::move(convert_extra)) {}

  void assign(py::handle request, py::handle ids, py::handle group) {
    const Ring::Turn turn(ring());
    const int64_t index = stored_group(group);
    const Argument argument = row_of_blocks("block_ids", index);
    writer.store.assign(read_integer(request, "request_index"), index,
                        [&](Ints& row) { read_integers(ids, argument, row); });
  }

  void append(py::handle requests, py::handle ids, py::handle group) {
    const Ring::Turn turn(ring());
    const int64_t index = stored_group(group);
    const int64_t room = writer.store.groups()[index].longest_row() * writer.store.max_requests();
    const char* const limit = "the most that all requests may hold, ";
    read_one_or_more(requests, {"request_indices", room, limit}, requests_);
    read_one_or_more(ids, {"block_ids", room, limit}, ids_);
    writer.store.append(requests_, ids_, index);
  }

  void release(py::handle request) {
    const Ring::Turn turn(ring());
    writer.release(read_integer(request, "request_index"));
  }

  void set_num_blocks(int64_t group, int32_t count, py::object grown_config) {
    const Ring::Turn turn(ring());
    if (in_capture()) refuse<std::runtime_error>("set_num_blocks can't be called in a capture");
    writer.set_num_blocks(group, count);
    config = std::move(grown_config);
  }

  // The arguments of `InputsBuilder`'s three calls, in order.
  struct Call {
    py::handle owner, phase, input_lengths, prefix_lengths, request_indices, block_ids,
        block_ids_by_group, extras, unconfirmed, lookahead;
  };

  py::object build(py::handle self, const Call& call) {
    const Ring::Turn turn(ring());
    refuse_in_capture();
    if (raises_reports) raise_reports();
    const int64_t number = read_integer(call.phase, "phase");
    if (number < 0 || number >= kPhaseCount) refuse("there is no phase ", number);
    const auto phase = static_cast<Phase>(number);
    read_lengths(phase, call);
    read_blocks(call);
    writer.check();
    read_extras(call.extras);

    py::object made = ContainerObject::make();
    Loader loader(ring());
    if (blank) refuse_in_capture();  // begun by another thread during the wait
    expire_views();
    writer.upload(loader);
    container_of(made).attach(Kind::Built, call.owner, self, *this, phase,
                              writer.current().lengths.totals);
    return made;
  }

  void raise_reports() { writer.keeper.raise_reports(writer.step(), raises_reports); }

  StepWriter& writer;
  bool raises_reports = true;  // else `build` never fails over rows that the device has refused

 private:
  Argument per_row(const char* name) const {
    return {name, writer.limits.max_batch_size, "max_batch_size="};
  }
  Argument row_of_blocks(const char* name, int64_t group) const {
    return {name, writer.store.groups()[group].longest_row(), "the longest padded row, "};
  }

  int64_t stored_group(py::handle group) const {
    if (writer.reads_engine_tables()) {
      refuse<std::runtime_error>("this builder reads the engine's own block_tables; write the ",
                                 "blocks there");
    }
    const int64_t index = read_integer(group, "group");
    writer.store.checked_group(index);
    return index;
  }

  void read_lengths(Phase phase, const Call& call) {
    Step& next = writer.next;
    Ints &input = next.lengths.input, &prefix = next.lengths.prefix;
    if (phase != Phase::Decode) read_integers(call.input_lengths, per_row("input_lengths"), input);
    if (phase == Phase::Prefill && call.prefix_lengths.is_none()) {
      prefix.assign(input.size(), 0);
    } else {
      read_integers(call.prefix_lengths, per_row("prefix_lengths"), prefix);
    }
    if (phase == Phase::Decode) input.assign(prefix.size(), 1);

    next.lookahead = read_count(call.lookahead, "lookahead");
    const bool one_for_all = !is_list_or_tuple(call.unconfirmed) && is_single(call.unconfirmed);
    if (one_for_all) {
      const int32_t count = read_count(call.unconfirmed, "unconfirmed");
      next.unconfirmed.assign(count > 0 ? input.size() : 0, count);
    } else {
      read_integers(call.unconfirmed, per_row("unconfirmed"), next.unconfirmed);
      if (next.unconfirmed.size() != input.size()) {
        refuse("the step has ", input.size(), " rows, but unconfirmed has ",
               next.unconfirmed.size());
      }
    }
  }

  static bool is_single(py::handle value) {
    if (PyLong_Check(value.ptr())) return true;
    const auto array = as_integer_array(value, {"unconfirmed"});
    return array ? array->rank == 0 : !PyRange_Check(value.ptr());
  }

  int32_t read_count(py::handle value, const char* name) const {
    const int64_t count = read_integer(value, name), limit = writer.limits.max_seq_len;
    if (count < 0 || count > limit) {
      refuse(name, " is ", std::string(py::str(value)), ", outside 0 to max_seq_len=", limit);
    }
    return static_cast<int32_t>(count);
  }

  void read_blocks(const Call& call) {
    Step& next = writer.next;
    const py::handle table = call.block_ids, tables = call.block_ids_by_group;
    const int groups = writer.groups();
    const int given = !table.is_none() + !tables.is_none();
    next.stateful = !call.request_indices.is_none();
    const bool lacks = given + next.stateful == 0 && groups > 0 && !next.lengths.input.empty();
    if (writer.reads_engine_tables() && (given > 0 || lacks)) {
      refuse("this builder reads the engine's own block_tables, so pass request_indices alone");
    }
    if (given + next.stateful > 1 || lacks) {
      refuse("pass exactly one of request_indices, block_ids and block_ids_by_group",
             lacks ? ". A warm-up that sizes the cache needs blocks too: start with a small cache, "
                     "then call set_num_blocks"
                   : "");
    }
    next.given_ends.clear();
    if (next.stateful) {
      return read_integers(call.request_indices, per_row("request_indices"), next.request_indices);
    }
    // `StaticInputs` may still show the ids of an earlier step.
    if (next.given_ids.use_count() != 1) next.given_ids = std::make_shared<Ints>();
    if (!table.is_none()) {
      if (groups != 1) {
        refuse("block_ids is for one cache group, but the config has ", groups,
               groups > 1 ? "; pass block_ids_by_group" : "");
      }
      read_group(table, "block_ids", 0);
    } else if (!tables.is_none()) {
      if (!is_list_or_tuple(tables) && !as_integer_array(tables, {"block_ids_by_group"})) {
        refuse<py::type_error>("block_ids_by_group must be a list of tables, not ",
                               type_name(tables));
      }
      if (py::len(tables) != static_cast<size_t>(groups)) {
        refuse("block_ids_by_group has ", py::len(tables), " tables, but the config has ", groups,
               " cache groups");
      }
      for (int group = 0; group < groups; ++group) {
        const py::object one = tables[py::int_(group)];
        read_group(one, text("block_ids_by_group[", group, "]").c_str(), group);
      }
    }
  }

  void read_group(py::handle table, const char* name, int group) {
    Step& next = writer.next;
    read_table(table, static_cast<int64_t>(next.lengths.input.size()), row_of_blocks(name, group),
               *next.given_ids, next.given_ends);
  }

  void read_extras(py::handle given) {
    const size_t first = columns->all.size() - extras.size();  // they are the last columns
    for (size_t i = first; i < columns->all.size(); ++i) was_given_[i - first] = false;
    if (!given.is_none()) {
      if (!PyDict_Check(given.ptr()) && !py::hasattr(given, "keys")) {
        refuse<py::type_error>("extras must map names to values, not be a ", type_name(given));
      }
      const Totals& totals = writer.next.lengths.totals;
      for (const auto& [key, item] : py::dict(borrow(given))) {
        const py::object name = borrow(key), value = borrow(item);
        Column* const column = find_extra(name);
        const auto read = [&](py::handle from) {
          return column && extra_reader_.read(from, form_of(*column), column->length(totals),
                                              writer.extras[columns->index_of(*column)]);
        };
        if (!read(value) && !read(convert_extra_(name, value, totals.rows, totals.tokens))) {
          throw std::logic_error("an extra was converted to the wrong form");
        }
        was_given_[columns->index_of(*column) - first] = true;
      }
    }
    for (size_t i = first; i < columns->all.size(); ++i) {
      if (!was_given_[i - first]) writer.extras[i].clear();
    }
  }

  std::vector<Memory> held_;
  ExtraReader extra_reader_;
  py::object convert_extra_;
  std::vector<char> was_given_ = std::vector<char>(extras.size());
  Ints requests_, ids_;
};

// What a runner needs of a step: its phase, rows and tokens, and the device sides of the fields
// that the engine has set on it, or None.
inline py::object current_step(py::handle self, Arguments arguments) {
  Container& inputs = container_of(arguments[0]);
  if (inputs.kind != Kind::Built || inputs.derived || !inputs.buffers_object.is(self)) {
    refuse(
        "run takes the step that the runner's builder built last; these inputs are a clone, "
        "hand-filled, from next_decode, or another builder's. StaticInputs.copy_from loads those");
  }
  inputs.check_current("run");
  if (inputs.group != 0) refuse("run takes the step itself, not for_group(", inputs.group, ")");
  if (inputs.buffers->in_capture()) refuse<std::runtime_error>("run can't be called in a capture");
  inputs.buffers->ring().share_with_current_stream();

  py::object loose = py::none();
  for (int index = 0; index < kFieldCount; ++index) {
    if (kFields[index].shape != Shape::Any) continue;
    const char* const name = kFields[index].name.host;
    const auto& [host, twin] = inputs.fields.pair(static_cast<Field>(index));
    if (twin && !twin.is_none()) {
      if (loose.is_none()) loose = py::dict();
      loose[name] = twin;
    } else if (host && !host.is_none()) {
      refuse(name, " has no device side; call pair(\"", name, "\").upload()");
    }
  }
  return py::make_tuple(static_cast<int>(inputs.phase), inputs.totals.rows, inputs.totals.tokens,
                        loose);
}

// block_size, num_blocks, kernel blocks in a block, window, width, is a state group
using GroupNumbers = std::tuple<int32_t, int32_t, int32_t, int32_t, int32_t, bool>;

inline std::unique_ptr<StepBuffers> make_step_buffers(
    const Buffers::Setup& setup, std::tuple<int32_t, int32_t, int32_t> limits,
    const std::vector<GroupNumbers>& numbers, const std::vector<py::object>& request_tables,
    py::handle shown, py::handle faults, py::handle records, py::handle reports, py::handle tables,
    std::pair<py::object, py::object> one_token, int64_t ids_per_slot, py::object convert_extra) {
  std::vector<Memory> held;
  const auto hold = [&](py::handle tensor) { return held.emplace_back(tensor); };
  std::vector<CacheGroup> groups;
  for (const GroupNumbers& group : numbers)
    groups.push_back(std::make_from_tuple<CacheGroup>(group));

  WriterMemory memory;
  for (const py::handle table : request_tables) {
    const Memory ids = hold(table);
    memory.request_tables.push_back(
        {ids.items<int32_t>(), ids.tensor().strides[0], ids.tensor().shape[1]});
  }
  memory.shown = hold(shown).items<int32_t>();
  memory.faults = faults.is_none() ? nullptr : hold(faults).items<int32_t>();
  const Memory lengths = hold(records);
  memory.records = {lengths.items<int32_t>(), hold(reports).items<int64_t>(),
                    lengths.tensor().items() - 1};
  memory.tables = hold(tables).items<TablePlace>();
  memory.one_token = {hold(one_token.first).data(), hold(one_token.second).data()};
  memory.one_token_bytes = held.back().tensor().shape[1];
  memory.ids_per_slot = ids_per_slot;
  const auto [rows, tokens, longest] = limits;
  auto writer =
      std::make_unique<StepWriter>(setup.ring, setup.layouts(), Limits{rows, tokens, longest},
                                   std::move(groups), std::move(memory));
  return std::make_unique<StepBuffers>(setup, std::move(writer), std::move(held),
                                       std::move(convert_extra));
}

inline py::object call_build(py::handle self, Arguments a) {
  return unwrap<StepBuffers>(self).build(
      self, {a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]});
}
inline py::object call_assign(py::handle self, Arguments a) {
  return unwrap<StepBuffers>(self).assign(a[0], a[1], a[2]), py::none();
}
inline py::object call_append(py::handle self, Arguments a) {
  return unwrap<StepBuffers>(self).append(a[0], a[1], a[2]), py::none();
}
inline py::object call_release(py::handle self, Arguments a) {
  return unwrap<StepBuffers>(self).release(a[0]), py::none();
}

inline void bind_builder(py::module_& module) {
  py::object floating = py::module_::import("numpy").attr("floating");
  ExtraReader::numpy_floating = reinterpret_cast<PyTypeObject*>(floating.release().ptr());
  module.attr("REQUEST_BYTES") = sizeof(RequestBlocks) + sizeof(WritePosition);
  py::class_<StepBuffers, Buffers> type(module, "StepBuffers");
  type.def(py::init(&make_step_buffers), "setup"_a, "limits"_a, "groups"_a, "request_tables"_a,
           "shown"_a, "faults"_a, "records"_a, "reports"_a, "tables"_a, "one_token"_a,
           "ids_per_slot"_a, "convert_extra"_a)
      .def_readwrite("raises_reports", &StepBuffers::raises_reports)
      .def("set_num_blocks", &StepBuffers::set_num_blocks)
      .def("raise_reports", &StepBuffers::raise_reports)
      .def("take_refusals", [](StepBuffers& buffers) {
        return buffers.writer.keeper.take_refusals(buffers.writer.step());
      });
  add_fast_method<call_build, 10>(type, "build");
  add_fast_method<call_assign, 3>(type, "assign");
  add_fast_method<call_append, 3>(type, "append");
  add_fast_method<call_release, 1>(type, "release");
  add_fast_method<current_step, 1>(type, "current_step");
}

}  // namespace attn_inputs::bindings
