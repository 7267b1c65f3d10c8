// The FFI target. It checks the buffers, and divides a batch and a plan's parts among threads.
//
// Every buffer but the plan and `targets` starts with the batch axes that the total has; an input may have
// size 1 on any of them. All arithmetic is in double precision.
#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include "buffer.h"
#include "query.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace sumout {
namespace {

namespace ffi = xla::ffi;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// An array for each element of the batch.
class Batched {
 public:
  Batched(const ffi::AnyBuffer& buffer, const ffi::AnyBuffer& total, ffi::DataType type, bool is_result)
      : data_(static_cast<char*>(buffer.untyped_data())),
        shape_(buffer.dimensions()),
        batch_(total.dimensions()),
        type_(type) {
    require(buffer.element_type() == type && shape_.size() >= batch_.size(), "a buffer has the wrong type");
    for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
      if (axis >= batch_.size()) {
        size_ *= shape_[axis];
      } else {
        require(shape_[axis] == batch_[axis] || (shape_[axis] == 1 && !is_result), "batch axes do not match");
      }
    }
  }

  Index size() const { return size_; }
  bool is_double() const { return type_ == ffi::F64; }

  template <class T>
  T* at(Index element) const {
    Index offset = 0, stride = size_;
    for (std::size_t axis = batch_.size(); axis-- > 0; element /= batch_[axis]) {
      if (shape_[axis] > 1) offset += element % batch_[axis] * stride;
      stride *= shape_[axis];
    }
    return reinterpret_cast<T*>(data_) + offset;
  }

  // The element itself, or room for it in `wide` if it is in single precision.
  double* as_double(Index element, Buffer& wide) const {
    return is_double() ? at<double>(element) : wide.reserve(size_);
  }

 private:
  char* data_;
  ffi::Span<const std::int64_t> shape_, batch_;
  ffi::DataType type_;
  Index size_ = 1;
};

struct Call {
  const Plan& plan;
  Query query;
  // The groups whose results are wanted, or each node's place in the one result.
  Span<Word> targets;
  Batched total, seeds;
  std::vector<Batched> tables, results;

  bool gives_tables() const { return query == Query::kFactorMarginals || query == Query::kAdjoints; }
  bool gives_states() const { return query == Query::kMode || query == Query::kSample; }
  Index draws() const { return query == Query::kSample ? seeds.size() / 2 : 1; }
};

void check(const Call& call) {
  const Plan& plan = call.plan;
  const auto results = static_cast<Index>(call.results.size());
  require(call.query >= Query::kTotal && call.query <= Query::kSample, "the query is unknown");
  require(static_cast<Index>(call.tables.size()) == plan.groups, "the plan has another number of tables");
  for (Index i = 0; i < plan.groups; ++i) {
    require(call.tables[i].size() == plan.sources[i].size(), "a table does not have the plan's size");
  }
  if (call.gives_tables()) {
    require(results == call.targets.size, "there is not one result for each wanted table");
    for (Index i = 0; i < results; ++i) {
      const Word group = call.targets[i];
      require(group >= (i ? call.targets[i - 1] + 1 : 0) && group < plan.groups &&
                  call.results[i].size() == call.tables[group].size(),
              "a result does not match its table");
    }
  } else if (call.query == Query::kMarginals || call.gives_states()) {
    require(results == 1 && call.targets.size == plan.nodes, "there is not one place for each node");
    require(!call.gives_states() || call.results[0].size() == call.draws() * plan.nodes, "states do not fit");
    for (const Step& step : plan.steps) {
      const Index last = call.gives_states() ? plan.nodes - 1 : call.results[0].size() - step.states;
      const Word* places = call.targets.data + step.first_node;
      require(std::all_of(places, places + step.nodes, [&](Word at) { return at >= 0 && at <= last; }),
              "a node's place is outside the result");
    }
  } else {
    require(results == 0, "the query has no such results");
  }
}

