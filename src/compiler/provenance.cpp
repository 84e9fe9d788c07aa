#include "compiler/provenance.h"

#include "base/hash.h"
#include "base/util.h"
#include "compiler/assemble.h"
#include "graph/rebuild.h"

namespace flyback::compiler {
namespace {

using graph::Node;
using program::Site;

std::vector<Site> sites_of(const schedule::Kernel& kernel) {
  std::vector<Site> sites;
  for (const OriginRef& origin : kernel.origins) {
    auto site = std::ranges::find_if(sites, [&](const Site& known) {
      return known.module == origin->module && known.line == origin->line;
    });
    if (site == sites.end())
      site = sites.insert(site, {origin->module, origin->line, origin->statement});
    push_unique(site->ops, origin->op);
  }
  return sites;
}

std::vector<program::Access> accesses_of(const schedule::Schedule& plan,
                                         const schedule::Kernel& kernel) {
  std::vector<program::Access> accesses;
  const auto add = [&](const std::vector<loops::BufferId>& ids, bool written) {
    for (const loops::BufferId id : ids) {
      const loops::Buffer& buffer = plan.module.buffers[id];
      if (buffer.place == loops::Buffer::Place::Nowhere) continue;
      accesses.push_back({operand_of(plan, id), buffer.dtype, buffer.elements, written});
      program::Operand& place = accesses.back().place;
      if (place.kind == program::Operand::Kind::Arena) place.index = id;
    }
  };
  const std::vector<loops::Store> stores = kernel.all_stores();
  std::vector<loops::BufferId> written;
  for (const loops::Store& store : stores) push_unique(written, store.buffer);
  add(plan.module.buffers_read(stores), false);
  add(written, true);
  return accesses;
}

/// A module's digest covers what it asked of the graph, even where another had asked first. Views
/// are left out, since they merge with those of other modules.
std::vector<program::Outline::Module> modules_of(const graph::Graph& graph) {
  const std::vector<int> uses = graph::count_uses(graph);
  const auto types = mapped(graph.nodes(), [](const Node& node) {
    return mapped(node.results, [](const graph::Type& type) { return type.str(); });
  });
  std::map<std::string, std::vector<std::string>> steps;
  const auto add = [&](const Node& node, const OriginRef& origin) {
    const bool is_view = graph::Value{&node}.as<graph::Reindex>() && node.operands.size() == 1;
    if (!origin || is_view || (uses[node.id] == 0 && !node.has_effect())) return;
    const auto in = mapped(node.operands, [&](graph::Value from) -> std::string_view {
      return types[from.node->id][from.result];
    });
    steps[origin->module].push_back(node.str(join(in)) + join(types[node.id]));
  };
  for (const Node& node : graph.nodes()) add(node, node.origin);
  for (const auto& [node, origin] : graph.repeats) add(*node, origin);
  for (auto& [module, own] : steps) std::ranges::sort(own);
  return mapped(steps, [](const auto& module) {
    return program::Outline::Module{module.first, digest(join(module.second)).substr(0, 16)};
  });
}

std::vector<std::string> names_in_model(const Signature& main, const graph::Graph& packer) {
  std::vector<std::vector<std::string>> sources(packer.nodes().size());
  for (const Node& node : packer.nodes()) {
    if (const auto* input = std::get_if<graph::Input>(&node.primitive))
      sources[node.id] = {packer.signature.parameters[input->parameter].name};
    for (const graph::Value operand : node.operands) {
      for (const std::string& name : sources[operand.node->id]) push_unique(sources[node.id], name);
    }
  }
  auto result = packer.signature.results.begin();
  return mapped(main.parameters, [&](const Parameter& parameter) {
    if (parameter.role != Role::Constant) return parameter.name;
    const Result& made = *result++;
    if (made.kind != Result::Kind::Output) return parameter.name;
    const std::vector<std::string>& names = sources[packer.outputs.at(made.source).value.node->id];
    return names.empty() ? "constant" : join(names, " + ");
  });
}

}  // namespace

program::Provenance provenance_of(const schedule::Schedule& plan, size_t index) {
  const schedule::Kernel& kernel = plan.kernels[index];
  program::Provenance provenance{.sites = sites_of(kernel),
                                 .accesses = accesses_of(plan, kernel),
                                 .kind = std::string(name_of(kernel.kind)),
                                 .bytes = codegen::bytes_moved(plan.module, kernel),
                                 .flops = codegen::flops(plan.module, kernel)};
  if (index > 0) {
    const Refusal why = kernel.boundaries.against(plan.kernels[index - 1].boundaries);
    provenance.boundary = why.empty() ? "they are independent, and share no input" : why;
  }
  Shape shape = {kernel.batches, kernel.rows, 0};
  for (const schedule::Part& part : kernel.parts) {
    const int64_t heavy = std::ssize(heavy_scalars(plan.module, part));
    shape[2] = shape[2] + part.columns * std::max<int64_t>(heavy, 1);
  }
  if (const auto heavy = heavy_scalars(plan.module, kernel.parts[0]); !heavy.empty()) {
    const bool is_gemm = kernel.kind == schedule::Kind::Contraction;
    if (!is_gemm) shape[2] = heavy[0]->keys();
    shape.push_back(heavy[0]->k());
    provenance.arithmetic = heavy[0]->operands[0]->dtype;
    provenance.tf32 = is_gemm && heavy[0]->gemm().tf32;
  } else if (shape[2] == 1) {
    shape.pop_back();
  }
  if (shape[0] == 1) shape.erase(shape.begin());
  provenance.shape =
      join(mapped(shape,
                  [](Expr size) {
                    return text(size.str().find(' ') == std::string::npos ? "{}" : "({})", size);
                  }),
           "x");
  return provenance;
}

void annotate(program::Program& program, const graph::Graph& selected,
              const std::vector<rewrite::Remark>& remarks) {
  struct Operator {
    bool is_heavy = false;
    std::vector<std::string> remarks;
  };
  std::map<std::string, Operator> by_origin;
  for (const Node& node : selected.nodes()) {
    if (node.origin && node.is_heavy()) by_origin[node.origin->str()].is_heavy = true;
  }
  for (const auto& [origin, message] : remarks) {
    if (origin) push_unique(by_origin[origin->str()].remarks, message);
  }
  for (const program::Launch* launch : launches_of(program.steps)) {
    auto& provenance = const_cast<program::Provenance&>(launch->provenance);  // It is `program`'s.
    for (Site& site : provenance.sites) {
      for (const std::string& op : site.ops) {
        const auto found = by_origin.find(Origin{op, site.module, site.line}.str());
        // What only prepares a heavy operator's operands leaves the remarks to its kernel.
        if (found == by_origin.end() || (found->second.is_heavy && provenance.flops == 0)) continue;
        site.is_heavy = site.is_heavy || found->second.is_heavy;
        for (const std::string& remark : found->second.remarks)
          push_unique(provenance.costs, remark);
      }
    }
  }
}

program::Outline outline_of(const graph::Graph& imported, const Signature& main,
                            const graph::Graph& packer) {
  return {modules_of(imported), names_in_model(main, packer)};
}

}  // namespace flyback::compiler
