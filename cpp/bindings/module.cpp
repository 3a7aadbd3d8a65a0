// The extension, `attn_inputs._native`. It is one translation unit, since pybind11's headers are
// most of the build's time.
#include "builder.h"
#include "completion.h"
#include "container_type.h"
#include "formulas.h"
#include "mailbox.h"
#include "sent.h"
#include "static.h"
#include "tensors.h"

namespace attn_inputs::bindings {

inline void bind_errors(py::module_& module) {
  py::register_local_exception<PlacementError>(module, "PlacementError", PyExc_ValueError).doc() =
      "A tensor is on the wrong side, or the wrong device.";
  py::register_local_exception<ExpiredInputsError>(module, "ExpiredInputsError", PyExc_RuntimeError)
      .doc() = "Built inputs were used after their builder's next step.";
  py::register_local_exception<UnsupportedError>(module, "UnsupportedError",
                                                 PyExc_NotImplementedError)
      .doc() = "A backend can't do what was asked. The message names the feature.";

  static const py::handle refused =
      py::exception<RefusedRows>(module, "RefusedRowsError", PyExc_ValueError).release();
  refused.doc() = "The device refused rows of an earlier step. `requests` lists their indices.";
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const RefusedRows& rows) {
      const py::object error = refused(rows.what());
      error.attr("requests") = rows.requests;
      py::set_error(refused, error);
    }
  });
}

}  // namespace attn_inputs::bindings

PYBIND11_MODULE(_native, module) {
  using namespace attn_inputs::bindings;
  module.doc() = "The struct, its bindings and the per-step fill.";
  connect_to_torch();
  attn_inputs::count_forks();
  bind_errors(module);
  bind_ring(module);
  bind_buffers(module);
  bind_container(module);
  bind_builder(module);
  bind_static(module);
  bind_tensors(module);
  bind_formulas(module);
  bind_readings(module);
  bind_completion(module);
  bind_sent(module);
  bind_mailbox(module);
}
