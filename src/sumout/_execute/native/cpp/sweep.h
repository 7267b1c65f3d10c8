// One part's sweeps, and the kernels that they are made of.
//
// Kernels work on a tile: some consecutive nodes of a step. A tile's arrays have the node last, so a table is
// (states, entries, pitch) and a message is (entries, pitch). Between tiles, messages are logs that peak at
// zero; what is taken out of them goes to the total. The backward sweep replaces each by its marginal.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "buffer.h"
#include "query.h"
#include "simd.h"
#include "window.h"

namespace sumout {

class Matrix;

struct Tile {
  const Step& step;
  Index first, count;
  Index pitch;  // 1 for a node alone, or `count` rounded up to whole vectors.

  Tile node(Index i) const { return {step, first + i, 1, 1}; }
  Index message_size() const { return step.entries * pitch; }
  Index table_size() const { return step.size() * pitch; }
};

// An inflow's values for a tile. Entry e of node i is `data[e * stride + i]`, without the i if `is_shared`.
struct View {
  const double* data;  // Null if the inflow reaches none of the tile's nodes.
  Index stride;
  bool is_shared;
};

// Adds entry `entry` of the view to a row of `pitch` nodes, or with `kIsFirst` copies it there.
template <bool kIsFirst>
void add_row(const View& view, Index entry, Index pitch, double* row) {
  const double* from = view.data + entry * view.stride;
  if (view.is_shared) {
    const Vec value = splat(*from);
    for (Index i = 0; i < pitch; i += kWidth) store(row + i, kIsFirst ? value : load(row + i) + value);
  } else {
    for (Index i = 0; i < pitch; i += kWidth) {
      store(row + i, kIsFirst ? load(from + i) : load(row + i) + load(from + i));
    }
  }
}

// Copies a view's first `count` entries to (count, pitch). A node alone gets zeros up to a whole vector.
inline void copy_rows(const View& view, Index count, Index pitch, double* __restrict rows) {
  if (pitch > 1) {
    for (Index e = 0; e < count; ++e) add_row<true>(view, e, pitch, rows + e * pitch);
    return;
  }
  // Whole vectors are stored, since a load of one would otherwise wait for the parts.
  Index e = 0;
  for (; view.stride == 1 && e + kWidth <= count; e += kWidth) store(rows + e, load(view.data + e));
  for (; e < count; e += kWidth) {
    Vec values;
    unrolled<kWidth>([&](Index i) { values[i] = e + i < count ? view.data[(e + i) * view.stride] : 0; });
    store(rows + e, values);
  }
}

struct Sweep {
  Sweep(const Plan& plan, const Request& request);
  ~Sweep();

  Span<Inflow> inflows(const Tile& tile) const { return plan.inflows_of(tile.step); }
  double copies(const Tile& tile, Index i) const {
    return plan.copies.size ? plan.copies[tile.step.first_node + tile.first + i] : 1;
  }
  // A tile's own messages, as the inflow that would read them.
  static Inflow outflow(const Step& step) { return {step.target, 0, step.column, 1, -1, 0}; }

  const Plan& plan;
  const Request& request;
  std::vector<const double*> values;  // By source.
  std::vector<double*> messages;      // The same where it holds messages, and null for a group.
  std::vector<double*> results;       // By source: its marginals or adjoints, or null.
  std::vector<std::unique_ptr<Matrix>> matrices;
  std::vector<Window> value_windows, result_windows;  // By group.
  double total = 0;
  // Whether a scaled kernel met a NaN or +inf, which only log space treats by the rules.
  bool needs_log_space = false;
  // Scratch, named for the shape that it usually holds.
  Buffer table, weights, message, column, nodes, work, operands;

 private:
  std::vector<Buffer> storage_;
};

// The columns that an inflow gives to a tile's nodes.
struct Columns {
  // Calls `visit(node within the tile, column)`, in order of the nodes.
  template <class Visit>
  void for_each(Visit visit) const {
    if (nodes) {
      for (Index i = 0; i < count; ++i) visit(nodes[i] - first, Index{listed[i]});
    } else {
      for (Index i = 0; i < count; ++i) visit(i, first + stride * i);
    }
  }

  Index only() const { return nodes ? *listed : first; }

