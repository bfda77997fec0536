#include "shm/mailbox.hpp"

#include <list>

#include "ranks.hpp"

namespace lockstep::testing {
namespace {

using shm::Mailbox;
using shm::Transfer;

constexpr size_t kCell = 256;  // holds 48 ints

std::shared_ptr<Transfer> post(Mailbox& mailbox, bool sending, int peer, int tag,
                               std::vector<int>& data) {
  auto transfer = std::make_shared<Transfer>();
  transfer->sending = sending;
  transfer->peer = peer;
  transfer->tag = tag;
  transfer->label.count = std::ssize(data);
  transfer->data = bytes_of(data);
  mailbox.post(transfer);
  return transfer;
}

Transfer::State finish(Mailbox& mailbox, const Transfer& transfer) {
  PlainCall call;
  mailbox.doorbell().wait(
      shm::Patience::crowded(),
      [&] {
        mailbox.progress();
        return transfer.state != Transfer::State::pending;
      },
      [&] { call.waiting_for({}); });
  return transfer.state;
}

std::vector<int> message(int from, int to, size_t count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), from * 1'000'000 + to * 10'000);
  return values;
}

TEST(Mailbox, EveryPairExchangesEverySizeWithTagsInOppositeOrder) {
  const std::vector<size_t> counts{0, 1, 47, 48, 49, 96, 97, 383, 384, 385, 5000};
  for (const int ranks : {2, 3, 5}) {
    on_threads(ranks, [&](const shm::Party& party) {
      Mailbox mailbox(party, kCell);
      std::list<std::vector<int>> sent;
      std::list<std::pair<std::vector<int>, std::vector<int>>> received;
      std::vector<std::shared_ptr<Transfer>> transfers;
      for (int peer = 0; peer < ranks; ++peer) {
        for (int tag = 0, last = static_cast<int>(counts.size()) - 1;
             tag <= last && peer != party.me; ++tag) {
          transfers.push_back(post(mailbox, true, peer, tag,
                                   sent.emplace_back(message(party.me, peer, counts[tag]))));
          const size_t count = counts[last - tag];
          received.emplace_back(std::vector<int>(count), message(peer, party.me, count));
          transfers.push_back(post(mailbox, false, peer, last - tag, received.back().first));
        }
      }
      for (const auto& transfer : transfers) {
        EXPECT_EQ(finish(mailbox, *transfer), Transfer::State::done);
      }
      for (const auto& [actual, expected] : received) {
        EXPECT_EQ(actual, expected);
      }
    });
  }
}

TEST(Mailbox, AnySourceKeepsEachSendersOrder) {
  on_threads(4, [](const shm::Party& party) {
    Mailbox mailbox(party, kCell);
    std::vector<int> next(4);
    for (int i = 0; i < (party.me == 0 ? 90 : 30); ++i) {
      std::vector<int> data(100, i);
      const auto transfer =
          post(mailbox, party.me != 0, party.me == 0 ? Transfer::kAnySource : 0, 0, data);
      finish(mailbox, *transfer);
      if (party.me == 0) {
        EXPECT_EQ(data, std::vector<int>(100, next.at(transfer->source)++));
      }
    }
  });
}

TEST(Mailbox, AReceiveOfAnotherSizeGetsNoData) {
  on_threads(2, [](const shm::Party& party) {
    Mailbox mailbox(party, kCell);
    std::vector<int> data(party.me == 0 ? 3 : 4, party.me);
    const auto transfer = post(mailbox, party.me == 0, 1 - party.me, 0, data);
    if (party.me == 1) {
      EXPECT_EQ(finish(mailbox, *transfer), Transfer::State::mismatched);
      EXPECT_EQ(transfer->offered.count, 3);
      EXPECT_EQ(data, std::vector<int>(4, 1));
    }
  });
}

}  // namespace
}  // namespace lockstep::testing
