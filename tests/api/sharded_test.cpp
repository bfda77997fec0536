#include "job.hpp"

namespace lockstep::testing {
namespace {

namespace optim = torch::optim;
using torch::nn::Sequential;

class Sharded : public Job {};
INSTANTIATE_TEST_SUITE_P(Layouts, Sharded, ::testing::Values("aa", "aab"));

/// Wide enough for a parameter to be cut.
Sequential wide() {
  torch::manual_seed(0);
  using torch::nn::Linear;
  return Sequential(Linear(4, 300), torch::nn::Tanh(), Linear(300, 200), Linear(200, 2));
}

void train(Sequential& model, optim::Optimizer& optimizer, int rank) {
  optim::StepLR schedule(optimizer, 2, 0.5);
  for (int step = 0; step < 4; ++step) {
    optimizer.zero_grad();
    loss(model, rank, step).backward();
    torch::nn::utils::clip_grad_norm_(model->parameters(), 0.1);
    optimizer.step();
    schedule.step();
  }
}

void copy_state(const optim::Optimizer& from, optim::Optimizer& to) {
  std::stringstream file;
  torch::save(from, file);
  torch::load(to, file);
}

/// Halfway, each of the two takes the state that the other has saved.
template <typename Inner>
void expect_as_plain(const typename ShardedOptimizer<Inner>::Options& options, int rank) {
  Sequential ours = wide();
  Sequential plain = wide();
  const DistributedDataParallel parallel(ours);
  const DistributedDataParallel also(plain);
  ShardedOptimizer<Inner> sharded(parallel, ours->parameters(), options);
  Inner whole(plain->parameters(), options);
  train(ours, sharded, rank);
  train(plain, whole, rank);
  EXPECT_TRUE(flat(ours->parameters()).equal(flat(plain->parameters())));

  ShardedOptimizer<Inner> sharded_again(parallel, ours->parameters(), options);
  Inner whole_again(plain->parameters(), options);
  copy_state(whole, sharded_again);
  copy_state(sharded, whole_again);
  train(ours, sharded_again, rank);
  train(plain, whole_again, rank);
  EXPECT_TRUE(flat(ours->parameters()).equal(flat(plain->parameters())));
}

TEST_P(Sharded, EqualsThePlainOptimizerAndSharesItsFiles) {
  on_every_rank([](const Group&, int rank) {
    expect_as_plain<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9), rank);
    expect_as_plain<optim::Adam>(optim::AdamOptions(0.01).amsgrad(true), rank);
    expect_as_plain<optim::AdamW>(0.01, rank);
    expect_as_plain<optim::Adagrad>(0.01, rank);
    expect_as_plain<optim::RMSprop>(optim::RMSpropOptions(0.01).centered(true), rank);
  });
}

TEST_P(Sharded, UnequalLearningRatesAreAnError) {
  on_every_rank([](const Group&, int rank) {
    Sequential model = wide();
    const DistributedDataParallel parallel(model);
    ShardedOptimizer<optim::SGD> optimizer(parallel, model->parameters(), 0.1 + rank);
    const std::string report = message_of<DivergenceError>([&] { train(model, optimizer, rank); });
    EXPECT_HAS(report, "learning rate differs");
    EXPECT_HAS(report, "sharded_test.cpp");
  });
}

}  // namespace
}  // namespace lockstep::testing
