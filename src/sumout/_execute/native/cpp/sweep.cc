#include "sweep.h"

#include "matrix.h"

namespace sumout {
namespace {

// What the forward sweep did with a tile. `kept` is null if the tape had no room for it.
struct Record {
  Tile tile;
  const Kernel* kernel;
  double* kept;
};

// The records of a forward sweep, and as much of what they keep as fits.
class Tape {
 public:
  Tape(bool is_on, Index capacity) : is_on_(is_on), capacity_(is_on ? capacity : 0) {
    if (is_on) records_.reserve(64), memory_.reserve(capacity_);
  }

  bool run(Sweep& sweep, const Kernel& kernel, const Tile& tile) {
    const Index size = padded(kernel.kept_size(tile));
    double* kept = used_ + size <= capacity_ ? memory_.data() + used_ : nullptr;
    if (!kernel.forward(sweep, tile, kept ? kept : scratch_.reserve(size), false)) return false;
    if (is_on_) records_.push_back({tile, &kernel, kept});
    if (kept) used_ += size;
    return true;
  }

  void run_backward(Sweep& sweep) {
    for (auto record = records_.rbegin(); record != records_.rend(); ++record) {
      auto [tile, kernel, kept] = *record;
      if (!kept) kernel->forward(sweep, tile, kept = scratch_.reserve(kernel->kept_size(tile)), true);
      kernel->backward(sweep, tile, kept);
    }
  }

 private:
  bool is_on_;
  Index capacity_, used_ = 0;
  Buffer memory_, scratch_;
  std::vector<Record> records_;
};

// Tables this small are cheaper as a tile in log space than one node at a time.
constexpr Index kMaxSmallTable = 36;

// Gives a tile to the fastest kernel that is exact for it.
void run_fastest(Sweep& sweep, Tape& tape, const Tile& tile) {
  const Step& step = tile.step;
  if (step.matrix < 0) {
    if (!step.is_chain || tile.pitch == 1) {
      tape.run(sweep, kDense, tile);
    } else if (!tape.run(sweep, kNarrowChain, tile)) {
      for (Index i = 0; i < tile.count; ++i) tape.run(sweep, kDense, tile.node(i));
    }
    return;
  }
  const bool is_narrow = step.entries > 1 && step.entries <= kMaxConstantSize;
  if (tape.run(sweep, !step.is_chain ? kShared : is_narrow ? kNarrowChain : kWideChain, tile)) return;
  if (!step.is_chain && step.size() <= kMaxSmallTable) {
    tape.run(sweep, kDense, tile);
  } else {
    tape.run(sweep, kRescue, {step, tile.first, tile.count, padded(tile.count)});
  }
}

// With `only`, every tile goes to that kernel, or to its like for terms.
void run_forward(Sweep& sweep, const Part& part, Tape& tape, const Kernel* only) {
  sweep.total = 0;
  for (const Step& step : sweep.plan.steps_of(part)) {
    if (step.is_chain) {  // Its first node has no node before it, and reads a column of zeros.
      double* zeros = sweep.message.reserve(step.entries);
      clear(zeros, step.entries);
      write(sweep, sweep.plan.inflows_of(step)[0], {step, 0, 1, 1}, zeros, sweep.messages[step.target]);
    }
    if (step.terms >= 0) {
      for_each_tile(step, step.is_chain ? 1 : step.tile, false, false, [&](const Tile& tile) {
        tape.run(sweep, only == &kMaximum ? kSparseMaximum : kSparse, tile);
      });
      continue;
    }
    const Index length = only ? step.dense_tile : step.tile;
    // A stretch of one node would hold its large table once in each lane of a vector.
    const bool by_stretch =
        only ? only == &kMaximum && step.size() <= kMaxSmallTable : step.matrix >= 0 || step.tile > 1;
    for_each_tile(step, step.is_chain && !by_stretch ? 1 : length, step.is_chain && by_stretch, false,
                  [&](const Tile& tile) {
                    only ? void(tape.run(sweep, *only, tile)) : run_fastest(sweep, tape, tile);
                  });
  }
}

}  // namespace

Sweep::Sweep(const Plan& plan, const Request& request)
    : plan(plan),
      request(request),
      values(plan.sources.size),
      messages(plan.sources.size),
      results(plan.sources.size),
      matrices(plan.matrices),
      value_windows(plan.groups),
      result_windows(plan.groups),
      storage_(2 * (plan.sources.size - plan.groups)) {
  std::copy(request.tables.begin(), request.tables.end(), values.begin());
  std::copy(request.results.begin(), request.results.end(), results.begin());
  for (Index i = plan.groups; i < plan.sources.size; ++i) {
    Buffer* own = &storage_[2 * (i - plan.groups)];
    values[i] = results[i] = messages[i] = own[0].reserve(plan.sources[i].size());
    if (request.query == Query::kAdjoints) results[i] = own[1].reserve(plan.sources[i].size());
  }
}

Sweep::~Sweep() = default;

double run_part(const Plan& plan, const Part& part, const Request& request) {
  const Query query = request.query;
  const bool is_maximum = query == Query::kMaximum || query == Query::kMode;
  const bool wants_marginals = query == Query::kFactorMarginals || query == Query::kMarginals;
  Sweep sweep(plan, request);
  Tape tape(wants_marginals, plan.tape);
  run_forward(sweep, part, tape, is_maximum ? &kMaximum : nullptr);
  if (sweep.needs_log_space) {
    Tape unused(false, 0);
    run_forward(sweep, part, unused, &kDense);
  }
  if (wants_marginals && !sweep.needs_log_space && finite_or_zero(sweep.total) == sweep.total) {
    tape.run_backward(sweep);
    for (const std::unique_ptr<Matrix>& matrix : sweep.matrices) {
      if (matrix && query == Query::kFactorMarginals) matrix->distribute(sweep);
    }
  } else if (query == Query::kAdjoints) {
    const Span<Step> steps = plan.steps_of(part);
    for (Index i = steps.size - 1; i >= 0; --i) {
      for_each_tile(steps[i], steps[i].is_chain && steps[i].terms >= 0 ? 1 : steps[i].dense_tile, false, true,
                    [&](const Tile& tile) { pass_adjoints(sweep, tile); });
    }
  } else if (query == Query::kMode || query == Query::kSample) {
    decode(sweep, part);
  }
  for (Index i = 0; i < plan.groups; ++i) sweep.result_windows[i].flush(plan.sources[i], sweep.results[i]);
  return sweep.total;
}

}  // namespace sumout
