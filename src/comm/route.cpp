#include "comm/route.hpp"

#include <array>
#include <cstring>

#include "watch/hash.hpp"

namespace lockstep::comm {
namespace {

using shm::Label;
using State = shm::Transfer::State;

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

// A message is a frame with the label and, if it fits, the data. Larger data goes beside the frame
// under a tag that includes the label, so that it can pair only with a receive that agrees.
class EngineRoute final : public Route {
 public:
  explicit EngineRoute(const Circle& circle) : circle_(circle) {}

  void start(const std::shared_ptr<Parcel>& parcel) override {
    const auto notes = std::make_shared<Notes>();
    parcel->notes = notes;
    const bool any = parcel->peer == Parcel::kAnySource;
    const int rank = any ? Engine::kAnySource : circle_.ranks[parcel->peer];
    const int tag = Engine::tag_for(watch::Hash(circle_.key, parcel->tag).value());
    const size_t length = sizeof(Label) + (parcel->sending ? riding(*parcel).size() : kRider);
    notes->frame.resize(length);
    if (parcel->sending) {
      std::memcpy(notes->frame.data(), &parcel->label, sizeof(Label));
      riding(*parcel).copy_to(notes->frame.data() + sizeof(Label));
      notes->frame_request = circle_.job->send(rank, tag, notes->frame);
    } else {
      notes->frame_request = circle_.job->engine().receive(rank, tag, notes->frame);
    }
    if (!any) {
      start_data(*parcel, *notes, rank);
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
    if (!parcel.sending) {
      const int rank = notes.frame_request->source();
      parcel.source =
          static_cast<int>(std::ranges::find(circle_.ranks, rank) - circle_.ranks.begin());
      std::memcpy(&parcel.offered, notes.frame.data(), sizeof(Label));
      if (parcel.offered != parcel.label) {
        parcel.state = State::mismatched;
        return;
      }
      riding(parcel).copy_from(notes.frame.data() + sizeof(Label));
      start_data(parcel, notes, rank);
    }
    if (finish(notes.data_request.get())) {
      parcel.state = State::done;
    }
  }

  bool moves_all() const override { return false; }

 private:
  static constexpr size_t kRider = 4096;

  struct Notes {
    std::timed_mutex mutex;
    std::vector<std::byte> frame;
    std::unique_ptr<Request> frame_request;
    std::unique_ptr<Request> data_request;
  };

  static shm::Bytes riding(const Parcel& parcel) {
    return parcel.data.size() <= kRider ? parcel.data : shm::Bytes();
  }

  void start_data(const Parcel& parcel, Notes& notes, int rank) const {
    if (parcel.data.size() <= kRider || notes.data_request) {
      return;
    }
    const int tag = Engine::tag_for(
        watch::Hash(circle_.key, parcel.tag, parcel.label.dtype, parcel.label.count).value());
    const std::span data(parcel.data.contiguous(), parcel.data.size());
    notes.data_request = parcel.sending ? circle_.job->send(rank, tag, data)
                                        : circle_.job->engine().receive(rank, tag, data);
  }

  const Circle& circle_;
};

}  // namespace

std::unique_ptr<Route> make_route(const Circle& circle) {
  if (circle.spans_hosts()) {
    return std::make_unique<EngineRoute>(circle);
  }
  return std::make_unique<SharedMemoryRoute>(circle);
}

}  // namespace lockstep::comm
