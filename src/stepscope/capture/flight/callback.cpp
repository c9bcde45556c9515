// Hears of every operator from torch, and gives Python the functions that native.py declares.
// Nothing here has a destructor, because torch's threads go on running operators while the process exits.

#include <ATen/record_function.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "clock.h"
#include "names.h"
#include "rings.h"

namespace stepscope {
namespace {

constexpr int64_t kLongestSleepNs = 20'000'000;

Names names;
FixedNames fixed_names;
Rings rings;
std::atomic<uint64_t> capacity;  // 0 while it is off
std::atomic<uint64_t> unrecorded;
std::atomic<int64_t> deadline;  // 0 while there is none
at::CallbackHandle callback;
pthread_key_t at_thread_exit;

struct Owner {
  Ring* ring;
  uint32_t thread;  // 0 until it has asked for a ring
};
thread_local Owner owner;

[[gnu::noinline]] void join(Owner& self, uint64_t entries) noexcept {
  self = {rings.acquire(entries), uint32_t(syscall(SYS_gettid))};
  pthread_setspecific(at_thread_exit, self.ring);
}

void leave(void* ring) noexcept {
  owner.ring = nullptr;
  static_cast<Ring*>(ring)->release();
}

void after_fork() noexcept {
  capacity = unrecorded = deadline = 0;
  rings.forget();
  owner = {};
  pthread_setspecific(at_thread_exit, nullptr);
}

inline Owner current_owner() noexcept {
  const uint64_t entries = capacity.load(std::memory_order_acquire);
  if (!entries) return {};
  Owner& self = owner;
  if (C10_UNLIKELY(!self.thread)) join(self, entries);
  return self;
}

// Its address stands for a range, so that no context need be allocated for it.
inline uint32_t range_of(const at::RecordFunction& call) noexcept { return reinterpret_cast<uintptr_t>(&call) >> 3; }

[[gnu::noinline]] uint16_t number_by_text(const at::RecordFunction& call, const char* name, bool is_label) noexcept {
  const uint16_t number = names.number(name, is_label);
  // The schemas of torch's own operators are never freed, and those of extensions can be.
  if (number && !strncmp(name, "aten::", 6) && fixed_names.has_room_for(name) && call.operator_name()) {
    fixed_names.add(name, number);
  }
  return number;
}

std::unique_ptr<at::ObserverContext> on_begin(const at::RecordFunction& call) noexcept {
  const Owner self = current_owner();
  if (C10_LIKELY(self.ring)) {
    const bool is_label = call.scope() == at::RecordScope::USER_SCOPE;
    const char* text = call.name();
    const uint16_t known = fixed_names.find(text), name = known ? known : number_by_text(call, text, is_label);
    const uint8_t forward_thread = call.forwardThreadId() ? (call.forwardThreadId() - 1) % 255 + 1 : 0;
    const Kind kind = is_label ? Kind::kLabel : Kind::kOperator;
    self.ring->append({ticks(), range_of(call), uint32_t(call.seqNr() + 1), self.thread, name, forward_thread, kind});
  } else if (self.thread) {
    unrecorded.fetch_add(1, std::memory_order_relaxed);
  }
  return nullptr;
}

void on_end(const at::RecordFunction& call, at::ObserverContext*) noexcept {
  const Owner self = current_owner();
  if (C10_LIKELY(self.ring)) self.ring->append({ticks(), range_of(call), 0, self.thread, 0, 0, Kind::kEnd});
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// A ring keeps the size that it was made with. Returns 0, or an errno.
int stepscope_start(uint64_t entries) noexcept {
  static const int failure = [] {
    const int error = pthread_key_create(&at_thread_exit, leave);
    return error ? error : pthread_atfork(nullptr, nullptr, after_fork);
  }();
  if (failure) return failure;
  if (!callback) callback = at::addGlobalCallback(at::RecordFunctionCallback(on_begin, on_end));
  capacity.store(entries, std::memory_order_release);
  return 0;
}

void stepscope_stop() noexcept {
  capacity = deadline = 0;
  if (callback) at::removeCallback(callback);
  callback = at::INVALID_CALLBACK_HANDLE;
}

void stepscope_count_cycles(bool does) noexcept { counts_cycles = does; }

Reading stepscope_read_clocks() noexcept { return read_both_clocks(); }

uint64_t stepscope_begun() noexcept { return rings.begun(); }

uint64_t stepscope_filled_bytes() noexcept { return rings.filled_bytes(); }

void stepscope_set_deadline(int64_t time) noexcept { deadline.store(time, std::memory_order_relaxed); }

// Sleeps until `until`, or from `earliest` on until the deadline has passed, and says whether it has. In Python, each
// look at a deadline that has merely moved on would take the GIL from the job. As it wakes it clears Python's switch
// interval, so that the GIL comes at once.
bool stepscope_wait(int64_t earliest, int64_t until, volatile unsigned long* switch_interval) noexcept {
  bool has_passed = false;
  for (int64_t time = now(); time < until; time = now()) {
    const int64_t set = deadline.load(std::memory_order_relaxed), due = set ? std::max(set, earliest) : until;
    if ((has_passed = due <= time)) break;
    const timespec pause{0, long(std::min({until, due, time + kLongestSleepNs}) - time)};
    nanosleep(&pause, nullptr);
  }
  if (switch_interval) *switch_interval = 0;
  return has_passed;
}

struct Totals {
  uint64_t entries;
  int64_t whole_since, until;  // in ticks
  uint64_t begun, unrecorded, names;
};

void stepscope_copy(int64_t since, Entry* into, uint64_t room, Totals* totals) noexcept {
  const int64_t until = ticks();
  const Copied copied = rings.copy(since, into, room);
  *totals = {copied.entries, copied.whole_since, until, rings.begun(), unrecorded, names.count()};
}

const char* stepscope_name(uint16_t number) noexcept { return names.text(number); }

}  // extern "C"
#pragma GCC visibility pop
}  // namespace stepscope
