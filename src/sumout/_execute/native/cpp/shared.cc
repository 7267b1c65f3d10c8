// Independent nodes that share a matrix: an exponential for each state, a product, and a log for each entry.
//
// A message entry whose sum is too small to be exact is rescued: it alone is summed again in log space.
#include "scaling.h"
#include "sweep.h"

namespace sumout {
namespace {

// The weights of (states, pitch) come first, and then the sums of (entries, pitch), which are -1 if rescued.
Index message_offset(const Tile& tile) { return padded(tile.step.states * tile.pitch); }

Index shared_size(const Tile& tile) { return message_offset(tile) + padded(tile.message_size()); }

// Exponentials of the terms of several message entries, gathered so that they fill vectors.
class Rescue {
 public:
  struct Entry {
    Index at, row;  // Its place in (entries, pitch), and on the first of those axes.
    Matrix::Column column;
    double peak, *weights;

    double sum() const {
      double total = 0;
      for (Index i = 0; i < column.states.size; ++i) total += weights[i];
      return total;
    }
  };

  Rescue(Sweep& sweep, Matrix& matrix, const double* logs, Index pitch)
      : matrix_(matrix), logs_(logs), pitch_(pitch), terms_(sweep.work.reserve(kBatch * matrix.states)) {}

  // Calls `finish` on each entry of the tile for which `is_needed(its place)` holds.
  template <class IsNeeded, class Finish>
  void run(Index nodes, IsNeeded is_needed, Finish finish) {
    for (Index r = 0; r < matrix_.entries; ++r) {
      for (Index node = 0; node < nodes; ++node) {
        if (!is_needed(r * pitch_ + node)) continue;
        add(r, node);
        if (count_ == kBatch) flush(finish);
      }
    }
    flush(finish);
  }

 private:
  static constexpr Index kBatch = 32;

  void add(Index r, Index node) {
    const Matrix::Column column = matrix_.column(r);
    double *terms = terms_ + used_, peak = -kInfinity;
    for (Index i = 0; i < column.states.size; ++i) {
      terms[i] = logs_[column.states[i] * pitch_ + node] + column.logs[i];
      peak = larger(peak, terms[i]);
    }
    peak = finite_or_zero(peak);
    for (Index i = 0; i < column.states.size; ++i) terms[i] -= peak;
    entries_[count_++] = {r * pitch_ + node, r, column, peak, terms};
    used_ += column.states.size;
  }

  template <class Finish>
  void flush(Finish finish) {
    for (Index i = 0; i < used_; i += kWidth) store(terms_ + i, exp(load(terms_ + i)));
    for (Index i = 0; i < count_; ++i) finish(entries_[i]);
    count_ = used_ = 0;
  }

  Matrix& matrix_;
  const double* logs_;
  Index pitch_, count_ = 0, used_ = 0;
  double* terms_;
  Entry entries_[kBatch];
};

double* state_logs(Sweep& sweep, const Tile& tile) {
  double* logs = sweep.table.reserve(tile.step.states * tile.pitch);
  assemble_states(sweep, sweep.varying(tile), tile, logs);
  return logs;
}

bool shared_forward(Sweep& sweep, const Tile& tile, double* kept, bool again) {
  const Index pitch = tile.pitch, size = tile.message_size();
  Matrix& matrix = matrix_of(sweep, tile.step);
  const double* logs = state_logs(sweep, tile);
  double *peaks = sweep.nodes.reserve(2 * padded(pitch)), *totals = peaks + padded(pitch);
  const bool is_lossless =
      exponentiate(logs, tile.step.states, pitch, kept, peaks, totals) && matrix.is_lossless;
  sweep.needs_log_space |= !(sum(totals, tile.count) < kInfinity);

  double *sums = kept + message_offset(tile), *message = sweep.message.reserve(size);
  matrix.weights.apply(kept, pitch, sums);
  for (Index row = 0; row < size; row += padded(pitch)) {
    for (Index i = 0; i < pitch; i += kWidth) store(message + row + i, load(peaks + i) + matrix.peak);
  }
  const double* exact = sums;
  if (!is_lossless && reduce(sums, size, kInfinity, kSmaller) < kLeastExactSum) {
    double* corrected = sweep.weights.reserve(size);
    std::copy_n(sums, size, corrected);
    Rescue(sweep, matrix, logs, pitch)
        .run(
            tile.count, [&](Index at) { return sums[at] < kLeastExactSum; },
            [&](const Rescue::Entry& entry) {
              corrected[entry.at] = entry.sum(), message[entry.at] = entry.peak, sums[entry.at] = -1;
            });
    exact = corrected;
  }
  if (again) return true;
  for (Index i = 0; i < size; i += kWidth) store(message + i, load(message + i) + log(load(exact + i)));
  send(sweep, tile, message);
  return true;
}

void shared_backward(Sweep& sweep, const Tile& tile, double* kept) {
  const Index pitch = tile.pitch, size = tile.message_size(), own_size = tile.step.states * pitch;
  Matrix& matrix = matrix_of(sweep, tile.step);
  const double* sums = kept + message_offset(tile);
  double *received = receive(sweep, tile), *marginals = sweep.weights.reserve(padded(own_size) + size);
  double* ratios = marginals + padded(own_size);
  std::copy_n(received, size, ratios);
  divide(ratios, sums, size);
  matrix.transposed().apply(ratios, pitch, marginals);
  for (Index i = 0; i < own_size; i += kWidth) store(marginals + i, load(marginals + i) * load(kept + i));
  matrix.count(kept, ratios, pitch);

  if (reduce(sums, size, 0, kSmaller) < 0) {
    double* joint = matrix.rescued();
    Rescue(sweep, matrix, state_logs(sweep, tile), pitch)
        .run(
            tile.count, [&](Index at) { return sums[at] < 0 && received[at] > 0; },
            [&](const Rescue::Entry& entry) {
              const double ratio = received[entry.at] / entry.sum();
              for (Index i = 0; i < entry.column.states.size; ++i) {
                const Index x = entry.column.states[i];
                marginals[x * pitch + entry.at - entry.row * pitch] += entry.weights[i] * ratio;
                joint[x * matrix.entries + entry.row] += entry.weights[i] * ratio;
              }
            });
  }
  distribute_states(sweep, sweep.varying(tile), tile, marginals);
}

Span<Inflow> shared_inflows(const Plan& plan, const Step& step) {
  return {plan.inflows_of(step).end() - step.shared, step.shared};
}

}  // namespace

Matrix& matrix_of(Sweep& sweep, const Step& step) {
  std::unique_ptr<Matrix>& matrix = sweep.matrices[step.matrix];
  if (!matrix) {
    Buffer logs;
    assemble(sweep, shared_inflows(sweep.plan, step), {step, 0, 1, 1}, logs.reserve(step.size()));
    matrix = std::make_unique<Matrix>(step, std::move(logs));
    sweep.needs_log_space |= !matrix->is_regular;
  }
  require(matrix->states == step.states && matrix->entries == step.entries, "a matrix has two shapes");
  return *matrix;
}

void distribute_matrices(Sweep& sweep) {
  for (const std::unique_ptr<Matrix>& matrix : sweep.matrices) {
    if (!matrix || sweep.request.marginals) continue;
    double* joint = sweep.table.reserve(matrix->step.size());
    matrix->marginals(joint);
    distribute(sweep, shared_inflows(sweep.plan, matrix->step), {matrix->step, 0, 1, 1}, joint);
  }
}

const Kernel kShared{shared_size, shared_forward, shared_backward};

}  // namespace sumout
