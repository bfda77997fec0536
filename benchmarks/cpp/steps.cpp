// A training step with AdamW from C++: alone, with the usual workaround of one Gloo all-reduce for
// each parameter, on Lockstep, and with its ShardedOptimizer.
//
//   lockstep run --no-tag -n 2 build/bench/steps [MODEL...]

#include <torch/torch.h>

#include <cstdio>
#include <lockstep/lockstep.hpp>

#include "race.hpp"

namespace {

using namespace torch::nn;
using torch::Tensor;

struct Residual : Module {
  Residual(int64_t inputs, int64_t outputs) {
    const int64_t stride = outputs / inputs;
    const auto conv = [&](int64_t from, int64_t step) {
      return Conv2d(Conv2dOptions(from, outputs, 3).stride(step).padding(1).bias(false));
    };
    body = register_module("body", Sequential(conv(inputs, stride), BatchNorm2d(outputs), ReLU(),
                                              conv(outputs, 1), BatchNorm2d(outputs)));
    if (stride != 1) {
      skip = register_module("skip", Conv2d(Conv2dOptions(inputs, outputs, 1).stride(stride)));
    }
  }
  Tensor forward(const Tensor& x) { return (body->forward(x) + (skip ? skip(x) : x)).relu(); }

  Sequential body{nullptr};
  Conv2d skip{nullptr};
};

std::pair<Sequential, Tensor> workload(const std::string& name) {
  Sequential model;
  if (name == "small") {
    return {Sequential(Linear(64, 64), ReLU(), Linear(64, 10)), torch::randn({32, 64})};
  }
  if (name == "embedding") {
    return {Sequential(Embedding(100'000, 128), Linear(128, 512)), torch::randint(100'000, {256})};
  }
  if (name == "mlp") {
    for (int layer = 0; layer < 6; ++layer) {
      model->extend(*Sequential(Linear(1024, 1024), GELU()));
    }
    return {model, torch::randn({32, 1024})};
  }
  if (name == "transformer") {
    for (int layer = 0; layer < 6; ++layer) {
      model->push_back(TransformerEncoderLayer(
          TransformerEncoderLayerOptions(384, 6).dim_feedforward(1536).dropout(0)));
    }
    model->push_back(Linear(384, 10));
    return {model, torch::randn({128, 1, 384})};
  }
  TORCH_CHECK(name == "resnet", "there is no model called ", name);
  model->push_back(Conv2d(Conv2dOptions(3, 64, 3).stride(2).padding(1)));
  int64_t width = 64;
  for (const int64_t next : {64, 64, 128, 128, 256, 256, 256, 512, 512}) {
    model->push_back(Residual(std::exchange(width, next), next));
  }
  model->extend(*Sequential(AdaptiveAvgPool2d(1), Flatten(), Linear(512, 10)));
  return {model, torch::randn({8, 3, 32, 32})};
}

struct Trainer {
  explicit Trainer(const std::string& name) {
    torch::manual_seed(0);
    std::tie(model, batch) = workload(name);
    optimizer = std::make_unique<torch::optim::AdamW>(model->parameters(), 1e-5);
  }

  /// Times whole steps, or else only what `synchronise` says that it took.
  bench::Rival rival(const std::function<double()>& synchronise, bool whole) {
    return [=, this](int64_t repeats) {
      double synchronising = 0;
      const double seconds = bench::seconds_of([&] {
        for (int64_t step = 0; step < repeats; ++step) {
          optimizer->zero_grad();
          (model->forward(batch) - 1).square().mean().backward();
          synchronising += synchronise();
          optimizer->step();
        }
      });
      return whole ? seconds : synchronising;
    };
  }

  Sequential model;
  Tensor batch;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
};

void compare(const std::string& name, const lockstep::Group& world, c10d::Backend& gloo) {
  Trainer alone(name);
  Trainer loop(name);
  Trainer ours(name);
  const lockstep::DistributedDataParallel parallel(ours.model);
  Trainer sharded(name);
  const lockstep::DistributedDataParallel dividing(sharded.model);
  sharded.optimizer = std::make_unique<lockstep::ShardedOptimizer<torch::optim::AdamW>>(
      dividing, sharded.model->parameters(), torch::optim::AdamWOptions(1e-5));
  const auto nothing = [] { return 0.0; };
  // Neither figure includes waiting for the other rank's backward.
  const auto by_loop = [&, parameters = loop.model->parameters()] {
    world.barrier();
    return bench::seconds_of([&] {
      std::vector<c10::intrusive_ptr<c10d::Work>> works;
      for (const Tensor& parameter : parameters) {
        std::vector gradient{parameter.grad().div_(world.size())};
        works.push_back(gloo.allreduce(gradient));
      }
      std::ranges::for_each(works, [](const auto& work) { work->wait(); });
    });
  };
  double before = 0;
  const auto by_round = [&] {
    const double now = parallel.stats().reducing_seconds;
    return now - std::exchange(before, now);
  };
  const std::vector<double> sync =
      bench::race({loop.rival(by_loop, false), ours.rival(by_round, false)}, 3, 9);
  const std::vector<double> step =
      bench::race({alone.rival(nothing, true), loop.rival(by_loop, true), ours.rival(nothing, true),
                   sharded.rival(nothing, true)},
                  8, 15);
  if (world.rank() == 0) {
    std::printf("| %s | %.3g | %.3g | %.1f | %.3g | %.2f | %.2f | %.2f |\n", name.c_str(),
                1e3 * sync[0], 1e3 * sync[1], sync[0] / sync[1], 1e3 * step[0], step[1] / step[0],
                step[2] / step[0], step[3] / step[0]);
    std::fflush(stdout);
  }
}

}  // namespace

int main(int count, char** arguments) {
  const lockstep::Group world = lockstep::init();
  const c10::intrusive_ptr<c10d::Backend> gloo = lockstep::new_gloo_backend(world);
  std::vector<std::string> names(arguments + 1, arguments + count);
  if (names.empty()) {
    names = {"small", "mlp", "resnet", "transformer", "embedding"};
  }
  if (world.rank() == 0) {
    std::puts(
        "| Model | Loop, ms | Round, ms | Loop / round | Step alone, ms | With the loop | With "
        "Lockstep | Sharded |");
  }
  for (const std::string& name : names) {
    compare(name, world, *gloo);
  }
}
