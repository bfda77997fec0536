// Trains a small network to tell three interleaved spirals apart.
//
//   build/train    or    lockstep run -n 2 build/train    or    mpirun -n 2 build/train

#include <torch/torch.h>

#include <cstdio>
#include <lockstep/lockstep.hpp>
#include <numbers>

namespace {

constexpr int64_t kArms = 3;
constexpr int kEpochs = 30;
constexpr size_t kBatch = 32;  // on each rank

class Spirals : public torch::data::datasets::Dataset<Spirals> {
 public:
  explicit Spirals(int64_t count) : arms(torch::arange(count) % kArms) {
    const torch::Tensor radius = 0.1 + 0.9 * torch::rand({count});
    const torch::Tensor angle =
        6 * radius + 2 * std::numbers::pi / kArms * arms + 0.2 * torch::randn({count});
    points = 3 * torch::stack({radius * angle.cos(), radius * angle.sin()}, 1);
  }

  torch::data::Example<> get(size_t index) override { return {points[index], arms[index]}; }
  std::optional<size_t> size() const override { return arms.size(0); }

  torch::Tensor arms;
  torch::Tensor points;
};

void train() {
  const lockstep::Group world = lockstep::init();  // 1. Join the job.

  torch::manual_seed(0);
  const Spirals training(3072);
  const Spirals held_out(600);
  torch::nn::Sequential model(torch::nn::Linear(2, 64), torch::nn::GELU(),
                              torch::nn::Linear(64, 64), torch::nn::GELU(),
                              torch::nn::Linear(64, kArms));
  const lockstep::DistributedDataParallel parallel(model);  // 2. Keep the model in step.
  torch::optim::AdamW optimizer(model->parameters(), 3e-3);

  for (int epoch = 1; epoch <= kEpochs; ++epoch) {
    // 3. Give each rank its share of the data.
    torch::data::samplers::DistributedRandomSampler sampler(*training.size(), world.size(),
                                                            world.rank());
    sampler.set_epoch(epoch);
    const auto loader = torch::data::make_data_loader(
        Spirals(training).map(torch::data::transforms::Stack<>()), sampler, kBatch);
    for (const torch::data::Example<>& batch : *loader) {
      optimizer.zero_grad();
      torch::cross_entropy_loss(model->forward(batch.data), batch.target).backward();
      optimizer.step();
    }
    // Forward passes never communicate, so rank 0 can do this alone.
    if (world.rank() == 0 && (epoch == 1 || epoch % 5 == 0)) {
      const torch::NoGradGuard no_grad;
      const torch::Tensor scores = model->forward(held_out.points);
      std::printf("epoch %2d  loss %.3f  accuracy %.3f\n", epoch,
                  torch::cross_entropy_loss(scores, held_out.arms).item<double>(),
                  (scores.argmax(1) == held_out.arms).to(torch::kDouble).mean().item<double>());
    }
  }

  parallel.verify();
  if (world.rank() == 0) {
    std::printf("The replicas are identical on all %d ranks.\n", world.size());
  }
}

}  // namespace

int main() {
  try {
    train();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
