// Vectors of doubles, as wide as the instruction set that this file is compiled for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

namespace sumout {

using Index = std::ptrdiff_t;

#if defined(__AVX512F__)
constexpr Index kWidth = 8;
#elif defined(__AVX2__)
constexpr Index kWidth = 4;
#else
constexpr Index kWidth = 2;
#endif

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kLog2 = 0.6931471805599453;

using Vec = double __attribute__((vector_size(8 * kWidth)));
using Bits = std::uint64_t __attribute__((vector_size(8 * kWidth)));

constexpr Index padded(Index count) { return (count + kWidth - 1) / kWidth * kWidth; }

template <Index kValue>
using Constant = std::integral_constant<Index, kValue>;

// Calls `run` on 0 to `kCount - 1` without a loop, so that arrays that it indexes stay in registers.
template <Index kCount, class Run>
[[gnu::always_inline]] inline void unrolled(Run run) {
  if constexpr (kCount > 0) {
    unrolled<kCount - 1>(run);
    run(kCount - 1);
  }
}

constexpr Index kMaxConstantSize = 4;

// Calls `run(size)`, with a constant if the size is small enough for its loops to be unrolled.
template <class Run>
void with_size(Index size, Run run) {
  switch (size) {
    case 2:
      return run(Constant<2>{});
    case 3:
      return run(Constant<3>{});
    case 4:
      return run(Constant<4>{});
    default:
      return run(size);
  }
}

inline Vec splat(double x) { return x - Vec{}; }

// Unlike `memcpy`, a store through this type does not make the compiler reload every index and pointer.
typedef double Unaligned __attribute__((vector_size(8 * kWidth), aligned(8)));

inline Vec load(const double* from) { return *reinterpret_cast<const Unaligned*>(from); }

inline void store(double* to, Vec x) { *reinterpret_cast<Unaligned*>(to) = x; }

// These two may drop a NaN.
template <class T>
T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
T larger_or_nan(T a, T b) {
  return ((a > b) | (a != a)) ? a : b;
}

template <class T>
T finite_or_zero(T x) {
  return x - x == 0 ? x : T{};
}

// Combines a vector's elements by halving it.
template <class V, class Combine>
double fold(V x, Combine combine) {
  if constexpr (sizeof x == 2 * sizeof(double)) {
    return combine(double{x[0]}, double{x[1]});
  } else {
    typedef double Half __attribute__((vector_size(sizeof(V) / 2)));
    Half halves[2];
    std::memcpy(halves, &x, sizeof x);
    return fold(combine(halves[0], halves[1]), combine);
  }
}

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kLarger = [](auto a, auto b) { return larger(a, b); };
constexpr auto kLargerOrNan = [](auto a, auto b) { return larger_or_nan(a, b); };
constexpr auto kSmaller = [](auto a, auto b) { return smaller(a, b); };

// `x` in the first `count` elements, and `rest` in the others.
inline Vec leading(Vec x, Index count, double rest) {
  constexpr double kPositions[] = {0, 1, 2, 3, 4, 5, 6, 7};
  return load(kPositions) < splat(static_cast<double>(count)) ? x : splat(rest);
}

// Combines `count` values. It reads up to a vector past them.
template <class Combine>
double reduce(const double* values, Index count, double unit, Combine combine) {
  Vec result = splat(unit);
  Index i = 0;
  for (; i + kWidth < count; i += kWidth) result = combine(result, load(values + i));
  return fold(combine(result, leading(load(values + i), count - i, unit)), combine);
}

inline double sum(const double* values, Index count) { return reduce(values, count, 0, kAdd); }

inline double maximum(const double* values, Index count) {
  return reduce(values, count, -kInfinity, kLarger);
}

inline double minimum(const double* values, Index count) {
  return reduce(values, count, kInfinity, kSmaller);
}

// Writes zeros, in whole vectors.
inline void clear(double* values, Index count) {
  for (Index i = 0; i < count; i += kWidth) store(values + i, Vec{});
}

// log 2 in two parts, of which the first has an exact product with any exponent.
constexpr double kLog2High = 0x1.62e42feep-1, kLog2Low = 0x1.a39ef35793c76p-33;

// Within two units in the last place. Results below the normal range are zero, as they are in XLA.
inline Vec exp(Vec x) {
  // Adding this rounds to an integer, and leaves it, with the exponent's bias, in the lowest bits.
  constexpr double kRounder = 0x1.8p52 + 1023;
  const Vec rounded = x * (1 / kLog2) + kRounder, n = rounded - kRounder;
  const Vec r = (x - n * kLog2High) - n * kLog2Low, r2 = r * r, r4 = r2 * r2;
  const Vec low = (r * (1. / 6) + 1. / 2) + r2 * (r * (1. / 120) + 1. / 24);
  const Vec middle = (r * (1. / 5040) + 1. / 720) + r2 * (r * (1. / 362880) + 1. / 40320);
  const Vec high = (r * (1. / 39916800) + 1. / 3628800) + r2 * (1. / 479001600);
  const Vec result = (1 + (r + r2 * (low + r4 * (middle + r4 * high)))) * (Vec)((Bits)rounded << 52);
  return x < -708 ? Vec{} : x > 709 ? splat(kInfinity) : result;
}

// For x that is zero, normal and positive, infinite or NaN.
inline Vec log(Vec x) {
  constexpr std::uint64_t kOne = 0x3ff0000000000000, kRootHalf = 0x3fe6a09e667f3bcd;
  constexpr std::uint64_t kMantissa = 0x000fffffffffffff, kTwoTo52 = 0x4330000000000000;
  // x is m times 2^n, with m within a factor of the square root of 2 from 1.
  const Bits bits = (Bits)x + (kOne - kRootHalf);
  const Vec n = (Vec)(bits >> 52 | kTwoTo52) - (0x1p52 + 1023), m = (Vec)((bits & kMantissa) + kRootHalf);
  // log m is twice the inverse hyperbolic tangent of s.
  const Vec s = (m - 1) / (m + 1), z = s * s, z2 = z * z, z4 = z2 * z2;
  const Vec low = (z * (2. / 5) + 2. / 3) + z2 * (z * (2. / 9) + 2. / 7);
  const Vec high = (z * (2. / 13) + 2. / 11) + z2 * (z * (2. / 17) + 2. / 15) + z4 * (2. / 19);
  const Vec result = n * kLog2High + (2 * s + (s * z * (low + z4 * high) + n * kLog2Low));
  return x == 0 ? splat(-kInfinity) : x < kInfinity ? result : x;
}

inline Vec log_add_exp(Vec a, Vec b) {
  const Vec top = finite_or_zero(larger(a, b));
  return log(exp(a - top) + exp(b - top)) + top;
}

}  // namespace sumout
