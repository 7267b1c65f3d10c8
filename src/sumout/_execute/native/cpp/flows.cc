// Moving values between the sources and a tile's arrays.
#include "sweep.h"

namespace sumout {
namespace {

void add_to_one_table(const View& view, const Layout& layout, double* __restrict table) {
  const Index count = layout.inner.size, stride = view.stride;
  if (layout.is_identity && stride == 1) {
    for (Index i = 0; i < layout.reach; ++i) table[i] += view.data[i];
    return;
  }
  for (const Index outer : layout.outer) {
    const double* from = view.data + outer * stride;
    if (layout.pattern == Layout::kConstant) {
      for (Index i = 0; i < count; ++i) table[i] += *from;
    } else if (layout.pattern == Layout::kContiguous && stride == 1) {
      for (Index i = 0; i < count; ++i) table[i] += from[i];
    } else {
      for (Index i = 0; i < count; ++i) table[i] += from[layout.inner[i] * stride];
    }
    table += count;
  }
}

// Whether the tile's columns are whole messages, one after another, that are long enough to transpose.
bool are_rows(const Source& source, const Inflow& inflow, const Tile& tile) {
  return inflow.listed < 0 && inflow.stride == 1 && tile.pitch > 1 && source.entry_stride == 1 &&
         source.entries >= kWidth;
}

// Calls `visit(first node, first entry)` on squares that cover those. The last of a row overlaps the one
// before.
template <class Visit>
[[gnu::flatten]] void for_each_square(const Tile& tile, Index entries, Visit visit) {
  for (Index node = 0; node < tile.count; node += kWidth) {
    for (Index e = 0; e < entries; e += kWidth) visit(node, std::min(e, entries - kWidth));
  }
}

template <bool kAdds>
void write_columns(const Plan& plan, const Inflow& inflow, const Tile& tile, const double* __restrict from,
                   double* __restrict results) {
  const Source& source = plan.sources[inflow.source];
  const Index entries = source.entries, stride = source.entry_stride, pitch = tile.pitch;
  const auto put = [](double& to, double value) { to = kAdds ? to + value : value; };
  if (!kAdds && are_rows(source, inflow, tile)) {
    results += (inflow.column + tile.first) * entries;
    return for_each_square(tile, entries, [=, count = tile.count](Index node, Index e) {
      transpose_block([=](Index i) { return load(from + (e + i) * pitch + node); },
                      [=](Index i, Vec values) {
                        if (node + i < count) store(results + (node + i) * entries + e, values);
                      });
    });
  }
  if (inflow.listed < 0 && pitch > 1 &&
      (inflow.stride == 0 || (inflow.stride == 1 && source.column_stride == 1))) {
    results += (inflow.column + inflow.stride * tile.first) * source.column_stride;
    for (Index e = 0; e < entries; ++e, from += pitch, results += stride) {
      if (inflow.stride == 0) {
        put(*results, sum(from, tile.count));
        continue;
      }
      Index i = 0;
      for (; i + kWidth <= tile.count; i += kWidth) {
        store(results + i, kAdds ? load(results + i) + load(from + i) : load(from + i));
      }
      for (; i < tile.count; ++i) put(results[i], from[i]);
    }
    return;
  }
  const Columns columns = columns_of(plan, inflow, tile);
  with_size(entries, [=, column_stride = Index{source.column_stride}](auto size) {
    columns.for_each([=](Index i, Index column) {
      double* to = results + column * column_stride;
      for (Index e = 0; e < size; ++e) put(to[e * stride], from[e * pitch + i]);
    });
  });
}

}  // namespace

View read(Sweep& sweep, const Inflow& inflow, const Tile& tile, const double* values) {
  const Source& source = sweep.plan.sources[inflow.source];
  const Index entries = source.entries, stride = source.entry_stride, pitch = tile.pitch;
  const bool is_regular = inflow.listed < 0, is_contiguous = inflow.stride == 1 && source.column_stride == 1;
  const Columns columns = columns_of(sweep.plan, inflow, tile);
  if (pitch == 1 && columns.count == 1) {
    const double* row = nullptr;
    if (inflow.source < sweep.plan.groups && Window::suits(source)) {
      row = sweep.value_windows[inflow.source].read(source, values, columns.only());
    }
    return row ? View{row, 1, true} : View{values + columns.only() * source.column_stride, stride, true};
  }
  if (is_regular) {
    const double* first = values + (inflow.column + inflow.stride * tile.first) * source.column_stride;
    if (inflow.stride == 0) return {first, stride, true};
    // Past the tile, a table that is read whole holds other nodes' values, which do no harm.
    const bool may_overrun = inflow.source < sweep.plan.groups && source.readers == kOneNode &&
                             inflow.column + tile.first + pitch <= source.width;
    if (is_contiguous && (tile.count == pitch || may_overrun)) return {first, stride, false};
    if (are_rows(source, inflow, tile)) {
      double* copy = sweep.column.reserve(entries * pitch);
      for_each_square(tile, entries, [=, count = tile.count](Index node, Index e) {
        transpose_block(
            [=](Index i) { return node + i < count ? load(first + (node + i) * entries + e) : Vec{}; },
            [=](Index i, Vec row) { store(copy + (e + i) * pitch + node, row); });
      });
      return {copy, pitch, false};
    }
    if (is_contiguous) {
      double* copy = sweep.column.reserve(entries * pitch);
      for (Index e = 0; e < entries; ++e) {
        store(copy + (e + 1) * pitch - kWidth, Vec{});
        std::copy_n(first + e * stride, tile.count, copy + e * pitch);
      }
      return {copy, pitch, false};
    }
  }
  if (!columns.count) return {nullptr, 0, false};
  double* __restrict sums = sweep.column.reserve(entries * pitch);
  clear(sums, entries * pitch);
  with_size(entries, [=, column_stride = Index{source.column_stride}](auto size) {
    columns.for_each([=](Index i, Index column) {
      const double* from = values + column * column_stride;
      for (Index e = 0; e < size; ++e) sums[e * pitch + i] += from[e * stride];
    });
  });
  return {sums, pitch, pitch == 1};
}

void assemble(Sweep& sweep, Span<Inflow> inflows, const Tile& tile, double* table, const Inflow* skipped) {
  const Index pitch = tile.pitch;
  bool is_first = true;
  for (const Inflow& inflow : inflows) {
    if (&inflow == skipped) continue;
    const View view = read(sweep, inflow, tile, sweep.values[inflow.source]);
    if (!view.data) continue;
    const Layout& layout = sweep.plan.layouts[inflow.layout];
    if (is_first && layout.is_identity) {
      copy_rows(view, tile.step.size(), pitch, table);
    } else if (pitch == 1) {
      if (is_first) clear(table, tile.table_size());
      add_to_one_table(view, layout, table);
    } else if (is_first) {
      for_each_entry(layout,
                     [&](Index to, Index from) { add_row<true>(view, from, pitch, table + to * pitch); });
    } else {
      for_each_entry(layout,
                     [&](Index to, Index from) { add_row<false>(view, from, pitch, table + to * pitch); });
    }
    is_first = false;
  }
  if (is_first) clear(table, tile.table_size());
}

void collect(const Layout& layout, Index pitch, const double* table, double* sums) {
  clear(sums, layout.reach * pitch);
  if (pitch > 1) {
    const View view{table, pitch, false};
    for_each_entry(layout,
                   [&](Index from, Index to) { add_row<false>(view, from, pitch, sums + to * pitch); });
  } else if (layout.pattern == Layout::kConstant && layout.inner.size >= kWidth) {
    for (Index i = 0; i < layout.outer.size; ++i) {
      sums[layout.outer[i]] += sum(table + i * layout.inner.size, layout.inner.size);
    }
  } else if (layout.pattern == Layout::kContiguous) {
    for (Index i = 0; i < layout.outer.size; ++i, table += layout.inner.size) {
      for (Index j = 0; j < layout.inner.size; ++j) sums[layout.outer[i] + j] += table[j];
    }
  } else {
    for_each_entry(layout, [&](Index from, Index to) { sums[to] += table[from]; });
  }
}

void write(Sweep& sweep, const Inflow& inflow, const Tile& tile, const double* from, double* results) {
  const Plan& plan = sweep.plan;
  const Source& source = plan.sources[inflow.source];
  if (source.readers != kOneNode) return write_columns<true>(plan, inflow, tile, from, results);
  const bool has_window = inflow.source < plan.groups && Window::suits(source);
  if (tile.pitch > 1 || !(has_window || source.entry_stride == 1)) {
    return write_columns<false>(plan, inflow, tile, from, results);
  }
  columns_of(plan, inflow, tile).for_each([&](Index, Index column) {
    double* to = has_window ? sweep.result_windows[inflow.source].write(source, results, column)
                            : results + column * source.column_stride;
    std::copy_n(from, source.entries, to);
  });
}

const double* normalise(Sweep& sweep, const Tile& tile, double* message) {
  const Index entries = tile.step.entries, pitch = tile.pitch;
  double* peaks = sweep.nodes.reserve(pitch);
  if (tile.step.target < 0) return message;
  if (pitch == 1) {
    peaks[0] = finite_or_zero(maximum(message, entries));
    for (Index r = 0; r < entries; r += kWidth) store(message + r, load(message + r) - peaks[0]);
    return peaks;
  }
  for (Index i = 0; i < pitch; i += kWidth) {
    Vec peak = load(message + i);
    for (Index r = 1; r < entries; ++r) peak = larger(peak, load(message + r * pitch + i));
    store(peaks + i, peak = finite_or_zero(peak));
    for (Index r = 0; r < entries; ++r) store(message + r * pitch + i, load(message + r * pitch + i) - peak);
  }
  return peaks;
}

void count_offsets(Sweep& sweep, const Tile& tile, const double* offsets) {
  if (sweep.plan.copies.size || tile.count == 1) {
    for (Index i = 0; i < tile.count; ++i) sweep.total += sweep.copies(tile, i) * offsets[i];
  } else {
    sweep.total += sum(offsets, tile.count);
  }
}

void send(Sweep& sweep, const Tile& tile, double* message) {
  count_offsets(sweep, tile, normalise(sweep, tile, message));
  const Word target = tile.step.target;
  if (target >= 0) write(sweep, Sweep::outflow(tile.step), tile, message, sweep.messages[target]);
}

double* receive(Sweep& sweep, const Tile& tile) {
  const Index pitch = tile.pitch;
  double* marginals = sweep.message.reserve(tile.message_size());
  if (tile.step.target < 0) {
    for (Index i = 0; i < pitch; i += kWidth) store(marginals + i, leading(splat(1), tile.count - i, 0));
    for (Index i = 0; sweep.plan.copies.size && i < tile.count; ++i) marginals[i] = sweep.copies(tile, i);
    return marginals;
  }
  const View view = read(sweep, Sweep::outflow(tile.step), tile, sweep.results[tile.step.target]);
  copy_rows(view, tile.step.entries, pitch, marginals);
  return marginals;
}

void report_marginals(const Sweep& sweep, const Tile& tile, const double* marginals) {
  const Word* places = sweep.request.places + tile.step.first_node + tile.first;
  for (Index i = 0; i < tile.count; ++i) {
    double total = 0;  // Dividing by it removes the rounding that a long sweep gathers.
    for (Index x = 0; x < tile.step.states; ++x) total += marginals[x * tile.pitch + i];
    for (Index x = 0; x < tile.step.states; ++x) {
      sweep.request.marginals[places[i] + x] = marginals[x * tile.pitch + i] / total;
    }
  }
}

void distribute(Sweep& sweep, Span<Inflow> inflows, const Tile& tile, const double* joint) {
  const Index states = tile.step.states, entries = tile.step.entries, pitch = tile.pitch;
  for (const Inflow& inflow : inflows) {
    if (!sweep.results[inflow.source]) continue;
    const Layout& layout = sweep.plan.layouts[inflow.layout];
    const double* marginals = joint;
    if (!layout.is_identity) {
      double* sums = sweep.column.reserve(layout.reach * pitch);
      collect(layout, pitch, joint, sums);
      marginals = sums;
    }
    write(sweep, inflow, tile, marginals, sweep.results[inflow.source]);
  }
  if (!sweep.request.marginals) return;
  double* sums = sweep.column.reserve(states * pitch);
  clear(sums, states * pitch);
  for (Index x = 0; x < states; ++x) {
    const View rows{joint + x * entries * pitch, pitch, false};
    if (pitch == 1) sums[x] = sum(rows.data, entries);
    for (Index r = 0; pitch > 1 && r < entries; ++r) add_row<false>(rows, r, pitch, sums + x * pitch);
  }
  report_marginals(sweep, tile, sums);
}

}  // namespace sumout
