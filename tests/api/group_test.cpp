#include "job.hpp"

namespace lockstep::testing {
namespace {

class Groups : public Job {};
INSTANTIATE_TEST_SUITE_P(Layouts, Groups, ::testing::Values("aa", "ab", "aba"));

void check_collectives(const Group& world, int rank) {
  const int size = world.size();
  const int sum = size * (size - 1) / 2;
  const auto own = [&] { return torch::full({size}, rank, torch::kFloat); };
  const auto is = [](const torch::Tensor& tensor, const auto& value) {
    return (tensor == value).all().template item<bool>();
  };
  torch::Tensor tensor;
  world.all_reduce(tensor = own());
  EXPECT_TRUE(is(tensor, sum));
  world.all_reduce_async(tensor = own(), ReduceOp::MAX)->wait();
  EXPECT_TRUE(is(tensor, size - 1));
  world.broadcast(tensor = own(), 1);
  EXPECT_TRUE(is(tensor, 1));
  world.reduce(tensor = own(), 1);
  EXPECT_TRUE(rank != 1 || is(tensor, sum));
  world.all_gather(tensor, own().narrow(0, 0, 1));
  EXPECT_TRUE(is(tensor, torch::arange(size)));
  world.all_to_all(tensor.zero_(), own());
  EXPECT_TRUE(is(tensor, torch::arange(size)));
  world.reduce_scatter(tensor = torch::empty(1), own() + torch::arange(size));
  EXPECT_TRUE(is(tensor, sum + size * rank));
  if (rank < 2) {
    rank == 0 ? world.recv(tensor = own(), 1, 3) : world.send(tensor = own(), 0, 3);
    EXPECT_TRUE(is(tensor, 1));
  }
  EXPECT_THROW(world.broadcast(tensor, size), c10::Error);
  world.barrier();
}

TEST_P(Groups, Collectives) { on_every_rank(check_collectives); }

TEST_P(Groups, AnEngineOfTheUsersCarriesCollectivesAndGradients) {
  on_every_rank([](const Group& world, int rank) {
    const c10::intrusive_ptr<c10d::Backend> gloo = new_gloo_backend(world);
    world.set_engine(gloo, torch::kCPU);
    check_collectives(world, rank);
    torch::nn::Sequential model = network();
    const DistributedDataParallel parallel(model);
    const uint64_t before = gloo->getSequenceNumberForGroup();
    one_pass(model, rank);
    EXPECT_GT(gloo->getSequenceNumberForGroup(), before);
    expect_mean(world, model, one_pass);
    // Gloo by itself would abort the process.
    EXPECT_THROW(world.all_reduce(torch::ones(1 + rank)), MismatchError);
  });
}

TEST_P(Groups, AMismatchNamesEachRanksLine) {
  on_every_rank([](const Group& world, int rank) {
    const std::string report = message_of<MismatchError>(
        [&] { world.all_reduce(torch::ones(1 + rank), ReduceOp::SUM, Site::current()); });
    EXPECT_HAS(report, "all_reduce(float32[2], SUM)");
    EXPECT_HAS(report, "group_test.cpp:");
  });
}

TEST_P(Groups, ADeadlockNamesTheLineThatWrappedTheModel) {
  on_every_rank([](const Group& world, int rank) {
    torch::nn::Sequential model = network();
    const std::string line = "group_test.cpp:" + std::to_string(__LINE__ + 1);
    const DistributedDataParallel parallel(model);
    const std::string report =
        message_of<DeadlockError>([&] { rank == 0 ? world.barrier() : one_pass(model, rank); });
    EXPECT_HAS(report, "gradient round 1 of Sequential ");
    EXPECT_HAS(report, line);
  });
}

TEST_P(Groups, ARankThatLeavesIsNamed) {
  on_every_rank([](const Group& world, int rank) {
    if (rank != 1) {
      EXPECT_HAS(message_of<PeerLostError>([&] { world.barrier(); }), "ank 1");
    }
  });
}

TEST(Init, RefusesOptionsThatAreHalfSet) {
  EXPECT_THROW(world(), c10::Error);
  EXPECT_THROW(init({.rank = 0}), c10::Error);
  EXPECT_THROW(init({.size = 2}), c10::Error);
  EXPECT_THROW(init({.port = 1234}), c10::Error);
  EXPECT_THROW(init({.rank = 0, .size = 2}), c10::Error);
}

}  // namespace
}  // namespace lockstep::testing
