// A stretch of a chain in scaled arithmetic. Its weights are exponentiated together, and the message then
// passes from node to node with no exponential or log, rescaled by a power of two when it drifts.
#include <cmath>

#include "scaling.h"
#include "sweep.h"

namespace sumout {
namespace {

// A message is rescaled when its peak passes these bounds.
constexpr double kLowestPeak = 0x1p-64, kHighestPeak = 0x1p32;

// What the forward pass keeps.
struct Stretch {
  Stretch(const Tile& tile, double* kept)
      : weights(kept),
        incoming(weights + weight_rows(tile.step) * tile.pitch),
        scales(incoming + tile.message_size()),
        last(scales + tile.pitch) {}

  static Index weight_rows(const Step& step) { return step.matrix < 0 ? step.size() : step.states; }
  static Index size(const Tile& tile) {
    return (weight_rows(tile.step) + tile.step.entries + 1) * tile.pitch + padded(tile.step.entries);
  }

  double* weights;   // (states, pitch) beside a shared matrix, and otherwise (states, entries, pitch).
  double* incoming;  // (entries, pitch): the message that each node gets.
  double* scales;    // (pitch): what each node's message was multiplied by.
  double* last;      // (entries): the last node's message.
};

// Room for one message, in registers if its size is a constant.
template <class Size>
struct Message {
  Message(Size, double* memory) : values(memory) {}
  double* values;
};

template <Index kSize>
struct Message<Constant<kSize>> {
  Message(Constant<kSize>, double*) {}
  double values[kSize];
};

// A transition takes node t's incoming message to its own, and takes derivatives back the other way.

template <class Size>
struct SharedTransition {
  void forward(Index t, const double* in, double* out) const {
    Message<Size> weighted(size, scratch);
    for (Index x = 0; x < size; ++x) weighted.values[x] = in[x] * weights[x * pitch + t];
    multiply(weighted.values, out);
  }

  void backward(Index t, const double* in, double* out) const {
    multiply(in, out);
    for (Index x = 0; x < size; ++x) out[x] *= weights[x * pitch + t];
  }

  void multiply(const double* in, double* out) const {
    if constexpr (std::is_same_v<Size, Index>) {
      matrix.apply(in, out);
    } else {
      for (Index j = 0; j < size; ++j) {
        out[j] = in[0] * matrix.at(0, j);
        for (Index i = 1; i < size; ++i) out[j] += in[i] * matrix.at(i, j);
      }
    }
  }

  Size size;
  const Banded& matrix;  // Transposed, for the backward pass.
  const double* weights;
  Index pitch;
  double* scratch;
};

// Each node has a table of its own, and the message before it is over its variable alone.
template <class Size>
struct SquareTransition {
  void forward(Index t, const double* in, double* out) const {
    for (Index r = 0; r < size; ++r) out[r] = in[0] * weights[r * pitch + t];
    for (Index x = 1; x < size; ++x) {
      for (Index r = 0; r < size; ++r) out[r] += in[x] * weights[(x * size + r) * pitch + t];
    }
  }

  void backward(Index t, const double* in, double* out) const {
    for (Index x = 0; x < size; ++x) {
      double total = in[0] * weights[x * size * pitch + t];
      for (Index r = 1; r < size; ++r) total += in[r] * weights[(x * size + r) * pitch + t];
      out[x] = total;
    }
  }

  Size size;
  const double* weights;
  Index pitch;
};

// The same for a message over several of the table's variables, as in a chain of higher order.
struct GeneralTransition {
  void forward(Index t, const double* in, double* out) const {
    std::fill_n(out, size, 0);
    for_each_term(
        [&](Index entry, Index from, Index to) { out[to] += in[from] * weights[entry * pitch + t]; });
  }

  void backward(Index t, const double* in, double* out) const {
    std::fill_n(out, size, 0);
    for_each_term(
        [&](Index entry, Index from, Index to) { out[from] += in[to] * weights[entry * pitch + t]; });
  }

  // Calls `visit(table entry, incoming entry, outgoing entry)`.
  template <class Visit>
  void for_each_term(Visit visit) const {
    Index entry = 0, to = 0;
    for (const Index outer : link.outer) {
      for (const Index inner : link.inner) visit(entry++, outer + inner, to++);
      if (to >= size) to = 0;
    }
  }

