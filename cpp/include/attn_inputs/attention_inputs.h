// The struct. Its generated regions come from `attn_inputs/schema/fields.py`: run `make generate`.
#pragma once

#include <array>
#include <cstdint>
#include <iterator>
#include <stdexcept>

#include "host_device_tensor.h"

namespace attn_inputs {

enum class Field {
  // BEGIN GENERATED cpp_enum
  input_lengths,
  prefix_lengths,
  kv_lengths,
  sequence_lengths,
  sequence_lengths_plus_1,
  last_token_index,
  request_indices,
  cu_seqlens,
  cu_kv_seqlens,
  decode_cu_seqlens,
  position_ids,
  batch_id_per_token,
  padding_offset,
  slot_mapping,
  kv_cache_block_id,
  kv_cache_kernel_block_id,
  state_source,
  state_target,
  kv_cache_layer_to_group,
  combo_position_ids,
  // END GENERATED
};

inline constexpr FieldInfo kFields[] = {
    // BEGIN GENERATED cpp_table
    {{"input_lengths", "input_lengths_device"},
     {nullptr, nullptr},
     4, Shape::Rows, Padding::Zero, false,
     "Query tokens of the row in this step; may be 0"},
    {{"prefix_lengths", "prefix_lengths_device"},
     {nullptr, nullptr},
     4, Shape::Rows, Padding::Zero, true,
     "Tokens cached before this step"},
    {{"kv_lengths", "kv_lengths_device"},
     {nullptr, nullptr},
     4, Shape::Rows, Padding::Zero, true,
     "prefix + input"},
    {{"sequence_lengths", "sequence_lengths_device"},
     {nullptr, nullptr},
     4, Shape::Rows, Padding::Zero, true,
     "prefix, under the name that RTP-LLM's decode kernels read"},
    {{"sequence_lengths_plus_1", "sequence_lengths_plus_1_device"},
     {nullptr, nullptr},
     4, Shape::Rows, Padding::Zero, true,
     "prefix + 1"},
    {{"last_token_index", "last_token_index_device"},
     {nullptr, nullptr},
     8, Shape::Rows, Padding::Zero, false,
     "Index in T of the row's last token; 0 for an empty row"},
    {{"request_indices", "request_indices_device"},
     {nullptr, nullptr},
     8, Shape::Rows, Padding::MaxRequests, false,
     "The row's request, or the padding if it has no tokens or was refused; unset if not given"},
    {{"cu_seqlens", "cu_seqlens_device"},
     {nullptr, nullptr},
     4, Shape::Bounds, Padding::RepeatLast, false,
     "0, then the running sum of `input_lengths`"},
    {{"cu_kv_seqlens", "cu_kv_seqlens_device"},
     {nullptr, nullptr},
     4, Shape::Bounds, Padding::RepeatLast, true,
     "0, then the running sum of `kv_lengths`"},
    {{"decode_cu_seqlens", "decode_cu_seqlens_device"},
     {nullptr, nullptr},
     4, Shape::Bounds, Padding::RepeatLast, false,
     "0, 1, …, B"},
    {{"position_ids", "position_ids_device"},
     {nullptr, nullptr},
     8, Shape::Tokens, Padding::Zero, true,
     "prefix + index within the row"},
    {{"batch_id_per_token", "batch_id_per_token_device"},
     {nullptr, nullptr},
     4, Shape::Tokens, Padding::MinusOne, false,
     "The token's row"},
    {{"padding_offset", "padding_offset_device"},
     {nullptr, nullptr},
     4, Shape::Tokens, Padding::Zero, false,
     "row × `max_seqlen` − `cu_seqlens[row]`"},
    {{"slot_mapping", "slot_mapping_device"},
     {"slot_mapping_by_group", "slot_mapping_device_by_group"},
     8, Shape::Tokens, Padding::MinusOne, true,
     "block × block_size + position % block_size; −1 writes nothing"},
    {{"kv_cache_block_id", "kv_cache_block_id_device"},
     {"kv_cache_block_id_by_group", "kv_cache_block_id_device_by_group"},
     4, Shape::Blocks, Padding::Zero, false,
     "The row's blocks, then 0; width = ⌈`max_seq_len` / block_size⌉"},
    {{"kv_cache_kernel_block_id", "kv_cache_kernel_block_id_device"},
     {"kv_cache_kernel_block_id_by_group", "kv_cache_kernel_block_id_device_by_group"},
     4, Shape::KernelBlocks, Padding::Zero, false,
     "Block b as b·k … b·k+k−1, k = block_size / kernel_block_size; no block as 0"},
    {{"state_source", "state_source_device"},
     {"state_source_by_group", "state_source_device_by_group"},
     4, Shape::Rows, Padding::Zero, true,
     "The slot of the row's recurrent state before this step; 0 means start from zeros"},
    {{"state_target", "state_target_device"},
     {"state_target_by_group", "state_target_device_by_group"},
     4, Shape::Rows, Padding::Zero, true,
     "The slot for the row's recurrent state after this step; 0 for an empty row"},
    {{"kv_cache_layer_to_group", "kv_cache_layer_to_group_device"},
     {nullptr, nullptr},
     4, Shape::Layers, Padding::None, false,
     "Each layer's cache group, from the config; constant"},
    {{"combo_position_ids", "combo_position_ids_device"},
     {nullptr, nullptr},
     4, Shape::Any, Padding::Zero, false,
     "The engine's own (multimodal positions); the builder leaves it unset"},
    // END GENERATED
};
inline constexpr int kFieldCount = static_cast<int>(std::size(kFields));

constexpr const FieldInfo& info(Field field) { return kFields[static_cast<int>(field)]; }

// One step's attention metadata. Python's `cu_seqlens` is `cu_seqlens.host` here, and its
// `cu_seqlens_device` is `cu_seqlens.device`. `Object` holds what is carried for the engine.
template <class Tensor, class Object>
struct PyAttentionInputs {
  // BEGIN GENERATED cpp_members
  HostDeviceTensor<Tensor> input_lengths;  // B, int32
  HostDeviceTensor<Tensor> prefix_lengths;  // B, int32
  HostDeviceTensor<Tensor> kv_lengths;  // B, int32
  HostDeviceTensor<Tensor> sequence_lengths;  // B, int32
  HostDeviceTensor<Tensor> sequence_lengths_plus_1;  // B, int32
  HostDeviceTensor<Tensor> last_token_index;  // B, int64
  HostDeviceTensor<Tensor> request_indices;  // B, int64
  HostDeviceTensor<Tensor> cu_seqlens;  // B+1, int32
  HostDeviceTensor<Tensor> cu_kv_seqlens;  // B+1, int32
  HostDeviceTensor<Tensor> decode_cu_seqlens;  // B+1, int32
  HostDeviceTensor<Tensor> position_ids;  // T, int64
  HostDeviceTensor<Tensor> batch_id_per_token;  // T, int32
  HostDeviceTensor<Tensor> padding_offset;  // T, int32
  HostDeviceTensor<Tensor> slot_mapping;  // T, int64
  HostDeviceTensor<Tensor> kv_cache_block_id;  // B × width, int32
  HostDeviceTensor<Tensor> kv_cache_kernel_block_id;  // B × width·k, int32
  HostDeviceTensor<Tensor> state_source;  // B, int32
  HostDeviceTensor<Tensor> state_target;  // B, int32
  HostDeviceTensor<Tensor> kv_cache_layer_to_group;  // layers, int32
  HostDeviceTensor<Tensor> combo_position_ids;  // any, int32
  HostDeviceList<Tensor> slot_mapping_by_group;
  HostDeviceList<Tensor> kv_cache_block_id_by_group;
  HostDeviceList<Tensor> kv_cache_kernel_block_id_by_group;
  HostDeviceList<Tensor> state_source_by_group;
  HostDeviceList<Tensor> state_target_by_group;
  int64_t batch_size = 0;
  int64_t total_tokens = 0;
  int64_t context_total_kv_length = 0;
  int64_t max_seqlen = 0;
  int64_t max_kv_seqlen = 0;
  bool is_prefill = false;
  bool is_target_verify = false;
  bool is_cuda_graph = false;
  bool is_s_padded = false;
  bool lengths_are_bounds = false;
  Object dtype;
  Object cache_store_inputs;
  Object cache_store_writer;
  Object prefill_cuda_graph_copy_params;
  Object context_parallel_info;
  Object headwise_config;
  // END GENERATED

