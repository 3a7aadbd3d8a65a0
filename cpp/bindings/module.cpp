// `attn_inputs._core`. One translation unit: pybind11's headers are most of the build's time.
#include "bind_buffers.h"
#include "bind_container.h"

PYBIND11_MODULE(_core, module) {
  using namespace attn_inputs::bindings;
  module.doc() = "The struct, its bindings and the per-step fill.";
  connect_to_torch();
  count_forks();

  py::register_local_exception<PlacementError>(module, "PlacementError", PyExc_ValueError).doc() =
      "A tensor is on the wrong side, or the wrong device.";
  py::register_local_exception<ExpiredInputsError>(module, "ExpiredInputsError", PyExc_RuntimeError)
      .doc() = "Built inputs were used after their builder's next step.";

  // Only the stubs tell these two apart.
  for (const char* name : {"HostTensor", "DeviceTensor"}) {
    module.attr(name) = py::handle(reinterpret_cast<PyObject*>(tensor_type));
  }

  bind_pair(module);
  bind_inputs(module);
  bind_buffers(module);
  py::module_::import("attn_inputs.legacy").attr("add_aliases")(module.attr("PyAttentionInputs"));
}