  Index size;
  const Layout& link;
  const double* weights;
  Index pitch;
};

template <class Run>
void with_transition(Sweep& sweep, const Tile& tile, const Stretch& stretch, bool is_backward, Run run) {
  const Step& step = tile.step;
  const Layout& link = sweep.plan.layouts[sweep.inflows(tile)[0].layout];
  if (step.matrix < 0 && step.states != step.entries) {
    return run(GeneralTransition{step.entries, link, stretch.weights, tile.pitch});
  }
  with_size(step.states, [&](auto size) {
    using Size = decltype(size);
    if (step.matrix < 0) return run(SquareTransition<Size>{size, stretch.weights, tile.pitch});
    Matrix& matrix = matrix_of(sweep, step);
    run(SharedTransition<Size>{size, is_backward ? matrix.transposed() : matrix.weights, stretch.weights,
                               tile.pitch, sweep.column.reserve(step.states)});
  });
}

// Takes the message in `stretch.last` through the tile, and adds the powers of two that it takes out to
// `exponent`. False if underflow may have changed a sum.
template <class Transition>
bool advance(const Transition& transition, const Tile& tile, const Stretch& stretch, bool is_lossless,
             double* scratch, int& exponent) {
  const auto size = transition.size;
  const Index pitch = tile.pitch;
  Message current(size, scratch), next(size, scratch + padded(size));
  for (Index r = 0; r < size; ++r) current.values[r] = stretch.last[r];
  for (Index t = 0; t < tile.count; ++t) {
    for (Index r = 0; r < size; ++r) stretch.incoming[r * pitch + t] = current.values[r];
    transition.forward(t, current.values, next.values);
    std::swap(current, next);
    double least = current.values[0], peak = least;
    for (Index r = 1; r < size; ++r)
      least = smaller(least, current.values[r]), peak = larger(peak, current.values[r]);
    if (__builtin_expect(least >= kLeastLossless && peak >= kLowestPeak && peak <= kHighestPeak, true))
      continue;

    if (!is_lossless && least < kLeastExactSum) return false;
    if (peak > 0 && (peak < kLowestPeak || peak > kHighestPeak)) {
      const int power = std::ilogb(peak);
      const double scale = stretch.scales[t] = std::ldexp(1.0, -power);
      for (Index r = 0; r < size; ++r) current.values[r] *= scale;
      exponent += power;
    }
    for (Index r = 0; r < size; ++r)
      is_lossless &= current.values[r] == 0 || current.values[r] >= kLeastLossless;
  }
  for (Index r = 0; r < size; ++r) stretch.last[r] = current.values[r];
  return true;
}

// From the `start`ing derivative by the last message: the `ratios`, which are the derivatives by each node's
// message before it was rescaled, and the `marginals` of each incoming message.
template <class Transition>
void retreat(const Transition& transition, const Tile& tile, const Stretch& stretch, const double* start,
             double* scratch, double* ratios, double* marginals) {
  const auto size = transition.size;
  const Index pitch = tile.pitch;
  Message current(size, scratch), next(size, scratch + padded(size));
  for (Index r = 0; r < size; ++r) current.values[r] = start[r];
  for (Index t = tile.count - 1; t >= 0; --t) {
    if (__builtin_expect(stretch.scales[t] != 1, false)) {
      for (Index r = 0; r < size; ++r) current.values[r] *= stretch.scales[t];
    }
    for (Index r = 0; r < size; ++r) ratios[r * pitch + t] = current.values[r];
    transition.backward(t, current.values, next.values);
    for (Index r = 0; r < size; ++r) {
      // The derivative by an impossible entry could overflow, and no marginal needs it.
      const double incoming = stretch.incoming[r * pitch + t];
      current.values[r] = incoming > 0 ? next.values[r] : 0;
      marginals[r * pitch + t] = current.values[r] * incoming;
    }
  }
}

void clear_padding(const Tile& tile, double* messages) {
  for (Index r = 1; r <= tile.step.entries; ++r) store(messages + r * tile.pitch - kWidth, Vec{});
}

Span<Inflow> without_link(Span<Inflow> inflows) { return {inflows.data + 1, inflows.size - 1}; }

// Stores the messages within the stretch, which only decoding and adjoints read.
void store_inner_messages(Sweep& sweep, const Tile& tile, const Stretch& stretch) {
  double* logs = sweep.message.reserve(tile.message_size());
  for (Index i = 0; i < tile.message_size(); i += kWidth) store(logs + i, log(load(stretch.incoming + i)));
  normalise(sweep, tile, logs);
  const Inflow& link = sweep.inflows(tile)[0];
  write(sweep.plan, link, {tile.step, tile.first + 1, tile.count - 1, tile.pitch}, logs + 1,
        sweep.messages[link.source]);
}

bool chain_forward(Sweep& sweep, const Tile& tile, double* kept, bool again) {
  const Step& step = tile.step;
  const Stretch stretch(tile, kept);
  const Index rows = Stretch::weight_rows(step), pitch = tile.pitch, entries = step.entries;
  const Matrix* matrix = step.matrix < 0 ? nullptr : &matrix_of(sweep, step);

  double *logs = sweep.table.reserve(rows * pitch), *peaks = sweep.nodes.reserve(2 * pitch),
         *sums = peaks + pitch;
  if (matrix) {
    assemble_states(sweep, without_link(sweep.varying(tile)), tile, logs);
  } else {
    assemble(sweep, without_link(sweep.inflows(tile)), tile, logs);
  }
  bool is_lossless =
      exponentiate(logs, rows, pitch, stretch.weights, peaks, sums) && (!matrix || matrix->is_lossless);
  double offset = sum(peaks, tile.count) + (matrix ? matrix->peak * tile.count : 0),
         check = sum(sums, tile.count);

  const View first = read(sweep, sweep.inflows(tile)[0], tile.node(0), sweep.values[step.target]);
  double* message = sweep.message.reserve(2 * padded(entries));
  for (Index r = 0; r < entries; ++r) message[r] = first.data[r * first.stride];
  is_lossless &= exponentiate(message, entries, 1, stretch.last, peaks, sums);
  offset += peaks[0];
  if (!(check + sums[0] < kInfinity) || (matrix && !matrix->is_regular)) return false;

  clear_padding(tile, stretch.incoming);
  for (Index t = 0; t < pitch; t += kWidth) store(stretch.scales + t, splat(1));
  int exponent = 0;
  bool is_exact = false;
  with_transition(sweep, tile, stretch, false, [&](const auto& transition) {
    is_exact = advance(transition, tile, stretch, is_lossless, message, exponent);
  });
  if (!is_exact || again) return is_exact;

  sweep.total += sweep.copies(tile, 0) * (offset + exponent * kLog2);
  for (Index r = 0; r < entries; r += kWidth) store(message + r, log(load(stretch.last + r)));
  send(sweep, tile.node(tile.count - 1), message);
  if (sweep.request.query == Query::kSample || sweep.request.query == Query::kAdjoints) {
    store_inner_messages(sweep, tile, stretch);
  }
  return true;
}

void chain_backward(Sweep& sweep, const Tile& tile, double* kept) {
  const Step& step = tile.step;
  const Stretch stretch(tile, kept);
  const Index pitch = tile.pitch, size = tile.message_size();
  double* start = receive(sweep, tile.node(tile.count - 1));
  divide(start, stretch.last, step.entries);
  double *ratios = sweep.weights.reserve(2 * size), *marginals = ratios + size;
  double* scratch = sweep.work.reserve(2 * padded(step.entries));
  clear_padding(tile, ratios);
  clear_padding(tile, marginals);
  with_transition(sweep, tile, stretch, true, [&](const auto& transition) {
    retreat(transition, tile, stretch, start, scratch, ratios, marginals);
  });

  const Inflow& link = sweep.inflows(tile)[0];
  write(sweep.plan, link, {step, tile.first, 1, pitch}, marginals, sweep.results[link.source]);
  if (step.matrix >= 0) {
    for (Index i = 0; i < size; i += kWidth) {
      store(stretch.weights + i, load(stretch.weights + i) * load(stretch.incoming + i));
    }
    matrix_of(sweep, step).count(stretch.weights, ratios, pitch);
    distribute_states(sweep, without_link(sweep.varying(tile)), tile, marginals);
    return;
  }
  const GeneralTransition terms{step.entries, sweep.plan.layouts[link.layout], stretch.weights, pitch};
  terms.for_each_term([&](Index entry, Index from, Index to) {
    double* row = stretch.weights + entry * pitch;
    for (Index t = 0; t < pitch; t += kWidth) {
      store(row + t,
            load(row + t) * load(stretch.incoming + from * pitch + t) * load(ratios + to * pitch + t));
    }
  });
  distribute(sweep, without_link(sweep.inflows(tile)), tile, stretch.weights);
}

}  // namespace

const Kernel kChain{Stretch::size, chain_forward, chain_backward};

}  // namespace sumout
