// The mode and draws: from the roots down, each node's state given those of its message's variables.
#include <numeric>

#include "scaling.h"
#include "terms.h"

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

// A list of terms by output: the states that each term covers, its class, and its column of the inner table.
class Rows {
 public:
  Rows(const Plan& plan, const Step& step) : starts_(Index{step.entries} + 2) {
    const Terms& terms = plan.terms[step.terms];
    for_each_listed(plan, terms, [&](Index, Index, Index output) { ++starts_[output + 2]; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    runs_.resize(terms.count);
    for_each_listed(plan, terms, [&](Index input, Index value, Index output) {
      const Index row = input / terms.columns, copy = row / step.states, state = row % step.states;
      const bool is_prefix = copy == 1 && terms.has_prefixes, is_suffix = copy > 0 && !is_prefix;
      runs_[starts_[output + 1]++] = {Word(is_prefix ? 0 : state), Word(is_suffix ? step.states : state + 1),
                                      Word(value), Word(input % terms.columns)};
    });
  }

  struct Run {
    Word start, stop, value, column;
  };

  Span<Run> of(Index output) const {
    return {runs_.data() + starts_[output], starts_[output + 1] - starts_[output]};
  }

 private:
  std::vector<Word> starts_;
  std::vector<Run> runs_;
};

// `rows` is null unless the step has terms.
void decode_tile(Sweep& sweep, const Tile& tile, const Rows* rows, Index draw, Chosen& chosen) {
  const Plan& plan = sweep.plan;
  const Request& request = sweep.request;
  const Step& step = tile.step;
  const Index states = step.states, pitch = tile.pitch;
  const Word* outputs = step.target < 0 ? nullptr : chosen[step.target].data() + step.column + tile.first;
  const Span<Inflow> inflows{sweep.inflows(tile).data, step.inflows - (rows != nullptr)};

  double* scores = sweep.table.reserve(states * pitch);
  clear(scores, states * pitch);
  Word columns[kMaxTile];
  const Word* given = rows ? columns : outputs;
  if (rows) {
    const Inflow& patterned = *inflows.end();
    const Source& source = plan.sources[patterned.source];
    std::fill_n(scores, states * pitch, -kInfinity);
    std::fill_n(columns, tile.count, 0);
    columns_of(plan, patterned, tile).for_each([&](Index i, Index column) {
      const double* values = sweep.values[patterned.source] + column * source.column_stride;
      for (const Rows::Run& run : rows->of(outputs[i])) {
        columns[i] = run.column;
        for (Index x = run.start; x < run.stop; ++x) {
          scores[x * pitch + i] = values[Index{run.value} * source.entry_stride];
        }
      }
    });
  }
  for (const Inflow& inflow : inflows) {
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

  if (rows && inflows.end()->source >= plan.groups) {
    columns_of(plan, *inflows.end(), tile).for_each([&](Index i, Index column) {
      for (const Rows::Run& run : rows->of(outputs[i])) {
        if (run.start <= picked[i] && picked[i] < run.stop) chosen[inflows.end()->source][column] = run.value;
      }
    });
  }
  for (const Inflow& inflow : inflows) {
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
  std::vector<std::unique_ptr<Rows>> rows(plan.terms.size);
  for (const Step& step : steps) {
    if (step.terms >= 0 && !rows[step.terms]) rows[step.terms] = std::make_unique<Rows>(plan, step);
  }
  for (Index draw = 0; draw < sweep.request.draws; ++draw) {
    for (Index i = steps.size - 1; i >= 0; --i) {
      const Rows* own = steps[i].terms < 0 ? nullptr : rows[steps[i].terms].get();
      for_each_tile(steps[i], steps[i].is_chain ? 1 : steps[i].tile, false, true,
                    [&](const Tile& tile) { decode_tile(sweep, tile, own, draw, chosen); });
    }
  }
}

}  // namespace sumout
