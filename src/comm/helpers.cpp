#include "comm/helpers.hpp"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "watch/census.hpp"

namespace lockstep::comm {

struct Helpers::State {
  void serve() {
    watch::census::become_helper();
    std::unique_lock lock(mutex);
    while (wanted.wait_for(lock, std::chrono::seconds(5), [&] { return !tasks.empty(); })) {
      std::function<void()> task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      task();
      task = nullptr;  // may release a tensor, and so wait for Python's lock
      lock.lock();
      if (--unfinished == 0) {
        idle.notify_all();
      }
    }
    --threads;
  }

  std::mutex mutex;
  std::condition_variable wanted;
  std::condition_variable idle;
  std::deque<std::function<void()>> tasks;
  size_t unfinished = 0;
  size_t threads = 0;
};

Helpers::Helpers() : state_(std::make_shared<State>()) {}

void Helpers::run_quietly(std::function<void()> task) {
  std::unique_lock lock(state_->mutex);
  if (state_->unfinished == state_->threads) {
    std::thread([state = state_] { state->serve(); }).detach();
    ++state_->threads;
  }
  state_->tasks.push_back(std::move(task));
  ++state_->unfinished;
  lock.unlock();
  state_->wanted.notify_one();
}

void Helpers::run(std::function<void()> task) {
  run_quietly(watch::census::counted(std::move(task)));
}

bool Helpers::drain(std::chrono::milliseconds limit) {
  std::unique_lock lock(state_->mutex);
  return state_->idle.wait_for(lock, limit, [&] { return state_->unfinished == 0; });
}

}  // namespace lockstep::comm
