// Every collective against a serial reference, at sizes around each algorithm's boundaries.

#include <atomic>
#include <set>

#include "ranks.hpp"

namespace lockstep::testing {
namespace {

using shm::Bytes;
using shm::Team;
using Floats = std::vector<float>;

/// Magnitudes vary so much that a sum in any other order has other bits.
Floats data(size_t salt, size_t count) {
  Floats values(count);
  auto state = static_cast<uint32_t>(salt * 7919 + count);
  for (float& value : values) {
    state = state * 1664525 + 1013904223;
    value = static_cast<float>(state >> 12) * (state % 3 == 0 ? -1e-3F : 1.7F);
  }
  return values;
}

Floats serial_sum(int ranks, size_t count, size_t stride = 1, size_t offset = 0) {
  Floats sum = data(offset, count);
  for (int rank = 1; rank < ranks; ++rank) {
    std::ranges::transform(sum, data(rank * stride + offset, count), sum.begin(), std::plus());
  }
  return sum;
}

std::vector<Bytes> views(std::vector<Floats>& lists) {
  std::vector<Bytes> all(lists.size());
  std::ranges::transform(lists, all.begin(), bytes_of<float>);
  return all;
}

struct Setting {
  int ranks;
  bool shrunk;
  bool processes;
};

class Collective : public ::testing::TestWithParam<Setting> {
 protected:
  using Check = std::function<void(Team&, PlainCall&, size_t count)>;

  static shm::Sizes sizes() {
    return GetParam().shrunk ? shm::Sizes{.small = 128, .whole = 512, .slot = 2048}
                             : shm::Sizes::for_ranks(GetParam().ranks);
  }

  static void at_every_size(const Check& check) {
    const auto ranks = static_cast<size_t>(GetParam().ranks);
    const size_t share = sizes().slot / ranks / 64 * 64;
    std::set<size_t> counts{0};
    for (const size_t bytes :
         {size_t{8}, Team::kTiny, Team::kTiny / ranks + 4, sizes().small, sizes().small / ranks,
          sizes().whole, share, share * ranks, sizes().slot, 2 * share * ranks}) {
      counts.insert({bytes / 4 - 1, bytes / 4, bytes / 4 + 1});
    }
    if (GetParam().shrunk) {
      counts.insert({5 * sizes().slot / 4 + 17, 9 * sizes().slot / 4});
    }
    (GetParam().processes ? on_processes : on_threads)(GetParam().ranks, [&](const auto& party) {
      Team team(party, sizes());
      for (const size_t count : counts) {
        SCOPED_TRACE(count);
        PlainCall call(count);
        check(team, call, count);
      }
    });
  }

