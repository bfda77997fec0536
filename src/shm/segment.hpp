// An anonymous file in memory. It has no name, so it vanishes with the last process that holds it.
#pragma once

#include <cstddef>
#include <memory>

#include "shm/system.hpp"

namespace lockstep::shm {

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

/// Mappings begin at multiples of this: the largest page size of x86-64 and Arm64.
inline constexpr size_t kPage = size_t{64} << 10;

/// Data that different ranks write stands this far apart, because caches fetch lines in pairs.
inline constexpr size_t kLine = 128;

struct Unmap {
  size_t bytes = 0;
  void operator()(std::byte* data) const;
};
using Mapping = std::unique_ptr<std::byte, Unmap>;

class Segment {
 public:
  /// What /proc/PID/fd shows for a segment, after "/memfd:".
  static constexpr const char* kName = "lockstep";

  static Segment create();
  explicit Segment(Descriptor file) : file_(std::move(file)) {}

  const Descriptor& file() const { return file_; }

  /// Sets the length. New pages read as zeros and cost nothing until they are used.
  void resize(size_t bytes) const;
  /// Allocates pages now, so that a shortage is an exception here and not SIGBUS later.
  void commit(size_t offset, size_t bytes) const;
  /// Frees pages, which then read as zeros.
  void release(size_t offset, size_t bytes) const;
  /// Forked children do not inherit the mapping.
  Mapping map(size_t offset, size_t bytes) const;

 private:
  Descriptor file_;
};

}  // namespace lockstep::shm
