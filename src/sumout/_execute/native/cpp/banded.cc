#include "banded.h"

#include <algorithm>

namespace sumout {
namespace {

// Blocks of these sizes keep the multipliers busy, and their sums still fit in registers.
constexpr Index kWideVectors = 8, kWideColumns = kWideVectors * kWidth, kNarrowColumns = 4;
constexpr Index kCountedRows = kWidth == 4 ? 2 : 4, kCountedVectors = 4;

// Calls `run` with the smaller of `vectors` and `kMost` as a constant.
template <Index kMost, class Run>
void with_vectors(Index vectors, Run run) {
  if constexpr (kMost > 1) {
    if (vectors < kMost) return with_vectors<kMost - 1>(vectors, run);
  }
  run(Constant<kMost>{});
}

}  // namespace

Banded::Banded(const double* weights, Index rows, Index columns, Index row_stride, Index column_stride)
    : rows_(rows),
      columns_(columns),
      pitch_(padded((columns + kNarrowColumns - 1) / kNarrowColumns * kNarrowColumns)) {
  double* values = values_.reserve(rows * pitch_);
  std::fill_n(values, rows * pitch_, 0);
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < columns; ++j) values[i * pitch_ + j] = weights[i * row_stride + j * column_stride];
  }
  wide_bands_ = bands(kWideColumns);
  narrow_bands_ = bands(kNarrowColumns);
}

std::vector<Banded::Range> Banded::bands(Index width) const {
  std::vector<Range> ranges((columns_ + width - 1) / width, {0, rows_});
  for (Index column = 0; column < columns_; column += width) {
    const auto is_zero = [&](Index row) {
      const double* start = values_.data() + row * pitch_ + column;
      return std::all_of(start, start + std::min(width, columns_ - column), [](double x) { return x == 0; });
    };
    Range& range = ranges[column / width];
    while (range.start < range.stop && is_zero(range.start)) ++range.start;
    while (range.start < range.stop && is_zero(range.stop - 1)) --range.stop;
  }
  return ranges;
}

template <int kVectors>
[[gnu::flatten]] void Banded::apply_block(Index column, const double* in, double* out, const double* factor,
                                          double* product) const {
  // Few vectors would wait on each other's additions, so the rows take turns among several sums.
  constexpr Index kTurns = kVectors <= 2 ? 4 : kVectors <= 4 ? 2 : 1;
  const Range band = wide_bands_[column / kWideColumns];
  const double* values = values_.data() + column;
  Vec sums[kTurns * kVectors];
  unrolled<kTurns * kVectors>([&](Index i) { sums[i] = Vec{}; });
  const auto add = [&](Index turn, Index row) {
    unrolled<kVectors>(
        [&](Index v) { sums[turn * kVectors + v] += in[row] * load(values + row * pitch_ + v * kWidth); });
  };
  Index row = band.start;
  for (; row + kTurns <= band.stop; row += kTurns)
    unrolled<kTurns>([&](Index turn) { add(turn, row + turn); });
  unrolled<kTurns - 1>([&](Index turn) {
    if (row + turn < band.stop) add(turn, row + turn);
  });
  unrolled<kVectors>([&](Index v) {
    Vec total = sums[v];
    if constexpr (kTurns > 1) total += sums[kVectors + v];
    if constexpr (kTurns > 2) total += sums[2 * kVectors + v] + sums[3 * kVectors + v];
    store(product + column + v * kWidth, total * load(factor + column + v * kWidth));
    store(out + column + v * kWidth, total);
  });
}

void Banded::apply(const double* in, double* out, const double* factor, double* product) const {
  for (Index column = 0; column < columns_; column += kWideColumns) {
    with_vectors<kWideVectors>(padded(columns_ - column) / kWidth,
                               [&](auto vectors) { apply_block<vectors>(column, in, out, factor, product); });
  }
}

