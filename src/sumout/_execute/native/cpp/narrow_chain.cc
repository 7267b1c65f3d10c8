// A stretch of a chain in scaled arithmetic, with vectors along the chain: for a small shared matrix, or for
// nodes with tables of their own. The message passes from node to node with no exponential or log.
#include "chain.h"

namespace sumout {
namespace {

// What the forward pass keeps.
struct Stretch {
  Stretch(const Tile& tile, double* kept)
      : weights(kept),
        incoming(weights + weight_rows(tile.step) * tile.pitch),
        scales(incoming + tile.message_size()),
        last(scales + tile.pitch) {}

  static Index weight_rows(const Step& step) { return step.matrix < 0 ? step.size() : step.entries; }
  static Index size(const Tile& tile) {
    return (weight_rows(tile.step) + tile.step.entries + 1) * tile.pitch + padded(tile.step.entries);
  }

  double* weights;   // (entries, pitch) beside a shared matrix, and otherwise (states, entries, pitch).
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

template <Index kSize>
struct SharedTransition {
  SharedTransition(const Banded& shared, const double* weights, Index pitch)
      : weights(weights), pitch(pitch) {
    for (Index i = 0; i < kSize * kSize; ++i) matrix[i] = shared.at(i / kSize, i % kSize);
  }

  void forward(Index t, const double* in, double* out) const {
    for (Index x = 0; x < kSize; ++x) {
      const double weighted = in[x] * weights[x * pitch + t];
      for (Index r = 0; r < kSize; ++r)
        out[r] = x ? out[r] + weighted * matrix[x * kSize + r] : weighted * matrix[r];
    }
  }

  void backward(Index t, const double* in, double* out) const {
    for (Index x = 0; x < kSize; ++x) {
      double total = in[0] * matrix[x * kSize];
      for (Index r = 1; r < kSize; ++r) total += in[r] * matrix[x * kSize + r];
      out[x] = total * weights[x * pitch + t];
    }
  }

  static constexpr bool kMayGrow = false;
  Constant<kSize> size;
  double matrix[kSize * kSize];
  const double* weights;
  Index pitch;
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

  static constexpr bool kMayGrow = true;
  Size size;
  const double* weights;
  Index pitch;
};

// The same for a message over several of the table's variables, as in a chain of higher order.
struct GeneralTransition {
  void forward(Index t, const double* in, double* out) const {
    std::fill_n(out, size, 0);
    for_each_term(link, size, [&](Index entry, Index from, Index to) {
      out[to] += in[from] * weights[entry * pitch + t];
    });
  }

  void backward(Index t, const double* in, double* out) const {
    std::fill_n(out, size, 0);
    for_each_term(link, size, [&](Index entry, Index from, Index to) {
      out[from] += in[to] * weights[entry * pitch + t];
    });
  }

