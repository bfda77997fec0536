// Snapshots that are hard to bring about with real processes, above all the innocent ones.

#include "watch/diagnosis.hpp"

#include <gtest/gtest.h>

#include "watch/text.hpp"

namespace lockstep::watch {
namespace {

class Diagnosis : public ::testing::Test {
 protected:
  Diagnosis() {
    for (Status& status : snapshot.statuses) {
      status.presence = Presence::running;
    }
  }

  Pending& waits(int rank, const CallId& id, std::vector<int> ranks) {
    Status& status = snapshot.statuses[rank];
    status.blocked = true;
    if (id.number != 0) {
      status.streams.push_back({id.stream, id.number, id.number - 1});
    } else {
      status.posted.push_back(id);
    }
    Pending& wait = status.waits.emplace_back();
    wait.id = id;
    wait.ranks = std::move(ranks);
    return wait;
  }

  Pending& in_collective(int rank, uint64_t stream, std::vector<int> ranks) {
    return waits(rank, {.stream = stream, .number = 1}, std::move(ranks));
  }

  std::optional<Fault> fault() const {
    const std::optional<Finding> finding = diagnose(snapshot);
    return finding ? std::optional(finding->failure.fault) : std::nullopt;
  }

  std::vector<Member> members{{0, 0, 10, "a"}, {1, 0, 11, "a"}, {2, 1, 12, "b"}, {3, 1, 13, "b"}};
  Snapshot snapshot{members, std::vector<Status>(4), 0};
};

TEST_F(Diagnosis, ACycleIsADeadlockOnlyOnceItCloses) {
  in_collective(0, 1, {0, 1});
  in_collective(1, 2, {1, 2});
  in_collective(3, 4, {0, 3});
  EXPECT_EQ(fault(), std::nullopt);
  in_collective(2, 3, {0, 2});
  EXPECT_EQ(fault(), Fault::deadlock);
  EXPECT_TRUE(
      diagnose(snapshot).value().failure.report.starts_with("ranks 0, 1 and 2 are waiting"));
}

TEST_F(Diagnosis, ARankWithABusyThreadBreaksTheCycle) {
  in_collective(0, 1, {0, 1});
  in_collective(1, 2, {0, 1});
  snapshot.statuses[1].blocked = false;
  EXPECT_EQ(fault(), std::nullopt);
}

TEST_F(Diagnosis, ACallThatAllHaveIssuedIsMerelySlow) {
  in_collective(0, 1, {0, 1});
  in_collective(1, 2, {0, 1});
  snapshot.statuses[1].streams.push_back({1, 1, 0});
  EXPECT_EQ(fault(), std::nullopt);
}

TEST_F(Diagnosis, AReceiveFromAnySourceNeedsJustOneFreeRank) {
  waits(0, {.role = Role::receive, .stream = 1}, {0, 1, 2});
  in_collective(1, 2, {0, 1});
  EXPECT_EQ(fault(), std::nullopt);
  in_collective(2, 3, {0, 2});
  EXPECT_EQ(fault(), Fault::deadlock);
}

TEST_F(Diagnosis, OnlyAPostedSendWithTheSameTagEndsAReceive) {
  waits(0, {.role = Role::receive, .stream = 1, .peer = 1, .tag = 5}, {0, 1});
  in_collective(1, 2, {0, 1});
  snapshot.statuses[1].posted = {{.role = Role::send, .stream = 1, .peer = 0, .tag = 4}};
  EXPECT_EQ(fault(), Fault::deadlock);
  snapshot.statuses[1].posted[0].tag = 5;
  EXPECT_EQ(fault(), std::nullopt);
}

TEST_F(Diagnosis, AMessageOnASlowLinkIsNeitherADeadlockNorALoss) {
  waits(0, {.role = Role::receive, .stream = 1, .peer = 2}, {0, 2});
  in_collective(2, 2, {0, 2});
  snapshot.statuses[2].tallies = {{.peer = 0, .sent = 1}};
  EXPECT_EQ(fault(), std::nullopt);
  snapshot.statuses[2].presence = Presence::left;
  EXPECT_EQ(fault(), std::nullopt);
  snapshot.statuses[0].tallies = {{.peer = 2, .received = 1}};
  EXPECT_EQ(fault(), Fault::peer_lost);
}

TEST_F(Diagnosis, ARankMayGoOnceItHasDoneItsPart) {
  in_collective(0, 1, {0, 1, 3}).missing = {1};
  in_collective(1, 1, {0, 1, 3}).missing = {0};
  snapshot.statuses[3].presence = Presence::dead;  // its last status was older than this call
  EXPECT_EQ(fault(), std::nullopt);
  snapshot.statuses[3].presence = Presence::left;
  EXPECT_EQ(fault(), Fault::peer_lost);
  snapshot.statuses[3].streams = {{1, 1, 1}};
  EXPECT_EQ(fault(), std::nullopt);
}

TEST_F(Diagnosis, ADeathBehindASlowRankIsFound) {
  in_collective(0, 1, {0, 1, 3}).missing = {1};
  snapshot.statuses[3].presence = Presence::dead;
  EXPECT_EQ(fault(), Fault::peer_lost);
}

TEST_F(Diagnosis, ABucketThatNoRoundNeedsAccusesNobody) {
  waits(0, {.role = Role::bucket, .stream = 1, .number = 1}, {0, 2}).missing = {2};
  snapshot.statuses[2].presence = Presence::dead;
  EXPECT_EQ(fault(), std::nullopt);
  waits(0, {.role = Role::round, .stream = 1, .number = 1}, {0, 2});
  EXPECT_EQ(fault(), Fault::peer_lost);
}

TEST(Text, NamesRanks) {
  EXPECT_EQ(name_ranks({3}), "rank 3");
  EXPECT_EQ(name_ranks({1, 0}), "ranks 0 and 1");
  EXPECT_EQ(name_ranks({0, 1, 2, 3, 4, 8, 9}), "ranks 0-4, 8 and 9");
}

}  // namespace
}  // namespace lockstep::watch
