// Loops over a list of terms, a vector at a time. `terms.py` says what the terms mean.
//
// A visitor gets a place, through which it reads and updates the arrays of inputs, classes and outputs. For a
// node alone the vector holds several terms, and otherwise one term of several nodes.
#pragma once

#include "sweep.h"

namespace sumout {

// Up to `count` terms of a piece, from its term `first`.
struct AlongTerms {
  template <Role kRole>
  [[gnu::always_inline]] Vec get(const double* values) const {
    const Index at = piece.at[kRole];
    if (piece.way(kRole) == Layout::kContiguous) return load(values + at + first);
    if (piece.way(kRole) == Layout::kConstant) return splat(values[at]);
    Vec result;
    unrolled<kWidth>([&](Index i) { result[i] = values[lists[at + first + i]]; });
    return result;
  }

  template <Role kRole, class Combine>
  [[gnu::always_inline]] void put(double* values, Vec x, Combine combine) const {
    const Index at = piece.at[kRole];
    if (piece.way(kRole) == Layout::kContiguous) {
      store(values + at + first, combine(load(values + at + first), x));
    } else if (piece.way(kRole) == Layout::kConstant) {
      values[at] = combine(values[at], fold(x, combine));
    } else {
      for (Index i = 0; i < std::min(kWidth, count); ++i) {
        double& value = values[lists[at + first + i]];
        value = combine(value, double{x[i]});
      }
    }
  }

  Piece piece;
  const Word* lists;
  Index first, count;
};

struct AcrossNodes {
  template <Role kRole>
  [[gnu::always_inline]] Vec get(const double* values) const {
    return load(values + at[kRole]);
  }

  template <Role kRole, class Combine>
  [[gnu::always_inline]] void put(double* values, Vec x, Combine combine) const {
    store(values + at[kRole], combine(load(values + at[kRole]), x));
  }

  Index at[3];
};

// Calls `visit(input, class, output)`.
template <class Visit>
void for_each_listed(const Plan& plan, const Terms& terms, Visit visit) {
  for (Index i = 0; i < terms.count; ++i) {
    const Piece& piece = plan.pieces[terms.first_piece + i / kPiece];
    const auto at = [&](Role role) { return piece.index(role, i % kPiece, plan.lists.data); };
    visit(at(kInput), at(kClass), at(kOutput));
  }
}

template <class Visit>
[[gnu::flatten]] void for_each_vector(const Plan& plan, const Tile& tile, Visit visit) {
  const Terms terms = plan.terms[tile.step.terms];
  if (const Index pitch = tile.pitch; pitch > 1) {
    return for_each_listed(plan, terms, [=](Index input, Index value, Index output) {
      for (Index i = 0; i < pitch; i += kWidth) {
        visit(AcrossNodes{{input * pitch + i, value * pitch + i, output * pitch + i}});
      }
    });
  }
  const Piece* pieces = plan.pieces.data + terms.first_piece;
  for (Index i = 0; i < terms.count; i += kWidth) {
    visit(AlongTerms{pieces[i / kPiece], plan.lists.data, i % kPiece, terms.count - i});
  }
}

// The inner tables of a tile with terms, as a tile of their own, and the inflows that they are made of.
struct Inner {
  Inner(const Sweep& sweep, const Tile& outer)
      : terms(sweep.plan.terms[outer.step.terms]),
        step(terms.inner(outer.step)),
        tile{step, outer.first, outer.count, outer.pitch},
        inflows{sweep.inflows(outer).data, outer.step.inflows - 1},
        patterned(*inflows.end()),
        size(tile.table_size()),
        prefixes(terms.has_prefixes ? size : 0),
        suffixes(terms.has_suffixes ? size + prefixes : 0),
        inputs(terms.inputs() * tile.pitch),
        values(terms.values * tile.pitch) {}
  Inner(const Inner&) = delete;

  const Terms& terms;
  const Step step;
  const Tile tile;
  const Span<Inflow> inflows;
  const Inflow& patterned;
  // These count values: in the inner tables; before their running sums, or 0; in all inputs; in all classes.
  const Index size, prefixes, suffixes, inputs, values;
};

// sparse.cc

// The logs of the inner tables, of (states, columns, pitch), and of the classes, of (classes, pitch).
void read_operands(Sweep& sweep, const Inner& inner, double* table, double* values);
// The logs of the running sums down each column of inner tables, or up it. `to` may not be `from`.
void accumulate_logs(Sweep& sweep, const Inner& inner, const double* from, double* to, bool is_upward);
// Fills in the running sums after the inner tables' logs.
void extend_logs(Sweep& sweep, const Inner& inner, double* inputs);

// For each of `count` values of one role, the sum over its terms of the product of the other two, which are
// given as logs. That is `exp(peaks) * sums`.
template <Role kTo, Role kFirst, Role kSecond>
void contract_logs(const Plan& plan, const Tile& tile, const double* first, const double* second, Index count,
                   double* peaks, double* sums) {
  const auto term = [=](auto at) {
    return at.template get<kFirst>(first) + at.template get<kSecond>(second);
  };
  for (Index i = 0; i < count; i += kWidth) store(peaks + i, splat(-kInfinity)), store(sums + i, Vec{});
  for_each_vector(plan, tile, [=](auto at) { at.template put<kTo>(peaks, term(at), kLarger); });
  for (Index i = 0; i < count; i += kWidth) store(peaks + i, finite_or_zero(load(peaks + i)));
  for_each_vector(plan, tile, [=](auto at) {
    at.template put<kTo>(sums, exp(term(at) - at.template get<kTo>(peaks)), kAdd);
  });
}

}  // namespace sumout
