// Counts the allocations and locks of warm operators, which a callback could hide in.

#include <dlfcn.h>

#include <cstdio>

#include "callback.cpp"

static int calls;

extern "C" void* __libc_malloc(size_t);

extern "C" void* malloc(size_t bytes) noexcept {
  ++calls;
  return __libc_malloc(bytes);
}

extern "C" int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  static const auto lock = reinterpret_cast<int (*)(pthread_mutex_t*)>(dlsym(RTLD_NEXT, "pthread_mutex_lock"));
  ++calls;
  return lock(mutex);
}

static int calls_in_ranges(int count) {
  const int before = calls;
  for (int range = 0; range < count; ++range) {
    RECORD_USER_SCOPE(range % 2 ? "odd" : "even");
  }
  return calls - before;
}

int main() {
  stepscope::stepscope_start(1000);
  const int cold = calls_in_ranges(2), warm = calls_in_ranges(100'000);
  puts(cold > 0 && warm == 0 && stepscope::stepscope_begun() == 100'002 ? "right" : "wrong");
}
