// Runs a test's body on real ranks. A layout has a letter for each, which names its host.
#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <torch/torch.h>
#include <unistd.h>

#include <filesystem>
#include <lockstep/lockstep.hpp>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

namespace lockstep::testing {

class Job : public ::testing::TestWithParam<std::string> {
 protected:
  static void on_every_rank(const std::function<void(const Group& world, int rank)>& body,
                            int exit_status = 0) {
    const std::string& layout = GetParam();
    const auto size = static_cast<int>(layout.size());
    const std::string path = ::testing::TempDir() + "lockstep-store-" + std::to_string(getpid());
    std::vector<pid_t> children(size);
    std::fflush(nullptr);
    for (int rank = 0; rank < size; ++rank) {
      children[rank] = fork();
      if (children[rank] == 0) {
        alarm(60);
        setenv("LOCKSTEP_HOST_ID", layout.substr(rank, 1).c_str(), 1);  // NOLINT(concurrency-*)
        torch::set_num_threads(1);
        torch::manual_seed(rank);
        try {
          body(init({.rank = rank,
                     .size = size,
                     .store = c10::make_intrusive<c10d::FileStore>(path, -1)}),
               rank);
          shutdown();
        } catch (const std::exception& error) {
          ADD_FAILURE() << "rank " << rank << ": " << error.what();
        }
        std::fflush(nullptr);
        _exit(HasFailure() ? 1 : 0);
      }
    }
    for (const pid_t child : children) {
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, W_EXITCODE(exit_status, 0));
    }
    std::filesystem::remove(path);
  }
};

/// The message of the error that `action` has to throw.
template <typename Error>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return {};
}

#define EXPECT_HAS(text, part) EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, text)

inline torch::nn::Sequential network() {
  using namespace torch::nn;
  return Sequential(Linear(4, 6), BatchNorm1d(6), Tanh(), Linear(6, 2));
}

/// A rank's batch, which any rank can make.
inline torch::Tensor batch(int rank, int number = 0) {
  return (torch::arange(20.0).view({5, 4}) * (1 + rank + 0.3 * number)).sin();
}

inline torch::Tensor loss(torch::nn::Sequential& model, int rank, int number = 0) {
  return model->forward(batch(rank, number)).square().mean();
}

inline torch::Tensor flat(const std::vector<torch::Tensor>& tensors, bool gradients = false) {
  std::vector<torch::Tensor> parts;
  parts.reserve(tensors.size());
  for (const torch::Tensor& tensor : tensors) {
    parts.push_back((gradients ? tensor.grad() : tensor).detach().flatten().to(torch::kDouble));
  }
  return torch::cat(parts);
}

inline bool same_everywhere(const Group& group, const torch::Tensor& own) {
  const torch::Tensor all = torch::empty({group.size(), own.numel()}, own.options());
  group.all_gather(all.flatten(), own);
  return (all == own).all().item<bool>();
}

/// Runs `passes(model, rank)` on a plain copy for each rank, then on the wrapped model, and
/// compares.
inline void expect_mean(const Group& group, torch::nn::Sequential& model,
                        const std::function<void(torch::nn::Sequential&, int)>& passes,
                        double tolerance = 1e-6) {
  model->zero_grad();
  torch::Tensor mean = torch::zeros({}, torch::kDouble);
  for (int rank = 0; rank < group.size(); ++rank) {
    torch::nn::Sequential plain(
        std::dynamic_pointer_cast<torch::nn::SequentialImpl>(model->clone()));
    passes(plain, rank);
    mean = mean + flat(plain->parameters(), true) / group.size();
  }
  passes(model, group.rank());
  const torch::Tensor gradients = flat(model->parameters(), true);
  EXPECT_LT((gradients - mean).abs().max().item<double>(), tolerance);
  EXPECT_TRUE(same_everywhere(group, gradients));
}

inline void one_pass(torch::nn::Sequential& model, int rank) { loss(model, rank).backward(); }

}  // namespace lockstep::testing
