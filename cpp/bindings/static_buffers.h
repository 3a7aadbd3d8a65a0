// `StaticInputs`' buffers: load any container as it is, in one launch.
#pragma once

#include "static_sources.h"

namespace attn_inputs::bindings {

class StaticBuffers : public Buffers {
 public:
  // `ids_per_slot` is the room for host tables in one upload; it holds at least a whole row.
  StaticBuffers(std::shared_ptr<Ring> ring, const Layout& layout, py::object allocate_host,
                py::object config, py::object device, int64_t ids_per_slot)
      : Buffers(std::move(ring), layout, std::move(allocate_host), std::move(config),
                std::move(device)),
        max_seq_len_(this->config.attr("max_seq_len").cast<int32_t>()),
        ids_per_slot_(ids_per_slot),
        states_(buffers_.size()),
        loads_(buffers_.size()) {}

  // Returns the source's rows, its tokens, and those of its longest row. `view` may be null.
  std::tuple<int64_t, int64_t, int32_t> copy_from(Inputs& source, const Inputs* view) {
    const Ring::Turn turn(ring());
    refuse_in_capture();
    if (source.buffers == this) refuse("copy_from was given a view of the same StaticInputs");
    check_views_in_place();
    // The wait comes first: another thread could move the source's memory while it lasts.
    Slot slot = ring().acquire();
    source.check_current("copy_from");
    const Phase phase = source.fields.is_target_verify ? Phase::TargetVerify
                        : source.fields.is_prefill     ? Phase::Prefill
                                                       : Phase::Decode;
    const Totals totals = find_loads(source, phase);
    if (view != nullptr) check_fit(*view, phase, totals);
    if (source.buffers) source.buffers->ring().share_with_current_stream();

    begin_step();
    add_tables(slot);
    add_flat_fields(slot);
    keep_host_tables(source);
    if (source.buffers) ring().keep(source.owner);
    for (const Load& load : loads_) {
      if (load.device.owner) ring().keep(load.device.owner);
    }
    ring().launch(slot);
    for (const Buffer& buffer : buffers_) {
      const Strided& values = load_of(buffer).chosen().values;
      state_of(buffer) = {values.rows, values.columns};
    }
    std::fill(loads_.begin(), loads_.end(), Load{});
    return {totals.rows, totals.tokens, totals.max_input};
  }

  void note_graph_read(Buffer& buffer, py::handle view, int64_t length) override {
    const auto is_this = [&](const HandedOut& entry) { return entry.view.is(view); };
    if (std::none_of(handed_out_.begin(), handed_out_.end(), is_this)) {
      handed_out_.push_back({py::reinterpret_borrow<py::object>(view), &buffer, length});
    }
    check_every_view_ = true;
  }

 private:
  struct State {
    int64_t rows = 0, columns = 0;  // the part of a table that may hold ids
  };
  struct Load {
    Source host, device;
    const Source& chosen() const { return device ? device : host; }
  };
  struct HandedOut {
    py::object view;
    const Buffer* buffer;
    int64_t length;
  };

  State& state_of(const Buffer& buffer) { return states_[&buffer - buffers_.data()]; }
  Load& load_of(const Buffer& buffer) { return loads_[&buffer - buffers_.data()]; }

  // After a capture, every view is checked. From then on they take turns, to bound the cost.
  void check_views_in_place() {
    constexpr size_t kPerCall = 24;
    const size_t all = handed_out_.size();
    for (size_t left = check_every_view_ ? all : std::min(all, kPerCall); left > 0; --left) {
      const HandedOut& entry = handed_out_[next_checked_];
      if (!is_intact(entry.view, *entry.buffer, entry.length)) {
        refuse<std::runtime_error>(entry.buffer->field().name.device, " of a view has moved: it ",
                                   "was resized or given other memory, so a graph may read a ",
                                   "stale address. Make a new StaticInputs and capture again");
      }
      next_checked_ = (next_checked_ + 1) % all;
    }
    check_every_view_ = false;
  }

