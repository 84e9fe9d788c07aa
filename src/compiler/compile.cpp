#include "compiler/compile.h"

#include <future>

#include "base/progress.h"
#include "compiler/assemble.h"
#include "compiler/avoid_spills.h"
#include "compiler/provenance.h"
#include "compiler/toolchain.h"
#include "compiler/tune.h"
#include "compiler/variants.h"
#include "graph/rebuild.h"
#include "loops/verify.h"
#include "schedule/verify.h"

namespace flyback::compiler {
namespace {

template <class Stage>
const Stage& observed(const Options& options, std::string_view name, const Stage& result) {
  if (options.observe) options.observe(name, result.str());
  return result;
}

template <class Work>
auto during(std::string_view doing, Work work) {
  const Progress progress(doing);
  return work();
}

program::Program compile_graph(const graph::Graph& graph, const Options& options) {
  if (options.back_end != nullptr) return options.back_end(graph, options);
  schedule::Schedule plan = scheduled(graph, options);
  const std::unique_ptr<Toolchain> toolchain = Toolchain::for_target(options.target);
  Choices choices = during("generating code", [&] { return Choices(plan, options.target); });
  if (options.choose) {
    choices.dictate(options.choose);
  } else if (options.tuning_device != nullptr) {
    const Progress progress("tuning");
    tune(plan, choices, *toolchain, *options.tuning_device, options.tuning_budget, options.observe);
  }
  program::Program program;
  std::vector<std::string> warnings;
  const auto build = [&] {
    program = during("assembling", [&] { return assemble(plan, choices); });
    if (!program.codes.empty()) warnings = toolchain->build(program.codes);
  };
  build();
  if (!options.choose && avoid_spills(choices, program.codes, warnings, *toolchain)) build();
  for (size_t i = 0; options.observe && i < program.codes.size(); ++i) {
    options.observe("code", program.codes[i].source);
    if (!warnings[i].empty())
      options.observe("warning", text("{}:\n{}", program.codes[i].name, warnings[i]));
  }
  observed(options, "program", program);
  return program;
}

/// `remarks` hold for all variants.
program::Program compile_variants(const std::vector<select::Variant>& variants,
                                  const Signature& signature, const Options& options,
                                  const std::vector<rewrite::Remark>& remarks) {
  program::Program all;
  for (auto variant = variants.rbegin(); variant != variants.rend(); ++variant) {
    Options own = options;
    if (!variant->is_tuned) own.tuning_device = nullptr;
    if (variants.size() > 2) own.tuning_budget /= 2;
    program::Program one = compile_graph(observed(options, "select", *variant->graph), own);
    annotate(one, *variant->graph, remarks);
    annotate(one, *variant->graph, variant->remarks);
    if (variants.size() > 1) restate(one, signature);
    all = variant == variants.rbegin()
              ? std::move(one)
              : add_variant(std::move(all), variant->condition, std::move(one));
  }
  return all;
}

}  // namespace

Options Options::for_device(DeviceKind device, std::string_view arch, bool tune, int ordinal) {
  if (device == DeviceKind::Cpu)
    return {arch.empty() ? Target::this_cpu() : Target::named(device, arch)};
  if (arch.empty()) {
    runtime::Device& gpu = runtime::cuda_device(ordinal);
    return {gpu.target(), tune ? &gpu : nullptr};
  }
  Options options{Target::named(device, arch)};
  try {
    runtime::Device* gpu = tune ? &runtime::cuda_device(ordinal) : nullptr;
    const Target here = gpu != nullptr ? gpu->target() : Target();
    const bool has_ptx = !options.target.chip().has.wgmma;
    const bool runs_here = here.sm == options.target.sm || (here.sm > options.target.sm && has_ptx);
    if (runs_here && here.shared_bytes >= options.target.shared_bytes) {
      options.tuning_device = gpu;
      options.target.processors = here.processors;
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a named architecture needs no GPU.
  }
  return options;
}

schedule::Schedule scheduled(const graph::Graph& graph, const Options& options) {
  loops::Module module =
      during("lowering", [&] { return loops::lower(graph, options.target.is_cuda()); });
  verify(observed(options, "loops", module));
  schedule::Schedule plan = during("scheduling", [&] {
    return schedule::schedule(std::move(module),
                              {options.target, options.reuse_memory, options.runs_once});
  });
  verify(observed(options, "schedule", plan));
  return plan;
}

Compiled compile(const graph::Graph& graph, const Options& options, const Target& packer_target,
                 const RangeOfWeight& range_of) {
  std::vector<rewrite::Remark> remarks;
  if (options.observe) observed(options, "import", *graph::rebuild(graph));
  const graph::GraphPtr rewritten =
      during("rewriting", [&] { return rewrite::rewrite(graph, {range_of, &remarks}); });
  observed(options, "rewrite", *rewritten);
  select::Selected selected = during("selecting kernels", [&] {
    return select::select_kernels(*rewritten, options.target, packer_target, range_of);
  });
  std::future<program::Program> packer = std::async(std::launch::async, [&] {
    return compile_graph(
        *selected.packer,
        {.target = packer_target, .back_end = options.back_end, .runs_once = true});
  });
  program::Program main = compile_variants(selected.variants, selected.signature, options, remarks);
  main.outline = outline_of(graph, main.signature, *selected.packer);
  return {std::move(main), packer.get(), std::move(selected.packer)};
}

}  // namespace flyback::compiler
