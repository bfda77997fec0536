#include "watch/board.hpp"

#include <sched.h>

#include <array>
#include <atomic>
#include <fstream>
#include <mutex>
#include <thread>

#include "shm/robust_mutex.hpp"
#include "shm/time.hpp"
#include "watch/archive.hpp"
#include "watch/text.hpp"

namespace lockstep::watch {
namespace {

using namespace std::chrono_literals;
using shm::Clock;

constexpr auto kStale = 400ms;
constexpr auto kLease = 200ms;
constexpr size_t kReportBytes = size_t{60} << 10;

/// Bytes that one process writes and others read, without a lock that a stopped process could hold.
template <size_t kBytes>
class Note {
 public:
  void write(std::string bytes) {
    const uint64_t size = bytes.size();
    bytes.resize(shm::round_up(size, sizeof(uint64_t)));
    version_.fetch_add(1);
    for (size_t i = 0; i * sizeof(uint64_t) < size; ++i) {
      words_[i].store(decode<uint64_t>(std::string_view(bytes).substr(i * sizeof(uint64_t))),
                      std::memory_order_release);
    }
    size_ = size;
    version_.fetch_add(1);
  }

  /// Empty if nothing was written yet, or if the writer has stopped half-way.
  std::string read() const {
    for (int attempt = 0; attempt < 100; ++attempt, std::this_thread::yield()) {
      const uint64_t version = version_;
      const size_t size = size_;
      std::string bytes;
      for (size_t i = 0; version % 2 == 0 && bytes.size() < size; ++i) {
        encode_into(bytes, words_[i].load(std::memory_order_acquire));
      }
      if (version % 2 == 0 && version == version_) {
        return bytes;
      }
    }
    return {};
  }

 private:
  std::atomic<uint64_t> version_;
  std::atomic<size_t> size_;
  std::array<std::atomic<uint64_t>, kBytes / sizeof(uint64_t)> words_;
};

bool is_stopped(int pid) {
  std::string stat;
  std::getline(std::ifstream(concat("/proc/", pid, "/stat")), stat);
  stat.erase(0, stat.rfind(')'));  // the command's name comes first, and may hold anything
  return stat.starts_with(") T") || stat.starts_with(") t");
}

}  // namespace

struct alignas(shm::kLine) Board::Head {
  std::atomic<bool> failed;  // read by every call, so it shares its line with nothing that changes
  int seats;
  alignas(shm::kLine) std::atomic<int> inspector;
  std::atomic<Clock::time_point> lease_end;
  shm::RobustMutex failure_mutex;
  Note<kReportBytes + 64> failure;
};

struct alignas(shm::kLine) Board::Seat {
  shm::RobustMutex life;
  std::atomic<Presence> presence;
  std::atomic<Clock::time_point> published;
  cpu_set_t cores;
  Note<512> member;
  Note<kStatusBytes> status;
};

std::shared_ptr<shm::Arena> Board::create_arena(const std::vector<Member>& members) {
  auto arena = shm::Arena::create(sizeof(Head) + members.size() * sizeof(Seat));
  const Board board(arena);
  board.head_->seats = static_cast<int>(members.size());
  board.head_->failure_mutex.initialize();
  for (int seat = 0; seat < board.head_->seats; ++seat) {
    board.at(seat).life.initialize();
    Member member = members[seat];
    member.host_name.resize(std::min<size_t>(member.host_name.size(), 256));
    board.at(seat).member.write(encode(member));
  }
  return arena;
}

Board::Board(std::shared_ptr<shm::Arena> arena)
    : arena_(std::move(arena)),
      head_(reinterpret_cast<Head*>(arena_->front())),
      failed_(&head_->failed) {}

Board::Seat& Board::at(int seat) const { return reinterpret_cast<Seat*>(head_ + 1)[seat]; }

std::vector<Member> Board::members() const {
  std::vector<Member> members(head_->seats);
  for (int seat = 0; seat < head_->seats; ++seat) {
    members[seat] = decode<Member>(at(seat).member.read());
  }
  return members;
}

void Board::occupy(int seat) {
  sched_getaffinity(0, sizeof(cpu_set_t), &at(seat).cores);
  at(seat).life.lock();
  at(seat).published = Clock::now();
  at(seat).presence = Presence::running;
}

void Board::vacate(int seat) {
  at(seat).presence = Presence::left;
  at(seat).life.unlock();
}

bool Board::crowded() const {
  cpu_set_t cores{};
  for (int seat = 0; seat < head_->seats; ++seat) {
    CPU_OR(&cores, &cores, &at(seat).cores);
  }
  return CPU_COUNT(&cores) < head_->seats;
}

void Board::publish(int seat, Status status) {
  std::string bytes = encode(status);
  if (bytes.size() > kStatusBytes) {
    status.blocked = status.still = false;
    status.posted.clear();
    status.waits.resize(std::min<size_t>(status.waits.size(), 1));
    bytes = encode(status);
  }
  at(seat).status.write(bytes.size() <= kStatusBytes ? std::move(bytes) : std::string());
  at(seat).published = Clock::now();
}

Status Board::read(int seat) const {
  Seat& place = at(seat);
  if (place.presence == Presence::running && place.life.try_lock()) {
    Presence expected = Presence::running;
    place.presence.compare_exchange_strong(expected, Presence::dead);
    place.life.unlock();
  }
  Presence presence = place.presence;
  const std::string bytes = place.status.read();
  if (presence == Presence::running &&
      (bytes.empty() || Clock::now() - place.published.load() > kStale)) {
    const bool stopped = is_stopped(decode<Member>(place.member.read()).pid);
    presence = stopped ? Presence::stopped : Presence::stalled;
  }
  Status status = bytes.empty() ? Status{} : decode<Status>(bytes);
  status.presence = presence;
  if (presence != Presence::running) {
    status.blocked = status.still = false;
    status.waits.clear();
  }
  return status;
}

bool Board::lease(int seat) {
  int holder = head_->inspector;
  const Clock::time_point now = Clock::now();
  if (holder != seat && now < head_->lease_end.load() && !read(holder).gone()) {
    return false;
  }
  head_->lease_end = now + kLease;
  return head_->inspector.compare_exchange_strong(holder, seat);
}

void Board::release(int seat) {
  if (head_->inspector == seat) {
    head_->lease_end = Clock::time_point();
  }
}

bool Board::fail(const Failure& failure) {
  const std::scoped_lock lock(head_->failure_mutex);
  if (failed()) {
    return false;
  }
  head_->failure.write(encode(Failure{failure.fault, failure.report.substr(0, kReportBytes)}));
  head_->failed = true;
  return true;
}

Failure Board::failure() const { return decode<Failure>(head_->failure.read()); }

}  // namespace lockstep::watch
