// Reads an extra's values: nested lists of numbers, and arrays or host tensors of any strides.
// `step_buffers.py` names every mistake, and converts to and from floats of 8 or 16 bits.
#pragma once

#include <cmath>

#include "../core/columns.h"
#include "calls.h"
#include "integers.h"

namespace attn_inputs::bindings {

// Calls `visit` with a zero of the C++ type for `dtype`, and returns its result. False for none.
template <class Visit>
bool with_type(dl::Dtype dtype, Visit visit) {
  const auto integer = [&](auto zero) {
    return dtype.code == dl::kInt ? visit(zero) : visit(std::make_unsigned_t<decltype(zero)>{});
  };
  if (dtype.lanes != 1) return false;
  if (dtype.code == dl::kBool) return visit(false);
  if (dtype.code == dl::kFloat)
    return dtype.bits == 32 ? visit(0.f) : dtype.bits == 64 && visit(0.);
  if (dtype.code > dl::kUInt) return false;
  if (dtype.bits == 64) return integer(int64_t{});
  if (dtype.bits == 32) return integer(int32_t{});
  return dtype.bits == 16 ? integer(int16_t{}) : dtype.bits == 8 && integer(int8_t{});
}

// False if a value is outside `To`'s range. Floats are rounded.
template <class From, class To>
ATTN_INPUTS_VECTORIZED bool convert_items(const char* data, int64_t count,
                                          To* __restrict out) noexcept {
  uint64_t lost = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto value = load<From>(data + i * sizeof(From));
    out[i] = static_cast<To>(value);
    if constexpr (std::is_integral_v<To>) {
      lost |= static_cast<From>(out[i]) != value;
      if constexpr (std::is_same_v<From, uint64_t>) lost |= value >> 63;
      if constexpr (std::is_same_v<To, uint64_t>) lost |= static_cast<uint64_t>(value) >> 63;
    } else if constexpr (std::is_same_v<To, float>) {
      const double size = std::fabs(value);
      lost |= (size > std::numeric_limits<float>::max()) & (size < HUGE_VAL);
    }
  }
  return lost == 0;
}

// An array or a host tensor of numbers. It is borrowed until Python code next runs.
struct Array {
  static constexpr int kMaxRank = 8;

  const char* data;
  dl::Dtype dtype;
  int rank;
  int64_t shape[kMaxRank], byte_strides[kMaxRank];
  bool is_contiguous;

  static std::optional<Array> of(py::handle value) {
    if (is_tensor(value)) {
      // The imaginary part of a conjugate is negated lazily, which its bytes don't show.
      static const py::handle is_neg =
          py::object(py::handle(reinterpret_cast<PyObject*>(tensor_type)).attr("is_neg")).release();
      if (call(is_neg, value).ptr() == Py_True) return std::nullopt;
      const dl::Tensor tensor = describe(value, "an extra");
      if (!tensor.device.is_cpu() || tensor.rank > kMaxRank) return std::nullopt;
      Array found{tensor.data, tensor.dtype, tensor.rank, {}, {}, tensor.is_contiguous()};
      for (int dim = 0; dim < tensor.rank; ++dim) {
        found.shape[dim] = tensor.shape[dim];
        found.byte_strides[dim] = tensor.strides[dim] * tensor.item_bytes();
      }
      return found;
    }
    if (!py::isinstance<py::array>(value)) return std::nullopt;
    const auto array = py::reinterpret_borrow<py::array>(value);
    const py::dtype dtype = array.dtype();
    const char kind = dtype.kind(), order = dtype.byteorder();
    const bool is_plain = std::strchr("iufb", kind) && (order == '=' || order == '|');
    if (!is_plain || array.ndim() > kMaxRank) return std::nullopt;
    const uint8_t code = kind == 'i'   ? dl::kInt
                         : kind == 'u' ? dl::kUInt
                         : kind == 'f' ? dl::kFloat
                                       : dl::kBool;
    Array found{static_cast<const char*>(array.data()),
                {code, static_cast<uint8_t>(array.itemsize() * 8), 1},
                static_cast<int>(array.ndim())};
    std::copy_n(array.shape(), found.rank, found.shape);
    std::copy_n(array.strides(), found.rank, found.byte_strides);
    found.is_contiguous = array.flags() & py::array::c_style;
    return found;
  }

  // Copies the items, of which there are `count`, to `out` in order.
  template <class Word>
  void gather(int64_t count, Word* out) const {
    const int last = rank - 1;
    int64_t index[kMaxRank] = {};
    const char* run = data;
    for (const Word* const end = out + count; out < end;) {
      for (int64_t i = 0; i < shape[last]; ++i) *out++ = load<Word>(run + i * byte_strides[last]);
      for (int dim = last - 1; dim >= 0; --dim) {
        run += byte_strides[dim];
        if (++index[dim] < shape[dim]) break;
        run -= std::exchange(index[dim], 0) * byte_strides[dim];
      }
    }
  }
};

