// Independent nodes that share a matrix: an exponential for each row, a product, and a log for each entry.
#include "matrix.h"
#include "scaling.h"

namespace sumout {
namespace {

// The weights of (rows, pitch) come first, and then the sums of (entries, pitch).
Index message_offset(const Tile& tile) { return padded(tile.step.rows * tile.pitch); }

Index shared_size(const Tile& tile) { return message_offset(tile) + padded(tile.message_size()); }

bool shared_forward(Sweep& sweep, const Tile& tile, double* kept, bool again) {
  const Index pitch = tile.pitch, size = tile.message_size();
  Matrix& matrix = Matrix::of(sweep, tile.step);
  const double* logs = matrix.assemble_rows(sweep, tile);
  double *peaks = sweep.nodes.reserve(2 * padded(pitch)), *totals = peaks + padded(pitch);
  const bool is_lossless = exponentiate(logs, matrix.rows, pitch, kept, peaks, totals) && matrix.is_lossless;
  sweep.needs_log_space |= !(sum(totals, tile.count) < kInfinity);

  double *sums = kept + message_offset(tile), *message = sweep.message.reserve(size);
  matrix.weights().apply(kept, pitch, sums);
  if (!is_lossless && minimum(sums, size) < kLeastExactSum) return false;
  if (again) return true;
  for (Index i = 0; i < size; i += kWidth) store(message + i, log(load(sums + i)));
  count_offsets(sweep, tile, peaks);
  for (Index i = 0; i < pitch; i += kWidth) store(peaks + i, splat(matrix.offset));
  count_offsets(sweep, tile, peaks);
  send(sweep, tile, message);
  return true;
}

void shared_backward(Sweep& sweep, const Tile& tile, double* kept) {
  Matrix& matrix = Matrix::of(sweep, tile.step);
  const Index pitch = tile.pitch, size = matrix.rows * pitch;
  double *ratios = receive(sweep, tile), *marginals = sweep.weights.reserve(size);
  divide(ratios, kept + message_offset(tile), tile.message_size());
  matrix.transposed().apply(ratios, pitch, marginals);
  for (Index i = 0; i < size; i += kWidth) store(marginals + i, load(marginals + i) * load(kept + i));
  if (pitch == 1) {
    matrix.weights().count_by_node(kept, ratios, 1);
  } else {
    matrix.weights().count_by_row(kept, ratios, pitch);
  }
  matrix.distribute_rows(sweep, tile, marginals);
}

}  // namespace

const Kernel kShared{shared_size, shared_forward, shared_backward};

}  // namespace sumout
