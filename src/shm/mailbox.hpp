// Send and receive among the ranks of one host.
//
// Each ordered pair of ranks has a ring of cells. The sender offers a message, the receiver accepts
// it once a receive matches, and then the data follows; data that fits a cell comes with the offer.
// So a send ends only when its receive has been posted, at every size, as on Gloo and NCCL.
#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "shm/team.hpp"

namespace lockstep::shm {

/// What a message holds. A send and its receive must agree on it.
struct Label {
  int64_t dtype = 0;
  int64_t count = 0;
  bool operator==(const Label&) const = default;
};

struct Transfer {
  static constexpr int kAnySource = -1;
  enum class State : uint8_t { pending, done, mismatched };

  bool sending = false;
  int peer = kAnySource;
  int tag = 0;
  Label label;
  Bytes data;

  std::atomic<State> state{State::pending};
  // Of a receive that is no longer pending: who sent what.
  int source = kAnySource;
  Label offered;

  // The mailbox's own notes.
  uint64_t id = 0;
  size_t moved = 0;
};

/// Any number of threads may use it. Transfers move only while someone calls `progress`.
class Mailbox {
 public:
  Mailbox(const Party& party, size_t cell_bytes);
  static size_t cell_bytes_for(int ranks);

  void post(std::shared_ptr<Transfer> transfer);
  /// Moves what can be moved without waiting.
  void progress();
  /// Forgets all transfers, present and future, whose memory is not touched again.
  void abandon();
  /// Rings whenever `progress` has something to do or has finished something. Valid after `post`.
  Doorbell& doorbell() const { return doorbell(me_); }

 private:
  struct Header;
  struct Ring;
  struct Offer {
    int source;
    int tag;
    uint64_t id;
    Label label;
    std::vector<std::byte> data;
  };
  using Queue = std::deque<std::shared_ptr<Transfer>>;
  struct Peer {
    Queue to_offer;
    std::list<std::shared_ptr<Transfer>> offered;
    Queue to_stream;
    Queue to_accept;
    Queue streaming_in;
    bool committed = false;
  };

  Doorbell& doorbell(int rank) const;
  Ring& ring(int from, int to) const;
  size_t cell_offset(int from, int to, uint64_t index) const;
  bool fits(const Transfer& transfer) const { return transfer.data.size() <= capacity_; }

  void read_from(int peer);
  void write_to(int peer);
  bool write(int peer, const Header& header, const Bytes& payload);
  void match(std::shared_ptr<Transfer> receive, const Offer& offer, const std::byte* data);
  void finish(Transfer& transfer, Transfer::State state);

  int me_;
  size_t size_;
  size_t cell_bytes_;
  size_t capacity_;
  size_t cells_offset_;
  Region region_;
  std::byte* memory_ = nullptr;

  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::list<std::shared_ptr<Transfer>> receives_;  // not matched yet
  std::list<Offer> offers_;                        // not matched yet
  uint64_t next_id_ = 0;
  bool abandoned_ = false;
};

}  // namespace lockstep::shm
