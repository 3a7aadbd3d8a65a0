// Python's many spellings of "some integers", read into int32.
#pragma once

#include <pybind11/numpy.h>

#include <cstring>
#include <optional>

#include "../core/blocks.h"
#include "dlpack.h"

namespace attn_inputs::bindings {

// An argument being read: its name for errors, and the most values that it may hold.
struct Argument {
  const char* name;
  int64_t limit = 0;
  const char* limit_name = "";  // stands before the number
  int64_t row = -1;             // within a table

  std::string label() const { return row < 0 ? name : text(name, "[", row, "]"); }

  void check_count(int64_t count) const {
    if (count > limit) refuse(label(), " has ", count, " entries, above ", limit_name, limit);
  }

  template <class Value>
  [[noreturn]] void refuse_value(int64_t index, Value value) const {
    refuse(label(), "[", index, "] is ", value, ", outside int32 (at most ", kMaxInt32, ")");
  }
};

// Saturates at the ends of int64. Empty if `object` is no integer; True and False are none.
inline std::optional<int64_t> as_integer(PyObject* object) {
  py::object exact;
  if (!PyLong_CheckExact(object)) {
    if (PyBool_Check(object) || !PyIndex_Check(object)) return std::nullopt;
    if (is_tensor(object)) {
      // `__index__` would take a bool tensor, and sync on a device one.
      const dl::Tensor tensor = describe(object, "an integer");
      if (!tensor.device.is_cpu() || tensor.rank > 0 || tensor.dtype.code > dl::kUInt) {
        return std::nullopt;
      }
    }
    exact = py::reinterpret_steal<py::object>(PyNumber_Index(object));
    if (!exact) {
      if (!PyErr_ExceptionMatches(PyExc_TypeError)) throw py::error_already_set();
      PyErr_Clear();
      return std::nullopt;
    }
    object = exact.ptr();
  }
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0 ? value : overflow * std::numeric_limits<int64_t>::max();
}

inline int64_t read_integer(py::handle object, const char* name) {
  const std::optional<int64_t> value = as_integer(object.ptr());
  if (!value) refuse<py::type_error>(name, " must be a host integer, not ", type_name(object));
  return *value;
}

// Reads an `int` of one digit (30 bits) without a call into the interpreter.
inline bool read_small_int(PyObject* object, int32_t& value) {
  if (!PyLong_CheckExact(object)) return false;
  const auto* number = reinterpret_cast<PyLongObject*>(object);
#if PY_VERSION_HEX >= 0x030C0000
  if (!PyUnstable_Long_IsCompact(number)) return false;
  value = static_cast<int32_t>(PyUnstable_Long_CompactValue(number));
#else
  const Py_ssize_t sign = Py_SIZE(object);
  if (sign < -1 || sign > 1) return false;
  value = static_cast<int32_t>(sign * number->ob_digit[0]);
#endif
  return true;
}

// A numpy array or host tensor of integers, of any rank; only the first two axes are described.
struct IntegerArray {
  const char* data;
  int rank;
  int64_t shape[2], byte_strides[2];
  int64_t item_bytes;
  bool is_signed;
  py::object owner;  // of a converted copy

