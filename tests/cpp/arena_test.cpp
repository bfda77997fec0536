#include <sys/stat.h>

#include <array>
#include <csignal>
#include <list>

#include "ranks.hpp"
#include "shm/handover.hpp"
#include "watch/board.hpp"

namespace lockstep::testing {
namespace {

using namespace std::chrono_literals;
using shm::Arena;
using shm::Region;
using watch::Presence;

struct stat file_of(const Arena& arena) {
  struct stat file{};
  fstat(arena.segment().file().get(), &file);
  return file;
}

TEST(Arena, ARegionCostsNothingUntilCommittedAndIsFreedByItsLastUser) {
  const auto arena = Arena::create(0);
  const auto before = file_of(*arena).st_blocks;
  auto first = std::make_unique<Region>(arena, 1, 1 << 20, 2);
  EXPECT_EQ(file_of(*arena).st_blocks, before);
  first->commit(0, 1 << 20);
  first->data()[5] = std::byte{9};
  first.reset();  // before the second user has even opened it
  EXPECT_GT(file_of(*arena).st_blocks, before);
  EXPECT_EQ(Region(arena, 1, 1 << 20, 2).data()[5], std::byte{9});
  EXPECT_EQ(file_of(*arena).st_blocks, before);

  const auto length = file_of(*arena).st_size;
  EXPECT_EQ(Region(arena, 2, 1 << 19, 1).data()[5], std::byte{0});
  EXPECT_EQ(file_of(*arena).st_size, length);
}

TEST(Arena, RefusesRegionsBeyondItsLimit) {
  const auto arena = Arena::create(0);
  std::list<Region> regions;
  for (size_t key = 0; key < Arena::kMaxRegions; ++key) {
    regions.emplace_back(arena, key, 1, 1);
  }
  EXPECT_THROW(Region(arena, Arena::kMaxRegions, 1, 1), std::runtime_error);
}

TEST(Handover, PassesTheVerySameMemory) {
  const auto arena = Arena::create(1);
  const shm::Giver giver;
  EXPECT_FALSE(shm::Taker::connect(giver.address() + "x"));
  EXPECT_FALSE(giver.give(arena->segment().file(), 1ms));
  const auto taker = shm::Taker::connect(giver.address());
  EXPECT_FALSE(taker.value().take(1ms));
  EXPECT_TRUE(giver.give(arena->segment().file(), 1s));
  const Arena taken{shm::Segment(taker.value().take(1s).value())};
  *arena->front() = std::byte{3};
  EXPECT_EQ(*taken.front(), std::byte{3});
}

TEST(Handover, RefusesWhoeverKnowsOnlyTheSocketsName) {
  const auto arena = Arena::create(1);
  const shm::Giver giver;
  const std::string name = giver.address().substr(giver.address().find('@'));
  for (const std::string& said : {name, "1" + name, std::string(5000, '\xff') + name}) {
    const auto stranger = shm::Taker::connect(said);
    EXPECT_FALSE(giver.give(arena->segment().file(), 1s));
    EXPECT_THROW(stranger.value().take(1s), std::runtime_error);
  }
  const auto rank = shm::Taker::connect(giver.address());
  EXPECT_TRUE(giver.give(arena->segment().file(), 1s));
}

TEST(Handover, IsForTheSameUserOnly) {
  if (geteuid() != 0) {
    GTEST_SKIP() << "needs the privilege to become another user";
  }
  const auto arena = Arena::create(1);
  const shm::Giver giver;
  const pid_t stranger = fork();
  if (stranger == 0) {
    _exit(setuid(65534) == 0 && !shm::Taker::connect(giver.address()) ? 0 : 1);
  }
  EXPECT_FALSE(giver.give(arena->segment().file(), 10s));
  int status = -1;
  waitpid(stranger, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Board, SeesADeathAlthoughAForkedChildLivesOn) {
  const auto arena = watch::Board::create_arena({{0, 0, 1, "here"}});
  const watch::Board board(arena);
  std::array<int, 2> keep_alive{};
  std::array<int, 2> ready{};
  ASSERT_EQ(pipe(keep_alive.data()), 0);
  ASSERT_EQ(pipe(ready.data()), 0);
  const pid_t rank = fork_with(*arena, [&](const auto& own) {
    close(keep_alive[1]);
    watch::Board theirs(own);
    theirs.occupy(0);
    if (fork() != 0) {
      EXPECT_EQ(write(ready[1], "", 1), 1);
    }
    char byte = 0;
    EXPECT_EQ(read(keep_alive[0], &byte, 1), 0);
    _exit(0);
  });
  char byte = 0;
  ASSERT_EQ(read(ready[0], &byte, 1), 1);
  EXPECT_FALSE(board.read(0).gone());
  kill(rank, SIGKILL);
  waitpid(rank, nullptr, 0);
  EXPECT_EQ(board.read(0).presence, Presence::dead);
  for (const int descriptor : {keep_alive[0], keep_alive[1], ready[0], ready[1]}) {
    close(descriptor);
  }
}

TEST(Board, AStatusIsNeverReadHalfWritten) {
  watch::Board board(watch::Board::create_arena({{0, 0, 1, "here"}}));
  std::atomic<bool> done = false;
  const std::jthread writer([&] {
    board.occupy(0);
    for (uint64_t round = 0; round < 3000; ++round) {
      watch::Status status;
      status.progress = {round, 0, std::string(round, static_cast<char>('a' + round % 26))};
      board.publish(0, status);
    }
    board.vacate(0);
    done = true;
  });
  while (!done) {
    const watch::Progress seen = board.read(0).progress;
    ASSERT_EQ(seen.site, std::string(seen.rounds, static_cast<char>('a' + seen.rounds % 26)));
  }
  EXPECT_EQ(board.read(0).presence, Presence::left);
}

}  // namespace
}  // namespace lockstep::testing
