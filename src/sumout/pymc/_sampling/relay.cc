// Lets a sampler call an XLA program as a C function, with no Python between them.
//
// XLA has no C entry to a compiled program, so the program is a loop that is started once:
//
//     while (await(lane)) deliver(lane, value_and_gradient(fetch(lane)));
//
// `await` returns a future. A sampler's thread fulfils it, upon which XLA runs the body, usually on that
// very thread, up to the next `await`. Each lane is one running copy of the loop.

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <new>
#include <optional>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "xla/ffi/api/ffi.h"

#define SUMOUT_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

namespace ffi = xla::ffi;

// nutpie's codes. It takes a positive one for a divergence, and stops at a negative one.
enum Status : int64_t { kClosed = -1, kOk = 0, kGradientNotFinite = 3, kValueNotFinite = 4 };

struct Relay;

struct Lane {
  Relay* relay = nullptr;
  std::optional<ffi::Promise> awaited;  // Set while the loop waits.
  bool* goes_on = nullptr;              // The result of `await`.
  bool is_taken = false;
  bool has_ended = false;
  // The request, which only the thread that has taken the lane and the loop's body touch.
  const double* position = nullptr;
  double* gradient = nullptr;
  double* value = nullptr;
  bool is_answered = false;
};

struct Relay {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Lane> lanes;
  double* highest = nullptr;  // `NonFiniteGradients.highest`: a value, then its position.
  bool is_closed = false;
};

// XLA's own threads flush subnormal numbers to zero. A result must not depend on which thread ran.
class FlushSubnormals {
 public:
#if defined(__x86_64__)
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#elif defined(__aarch64__)
  FlushSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | uint64_t{1} << 24));
  }
  ~FlushSubnormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }

 private:
  uint64_t saved_;
#else
  ~FlushSubnormals() {}
#endif
};

// Lets a waiting loop run its body, or end. The lock is released meanwhile.
void Resume(Lane& lane, bool goes_on, std::unique_lock<std::mutex>& lock) {
  ffi::Promise promise = *std::exchange(lane.awaited, std::nullopt);
  *lane.goes_on = goes_on;
  lock.unlock();
  {
    FlushSubnormals flush;
    promise.SetAvailable();
  }
  lock.lock();
}

// A waiting lane that no thread has taken. A thread keeps to one, whose arrays are then in its cache.
Lane* FreeLane(Relay& relay) {
  thread_local size_t last = 0;
  for (size_t i = 0; i < relay.lanes.size(); ++i) {
    size_t index = (last + i) % relay.lanes.size();
    if (Lane& lane = relay.lanes[index]; lane.awaited && !lane.is_taken) {
      last = index;
      return &lane;
    }
  }
  return nullptr;
}

using Address = ffi::Buffer<ffi::U64>;

Lane& LaneAt(const Address& address) { return *reinterpret_cast<Lane*>(*address.typed_data()); }

ffi::Future Await(Address address, ffi::ResultBuffer<ffi::PRED> goes_on) {
  Lane& lane = LaneAt(address);
  ffi::Promise promise;
  ffi::Future future(promise);
  std::lock_guard lock(lane.relay->mutex);
  if (lane.relay->is_closed) {
    *goes_on->typed_data() = false;
    promise.SetAvailable();
  } else {
    lane.goes_on = goes_on->typed_data();
    lane.awaited = std::move(promise);
    lane.relay->changed.notify_all();
  }
  return future;
}

ffi::Error Fetch(Address address, ffi::ResultBuffer<ffi::F64> position) {
  std::copy_n(LaneAt(address).position, position->element_count(), position->typed_data());
  return ffi::Error::Success();
}