  static constexpr bool kMayGrow = true;
  Index size;
  const Layout& link;
  const double* weights;
  Index pitch;
};

template <class Run>
void with_transition(Sweep& sweep, const Tile& tile, const Stretch& stretch, Run run) {
  const Step& step = tile.step;
  if (step.matrix < 0 && step.states != step.entries) {
    const Layout& link = sweep.plan.layouts[sweep.inflows(tile)[0].layout];
    return run(GeneralTransition{step.entries, link, stretch.weights, tile.pitch});
  }
  with_size(step.entries, [&](auto size) {
    using Size = decltype(size);
    if constexpr (!std::is_same_v<Size, Index>) {
      if (step.matrix >= 0) {
        return run(
            SharedTransition<Size::value>(Matrix::of(sweep, step).weights(), stretch.weights, tile.pitch));
      }
    }
    run(SquareTransition<Size>{size, stretch.weights, tile.pitch});
  });
}

// Takes the message in `stretch.last` through the tile. False if underflow may have changed a sum.
template <class Transition>
bool advance(const Transition transition, const Tile& tile, const Stretch stretch, Scaling& scaling,
             double* scratch) {
  const auto size = transition.size;
  const Index pitch = tile.pitch, count = tile.count;
  Message current(size, scratch), next(size, scratch + padded(size));
  for (Index r = 0; r < size; ++r) current.values[r] = stretch.last[r];
  for (Index t = 0; t < count; ++t) {
    for (Index r = 0; r < size; ++r) stretch.incoming[r * pitch + t] = current.values[r];
    transition.forward(t, current.values, next.values);
    std::swap(current, next);
    double least = current.values[0], peak = least, least_positive = kInfinity;
    for (Index r = 1; r < size; ++r)
      least = smaller(least, current.values[r]), peak = larger(peak, current.values[r]);
    if (__builtin_expect(least >= kLeastLossless && (!Transition::kMayGrow || peak <= kHighestPeak), true))
      continue;
    for (Index r = 0; r < size; ++r) {
      least_positive = smaller(least_positive, current.values[r] > 0 ? current.values[r] : kInfinity);
    }
    const double scale = stretch.scales[t] = scaling.rescale(least, least_positive, peak);
    if (scale == 0) return false;
    for (Index r = 0; scale != 1 && r < size; ++r) current.values[r] *= scale;
  }
  for (Index r = 0; r < size; ++r) stretch.last[r] = current.values[r];
  return true;
}

// From the derivative by the last message, in `start`: the `ratios`, which are the derivatives by each node's
// message before it was rescaled, and the derivatives by each incoming message.
template <class Transition>
void retreat(const Transition transition, const Tile& tile, const Stretch stretch, const double* start,
             double* scratch, double* ratios, double* derivatives) {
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
    std::swap(current, next);
    for (Index r = 0; r < size; ++r) derivatives[r * pitch + t] = current.values[r];
  }
}

void clear_padding(const Tile& tile, double* messages) {
  for (Index r = 1; r <= tile.step.entries; ++r) store(messages + r * tile.pitch - kWidth, Vec{});
}

// Calls `visit(row of weights, entry of the incoming message, of the outgoing one)`. Beside a matrix there is
// no third.
template <class Visit>
void for_each_row(const Sweep& sweep, const Tile& tile, const Stretch& stretch, Visit visit) {
  if (tile.step.matrix >= 0) {
    for (Index r = 0; r < tile.step.entries; ++r) visit(stretch.weights + r * tile.pitch, r, -1);
    return;
  }
  for_each_term(
      sweep.plan.layouts[sweep.inflows(tile)[0].layout], tile.step.entries,
      [&](Index entry, Index from, Index to) { visit(stretch.weights + entry * tile.pitch, from, to); });
}

bool narrow_forward(Sweep& sweep, const Tile& tile, double* kept, bool again) {
  const Step& step = tile.step;
  const Stretch stretch(tile, kept);
  const double* logs = step.matrix < 0 ? assemble_table(sweep, without_link(sweep.inflows(tile)), tile)
                                       : Matrix::of(sweep, step).assemble_rows(sweep, tile);
  Scaling scaling(sweep, tile, logs, Stretch::weight_rows(step), stretch.weights, stretch.last);
  if (!scaling.is_regular) return false;
  clear_padding(tile, stretch.incoming);
  for (Index t = 0; t < tile.pitch; t += kWidth) store(stretch.scales + t, splat(1));
  double* scratch = sweep.work.reserve(2 * padded(step.entries));
  bool is_exact = false;
  with_transition(sweep, tile, stretch, [&](const auto& transition) {
    is_exact = advance(transition, tile, stretch, scaling, scratch);
  });
  if (!is_exact || again) return is_exact;
  finish_stretch(sweep, tile, scaling, stretch.last);
  if (wants_inner_messages(sweep)) store_inner_messages(sweep, tile, stretch.incoming, 1);
  return true;
}

void narrow_backward(Sweep& sweep, const Tile& tile, double* kept) {
  const Step& step = tile.step;
  const Stretch stretch(tile, kept);
  const Index pitch = tile.pitch, size = tile.message_size();
  // The derivative by an impossible entry could overflow, and no marginal needs it.
  for_each_row(sweep, tile, stretch, [&](double* row, Index from, Index) {
    for (Index t = 0; t < pitch; t += kWidth) {
      store(row + t, load(stretch.incoming + from * pitch + t) > 0 ? load(row + t) : Vec{});
    }
  });
  double* start = receive(sweep, tile.node(tile.count - 1));
  divide(start, stretch.last, step.entries);
  double *ratios = sweep.weights.reserve(2 * size), *marginals = ratios + size;
  double* scratch = sweep.work.reserve(2 * padded(step.entries));
  clear_padding(tile, ratios);
  clear_padding(tile, marginals);
  with_transition(sweep, tile, stretch, [&](const auto& transition) {
    retreat(transition, tile, stretch, start, scratch, ratios, marginals);
  });
  for (Index i = 0; i < size; i += kWidth)
    store(marginals + i, load(marginals + i) * load(stretch.incoming + i));
  write(sweep, sweep.inflows(tile)[0], {step, tile.first, 1, pitch}, marginals, sweep.results[step.target]);

  for_each_row(sweep, tile, stretch, [&](double* row, Index from, Index to) {
    for (Index t = 0; t < pitch; t += kWidth) {
      const Vec weighted = load(row + t) * load(stretch.incoming + from * pitch + t);
      store(row + t, to < 0 ? weighted : weighted * load(ratios + to * pitch + t));
    }
  });
  if (step.matrix < 0) return distribute(sweep, without_link(sweep.inflows(tile)), tile, stretch.weights);
  Matrix& matrix = Matrix::of(sweep, step);
  matrix.weights().count_by_row(stretch.weights, ratios, pitch);
  matrix.distribute_rows(sweep, tile, marginals);
}

}  // namespace

const Kernel kNarrowChain{Stretch::size, narrow_forward, narrow_backward};

}  // namespace sumout
