// What the kernels for a stretch of a chain share.
#pragma once

#include <cmath>

#include "matrix.h"
#include "scaling.h"
#include "transpose.h"

namespace sumout {

// A message is rescaled when its peak passes these bounds.
constexpr double kLowestPeak = 0x1p-32, kHighestPeak = 0x1p32;

inline Span<Inflow> without_link(Span<Inflow> inflows) { return {inflows.data + 1, inflows.size - 1}; }

// The logs that the tile's first node gets, in `sweep.message`, padded with minus infinity.
inline double* first_message(Sweep& sweep, const Tile& tile) {
  const Index entries = tile.step.entries;
  const View view = read(sweep, sweep.inflows(tile)[0], tile.node(0), sweep.values[tile.step.target]);
  double* logs = sweep.message.reserve(padded(entries));
  for (Index r = 0; r < padded(entries); ++r) logs[r] = r < entries ? view.data[r * view.stride] : -kInfinity;
  return logs;
}

// What has been taken out of a stretch's weights and messages, and whether they are still lossless.
struct Scaling {
  // Exponentiates `logs`, of (rows, pitch), into `weights`, and the first node's message into `first`.
  Scaling(Sweep& sweep, const Tile& tile, const double* logs, Index rows, double* weights, double* first) {
    double *peaks = sweep.nodes.reserve(2 * tile.pitch), *sums = peaks + tile.pitch;
    is_lossless = exponentiate(logs, rows, tile.pitch, weights, peaks, sums);
    offset = sum(peaks, tile.count);
    const double total = sum(sums, tile.count);
    is_lossless &= exponentiate(first_message(sweep, tile), tile.step.entries, 1, first, peaks, sums);
    offset += peaks[0];
    is_regular = total + sums[0] < kInfinity;
    if (tile.step.matrix < 0) return;
    const Matrix& matrix = Matrix::of(sweep, tile.step);
    offset += matrix.offset * static_cast<double>(tile.count);
    is_lossless &= matrix.is_lossless;
  }

  // For a message with an entry below `kLeastLossless`, or too high a peak: the power of two by which to
  // multiply it, or 0 if underflow may have changed it. `least_positive` is its least entry other than zero.
  double rescale(double least, double least_positive, double peak) {
    if (!is_lossless && least < kLeastExactSum) return 0;
    double scale = 1;
    if (peak > 0 && (peak < kLowestPeak || peak > kHighestPeak) && peak < kInfinity) {
      const int power = std::ilogb(peak);
      scale = std::ldexp(1.0, -power);
      offset += power * kLog2;
    }
    is_lossless &= least_positive * scale >= kLeastLossless;
    return scale;
  }

  double offset;
  bool is_lossless, is_regular;  // The second is false with NaN or +inf.
};

// Counts what was taken out, and sends the `last` node's scaled message.
inline void finish_stretch(Sweep& sweep, const Tile& tile, const Scaling& scaling, const double* last) {
  sweep.total += sweep.copies(tile, 0) * scaling.offset;
  double* logs = sweep.message.reserve(tile.step.entries);
  for (Index r = 0; r < tile.step.entries; r += kWidth) store(logs + r, log(load(last + r)));
  send(sweep, tile.node(tile.count - 1), logs);
}

// Only decoding and adjoints read the messages within a stretch.
inline bool wants_inner_messages(const Sweep& sweep) {
  return sweep.request.query == Query::kSample || sweep.request.query == Query::kAdjoints;
}

// Stores those, from the scaled messages of (entries, pitch) that the nodes get, starting at column `first`.
inline void store_inner_messages(Sweep& sweep, const Tile& tile, const double* scaled, Index first) {
  double* logs = sweep.message.reserve(tile.message_size());
  for (Index i = 0; i < tile.message_size(); i += kWidth) store(logs + i, log(load(scaled + i)));
  normalise(sweep, tile, logs);
  write(sweep, Sweep::outflow(tile.step), {tile.step, tile.first, tile.count - 1, tile.pitch}, logs + first,
        sweep.messages[tile.step.target]);
}

// Hands on the marginals of a matrix's rows, from an array with a padded row for each node.
inline void distribute_by_node(Sweep& sweep, const Tile& tile, const double* marginals) {
  const Matrix& matrix = Matrix::of(sweep, tile.step);
  if (tile.step.is_chain) {
    write(sweep, sweep.inflows(tile)[0], tile.node(0), marginals, sweep.results[tile.step.target]);
  }
  double* by_row = sweep.table.reserve(padded(matrix.rows) * tile.pitch);
  transpose(marginals, tile.count, padded(matrix.rows), 0, by_row);
  matrix.distribute_rows(sweep, tile, by_row);
}

}  // namespace sumout