  IntegerArray row(int64_t index) const {
    return {data + index * byte_strides[0],
            1,
            {shape[1], 0},
            {byte_strides[1], 0},
            item_bytes,
            is_signed,
            {}};
  }
};

inline std::optional<IntegerArray> as_integer_array(py::handle object, const Argument& argument) {
  IntegerArray found{};
  bool integers;
  if (py::isinstance<py::array>(object)) {
    auto array = py::reinterpret_borrow<py::array>(object);
    const py::dtype dtype = array.dtype();
    if (dtype.byteorder() != '=' && dtype.byteorder() != '|') {
      found.owner = array = array.attr("astype")(dtype.attr("newbyteorder")("="));
    }
    found.data = static_cast<const char*>(array.data());
    found.rank = static_cast<int>(array.ndim());
    found.item_bytes = array.itemsize();
    found.is_signed = dtype.kind() == 'i';
    integers = found.is_signed || dtype.kind() == 'u' || array.size() == 0;
    std::copy_n(array.shape(), std::min(found.rank, 2), found.shape);
    std::copy_n(array.strides(), std::min(found.rank, 2), found.byte_strides);
  } else if (is_tensor(object)) {
    const dl::Tensor tensor = describe(object, argument.name);
    if (!tensor.device.is_cpu()) {
      refuse<PlacementError>(argument.label(), " must be on the host: reading it from ",
                             attribute_text(object, "device"), " would sync");
    }
    found.data = tensor.data;
    found.rank = tensor.rank;
    found.item_bytes = tensor.item_bytes();
    found.is_signed = tensor.dtype.code == dl::kInt;
    integers = (tensor.dtype.code <= dl::kUInt && found.item_bytes > 0) || tensor.items() == 0;
    for (int dim = 0; dim < std::min(found.rank, 2); ++dim) {
      found.shape[dim] = tensor.shape[dim];
      found.byte_strides[dim] = tensor.strides[dim] * found.item_bytes;
    }
  } else {
    return std::nullopt;
  }
  if (!integers) {
    refuse<py::type_error>(argument.label(), " must hold integers, not ",
                           attribute_text(object, "dtype"));
  }
  return found;
}

template <class Source>
Source load(const char* address) {
  Source value;
  std::memcpy(&value, address, sizeof value);  // numpy arrays may be unaligned
  return value;
}

// The bits of a value that int32 can't hold.
template <class Source>
uint64_t excess(Source value) {
  const auto bits = static_cast<uint64_t>(value);
  return std::is_signed_v<Source> ? (bits + (uint64_t{1} << 31)) >> 32 : bits >> 31;
}

template <class Source>
ATTN_INPUTS_VECTORIZED bool narrow(const char* data, int64_t stride, int64_t count,
                                   int32_t* __restrict out) noexcept {
  uint64_t lost = 0;
  const auto copy = [&](int64_t step) {
    for (int64_t i = 0; i < count; ++i) {
      const auto value = load<Source>(data + i * step);
      out[i] = static_cast<int32_t>(value);
      if constexpr (!std::is_same_v<Source, int32_t>) lost |= excess(value);
    }
  };
  stride == sizeof(Source) ? copy(sizeof(Source)) : copy(stride);
  return lost == 0;
}

template <class Source>
void narrow_or_refuse(const IntegerArray& array, const Argument& argument, int32_t* out) {
  if (narrow<Source>(array.data, array.byte_strides[0], array.shape[0], out)) return;
  for (int64_t i = 0; i < array.shape[0]; ++i) {
    const auto value = load<Source>(array.data + i * array.byte_strides[0]);
    if (excess(value) != 0) argument.refuse_value(i, +value);
  }
}

// Makes `out` end with `count` values at `start`, and returns where they go.
inline int32_t* room_for(int64_t count, const Argument& argument, Ints& out, size_t start) {
  argument.check_count(count);
  out.resize(start + count);
  return out.data() + start;
}

inline void read_array(const IntegerArray& array, const Argument& argument, Ints& out,
                       size_t start) {
  if (array.rank != 1) refuse(argument.label(), " must be 1-D, not ", array.rank, "-D");
  int32_t* const target = room_for(array.shape[0], argument, out, start);
  const auto read = [&](auto zero) {
    using Signed = decltype(zero);
    array.is_signed ? narrow_or_refuse<Signed>(array, argument, target)
                    : narrow_or_refuse<std::make_unsigned_t<Signed>>(array, argument, target);
  };
  switch (array.item_bytes) {
    case 1:
      return read(int8_t{});
    case 2:
      return read(int16_t{});
    case 4:
      return read(int32_t{});
    default:
      return read(int64_t{});
  }
}

inline void read_sequence(py::handle sequence, const Argument& argument, Ints& out, size_t start) {
  const Py_ssize_t count = PySequence_Fast_GET_SIZE(sequence.ptr());
  int32_t* const target = room_for(count, argument, out, start);
  PyObject** items = PySequence_Fast_ITEMS(sequence.ptr());
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (read_small_int(items[i], target[i])) continue;
    const auto item = py::reinterpret_borrow<py::object>(items[i]);
    const std::optional<int64_t> value = as_integer(item.ptr());
    if (!value) {
      refuse<py::type_error>(argument.label(), "[", i, "] must be a host integer, not ",
                             type_name(item));
    }
    if (excess(*value) != 0) argument.refuse_value(i, std::string(py::str(item)));
    target[i] = static_cast<int32_t>(*value);
    // The item's `__index__` is free to have changed the list.
    if (PySequence_Fast_GET_SIZE(sequence.ptr()) != count) {
      refuse(argument.label(), " changed while it was being read");
    }
    items = PySequence_Fast_ITEMS(sequence.ptr());
  }
}

