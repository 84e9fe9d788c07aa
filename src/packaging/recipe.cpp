#include "packaging/recipe.h"

#include <nlohmann/json.hpp>

#include "base/aligned.h"
#include "base/error.h"
#include "base/hash.h"
#include "base/util.h"
#include "program/manifest.h"

namespace flyback::packaging {
namespace {

std::string recipe_key(size_t entry) { return text("recipe.{}", entry); }
std::string packer_key(size_t entry, size_t code, std::string_view kind) {
  return text("recipe.{}.{}.{}", entry, code, kind);
}

/// As the weight that it also is, or else as a part of its own.
Json place_of(program::Package& package, const Bytes& kept) {
  for (const auto& [name, content] : package.weights) {
    if (content.view.data() == kept.view.data() && content.view.size() == kept.view.size())
      return {{"weight", name}};
  }
  return {{"part", package.recipes.try_emplace("recipe." + digest(kept.view), kept).first->first}};
}

Bytes part_of(const program::Package& package, const std::string& key) {
  return package.recipes.contains(key) ? aligned(package.recipes.at(key)) : Bytes();
}

Source read_source(const program::Package& package, const Json& described, TensorSpec spec) {
  Source source{described.at("names"), std::move(spec)};
  if (described.contains("assumed")) {
    const Json& range = described.at("assumed");
    source.assumed = {range.at("low"),         range.at("high"),         range.at("whole"),
                      range.at("is_balanced"), range.at("is_ascending"), range.at("is_e2m1")};
  }
  if (described.contains("weight")) source.kept = package.weights.at(described.at("weight"));
  if (described.contains("part")) source.kept = part_of(package, described.at("part"));
  if (source.kept && source.spec.bytes() != std::ssize(source.kept->view))
    fail("the file's recipe has a tensor of the wrong size");
  return source;
}

}  // namespace

std::vector<std::string> names_of(const Recipe& recipe) {
  return mapped(recipe.sources,
                [](const Source& source) { return source.names.empty() ? "" : source.names[0]; });
}

void save_recipe(program::Package& package, size_t entry, const Recipe& recipe) {
  Json described = {{"packer", to_manifest(recipe.packer)}, {"sources", Json::array()}};
  for (const Source& source : recipe.sources) {
    Json own = source.kept ? place_of(package, *source.kept) : Json::object();
    own["names"] = source.names;
    if (const auto& range = source.assumed) {
      own["assumed"] = {{"low", range->low},
                        {"high", range->high},
                        {"whole", range->whole},
                        {"is_balanced", range->is_balanced},
                        {"is_ascending", range->is_ascending},
                        {"is_e2m1", range->is_e2m1}};
    }
    described["sources"].push_back(std::move(own));
  }
  package.recipes[recipe_key(entry)] = Bytes::own(described.dump());
  for (const int i : sequence(recipe.packer.codes.size())) {
    package.recipes[packer_key(entry, i, "binary")] = recipe.packer.codes[i].binary;
    package.recipes[packer_key(entry, i, "ptx")] = recipe.packer.codes[i].ptx;
  }
}

Recipe read_recipe(const program::Package& package, size_t entry) try {
  if (!package.recipes.contains(recipe_key(entry)))
    fail("the file does not say how its weights were packed: export it once more");
  const Json described = parse_json(package.recipes.at(recipe_key(entry)).view);
  Recipe recipe{program::from_manifest(described.at("packer")), {}};
  for (const int i : sequence(recipe.packer.codes.size())) {
    recipe.packer.codes[i].binary = part_of(package, packer_key(entry, i, "binary"));
    recipe.packer.codes[i].ptx = part_of(package, packer_key(entry, i, "ptx"));
  }
  std::vector<Parameter> parameters = recipe.packer.signature.parameters;
  std::ranges::copy_if(package.entries[entry].second.signature.parameters,
                       std::back_inserter(parameters),
                       [](const Parameter& own) { return own.role == Role::State; });
  for (const int i : sequence(parameters.size()))
    recipe.sources.push_back(
        read_source(package, described.at("sources").at(i), parameters[i].spec));
  return recipe;
} catch (const Json::exception& error) {
  fail("the file's recipe is malformed ({:.300})", error.what());
}

}  // namespace flyback::packaging
