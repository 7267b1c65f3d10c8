#include "plan.h"

#include <algorithm>
#include <limits>

namespace sumout {
namespace {

constexpr Word kVersion = 4;
constexpr Index kMaxWord = std::numeric_limits<Word>::max();
// A layout's inner offsets cover whole trailing axes, up to this many entries.
constexpr Index kInnerEntries = 256;

struct Header {
  Word version, groups, nodes, matrices, tape, axes;
};

bool within(Index first, Index count, Index size) {
  return first >= 0 && count >= 0 && first + count <= size;
}

// Takes a section, which is its length in words and then its records, off the front.
template <class Record>
Span<Record> section(Span<Word>& words) {
  constexpr Index kFields = sizeof(Record) / sizeof(Word);
  require(words.size > 0 && within(1, words[0], words.size) && words[0] % kFields == 0,
          "a section of the plan is cut short");
  const Span<Record> records{reinterpret_cast<const Record*>(words.data + 1), words[0] / kFields};
  words = {words.data + 1 + words[0], words.size - 1 - words[0]};
  return records;
}

// Appends the offsets of all the states of some axes, in row-major order.
Index append_offsets(const Word* sizes, const Word* strides, Index axes, std::vector<Word>& offsets) {
  const std::size_t start = offsets.size();
  offsets.push_back(0);
  for (Index axis = axes - 1; axis >= 0; --axis) {
    const std::size_t count = offsets.size() - start;
    offsets.resize(start + count * sizes[axis]);
    Word* block = offsets.data() + start;
    for (Word state = 1; state < sizes[axis]; ++state) {
      for (std::size_t i = 0; i < count; ++i) block[state * count + i] = block[i] + state * strides[axis];
    }
  }
  return static_cast<Index>(offsets.size() - start);
}

Layout::Pattern pattern_of(Span<Word> offsets) {
  bool constant = true, contiguous = true;
  for (Index i = 0; i < offsets.size; ++i) constant &= offsets[i] == 0, contiguous &= offsets[i] == i;
  return constant ? Layout::kConstant : contiguous ? Layout::kContiguous : Layout::kScattered;
}

}  // namespace

Plan::Plan(Span<Word> words) {
  const Span<Header> header = section<Header>(words);
  require(header.size == 1 && header[0].version == kVersion,
          "the plan is for another build: reinstall sumout");
  groups = header[0].groups, nodes = header[0].nodes, matrices = header[0].matrices, tape = header[0].tape;
  sources = section<Source>(words);
  const Span<Word> layout_rows = section<Word>(words);
  parts = section<Part>(words);
  steps = section<Step>(words);
  inflows = section<Inflow>(words);
  indices = section<Word>(words);
  copies = section<Word>(words);
  terms = section<Terms>(words);
  pieces = section<Piece>(words);
  lists = section<Word>(words);
  require(within(0, groups, sources.size) && within(0, matrices, steps.size) && nodes >= 0 && tape >= 0 &&
              (copies.size == 0 || copies.size == nodes),
          "the plan's header does not match its sections");
  for (const Source& source : sources) {
    const bool by_entry = source.entry_stride == source.width && source.column_stride == 1;
    const bool by_column = source.entry_stride == 1 && source.column_stride == source.entries;
    const bool is_group = &source < sources.data + groups;
    require(source.entries > 0 && source.width >= 0 && (by_entry || (by_column && !is_group)) &&
                source.size() < Index{1} << 56,
            "a source has a bad shape");
  }
  expand_layouts(layout_rows, header[0].axes);
  for (const Part& part : parts)
    require(within(part.first_step, part.steps, steps.size), "a part has no steps");
  for (const Terms& own : terms) check(own);
  for (const Step& step : steps) {
    check(step);
    const Index each = step.terms < 0 ? step.size() : std::max(step.operands, terms[step.terms].count);
    work = std::min(work + each * step.nodes, Index{1} << 61);
  }
}

// Each row has the table's sizes, and then the source's stride along each of its axes.
void Plan::expand_layouts(Span<Word> rows, Index axes) {
  require(axes > 0 && rows.size % (2 * axes) == 0, "the layouts are cut short");
  layouts.reserve(rows.size / (2 * axes));
  offsets_.reserve(8 * rows.size);
  for (const Word* sizes = rows.begin(); sizes != rows.end(); sizes += 2 * axes) {
    const Word* strides = sizes + axes;
    Index size = 1, reach = 1;
    bool is_identity = true;
    for (Index axis = axes - 1; axis >= 0; --axis) {
      require(sizes[axis] > 0 && strides[axis] >= 0, "a layout has a bad axis");
      is_identity &= sizes[axis] == 1 || strides[axis] == size;
      size *= sizes[axis], reach += Index{sizes[axis] - 1} * strides[axis];
      require(size <= kMaxWord && reach <= kMaxWord, "a layout is too large");
    }
    Index split = axes, inner = 1;
    while (split > 1 && (inner == 1 || inner * sizes[split - 1] <= kInnerEntries)) inner *= sizes[--split];
    Layout layout{{}, {}, Layout::kScattered, is_identity, sizes[0], strides[0], static_cast<Word>(reach)};
    layout.outer.size = append_offsets(sizes, strides, split, offsets_);
    layout.inner.size = append_offsets(sizes + split, strides + split, axes - split, offsets_);
    layouts.push_back(layout);
  }
  const Word* next = offsets_.data();
  for (Layout& layout : layouts) {
    layout.outer.data = next;
    layout.inner.data = layout.outer.end();
    layout.pattern = pattern_of(layout.inner);
    next = layout.inner.end();
  }
}

void Plan::check(const Terms& own) const {
  const Index count = (own.count + kPiece - 1) / kPiece;
  require(own.count > 0 && own.states > 0 && own.columns > 0 && Index{own.states} * own.columns <= kMaxWord &&
              within(own.first_piece, count, pieces.size),
          "a list of terms is out of range");
  Index reach[3] = {};
  for (const Piece& piece : Span<Piece>{pieces.data + own.first_piece, count}) {
    for (const Role role : {kInput, kClass, kOutput}) {
      std::uint32_t highest = piece.at[role];  // As unsigned, a negative index is too high.
      if (piece.way(role) >= Layout::kScattered) {
        require(within(piece.at[role], kPiece, lists.size), "a piece's list is out of range");
        highest = 0;
        for (Index i = 0; i < kPiece; ++i)
          highest = std::max<std::uint32_t>(highest, lists[piece.at[role] + i]);
      }
      reach[role] = std::max(reach[role], highest + (piece.way(role) == Layout::kContiguous ? kPiece : 1));
    }
  }
  require(reach[kInput] <= own.inputs() && reach[kClass] <= own.values && reach[kOutput] <= own.entries,
          "a term is out of range");
}

void Plan::check_terms(const Step& step) const {
  require(within(step.terms, 1, terms.size) && step.matrix == -1 && step.target != -1 &&
              step.inflows > (step.is_chain != 0),
          "a step cannot have terms");
  const Terms& own = terms[step.terms];
  require(step.states == own.states && step.entries == own.entries &&
              step.operands == own.inputs() + own.values &&
              sources[inflows_of(step)[step.inflows - 1].source].entries == own.values,
          "a step's terms do not fit");
}

void Plan::check(const Step& step) const {
  require(within(step.first_node, step.nodes, nodes) && step.states > 0 && step.entries > 0 &&
              (step.size() <= kMaxWord || step.terms != -1) && within(step.tile - Index{1}, 1, kMaxTile) &&
              within(step.dense_tile - Index{1}, 1, kMaxTile),
          "a step has a bad shape");
  if (step.target == -1) {
    require(step.entries == 1 && !step.is_chain && step.matrix == -1, "a root sends a message");
  } else {
    require(step.target >= groups && step.target < sources.size &&
                sources[step.target].entries == step.entries &&
                within(step.column, step.nodes, sources[step.target].width),
            "a step's messages do not fit their target");
  }
  require(within(step.first_inflow, step.inflows, inflows.size), "a step's inflows are out of range");
  const Span<Inflow> own = inflows_of(step);
  for (const Inflow& inflow : own) check_columns(step, inflow);
  const bool has_terms = step.terms != -1;
  if (has_terms) check_terms(step);
  for (Index i = 0; i < own.size - has_terms; ++i) {
    check_layout(has_terms ? terms[step.terms].inner(step) : step, layouts[own[i].layout],
                 sources[own[i].source].entries);
  }
  if (step.is_chain) {
    require(own.size > 0 && own[0].source == step.target && own[0].listed < 0 && own[0].stride == 1 &&
                own[0].column + 1 == step.column,
            "a chain is not linked");
  }
  if (step.matrix != -1) {
    require(within(step.matrix, 1, matrices) && within(step.is_chain != 0, step.shared, own.size),
            "a step's matrix is out of range");
    require(within(step.row_layout, 1, layouts.size()) && (!step.is_chain || step.rows == step.entries),
            "a step's matrix has the wrong rows");
    check_layout(step, layouts[step.row_layout], step.rows);
    for (Index i = own.size - step.shared; i < own.size; ++i) {
      require(own[i].source < groups && own[i].listed < 0 && own[i].stride == 0, "a matrix is not shared");
    }
  }
}

void Plan::check_layout(const Step& step, const Layout& layout, Index reach) const {
  require(layout.states == step.states && layout.outer.size * layout.inner.size == step.size() &&
              layout.reach == reach,
          "a layout does not fit");
}

void Plan::check_columns(const Step& step, const Inflow& inflow) const {
  require(within(inflow.source, 1, sources.size) && within(inflow.layout, 1, layouts.size()),
          "an inflow is out of range");
  const Source& source = sources[inflow.source];
  bool valid = true;
  if (inflow.listed < 0) {
    valid = within(inflow.column, 1, source.width) &&
            within(inflow.column + Index{inflow.stride} * (step.nodes - 1), 1, source.width);
  } else {
    require(within(inflow.first, 2 * Index{inflow.listed}, indices.size), "an inflow's list is out of range");
    const Word *readers = indices.data + inflow.first, *columns = readers + inflow.listed;
    Word bad = 0;  // Without branches these loops vectorise.
    for (Index i = 0; i < inflow.listed; ++i) {
      bad |= (readers[i] < 0) | (readers[i] >= step.nodes) | (columns[i] < 0) | (columns[i] >= source.width);
    }
    for (Index i = 1; i < inflow.listed; ++i) bad |= readers[i] < readers[i - 1];
    valid = !bad;
  }
  require(valid, "an inflow reads a column that does not exist");
}

}  // namespace sumout
