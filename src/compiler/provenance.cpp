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

program::Provenance provenance_of(const schedule::Schedule& plan, size_t index,
                                  const Target& target) {
  const schedule::Kernel& kernel = plan.kernels[index];
  program::Provenance provenance{.sites = sites_of(kernel),
                                 .accesses = accesses_of(plan, kernel),
                                 .kind = std::string(name_of(kernel.kind)),
                                 .bytes = codegen::bytes_moved(plan.module, kernel),
                                 .flops = codegen::flops(plan.module, kernel),
                                 .boundary = std::string(boundary_before(plan, index, target))};
  Shape shape = {kernel.batches, kernel.rows, 0};
  for (const schedule::Part& part : kernel.parts) {
    const int64_t products = std::ssize(heavy_scalars(plan.module, part));
    shape[2] = shape[2] + part.columns * std::max<int64_t>(products, 1);
  }
  if (const auto heavy = heavy_scalars(plan.module, kernel.parts[0]); !heavy.empty()) {
    const auto* product = std::get_if<graph::Contraction>(&heavy[0]->what);
    if (product == nullptr) shape[2] = heavy[0]->guard;
    shape.push_back(heavy[0]->index);
    provenance.arithmetic = heavy[0]->operands[0]->dtype;
    provenance.tf32 = product != nullptr && product->tf32;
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

void annotate(program::Program& program, const graph::Graph& imported,
              const rewrite::Frozen& rewritten, const std::vector<rewrite::Remark>& remarks) {
  program.outline = {modules_of(imported), names_in_model(program.signature, *rewritten.packer)};

  std::map<std::string, std::vector<std::string>> heavy;  // The remarks on each such operator.
  for (const Node& node : rewritten.main->nodes()) {
    const graph::Value value{&node};
    if (node.origin && (value.as<graph::Contraction>() || value.as<graph::Attention>()))
      heavy.try_emplace(node.origin->str());
  }
  for (const auto& [origin, message] : remarks) {
    if (origin) push_unique(heavy[origin->str()], message);
  }
  for (const program::Launch* launch : launches_of(program.steps)) {
    auto& provenance = const_cast<program::Provenance&>(launch->provenance);  // It is `program`'s.
    if (provenance.flops == 0) continue;
    for (Site& site : provenance.sites) {
      for (const std::string& op : site.ops) {
        const auto found = heavy.find(Origin{op, site.module, site.line}.str());
        if (found == heavy.end()) continue;
        site.is_heavy = true;
        for (const std::string& message : found->second) push_unique(provenance.costs, message);
      }
    }
  }
}

}  // namespace flyback::compiler