void Banded::apply(const double* in, Index pitch, double* out) const {
  if (pitch == 1) return apply(in, out, values_.data(), out);  // The sums overwrite the unwanted product.
  for (Index column = 0; column < columns_; column += kNarrowColumns) {
    const Range band = narrow_bands_[column / kNarrowColumns];
    const Index stride = pitch_, count = std::min(kNarrowColumns, columns_ - column);
    const double* values = values_.data() + column;
    for (Index node = 0; node < pitch; node += kWidth) {
      Vec sums[kNarrowColumns];
      unrolled<kNarrowColumns>([&](Index j) { sums[j] = Vec{}; });
      for (Index i = band.start; i < band.stop; ++i) {
        unrolled<kNarrowColumns>(
            [&](Index j) { sums[j] += load(in + i * pitch + node) * values[i * stride + j]; });
      }
      unrolled<kNarrowColumns>([&](Index j) {
        if (j < count) store(out + (column + j) * pitch + node, sums[j]);
      });
    }
  }
}

double* Banded::counts() {
  const Index size = (rows_ + kCountedRows) * pitch_;  // A block may overhang.
  if (!counts_.data()) std::fill_n(counts_.reserve(size), size, 0);
  return counts_.data();
}

template <int kVectors>
[[gnu::flatten]] void Banded::count_block(Index column, const double* left, const double* right,
                                          Index nodes) {
  const Range band = wide_bands_[column / kWideColumns];
  const Index left_pitch = padded(rows_), right_pitch = padded(columns_), stride = pitch_;
  double* counted = counts() + column;
  for (Index row = band.start; row < band.stop; row += kCountedRows) {
    Vec sums[kCountedRows * kVectors];
    const auto place = [&](Index i) {
      return counted + (row + i / kVectors) * stride + i % kVectors * kWidth;
    };
    unrolled<kCountedRows * kVectors>([&](Index i) { sums[i] = Vec{}; });
    for (Index node = 0; node < nodes; ++node) {
      const double *lefts = left + node * left_pitch + row, *rights = right + node * right_pitch + column;
      unrolled<kCountedRows * kVectors>(
          [&](Index i) { sums[i] += lefts[i / kVectors] * load(rights + i % kVectors * kWidth); });
    }
    unrolled<kCountedRows * kVectors>([&](Index i) { store(place(i), load(place(i)) + sums[i]); });
  }
}

void Banded::count_by_node(const double* left, const double* right, Index nodes) {
  for (Index column = 0; column < columns_; column += kCountedVectors * kWidth) {
    with_vectors<kCountedVectors>(padded(columns_ - column) / kWidth,
                                  [&](auto vectors) { count_block<vectors>(column, left, right, nodes); });
  }
}

[[gnu::flatten]] void Banded::count_by_row(const double* left, const double* right, Index pitch) {
  double* counted = counts();
  for (Index column = 0; column < columns_; column += kNarrowColumns) {
    const Range band = narrow_bands_[column / kNarrowColumns];
    for (Index row = band.start; row < band.stop; row += kCountedRows) {
      // A block that overhangs repeats the last row or column, into counts that are never read.
      const double *lefts[kCountedRows], *rights[kNarrowColumns];
      for (Index i = 0; i < kCountedRows; ++i) lefts[i] = left + std::min(row + i, rows_ - 1) * pitch;
      for (Index j = 0; j < kNarrowColumns; ++j)
        rights[j] = right + std::min(column + j, columns_ - 1) * pitch;
      constexpr Index kSums = kCountedRows * kNarrowColumns;
      Vec sums[kSums];
      unrolled<kSums>([&](Index i) { sums[i] = Vec{}; });
      for (Index node = 0; node < pitch; node += kWidth) {
        unrolled<kSums>([&](Index i) {
          sums[i] += load(lefts[i / kNarrowColumns] + node) * load(rights[i % kNarrowColumns] + node);
        });
      }
      unrolled<kSums>([&](Index i) {
        counted[(row + i / kNarrowColumns) * pitch_ + column + i % kNarrowColumns] += fold(sums[i], kAdd);
      });
    }
  }
}

}  // namespace sumout
