// The mode and draws: from the roots down, each node's state given those of its message's variables.
#include "scaling.h"
#include "sweep.h"

namespace sumout {
namespace {

// In [0, 1), from the seed and the variable alone: the output at that position of Steele, Lea and Flood's
// SplitMix64.
double uniform(std::uint64_t seed, Index variable) {
  std::uint64_t bits = seed + 0x9e3779b97f4a7c15 * static_cast<std::uint64_t>(variable + 1);
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return static_cast<double>(static_cast<std::int64_t>((bits ^ bits >> 31) >> 11)) * 0x1p-53;
}

Word most_probable(const double* scores, Index states, Index pitch) {
  Word best = 0;
  for (Word x = 1; x < states; ++x) best = scores[x * pitch] > scores[best * pitch] ? x : best;
  return best;
}

// The running sum does not rise at an impossible state, so that is never the first to pass the threshold.
Word drawn(double* weights, Index states, Index pitch, double uniform) {
  double total = 0;
  for (Index x = 0; x < states; ++x) weights[x * pitch] = total += weights[x * pitch];
  Word state = 0;
  for (Index x = 0; x < states - 1; ++x) state += weights[x * pitch] <= uniform * total;
  return state;
}

// By source and column: the entry of each message that the states chosen so far pick out.
using Chosen = std::vector<std::vector<Word>>;

void decode_tile(Sweep& sweep, const Tile& tile, Index draw, Chosen& chosen) {
  const Plan& plan = sweep.plan;
  const Request& request = sweep.request;
  const Step& step = tile.step;
  const Index states = step.states, pitch = tile.pitch;
  const Word* given = step.target < 0 ? nullptr : chosen[step.target].data() + step.column + tile.first;

  double* scores = sweep.table.reserve(states * pitch);
  clear(scores, states * pitch);
  for (const Inflow& inflow : sweep.inflows(tile)) {
    const Source& source = plan.sources[inflow.source];
    const Layout& layout = plan.layouts[inflow.layout];
    const Index stride = Index{layout.state_stride} * source.entry_stride;
    with_size(states, [&](auto size) {
      columns_of(plan, inflow, tile).for_each([&](Index i, Index column) {
        const double* values = sweep.values[inflow.source] + column * source.column_stride +
                               layout.at(given ? given[i] : 0) * source.entry_stride;
        for (Index x = 0; x < size; ++x) scores[x * pitch + i] += values[x * stride];
      });
    });
  }

  const Word* places = request.places + step.first_node + tile.first;
  Word picked[kMaxTile];
  if (request.query == Query::kMode) {
    for (Index i = 0; i < tile.count; ++i) picked[i] = most_probable(scores + i, states, pitch);
  } else {
    const std::uint64_t seed = std::uint64_t{request.seeds[2 * draw]} << 32 | request.seeds[2 * draw + 1];
    double *weights = sweep.weights.reserve(states * pitch), *peaks = sweep.nodes.reserve(2 * padded(pitch));
    exponentiate(scores, states, pitch, weights, peaks, peaks + padded(pitch));
    for (Index i = 0; i < tile.count; ++i)
      picked[i] = drawn(weights + i, states, pitch, uniform(seed, places[i]));
  }
  for (Index i = 0; i < tile.count; ++i) request.states[draw * plan.nodes + places[i]] = picked[i];

  for (const Inflow& inflow : sweep.inflows(tile)) {
    if (inflow.source < plan.groups) continue;
    const Layout& layout = plan.layouts[inflow.layout];
    columns_of(plan, inflow, tile).for_each([&](Index i, Index column) {
      chosen[inflow.source][column] =
          static_cast<Word>(layout.at(given ? given[i] : 0) + picked[i] * layout.state_stride);
    });
  }
}

}  // namespace

void decode(Sweep& sweep, const Part& part) {
  const Plan& plan = sweep.plan;
  Chosen chosen(plan.sources.size);
  for (Index i = plan.groups; i < plan.sources.size; ++i) chosen[i].resize(plan.sources[i].width);
  const Span<Step> steps = plan.steps_of(part);
  for (Index draw = 0; draw < sweep.request.draws; ++draw) {
    for (Index i = steps.size - 1; i >= 0; --i) {
      for_each_tile(steps[i], steps[i].is_chain ? 1 : steps[i].tile, false, true,
                    [&](const Tile& tile) { decode_tile(sweep, tile, draw, chosen); });
    }
  }
}

}  // namespace sumout