ffi::Error Deliver(Address address, ffi::Buffer<ffi::F64> value, ffi::Buffer<ffi::F64> gradient,
                   ffi::ResultBuffer<ffi::U64> same_address) {
  Lane& lane = LaneAt(address);
  *lane.value = *value.typed_data();
  std::copy_n(gradient.typed_data(), gradient.element_count(), lane.gradient);
  lane.is_answered = true;
  *same_address->typed_data() = *address.typed_data();
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kAwait, Await, ffi::Ffi::Bind().Arg<Address>().Ret<ffi::Buffer<ffi::PRED>>());
XLA_FFI_DEFINE_HANDLER(kFetch, Fetch, ffi::Ffi::Bind().Arg<Address>().Ret<ffi::Buffer<ffi::F64>>());
XLA_FFI_DEFINE_HANDLER(
    kDeliver, Deliver,
    ffi::Ffi::Bind().Arg<Address>().Arg<ffi::Buffer<ffi::F64>>().Arg<ffi::Buffer<ffi::F64>>().Ret<Address>());

}  // namespace

SUMOUT_EXPORT XLA_FFI_Error* sumout_relay_await(XLA_FFI_CallFrame* frame) { return kAwait(frame); }
SUMOUT_EXPORT XLA_FFI_Error* sumout_relay_fetch(XLA_FFI_CallFrame* frame) { return kFetch(frame); }
SUMOUT_EXPORT XLA_FFI_Error* sumout_relay_deliver(XLA_FFI_CallFrame* frame) { return kDeliver(frame); }

// Null if memory has run out.
SUMOUT_EXPORT void* sumout_relay_new(size_t lanes, double* highest) {
  try {
    auto* relay = new Relay{{}, {}, std::vector<Lane>(lanes), highest};
    for (Lane& lane : relay->lanes) lane.relay = relay;
    return relay;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

SUMOUT_EXPORT void sumout_relay_delete(void* relay) { delete static_cast<Relay*>(relay); }

SUMOUT_EXPORT void* sumout_relay_lane(void* relay, size_t index) {
  return &static_cast<Relay*>(relay)->lanes[index];
}

// Ends every loop, at once if it waits and otherwise after its body. Later requests fail.
SUMOUT_EXPORT void sumout_relay_close(void* address) {
  Relay& relay = *static_cast<Relay*>(address);
  std::unique_lock lock(relay.mutex);
  relay.is_closed = true;
  for (Lane& lane : relay.lanes) {
    if (lane.awaited) Resume(lane, false, lock);
  }
  relay.changed.notify_all();
}

// To be called when a lane's program has returned or failed. A request that it held then fails.
SUMOUT_EXPORT void sumout_relay_ended(void* address) {
  Lane& lane = *static_cast<Lane*>(address);
  {
    std::lock_guard lock(lane.relay->mutex);
    lane.has_ended = true;
  }
  sumout_relay_close(lane.relay);
}

// The log density and its gradient, with the signature that nutpie calls. Any thread may ask.
SUMOUT_EXPORT int64_t sumout_relay_evaluate(size_t size, const double* position, double* gradient,
                                            double* value, void* address) {
  Relay& relay = *static_cast<Relay*>(address);
  std::unique_lock lock(relay.mutex);
  Lane* lane = nullptr;
  relay.changed.wait(lock, [&] { return relay.is_closed || (lane = FreeLane(relay)); });
  if (!lane) return kClosed;

  lane->is_taken = true;
  lane->position = position;
  lane->gradient = gradient;
  lane->value = value;
  lane->is_answered = false;
  Resume(*lane, true, lock);
  relay.changed.wait(lock, [&] { return lane->awaited || lane->has_ended; });
  lane->is_taken = false;
  relay.changed.notify_all();

  if (!lane->is_answered) return kClosed;
  if (!std::isfinite(*value)) return kValueNotFinite;
  if (std::all_of(gradient, gradient + size, [](double x) { return std::isfinite(x); })) return kOk;
  if (*value > relay.highest[0]) {
    relay.highest[0] = *value;
    std::copy_n(position, size, relay.highest + 1);
  }
  return kGradientNotFinite;
}

// What nutpie stores of a draw: the position itself.
SUMOUT_EXPORT int64_t sumout_relay_expand(size_t size, size_t, const double* position, double* stored,
                                          void*) {
  std::copy_n(position, size, stored);
  return kOk;
}
