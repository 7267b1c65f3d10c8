// Adjoints, in log space. What an inflow gets is the sum of all the others: nothing of its own is subtracted.
#include "scaling.h"
#include "terms.h"

namespace sumout {
namespace {

// Sums `table`, which it overwrites, down to the source's entries in log space.
template <class Pitch>
void collect_logs(const Layout& layout, Pitch pitch, double* __restrict table, double* __restrict peaks,
                  double* logs) {
  const Index size = layout.reach * pitch, table_size = layout.outer.size * layout.inner.size * pitch;
  if (size == table_size) return collect(layout, pitch, table, logs);  // Each sum has one term.
  for (Index i = 0; i < size; i += kWidth) store(peaks + i, splat(-kInfinity));
  for_each_entry(layout, [&](Index from, Index to) {
    for (Index i = 0; i < pitch; ++i)
      peaks[to * pitch + i] = larger(peaks[to * pitch + i], table[from * pitch + i]);
  });
  for (Index i = 0; i < size; i += kWidth) store(peaks + i, finite_or_zero(load(peaks + i)));
  for_each_entry(layout, [&](Index from, Index to) {
    for (Index i = 0; i < pitch; ++i) table[from * pitch + i] -= peaks[to * pitch + i];
  });
  for (Index i = 0; i < table_size; i += kWidth) store(table + i, exp(load(table + i)));
  collect(layout, pitch, table, logs);
  for (Index i = 0; i < size; i += kWidth) store(logs + i, log(load(logs + i)) + load(peaks + i));
}

// Adds a column's adjoint, with entries `stride` apart, to its result in log space. It needs two columns of
// scratch.
void add_logs(const Source& source, const double* adjoint, Index stride, double* result, double* scratch) {
  const Index entries = source.entries;
  double *own = scratch, *before = scratch + padded(entries);
  for (Index e = 0; e < entries; ++e) own[e] = adjoint[e * stride];
  if (source.readers != kOneNode) {
    for (Index e = 0; e < entries; ++e) before[e] = result[e * source.entry_stride];
    for (Index e = 0; e < entries; e += kWidth) store(own + e, log_add_exp(load(own + e), load(before + e)));
  }
  for (Index e = 0; e < entries; ++e) result[e * source.entry_stride] = own[e];
}

// Hands each node's `adjoints` of (source entries, pitch) to its columns, each with the sum of the node's
// others.
void write_logs(Sweep& sweep, const Inflow& inflow, const Tile& tile, const double* adjoints) {
  const Source& source = sweep.plan.sources[inflow.source];
  double* results = sweep.results[inflow.source];
  if (inflow.listed < 0 && source.readers == kOneNode) return write(sweep, inflow, tile, adjoints, results);
  const Index entries = source.entries;
  if (inflow.listed < 0 && inflow.stride == 0 && tile.pitch > 1) {  // All the nodes share one column.
    double *logs = sweep.work.reserve(3 * padded(entries) + kWidth), *sums = logs + padded(entries);
    double* weights = sweep.table.reserve(tile.pitch);
    for (Index e = 0; e < entries; ++e) {
      double peak[kWidth], total[kWidth];
      exponentiate(adjoints + e * tile.pitch, tile.count, 1, weights, peak, total);
      logs[e] = peak[0], sums[e] = total[0];
    }
    for (Index e = 0; e < entries; e += kWidth) store(logs + e, load(logs + e) + log(load(sums + e)));
    return add_logs(source, logs, 1, results + Index{inflow.column} * source.column_stride, sums);
  }
  std::vector<Index> columns;
  for (Index node = 0; node < tile.count; ++node) {
    columns.clear();
    columns_of(sweep.plan, inflow, tile.node(node)).for_each([&](Index, Index column) {
      columns.push_back(column * source.column_stride);
    });
    const auto count = static_cast<Index>(columns.size());
    double *others = sweep.work.reserve(count * entries + 2 * padded(entries)),
           *scratch = others + count * entries;
    for (Index e = 0; e < entries; ++e) {
      const double* values = sweep.values[inflow.source] + e * source.entry_stride;
      double before = adjoints[e * tile.pitch + node], after = 0;
      for (Index i = 0; i < count; ++i) others[e * count + i] = before, before += values[columns[i]];
      for (Index i = count - 1; i >= 0; --i) others[e * count + i] += after, after += values[columns[i]];
    }
    for (Index i = 0; i < count; ++i) add_logs(source, others + i, count, results + columns[i], scratch);
  }
}

// `table` has the logs of all but the inflow itself.
void hand_over(Sweep& sweep, const Inflow& inflow, const Tile& tile, double* table) {
  const Index pitch = tile.pitch;
  const Layout& layout = sweep.plan.layouts[inflow.layout];
  double *adjoints = sweep.weights.reserve(layout.reach * pitch),
         *scratch = sweep.column.reserve(layout.reach * pitch);
  if (pitch == 1) {
    collect_logs(layout, Constant<1>{}, table, scratch, adjoints);
  } else {
    collect_logs(layout, pitch, table, scratch, adjoints);
  }
  write_logs(sweep, inflow, tile, adjoints);
}

// `peaks` has what the forward sweep took out of each node's message.
void pass_to(Sweep& sweep, const Inflow& inflow, const Tile& tile, const double* peaks) {
  const Index pitch = tile.pitch, columns = tile.message_size();
  double *outside = receive(sweep, tile), *table = sweep.table.reserve(tile.table_size());
  for (Index i = 0; tile.step.target < 0 && i < pitch; i += kWidth)
    store(outside + i, log(load(outside + i)));
  assemble(sweep, sweep.inflows(tile), tile, table, &inflow);
  for (double* row = table; row < table + tile.table_size(); row += columns) {
    if (pitch == 1) {
      for (Index r = 0; r < columns; ++r) row[r] = (row[r] - peaks[0]) + outside[r];
      continue;
    }
    for (Index r = 0; r < columns; r += pitch) {
      for (Index i = 0; i < pitch; i += kWidth) {
        store(row + r + i, (load(row + r + i) - load(peaks + i)) + load(outside + r + i));
      }
    }
  }
  hand_over(sweep, inflow, tile, table);
}

template <Role kTo, Role kFirst, Role kSecond>
void contract(Sweep& sweep, const Tile& tile, const double* first, const double* second, Index count,
              double* logs) {
  double* sums = sweep.weights.reserve(count);
  contract_logs<kTo, kFirst, kSecond>(sweep.plan, tile, first, second, count, logs, sums);
  for (Index i = 0; i < count; i += kWidth) store(logs + i, load(logs + i) + log(load(sums + i)));
}

void pass_through_terms(Sweep& sweep, const Tile& tile) {
  const Inner inner(sweep, tile);
  const Index size = tile.message_size(), room = padded(std::max(inner.inputs, inner.values)) + kWidth;
  double *inputs = sweep.operands.reserve(3 * room), *values = inputs + room, *adjoints = values + room;
  read_operands(sweep, inner, inputs, values);
  extend_logs(sweep, inner, inputs);
  double* message = sweep.message.reserve(size);
  contract<kOutput, kInput, kClass>(sweep, tile, inputs, values, size, message);
  const double* peaks = normalise(sweep, tile, message);
  double* outside = receive(sweep, tile);
  for (Index row = 0; row < size; row += tile.pitch) {
    for (Index i = 0; i < tile.count; ++i) outside[row + i] -= peaks[i];
  }
  if (sweep.results[inner.patterned.source]) {
    contract<kClass, kInput, kOutput>(sweep, tile, inputs, outside, inner.values, adjoints);
    write_logs(sweep, inner.patterned, tile, adjoints);
  }
  contract<kInput, kClass, kOutput>(sweep, tile, values, outside, inner.inputs, adjoints);
  for (const Index start : {inner.prefixes, inner.suffixes}) {
    if (!start) continue;
    accumulate_logs(sweep, inner, adjoints + start, inputs, start == inner.prefixes);
    for (Index i = 0; i < inner.size; i += kWidth) {
      store(adjoints + i,
            log_add_exp(load(adjoints + i), leading(load(inputs + i), inner.size - i, -kInfinity)));
    }
  }
  for (const Inflow& inflow : inner.inflows) {
    if (!sweep.results[inflow.source]) continue;
    double* table = sweep.table.reserve(inner.size);
    assemble(sweep, inner.inflows, inner.tile, table, &inflow);
    for (Index i = 0; i < inner.size; i += kWidth) store(table + i, load(table + i) + load(adjoints + i));
    hand_over(sweep, inflow, inner.tile, table);
  }
}

}  // namespace

void pass_adjoints(Sweep& sweep, const Tile& tile) {
  if (tile.step.terms >= 0) return pass_through_terms(sweep, tile);
  const Span<Inflow> inflows = sweep.inflows(tile);
  const double* table = assemble_table(sweep, inflows, tile);
  const double* found =
      normalise(sweep, tile, sum_out(sweep, tile, table, sweep.weights.reserve(kDense.kept_size(tile))));
  double* peaks = sweep.nodes.reserve(tile.pitch);
  for (Index i = 0; i < tile.pitch; i += kWidth) store(peaks + i, finite_or_zero(load(found + i)));
  for (const Inflow& inflow : inflows) {
    if (tile.step.is_chain && &inflow == inflows.data) {  // Only the link has to go one node at a time.
      for (Index i = tile.count - 1; i >= 0; --i) pass_to(sweep, inflow, tile.node(i), peaks + i);
    } else if (sweep.results[inflow.source]) {
      pass_to(sweep, inflow, tile, peaks);
    }
  }
}

}  // namespace sumout
