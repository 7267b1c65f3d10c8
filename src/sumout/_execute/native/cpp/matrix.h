// A table that many nodes share, exponentiated once, and its products.
#pragma once

#include <vector>

#include "buffer.h"
#include "plan.h"
#include "simd.h"

namespace sumout {

// Weights of (rows, columns). Products skip the zeros at both ends of each column.
class Banded {
 public:
  struct Range {
    Index start, stop;
  };

  // Entry (i, j) is `weights[i * row_stride + j * column_stride]`.
  Banded(const double* weights, Index rows, Index columns, Index row_stride, Index column_stride);

  const double* data() const { return values_.data(); }
  Index pitch() const { return pitch_; }
  // Outside these rows, the block of columns that holds this one is zero.
  Range rows_near(Index column) const;
  double at(Index row, Index column) const { return values_.data()[row * pitch_ + column]; }
  // `out[j]` is the sum over i of `in[i]` times entry (i, j). It is written in whole vectors.
  void apply(const double* in, double* out) const;
  // The same for each of `pitch` nodes: from (rows, pitch) to (columns, pitch).
  void apply(const double* in, Index pitch, double* out) const;

 private:
  std::vector<Range> bands(Index width) const;
  template <int kVectors>
  void apply_block(const double* in, Index column, double* out) const;

  Index rows_, columns_, pitch_;
  Buffer values_;
  std::vector<Range> wide_bands_, narrow_bands_;  // The rows that matter to each block of columns.
};

class Matrix {
 public:
  // The states at which a column is not minus infinity, and its logs there.
  struct Column {
    Span<Word> states;
    const double* logs;
  };

  // Takes over `logs`, of (states, entries).
  Matrix(const Step& step, Buffer logs);

  const Banded& transposed();
  Column column(Index entry);
  // Adds the products of `weights`, of (states, pitch), and `ratios`, of (entries, pitch), over the nodes.
  // Times the matrix's own weights, they are its marginals.
  void count(const double* weights, const double* ratios, Index pitch);
  // Marginals of (states, entries) that were found in log space. The caller adds to them.
  double* rescued();
  // Writes the marginals, of (states, entries).
  void marginals(double* out) const;

  const Step& step;  // The first that used it.
  const Index states, entries;
  double peak = 0;                             // The weights are the exponentials of the logs less this.
  bool is_lossless = true, is_regular = true;  // The second is false with NaN or +inf.

 private:
  Banded exponentiated();
  double* counts();

  Buffer logs_, counts_, rescued_;
  std::unique_ptr<Banded> transposed_;
  std::vector<Word> column_starts_, column_states_;
  std::vector<double> column_logs_;

 public:
  const Banded weights;
};

}  // namespace sumout
