// Between arrays with the node last, as tiles have them, and arrays with a row for each node.
#pragma once

#include <utility>

#include "simd.h"

namespace sumout {

// Elements of `a` and `b` in turn, from the element `kFirst` of each.
template <std::size_t kFirst, std::size_t... kPlaces>
Vec interleave(Vec a, Vec b, std::index_sequence<kPlaces...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kPlaces / 2 + kPlaces % 2 * kWidth)...);
#else
  return __builtin_shuffle(a, b, Bits{(kFirst + kPlaces / 2 + kPlaces % 2 * kWidth)...});
#endif
}

// Calls `put(i, column i)` for the square whose rows are `get(i)`.
template <class Get, class Put>
[[gnu::always_inline]] inline void transpose_block(Get get, Put put) {
  constexpr auto kPlaces = std::make_index_sequence<kWidth>();
  constexpr Index kRounds = __builtin_ctz(kWidth);
  Vec block[kWidth];
  unrolled<kWidth>([&](Index i) { block[i] = get(i); });
  unrolled<kRounds>([&](Index) {
    Vec mixed[kWidth];
    unrolled<kWidth / 2>([&](Index i) {
      mixed[2 * i] = interleave<0>(block[i], block[i + kWidth / 2], kPlaces);
      mixed[2 * i + 1] = interleave<kWidth / 2>(block[i], block[i + kWidth / 2], kPlaces);
    });
    unrolled<kWidth>([&](Index i) { block[i] = mixed[i]; });
  });
  unrolled<kWidth>([&](Index i) { put(i, block[i]); });
}

// From (rows, columns) to (columns, padded(rows)), with `fill` for the missing rows. `columns` must be
// padded.
[[gnu::flatten]] inline void transpose(const double* from, Index rows, Index columns, double fill,
                                       double* to) {
  for (Index row = 0; row < rows; row += kWidth) {
    for (Index column = 0; column < columns; column += kWidth) {
      transpose_block(
          [&](Index i) { return row + i < rows ? load(from + (row + i) * columns + column) : splat(fill); },
          [&](Index i, Vec values) { store(to + (column + i) * padded(rows) + row, values); });
    }
  }
}

}  // namespace sumout
