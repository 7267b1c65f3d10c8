// Products with a matrix of logs, in log space. The matrix is held as pieces of diagonals, one vector long,
// and those that are all minus infinity are left out: a band then costs as much as its entries.
#pragma once

#include <vector>

#include "simd.h"

namespace sumout {

// A piece may start a vector before the first row or end one after the last. So `in` and `marginals` need
// that much room on both sides, and `in` may hold no NaN or +inf there.
class Diagonals {
 public:
  Diagonals(const double* logs, Index rows, Index columns);

  Index size() const { return static_cast<Index>(logs_.size()); }

  // These two are for the vector of columns that starts at `column`.
  // The sum over i of `exp(in[i] + entry (i, j))` is `exp(peak) * sum`.
  void forward(Index column, const double* in, Vec& peak, Vec& sum) const;
  // Shares each column's marginal among its terms, and adds those to their rows' `marginals` and to the
  // matrix's. The `ratio` is the marginal over the sum.
  void backward(Index column, const double* in, Vec peak, Vec ratio, double* marginals);
  // Adds the matrix's marginals to an array of (rows, columns).
  void add_marginals(double* out) const;

 private:
  Vec terms(Index piece, const double* in) const;

  Index columns_;
  std::vector<Index> starts_;      // By vector of columns: its first piece.
  std::vector<Index> first_rows_;  // By piece.
  std::vector<double> logs_, marginals_;
};

}  // namespace sumout