inline bool is_list_or_tuple(py::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
}

// Reads a list, tuple, range, numpy array or host tensor into `out`, from index `start` on.
inline void read_integers(py::handle object, const Argument& argument, Ints& out,
                          size_t start = 0) {
  if (is_list_or_tuple(object)) return read_sequence(object, argument, out, start);
  if (const auto array = as_integer_array(object, argument)) {
    return read_array(*array, argument, out, start);
  }
  if (!PyRange_Check(object.ptr())) {
    refuse<py::type_error>(argument.label(), " must be a list, tuple, range, numpy array or host ",
                           "tensor of integers, not ", type_name(object));
  }
  argument.check_count(static_cast<int64_t>(py::len(object)));
  read_sequence(py::tuple(py::reinterpret_borrow<py::object>(object)), argument, out, start);
}

inline void read_one_or_more(py::handle object, const Argument& argument, Ints& out) {
  bool single = !is_list_or_tuple(object) && !PyRange_Check(object.ptr());
  if (single) {
    const auto array = as_integer_array(object, argument);
    if (array && array->rank > 0) return read_array(*array, argument, out, 0);
  }
  read_integers(single ? py::make_tuple(object) : object, argument, out);
}

// Reads ragged rows or a 2-D table onto the end of `ids`, and where each row ends onto `ends`.
// A row's trailing 0s and −1s are dropped: they mean what its end means.
inline void read_table(py::handle table, int64_t rows, Argument argument, Ints& ids,
                       std::vector<size_t>& ends) {
  const auto array = as_integer_array(table, argument);
  if (!array && !is_list_or_tuple(table)) {
    refuse<py::type_error>(argument.name, " must be a list of rows or a 2-D table, not ",
                           type_name(table));
  }
  if (array && array->rank != 2 && !(array->rank == 1 && array->shape[0] == 0)) {
    refuse(argument.name, " must be 2-D, not ", array->rank, "-D");
  }
  const int64_t count = array ? array->shape[0] : static_cast<int64_t>(py::len(table));
  if (count != rows) refuse("the step has ", rows, " rows, but ", argument.name, " has ", count);

  for (argument.row = 0; argument.row < rows; ++argument.row) {
    const size_t start = ends.empty() ? 0 : ends.back();
    if (array) {
      read_array(array->row(argument.row), argument, ids, start);
    } else {
      const py::object row = py::reinterpret_borrow<py::sequence>(table)[argument.row];
      read_integers(row, argument, ids, start);
    }
    const auto is_none = [](int64_t id) { return id == 0 || id == -1; };
    size_t end = ids.size();
    for (constexpr size_t kStride = 128; end >= start + kStride; end -= kStride) {
      const Range range = range_of(ids.data() + end - kStride, kStride);
      if (!is_none(range.lowest) || !is_none(range.highest)) break;
    }
    while (end > start && is_none(ids[end - 1])) --end;
    ends.push_back(end);
  }
}

// The lowest and the highest of 0 and a host tensor's values, without numpy's 3 µs a call.
inline std::pair<int64_t, int64_t> extremes(py::handle tensor) {
  const auto array = as_integer_array(tensor, {"a field"});
  if (!array || array->rank < 1 || array->rank > 2 || !array->is_signed || array->item_bytes < 4) {
    refuse<py::type_error>("expected a host tensor of int32 or int64, 1-D or 2-D");
  }
  int64_t lowest = 0, highest = 0;
  const int64_t rows = array->rank == 1 ? 1 : array->shape[0] * (array->shape[1] > 0);
  for (int64_t index = 0; index < rows; ++index) {
    const IntegerArray row = array->rank == 1 ? *array : array->row(index);
    const int64_t count = row.shape[0], stride = row.byte_strides[0];
    if (row.item_bytes == 4 && stride == 4) {
      const Range range = range_of(reinterpret_cast<const int32_t*>(row.data), count);
      lowest = std::min(lowest, range.lowest), highest = std::max(highest, range.highest);
      continue;
    }
    for (int64_t i = 0; i < count; ++i) {
      const char* const item = row.data + i * stride;
      const int64_t value = row.item_bytes == 4 ? load<int32_t>(item) : load<int64_t>(item);
      lowest = std::min(lowest, value), highest = std::max(highest, value);
    }
  }
  return {lowest, highest};
}

}  // namespace attn_inputs::bindings
