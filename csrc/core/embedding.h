// Arguments of the embedding op: output = [dropout(table_0[cats_0]), ..., nums], row by row.
// Every array is contiguous. Table t is dropout stream t, with element row * width + column.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "core/dropout.h"

namespace deepembed {

struct EmbeddingTable {
  // [cardinality, width]: the weights in the forward pass, and a gradient or null in the backward
  void* data;
  int64_t cardinality;
  int64_t width;
  int64_t first_column;  // in the output
};

struct EmbeddingRows {
  Storage storage;  // of the tables, the numeric columns, the output and their gradients
  int64_t row_count, table_count;
  int64_t width;     // of the output
  const void* cats;  // [row_count, table_count], unchecked
  bool cats_are_int64;
  Dropout dropout;

  DE_INLINE int64_t get_index(int64_t row, int64_t table) const {
    const int64_t offset = row * table_count + table;
    return cats_are_int64 ? static_cast<const int64_t*>(cats)[offset]
                          : static_cast<const int32_t*>(cats)[offset];
  }
};

struct EmbeddingLookup : EmbeddingRows {
  std::vector<EmbeddingTable> tables;
};

struct EmbeddingForward : EmbeddingLookup {
  const void* nums;  // [row_count, numeric_width]
  int64_t numeric_width;
  void* output;  // [row_count, width]
};

// Overwrites each table's gradient in full.
struct EmbeddingBackward : EmbeddingLookup {
  const void* grad_output;  // [row_count, width]
};

inline std::out_of_range make_index_error(int64_t column, int64_t index, int64_t cardinality) {
  return std::out_of_range("categorical column " + std::to_string(column) + " holds index " +
                           std::to_string(index) + ", but its table takes 0 to " +
                           std::to_string(cardinality - 1));
}

}  // namespace deepembed
