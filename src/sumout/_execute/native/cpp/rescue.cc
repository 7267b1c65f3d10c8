// Nodes that share a matrix, in log space, for the tiles on which scaled arithmetic underflows. They may be a
// stretch of a chain. Unless the matrix is sparse, each node still tries the product of weights, and only the
// entries of its message that came out too small are summed again.
#include "chain.h"
#include "matrix.h"
#include "transpose.h"

namespace sumout {
namespace {

// What the forward pass keeps, with a row for each node.
struct Rescued {
  Rescued(const Tile& tile, double* kept)
      : rows(padded(tile.step.rows)),
        columns(padded(tile.step.entries)),
        logs(kept + kWidth),
        peaks(logs + tile.pitch * rows + kWidth),
        sums(peaks + tile.pitch * columns),
        weights(sums + tile.pitch * columns) {}

  static Index size(const Tile& tile) {
    return 2 * tile.pitch * (padded(tile.step.rows) + padded(tile.step.entries)) + 2 * kWidth;
  }

  Index rows, columns;
  double* logs;          // All but the matrix, with a vector's room on both sides.
  double *peaks, *sums;  // A sum that came from the product has a NaN for its peak.
  double* weights;
};

// A term in log space costs about as much as this many in a product.
constexpr Index kCostOfLogSpace = 12;

bool tries_product(Matrix& matrix) {
  return kCostOfLogSpace * matrix.diagonals().size() > matrix.rows * matrix.columns &&
         matrix.rows > 2 * kCostOfLogSpace;
}

void find_message(Matrix& matrix, const Rescued& own, Index t, double* message) {
  const double* logs = own.logs + t * own.rows;
  double *peaks = own.peaks + t * own.columns, *sums = own.sums + t * own.columns, offset[kWidth] = {},
         unused[kWidth];
  const bool has_product = tries_product(matrix);
  if (has_product) {
    exponentiate(logs, matrix.rows, 1, own.weights + t * own.rows, offset, unused);
    matrix.weights().apply(own.weights + t * own.rows, 1, sums);
  }
  for (Index i = 0; i < own.columns; i += kWidth) {
    Vec peak, sum;
    if (has_product && minimum(sums + i, std::min(kWidth, matrix.columns - i)) >= kLeastExactSum) {
      peak = splat(offset[0] + matrix.offset), sum = load(sums + i);
      store(peaks + i, splat(kNan));
    } else {
      matrix.diagonals().forward(i, logs, peak, sum);
      store(peaks + i, peak);
      store(sums + i, sum);
    }
    store(message + i, peak + log(sum));
  }
}

// Turns the marginals of node t's message, in `ratios`, into those of its rows. It leaves the product's
// ratios.
void find_marginals(Matrix& matrix, const Rescued& own, Index t, double* ratios, double* marginals,
                    double* scratch) {
  divide(ratios, own.sums + t * own.columns, own.columns);
  for (Index i = 0; i < own.columns; i += kWidth) {
    const double* peaks = own.peaks + t * own.columns + i;
    if (std::isnan(*peaks)) continue;
    matrix.diagonals().backward(i, own.logs + t * own.rows, load(peaks), load(ratios + i), marginals);
    store(ratios + i, Vec{});
  }
  if (!tries_product(matrix)) return;
  matrix.transposed().apply(ratios, scratch + own.rows, own.weights + t * own.rows, scratch);
  for (Index i = 0; i < own.rows; i += kWidth) store(marginals + i, load(marginals + i) + load(scratch + i));
}

bool rescue_forward(Sweep& sweep, const Tile& tile, double* kept, bool again) {
  const Step& step = tile.step;
  const Rescued own(tile, kept);
  Matrix& matrix = Matrix::of(sweep, step);
  transpose(matrix.assemble_rows(sweep, tile), matrix.rows, tile.pitch, -kInfinity, own.logs);
  store(own.logs - kWidth, Vec{});
  store(own.logs + tile.count * own.rows, Vec{});

  double *messages = sweep.weights.reserve(tile.count * own.columns), offset = 0;
  const double* before = step.is_chain ? first_message(sweep, tile) : nullptr;
  for (Index t = 0; t < tile.count; ++t) {
    double *logs = own.logs + t * own.rows, *message = messages + t * own.columns;
    for (Index i = 0; before && i < own.rows; i += kWidth) store(logs + i, load(logs + i) + load(before + i));
    find_message(matrix, own, t, message);
    if (!step.is_chain) continue;
    const double peak = finite_or_zero(maximum(message, step.entries));
    for (Index i = 0; i < own.columns; i += kWidth) store(message + i, load(message + i) - peak);
    offset += peak, before = message;
  }
  if (again) return true;
  sweep.needs_log_space |= !(reduce(own.logs, tile.count * own.rows, 0, kLargerOrNan) < kInfinity);
  sweep.total += sweep.copies(tile, 0) * offset;
  double* by_entry = sweep.message.reserve(own.columns * tile.pitch);
  transpose(messages, tile.count, own.columns, 0, by_entry);
  send(sweep, tile, by_entry);
  return true;
}

void rescue_backward(Sweep& sweep, const Tile& tile, double* kept) {
  const Step& step = tile.step;
  const Rescued own(tile, kept);
  Matrix& matrix = Matrix::of(sweep, step);
  double* marginals = sweep.weights.reserve(tile.count * own.rows + 2 * kWidth) + kWidth;
  double *ratios = sweep.work.reserve(tile.count * own.columns + 2 * own.rows),
         *scratch = ratios + tile.count * own.columns;
  clear(marginals - kWidth, tile.count * own.rows + 2 * kWidth);
  for (Index t = tile.count - 1; t >= 0; --t) {
    const bool is_linked = step.is_chain && t < tile.count - 1;
    const double* received = is_linked ? marginals + (t + 1) * own.rows : receive(sweep, tile.node(t));
    std::copy_n(received, own.columns, ratios + t * own.columns);
    find_marginals(matrix, own, t, ratios + t * own.columns, marginals + t * own.rows, scratch);
  }
  if (tries_product(matrix)) matrix.weights().count_by_node(own.weights, ratios, tile.count);
  distribute_by_node(sweep, tile, marginals);
}

}  // namespace

const Kernel kRescue{Rescued::size, rescue_forward, rescue_backward};

}  // namespace sumout
