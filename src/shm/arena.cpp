#include "shm/arena.hpp"

#include <algorithm>
#include <array>
#include <mutex>
#include <span>
#include <stdexcept>

#include "shm/robust_mutex.hpp"

namespace lockstep::shm {
namespace {

// Changes whenever anything in shared memory changes its layout.
constexpr uint64_t kLayout = 0x6c6f636b73740001;

struct Entry {
  uint64_t key;
  size_t offset;
  size_t capacity;
  int users;  // ranks that have not let go yet; zero marks a free entry
};

}  // namespace

struct Arena::Table {
  uint64_t layout;
  size_t front_end;
  size_t end;
  size_t count;
  RobustMutex mutex;
  std::array<Entry, kMaxRegions> entries;
};

std::shared_ptr<Arena> Arena::create(size_t front_bytes) {
  Segment segment = Segment::create();
  const size_t front_end = round_up(round_up(sizeof(Table), kLine) + front_bytes, kPage);
  segment.resize(front_end);
  segment.commit(0, front_end);
  const Mapping mapping = segment.map(0, sizeof(Table));
  auto* table = reinterpret_cast<Table*>(mapping.get());
  table->mutex.initialize();
  table->front_end = table->end = front_end;
  table->layout = kLayout;
  return make_process_local<Arena>(std::move(segment));
}

Arena::Arena(Segment segment)
    : segment_(std::move(segment)), mapping_(segment_.map(0, sizeof(Table))) {
  const auto* table = reinterpret_cast<const Table*>(mapping_.get());
  if (table->layout != kLayout) {
    throw std::runtime_error("another process of this job runs a different version of Lockstep");
  }
  mapping_ = segment_.map(0, table->front_end);
  table_ = reinterpret_cast<Table*>(mapping_.get());
}

std::byte* Arena::front() const { return mapping_.get() + round_up(sizeof(Table), kLine); }

Region::Region(std::shared_ptr<Arena> arena, uint64_t key, size_t bytes, int users)
    : arena_(std::move(arena)), bytes_(round_up(bytes, kPage)) {
  Arena::Table& table = *arena_->table_;
  const std::scoped_lock lock(table.mutex);
  const std::span entries(table.entries.data(), table.count);
  auto found = std::ranges::find_if(entries, [&](auto& e) { return e.users > 0 && e.key == key; });
  if (found == entries.end()) {
    found = std::ranges::find_if(entries,
                                 [&](auto& e) { return e.users == 0 && e.capacity >= bytes_; });
  }
  index_ = static_cast<size_t>(found - entries.begin());
  if (index_ == table.count) {
    if (table.count == Arena::kMaxRegions) {
      throw std::runtime_error(
          "too many process groups on this host: destroy those that are no longer needed");
    }
    arena_->segment_.resize(table.end + bytes_);
    table.entries[table.count++] = {.key = 0, .offset = table.end, .capacity = bytes_, .users = 0};
    table.end += bytes_;
  }
  Entry& entry = table.entries[index_];
  if (entry.users == 0) {
    entry.key = key;
    entry.users = users;
  }
  offset_ = entry.offset;
}

Region::~Region() {
  Arena::Table& table = *arena_->table_;
  const std::scoped_lock lock(table.mutex);
  mapping_.reset();
  if (--table.entries[index_].users == 0) {
    arena_->segment_.release(offset_, bytes_);
  }
}

std::byte* Region::data() {
  if (!mapping_) {
    const std::scoped_lock lock(arena_->table_->mutex);
    std::weak_ptr<std::byte>& known = arena_->mapped_[offset_];
    mapping_ = known.lock();
    if (!mapping_) {
      known = mapping_ = arena_->segment_.map(offset_, bytes_);
    }
  }
  return mapping_.get();
}

void Region::commit(size_t offset, size_t bytes) const {
  arena_->segment_.commit(offset_ + offset, bytes);
}

}  // namespace lockstep::shm
