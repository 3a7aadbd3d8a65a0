// A host tensor with its twin on the device, and the vocabulary of the field table.
#pragma once

#include <vector>

namespace attn_inputs {

enum class Side { Host, Device };

// The sides are independent: assigning one never touches the other.
template <class Tensor>
struct HostDeviceTensor {
  Tensor host;
  Tensor device;

  Tensor& on(Side side) { return side == Side::Host ? host : device; }
  const Tensor& on(Side side) const { return side == Side::Host ? host : device; }
};

// One tensor per cache group. Two lists, not a list of pairs, so that each side keeps its own
// length and neither can show an entry that only the other defines. An entry is undefined where its
// group has no such field, as a state group has no `slot_mapping`.
template <class Tensor>
using HostDeviceList = HostDeviceTensor<std::vector<Tensor>>;

enum class Shape { Rows, Bounds, Tokens, Blocks, KernelBlocks, Layers, Any };
enum class Padding { Zero, MinusOne, RepeatLast, MaxRequests, None };

struct FieldInfo {
  HostDeviceTensor<const char*> name;
  HostDeviceTensor<const char*> list_name;  // null without `by_group` lists
  int item_bytes;
  Shape shape;
  Padding padding;
  bool needs_prefix;  // has no host side when `lengths_are_bounds`
  const char* doc;

  constexpr bool by_group() const { return list_name.host != nullptr; }
  constexpr bool is_table() const { return shape == Shape::Blocks || shape == Shape::KernelBlocks; }
};

}  // namespace attn_inputs
