// Arguments of the pooled embedding op: output = [dropout(pool(table_0[bag_0])), ...], row by row.
// Each table has one bag of lookups per output row. Dropout is that of the embedding op.
#pragma once

#include <functional>

#include "core/embedding.h"

namespace deepembed {

// The bags of one table. Bag b holds lookups [get_offset(b), get_offset(b + 1)). Indices, offsets
// and weights are unchecked.
struct Bags {
  const void* indices;  // [lookup_count]
  const void* offsets;  // [offset_count], or null if every bag holds bag_size lookups
  const void* weights;  // [lookup_count], or null
  int64_t lookup_count, offset_count, bag_size;
  int64_t padding_index;  // -1 for none
  bool indices_are_int64, offsets_are_int64;

  DE_INLINE int64_t get_index(int64_t lookup) const {
    return indices_are_int64 ? static_cast<const int64_t*>(indices)[lookup]
                             : static_cast<const int32_t*>(indices)[lookup];
  }

  DE_INLINE int64_t get_offset(int64_t bag) const {
    if (!offsets) return bag * bag_size;
    if (bag == offset_count) return lookup_count;
    return offsets_are_int64 ? static_cast<const int64_t*>(offsets)[bag]
                             : static_cast<const int32_t*>(offsets)[bag];
  }

  // Sets `invalid_offset` if `begin` and `end`, the offsets of `bag`, are not a valid range.
  DE_INLINE bool is_valid_range(int64_t bag, int64_t begin, int64_t end,
                                int64_t& invalid_offset) const {
    const bool is_valid_begin = bag == 0 ? begin == 0 : begin >= 0 && begin <= lookup_count;
    invalid_offset = is_valid_begin ? end : begin;
    return is_valid_begin && begin <= end && end <= lookup_count;
  }
};

// `cats` is null: `bags` replaces it.
struct BagLookup : EmbeddingLookup {
  std::vector<Bags> bags;
  bool is_mean;  // over the lookups that are not padding; excludes weights
};

struct EmbeddingBagForward : BagLookup {
  bool requires_finite_weights;
  void* output;  // [row_count, width]
};

struct SparseGrad {
  int64_t* indices;  // [row_count]
  void* values;      // [row_count, table width]
};

struct BagGrads {
  bool is_sparse;      // the table's gradient; if so, its `data` is null
  const void* table;   // the table's values, if `grad_weights` is set
  void* grad_weights;  // [lookup_count], or null
};

// Overwrites each dense gradient in full. A sparse one has each row once and in order on the CPU,
// and a row per lookup on a GPU, where counting the distinct rows would synchronize.
struct EmbeddingBagBackward : BagLookup {
  const void* grad_output;  // [row_count, width]
  std::vector<BagGrads> grads;
  // Called once for each sparse gradient, in the order of the tables, and not from a task.
  std::function<SparseGrad(int64_t table, int64_t row_count)> allocate_sparse_grad;
};

inline std::out_of_range make_row_error(int64_t table, int64_t index, int64_t cardinality) {
  return std::out_of_range("table " + std::to_string(table) + " takes indices 0 to " +
                           std::to_string(cardinality - 1) + ", but got " + std::to_string(index));
}

// Valid offsets are less than `limit`.
inline std::invalid_argument make_offset_error(int64_t table, int64_t offset, int64_t limit) {
  return std::invalid_argument("the offsets of table " + std::to_string(table) +
                               " must start at 0, never decrease, and be at most " +
                               std::to_string(limit - 1) + ", but hold " + std::to_string(offset));
}

inline std::invalid_argument make_weight_error(int64_t table, int64_t lookup,
                                               int64_t lookup_count) {
  return std::invalid_argument("the per_sample_weights of table " + std::to_string(table) +
                               " must be finite, but element " + std::to_string(lookup) + " of " +
                               std::to_string(lookup_count) + " is not");
}

}  // namespace deepembed
