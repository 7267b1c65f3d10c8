// What the handler, which is compiled once, asks of the kernels, which are compiled for each instruction set.
#pragma once

#include <cstdint>
#include <vector>

#include "plan.h"

namespace sumout {

// In the order of `Query` in `primitive.py`.
enum class Query : Word { kTotal, kMaximum, kFactorMarginals, kAdjoints, kMarginals, kMode, kSample };

struct Request {
  Query query;
  std::vector<const double*> tables;
  // By group, or null where none is wanted. Those that several nodes read are added to.
  std::vector<double*> results;
  // By node, where its marginals start in `marginals`, or where its state goes in each row of `states`.
  const Word* places = nullptr;
  double* marginals = nullptr;
  Word* states = nullptr;
  const std::uint32_t* seeds = nullptr;  // Two for each draw.
  Index draws = 1;
};

// Answers for one part, and gives its share of the total.
double run_part(const Plan& plan, const Part& part, const Request& request);

}  // namespace sumout
