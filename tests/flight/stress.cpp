// Threads come and go, name things and fill small rings, while another copies them. For the sanitizers.

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "names.h"
#include "rings.h"

using namespace stepscope;

constexpr uint64_t kCapacity = 257;
constexpr uint32_t kRounds = 12, kThreads = 4, kEntries = 20'000;

static Names names;
static Rings rings;

static void check(bool is_right, const char* what) {
  if (is_right) return;
  fprintf(stderr, "wrong: %s\n", what);
  abort();
}

static std::string name_of(uint32_t number) { return std::string(number % 40, 'x') + std::to_string(number % 600); }

// Each field follows from the others, so an entry that is half of two shows.
static void write(uint32_t thread) {
  Ring* ring = rings.acquire(kCapacity);
  for (uint32_t number = 0; number < kEntries; ++number) {
    const int64_t time = ticks();
    const uint16_t name = names.number(name_of(number).c_str(), number % 2);
    ring->append({time, uint32_t(time) ^ number ^ thread, number, thread, name, uint8_t(number), Kind::kOperator});
  }
  ring->release();
}

static uint64_t read(uint64_t room) {
  std::vector<Entry> entries(room);
  const Copied copied = rings.copy(0, entries.data(), room);
  std::map<uint32_t, uint32_t> next;
  for (uint64_t at = 0; at < copied.entries; ++at) {
    const Entry& entry = entries[at];
    check(entry.range == (uint32_t(entry.time) ^ entry.sequence ^ entry.thread), "an entry is torn");
    check(entry.name < names.count() && name_of(entry.sequence) == names.text(entry.name), "a name");
    check(!next.count(entry.thread) || next[entry.thread] == entry.sequence, "an entry is missing");
    next[entry.thread] = entry.sequence + 1;
  }
  return copied.entries;
}

int main() {
  std::atomic<bool> is_over = false;
  uint64_t seen = 0;
  std::thread reader([&] {
    for (uint64_t turn = 0; !is_over; ++turn) seen += read(turn % 2 ? kCapacity : 8 * kCapacity);
  });
  for (uint32_t round = 0; round < kRounds; ++round) {
    std::vector<std::thread> writers;
    for (uint32_t each = 0; each < kThreads; ++each) writers.emplace_back(write, round * kThreads + each);
    for (std::thread& writer : writers) writer.join();
  }
  is_over = true;
  reader.join();
  check(seen > 0 && rings.begun() == kRounds * kThreads * kEntries, "the count");
  check(read(100) <= 100 && read(100) > 90, "the latest that there is room for");

  const std::string longest(2 * Names::kLongest, 'y');
  for (uint32_t number = 0; number < 2 * Names::kMost; ++number) {
    names.number((std::to_string(number) + longest).c_str(), false);
    names.number(std::to_string(number).c_str(), false);
  }
  check(names.number("one too many for the space", false) == Names::kNotKept, "a full table");
  check(name_of(7) == names.text(names.number(name_of(7).c_str(), false)), "a name in a full table");
  puts("right");
}
