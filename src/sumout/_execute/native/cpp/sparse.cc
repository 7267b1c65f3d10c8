// Nodes with a list of terms. A tile whose values span a modest range is summed outside log space, where no
// term can then underflow. Any other is summed in log space, at one exponential for each term.
#include "scaling.h"
#include "terms.h"

namespace sumout {
namespace {

// The most nats that a node's inner table and its classes may span together, outside log space.
constexpr double kMaxSpan = 600;

// What the forward pass keeps. Inputs and values are weights if it `is_scaled`, and otherwise logs.
struct Summed {
  Summed(const Inner& inner, const Tile& tile, double* kept)
      : is_scaled(*kept),
        inputs(kept + kWidth),
        values(inputs + padded(inner.inputs) + kWidth),
        sums(values + padded(inner.values)),
        peaks(sums + padded(tile.message_size())) {}

  static Index size(const Tile& tile) {
    return 4 * kWidth + tile.step.operands * tile.pitch + 2 * padded(tile.message_size());
  }

  double& is_scaled;
  double *inputs, *values, *sums, *peaks;
};

// Calls `run(i, before)` on the positions of inner tables, each after the one `before` it in its column.
// That gives the value of `run` there, or `unit` in the first row.
template <class Run>
void along_columns(const Inner& inner, bool is_upward, double unit, double* results, Run run) {
  const Index size = inner.size, width = inner.tile.message_size();
  const Index first = is_upward ? size - width : 0, step = is_upward ? -width : width;
  if (width == 1) {
    for (Index i = first, left = size; left > 0; i += step, --left) results[i] = unit = run(i, unit);
    return;
  }
  for (Index i = first; i < first + width; ++i) results[i] = run(i, unit);
  for (Index row = first + step; row >= 0 && row < size; row += step) {
    for (Index i = row; i < row + width; ++i) results[i] = run(i, results[i - step]);
  }
}

template <class Combine>
void accumulate(const Inner& inner, const double* from, double* to, bool is_upward, double unit,
                Combine combine) {
  if (inner.tile.message_size() > 1) {
    return along_columns(inner, is_upward, unit, to,
                         [=](Index i, double before) { return combine(before, from[i]); });
  }
  // Four at a time, so that only one operation in four waits for the one before.
  const Index step = is_upward ? -1 : 1;
  Index i = is_upward ? inner.size - 1 : 0, left = inner.size;
  for (; left >= 4; left -= 4, i += 4 * step) {
    const double one = from[i], two = combine(one, from[i + step]), third = from[i + 2 * step];
    const double four = combine(two, combine(third, from[i + 3 * step]));
    to[i] = combine(unit, one), to[i + step] = combine(unit, two);
    to[i + 2 * step] = combine(unit, combine(two, third));
    to[i + 3 * step] = unit = combine(unit, four);
  }
  for (; left > 0; --left, i += step) to[i] = unit = combine(unit, from[i]);
}

template <class Combine>
void extend(const Inner& inner, double* inputs, double unit, Combine combine) {
  if (inner.prefixes) accumulate(inner, inputs, inputs + inner.prefixes, false, unit, combine);
  if (inner.suffixes) accumulate(inner, inputs, inputs + inner.suffixes, true, unit, combine);
}

// The highest and the lowest possible value of each node, among (rows, pitch). A NaN is highest.
void find_range(const double* logs, Index rows, Index pitch, double* highest, double* lowest) {
  for (Index i = 0; i < pitch; i += kWidth) {
    Vec high = splat(-kInfinity), low = splat(kInfinity), any_nan{};
    for (Index at = i; at < rows * pitch; at += std::max(pitch, kWidth)) {
      const Vec x = pitch > 1 || at + kWidth <= rows ? load(logs + at)
                                                     : leading(load(logs + at), rows - at, -kInfinity);
      high = larger(x, high), low = smaller(x > -kInfinity ? x : splat(kInfinity), low);
      any_nan = x != x ? x : any_nan;
    }
    high += any_nan;
    store(highest + i, pitch > 1 ? high : splat(fold(high, kLargerOrNan)));
    store(lowest + i, pitch > 1 ? low : splat(fold(low, kSmaller)));
  }
}

// Calls `visit(position, the values of its nodes in by_node)` on the vectors of (rows, pitch).
template <class Visit>
void for_each_with_node(Index size, Index pitch, const double* by_node, Visit visit) {
  for (Index i = 0; i < pitch; i += kWidth) {
    const Vec own = load(by_node + i);
    for (Index at = i; at < size; at += std::max(pitch, kWidth)) visit(at, own);
  }
}

// The peaks of the inner tables and of the classes, by node, and whether their span is modest.
struct Peaks {
  Peaks(Sweep& sweep, const Inner& inner, const double* table, const double* classes)
      : inputs(sweep.nodes.reserve(4 * padded(inner.tile.pitch))), values(inputs + padded(inner.tile.pitch)) {
    const Index pitch = inner.tile.pitch;
    double *low_inputs = values + padded(pitch), *low_values = low_inputs + padded(pitch);
    find_range(table, inner.step.size(), pitch, inputs, low_inputs);
    find_range(classes, inner.terms.values, pitch, values, low_values);
    for (Index i = 0; i < inner.tile.count; ++i) {
      is_modest &= (inputs[i] - low_inputs[i]) + (values[i] - low_values[i]) <= kMaxSpan;
      // No term reads what the pattern rules out, but minus infinity would not cancel these there.
      if (inputs[i] != inputs[i] || (inputs[i] == kInfinity && inner.terms.is_partial)) sweep.total = kNan;
    }
    for (Index i = 0; i < 2 * padded(pitch); i += kWidth) store(inputs + i, finite_or_zero(load(inputs + i)));
  }