  Totals find_loads(Inputs& source, Phase phase) {
    if (source.group_count() > groups()) {
      refuse("the source has ", source.group_count(), " cache groups, but the config has ",
             groups());
    }
    check_unbuffered_fields(source);
    SourceFinder finder(source);
    Totals totals;
    for (const Buffer& buffer : buffers_) {
      Load& load =
          load_of(buffer) = {finder.find(buffer, Side::Host), finder.find(buffer, Side::Device)};
      if (buffer.field().shape == Shape::Layers) {
        check_layers(buffer, load.host);
        load = {};
        continue;
      }
      if (load.device && !(load.device.device == ring().device())) {
        if (!load.device.device.is_cpu()) {
          refuse<PlacementError>(buffer.field().name.device, " is on GPU ",
                                 load.device.device.index, ", but the buffers are on ",
                                 std::string(py::str(device)));
        }
        load = {std::move(load.device), {}};
      }
      if (load.device.owner && holds(load.device.values.data)) {  // the load would overwrite it
        load.device =
            SourceFinder::in_tensor(load.device.owner.attr("clone")(), buffer, Side::Device);
      }
      if (!load.chosen() && buffer.needed[static_cast<int>(phase)]) {
        refuse("the source has neither ", buffer.field().name.host, " nor ",
               buffer.field().name.device,
               buffer.field().by_group() ? text(" for cache group ", buffer.group) : "",
               ", but a graph of its phase, or a plan, reads it");
      }
      check_fit(buffer, load.host.values);
      check_fit(buffer, load.device.values);
      measure(buffer, load.chosen().values, totals);
    }
    totals.tokens = std::max(totals.tokens, source.fields.total_tokens);
    // RTP-LLM sets no maxima, and in decode its `input_lengths` are the prompts'.
    totals.max_input =
        longest(source.fields.max_seqlen, Field::input_lengths, phase != Phase::Decode);
    totals.max_kv = longest(source.fields.max_kv_seqlen, Field::kv_lengths, true);
    if (totals.max_kv > max_seq_len_) {
      refuse("the source has a row of ", totals.max_kv,
             " tokens, above max_seq_len=", max_seq_len_);
    }
    return totals;
  }

  // A scalar if it is set, or else the largest of its field's host side.
  int32_t longest(int64_t scalar, Field field, bool use_field) {
    const Strided& lengths = load_of(*find(field, 0)).host.values;
    const auto* const values = reinterpret_cast<const int32_t*>(lengths.data);
    auto most = static_cast<int32_t>(scalar);
    for (int64_t i = 0; scalar == 0 && use_field && i < lengths.columns; ++i) {
      most = std::max(most, values[i * lengths.column_stride]);
    }
    return most;
  }

  // The buffers lie one after another.
  bool holds(const char* address) const {
    const Buffer& last = buffers_.back();
    return address >= buffers_.front().device.data() &&
           address < last.device.data() + last.capacity * last.row_bytes();
  }

  static void check_fit(const Buffer& buffer, const Strided& values) {
    const FieldInfo& field = buffer.field();
    if (field.is_table() && (values.rows > buffer.capacity || values.columns > buffer.width)) {
      refuse(field.name.host, " of group ", buffer.group, " is ", values.rows, " x ",
             values.columns, ", but the config has room for ", buffer.capacity, " x ",
             buffer.width);
    }
    if (!field.is_table() && values.columns > buffer.items()) {
      refuse(field.name.host, " has ", values.columns, " entries, but the config has room for ",
             buffer.items());
    }
  }

  static void check_fit(const Inputs& view, Phase phase, Totals totals) {
    if (totals.rows > view.totals.rows || totals.tokens > view.totals.tokens ||
        totals.max_input > view.totals.max_input) {
      refuse("a step of ", totals.rows, " rows and ", totals.tokens, " tokens, at most ",
             totals.max_input, " a row, doesn't fit a view of ", view.totals.rows, ", ",
             view.totals.tokens, " and ", view.totals.max_input);
    }
    if (totals.rows > 0 && phase != view.phase) refuse("the step and the view differ in phase");
  }

  static void measure(const Buffer& buffer, const Strided& values, Totals& totals) {
    const Shape shape = buffer.field().shape;
    if (shape == Shape::Tokens || shape == Shape::Any) {
      totals.tokens = std::max(totals.tokens, (values.columns + buffer.width - 1) / buffer.width);
    } else {
      const int64_t length = buffer.field().is_table() ? values.rows : values.columns;
      totals.rows = std::max(totals.rows, length - (shape == Shape::Bounds));
    }
  }

  // A field that the config gave no buffer would otherwise be dropped in silence.
  void check_unbuffered_fields(Inputs& source) {
    const auto unbuffered = [&](Field field) {
      if (find(field, 0) != nullptr) return false;
      for (const Side side : {Side::Host, Side::Device}) {
        const py::object tensor = source.tensor(field, side);
        if (!tensor.is_none() && describe(tensor, info(field).name.on(side)).items() > 0)
          return true;
      }
      return false;
    };
    if (unbuffered(Field::combo_position_ids)) {
      refuse(
          "the source has combo_position_ids, which have no buffer; pass "
          "StaticInputs(config, combo_positions_per_token=...)");
    }
    if (groups() > 1 && unbuffered(Field::kv_cache_layer_to_group)) {
      refuse("the source has kv_cache_layer_to_group, but the config has no layer_to_group");
    }
    if (groups() > 0) return;
    for (int index = 0; index < kFieldCount; ++index) {
      if (kFields[index].by_group() && unbuffered(static_cast<Field>(index))) {
        refuse("the source has ", kFields[index].name.host, ", but the config has no cache group");
      }
    }
  }

