// Entries are timed in ticks, which readers turn into the log's time by pairs of readings.
#pragma once

#include <time.h>

#include <atomic>
#include <cstdint>

namespace stepscope {

inline int64_t now() noexcept {  // Python's perf_counter_ns
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000LL + time.tv_nsec;
}

// Set once, before any entry. Asking the system instead makes a step of tiny operators 2% slower.
inline std::atomic<bool> counts_cycles;

inline int64_t ticks() noexcept {
#if defined(__x86_64__)
  if (counts_cycles.load(std::memory_order_relaxed)) return __builtin_ia32_rdtsc();
#endif
  return now();
}

struct Reading {
  int64_t ticks, time;
};

// The tightest of a few, since the thread may be interrupted between the two clocks.
inline Reading read_both_clocks() noexcept {
  Reading best{};
  int64_t least = INT64_MAX;
  for (int attempt = 0; attempt < 4; ++attempt) {
    const int64_t before = ticks(), time = now(), width = ticks() - before;
    if (width < least) least = width, best = {before + width / 2, time};
  }
  return best;
}

}  // namespace stepscope
