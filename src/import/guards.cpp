#include "import/guards.h"

#include <regex>

#include "base/error.h"
#include "base/util.h"
#include "symbolic/syntax.h"

namespace flyback::import {
namespace {

constexpr size_t kLongestGuard = 4096;

/// Each open-ended slice compares its size with the largest integer. A smaller one that no size
/// reaches either leaves room for arithmetic.
std::string without_open_ends(const std::string& guard) {
  static const std::regex open_end("9223372036854775807");
  return std::regex_replace(guard, open_end, std::to_string(int64_t{1} << 62));
}

bool only_compares_with_open_end(const std::string& guard) {
  static const std::regex alone(
      R"(.* (!=|<|<=) 9223372036854775807|9223372036854775807 (!=|>|>=) .*)");
  return guard.find(" and ") == std::string::npos && guard.find("not ") == std::string::npos &&
         std::regex_match(guard, alone);
}

/// The leaves by their keys, as in `/batch/ids/0`.
using Paths = std::map<std::string, size_t>;

void add_paths(const Json& tree, const std::vector<std::string>& names, Paths& paths,
               size_t& leaves) {
  if (tree.at("type").is_null()) {
    // The first name is the argument's own, and wins over another argument's alias.
    paths[names[0]] = leaves;
    for (const std::string& name : names) paths.try_emplace(name, leaves);
    paths.try_emplace(text("/flat_args/{}", leaves), leaves);
    ++leaves;
    return;
  }
  const Json& context = tree.at("context");
  const bool is_encoded = context.is_string() && context.get<std::string>().starts_with('[');
  const Json keys = is_encoded ? parse_json(context.get<std::string>()) : context;
  const Json& children = tree.at("children_spec");
  for (size_t i = 0; i < children.size(); ++i) {
    const Json key = keys.is_array() && keys.size() == children.size() ? keys[i] : Json(i);
    const std::string step = "/" + (key.is_string() ? key.get<std::string>() : key.dump());
    add_paths(children[i], mapped(names, [&](const std::string& name) { return name + step; }),
              paths, leaves);
  }
}

Paths paths_of(const Json& call) {
  const Json tree = parse_json(call.at("in_spec").get<std::string>()).at(1).at("children_spec");
  const Json names = call.value("forward_arg_names", Json::array());
  Paths paths;
  size_t leaves = 0, position = 0;
  for (const Json& argument : tree.at(0).at("children_spec")) {
    const std::string name = "/" + names.at(position++).get<std::string>();
    if (name.size() > kLongestGuard) unsupported("the name of an input is too long");
    // The items of `*args` are named `args_0`, `args_1`, ...
    add_paths(argument, {name, std::regex_replace(name, std::regex("_(\\d+)$"), "/$1")}, paths,
              leaves);
  }
  add_paths(tree.at(1), {"", "/kwargs"}, paths, leaves);
  return paths;
}

/// `source` is a match of a path, and then perhaps a method and an axis.
Expr value_of(const std::smatch& source, const Paths& paths, const Arguments& leaves) {
  static const std::regex step(R"(\['?([^\]']*)'?\]|\.(\w+))");
  const auto path = paths.find(std::regex_replace(source.str(1), step, "/$1$2"));
  const Argument leaf = path == paths.end() ? Argument() : leaves.at(path->second);
  if (const auto* size = leaf.as<Expr>()) return *size;
  const auto* tensor = leaf.as<Tensor>();
  if (tensor == nullptr) unsupported("it does not name an input");
  if (!source[3].matched) return tensor->layout().offset;
  const Shape& numbers = source[2] == "size" ? tensor->shape() : tensor->layout().spec.strides;
  const size_t axis = std::stoul(source[3]);
  if (axis >= numbers.size()) fail("its input has no dimension {}", axis);
  return numbers[axis];
}

Expr read_guard(std::string rest, const Paths& paths, const Arguments& leaves) {
  static const std::regex source(
      R"(\bL((?:\[[^\]]*\]|\.\w+\b(?!\())+)(?:\.(\w+)\(\)(?:\[(\d{1,2})\])?)?)");
  std::string formula;
  std::map<std::string, Expr> values;
  for (std::smatch found; std::regex_search(rest, found, source); rest = found.suffix()) {
    const std::string name = text("source{}", values.size());
    values[name] = value_of(found, paths, leaves);
    formula += found.prefix().str() + name;
  }
  return symbolic::parse(formula + rest, [&](const std::string& name) {
    if (!values.contains(name)) unsupported("it uses '{}'", name);
    return values.at(name);
  });
}

}  // namespace

void require_guards(const Json& guards, const Json& call, const Arguments& leaves, Sizes& sizes,
                    Context& context) {
  const Paths paths = guards.at(0).is_string() ? paths_of(call) : Paths();
  context.graph().origin = std::make_shared<Origin>(Origin{"torch.export", "", ""});
  for (const Json& entry : guards) {
    const std::string guard = entry.is_string() ? entry : entry.at("text");
    try {
      if (guard.size() > kLongestGuard && entry.is_string()) unsupported("it is too long");
      if (guard.size() <= kLongestGuard && only_compares_with_open_end(guard)) continue;
      const Expr holds = entry.is_string() ? read_guard(without_open_ends(guard), paths, leaves)
                                           : sizes.parse(without_open_ends(entry.at("formula")));
      if (!context.undefined_sizes(holds).empty()) {
        // No argument gives a storage offset, and the program does not depend on it.
        if (guard.find(".storage_offset()") != std::string::npos) continue;
        unsupported("it cannot be worked out from the sizes of the inputs");
      }
      context.require(holds, text("the model was traced for inputs with {:.400}", guard));
    } catch (const Error& error) {
      unsupported("cannot compile the export's guard {:.200}: {}", guard, error.what());
    }
  }
}

}  // namespace flyback::import