  static void check_layers(const Buffer& buffer, const Source& source) {
    if (source.values.columns == 0) return;
    const auto* ours = reinterpret_cast<const int32_t*>(buffer.host.data());
    const auto* theirs = reinterpret_cast<const int32_t*>(source.values.data);
    bool same = source.values.columns == buffer.capacity;
    for (int64_t layer = 0; same && layer < buffer.capacity; ++layer) {
      same = ours[layer] == theirs[layer * source.values.column_stride];
    }
    if (!same) refuse("the source's kv_cache_layer_to_group is not the config's layer_to_group");
  }

  void add_tables(Slot& slot) {
    int64_t room = ids_per_slot_;
    for (Buffer& buffer : buffers_) {
      if (!buffer.field().is_table()) continue;
      State& state = state_of(buffer);
      const Load& load = load_of(buffer);
      const Strided table = load.chosen().values;
      // Until the last upload is launched, both the old and the new ids may be there.
      state.rows = std::max(state.rows, table.rows);
      state.columns = std::max(state.columns, table.columns);
      add_table(slot, buffer, table, !load.device, room);
    }
  }

  // A host table that the slot can't hold goes ahead, some rows at a time.
  void add_table(Slot& slot, const Buffer& buffer, Strided rest, bool on_host, int64_t& room) {
    const State& state = state_of(buffer);
    for (int64_t first = 0;;) {
      Strided part = rest;
      if (on_host && part.columns > 0) {
        part.rows = std::min(rest.rows, room / part.columns);
        room -= part.rows * part.columns;
        part = pack(part, sizeof(int32_t), slot.take(part.rows * part.columns * sizeof(int32_t)),
                    part.columns);
        part.data = slot.staged(part.data);
      }
      const bool last = part.rows == rest.rows;
      slot.add(CopyJob{part.data, buffer.device.data() + first * buffer.row_bytes(),
                       sizeof(int32_t), part.rows, part.columns, part.row_stride,
                       part.column_stride, buffer.width, last ? state.rows - first : part.rows,
                       state.columns, 0, false});
      if (last) return;
      ring().launch(slot);
      slot = ring().acquire();
      room = ids_per_slot_;
      first += part.rows;
      rest.rows -= part.rows;
      rest.data += part.rows * rest.row_stride * sizeof(int32_t);
    }
  }

  void add_flat_fields(Slot& slot) {
    const auto keep_host = [&](Buffer& buffer, bool staged) {
      const Strided& values = load_of(buffer).host.values;
      const int64_t item_bytes = buffer.field().item_bytes, bytes = values.columns * item_bytes;
      buffer.host_values =
          pack(values, item_bytes, staged ? slot.take(bytes) : slot.take_unstaged(bytes),
               values.columns);
    };
    for (Buffer& buffer : buffers_) {
      const Load& load = load_of(buffer);
      if (buffer.field().is_table()) continue;
      if (load.device) {
        slot.add(buffer.copy_from(load.device.values));
        if (!load.host) buffer.host_kind = Buffer::Host::Unknown;
      } else if (buffer.field().shape != Shape::Layers) {
        keep_host(buffer, true);
        slot.add(buffer.copy_from(
            {slot.staged(buffer.host_values.data), 1, buffer.host_values.columns}));
      }
    }
    for (Buffer& buffer : buffers_) {
      const Load& load = load_of(buffer);
      if (!buffer.field().is_table() && load.device && load.host) keep_host(buffer, false);
    }
  }

  // Tables are large and their host side is seldom wanted, so it is kept only once it has been.
  void keep_host_tables(const Inputs& source) {
    for (Buffer& buffer : buffers_) {
      const Load& load = load_of(buffer);
      if (!buffer.field().is_table() || !load.chosen()) continue;
      if (source.kind != Inputs::Kind::Step && !load.host) {
        buffer.host_kind = Buffer::Host::Unknown;
      } else if (!buffer.host) {
        buffer.host_kind = Buffer::Host::Callback;
      } else {
        buffer.host_values = (load.host ? load.host : load.device).values;
        if (!load.host) {  // a builder's, laid out as its device side is
          Buffer& theirs = *source.buffers->find(buffer.id, buffer.group);
          buffer.host_values.data = source.buffers->host_data(theirs, source.totals.rows);
        }
        host_data(buffer, 0);
      }
    }
  }

  // The first read ever. The source may have changed since, so only the device still knows.
  int64_t write_host_table(Buffer& buffer, char* out) override {
    const int64_t rows = state_of(buffer).rows;
    const py::object table = device_view(buffer, rows).attr("cpu")();
    const char* const values = describe(table, buffer.field().name.host).data;
    return write_host_values(buffer, {values, rows, buffer.width, buffer.width}, out);
  }

  int32_t max_seq_len_;
  int64_t ids_per_slot_;
  std::vector<State> states_;  // beside `buffers_`
  std::vector<Load> loads_;    // likewise, during a call

  std::vector<HandedOut> handed_out_;
  size_t next_checked_ = 0;
  bool check_every_view_ = false;
};

}  // namespace attn_inputs::bindings
