// Products with a matrix of weights. They skip the zeros at both ends of each block of columns.
#pragma once

#include <vector>

#include "buffer.h"
#include "simd.h"

namespace sumout {

class Banded {
 public:
  // Entry (i, j) is `weights[i * row_stride + j * column_stride]`.
  Banded(const double* weights, Index rows, Index columns, Index row_stride, Index column_stride);

  Banded transposed() const { return {values_.data(), columns_, rows_, 1, pitch_}; }
  double at(Index row, Index column) const { return values_.data()[row * pitch_ + column]; }

  // `out[j]` is the sum over i of `in[i]` times entry (i, j), and `product` is `out` times `factor`.
  void apply(const double* in, double* out, const double* factor, double* product) const;
  // The first of those for each of `pitch` nodes: from (rows, pitch) to (columns, pitch).
  void apply(const double* in, Index pitch, double* out) const;

  // Each adds, over some nodes, the products of a `left` for each row and a `right` for each column. The
  // first takes arrays of (nodes, padded size), and the second of (size, pitch).
  void count_by_node(const double* left, const double* right, Index nodes);
  void count_by_row(const double* left, const double* right, Index pitch);
  // What has been counted at an entry, times its weight.
  double marginal(Index row, Index column) const {
    return counts_.data() ? counts_.data()[row * pitch_ + column] * at(row, column) : 0;
  }

 private:
  struct Range {
    Index start, stop;
  };

  std::vector<Range> bands(Index width) const;
  double* counts();
  template <int kVectors>
  void apply_block(Index column, const double* in, double* out, const double* factor, double* product) const;
  template <int kVectors>
  void count_block(Index column, const double* left, const double* right, Index nodes);

  Index rows_, columns_, pitch_;
  Buffer values_, counts_;
  std::vector<Range> wide_bands_, narrow_bands_;  // The rows that matter to each block of columns.
};

}  // namespace sumout
