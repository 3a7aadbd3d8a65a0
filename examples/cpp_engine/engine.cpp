// A C++ engine that fills `PyAttentionInputs` with its own tensors and trades it with Python.
#include <ATen/ops/constant_pad_nd.h>
#include <attn_inputs/torch.h>

using attn_inputs::aten::PyAttentionInputs;

// A prefill of whole prompts. `lengths` is an int32 host tensor, and each table is one group's.
PyAttentionInputs prefill(const at::Tensor& lengths, const std::vector<at::Tensor>& tables,
                          const std::string& device) {
  const auto with_twin = [&](const at::Tensor& host) {
    return attn_inputs::aten::HostDeviceTensor{host,
                                               host.to(at::Device(device), host.scalar_type(),
                                                       /*non_blocking=*/false, /*copy=*/true)};
  };
  PyAttentionInputs inputs;
  inputs.input_lengths = with_twin(lengths);
  inputs.cu_seqlens = with_twin(at::constant_pad_nd(lengths.cumsum(0, at::kInt), {1, 0}));
  inputs.kv_cache_block_id_by_group.host = tables;
  inputs.batch_size = lengths.size(0);
  inputs.total_tokens = lengths.sum().item<int64_t>();
  inputs.is_prefill = true;
  return inputs;
}

// What a kernel launcher would take from a step that Python built.
std::tuple<at::Tensor, at::Tensor, int64_t> kernel_arguments(const PyAttentionInputs& inputs) {
  return {inputs.cu_seqlens.device, inputs.kv_cache_block_id_by_group.device.at(0),
          inputs.max_seqlen};
}

PYBIND11_MODULE(cpp_engine, module) {
  module.def("prefill", &prefill);
  module.def("kernel_arguments", &kernel_arguments);
}
