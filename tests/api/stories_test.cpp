// Five ordinary programs that go wrong on PyTorch's own wrapper.

#include "job.hpp"

namespace lockstep::testing {
namespace {

using torch::nn::Sequential;

class Stories : public Job {};
INSTANTIATE_TEST_SUITE_P(Layouts, Stories, ::testing::Values("aa", "ab", "aab"));

TEST_P(Stories, TwoForwardPassesThenTwoBackwardPasses) {
  on_every_rank([](const Group& world, int) {
    Sequential model = network();
    const DistributedDataParallel parallel(model);
    expect_mean(world, model, [](Sequential& net, int rank) {
      const torch::Tensor first = loss(net, rank, 1);
      const torch::Tensor second = loss(net, rank, 2);
      first.backward();
      second.backward();
    });
    parallel.verify(true);
  });
}

TEST_P(Stories, IsAnythingBeingSynchronised) {
  on_every_rank([](const Group&, int rank) {
    Sequential model = network();
    model->register_parameter("idle", torch::ones(1));
    const DistributedDataParallel parallel(model);
    one_pass(model, rank);
    parallel.verify();
    const Stats stats = parallel.stats();
    EXPECT_EQ(stats.rounds, 1);
    EXPECT_EQ(stats.bytes, 56 * sizeof(float));
    EXPECT_EQ(stats.unused_parameters, std::vector<std::string>{"idle"});
    EXPECT_HAS(c10::str(stats), "gradients averaged  224 B");

    model->parameters().back().data().add_(rank);
    EXPECT_HAS(message_of<DivergenceError>([&] { parallel.verify(); }), "'3.bias' differs");
  });
}

TEST_P(Stories, RankZeroValidatesAlone) {
  on_every_rank([](const Group& world, int rank) {
    Sequential model = network();
    const DistributedDataParallel parallel(model);
    expect_mean(world, model, one_pass);
    const torch::Tensor accuracy = torch::zeros(1);
    if (rank == 0) {
      loss(model, rank);
      accuracy.fill_(0.75);
    }
    world.all_reduce(accuracy);
    EXPECT_EQ(accuracy.item<float>(), 0.75);
    expect_mean(world, model, one_pass);
  });
}

/// Reentrant checkpointing: the block runs again inside backward, in a backward pass of its own.
struct Recompute : torch::autograd::Function<Recompute> {
  static inline torch::nn::LinearImpl* block = nullptr;

  static torch::Tensor forward(torch::autograd::AutogradContext* context,
                               const torch::Tensor& input) {
    context->save_for_backward({input});
    return block->forward(input);
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::AutoGradMode recording(true);
    const torch::Tensor input = context->get_saved_variables()[0].detach().requires_grad_();
    block->forward(input).backward(gradients[0]);
    return {input.grad()};
  }
};

TEST_P(Stories, CheckpointedBlocksShareAParameter) {
  on_every_rank([](const Group& world, int) {
    Sequential model(torch::nn::Linear(4, 4));
    const DistributedDataParallel parallel(model);
    expect_mean(world, model, [](Sequential& net, int rank) {
      Recompute::block = &net->at<torch::nn::LinearImpl>(0);
      Recompute::apply(Recompute::apply(batch(rank).requires_grad_())).square().mean().backward();
    });
    EXPECT_EQ(parallel.stats().rounds, 1);
  });
}

TEST_P(Stories, TwoModelsOnTwoGroups) {
  on_every_rank([](const Group& world, int rank) {
    const std::optional<Group> ends = new_group({world.size() - 1, 0});
    const std::optional<Group> second = new_group({1});
    EXPECT_EQ(second.has_value(), rank == 1);
    for (const std::optional<Group>& group : {ends, second}) {
      if (group) {
        Sequential model = network();
        const DistributedDataParallel parallel(model, {.group = group});
        expect_mean(*group, model, one_pass);
      }
    }
    world.barrier();
  });
}

}  // namespace
}  // namespace lockstep::testing
