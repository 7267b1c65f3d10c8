// Independent nodes in log space: exact for any values, at one exponential for each table entry.
#include "chain.h"

namespace sumout {
namespace {

// The weights of (states, entries, pitch) come first, and then their sums over the states.
Index sums_offset(const Tile& tile) { return padded(tile.table_size()) + kWidth; }

Index dense_size(const Tile& tile) { return sums_offset(tile) + padded(tile.message_size()); }

bool dense_forward(Sweep& sweep, const Tile& tile, double* kept, bool again) {
  double* message = sum_out(sweep, tile, assemble_table(sweep, sweep.inflows(tile), tile), kept);
  if (!again) send(sweep, tile, message);
  return true;
}

void dense_backward(Sweep& sweep, const Tile& tile, double* kept) {
  const Index columns = tile.message_size();
  double *ratios = receive(sweep, tile), *joint = sweep.table.reserve(tile.table_size());
  divide(ratios, kept + sums_offset(tile), columns);
  if (columns == 1) {
    for (Index x = 0; x < tile.step.states; x += kWidth) store(joint + x, load(kept + x) * ratios[0]);
  } else {
    for (Index row = 0; row < tile.table_size(); row += columns) {
      for (Index i = 0; i < columns; i += kWidth)
        store(joint + row + i, load(kept + row + i) * load(ratios + i));
    }
  }
  distribute(sweep, sweep.inflows(tile), tile, joint);
}

// Max-plus along a chain, from its tables without the link. The messages are normalised as they go.
void pass_maxima(Sweep& sweep, const Tile& tile, const double* table, double* messages) {
  const Index entries = tile.step.entries, pitch = tile.pitch;
  const Layout& link = sweep.plan.layouts[sweep.inflows(tile)[0].layout];
  double *before = first_message(sweep, tile), *after = sweep.work.reserve(entries), offset = 0;
  clear(messages, tile.message_size());
  for (Index t = 0; t < tile.count; ++t) {
    std::fill_n(after, entries, -kInfinity);
    for_each_term(link, entries, [&](Index entry, Index from, Index to) {
      after[to] = larger_or_nan(after[to], table[entry * pitch + t] + before[from]);
    });
    const double peak = finite_or_zero(*std::max_element(after, after + entries));
    for (Index r = 0; r < entries; ++r) messages[r * pitch + t] = before[r] = after[r] - peak;
    offset += peak;
  }
  sweep.total += sweep.copies(tile, 0) * offset;
}

bool maximum_forward(Sweep& sweep, const Tile& tile, double*, bool) {
  const Index columns = tile.message_size();
  const bool is_stretch = tile.step.is_chain && tile.pitch > 1;
  const double* table =
      assemble_table(sweep, is_stretch ? without_link(sweep.inflows(tile)) : sweep.inflows(tile), tile);
  double* message = sweep.weights.reserve(columns);
  if (is_stretch) pass_maxima(sweep, tile, table, message);
  for (Index i = 0; !is_stretch && i < columns; i += kWidth) {
    Vec best = load(table + i);
    for (Index x = 1; x < tile.step.states; ++x) best = larger_or_nan(best, load(table + x * columns + i));
    store(message + i, best);
  }
  send(sweep, tile, message);
  return true;
}

}  // namespace

double* sum_out(Sweep& sweep, const Tile& tile, const double* table, double* kept) {
  const Index columns = tile.message_size();
  double *message = sweep.message.reserve(columns), *sums = kept + sums_offset(tile);
  exponentiate(table, tile.step.states, columns, kept, message, sums);
  for (Index i = 0; i < columns; i += kWidth) store(message + i, load(message + i) + log(load(sums + i)));
  return message;
}

const Kernel kDense{dense_size, dense_forward, dense_backward};
const Kernel kMaximum{[](const Tile&) { return Index{0}; }, maximum_forward, nullptr};

}  // namespace sumout
