// A ring of entries for each thread. Only its owner writes to one, and any thread may copy it meanwhile.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

#include "clock.h"

namespace stepscope {

enum class Kind : uint8_t { kEnd, kOperator, kLabel };

// As docs/reference/run-folder.md describes it. A range is two entries, because it may end on another thread, or never.
struct Entry {
  int64_t time;  // in ticks
  uint32_t range;  // the same in both, and unlike that of any range that is open meanwhile
  uint32_t sequence;
  uint32_t thread;
  uint16_t name;
  uint8_t forward_thread;
  Kind kind;
};
static_assert(sizeof(Entry) == 24);

class alignas(64) Ring {
 public:
  void append(const Entry& entry) noexcept {
    uint64_t words[kWords];
    memcpy(words, &entry, sizeof entry);
    // Released, so that whoever reads a new word also sees that the head has come this far.
    for (int word = 0; word < kWords; ++word) slots_[next_].words[word].store(words[word], std::memory_order_release);
    next_ = after(next_);
    __builtin_prefetch(reinterpret_cast<char*>(slots_ + next_) + kAheadBytes, 1);
    head_.store(head_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
    begun_.store(begun_.load(std::memory_order_relaxed) + (entry.kind != Kind::kEnd), std::memory_order_relaxed);
  }

  void release() noexcept { is_owned_.store(false, std::memory_order_release); }

 private:
  friend class Rings;
  static constexpr int kWords = sizeof(Entry) / 8;
  static constexpr int kAheadBytes = 128;  // a slot was last touched a lap ago, and is in no cache
  struct Slot { std::atomic<uint64_t> words[kWords]; };

  uint64_t after(uint64_t slot) const noexcept { return slot + 1 == capacity_ ? 0 : slot + 1; }

  uint64_t head() const noexcept { return head_.load(std::memory_order_acquire); }

  // The owner may already be writing over the one before.
  uint64_t oldest(uint64_t head) const noexcept { return head < capacity_ ? 0 : head - capacity_ + 1; }

  int64_t time_at(uint64_t position) const noexcept {
    return slots_[position % capacity_].words[0].load(std::memory_order_acquire);
  }

  uint64_t first_since(int64_t time, uint64_t head) const noexcept {
    if (head == 0) return 0;  // and it may have no memory yet
    uint64_t low = oldest(head), high = head;
    while (low < high) {
      const uint64_t middle = low + (high - low) / 2;
      if (time_at(middle) < time) low = middle + 1; else high = middle;
    }
    return low;
  }

  // Returns how many of them were still whole once they had been copied.
  uint64_t copy(uint64_t first, uint64_t stop, Entry* into) const noexcept {
    for (uint64_t at = 0, slot = first % capacity_; at < stop - first; ++at, slot = after(slot)) {
      uint64_t words[kWords];
      for (int word = 0; word < kWords; ++word) words[word] = slots_[slot].words[word].load(std::memory_order_acquire);
      memcpy(into + at, words, sizeof words);
    }
    const uint64_t whole_from = std::clamp(oldest(head()), first, stop);
    if (whole_from > first) memmove(into, into + (whole_from - first), (stop - whole_from) * sizeof(Entry));
    return stop - whole_from;
  }

  Slot* slots_;
  uint64_t capacity_, next_;
  std::atomic<uint64_t> head_, begun_;
  std::atomic<bool> is_owned_;
};

struct Copied {
  uint64_t entries;
  int64_t whole_since;  // no thread's entries are missing from then on
};

// Zeroed memory is a valid state, as for Names.
class Rings {
 public:
  static constexpr int kMost = 64;

  // The ring of a thread that has ended goes to the next new one, entries and all. Null if none is to be had.
  Ring* acquire(uint64_t capacity) noexcept {
    for (Ring& ring : rings_) {
      if (ring.is_owned_.exchange(true, std::memory_order_acquire)) continue;
      if (!ring.slots_) {
        const size_t bytes = capacity * sizeof(Entry);
        // Shared, though with nobody: in private memory, the first lap would look like a leak of the program's.
        void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED) {
          ring.release();
          return nullptr;
        }
        madvise(memory, bytes, MADV_DONTFORK);  // a loader worker has no use for it
        ring.slots_ = static_cast<Ring::Slot*>(memory);
        ring.capacity_ = capacity;
      }
      return &ring;
    }
    return nullptr;
  }

  // In a forked child, which has neither the threads nor the memory.
  void forget() noexcept { memset(static_cast<void*>(rings_), 0, sizeof rings_); }

  uint64_t begun() const noexcept {
    uint64_t count = 0;
    for (const Ring& ring : rings_) count += ring.begun_.load(std::memory_order_relaxed);
    return count;
  }

  // A ring's pages become resident as its first lap reaches them.
  uint64_t filled_bytes() const noexcept {
    uint64_t entries = 0;
    for (const Ring& ring : rings_) {
      if (const uint64_t head = ring.head()) entries += std::min(head, ring.capacity_);
    }
    return entries * sizeof(Entry);
  }

  // The entries from `since` on, or the latest that there is room for. Each ring's are together and in order.
  Copied copy(int64_t since, Entry* into, uint64_t room) const noexcept {
    uint64_t heads[kMost];
    for (int at = 0; at < kMost; ++at) heads[at] = rings_[at].head();
    const auto fits = [&](int64_t time) {
      uint64_t count = 0;
      for (int at = 0; at < kMost; ++at) count += heads[at] - rings_[at].first_since(time, heads[at]);
      return count <= room;
    };
    for (int64_t late = fits(since) ? since : ticks() + 1; since < late;) {
      const int64_t middle = since + (late - since) / 2;
      if (fits(middle)) late = middle; else since = middle + 1;
    }
    Copied copied{0, since};
    for (int at = 0; at < kMost; ++at) {
      const Ring& ring = rings_[at];
      const uint64_t head = heads[at], wanted = ring.first_since(since, head);
      if (wanted == head) continue;
      const uint64_t first = std::max(wanted, head - std::min(head, room - copied.entries));
      const uint64_t count = ring.copy(first, head, into + copied.entries);
      if (count < head - wanted || (wanted > 0 && wanted == ring.oldest(head))) {
        copied.whole_since = std::max(copied.whole_since, count ? into[copied.entries].time : ticks());
      }
      copied.entries += count;
    }
    return copied;
  }

 private:
  Ring rings_[kMost];
};

}  // namespace stepscope