  double *inputs, *values;
  bool is_modest = true;
};

bool sparse_forward(Sweep& sweep, const Tile& tile, double* kept, bool again) {
  const Inner inner(sweep, tile);
  const Summed own(inner, tile, kept);
  const Index size = tile.message_size(), pitch = tile.pitch;
  double *inputs = own.inputs, *values = own.values, *sums = own.sums;
  read_operands(sweep, inner, inputs, values);
  const Peaks peaks(sweep, inner, inputs, values);
  own.is_scaled = peaks.is_modest;
  if (peaks.is_modest) {
    for_each_with_node(inner.size, pitch, peaks.inputs,
                       [=](Index i, Vec peak) { store(inputs + i, exp(load(inputs + i) - peak)); });
    for_each_with_node(inner.values, pitch, peaks.values,
                       [=](Index i, Vec peak) { store(values + i, exp(load(values + i) - peak)); });
    extend(inner, inputs, 0, kAdd);
    clear(sums, size);
    for_each_vector(sweep.plan, tile, [=](auto at) {
      at.template put<kOutput>(sums, at.template get<kInput>(inputs) * at.template get<kClass>(values), kAdd);
    });
  } else {
    extend_logs(sweep, inner, inputs);
    contract_logs<kOutput, kInput, kClass>(sweep.plan, tile, inputs, values, size, own.peaks, sums);
  }
  if (again) return true;
  double* message = sweep.message.reserve(size);
  for (Index i = 0; i < size; i += kWidth) {
    store(message + i, log(load(sums + i)) + (peaks.is_modest ? Vec{} : load(own.peaks + i)));
  }
  if (peaks.is_modest) {
    for (Index i = 0; i < tile.count; ++i) peaks.inputs[i] += peaks.values[i];
    count_offsets(sweep, tile, peaks.inputs);
  }
  send(sweep, tile, message);
  return true;
}

// Shares the `marginals` of running sums, whose logs are `sums`, among the entries of the inner tables.
void share_logs(Sweep& sweep, const Inner& inner, const double* logs, const double* sums, double* marginals,
                bool is_upward, double* shares) {
  const Index size = inner.size, width = inner.tile.message_size();
  const auto share = [](Vec part, Vec whole) { return part > -kInfinity ? exp(part - whole) : Vec{}; };
  // Each sum is this share of the next one.
  double* passed = sweep.work.reserve(size + kWidth);
  clear(passed, size);
  for (Index i = 0; i < size - width; i += kWidth) {
    const Vec low = load(sums + i), high = load(sums + i + width), next = is_upward ? low : high;
    store(passed + i + (is_upward ? width : 0),
          leading(share(is_upward ? high : low, next), size - width - i, 0));
  }
  along_columns(inner, !is_upward, 0, marginals,
                [=](Index i, double next) { return marginals[i] + passed[i] * next; });
  for (Index i = 0; i < size; i += kWidth) {
    const Vec own = load(marginals + i) * share(load(logs + i), load(sums + i));
    store(shares + i, load(shares + i) + leading(own, size - i, 0));
  }
}

void sparse_backward(Sweep& sweep, const Tile& tile, double* kept) {
  const Inner inner(sweep, tile);
  const Summed own(inner, tile, kept);
  const double *inputs = own.inputs, *values = own.values, *peaks = own.peaks;
  double *ratios = receive(sweep, tile), *by_input = sweep.table.reserve(inner.inputs),
         *by_class = sweep.weights.reserve(inner.values);
  double* const results = sweep.results[inner.patterned.source];
  divide(ratios, own.sums, tile.message_size());
  clear(by_input, inner.inputs);
  clear(by_class, inner.values);
  if (own.is_scaled) {
    for_each_vector(sweep.plan, tile, [=](auto at) {
      const Vec ratio = at.template get<kOutput>(ratios);
      at.template put<kInput>(by_input, ratio * at.template get<kClass>(values), kAdd);
      if (results) at.template put<kClass>(by_class, ratio * at.template get<kInput>(inputs), kAdd);
    });
    for (const Index start : {inner.prefixes, inner.suffixes}) {
      if (!start) continue;
      accumulate(inner, by_input + start, by_input + start, start == inner.prefixes, 0, kAdd);
      for (Index i = 0; i < inner.size; ++i) by_input[i] += by_input[start + i];
    }
    for (Index i = 0; i < inner.size; i += kWidth) store(by_input + i, load(by_input + i) * load(inputs + i));
    for (Index i = 0; i < inner.values; i += kWidth)
      store(by_class + i, load(by_class + i) * load(values + i));
  } else {
    for_each_vector(sweep.plan, tile, [=](auto at) {
      const Vec term = at.template get<kInput>(inputs) + at.template get<kClass>(values);
      const Vec joint = exp(term - at.template get<kOutput>(peaks)) * at.template get<kOutput>(ratios);
      at.template put<kInput>(by_input, joint, kAdd);
      if (results) at.template put<kClass>(by_class, joint, kAdd);
    });
    for (const Index start : {inner.prefixes, inner.suffixes}) {
      if (start)
        share_logs(sweep, inner, inputs, inputs + start, by_input + start, start != inner.prefixes, by_input);
    }
  }
  if (results) write(sweep, inner.patterned, tile, by_class, results);
  distribute(sweep, inner.inflows, inner.tile, by_input);
}

bool sparse_maximum(Sweep& sweep, const Tile& tile, double* kept, bool) {
  const Inner inner(sweep, tile);
  const Summed own(inner, tile, kept);
  double *inputs = own.inputs, *values = own.values, *message = sweep.message.reserve(tile.message_size());
  read_operands(sweep, inner, inputs, values);
  Peaks(sweep, inner, inputs, values);
  extend(inner, inputs, -kInfinity, kLarger);
  std::fill_n(message, padded(tile.message_size()), -kInfinity);
  for_each_vector(sweep.plan, tile, [=](auto at) {
    const Vec term = at.template get<kInput>(inputs) + at.template get<kClass>(values);
    at.template put<kOutput>(message, term, kLargerOrNan);
  });
  send(sweep, tile, message);
  return true;
}

}  // namespace

void read_operands(Sweep& sweep, const Inner& inner, double* table, double* values) {
  assemble(sweep, inner.inflows, inner.tile, table);
  const View view = read(sweep, inner.patterned, inner.tile, sweep.values[inner.patterned.source]);
  require(view.data, "a node has no pattern");
  copy_rows(view, inner.terms.values, inner.tile.pitch, values);
}

// Each sum is taken relative to the highest of its entries, so one pass does the exponentials.
void accumulate_logs(Sweep& sweep, const Inner& inner, const double* from, double* to, bool is_upward) {
  const Index size = inner.size, width = inner.tile.message_size();
  double *peaks = sweep.work.reserve(3 * padded(size) + 2 * width + kWidth) + width,
         *weights = peaks + padded(size) + width, *kept = weights + padded(size);
  std::fill_n(peaks - width, padded(size) + 2 * width, -kInfinity);
  accumulate(inner, from, peaks, is_upward, -kInfinity, kLarger);
  for (Index i = 0; i < size; i += kWidth) {
    const Vec peak = finite_or_zero(load(peaks + i));
    store(weights + i, exp(load(from + i) - peak));
    store(kept + i, exp(load(peaks + i + (is_upward ? width : -width)) - peak));
  }
  along_columns(inner, is_upward, 0, weights,
                [=](Index i, double before) { return before * kept[i] + weights[i]; });
  for (Index i = 0; i < size; i += kWidth) {
    store(weights + i, log(load(weights + i)) + finite_or_zero(load(peaks + i)));
  }
  std::copy_n(weights, size, to);
}

void extend_logs(Sweep& sweep, const Inner& inner, double* inputs) {
  if (inner.prefixes) accumulate_logs(sweep, inner, inputs, inputs + inner.prefixes, false);
  if (inner.suffixes) accumulate_logs(sweep, inner, inputs, inputs + inner.suffixes, true);
}

const Kernel kSparse{Summed::size, sparse_forward, sparse_backward};
const Kernel kSparseMaximum{Summed::size, sparse_maximum, nullptr};

}  // namespace sumout