double log_add_exp(double a, double b) {
  return a == b ? a + std::log(2.0) : std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

// Runs the parts. Each adds to a copy of the results that others add to, and the copies are then added in
// order, so that the answer does not depend on the threads.
double run_parts(const Plan& plan, const Request& request, ffi::ThreadPool& pool) {
  const bool in_logs = request.query == Query::kAdjoints;
  const double nothing = in_logs ? -kInfinity : 0;
  for (Index i = 0; i < plan.groups; ++i) {
    if (request.results[i] && plan.sources[i].readers != kOneNode) {
      std::fill_n(request.results[i], plan.sources[i].size(), nothing);
    }
  }
  if (plan.parts.size == 1) return run_part(plan, plan.parts[0], request);

  std::vector<double> totals(plan.parts.size);
  std::vector<Buffer> copies(plan.parts.size * plan.groups);
  const double work = static_cast<double>(plan.work) + 8.0 * plan.nodes * request.draws;
  for_each_job(pool, plan.parts.size, work, [&](Index part) {
    Request own = request;
    for (Index i = 0; i < plan.groups; ++i) {
      if (own.results[i] && plan.sources[i].readers == kManyParts) {
        own.results[i] = copies[part * plan.groups + i].reserve(plan.sources[i].size());
        std::fill_n(own.results[i], plan.sources[i].size(), nothing);
      }
    }
    totals[part] = run_part(plan, plan.parts[part], own);
  });
  double total = 0;
  for (Index part = 0; part < plan.parts.size; ++part) {
    total += totals[part];
    for (Index i = 0; i < plan.groups; ++i) {
      const double* copy = copies[part * plan.groups + i].data();
      double* result = request.results[i];
      for (Index j = 0; copy && j < plan.sources[i].size(); ++j) {
        result[j] = in_logs ? log_add_exp(result[j], copy[j]) : result[j] + copy[j];
      }
    }
  }
  return total;
}

void answer(const Call& call, Index element, ffi::ThreadPool& pool) {
  const Index groups = call.plan.groups;
  const std::size_t float_results = call.gives_states() ? 0 : call.results.size();
  std::vector<Buffer> wide(groups + float_results);
  Request request{call.query, std::vector<const double*>(groups), std::vector<double*>(groups)};
  for (Index i = 0; i < groups; ++i) {
    const Batched& table = call.tables[i];
    double* values = table.as_double(element, wide[i]);
    if (!table.is_double()) std::copy_n(table.at<float>(element), table.size(), values);
    request.tables[i] = values;
  }
  for (std::size_t i = 0; i < float_results; ++i) {
    double*& result = call.gives_tables() ? request.results[call.targets[i]] : request.marginals;
    result = call.results[i].as_double(element, wide[groups + i]);
    advise_huge_pages(result, sizeof(double) * call.results[i].size());
  }
  request.places = call.targets.data;
  if (call.gives_states()) {
    request.states = call.results[0].at<Word>(element);
    request.seeds = call.seeds.at<std::uint32_t>(element);
    request.draws = call.draws();
  }

  const double total = run_parts(call.plan, request, pool);

  for (std::size_t i = 0; i < float_results; ++i) {
    const Batched& result = call.results[i];
    double* values = call.gives_tables() ? request.results[call.targets[i]] : request.marginals;
    if (!std::isfinite(total) && call.query != Query::kAdjoints) {
      // There is no posterior. An impossible model's derivative is zero by convention.
      const bool is_zero = total < 0 && call.query == Query::kFactorMarginals;
      std::fill_n(values, result.size(), is_zero ? 0 : std::numeric_limits<double>::quiet_NaN());
    }
    if (!result.is_double()) std::copy_n(values, result.size(), result.at<float>(element));
  }
  if (call.total.is_double()) {
    *call.total.at<double>(element) = total;
  } else {
    *call.total.at<float>(element) = static_cast<float>(total);
  }
}

template <ffi::DataType kType>
Span<Word> words_of(const ffi::Buffer<kType>& buffer) {
  return {buffer.typed_data(), static_cast<Index>(buffer.element_count())};
}

ffi::Error sweep(ffi::ThreadPool pool, Word query, ffi::Buffer<ffi::S32> words, ffi::Buffer<ffi::S32> targets,
                 ffi::AnyBuffer seeds, ffi::RemainingArgs tables, ffi::Result<ffi::AnyBuffer> total,
                 ffi::RemainingRets results) {
  try {
    const Plan plan(words_of(words));
    const ffi::DataType type = total->element_type();
    require(type == ffi::F32 || type == ffi::F64, "tables must be float32 or float64");
    Call call{plan,
              Query{query},
              words_of(targets),
              {*total, *total, type, true},
              {seeds, *total, ffi::U32, false},
              {},
              {}};
    call.tables.reserve(tables.size());
    call.results.reserve(results.size());
    for (std::size_t i = 0; i < tables.size(); ++i) {
      call.tables.emplace_back(*tables.get<ffi::AnyBuffer>(i), *total, type, false);
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      call.results.emplace_back(**results.get<ffi::AnyBuffer>(i), *total,
                                call.gives_states() ? ffi::S32 : type, true);
    }
    check(call);
    const auto count = static_cast<Index>(total->element_count());
    for_each_job(pool, count, static_cast<double>(plan.work) * count,
                 [&](Index element) { answer(call, element, pool); });
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("sumout's native executor refused a call: ") +
                                       error.what());
  } catch (const std::exception&) {  // std::bad_alloc, or std::length_error from a vector.
    return ffi::Error(
        ffi::ErrorCode::kResourceExhausted,
        "sumout's native executor could not allocate its working memory. `explain` says how much "
        "the model needs; a `memory_budget` that fits the machine refuses it sooner.");
  }
}

XLA_FFI_DEFINE_HANDLER(kHandler, sweep,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<Word>("query")
                           .Arg<ffi::Buffer<ffi::S32>>()
                           .Arg<ffi::Buffer<ffi::S32>>()
                           .Arg<ffi::AnyBuffer>()
                           .RemainingArgs()
                           .Ret<ffi::AnyBuffer>()
                           .RemainingRets());

}  // namespace
}  // namespace sumout

#pragma GCC visibility push(default)

extern "C" XLA_FFI_Error* sumout_sweep(XLA_FFI_CallFrame* frame) { return sumout::kHandler(frame); }

// How many of the instruction sets in `library.py`, from the first, this processor has.
extern "C" int sumout_instruction_sets() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    return avx512 ? 3 : 2;
  }
#endif
  return 1;
}

#pragma GCC visibility pop
