// Uninitialised working memory.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <new>

namespace sumout {

// A large allocation is fresh memory at every call, and to fault it in by small pages costs as much as a
// sweep.
inline void advise_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::size_t kHugePage = 1 << 21;
  if (bytes >= 4 * kHugePage && std::align(kHugePage, kHugePage, start, bytes)) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

// Doubles, aligned for any vector and followed by enough more that a loop may end on a whole vector.
class Buffer {
 public:
  static constexpr std::ptrdiff_t kSlack = 8;

  // Room for `count` values. Growing loses the contents. Throws std::bad_alloc.
  double* reserve(std::ptrdiff_t count) {
    if (count > capacity_) {
      storage_.reset();
      capacity_ = -1;
      std::size_t bytes = sizeof(double) * static_cast<std::size_t>(count + 2 * kSlack);
      storage_.reset(new (std::nothrow) double[bytes / sizeof(double)]);
      if (!storage_) throw std::bad_alloc();
      void* start = storage_.get();
      data_ = static_cast<double*>(std::align(sizeof(double) * kSlack, sizeof(double), start, bytes));
      capacity_ = count;
      advise_huge_pages(start, bytes);
    }
    return data_;
  }

  double* data() const { return data_; }

 private:
  std::unique_ptr<double[]> storage_;
  double* data_ = nullptr;
  std::ptrdiff_t capacity_ = -1;
};

}  // namespace sumout