  // The rest lets code walk the members without naming them.
  using Self = PyAttentionInputs;

  HostDeviceTensor<Tensor>& pair(Field field) {
    static constexpr HostDeviceTensor<Tensor> Self::*members[] = {
        // BEGIN GENERATED cpp_pairs
        &Self::input_lengths,
        &Self::prefix_lengths,
        &Self::kv_lengths,
        &Self::sequence_lengths,
        &Self::sequence_lengths_plus_1,
        &Self::last_token_index,
        &Self::request_indices,
        &Self::cu_seqlens,
        &Self::cu_kv_seqlens,
        &Self::decode_cu_seqlens,
        &Self::position_ids,
        &Self::batch_id_per_token,
        &Self::padding_offset,
        &Self::slot_mapping,
        &Self::kv_cache_block_id,
        &Self::kv_cache_kernel_block_id,
        &Self::state_source,
        &Self::state_target,
        &Self::kv_cache_layer_to_group,
        &Self::combo_position_ids,
        // END GENERATED
    };
    return this->*members[static_cast<int>(field)];
  }

  HostDeviceList<Tensor>& list(Field field) {
    switch (field) {
      // BEGIN GENERATED cpp_lists
      case Field::slot_mapping: return slot_mapping_by_group;
      case Field::kv_cache_block_id: return kv_cache_block_id_by_group;
      case Field::kv_cache_kernel_block_id: return kv_cache_kernel_block_id_by_group;
      case Field::state_source: return state_source_by_group;
      case Field::state_target: return state_target_by_group;
      // END GENERATED
      default: throw std::invalid_argument("this field has no by_group lists");
    }
  }

