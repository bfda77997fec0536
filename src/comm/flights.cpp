#include "comm/flights.hpp"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

namespace lockstep::comm {
namespace {

using namespace std::chrono_literals;
using shm::Clock;

constexpr auto kLook = 50ms;
/// A healthy device may be this far behind its host.
constexpr auto kSlow = 500ms;
/// For the program to raise the job's failure by itself.
constexpr auto kGrace = 2s;

/// Otherwise, asking about an event spoils a CUDA graph that another thread is capturing.
void stay_out_of_graph_captures() {
  constexpr int kThreadLocal = 1;
  if (void* exchange = dlsym(RTLD_DEFAULT, "cudaThreadExchangeStreamCaptureMode")) {
    int mode = kThreadLocal;
    reinterpret_cast<int (*)(int*)>(exchange)(&mode);
  }
}

}  // namespace

Flights::Flights(const Circle& circle)
    : circle_(circle), stream_(circle.job->watch(), circle.key, circle.title, circle.ranks) {}

Flight Flights::add(const Signature& signature, Timeout timeout,
                    const std::function<WorkPtr()>& start) {
  std::unique_lock lock(mutex_);
  stream_.check();
  const Flight flight{start(), signature, timeout, stream_.issue(), Clock::now()};
  const std::optional<Flight> earlier = std::exchange(latest_, flight);
  if (!std::exchange(followed_, true)) {
    circle_.job->helpers().run_quietly([self = shared_from_this()] { self->follow(); });
  }
  lock.unlock();  // releasing a tensor may wait for Python's lock
  return flight;
}

std::optional<Flight> Flights::latest() {
  const std::scoped_lock lock(mutex_);
  return latest_;
}

void Flights::land(const Flight& flight) {
  const std::scoped_lock lock(mutex_);
  stream_.finish(landed_ = std::max(landed_, flight.number));
  if (latest_ && latest_->number == flight.number) {
    latest_.reset();
  }
}

void Flights::await(const Flight& flight, const std::string* site) {
  Wait wait(stream_,
            {.role = watch::Role::collective, .stream = stream_.id(), .number = flight.number},
            flight.signature, flight.timeout, site);
  Clock::time_point tick = Clock::now() + shm::kTick;
  for (auto pause = 20us; !flight.work->isCompleted();
       pause = std::min(pause + pause / 4, 5000us)) {
    std::this_thread::sleep_for(pause);
    if (Clock::now() >= tick) {
      wait.waiting_for(circle_.ranks);
      tick = Clock::now() + shm::kTick;
    }
  }
  land(flight);
}

void Flights::drain() {
  if (const std::optional<Flight> flight = latest()) {
    await(*flight);
  }
}

void Flights::follow() {
  stay_out_of_graph_captures();
  const std::string no_site;
  for (;;) {
    std::this_thread::sleep_for(kLook);
    std::unique_lock lock(mutex_);
    if (!latest_ || closed_) {
      followed_ = false;
      return;
    }
    const Flight flight = *latest_;
    lock.unlock();
    try {
      if (Clock::now() - flight.start >= kSlow || flight.work->isCompleted()) {
        await(flight, &no_site);
      }
    } catch (const std::exception& error) {
      give_up(flight, error.what());
      land(flight);
    }
  }
}

void Flights::give_up(const Flight& flight, const std::string& report) {
  const auto over = [&] {
    try {
      return closed_ || flight.work->isCompleted();
    } catch (const std::exception&) {  // the device has failed, which the program will hear of
      return true;
    }
  };
  for (const Clock::time_point end = Clock::now() + kGrace; !over();) {
    if (Clock::now() >= end) {
      std::fprintf(stderr, "lockstep: %s\nThe device is stuck in %s, so this process ends.\n",
                   report.c_str(), flight.signature.describe().c_str());
      std::_Exit(1);
    }
    std::this_thread::sleep_for(kLook);
  }
}

bool Flights::close() {
  std::optional<Flight> last;
  const std::scoped_lock lock(mutex_);
  last.swap(latest_);
  stream_.close();
  return !closed_.exchange(true);
}

}  // namespace lockstep::comm
