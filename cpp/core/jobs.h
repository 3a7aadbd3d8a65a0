// The work that an upload asks of the device. Every member is one 8-byte word, and the kernels in
// `step/kernels.py` get the words' places from these definitions.
#pragma once

#include <cstdint>

namespace attn_inputs {

#define ATTN_INPUTS_MEMBER(Type, name) Type name;
#define ATTN_INPUTS_NAME(Type, name) #name,
#define ATTN_INPUTS_WORDS(Struct, WORDS)                               \
  struct Struct {                                                      \
    WORDS(ATTN_INPUTS_MEMBER)                                          \
    static constexpr const char* kName = #Struct;                      \
    static constexpr const char* kWords[] = {WORDS(ATTN_INPUTS_NAME)}; \
  };                                                                   \
  static_assert(sizeof(Struct) == 8 * sizeof(Struct::kWords) / sizeof(const char*))

#define WORDS(X)                                                             \
  X(int64_t, staged_bytes)                                                   \
  X(int64_t, sequence) /* written back to the host once the slot was read */ \
  X(int64_t, copies)                                                         \
  X(int64_t, gathers)
ATTN_INPUTS_WORDS(SlotHeader, WORDS);
#undef WORDS

// Copies rows × columns items, and pads them out to padded_rows × padded_columns.
#define WORDS(X)                                   \
  X(const char*, source)                           \
  X(char*, target)                                 \
  X(int64_t, item_bytes) /* 1, 2, 4 or 8 */        \
  X(int64_t, rows)                                 \
  X(int64_t, columns)                              \
  X(int64_t, source_row_stride) /* all in items */ \
  X(int64_t, source_column_stride)                 \
  X(int64_t, target_row_stride)                    \
  X(int64_t, padded_rows)                          \
  X(int64_t, padded_columns)                       \
  X(int64_t, padding)     /* an item's bits */     \
  X(int64_t, repeat_last) /* pad with the row's last item instead */
ATTN_INPUTS_WORDS(CopyJob, WORDS);
#undef WORDS

// Rebuilds rows [first_row, end_row) of one group's two tables. Rows from `rows` on are empty.
#define WORDS(X)                                                                            \
  /* For each of those rows: its request, or minus the slot's index of its `RowChange`.  */ \
  X(const int32_t*, entries)                                                                \
  X(int64_t, first_row)                                                                     \
  X(int64_t, end_row)                                                                       \
  X(int64_t, rows)                                                                          \
  /* A row for each request. In ours, the cell after `width` ids counts them. */            \
  X(int32_t*, requests)                                                                     \
  X(int64_t, request_stride)                                                                \
  X(int32_t*, table)                                                                        \
  X(int32_t*, kernel_table)                                                                 \
  X(int32_t*, shown) /* by row, how many blocks the tables hold now */                      \
  X(int64_t, width)                                                                         \
  X(int64_t, split)                                                                         \
  /* The rest is for an engine's own table, which only the device can check. */             \
  X(int32_t*, faults) /* by row; null if `requests` is ours */                              \
  X(int64_t, request_width)                                                                 \
  X(int64_t, block_size)                                                                    \
  X(int64_t, window)                                                                        \
  X(int64_t, num_blocks)                                                                    \
  X(int64_t, is_state)
ATTN_INPUTS_WORDS(GatherJob, WORDS);
#undef WORDS

// Records each row's length under its request. If it `resolves`, the device first finds the
// prefixes, and derives all that depends on them.
#define WORDS(X)                                       \
  X(int64_t, rows) /* 0 in a slot with no such work */ \
  X(int64_t, tokens)                                   \
  X(int64_t, step)                                     \
  X(int64_t, resolves)                                 \
  X(int64_t, lookahead)                                \
  X(int64_t, max_seq_len)                              \
  X(int64_t, max_requests)                             \
  X(int32_t*, records) /* see `Records` */             \
  X(const int64_t*, requests)                          \
  X(const int32_t*, input)                             \
  X(const int32_t*, prefix)                            \
  X(const int32_t*, unconfirmed) /* only if it `resolves` */
ATTN_INPUTS_WORDS(RowsJob, WORDS);
#undef WORDS

// Not a job, but laid out likewise: where a step's kernel table of one group lies. A list of
// these has the cache groups first, and then the state groups.
#define WORDS(X)         \
  X(const int32_t*, ids) \
  X(int64_t, row_stride) \
  X(int64_t, width)      \
  X(int64_t, block_size)
ATTN_INPUTS_WORDS(TablePlace, WORDS);
#undef WORDS

// A changed row of a block table, in int32. Its first `synced` ids come from the request's row on
// the device, and the rest from the slot, to be kept there too.
#define WORDS(X)                             \
  X(int32_t, request) /* −1: keep nothing */ \
  X(int32_t, synced)                         \
  X(int32_t, count)                          \
  X(int32_t, first_unsynced) /* index into the slot, seen as int32 */
struct RowChange {
  WORDS(ATTN_INPUTS_MEMBER)
  static constexpr const char* kName = "RowChange";
  static constexpr const char* kWords[] = {WORDS(ATTN_INPUTS_NAME)};
};
#undef WORDS

}  // namespace attn_inputs