  template <class Value>
  struct Member {
    const char* name;
    Value Self::*member;
    const char* doc;
  };

  // BEGIN GENERATED cpp_reflection
  static const auto& scalars() {
    static constexpr std::array<Member<int64_t>, 5> members{{
        {"batch_size", &Self::batch_size,
         "B, the rows in this step"},
        {"total_tokens", &Self::total_tokens,
         "T, the sum of `input_lengths`"},
        {"context_total_kv_length", &Self::context_total_kv_length,
         "The sum of `kv_lengths`"},
        {"max_seqlen", &Self::max_seqlen,
         "The largest of `input_lengths`"},
        {"max_kv_seqlen", &Self::max_kv_seqlen,
         "The largest of `kv_lengths`"},
    }};
    return members;
  }
  static const auto& flags() {
    static constexpr std::array<Member<bool>, 5> members{{
        {"is_prefill", &Self::is_prefill,
         "The step came from `prefill` or `target_verify`"},
        {"is_target_verify", &Self::is_target_verify,
         "The step checks speculated tokens"},
        {"is_cuda_graph", &Self::is_cuda_graph,
         "A graph is captured with this container, so its scalars are upper bounds"},
        {"is_s_padded", &Self::is_s_padded,
         "The tensors run on past the real step, into padding"},
        {"lengths_are_bounds", &Self::lengths_are_bounds,
         "Only the device knows the prefixes, so the scalars are upper bounds"},
    }};
    return members;
  }
  static const auto& carried() {
    static constexpr std::array<Member<Object>, 6> members{{
        {"dtype", &Self::dtype,
         "Carried untouched for the engine"},
        {"cache_store_inputs", &Self::cache_store_inputs,
         "Carried untouched for the engine"},
        {"cache_store_writer", &Self::cache_store_writer,
         "Carried untouched for the engine"},
        {"prefill_cuda_graph_copy_params", &Self::prefill_cuda_graph_copy_params,
         "Carried untouched for the engine"},
        {"context_parallel_info", &Self::context_parallel_info,
         "Carried untouched for the engine"},
        {"headwise_config", &Self::headwise_config,
         "Carried untouched for the engine"},
    }};
    return members;
  }
  // END GENERATED
};

}  // namespace attn_inputs
