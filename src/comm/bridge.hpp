// What the leaders of a group's hosts do together, on the engine.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/circle.hpp"
#include "shm/collectives.hpp"

namespace lockstep::comm {

using shm::Bytes;
using shm::Call;

/// Uninitialised memory that grows on demand, and loses its contents when it does.
class Scratch {
 public:
  std::byte* take(size_t bytes) {
    if (bytes > size_) {
      data_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
      size_ = bytes;
    }
    return data_.get();
  }

 private:
  std::unique_ptr<std::byte[]> data_;
  size_t size_ = 0;
};

/// Lists have one entry per host. Nothing is sent to, or received from, this host's own.
class Bridge {
 public:
  explicit Bridge(const Circle& circle);

  /// Every leader sends each other one a frame with its signature, so that all make the same engine
  /// calls whatever the users called. Small data rides in the frame, and costs no second trip.
  void exchange(Call& call, std::span<const Bytes> outgoing, std::span<const Bytes> incoming);

  void broadcast(Call& call, const Bytes& data, int root);
  /// Reduces, in the order of hosts, part `h` of every host's `parts` into host `h`'s `output`.
  void reduce_scatter(Call& call, std::span<const Bytes> parts, std::byte* output,
                      const shm::Reduction& reduction);
  /// `output` may be `input`.
  void all_reduce(Call& call, std::byte* input, std::byte* output, size_t bytes,
                  const shm::Reduction& reduction);

 private:
  /// An exchange without frames, for a call whose signatures have been compared.
  void transfer(Call& call, std::span<const Bytes> outgoing, std::span<const Bytes> incoming);
  std::vector<Bytes> cut(const Bytes& data) const;
  bool is_small(size_t bytes) const { return bytes <= frame_bytes_; }

  Job& job_;
  std::vector<int> leaders_;
  size_t me_;
  int tag_;
  size_t frame_bytes_;
  Scratch frames_;
  Scratch parts_;
};

}  // namespace lockstep::comm
