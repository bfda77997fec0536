// Times rivals in turn, so that a noisy machine treats them alike.
#pragma once

#include <ATen/ATen.h>

#include <chrono>
#include <functional>
#include <lockstep/group.hpp>
#include <vector>

namespace bench {

template <typename Action>
double seconds_of(const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Does its work that many times, and returns the seconds that count.
using Rival = std::function<double(int64_t repeats)>;

/// Seconds for each repeat: the median over turns of the slowest rank's mean.
inline std::vector<double> race(const std::vector<Rival>& rivals, double seconds, int turns) {
  const lockstep::Group world = lockstep::world();
  const auto slowest = [&](double own) {
    const at::Tensor all = at::full({1}, own, at::kDouble);
    world.all_reduce(all, lockstep::ReduceOp::MAX);
    return all.item<double>();
  };
  std::vector<int64_t> repeats;
  for (const Rival& rival : rivals) {
    slowest(rival(3));
    const double each = slowest(seconds_of([&] { rival(3); })) / 3;
    repeats.push_back(1 + static_cast<int64_t>(seconds / turns / rivals.size() / each));
  }
  const at::Tensor times = at::empty({turns, std::ssize(rivals)}, at::kDouble);
  for (int turn = 0; turn < turns; ++turn) {
    for (int64_t index = 0; index < std::ssize(rivals); ++index) {
      times[turn][index] = slowest(rivals[index](repeats[index]) / repeats[index]);
    }
  }
  const at::Tensor medians = std::get<0>(times.median(0));
  return {medians.data_ptr<double>(), medians.data_ptr<double>() + rivals.size()};
}

}  // namespace bench