// Values of another type than their column's go through int64 or double.
class ExtraReader {
 public:
  static inline PyTypeObject* numpy_floating = nullptr;  // set when the module loads

  // Fills `out` with `entries` of a column like `form`. False if Python must look at the value.
  bool read(py::handle value, const dl::Tensor& form, int64_t entries, std::vector<char>& out) {
    rank_ = form.rank;
    std::copy_n(form.shape, rank_, shape_);
    shape_[0] = entries;
    count_ = entries * (form.items() / form.shape[0]);
    out.resize(count_ * form.item_bytes());

    const std::optional<Array> array = Array::of(value);
    if (array && !std::equal(shape_, shape_ + rank_, array->shape, array->shape + array->rank)) {
      return false;
    }
    if (array && array->dtype == form.dtype) return copy(*array, out.data());
    return with_type(form.dtype, [&](auto zero) {
      using To = decltype(zero);
      using Wide = std::conditional_t<std::is_floating_point_v<To>, double, int64_t>;
      wide_.resize(count_ * sizeof(Wide));
      Wide* next = reinterpret_cast<Wide*>(wide_.data());
      constexpr bool kTakesBools = std::is_same_v<To, bool>;
      return (array ? widen(*array, next) : read_lists(value, 0, kTakesBools, next)) &&
             convert_items<Wide>(wide_.data(), count_, reinterpret_cast<To*>(out.data()));
    });
  }

 private:
  bool copy(const Array& array, char* out) const {
    if (array.is_contiguous)
      return std::copy_n(array.data, count_ * array.dtype.bits / 8, out), true;
    return with_type({dl::kUInt, array.dtype.bits, 1}, [&](auto word) {
      return array.gather(count_, reinterpret_cast<decltype(word)*>(out)), true;
    });
  }

  template <class Wide>
  bool widen(const Array& array, Wide* out) {
    return with_type(array.dtype, [&](auto zero) {
      using From = decltype(zero);
      if constexpr (std::is_same_v<From, bool> ||
                    (std::is_floating_point_v<From> && std::is_integral_v<Wide>)) {
        return false;
      } else {
        if (array.is_contiguous) return convert_items<From>(array.data, count_, out);
        dense_.resize(count_ * sizeof(From));
        return copy(array, dense_.data()) && convert_items<From>(dense_.data(), count_, out);
      }
    });
  }

  template <class Wide>
  bool read_lists(py::handle given, int dim, bool takes_bools, Wide*& out) const {
    py::object value = borrow(given);
    const int64_t count = shape_[dim];
    if (PyRange_Check(value.ptr())) {
      if (PyObject_Length(value.ptr()) != count) return PyErr_Clear(), false;
      value = py::tuple(value);
    }
    if (!is_list_or_tuple(value) || PySequence_Fast_GET_SIZE(value.ptr()) != count) return false;
    const bool holds_numbers = dim + 1 == rank_;
    Wide* const numbers = std::exchange(out, out + (holds_numbers ? count : 0));
    PyObject** items = PySequence_Fast_ITEMS(value.ptr());
    for (int64_t i = 0; i < count; ++i) {
      if (holds_numbers && read_plain(items[i], takes_bools, numbers[i])) continue;
      const bool was_read = holds_numbers ? read_number(borrow(items[i]), numbers[i])
                                          : read_lists(items[i], dim + 1, takes_bools, out);
      // An item's `__index__` is free to have changed the list.
      if (!was_read || PySequence_Fast_GET_SIZE(value.ptr()) != count) return false;
      items = PySequence_Fast_ITEMS(value.ptr());
    }
    return true;
  }

  template <class Wide>
  static bool read_plain(PyObject* item, bool takes_bools, Wide& out) {
    if constexpr (std::is_floating_point_v<Wide>) {
      if (PyFloat_CheckExact(item)) return out = PyFloat_AS_DOUBLE(item), true;
    }
    int32_t small = 0;
    if (read_small_int(item, small)) return out = small, true;
    return takes_bools && PyBool_Check(item) && (out = item == Py_True, true);
  }

  // A large integer, or one of numpy's numbers.
  template <class Wide>
  static bool read_number(const py::object& item, Wide& out) {
    if constexpr (std::is_floating_point_v<Wide>) {
      if (PyObject_TypeCheck(item.ptr(), numpy_floating)) return out = item.cast<double>(), true;
    }
    const std::optional<int64_t> value = as_integer(item.ptr());
    constexpr int64_t kSaturated = std::numeric_limits<int64_t>::max();
    if (!value || *value == kSaturated || *value == -kSaturated) return false;
    return out = static_cast<Wide>(*value), true;
  }

  int rank_ = 0;
  int64_t shape_[Array::kMaxRank] = {}, count_ = 0;
  std::vector<char> dense_, wide_;
};

}  // namespace attn_inputs::bindings
