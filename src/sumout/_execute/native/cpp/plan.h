// The plan as `encode.py` writes it. `plan.py` says what its parts mean.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace sumout {

using Index = std::ptrdiff_t;
using Word = std::int32_t;

template <class T>
struct Span {
  const T* data = nullptr;
  Index size = 0;

  const T* begin() const { return data; }
  const T* end() const { return data + size; }
  const T& operator[](Index i) const { return data[i]; }
};

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// The most nodes that a kernel takes at once.
constexpr Index kMaxTile = 256;

// Who reads each column of a source.
enum Readers : Word { kOneNode, kOnePart, kManyParts };

// A factor group's table, or all of a part's messages of one size.
struct Source {
  Word entries, width, entry_stride, column_stride, readers;

  Index size() const { return Index{entries} * width; }
};

// Columns of one source that join a step's tables.
struct Inflow {
  Word source, layout;
  // If `listed` is negative, node i of the step reads the column `column + stride * i`.
  Word column, stride;
  // Otherwise `indices` has, from `first`, that many nodes in order and then the column that each reads.
  Word listed, first;
};

// Nodes with tables of `states` x `entries`, whose messages go to consecutive columns of `target`.
struct Step {
  Word first_node, nodes, states, entries;
  Word tile,
      dense_tile;  // The nodes that a kernel takes at once, and that it takes if it lays out whole tables.
  Word target, column;  // The target of roots is -1.
  Word first_inflow, inflows;
  // If set, the first inflow is the message of the node before.
  Word is_chain;
  // Unless `matrix` is -1, the last `shared` inflows are the same for all nodes, and form a `Matrix`.
  Word matrix, shared;
  Word rows, row_layout;  // The layout gives the matrix's row for each table entry.
  // Unless `terms` is -1, the last inflow has a pattern, and a node has this many inputs and classes.
  Word terms, operands;

  Index size() const { return Index{states} * entries; }
};

// The three indices of a term.
enum Role { kInput, kClass, kOutput };
constexpr Index kPiece = 8;

// `count` terms, from an inner table of `states` x `columns` and `values` classes to a message's `entries`.
struct Terms {
  Word states, columns, entries, has_prefixes, has_suffixes, is_partial, values, first_piece, count;

  Index inputs() const { return Index{states} * columns * (1 + (has_prefixes != 0) + (has_suffixes != 0)); }
  // The step as it would be if its tables were the inner ones.
  Step inner(Step step) const {
    step.entries = columns;
    return step;
  }
};

struct Part {
  Word first_step, steps;
};

// Table entry `i * inner.size + j` reads the source's entry `outer[i] + inner[j]`.
struct Layout {
  enum Pattern { kConstant, kContiguous, kScattered };

  Span<Word> outer, inner;
  Pattern pattern;  // of `inner`
  bool is_identity;
  Word states, state_stride;
  Word reach;  // The source's entries.

  Index at(Index entry) const {
    if (entry < inner.size) return inner[entry];
    return outer[entry / inner.size] + inner[entry % inner.size];
  }
};

// Eight terms. By role: the first index, or for scattered ones where their list starts.
struct Piece {
  Word at[3], ways;

  Word way(Role role) const { return ways >> 2 * role & 3; }
  Index index(Role role, Index term, const Word* lists) const {
    if (way(role) == Layout::kConstant) return at[role];
    return way(role) == Layout::kContiguous ? at[role] + term : lists[at[role] + term];
  }
};

// A view of the encoded words. Making one checks that no sweep can leave its arrays.
struct Plan {
  explicit Plan(Span<Word> words);
  Plan(const Plan&) = delete;

  Span<Step> steps_of(const Part& part) const { return {steps.data + part.first_step, part.steps}; }
  Span<Inflow> inflows_of(const Step& step) const { return {inflows.data + step.first_inflow, step.inflows}; }

  Index groups = 0, nodes = 0, matrices = 0, tape = 0, work = 0;
  Span<Source> sources;  // The groups come first.
  Span<Part> parts;
  Span<Step> steps;
  Span<Inflow> inflows;
  Span<Word> indices;
  Span<Word> copies;  // By node, or empty.
  Span<Terms> terms;
  Span<Piece> pieces;
  Span<Word> lists;
  std::vector<Layout> layouts;

 private:
  void expand_layouts(Span<Word> rows, Index axes);
  void check(const Terms& own) const;
  void check(const Step& step) const;
  void check_terms(const Step& step) const;
  void check_layout(const Step& step, const Layout& layout, Index reach) const;
  void check_columns(const Step& step, const Inflow& inflow) const;

  std::vector<Word> offsets_;
};

}  // namespace sumout
