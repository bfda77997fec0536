#include "shm/mailbox.hpp"

#include <algorithm>
#include <utility>

namespace lockstep::shm {
namespace {

constexpr size_t kCells = 8;
constexpr size_t kHeaderBytes = 64;

enum class Kind : uint8_t { offer, accept, data };

bool wants(const Transfer& receive, int source, int tag) {
  return receive.tag == tag && (receive.peer == source || receive.peer == Transfer::kAnySource);
}

}  // namespace

struct Mailbox::Header {
  Kind kind;
  int tag = 0;
  uint64_t id = 0;
  Label label{};
  size_t bytes = 0;
};

struct Mailbox::Ring {
  alignas(kLine) std::atomic<uint64_t> written;
  alignas(kLine) std::atomic<uint64_t> read;
};

size_t Mailbox::cell_bytes_for(int ranks) { return size_t{ranks <= 16 ? 64U : 8U} << 10; }

// The region holds a doorbell per rank, the counters of every ring, and then the rings' cells.
Mailbox::Mailbox(const Party& party, size_t cell_bytes)
    : me_(party.me),
      size_(party.ranks.size()),
      cell_bytes_(cell_bytes),
      capacity_(cell_bytes - kHeaderBytes),
      cells_offset_(round_up(size_ * kLine + size_ * size_ * sizeof(Ring), 4096)),
      region_(party.arena, party.key, cells_offset_ + size_ * size_ * kCells * cell_bytes,
              static_cast<int>(size_)) {
  static_assert(sizeof(Header) <= kHeaderBytes);
}

Doorbell& Mailbox::doorbell(int rank) const {
  return *reinterpret_cast<Doorbell*>(memory_ + static_cast<size_t>(rank) * kLine);
}

Mailbox::Ring& Mailbox::ring(int from, int to) const {
  return reinterpret_cast<Ring*>(memory_ + size_ * kLine)[from * size_ + to];
}

size_t Mailbox::cell_offset(int from, int to, uint64_t index) const {
  return cells_offset_ + ((from * size_ + to) * kCells + index % kCells) * cell_bytes_;
}

void Mailbox::post(std::shared_ptr<Transfer> transfer) {
  const std::scoped_lock lock(mutex_);
  if (memory_ == nullptr) {
    region_.commit(0, cells_offset_);
    memory_ = region_.data();
    peers_.resize(size_);
  }
  if (abandoned_) {
    return;
  }
  if (transfer->sending) {
    const int peer = transfer->peer;
    transfer->id = next_id_++;
    peers_[peer].to_offer.push_back(std::move(transfer));
    write_to(peer);
    return;
  }
  const auto offer =
      std::ranges::find_if(offers_, [&](Offer& o) { return wants(*transfer, o.source, o.tag); });
  if (offer == offers_.end()) {
    receives_.push_back(std::move(transfer));
    return;
  }
  match(std::move(transfer), *offer, offer->data.data());
  write_to(offer->source);
  offers_.erase(offer);
}

void Mailbox::progress() {
  const std::scoped_lock lock(mutex_);
  for (int peer = 0; !abandoned_ && std::cmp_less(peer, peers_.size()); ++peer) {
    read_from(peer);
    write_to(peer);
  }
}

void Mailbox::abandon() {
  const std::scoped_lock lock(mutex_);
  peers_.assign(peers_.size(), {});
  abandoned_ = true;
  receives_.clear();
}

void Mailbox::finish(Transfer& transfer, Transfer::State state) {
  transfer.state.store(state, std::memory_order_release);
  doorbell().ring();  // another thread of this rank may be waiting for it
}

void Mailbox::match(std::shared_ptr<Transfer> receive, const Offer& offer, const std::byte* data) {
  receive->source = offer.source;
  receive->offered = offer.label;
  receive->id = offer.id;
  if (offer.label != receive->label) {
    finish(*receive, Transfer::State::mismatched);
    return;
  }
  if (fits(*receive)) {
    receive->data.copy_from(data);
  }
  peers_[offer.source].to_accept.push_back(std::move(receive));
}

void Mailbox::read_from(int peer) {
  Ring& in = ring(peer, me_);
  Peer& state = peers_[peer];
  const uint64_t written = in.written.load(std::memory_order_acquire);
  for (uint64_t index = in.read.load(std::memory_order_relaxed); index < written; ++index) {
    const std::byte* cell = memory_ + cell_offset(peer, me_, index);
    const auto& header = *reinterpret_cast<const Header*>(cell);
    const std::byte* payload = cell + kHeaderBytes;
    if (header.kind == Kind::offer) {
      Offer offer{peer, header.tag, header.id, header.label, {}};
      const auto receive =
          std::ranges::find_if(receives_, [&](auto& r) { return wants(*r, peer, header.tag); });
      if (receive == receives_.end()) {
        offer.data.assign(payload, payload + header.bytes);
        offers_.push_back(std::move(offer));
      } else {
        match(*receive, offer, payload);
        receives_.erase(receive);
      }
    } else if (header.kind == Kind::accept) {
      const auto send = std::ranges::find(state.offered, header.id, &Transfer::id);
      if (fits(**send)) {
        finish(**send, Transfer::State::done);
      } else {
        state.to_stream.push_back(*send);
      }
      state.offered.erase(send);
    } else {  // data comes in the order in which it was accepted
      Transfer& receive = *state.streaming_in.front();
      receive.data.slice(receive.moved, header.bytes).copy_from(payload);
      receive.moved += header.bytes;
      if (receive.moved == receive.data.size()) {
        finish(receive, Transfer::State::done);
        state.streaming_in.pop_front();
      }
    }
    in.read.store(index + 1, std::memory_order_release);
    doorbell(peer).ring();
  }
}

bool Mailbox::write(int peer, const Header& header, const Bytes& payload) {
  Ring& out = ring(me_, peer);
  const uint64_t index = out.written.load(std::memory_order_relaxed);
  if (index - out.read.load(std::memory_order_acquire) == kCells) {
    return false;
  }
  if (!peers_[peer].committed) {
    region_.commit(cell_offset(me_, peer, 0), kCells * cell_bytes_);
    peers_[peer].committed = true;
  }
  std::byte* cell = memory_ + cell_offset(me_, peer, index);
  (new (cell) Header(header))->bytes = payload.size();
  payload.copy_to(cell + kHeaderBytes);
  out.written.store(index + 1, std::memory_order_release);
  doorbell(peer).ring();
  return true;
}

void Mailbox::write_to(int peer) {
  Peer& state = peers_[peer];
  for (; !state.to_accept.empty(); state.to_accept.pop_front()) {
    const std::shared_ptr<Transfer>& receive = state.to_accept.front();
    if (!write(peer, {.kind = Kind::accept, .id = receive->id}, {})) {
      return;
    }
    if (fits(*receive)) {
      finish(*receive, Transfer::State::done);
    } else {
      state.streaming_in.push_back(receive);
    }
  }
  for (; !state.to_offer.empty(); state.to_offer.pop_front()) {
    const std::shared_ptr<Transfer>& send = state.to_offer.front();
    const Header offer{.kind = Kind::offer, .tag = send->tag, .id = send->id, .label = send->label};
    if (!write(peer, offer, fits(*send) ? send->data : Bytes())) {
      return;
    }
    state.offered.push_back(send);
  }
  while (!state.to_stream.empty()) {
    Transfer& send = *state.to_stream.front();
    const Bytes chunk = send.data.slice(send.moved, capacity_);
    if (!write(peer, {.kind = Kind::data}, chunk)) {
      return;
    }
    send.moved += chunk.size();
    if (send.moved == send.data.size()) {
      finish(send, Transfer::State::done);
      state.to_stream.pop_front();
    }
  }
}

}  // namespace lockstep::shm
