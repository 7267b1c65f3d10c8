#include "matrix.h"

#include <cmath>

#include "scaling.h"

namespace sumout {
namespace {

Span<Inflow> shared_inflows(const Plan& plan, const Step& step) {
  return {plan.inflows_of(step).end() - step.shared, step.shared};
}

Span<Inflow> row_inflows(const Plan& plan, const Step& step) {
  const Index link = step.is_chain ? 1 : 0;
  return {plan.inflows_of(step).data + link, step.inflows - step.shared - link};
}

}  // namespace

Matrix& Matrix::of(Sweep& sweep, const Step& step) {
  std::unique_ptr<Matrix>& matrix = sweep.matrices[step.matrix];
  if (!matrix) matrix = std::make_unique<Matrix>(sweep, step);
  require(matrix->step_.states == step.states && matrix->columns == step.entries && matrix->rows == step.rows,
          "a matrix has two shapes");
  return *matrix;
}

// Calls `visit(table entry, row, column)`.
template <class Visit>
void Matrix::for_each_place(const Plan& plan, Visit visit) const {
  for_each_term(plan.layouts[step_.row_layout], columns, visit);
}

Matrix::Matrix(Sweep& sweep, const Step& step) : rows(step.rows), columns(step.entries), step_(step) {
  Buffer scratch;
  double *logs = logs_.reserve(rows * columns),
         *values = scratch.reserve(std::max(rows * columns, step.size()));
  assemble(sweep, shared_inflows(sweep.plan, step), {step, 0, 1, 1}, values);
  std::fill_n(logs, rows * columns, -kInfinity);
  if (rows != step.states) row_entries_.resize(rows);
  for_each_place(sweep.plan, [&](Index entry, Index row, Index column) {
    logs[row * columns + column] = values[entry];
    if (!row_entries_.empty()) row_entries_[row] = entry;
  });

  double peaks[kWidth], sums[kWidth], largest = 1;
  is_lossless = exponentiate(logs, rows * columns, 1, values, peaks, sums);
  sweep.needs_log_space |= !(sums[0] < kInfinity);
  for (Index row = 0; row < rows; ++row) largest = larger(sum(values + row * columns, columns), largest);
  for (Index i = 0; i < rows * columns; i += kWidth) store(values + i, load(values + i) / largest);
  offset = peaks[0] + std::log(largest);
  weights_.emplace(values, rows, columns, columns, 1);
}

const Banded& Matrix::transposed() {
  return transposed_ ? *transposed_ : transposed_.emplace(weights_->transposed());
}

Diagonals& Matrix::diagonals() {
  return diagonals_ ? *diagonals_ : diagonals_.emplace(logs_.data(), rows, columns);
}

double* Matrix::assemble_rows(Sweep& sweep, const Tile& tile) const {
  const Index pitch = tile.pitch;
  double* logs = sweep.table.reserve(rows * pitch);
  bool is_first = pitch > 1;
  if (!is_first) clear(logs, rows);
  for (const Inflow& inflow : row_inflows(sweep.plan, tile.step)) {
    const View view = read(sweep, inflow, tile, sweep.values[inflow.source]);
    if (!view.data) continue;
    const Layout& layout = sweep.plan.layouts[inflow.layout];
    for (Index row = 0; row < rows; ++row) {
      const Index entry = row_entries_.empty() ? row * layout.state_stride : layout.at(row_entries_[row]);
      if (pitch == 1) {
        logs[row] += view.data[entry * view.stride];
      } else {
        (is_first ? add_row<true> : add_row<false>)(view, entry, pitch, logs + row * pitch);
      }
    }
    is_first = false;
  }
  if (is_first) clear(logs, rows * pitch);
  return logs;
}

void Matrix::distribute_rows(Sweep& sweep, const Tile& tile, const double* marginals) const {
  const Index pitch = tile.pitch;
  // Sums the rows down to `count` entries.
  const auto collected = [&](Index count, auto entry_of) -> const double* {
    if (row_entries_.empty() && count == rows) return marginals;
    double* sums = sweep.column.reserve(count * pitch);
    clear(sums, count * pitch);
    for (Index row = 0; row < rows; ++row) {
      double* to = sums + entry_of(row_entries_.empty() ? row * columns : row_entries_[row]) * pitch;
      for (Index i = 0; i < pitch; ++i) to[i] += marginals[row * pitch + i];
    }
    return sums;
  };
  for (const Inflow& inflow : row_inflows(sweep.plan, tile.step)) {
    if (double* results = sweep.results[inflow.source]) {
      const Layout& layout = sweep.plan.layouts[inflow.layout];
      write(sweep, inflow, tile, collected(layout.reach, [&](Index entry) { return layout.at(entry); }),
            results);
    }
  }
  if (sweep.request.marginals) {
    report_marginals(sweep, tile, collected(step_.states, [&](Index entry) { return entry / columns; }));
  }
}

void Matrix::distribute(Sweep& sweep) const {
  double *exact = sweep.weights.reserve(rows * columns), *joint = sweep.table.reserve(step_.size());
  std::fill_n(exact, rows * columns, 0);
  if (diagonals_) diagonals_->add_marginals(exact);
  for_each_place(sweep.plan, [&](Index entry, Index row, Index column) {
    joint[entry] = weights_->marginal(row, column) + exact[row * columns + column];
  });
  sumout::distribute(sweep, shared_inflows(sweep.plan, step_), {step_, 0, 1, 1}, joint);
}

}  // namespace sumout
