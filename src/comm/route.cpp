#include "comm/route.hpp"

#include <cstring>

#include "watch/hash.hpp"

namespace lockstep::comm {
namespace {

using shm::Label;
using shm::Transfer;

class SharedMemoryRoute final : public Route {
 public:
  explicit SharedMemoryRoute(const Circle& circle)
      : mailbox_(circle.party(), shm::Mailbox::cell_bytes_for(circle.size())) {}

  void start(const std::shared_ptr<Parcel>& parcel) override { mailbox_.post(parcel); }

  void await(Parcel& parcel, shm::Patience patience, const Tick& tick) override {
    const auto ended = [&] {
      mailbox_.progress();
      return parcel.ended();
    };
    mailbox_.doorbell().wait(patience, ended, tick);
  }

  bool moves_all() const override { return true; }
  void close() override { mailbox_.abandon(); }

 private:
  shm::Mailbox mailbox_;
};

// A message is a frame with the label and, if they fit, the data. Larger data follow under a tag of
// their own, which the receiver learns from the frame, and asks for only if the labels agree.
class EngineRoute final : public Route {
 public:
  explicit EngineRoute(const Circle& circle) : circle_(circle) {}

  void start(const std::shared_ptr<Parcel>& parcel) override {
    const auto notes = std::make_shared<Notes>();
    parcel->notes = notes;
    const int rank =
        parcel->peer == Parcel::kAnySource ? Engine::kAnySource : circle_.ranks[parcel->peer];
    const int tag = Engine::tag_for(watch::Hash(circle_.key, parcel->tag).value());
    const size_t length = sizeof(Header) + (parcel->sending ? riding(*parcel).size() : kRider);
    notes->frame = std::make_unique_for_overwrite<std::byte[]>(length);
    if (!parcel->sending) {
      notes->frame_request = circle_.job->engine().receive(rank, tag, {notes->frame.get(), length});
      return;
    }
    const Header header{parcel->label,
                        Engine::tag_for(watch::Hash(circle_.key, "data", sent_++).value())};
    std::memcpy(notes->frame.get(), &header, sizeof header);
    riding(*parcel).copy_to(notes->frame.get() + sizeof header);
    notes->frame_request = circle_.job->send(rank, tag, {notes->frame.get(), length});
    if (!fits(*parcel)) {
      notes->data_request =
          circle_.job->send(rank, static_cast<int>(header.data_tag), whole(*parcel));
    }
  }

  void await(Parcel& parcel, shm::Patience /*patience*/, const Tick& tick) override {
    Notes& notes = *static_cast<Notes*>(parcel.notes.get());
    std::unique_lock lock(notes.mutex, std::defer_lock);
    while (!lock.try_lock_for(shm::kTick)) {
      tick();
    }
    const auto finish = [&](Request* request) {
      Request::State state = Request::State::done;
      while (request != nullptr && (state = request->await()) == Request::State::pending) {
        tick();
      }
      parcel.broken = state == Request::State::broken;
      return !parcel.broken;
    };
    if (parcel.ended() || !finish(notes.frame_request.get())) {
      return;
    }
    const int rank = parcel.sending ? circle_.ranks[parcel.peer] : notes.frame_request->source();
    if (!parcel.sending && !notes.data_request) {
      Header header{};
      std::memcpy(&header, notes.frame.get(), sizeof header);
      parcel.source =
          static_cast<int>(std::ranges::find(circle_.ranks, rank) - circle_.ranks.begin());
      parcel.offered = header.label;
      if (parcel.offered != parcel.label) {
        parcel.state = Transfer::State::mismatched;
        return;
      }
      riding(parcel).copy_from(notes.frame.get() + sizeof header);
      if (!fits(parcel)) {
        notes.data_request =
            circle_.job->engine().receive(rank, static_cast<int>(header.data_tag), whole(parcel));
      }
    }
    if (finish(notes.data_request.get())) {
      circle_.job->watch().count_message(rank, parcel.sending);
      parcel.state = Transfer::State::done;
    }
  }

  bool moves_all() const override { return false; }

 private:
  static constexpr size_t kRider = size_t{64} << 10;

  struct Header {
    Label label;
    int64_t data_tag;
  };
  struct Notes {
    std::timed_mutex mutex;
    std::unique_ptr<std::byte[]> frame;
    std::unique_ptr<Request> frame_request;
    std::unique_ptr<Request> data_request;
  };

  static bool fits(const Parcel& parcel) { return parcel.data.size() <= kRider; }
  static shm::Bytes riding(const Parcel& parcel) {
    return fits(parcel) ? parcel.data : shm::Bytes();
  }
  static std::span<std::byte> whole(const Parcel& parcel) {
    return {parcel.data.contiguous(), parcel.data.size()};
  }

  const Circle& circle_;
  std::atomic<uint64_t> sent_{0};
};

}  // namespace

std::unique_ptr<Route> make_route(const Circle& circle) {
  if (circle.spans_hosts()) {
    return std::make_unique<EngineRoute>(circle);
  }
  return std::make_unique<SharedMemoryRoute>(circle);
}

}  // namespace lockstep::comm
