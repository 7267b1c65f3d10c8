// Some neighbouring columns of a group's table, each in a row of its own.
//
// A table has its columns last, so a node that runs alone would touch a cache line for each entry.
#pragma once

#include <cstdint>
#include <cstdlib>

#include "buffer.h"
#include "plan.h"
#include "transpose.h"

namespace sumout {

class Window {
 public:
  static bool suits(const Source& source) {
    return source.entries >= kWidth && source.entries <= kMaxEntries && source.width >= 4 * kColumns;
  }

  // The column, or null if the reads so far are too scattered to repay a move of the window.
  const double* read(const Source& source, const double* table, Index column) {
    const bool is_near = std::abs(column - last_) <= 2;
    last_ = column;
    if (column / kColumns * kColumns != first_) {
      if (!is_near || (column / kColumns + 1) * kColumns > source.width) return nullptr;
      first_ = column / kColumns * kColumns;
      for_each_block(source, [&](Index entry, Index at, Index count, double* rows, Index length) {
        const double* from = table + entry * source.width + first_ + at;
        transpose_block([&](Index i) { return i < count ? load(from + i * source.width) : Vec{}; },
                        [&](Index i, Vec row) { store(rows + i * length, row); });
      });
    }
    return row(source, column);
  }

  // Room for a column that goes to the table at the next `flush`.
  double* write(const Source& source, double* table, Index column) {
    if (column / kColumns * kColumns != first_) {
      flush(source, table);
      first_ = column / kColumns * kColumns;
    }
    written_ |= 1u << column % kColumns;
    return row(source, column);
  }

  // Other columns may belong to other threads.
  void flush(const Source& source, double* table) {
    if (written_ + 1 == 1u << kColumns) {
      for_each_block(source, [&](Index entry, Index at, Index count, double* rows, Index length) {
        double* to = table + entry * source.width + first_ + at;
        transpose_block([&](Index i) { return load(rows + i * length); },
                        [&](Index i, Vec values) {
                          if (i < count) store(to + i * source.width, values);
                        });
      });
      written_ = 0;
    }
    for (; written_; written_ &= written_ - 1) {
      const Index column = first_ + __builtin_ctz(written_);
      const double* values = row(source, column);
      for (Index e = 0; e < source.entries; ++e) table[e * source.width + column] = values[e];
    }
  }

 private:
  static constexpr Index kColumns = 16, kMaxEntries = 1 << 14;

  double* row(const Source& source, Index column) {
    return rows_.reserve(kColumns * padded(source.entries)) + column % kColumns * padded(source.entries);
  }

  // Calls `visit(first entry, first column, entries, the block's place in the rows, a row's length)`.
  template <class Visit>
  [[gnu::flatten]] void for_each_block(const Source& source, Visit visit) {
    const Index length = padded(source.entries);
    double* rows = row(source, 0);
    for (Index entry = 0; entry < source.entries; entry += kWidth) {
      for (Index at = 0; at < kColumns; at += kWidth) {
        visit(entry, at, source.entries - entry, rows + at * length + entry, length);
      }
    }
  }

  Buffer rows_;
  Index first_ = -1, last_ = -kColumns;
  std::uint32_t written_ = 0;
};

}  // namespace sumout
