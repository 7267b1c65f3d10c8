// Leaving log space, and when arithmetic outside it is exact.
#pragma once

#include "simd.h"

namespace sumout {

// Weights and messages are at most 2^64, and a term that underflows is below 2^-1022 times that. So underflow
// does not change a sum that is at least this.
constexpr double kLeastExactSum = 0x1p-800;
// No product of three weights underflows if each is zero or at least this. Any sum of them is then exact, and
// a zero is a true zero. Such weights are called lossless.
constexpr double kLeastLossless = 0x1p-260, kLogLeastLossless = -260 * kLog2;

// For `logs` of (rows, columns): each column's peak, or 0 if that is not finite; the `weights`, which are the
// exponentials less the peak; and their sum. Each array needs a vector's room past its end. Gives whether the
// weights are lossless, if `columns` is 1 or fills whole vectors.
inline bool exponentiate(const double* logs, Index rows, Index columns, double* weights, double* peaks,
                         double* sums) {
  Vec least{};
  const auto weight_of = [&](Vec value, Vec peak) {
    least = smaller(least, value > -kInfinity ? value - peak : Vec{});
    return exp(value - peak);
  };
  if (columns == 1) {
    const Vec peak = splat(finite_or_zero(maximum(logs, rows)));
    Vec total{};
    for (Index x = 0; x < rows; x += kWidth) {
      const Vec weight = weight_of(leading(load(logs + x), rows - x, -kInfinity), peak);
      store(weights + x, weight);
      total += weight;
    }
    store(peaks, peak);
    store(sums, splat(fold(total, kAdd)));
  } else {
    // From the end, since a row's last vector spills into the next row.
    for (Index i = padded(columns) - kWidth; i >= 0; i -= kWidth) {
      Vec peak = load(logs + i), total{};
      for (Index x = 1; x < rows; ++x) peak = larger(peak, load(logs + x * columns + i));
      peak = finite_or_zero(peak);
      for (Index x = 0; x < rows; ++x) {
        const Vec weight = weight_of(load(logs + x * columns + i), peak);
        store(weights + x * columns + i, weight);
        total += weight;
      }
      store(peaks + i, peak);
      store(sums + i, total);
    }
  }
  return fold(least, kSmaller) >= kLogLeastLossless;
}

// Divides marginals by the sums that they are shared among. Where a sum is not positive the ratio is zero.
inline void divide(double* marginals, const double* sums, Index count) {
  for (Index i = 0; i < count; i += kWidth) {
    const Vec total = load(sums + i);
    store(marginals + i, total > 0 ? load(marginals + i) / total : Vec{});
  }
}

}  // namespace sumout
