// The whole way of a graph: rewrite, select, loops, schedule, codegen, program.
#pragma once

#include "import/import.h"
#include "program/program.h"
#include "runtime/device.h"
#include "schedule/schedule.h"
#include "select/select.h"

namespace flyback::compiler {

/// How many candidates the tuner may compile beside the first choices.
inline constexpr int kUsualTuningBudget = 14, kThoroughTuningBudget = 400;

struct Options {
  Target target;
  runtime::Device* tuning_device = nullptr;  ///< Without one, the model's first choices stand.
  int tuning_budget = kUsualTuningBudget;
  bool reuse_memory = true;
  /// Picks each kernel's candidate by its tile, in place of the model and the tuner.
  std::function<size_t(const std::vector<std::string>& tiles)> choose = {};
  /// Sees each stage's result in its printed form.
  std::function<void(std::string_view stage, const std::string& printed)> observe = {};
  /// Takes the place of the stages after `select`, for each variant and for the packer.
  program::Program (*back_end)(const graph::Graph&, const Options&) = nullptr;
  bool runs_once = false;  ///< See `schedule::Options`.

  /// For `arch`, or for this machine's device if that is empty. It tunes only where the code can
  /// run.
  static Options for_device(DeviceKind device, std::string_view arch, bool tune, int ordinal = 0);
};

struct Compiled {
  program::Program main;
  /// Takes the frozen weights, and returns the constants of `main` in their order.
  program::Program packer;
  graph::GraphPtr packer_graph;
};

using select::RangeOfWeight;

/// The stages `loops` and `schedule`, for a graph that `select` has given.
schedule::Schedule scheduled(const graph::Graph& graph, const Options& options);

/// The packer runs on `packer_target`, which is wherever the weights are.
Compiled compile(const graph::Graph& graph, const Options& options, const Target& packer_target,
                 const RangeOfWeight& range_of);

}  // namespace flyback::compiler