  const shm::Reduction sum{shm::Dtype::float32, shm::ReduceOp::sum};
};

TEST_P(Collective, AllReduceSumsInRankOrder) {
  at_every_size([&](Team& team, PlainCall& call, size_t count) {
    Floats values = data(team.rank(), count);
    team.all_reduce(call, bytes_of(values), bytes_of(values), sum);
    EXPECT_EQ(values, serial_sum(team.size(), count));
  });
}

TEST_P(Collective, AllReduceAveragesScatteredPiecesIntoOneRank) {
  at_every_size([&](Team& team, PlainCall& call, size_t count) {
    const Floats own = data(team.rank(), count);
    std::vector<Floats> pieces;  // cut differently on each rank
    for (size_t at = 0, length = 1 + team.rank(); at < count;
         at += length, length = 2 * length + 1) {
      pieces.emplace_back(&own[at], own.data() + std::min(count, at + length));
    }
    const shm::Chain input(views(pieces));
    const bool keeps = std::cmp_equal(team.rank(), count % team.size());
    Floats result(count);
    team.all_reduce(call, input.bytes(), keeps ? bytes_of(result) : Bytes::discard(count * 4),
                    {shm::Dtype::float32, shm::ReduceOp::sum, team.size()});
    Floats expected = keeps ? serial_sum(team.size(), count) : Floats(count);
    for (float& value : expected) {
      value /= static_cast<float>(team.size());
    }
    EXPECT_EQ(result, expected);
  });
}

TEST_P(Collective, BroadcastFromEveryRoot) {
  at_every_size([](Team& team, PlainCall& call, size_t count) {
    const auto root = static_cast<int>(count % team.size());
    Floats values = data(team.rank(), count);
    team.broadcast(call, bytes_of(values), root);
    EXPECT_EQ(values, data(root, count));
  });
}

TEST_P(Collective, AllGatherOfUnequalParts) {
  at_every_size([](Team& team, PlainCall& call, size_t count) {
    std::vector<Floats> outputs;
    std::vector<Floats> expected;
    for (int rank = 0; rank < team.size(); ++rank) {
      expected.push_back(data(rank, count / (1 + rank % 3)));
      outputs.emplace_back(expected.back().size());
    }
    Floats own = expected[team.rank()];
    team.all_gather(call, bytes_of(own), views(outputs));
    EXPECT_EQ(outputs, expected);
  });
}

TEST_P(Collective, ReduceScatterOfUnequalParts) {
  at_every_size([&](Team& team, PlainCall& call, size_t count) {
    const auto length = [&](int rank) { return count / (1 + rank % 3); };
    std::vector<Floats> inputs(team.size());
    for (int rank = 0; rank < team.size(); ++rank) {
      inputs[rank] = data(team.rank() * 100 + rank, length(rank));
    }
    Floats output(length(team.rank()));
    team.reduce_scatter(call, views(inputs), bytes_of(output), sum);
    EXPECT_EQ(output, serial_sum(team.size(), output.size(), 100, team.rank()));
  });
}

TEST_P(Collective, AllToAllOfUnequalParts) {
  at_every_size([](Team& team, PlainCall& call, size_t count) {
    const auto part = [&](int from, int to) {
      return data(from * 100 + to, count / (1 + (from + 2 * to) % 3));
    };
    std::vector<Floats> inputs;
    std::vector<Floats> outputs;
    std::vector<Floats> expected;
    for (int rank = 0; rank < team.size(); ++rank) {
      inputs.push_back(part(team.rank(), rank));
      outputs.emplace_back(expected.emplace_back(part(rank, team.rank())).size());
    }
    team.all_to_all(call, views(inputs), views(outputs), {{}, count * 4});
    EXPECT_EQ(outputs, expected);
  });
}

TEST_P(Collective, MismatchIsFoundOnEveryRankBeforeAnyDataIsUsed) {
  at_every_size([&](Team& team, PlainCall& /*call*/, size_t count) {
    if (team.size() > 1) {
      PlainCall call(team.rank() == team.size() - 1 ? 1 : 2);
      Floats values = data(team.rank(), count);
      EXPECT_THROW(team.all_reduce(call, bytes_of(values), bytes_of(values), sum), Mismatch);
      EXPECT_EQ(values, data(team.rank(), count));
    }
  });
}

std::vector<Setting> settings() {
  std::vector<Setting> all;
  for (const int ranks : {1, 2, 3, 5, 8}) {
    all.push_back({ranks, true, false});
    all.push_back({ranks, false, false});
#ifndef __SANITIZE_THREAD__
    all.push_back({ranks, true, true});
#endif
  }
  return all;
}

INSTANTIATE_TEST_SUITE_P(Team, Collective, ::testing::ValuesIn(settings()), [](const auto& test) {
  return std::to_string(test.param.ranks) + (test.param.processes ? "Processes" : "Threads") +
         (test.param.shrunk ? "Shrunk" : "");
});

TEST(Barrier, NoRankLeavesBeforeAllHaveCome) {
  for (const int ranks : {1, 2, 3, 5, 8}) {
    std::atomic<int> arrivals = 0;
    on_threads(ranks, [&](const shm::Party& party) {
      Team team(party, shm::Sizes::for_ranks(ranks));
      PlainCall call;
      for (int round = 1; round <= 200; ++round) {
        if (round % 50 == party.me) {  // long enough for the others to fall asleep
          std::this_thread::sleep_for(std::chrono::milliseconds(5));
        }
        ++arrivals;
        team.barrier(call);
        ASSERT_GE(arrivals, round * ranks);
      }
    });
  }
}

TEST(Barrier, ALongWaitNamesWhoIsMissingAndCanBeEnded) {
  std::atomic<int> waiting = 0;
  on_threads(4, [&](const shm::Party& party) {
    Team team(party, shm::Sizes::for_ranks(4));
    PlainCall call;
    call.on_tick = [](std::span<const int> missing) {
      if (std::ranges::equal(missing, std::vector{1, 3})) {
        throw std::runtime_error("gave up");
      }
    };
    if (party.me % 2 == 0) {
      EXPECT_THROW(team.barrier(call), std::runtime_error);
      ++waiting;
    }
  });
  EXPECT_EQ(waiting, 2);
}

}  // namespace
}  // namespace lockstep::testing
