// The sum of the factors that all of a step's nodes share, prepared once for products.
//
// Its columns are the entries of a node's message, and its rows the joint states of what the other inflows
// read. So a chain of higher order becomes one of the first, and an axis that both read makes it
// block-sparse.
#pragma once

#include <optional>
#include <vector>

#include "banded.h"
#include "diagonals.h"
#include "sweep.h"

namespace sumout {

class Matrix {
 public:
  // The step's matrix, which is made when it is first asked for.
  static Matrix& of(Sweep& sweep, const Step& step);

  Matrix(Sweep& sweep, const Step& step);

  // No row of these sums to more than 1. They are the exponentials of the logs less `offset`.
  Banded& weights() { return *weights_; }
  const Banded& transposed();
  Diagonals& diagonals();

  // The sum of the tile's other inflows, but for a chain's link, as (rows, pitch) in `sweep.table`.
  double* assemble_rows(Sweep& sweep, const Tile& tile) const;
  // Hands marginals of (rows, pitch) to those inflows and to the request.
  void distribute_rows(Sweep& sweep, const Tile& tile, const double* marginals) const;
  // Hands what the products have counted to the matrix's own factors.
  void distribute(Sweep& sweep) const;

  const Index rows, columns;
  double offset = 0;
  bool is_lossless = true;

 private:
  template <class Visit>
  void for_each_place(const Plan& plan, Visit visit) const;

  const Step& step_;  // The first that used it.
  std::vector<Index>
      row_entries_;  // By row, a table entry that lies in it. Empty if the rows are the states.
  Buffer logs_;
  std::optional<Banded> weights_, transposed_;
  std::optional<Diagonals> diagonals_;
};

}  // namespace sumout
