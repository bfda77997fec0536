#include "device.hpp"

#include <numeric>
#include <thread>

#include "job.hpp"

namespace lockstep::testing {
namespace {

using device::kDevice;
using torch::nn::Sequential;

class OnDevice : public Job {};
INSTANTIATE_TEST_SUITE_P(Layouts, OnDevice, ::testing::Values("aa", "aab"));

c10::intrusive_ptr<device::Engine> with_engine(const Group& world) {
  auto engine = c10::make_intrusive<device::Engine>(new_gloo_backend(world));
  world.set_engine(engine, device::kType);
  return engine;
}

/// A model on the device beside one on the CPU, which starts alike and says what is right.
struct Twins {
  static Sequential make(c10::Device where) {
    torch::manual_seed(world().rank());
    using torch::nn::Linear;
    Sequential model(Linear(4, 300), torch::nn::Tanh(), Linear(300, 100), Linear(100, 2));
    model->register_buffer("seen", torch::zeros({2, 3}, torch::kLong).t());
    model->to(where);
    return model;
  }

  /// Returns how often the host has waited for the device in the steps.
  int train(int steps) {
    int waits = 0;
    for (int step = 0; step < steps; ++step) {
      const torch::Tensor input = batch(world().rank(), step).to(kDevice);
      const int before = device::waits;
      optimizer.zero_grad();
      model->buffers()[0] += 1 + world().rank();
      model->forward(input).square().mean().backward();
      parallel.step(optimizer);
      waits += device::waits - before;
      plain_optimizer.zero_grad();
      plain->buffers()[0] += 1 + world().rank();
      loss(plain, world().rank(), step).backward();
      plain_optimizer.step();
    }
    return waits;
  }

  void expect_alike() const {
    EXPECT_TRUE(flat(model->parameters()).cpu().allclose(flat(plain->parameters()), 1e-4, 1e-5));
    EXPECT_TRUE(model->buffers()[0].cpu().equal(plain->buffers()[0]));
    parallel.verify(true);
  }

  Sequential model = make(kDevice);
  Sequential plain = make(torch::kCPU);
  DistributedDataParallel parallel{model, {.bucket_bytes = 1000}};
  DistributedDataParallel also{plain};
  torch::optim::SGDOptions options = torch::optim::SGDOptions(0.01).momentum(0.9);
  ShardedOptimizer<torch::optim::SGD> optimizer{parallel, model->parameters(), options};
  torch::optim::SGD plain_optimizer{plain->parameters(), options};
};

TEST_P(OnDevice, ASteadyStepOnAnEngineNeverWaitsForTheDevice) {
  on_every_rank([](const Group& world, int) {
    device::install();
    const auto engine = with_engine(world);
    Twins twins;
    EXPECT_EQ(twins.train(100), 0);
    EXPECT_GT(twins.parallel.stats().early_bytes, 0);
    EXPECT_GT(twins.parallel.stats().verified_round, 0);
    EXPECT_GT(engine->on_side_stream, 0);
    twins.expect_alike();
    shutdown();
    EXPECT_EQ(engine->ending, "shutdown");
  });
}

TEST_P(OnDevice, WithoutAnEngineAllGoesThroughTheHost) {
  on_every_rank([](const Group& world, int rank) {
    device::install();
    Twins twins;
    twins.train(3);
    std::stringstream file;
    torch::save(twins.optimizer, file);
    torch::load(twins.optimizer, file);
    twins.train(3);
    twins.expect_alike();

    const torch::Tensor own = torch::ones({3, 2}).to(kDevice).t();
    world.all_reduce_async(own)->wait();
    const torch::Tensor all = torch::zeros({world.size() * 6}).to(kDevice);
    world.all_gather(all, own);
    EXPECT_TRUE(all.cpu().eq(world.size()).all().item<bool>());
    EXPECT_THROW(world.all_gather(all.cpu(), own), c10::ValueError);
    if (rank < 2) {
      rank == 0 ? world.send(own * 0, 1) : world.recv(own, 0);
      EXPECT_EQ(own.cpu().any().item<bool>(), rank == 0);
    }
  });
}

TEST_P(OnDevice, OneWrongElementIsFoundWithin100Rounds) {
  on_every_rank([](const Group& world, int rank) {
    device::install();
    with_engine(world);
    Sequential model = Twins::make(kDevice);
    const DistributedDataParallel parallel(model);
    torch::optim::SGD optimizer(model->parameters(), 0.0);
    device::on_host(model->parameters()[4])[1][99] += rank;
    const std::string report = message_of<DivergenceError>([&] {
      for (int step = 0; step < 100; ++step) {
        model->forward(batch(rank).to(kDevice)).sum().backward();
        parallel.step(optimizer);
      }
    });
    EXPECT_HAS(report, "'3.weight'");
  });
}

TEST_P(OnDevice, ABufferThatIsHeldCatchesUpWhenItIsAskedFor) {
  on_every_rank([](const Group& world, int) {
    device::install();
    with_engine(world);
    Twins twins;
    const torch::Tensor held = twins.model->buffers()[0];
    EXPECT_EQ(twins.train(1), 0);
    twins.parallel.verify(true);
    EXPECT_TRUE(held.cpu().eq(1).all().item<bool>());
  });
}

TEST_P(OnDevice, AGroupThatIsDroppedLetsItsCallsFinish) {
  on_every_rank([](const Group& world, int) {
    device::install();
    std::vector<int> ranks(world.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    std::optional<Group> group = new_group(ranks);
    const auto engine = with_engine(*group);
    group->all_reduce(torch::ones(1).to(kDevice));
    group.reset();
    EXPECT_EQ(engine->ending, "shutdown");
  });
}

TEST_P(OnDevice, AFailureAbortsTheEngine) {
  on_every_rank([](const Group& world, int rank) {
    device::install();
    const auto engine = with_engine(world);
    EXPECT_THROW(world.all_reduce(torch::ones(1 + rank).to(kDevice)), MismatchError);
    shutdown();
    EXPECT_EQ(engine->ending, "abort");
  });
}

TEST_P(OnDevice, AProcessThatWaitsForAStuckDeviceEndsAndSaysWhy) {
  ::testing::internal::CaptureStderr();
  on_every_rank(
      [](const Group& world, int rank) {
        device::install();
        with_engine(world)->stuck = true;
        world.all_reduce(torch::ones(1).to(kDevice));
        store()->add("called", 1);
        while (rank == 1 && store()->add("called", 0) < world.size()) {
          std::this_thread::yield();
        }
        std::this_thread::sleep_for(std::chrono::seconds(rank == 1 ? 0 : 30));
        _exit(rank == 1 ? 1 : 2);
      },
      1);
  const std::string said = ::testing::internal::GetCapturedStderr();
  EXPECT_HAS(said, "lockstep: rank 1 (process");
  EXPECT_HAS(said, "stuck in all_reduce(float32[1], SUM)");
}

}  // namespace
}  // namespace lockstep::testing
