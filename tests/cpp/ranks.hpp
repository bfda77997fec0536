// Runs a test's body on several ranks that share an arena.
#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <functional>
#include <numeric>
#include <stdexcept>
#include <thread>
#include <vector>

#include "shm/team.hpp"

namespace lockstep::testing {

struct Mismatch : std::exception {};

class PlainCall final : public shm::Call {
 public:
  explicit PlainCall(uint64_t signature = 1) : Call(signature) {}

  void waiting_for(std::span<const int> ranks) override {
    if (on_tick) {
      on_tick(ranks);
    } else if (++ticks_ > 6000) {
      throw std::runtime_error("the call hangs");
    }
  }
  [[noreturn]] void mismatched() override { throw Mismatch(); }
  [[noreturn]] void disconnected(std::span<const int> /*ranks*/) override { std::abort(); }

  std::function<void(std::span<const int>)> on_tick;

 private:
  int ticks_ = 0;
};

using Body = std::function<void(const shm::Party&)>;

inline shm::Party party_of(std::shared_ptr<shm::Arena> arena, int ranks, int me) {
  shm::Party party{std::move(arena), 7, std::vector<int>(ranks), me,
                   ranks <= 2 ? shm::Patience::roomy() : shm::Patience::crowded()};
  std::iota(party.ranks.begin(), party.ranks.end(), 0);
  return party;
}

/// Threads share one mapping of each region, so ThreadSanitizer sees every access to it.
inline void on_threads(int ranks, const Body& body) {
  const auto arena = shm::Arena::create(0);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int me = 0; me < ranks; ++me) {
    threads.emplace_back([&, me] { body(party_of(arena, ranks, me)); });
  }
}

/// Runs `body` in a child that has opened the arena for itself.
inline pid_t fork_with(const shm::Arena& arena,
                       const std::function<void(std::shared_ptr<shm::Arena>)>& body) {
  const int inherited = dup(arena.segment().file().get());
  const pid_t child = fork();
  if (child == 0) {
    body(std::make_shared<shm::Arena>(shm::Segment(shm::Descriptor(inherited, "inherit"))));
    std::fflush(nullptr);
    _exit(::testing::Test::HasFailure() ? 1 : 0);
  }
  close(inherited);
  return child;
}

inline void on_processes(int ranks, const Body& body) {
  const auto arena = shm::Arena::create(0);
  std::vector<pid_t> children;
  children.reserve(ranks);
  std::fflush(nullptr);
  for (int me = 0; me < ranks; ++me) {
    children.push_back(fork_with(*arena, [&](const auto& own) { body(party_of(own, ranks, me)); }));
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
}

template <typename T>
shm::Bytes bytes_of(std::vector<T>& values) {
  return {values.data(), values.size() * sizeof(T)};
}

}  // namespace lockstep::testing
