#include "matrix.h"

#include <algorithm>

#include "scaling.h"

namespace sumout {
namespace {

// These many sums at once keep the multipliers busy and still fit in registers.
constexpr Index kWideVectors = 4, kNarrowColumns = 4, kCountedRows = kWidth == 4 ? 2 : 4, kCountedColumns = 4;

double* zeroed(Buffer& buffer, Index count) {
  if (!buffer.data()) std::fill_n(buffer.reserve(count), count, 0);
  return buffer.data();
}

}  // namespace

Banded::Banded(const double* weights, Index rows, Index columns, Index row_stride, Index column_stride)
    : rows_(rows),
      columns_(columns),
      pitch_(padded((columns + kNarrowColumns - 1) / kNarrowColumns * kNarrowColumns)) {
  double* values = zeroed(values_, rows * pitch_);
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < columns; ++j) values[i * pitch_ + j] = weights[i * row_stride + j * column_stride];
  }
  wide_bands_ = bands(kWideVectors * kWidth);
  narrow_bands_ = bands(kNarrowColumns);
}

std::vector<Banded::Range> Banded::bands(Index width) const {
  std::vector<Range> ranges((columns_ + width - 1) / width, {0, rows_});
  for (Index column = 0; column < columns_; column += width) {
    const auto is_zero = [&](Index row) {
      const double* start = values_.data() + row * pitch_ + column;
      return std::all_of(start, start + std::min(width, columns_ - column), [](double x) { return x == 0; });
    };
    auto& [start, stop] = ranges[column / width];
    while (start < stop && is_zero(start)) ++start;
    while (start < stop && is_zero(stop - 1)) --stop;
  }
  return ranges;
}

Banded::Range Banded::rows_near(Index column) const { return wide_bands_[column / (kWideVectors * kWidth)]; }

template <int kVectors>
void Banded::apply_block(const double* in, Index column, double* out) const {
  auto [i, stop] = rows_near(column);
  const double* row = values_.data() + i * pitch_ + column;
  Vec even[kVectors] = {}, odd[kVectors] = {};
  for (; i + 1 < stop; i += 2, row += 2 * pitch_) {
    for (int v = 0; v < kVectors; ++v) {
      even[v] += in[i] * load(row + v * kWidth);
      odd[v] += in[i + 1] * load(row + pitch_ + v * kWidth);
    }
  }
  for (int v = 0; v < kVectors; ++v) {
    if (i < stop) even[v] += in[i] * load(row + v * kWidth);
    store(out + column + v * kWidth, even[v] + odd[v]);
  }
}

void Banded::apply(const double* in, double* out) const {
  for (Index column = 0; column < columns_; column += kWideVectors * kWidth) {
    switch (padded(columns_ - column) / kWidth) {
      case 1:
        return apply_block<1>(in, column, out);
      case 2:
        return apply_block<2>(in, column, out);
      case 3:
        return apply_block<3>(in, column, out);
      default:
        apply_block<kWideVectors>(in, column, out);
    }
  }
}

void Banded::apply(const double* in, Index pitch, double* out) const {
  if (pitch == 1) return apply(in, out);
  for (Index column = 0; column < columns_; column += kNarrowColumns) {
    const auto [start, stop] = narrow_bands_[column / kNarrowColumns];
    for (Index node = 0; node < pitch; node += kWidth) {
      Vec sums[kNarrowColumns] = {};
      for (Index i = start; i < stop; ++i) {
        const Vec weight = load(in + i * pitch + node);
        for (Index j = 0; j < kNarrowColumns; ++j) sums[j] += weight * at(i, column + j);
      }
      for (Index j = 0; j < kNarrowColumns; ++j) {
        if (column + j < columns_) store(out + (column + j) * pitch + node, sums[j]);
      }
    }
  }
}

Matrix::Matrix(const Step& step, Buffer logs)
    : step(step),
      states(step.states),
      entries(step.entries),
      logs_(std::move(logs)),
      weights(exponentiated()) {}

Banded Matrix::exponentiated() {
  Buffer flat;
  double peaks[kWidth], sums[kWidth];
  is_lossless = exponentiate(logs_.data(), step.size(), 1, flat.reserve(step.size()), peaks, sums);
  is_regular = sums[0] < kInfinity;
  peak = peaks[0];
  return {flat.data(), states, entries, entries, 1};
}

const Banded& Matrix::transposed() {
  if (!transposed_)
    transposed_ = std::make_unique<Banded>(weights.data(), entries, states, 1, weights.pitch());
  return *transposed_;
}

Matrix::Column Matrix::column(Index entry) {
  if (column_starts_.empty()) {
    column_starts_.push_back(0);
    for (Index r = 0; r < entries; ++r) {
      for (Word x = 0; x < states; ++x) {
        if (const double value = logs_.data()[x * entries + r]; value != -kInfinity) {
          column_states_.push_back(x);
          column_logs_.push_back(value);
        }
      }
      column_starts_.push_back(static_cast<Word>(column_states_.size()));
    }
  }
  const Word start = column_starts_[entry];
  return {{column_states_.data() + start, column_starts_[entry + 1] - start}, column_logs_.data() + start};
}

double* Matrix::counts() { return zeroed(counts_, states * padded(entries)); }

double* Matrix::rescued() { return zeroed(rescued_, step.size()); }

void Matrix::count(const double* own, const double* ratios, Index pitch) {
  double* counted = counts();
  const Index row_size = padded(entries);
  if (pitch == 1) {
    for (Index r = 0; r < entries; r += kWidth) {
      const Vec ratio = leading(load(ratios + r), entries - r, 0);
      const auto [start, stop] = weights.rows_near(r);
      for (Index x = start; x < stop; ++x) {
        store(counted + x * row_size + r, load(counted + x * row_size + r) + own[x] * ratio);
      }
    }
    return;
  }
  for (Index r = 0; r < entries; r += kCountedColumns) {
    const auto [start, stop] = weights.rows_near(r);
    for (Index x = start; x < stop; x += kCountedRows) {
      // A block that overhangs repeats the last row or column, and drops those sums.
      const double *left[kCountedRows], *right[kCountedColumns];
      for (Index i = 0; i < kCountedRows; ++i) left[i] = own + std::min(x + i, states - 1) * pitch;
      for (Index j = 0; j < kCountedColumns; ++j) right[j] = ratios + std::min(r + j, entries - 1) * pitch;
      Vec sums[kCountedRows][kCountedColumns] = {};
      for (Index node = 0; node < pitch; node += kWidth) {
        for (Index i = 0; i < kCountedRows; ++i) {
          for (Index j = 0; j < kCountedColumns; ++j)
            sums[i][j] += load(left[i] + node) * load(right[j] + node);
        }
      }
      for (Index i = 0; i < kCountedRows; ++i) {
        for (Index j = 0; j < kCountedColumns; ++j) {
          if (x + i < stop && r + j < entries) counted[(x + i) * row_size + r + j] += fold(sums[i][j], kAdd);
        }
      }
    }
  }
}

void Matrix::marginals(double* out) const {
  const double *counted = counts_.data(), *exact = rescued_.data();
  for (Index x = 0; x < states; ++x) {
    for (Index r = 0; r < entries; ++r) {
      out[x * entries + r] =
          counted[x * padded(entries) + r] * weights.at(x, r) + (exact ? exact[x * entries + r] : 0);
    }
  }
}

}  // namespace sumout