  Index count;
  Index first, stride;  // The first column; or, if they are listed, the tile's first node.
  const Word *nodes, *listed;
};

inline Columns columns_of(const Plan& plan, const Inflow& inflow, const Tile& tile) {
  if (inflow.listed < 0) {
    return {tile.count, inflow.column + inflow.stride * tile.first, inflow.stride, nullptr, nullptr};
  }
  const Word *nodes = plan.indices.data + inflow.first, *end = nodes + inflow.listed;
  const Word *start = std::lower_bound(nodes, end, tile.first),
             *stop = std::lower_bound(start, end, tile.first + tile.count);
  return {stop - start, tile.first, 0, start, start + inflow.listed};
}

// Calls `visit(table entry, source entry)`.
template <class Visit>
void for_each_entry(const Layout& layout, Visit visit) {
  Index entry = 0;
  for (const Index outer : layout.outer) {
    for (const Index inner : layout.inner) visit(entry++, outer + inner);
  }
}

// For a chain's link, calls `visit(table entry, entry of the incoming message, entry of the outgoing one)`.
template <class Visit>
void for_each_term(const Layout& link, Index entries, Visit visit) {
  Index entry = 0, to = 0;
  for (const Index outer : link.outer) {
    for (const Index inner : link.inner) visit(entry++, outer + inner, to++);
    if (to >= entries) to = 0;
  }
}

// flows.cc: between sources and tiles.

// The inflow's columns of `values`, added up for each node. It may use `sweep.column`.
View read(Sweep& sweep, const Inflow& inflow, const Tile& tile, const double* values);
// The sum of the inflows, but for `skipped`, over the whole table.
void assemble(Sweep& sweep, Span<Inflow> inflows, const Tile& tile, double* table,
              const Inflow* skipped = nullptr);
// The same, in `sweep.table`.
inline double* assemble_table(Sweep& sweep, Span<Inflow> inflows, const Tile& tile) {
  assemble(sweep, inflows, tile, sweep.table.reserve(tile.table_size()));
  return sweep.table.data();
}
// Sums a table down to the source's entries, as (source entries, pitch).
void collect(const Layout& layout, Index pitch, const double* table, double* sums);
// Puts (source entries, pitch) into the inflow's columns of `results`, adding where columns are shared.
void write(Sweep& sweep, const Inflow& inflow, const Tile& tile, const double* from, double* results);
// Subtracts each message's peak, unless it is infinite and the node is no root. Gives the peaks.
const double* normalise(Sweep& sweep, const Tile& tile, double* message);
// Adds a value for each of the tile's nodes to the total.
void count_offsets(Sweep& sweep, const Tile& tile, const double* offsets);
// Normalises the tile's messages, counts their peaks in the total, and stores them.
void send(Sweep& sweep, const Tile& tile, double* message);
// The marginals of the tile's messages, in `sweep.message`; zero past its last node.
double* receive(Sweep& sweep, const Tile& tile);
// Hands the marginals of (states, entries, pitch) to the inflows and the request.
void distribute(Sweep& sweep, Span<Inflow> inflows, const Tile& tile, const double* joint);
// Hands those of (states, pitch) to the request.
void report_marginals(const Sweep& sweep, const Tile& tile, const double* marginals);

// A way to sum a tile's variables out.
struct Kernel {
  // How many values `forward` leaves for `backward`.
  Index (*kept_size)(const Tile& tile);
  // Sends the messages, unless it is run `again` only to fill `kept`. False if it cannot be exact.
  bool (*forward)(Sweep& sweep, const Tile& tile, double* kept, bool again);
  void (*backward)(Sweep& sweep, const Tile& tile, double* kept);
};

// Each is in the file of its name, but for the two that take a maximum where `kDense` and `kSparse` sum.
extern const Kernel kDense, kMaximum, kShared, kNarrowChain, kWideChain, kRescue, kSparse, kSparseMaximum;

// dense.cc: the log of the sum over the table's first axis, in `sweep.message`.
double* sum_out(Sweep& sweep, const Tile& tile, const double* table, double* kept);
// adjoints.cc: the backward sweep for adjoints.
void pass_adjoints(Sweep& sweep, const Tile& tile);
// decode.cc: the states of the part's variables, from its messages.
void decode(Sweep& sweep, const Part& part);

// Calls `visit` on a step's tiles of `length` nodes, from the first or the last. Unless they must stay
// `whole`, those with few nodes come as single nodes.
template <class Visit>
void for_each_tile(const Step& step, Index length, bool whole, bool backward, Visit visit) {
  const Index tiles = (step.nodes + length - 1) / length;
  for (Index i = 0; i < tiles; ++i) {
    const Index first = (backward ? tiles - 1 - i : i) * length, count = std::min(length, step.nodes - first);
    const Tile tile{step, first, count, padded(count)};
    // Vectors run along a large table rather than across mostly missing nodes.
    if (whole || (count > 1 && (step.entries < kWidth || 4 * count > 3 * kWidth))) {
      visit(tile);
    } else {
      for (Index j = 0; j < count; ++j) visit(tile.node(backward ? count - 1 - j : j));
    }
  }
}

}  // namespace sumout
