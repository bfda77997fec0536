// The one segment that a job's ranks on a host share, cut into regions that they find by key.
// Opening a region needs no message to anyone, so a new group costs no rendezvous.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>

#include "shm/segment.hpp"

namespace lockstep::shm {

class Arena {
 public:
  static constexpr size_t kMaxRegions = 8192;

  /// A new, empty arena whose `front` has at least this size.
  static std::shared_ptr<Arena> create(size_t front_bytes);
  /// The arena that another process created.
  explicit Arena(Segment segment);

  const Segment& segment() const { return segment_; }
  /// Zeroed memory that lives as long as the arena.
  std::byte* front() const;

 private:
  friend class Region;
  struct Table;

  Segment segment_;
  Mapping mapping_;
  Table* table_;
  // By offset, under the table's lock. Ranks that are threads of one process, as under
  // ThreadSanitizer, have to share an address for it to see their races.
  std::map<size_t, std::weak_ptr<std::byte>> mapped_;
};

/// Zeroed memory shared by the `users` ranks that open the same key. The last to let go frees it.
class Region {
 public:
  Region(std::shared_ptr<Arena> arena, uint64_t key, size_t bytes, int users);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  /// Maps the region on first use. Only committed parts may be touched.
  std::byte* data();
  void commit(size_t offset, size_t bytes) const;

 private:
  std::shared_ptr<Arena> arena_;
  size_t index_ = 0;
  size_t offset_ = 0;
  size_t bytes_;
  std::shared_ptr<std::byte> mapping_;
};

}  // namespace lockstep::shm
