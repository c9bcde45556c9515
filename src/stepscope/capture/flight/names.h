// Numbers the names of operators, in fixed space and without a lock.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>

namespace stepscope {

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

// Zeroed memory is an empty table, so a static one needs no constructor and is never destroyed.
class Names {
 public:
  static constexpr uint16_t kNotKept = 0;
  static constexpr uint32_t kMost = 1 << 16;
  static constexpr size_t kLongest = 512;

  // A program can make up labels without end, so they may fill only half of the table.
  uint16_t number(const char* name, bool is_label) noexcept {
    const uint32_t length = strnlen(name, kLongest);
    uint16_t made = kNotKept;
    for (uint32_t at = hash(name, length);; ++at) {
      std::atomic<uint16_t>& slot = slots_[at % kSlots];
      uint16_t found = slot.load(std::memory_order_acquire);
      if (found == kNotKept) {
        if (made == kNotKept && (made = add(name, length, is_label)) == kNotKept) return kNotKept;
        if (slot.compare_exchange_strong(found, made, std::memory_order_acq_rel)) return made;
      }
      const Place place = places_[found].load(std::memory_order_acquire);
      if (place.length == length && memcmp(text_ + place.start, name, length) == 0) return found;
    }
  }

  // Only for a number that has been given out.
  const char* text(uint16_t number) const noexcept {
    return text_ + places_[number].load(std::memory_order_acquire).start;
  }

  uint32_t count() const noexcept { return used_.load(std::memory_order_acquire).names + 1; }

 private:
  struct alignas(8) Place { uint32_t start, length; };
  struct alignas(8) Used { uint32_t names, bytes; };
  static constexpr uint32_t kSlots = 2 * kMost;  // so a search always meets an empty one
  static constexpr uint32_t kTextBytes = 4 << 20;

  static uint32_t hash(const char* name, uint32_t length) noexcept {
    uint64_t mixed = length, word = 0;
    if (length < 8) {
      for (uint32_t at = 0; at < length; ++at) word = word << 8 | uint8_t(name[at]);
    } else {
      for (uint32_t at = 0; at + 8 < length; at += 8) {
        memcpy(&word, name + at, 8);
        mixed = (mixed ^ word) * kGoldenRatio;
        mixed ^= mixed >> 32;
      }
      memcpy(&word, name + length - 8, 8);
    }
    return (mixed ^ word) * kGoldenRatio >> 47;
  }

  uint16_t add(const char* name, uint32_t length, bool is_label) noexcept {
    Used before = used_.load(std::memory_order_relaxed), after;
    do {
      after = {before.names + 1, before.bytes + length + 1};
      if (after.names >= kMost >> is_label || after.bytes >= kTextBytes >> is_label) return kNotKept;
    } while (!used_.compare_exchange_weak(before, after, std::memory_order_acq_rel));
    const uint32_t start = before.bytes + 1;  // the first byte stays 0, as the text of a number not yet placed
    memcpy(text_ + start, name, length);
    places_[after.names].store({start, length}, std::memory_order_release);
    return after.names;
  }

  std::atomic<Used> used_;
  std::atomic<uint16_t> slots_[kSlots];
  std::atomic<Place> places_[kMost];
  char text_[kTextBytes];
};

// Finds a name by its address, which spares reading it. Only for names that stay where they are for good.
class FixedNames {
 public:
  uint16_t find(const char* name) const noexcept {
    for (uint32_t at = hash(name);; ++at) {
      const uint64_t known = slots_[at % kSlots].load(std::memory_order_acquire);
      if (!known || known >> 16 == address(name)) return uint16_t(known);
    }
  }

  bool has_room_for(const char* name) const noexcept {
    return address(name) >> 48 == 0 && used_.load(std::memory_order_relaxed) < kSlots / 2;
  }

  void add(const char* name, uint16_t number) noexcept {
    if (used_.fetch_add(1, std::memory_order_relaxed) >= kSlots / 2) return;
    for (uint32_t at = hash(name);; ++at) {
      uint64_t empty = 0;
      if (slots_[at % kSlots].compare_exchange_strong(empty, address(name) << 16 | number)) return;
    }
  }

 private:
  static constexpr uint32_t kSlots = 1 << 12;

  static uint64_t address(const char* name) noexcept { return reinterpret_cast<uintptr_t>(name); }
  static uint32_t hash(const char* name) noexcept { return address(name) * kGoldenRatio >> 52; }

  std::atomic<uint32_t> used_;
  std::atomic<uint64_t> slots_[kSlots];
};

}  // namespace stepscope
