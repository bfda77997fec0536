#include "comm/gossip.hpp"

#include <map>
#include <thread>
#include <utility>

#include "shm/time.hpp"
#include "watch/archive.hpp"
#include "watch/board.hpp"

namespace lockstep::comm {
namespace {

using namespace std::chrono_literals;
using State = Request::State;

constexpr int kMessageTag = 0;  // on the own engine
constexpr int kFlushTag = 0;    // on the data engine
constexpr int kFlushedTag = 1;
constexpr auto kFarewell = 1s;

/// A message is a length and that many bytes. One of length 0 announces a flush.
std::string frame(const std::string& bytes) { return watch::encode(bytes.size()) + bytes; }

size_t most_ranks_on_a_host(const std::vector<watch::Member>& members) {
  std::map<int, size_t> counts;
  size_t most = 0;
  for (const watch::Member& member : members) {
    most = std::max(most, ++counts[member.host]);
  }
  return most;
}

}  // namespace

Gossip::Gossip(std::unique_ptr<Engine> own, Engine& data, const std::vector<watch::Member>& members,
               int host)
    : own_(std::move(own)),
      data_(data),
      longest_message_((most_ranks_on_a_host(members) + 1) * watch::Board::kStatusBytes),
      peers_(members.size()) {
  for (int rank = 0; std::cmp_less(rank, members.size()); ++rank) {
    if (members[rank].host != host) {
      remote_ranks_.push_back(rank);
    }
  }
}

State Gossip::finish(Request& request) const {
  State state = State::pending;
  while (state == State::pending && !stopping_) {
    state = request.await();
  }
  return state;
}

void Gossip::listen(Deliver deliver) {
  listener_.run_quietly([this, deliver = std::move(deliver)] {
    const auto buffer = std::make_unique_for_overwrite<char[]>(longest_message_);
    const auto next = [&] {
      return own_->receive(Engine::kAnySource, kMessageTag,
                           std::as_writable_bytes(std::span(buffer.get(), longest_message_)));
    };
    for (std::unique_ptr<Request> request = next(); !stopping_;) {
      const State state = finish(*request);
      if (state == State::done) {
        const int from = request->source();
        const auto bytes = watch::decode<std::string>({buffer.get(), longest_message_});
        request = next();
        bytes.empty() ? confirm_flush(from) : deliver(from, watch::decode<watch::Message>(bytes));
      } else if (state == State::broken) {  // a sender died half-way
        std::this_thread::sleep_for(shm::kTick);
        request = next();
      }
    }
  });
}

void Gossip::post(const std::vector<int>& ranks, std::string bytes) {
  if (stopping_ || bytes.size() > longest_message_) {
    return;
  }
  const auto kept = std::make_shared<std::string>(std::move(bytes));
  std::vector<std::shared_ptr<Request>> requests;
  for (const int rank : ranks) {
    requests.push_back(own_->send(rank, kMessageTag, std::as_bytes(std::span(*kept))));
    ++peers_[rank].sending;
  }
  senders_.run_quietly([this, ranks, kept, requests = std::move(requests)]() mutable {
    for (size_t i = 0; i < ranks.size(); ++i) {
      if (finish(*std::exchange(requests[i], nullptr)) == State::broken) {
        peers_[ranks[i]].broken = true;
      }
      --peers_[ranks[i]].sending;
    }
  });
}

void Gossip::send(int rank, const watch::Message& message) {
  post({rank}, frame(watch::encode(message)));
}

void Gossip::announce(const watch::Message& message) {
  post(remote_ranks_, frame(watch::encode(message)));
}

Gossip::Link Gossip::link(int rank) const {
  const Peer& peer = peers_[rank];
  if (peer.broken) {
    return Link::broken;
  }
  return peer.sending > 0 ? Link::busy : Link::idle;
}

void Gossip::tick() {
  own_->tick();
  data_.tick();
}

// A byte follows the data on its connection, and the peer sends one back when that has arrived.
void Gossip::flush(const std::vector<int>& ranks) {
  post(ranks, frame({}));
  std::vector<std::byte> bytes(ranks.size() + 1);
  std::vector<std::unique_ptr<Request>> requests;
  for (size_t i = 0; i < ranks.size(); ++i) {
    requests.push_back(data_.receive(ranks[i], kFlushedTag, {&bytes[i], 1}));
    requests.push_back(data_.send(ranks[i], kFlushTag, {&bytes.back(), 1}));
  }
  const auto deadline = shm::Clock::now() + kFarewell;
  for (const auto& request : requests) {
    while (request->await() == State::pending && shm::Clock::now() < deadline) {
    }
  }
}

void Gossip::confirm_flush(int rank) {
  senders_.run_quietly([this, rank] {
    std::byte byte{};
    if (finish(*data_.receive(rank, kFlushTag, {&byte, 1})) == State::done) {
      finish(*data_.send(rank, kFlushedTag, {&byte, 1}));
    }
  });
}

void Gossip::stop() {
  senders_.drain(kFarewell);
  stopping_ = true;
  while (!listener_.drain(1ms) || !senders_.drain(1ms)) {
    tick();
  }
}

}  // namespace lockstep::comm
