// Uninitialised working memory.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

namespace sumout {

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
