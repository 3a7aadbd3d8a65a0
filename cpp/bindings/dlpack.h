// torch tensors, read and made through DLPack's exchange API, so that libtorch is never linked.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <vector>

#include "../core/support.h"

namespace attn_inputs::bindings {

namespace py = pybind11;

// The parts of DLPack 1.x's ABI that are used here.
namespace dl {

enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kComplex = 5, kBool = 6 };

struct Device {
  static constexpr int32_t kCpu = 1, kCuda = 2;
  int32_t type = kCpu;
  int32_t index = 0;

  bool is_cpu() const { return type == kCpu; }
  bool operator==(Device other) const {
    return type == other.type && (is_cpu() || index == other.index);
  }
};

struct Dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;

  bool operator==(Dtype other) const {
    return code == other.code && bits == other.bits && lanes == other.lanes;
  }
};

struct Tensor {
  char* data;
  Device device;
  int32_t rank;
  Dtype dtype;
  int64_t* shape;
  int64_t* strides;  // in items
  uint64_t byte_offset;

  int64_t items() const {
    int64_t count = 1;
    for (int dim = 0; dim < rank; ++dim) count *= shape[dim];
    return count;
  }
  int64_t item_bytes() const { return dtype.bits * dtype.lanes / 8; }

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int dim = rank - 1; dim >= 0; expected *= shape[dim--]) {
      if (shape[dim] > 1 && strides[dim] != expected) return items() == 0;
    }
    return true;
  }
};

struct Managed {
  uint32_t major, minor;
  void* context;
  void (*deleter)(Managed*);
  uint64_t flags;
  Tensor tensor;
};

struct ExchangeApi {
  uint32_t major, minor;
  ExchangeApi* older;
  void* allocator;
  int (*export_owning)(void* object, Managed** out);
  int (*import_owning)(Managed* tensor, void** out);
  int (*export_borrowed)(void* object, Tensor* out);
  int (*current_stream)(int32_t device_type, int32_t index, void** out);
};

}  // namespace dl

struct PlacementError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Set once, when the module loads.
inline const dl::ExchangeApi* exchange = nullptr;
inline PyTypeObject* tensor_type = nullptr;

inline void connect_to_torch() {
  py::object type = py::module_::import("torch").attr("Tensor");
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    exchange = static_cast<dl::ExchangeApi*>(capsule.cast<py::capsule>().get_pointer());
  }
  while (exchange != nullptr && exchange->major != 1) exchange = exchange->older;
  if (exchange == nullptr) throw py::import_error("attn_inputs needs torch 2.11 or later");
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

inline bool is_tensor(py::handle object) { return PyObject_TypeCheck(object.ptr(), tensor_type); }
inline const char* type_name(py::handle object) { return Py_TYPE(object.ptr())->tp_name; }

inline std::string attribute_text(py::handle object, const char* name) {
  return py::str(object.attr(name));
}

// Borrowed: the shape and strides hold until Python code next runs.
inline dl::Tensor describe(py::handle object, const char* name) {
  if (!is_tensor(object)) {
    refuse<py::type_error>(name, " must be a torch.Tensor, not ", type_name(object));
  }
  dl::Tensor tensor;
  const bool failed = exchange->export_borrowed(object.ptr(), &tensor) != 0;
  if (failed || (tensor.data == nullptr && tensor.items() > 0)) {
    PyErr_Clear();
    refuse<py::type_error>(name, " must be a dense tensor with memory of its own, not a ",
                           attribute_text(object, "layout"), " ", type_name(object), " on ",
                           attribute_text(object, "device"));
  }
  tensor.data += tensor.byte_offset;
  return tensor;
}

inline void* current_stream(dl::Device device) {
  void* stream = nullptr;
  if (!device.is_cpu() && exchange->current_stream(device.type, device.index, &stream) != 0) {
    throw py::error_already_set();
  }
  return stream;
}

// A tensor like `form` but for its first size, over memory that `owner` keeps alive.
inline py::object import_tensor(dl::Tensor form, int64_t length, std::shared_ptr<void> owner) {
  struct Imported {
    dl::Managed managed;
    std::shared_ptr<void> owner;
    std::vector<int64_t> sizes;  // the shape, then the strides
  };
  auto* const made = new Imported{{1, 0}, std::move(owner), {form.shape, form.shape + form.rank}};
  made->sizes[0] = length;
  made->sizes.insert(made->sizes.end(), form.strides, form.strides + form.rank);
  form.shape = made->sizes.data(), form.strides = form.shape + form.rank, form.byte_offset = 0;
  made->managed.tensor = form;
  made->managed.context = made;
  made->managed.deleter = [](dl::Managed* self) { delete static_cast<Imported*>(self->context); };
  void* object = nullptr;
  if (exchange->import_owning(&made->managed, &object) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(object));
}

template <class Integer>
py::object host_tensor(std::vector<Integer> values) {
  const auto owner = std::make_shared<std::vector<Integer>>(std::move(values));
  int64_t length = static_cast<int64_t>(owner->size()), stride = 1;
  const dl::Dtype dtype{dl::kInt, 8 * sizeof(Integer), 1};
  char* const data = reinterpret_cast<char*>(owner->data());
  return import_tensor({data, {}, 1, dtype, &length, &stride}, length, owner);
}

// Shares a tensor's memory. Its views have storages of their own, so nothing done to one can
// move or free the memory, and they may outlive everything else.
class Memory {
 public:
  Memory() = default;

  explicit Memory(py::handle tensor) {
    describe(tensor, "a buffer");
    dl::Managed* managed = nullptr;
    if (exchange->export_owning(tensor.ptr(), &managed) != 0) throw py::error_already_set();
    owner_.reset(managed, [](dl::Managed* held) { held->deleter(held); });
  }

  explicit operator bool() const { return owner_ != nullptr; }
  const dl::Tensor& tensor() const { return owner_->tensor; }
  char* data() const { return tensor().data + tensor().byte_offset; }

  template <class Item>
  Item* items() const {
    return reinterpret_cast<Item*>(data());
  }

  // A contiguous view at `start`, like `form` but for its first size.
  py::object view(char* start, int64_t length, dl::Tensor form) const {
    form.data = start, form.device = tensor().device;
    return import_tensor(form, length, owner_);
  }

 private:
  std::shared_ptr<dl::Managed> owner_;
};

}  // namespace attn_inputs::bindings
