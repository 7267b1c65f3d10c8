// A parallel loop on XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#include "plan.h"

namespace sumout {

// Waking a thread takes about as long as this many table entries.
constexpr double kWorkPerThread = 1 << 16;

// Calls `job` on 0 to `count - 1`, and rethrows what it throws. The caller takes jobs too and waits only for
// those that have started, so a busy pool cannot stall it.
template <class Pool, class Job>
void for_each_job(Pool& pool, Index count, double work, const Job& job) {
  Index threads = static_cast<Index>(std::min(static_cast<double>(count), work / kWorkPerThread));
  if (threads > 1) threads = std::min<Index>(threads, pool.num_threads());
  if (threads <= 1) {
    for (Index i = 0; i < count; ++i) job(i);
    return;
  }
  struct Progress {
    std::atomic<Index> started{0}, finished{0};
    std::mutex mutex;
    std::exception_ptr error;
  };
  const auto progress = std::make_shared<Progress>();
  // A task that starts after the return finds no job left, and so never reads `job`.
  const auto take_jobs = [progress, count, job = &job] {
    for (Index i; (i = progress->started++) < count; ++progress->finished) {
      try {
        (*job)(i);
      } catch (...) {
        const std::lock_guard lock(progress->mutex);
        progress->error = std::current_exception();
      }
    }
  };
  try {
    for (Index i = 1; i < threads; ++i) pool.Schedule([take_jobs] { take_jobs(); });
  } catch (const std::bad_alloc&) {
    // The threads that did start, and this one, still do every job.
  }
  take_jobs();
  while (progress->finished < count) std::this_thread::yield();
  if (progress->error) std::rethrow_exception(progress->error);
}

}  // namespace sumout
