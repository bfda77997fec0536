#include "comm/device_engine.hpp"

#include "comm/operations.hpp"
#include "comm/streams.hpp"
#include "comm/tensors.hpp"
#include "watch/archive.hpp"
#include "watch/language.hpp"
#include "watch/settings.hpp"
#include "watch/text.hpp"

namespace lockstep::comm {
namespace {

using watch::concat;

/// What each rank says of its device.
struct Seat {
  std::string identity;
  std::string device;
  std::string better;  // a device that would be this rank's alone, if the host has enough
  std::string site;
  bool wants_host = false;

  static auto fields(auto& s) {
    return std::tie(s.identity, s.device, s.better, s.site, s.wants_host);
  }
};

Seat own_seat(const Circle& circle, c10::Device device, std::string identity) {
  const std::string route = watch::setting("LOCKSTEP_GPU_ROUTE");
  TORCH_CHECK_VALUE(route.empty() || route == "auto" || route == "host",
                    "LOCKSTEP_GPU_ROUTE has to be auto or host, not '", route, "'");
  const std::vector<watch::Member>& members = circle.job->watch().members();
  const auto me = members.begin() + circle.job->watch().rank();
  const auto place = std::ranges::count(members.begin(), me, me->host, &watch::Member::host);
  const bool enough =
      device_count(device.type()) >= std::ranges::count(members, me->host, &watch::Member::host);
  return {std::move(identity), device.str(),
          enough && place != device.index() ? concat(c10::Device(device.type()), ':', place) : "",
          watch::language().call_site(), route == "host"};
}

struct Sender {
  std::weak_ptr<DeviceEngine::SendRest> send_rest;
  std::weak_ptr<Channel> channel;
};

Sender the_sender(const std::optional<Sender>& successor = {}) {
  static std::mutex mutex;
  static Sender sender;
  const std::scoped_lock lock(mutex);
  return sender = successor.value_or(sender);
}

/// A call whose signature the transport is not to compare.
class Unsigned final : public shm::Call {
 public:
  explicit Unsigned(Wait& wait) : Call(0), wait_(wait) {}

  void waiting_for(std::span<const int> ranks) override { wait_.waiting_for(ranks); }
  [[noreturn]] void mismatched() override { wait_.mismatched(); }
  [[noreturn]] void disconnected(std::span<const int> ranks) override { wait_.disconnected(ranks); }

 private:
  Wait& wait_;
};

/// Some of Gloo's works end only inside wait(), which cannot be interrupted. So a helper calls
/// that.
class Driven final : public c10d::Work {
 public:
  explicit Driven(WorkPtr inner) : inner_(std::move(inner)) {}

