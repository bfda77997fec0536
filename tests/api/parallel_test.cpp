#include <torch/script.h>

#include "job.hpp"

namespace lockstep::testing {
namespace {

using torch::nn::Sequential;

class Parallel : public Job {};
INSTANTIATE_TEST_SUITE_P(Layouts, Parallel, ::testing::Values("aa", "aab"));

TEST_P(Parallel, NoSyncAccumulates) {
  on_every_rank([](const Group& world, int) {
    Sequential model = network();
    const DistributedDataParallel parallel(model);
    expect_mean(world, model, [&](Sequential& net, int rank) {
      {
        const auto local = parallel.no_sync();
        loss(net, rank, 1).backward();
      }
      loss(net, rank, 2).backward();
    });
    EXPECT_EQ(parallel.stats().rounds, 1);
  });
}

TEST_P(Parallel, TheModuleMayChangeAndMayBeInEvalMode) {
  on_every_rank([](const Group& world, int) {
    Sequential model = network();
    const DistributedDataParallel parallel(*model);
    model->eval();
    expect_mean(world, model, one_pass);
    model->push_back(torch::nn::Linear(2, 2));
    one_pass(model, 0);  // which gives the new layer rank 0's values
    expect_mean(world, model, one_pass);
    model->to(torch::kDouble);
    expect_mean(world, model, [](Sequential& net, int rank) {
      net->forward(batch(rank).to(torch::kDouble)).sum().backward();
    });

    torch::nn::Linear head(2, 1);
    model->push_back(head);
    parallel.refresh();
    head(torch::randn({1, 2})).sum().backward();
    EXPECT_TRUE(same_everywhere(world, flat(head->parameters(), true)));
    parallel.verify();
  });
}

TEST_P(Parallel, ATrackedOutputNeedNotReachAParameter) {
  on_every_rank([](const Group& world, int rank) {
    torch::nn::Linear model(4, 1);
    const DistributedDataParallel parallel(model.ptr());
    const torch::Tensor input = torch::ones(4).requires_grad_();
    parallel.track(rank == 0 ? model(input) : input).sum().backward();
    EXPECT_FLOAT_EQ(model->bias.grad().item<float>(), 1.0F / world.size());
  });
}

TEST_P(Parallel, TorchScript) {
  on_every_rank([](const Group& world, int rank) {
    torch::jit::Module model("Scale");
    model.register_attribute("training", c10::BoolType::get(), true);
    model.register_parameter("weight", torch::randn(3).requires_grad_(), false);
    model.register_buffer("seen", torch::zeros(1));
    model.define(
        "def forward(self, x):\n  self.seen.add_(x[0])\n  return (self.weight * x).sum()\n");
    const DistributedDataParallel parallel(model);
    model.forward({torch::full({3}, rank + 1.0)}).toTensor().backward();
    EXPECT_FLOAT_EQ(model.attr("weight").toTensor().grad()[0].item<float>(),
                    (world.size() + 1) / 2.0F);
    EXPECT_EQ(model.attr("seen").toTensor().item<float>(), 1);
    parallel.verify(true);
  });
}

TEST_P(Parallel, IgnoredParametersStayLocal) {
  on_every_rank([](const Group& world, int rank) {
    torch::nn::Linear model(4, 1);
    EXPECT_THROW((void)DistributedDataParallel(model, {.ignored = {"wieght"}}), c10::Error);
    const DistributedDataParallel parallel(model, {.ignored = {"weight"}});
    model(batch(rank)).square().sum().backward();
    EXPECT_FALSE(same_everywhere(world, flat({model->weight}, true)));
    EXPECT_TRUE(same_everywhere(world, flat({model->bias}, true)));
  });
}

TEST_P(Parallel, DifferentModelsAreRefusedByName) {
  on_every_rank([](const Group&, int rank) {
    const torch::nn::Linear model(4 + rank, 1);
    EXPECT_HAS(message_of<MismatchError>([&] { (void)DistributedDataParallel(model); }),
               "weight is float32[1, 5]");
  });
}

TEST_P(Parallel, ACompressingHook) {
  on_every_rank([](const Group& world, int) {
    Sequential model = network();
    const DistributedDataParallel parallel(model, {.bucket_bytes = 64});
    parallel.register_comm_hook(compress_hook(torch::kHalf));
    expect_mean(world, model, one_pass, 1e-3);
    const torch::Tensor gradients = flat(model->parameters(), true);
    EXPECT_TRUE(gradients.equal(gradients.to(torch::kHalf).to(torch::kDouble)));
  });
}

TEST_P(Parallel, JoinEndsWithEqualModelsAndOptimizers) {
  on_every_rank([](const Group& world, int rank) {
    Sequential model = network();
    const DistributedDataParallel parallel(model);
    torch::optim::Adam optimizer(model->parameters(), 0.01);
    const auto steps = [&](int count) {
      for (int step = 0; step < count; ++step) {
        optimizer.zero_grad();
        loss(model, rank, step).backward();
        optimizer.step();
      }
    };
    join({.models = {parallel}, .optimizers = {optimizer}}, [&] { steps(2 * rank); });
    EXPECT_EQ(parallel.stats().rounds, 2 * (world.size() - 1));
    steps(2);
    parallel.verify(true);
  });
}

TEST_P(Parallel, ADivergenceIsFoundAndTracedToTheLearningRate) {
  for (const bool told : {true, false}) {
    on_every_rank([told](const Group&, int rank) {
      Sequential model = network();
      const DistributedDataParallel parallel(model);
      torch::optim::SGD optimizer(model->parameters(), rank == 0 ? 0.1 : 0.2);
      const std::string report = message_of<DivergenceError>([&] {
        for (int step = 0; step < 100; ++step) {
          optimizer.zero_grad();
          one_pass(model, rank);
          told ? parallel.step(optimizer) : void(optimizer.step());
        }
      });
      EXPECT_HAS(report, told ? "0.1 on rank 0, but 0.2 on rank 1" : "have diverged");
    });
  }
}

}  // namespace
}  // namespace lockstep::testing
