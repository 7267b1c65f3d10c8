#include "diagonals.h"

namespace sumout {
namespace {

// Fewer than 2^31 terms this far below the largest do not change their sum.
constexpr double kNegligible = -60;

}  // namespace

Diagonals::Diagonals(const double* logs, Index rows, Index columns) : columns_(columns), starts_{0} {
  for (Index column = 0; column < columns; column += kWidth) {
    for (Index row = 1 - kWidth; row < rows; ++row) {
      double piece[kWidth];
      bool is_possible = false;
      for (Index i = 0; i < kWidth; ++i) {
        const bool is_inside = row + i >= 0 && row + i < rows && column + i < columns;
        piece[i] = is_inside ? logs[(row + i) * columns + column + i] : -kInfinity;
        is_possible |= piece[i] != -kInfinity;
      }
      if (!is_possible) continue;
      first_rows_.push_back(row);
      logs_.insert(logs_.end(), piece, piece + kWidth);
    }
    starts_.push_back(static_cast<Index>(first_rows_.size()));
  }
  marginals_.resize(logs_.size());
}

inline Vec Diagonals::terms(Index piece, const double* in) const {
  return load(in + first_rows_[piece]) + load(&logs_[piece * kWidth]);
}

void Diagonals::forward(Index column, const double* in, Vec& peak, Vec& sum) const {
  const Index start = starts_[column / kWidth], stop = starts_[column / kWidth + 1];
  Vec largest = splat(-kInfinity), total{};
  for (Index i = start; i < stop; ++i) largest = larger(largest, terms(i, in));
  largest = finite_or_zero(largest);
  for (Index i = start; i < stop; ++i) {
    const Vec term = terms(i, in) - largest;
    // The test costs more than it saves on a narrow band.
    if (stop - start <= 4 || fold(term, kLarger) > kNegligible) total += exp(term);
  }
  peak = largest, sum = total;
}

void Diagonals::backward(Index column, const double* in, Vec peak, Vec ratio, double* marginals) {
  if (fold(ratio, kLarger) == 0) return;
  for (Index i = starts_[column / kWidth]; i < starts_[column / kWidth + 1]; ++i) {
    const Vec joint = exp(terms(i, in) - peak) * ratio;
    store(&marginals_[i * kWidth], load(&marginals_[i * kWidth]) + joint);
    store(marginals + first_rows_[i], load(marginals + first_rows_[i]) + joint);
  }
}

void Diagonals::add_marginals(double* out) const {
  for (Index column = 0; column < columns_; column += kWidth) {
    for (Index piece = starts_[column / kWidth]; piece < starts_[column / kWidth + 1]; ++piece) {
      for (Index i = 0; i < kWidth; ++i) {
        if (logs_[piece * kWidth + i] == -kInfinity) continue;
        out[(first_rows_[piece] + i) * columns_ + column + i] += marginals_[piece * kWidth + i];
      }
    }
  }
}

}  // namespace sumout