  std::vector<at::Tensor> result() override { return inner_->result(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return inner_->getFuture(); }

  void drive() {
    try {
      inner_->wait();
      finish();
    } catch (...) {
      finish(std::current_exception());
    }
  }

 private:
  WorkPtr inner_;
};

}  // namespace

DeviceEngine::DeviceEngine(Circle circle, EngineOffer offer) : offer_(std::move(offer)) {
  circle.title += concat(" (", c10::Device(offer_.type), ')');
  channel_ = shm::make_process_local<Channel>(circle, watch::Role::collective);
  flights_ = shm::make_process_local<Flights>(circle.derive(1));
}

bool DeviceEngine::carries(c10::Device device, Timeout timeout) {
  if (route_ == Route::unsettled) {
    const std::scoped_lock lock(settling_);
    if (route_ == Route::unsettled) {
      route_ = settle(device, timeout);
    }
  }
  return route_ == Route::engine;
}

DeviceEngine::Route DeviceEngine::settle(c10::Device device, Timeout timeout) {
  const Circle& circle = channel_->circle();
  circle.job->watch().check();
  TORCH_CHECK(offer_.make, "the process group has been destroyed");
  const Seat own =
      own_seat(circle, device, offer_.identify ? offer_.identify(device) : concat(circle.me));
  std::vector<Seat> seats;
  channel_->run(
      {.operation = "route", .title = "its first call on the device"}, timeout,
      [&](shm::Collectives& ranks, Wait& wait) {
        for (const std::string& bytes : ops::gather_strings(ranks, wait, watch::encode(own))) {
          seats.push_back(watch::decode<Seat>(bytes));
        }
      });
  if (std::ranges::any_of(seats, &Seat::wants_host)) {
    return Route::host;
  }
  std::vector<watch::Row> rows;
  bool needlessly = false;
  for (int member = 0; member < circle.size(); ++member) {
    const Seat& seat = seats[member];
    if (std::ranges::count(seats, seat.identity, &Seat::identity) > 1) {
      needlessly |= !seat.better.empty();
      rows.push_back(
          {circle.global_rank(member),
           concat("on ", seat.device, seat.better.empty() ? "" : ", and should use ", seat.better),
           seat.site});
    }
  }
  if (needlessly) {
    watch::raise({watch::Fault::mismatch,
                  "ranks share a device, although their host has one for each." +
                      watch::tabulate(rows) +
                      "\nCall lockstep.init() or torch.cuda.set_device(LOCAL_RANK) before making "
                      "tensors. To share it on purpose, set LOCKSTEP_GPU_ROUTE=host."});
  }
  if (!rows.empty()) {
    return Route::host;
  }
  c10::intrusive_ptr<c10d::Backend> backend = offer_.make();
  TORCH_CHECK_VALUE(
      backend && backend->getRank() == circle.me && backend->getSize() == circle.size(),
      "an engine has to be a backend in which this process is rank ", circle.me, " of ",
      circle.size());
  backend_ = std::move(backend);
  device_ = device;
  return Route::engine;
}

bool DeviceEngine::takes_a_sender() const {
  return offer_.exclusive && the_sender().send_rest.expired();
}

void DeviceEngine::set_sender(std::weak_ptr<SendRest> send_rest) {
  the_sender(Sender{std::move(send_rest), channel_});
}

bool DeviceEngine::announce(shm::Collectives& ranks, Wait& wait, const Signature& signature) {
  const auto hash = static_cast<int64_t>(wait.signature());
  std::array<int64_t, 4> most{signature.early ? 1 : 0, signature.early ? 0 : 1, hash, ~hash};
  const shm::Bytes bytes(most.data(), sizeof(most));
  Unsigned call(wait);
  ranks.all_reduce(call, bytes, bytes, {kernel_dtype(at::kLong), shm::ReduceOp::max});
  const auto [some_bucket, some_other, highest, not_lowest] = most;
  if (some_bucket == some_other) {
    return false;
  }
  if (highest != ~not_lowest) {
    wait.mismatched();
  }
  return true;
}

WorkPtr DeviceEngine::run(const Signature& signature, Timeout timeout, const Start& start,
                          bool finish, const Body& check) {
  const Sender sender = the_sender();
  if (const auto send_rest = sender.send_rest.lock()) {
    const std::shared_ptr<Channel> theirs = sender.channel.lock();
    if (theirs && (*send_rest)() && theirs != channel_) {
      theirs->drain();
    }
  }
  Flight flight;
  while (flight.number == 0) {
    channel_->run(signature, timeout, [&](shm::Collectives& ranks, Wait& wait) {
      if (announce(ranks, wait, signature)) {
        if (check) {
          check(ranks, wait);
        }
        flight = launch(signature, timeout, start);
      }
    });
  }
  if (finish) {
    this->finish(flight);
  }
  return flight.work;
}

Flight DeviceEngine::launch(const Signature& signature, Timeout timeout, const Start& start) {
  drained_ = false;
  return flights_->add(signature, timeout, [&]() -> WorkPtr {
    if (!device_.is_cpu()) {
      return start(*backend_);
    }
    auto work = c10::make_intrusive<Driven>(start(*backend_));
    channel_->circle().job->helpers().run_quietly([work] { work->drive(); });
    return work;
  });
}

// On a device, wait() only makes the current stream wait.
void DeviceEngine::finish(const Flight& flight) {
  if (device_.is_cpu()) {
    flights_->await(flight);
  }
  flight.work->wait();
}

void DeviceEngine::drain() {
  flights_->drain();
  drained_ = channel_->circle().job->watch().healthy();
}

void DeviceEngine::close() {
  channel_->close();
  if (!flights_->close()) {
    return;
  }
  offer_.make = nullptr;  // these may hold Python's objects
  offer_.identify = nullptr;
  if (route_ == Route::engine && offer_.exclusive) {
    drained_ ? backend_->shutdown() : backend_->abort();
  }
}

}  // namespace lockstep::comm
