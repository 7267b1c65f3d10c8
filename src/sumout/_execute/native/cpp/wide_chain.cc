// A stretch of a chain whose nodes share a matrix, in scaled arithmetic, with vectors along the message.
#include "chain.h"

namespace sumout {
namespace {

// What the forward pass keeps, with a row for each node and one more for the message that leaves.
struct WideStretch {
  WideStretch(const Tile& tile, double* kept)
      : length(padded(tile.step.entries)), weights(kept), weighted(kept + (tile.pitch + 1) * length) {}

  static Index size(const Tile& tile) { return 2 * (tile.pitch + 1) * padded(tile.step.entries); }

  Index length;
  double* weights;   // All but the matrix and the link, times the power of two that rescales the link.
  double* weighted;  // The weights times the message that the node gets.
};

double least_positive(const double* values, Index length) {
  Vec least = splat(kInfinity);
  for (Index i = 0; i < length; i += kWidth)
    least = load(values + i) > 0 ? smaller(least, load(values + i)) : least;
  return fold(least, kSmaller);
}

bool wide_forward(Sweep& sweep, const Tile& tile, double* kept, bool again) {
  const WideStretch own(tile, kept);
  const Index entries = tile.step.entries, length = own.length;
  Matrix& matrix = Matrix::of(sweep, tile.step);
  double* by_row = sweep.weights.reserve(length * tile.pitch);
  Scaling scaling(sweep, tile, matrix.assemble_rows(sweep, tile), entries, by_row, own.weighted);
  if (!scaling.is_regular) return false;
  transpose(by_row, entries, tile.pitch, 0, own.weights);
  for (Index i = 0; i < length; i += kWidth) {
    store(own.weighted + i, load(own.weighted + i) * load(own.weights + i));
    store(own.weights + tile.count * length + i, splat(1));
  }

  const Banded& transition = matrix.weights();
  const Index stride = wants_inner_messages(sweep) ? length : 0;
  double* messages = sweep.table.reserve(length * tile.pitch);
  for (Index t = 1; t <= tile.count; ++t) {
    double *message = messages + (t - 1) * stride, *weights = own.weights + t * length,
           *weighted = own.weighted + t * length;
    transition.apply(weighted - length, message, weights, weighted);
    const double least = minimum(message, entries);
    if (__builtin_expect(least >= kLeastLossless, true)) continue;
    const double scale = scaling.rescale(least, least_positive(message, length), maximum(message, entries));
    if (scale == 0) return false;
    for (Index i = 0; scale != 1 && i < length; i += kWidth) {
      store(weights + i, load(weights + i) * scale);
      store(weighted + i, load(weights + i) * load(message + i));
    }
  }
  if (again) return true;
  finish_stretch(sweep, tile, scaling, own.weighted + tile.count * length);
  if (stride) {
    transpose(messages, tile.count, length, 1, by_row);
    store_inner_messages(sweep, tile, by_row, 0);
  }
  return true;
}

// Going back, a node's row of `weights` becomes the derivative by the message before it, as it was before
// rescaling.
void wide_backward(Sweep& sweep, const Tile& tile, double* kept) {
  const WideStretch own(tile, kept);
  const Index length = own.length, size = tile.count * length;
  Matrix& matrix = Matrix::of(sweep, tile.step);
  double* received = receive(sweep, tile.node(tile.count - 1));
  divide(received, own.weighted + size, length);
  for (Index i = 0; i < length; i += kWidth)
    store(own.weights + size + i, load(own.weights + size + i) * load(received + i));

  const Banded& transition = matrix.transposed();
  double* marginals = sweep.weights.reserve(size);
  for (Index row = size - length; row >= 0; row -= length) {
    double *weights = own.weights + row, *weighted = own.weighted + row;
    // The derivative by an impossible entry could overflow, and no marginal needs it.
    for (Index i = 0; i < length; i += kWidth)
      store(weights + i, load(weighted + i) > 0 ? load(weights + i) : Vec{});
    transition.apply(weights + length, marginals + row, weights, weights);
    for (Index i = 0; i < length; i += kWidth)
      store(marginals + row + i, load(marginals + row + i) * load(weighted + i));
  }
  matrix.weights().count_by_node(own.weighted, own.weights + length, tile.count);
  distribute_by_node(sweep, tile, marginals);
}

}  // namespace

const Kernel kWideChain{WideStretch::size, wide_forward, wide_backward};

}  // namespace sumout
