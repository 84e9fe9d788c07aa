// An exported program's signature: its inputs become parameters, and its outputs results.
#include <cmath>
#include <functional>
#include <sstream>

#include "base/limits.h"
#include "base/util.h"
#include "import/body.h"
#include "import/guards.h"
#include "import/import.h"
#include "import/microscaling.h"
#include "import/pools.h"

namespace flyback::import {
namespace {

constexpr int kSchemaMajor = 8, kNewestSchemaMinor = 20;

/// Whether memory with these strides has a place of its own for each element.
bool has_distinct_elements(const TensorSpec& spec) {
  for (size_t axis = 0; axis < spec.shape.size(); ++axis) {
    if (spec.strides[axis] == 0 && spec.shape[axis] != 1) return element_count(spec.shape) == 0;
  }
  return true;
}

std::string literal_json(const Argument& constant) {
  if (const auto* real = constant.as<double>()) {
    if (std::isnan(*real)) return "NaN";
    return std::isinf(*real) ? (*real < 0 ? "-Infinity" : "Infinity") : Json(*real).dump();
  }
  if (const auto* truth = constant.as<bool>()) return Json(*truth).dump();
  if (const auto* word = constant.as<std::string>()) return Json(*word).dump();
  if (!constant.is_none())
    unsupported("the model returns something that is not a tensor or a number");
  return "null";
}

using Release = std::pair<int, int>;
constexpr Release kFirstToSaturateE4M3 = {2, 13};

/// `version` is like `2.11.0+cu130`.
bool is_older(const std::string& version, Release than) {
  Release own;
  char dot = 0;
  std::istringstream(version) >> own.first >> dot >> own.second;
  return own < than;
}

class ProgramReader {
 public:
  ProgramReader(const Json& program, Model& model, const Settings& settings)
      : module_(program.at("graph_module")),
        source_(module_.at("graph")),
        guards_(program.value("guards_code", Json::array())),
        caller_splits_complex_(program.value("caller_splits_complex", false)),
        model_(model),
        graph_(*model.graph),
        context_(graph_),
        sizes_(program.at("range_constraints")),
        body_(source_, context_, sizes_) {
    context_.caller_checks_guards = program.value("caller_checks_guards", false);
    context_.tf32_products = settings.tf32_products;
    context_.tf32_convolutions = settings.tf32_convolutions;
    graph_.e4m3_overflows = is_older(program.value("torch_version", ""), kFirstToSaturateE4M3);
  }

  void read(const std::vector<Pool>& pools = {}) {
    find_device();
    for (const Pool& pool : pools) {
      model_.weights[pool.name] = pool.content;
      pools_.emplace_back(
          pool, add_parameter({.name = pool.name, .role = Role::Constant}, pool.layout()));
    }
    const Json& specs = module_.at("signature");
    Arguments inputs, leaves;
    for (const Json& spec : specs.at("input_specs")) {
      inputs.push_back(read_input(spec, source_.at("inputs").at(inputs.size())));
      if (leaves.size() < leaves_.size()) leaves.push_back(inputs.back());
    }
    if (!guards_.empty())
      require_guards(guards_, module_.at("module_call_graph").at(0).at("signature"), leaves, sizes_,
                     context_);
    const Arguments outputs = body_.run(inputs);
    graph_.origin = {};
    std::vector<size_t> returned;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const auto [kind, spec] = open_union(specs.at("output_specs").at(i));
      if (kind == "user_output") {
        returned.push_back(i);
      } else {
        apply_mutation(kind, spec, outputs[i]);
      }
    }
    record_writes();
    for (const size_t i : returned) {
      if (const auto* tensor = outputs[i].as<Tensor>()) ++views_returned_[&tensor->storage()];
    }
    for (const size_t i : returned) {
      graph_.signature.results.push_back(read_result(outputs[i], source_.at("outputs").at(i)));
    }
    record_trees();
  }

 private:
  /// Whether it is an argument's, and the name. A weight may have the same name as an argument.
  using Name = std::pair<bool, std::string>;

  std::string device_of(const Json& argument) const {
    return source_.at("tensor_values").at(name_in_graph(argument)).at("device").at("type");
  }

  void find_device() {
    for (const Json& meta : source_.at("tensor_values")) {
      const std::string device = meta.at("device").at("type");
      if (device != "cpu") model_.device = parse_device(device);
    }
    context_.on_cpu = model_.device == DeviceKind::Cpu;
  }

  bool is_off_device(const Json& argument) const {
    return device_of(argument) != name_of(model_.device);
  }

  void refuse_complex(const Layout& layout) const {
    if (layout.is_complex && !caller_splits_complex_)
      unsupported(
          "cannot compile a file whose arguments or results are complex: pass them as "
          "torch.view_as_real gives them");
  }

  Tensor add_parameter(Parameter parameter, const Layout& layout) {
    std::vector<Parameter>& parameters = graph_.signature.parameters;
    const int index = static_cast<int>(parameters.size());
    parameter.spec = layout.spec;
    if (parameter.role == Role::HostScalar)
      parameter.spec.strides.assign(layout.spec.shape.size(), 0);
    parameters.push_back(parameter);
    for (const Shape* sizes : {&layout.spec.shape, &layout.spec.strides}) {
      for (const Expr size : *sizes) context_.define_sizes(size);
    }
    const Value value =
        graph_.add(graph::Input{index}, {}, {{layout.spec.dtype, layout.spec.shape}});
    const Name name{parameter.is_argument(), parameter.name};
    return by_name_.insert_or_assign(name, Tensor(value, layout, index)).first->second;
  }

  Argument read_weight(const std::string& name, const Layout& layout) {
    const auto content = model_.weights.find(name);
    if (content == model_.weights.end()) {
      if (!model_.weights.empty()) fail("the weight '{}' is missing", name);
      return add_parameter({.name = name, .role = Role::Constant}, layout);
    }
    const std::string_view bytes = content->second.view;
    if (!is_static(layout.spec.shape) || layout.spec.bytes() != std::ssize(bytes)) {
      fail("the weight '{}' does not have the size that the graph expects", name);
    }
    for (const auto& [pool, whole] : pools_) {
      if (!pool.holds(bytes)) continue;
      pooled_.push_back(name);
      return pool.view(whole, bytes, layout);
    }
    for (auto [twin, end] = weights_.equal_range(bytes.data()); twin != end; ++twin) {
      if (twin->second.layout().spec == layout.spec &&
          twin->second.layout().is_complex == layout.is_complex)
        return by_name_.insert_or_assign({false, name}, twin->second).first->second;
    }
    const Tensor tensor = add_parameter({.name = name, .role = Role::Constant}, layout);
    return weights_.emplace(bytes.data(), tensor)->second;
  }

  Argument read_input(const Json& input_spec, const Json& argument) {
    const auto [kind, spec] = open_union(input_spec);
    const Expected expected = body_.expected(argument);
    const auto* layout = std::get_if<Layout>(&expected);
    if (layout != nullptr && kind != "user_input") {
      const std::string name = spec.at(kind + "_name");
      if (kind != "tensor_constant" && spec.value("persistent", true)) model_.saved.insert(name);
      return read_weight(name, *layout);
    }
    if (kind != "user_input" && kind != "constant_input") {
      unsupported("the model has an input of the kind '{}', which is not supported", kind);
    }
    const std::string name =
        kind == "constant_input" ? spec.at("name").get<std::string>() : name_in_graph(argument);
    leaves_.push_back({{"name", name}});
    if (layout != nullptr) {
      refuse_complex(*layout);
      const bool on_host = is_off_device(argument);
      if (on_host && element_count(layout->spec.shape) != 1) {
        unsupported("the input '{}' is on the CPU, but the rest of the model is on a GPU", name);
      }
      return add_parameter({.name = name, .role = on_host ? Role::HostScalar : Role::Tensor},
                           *layout);
    }
    if (const auto* size = std::get_if<Expr>(&expected)) {
      graph_.signature.parameters.push_back({name, Role::Integer, {DType::I64}, *size});
      context_.define_sizes(*size);
      return *size;
    }
    if (!name_in_graph(argument).empty()) {
      return RuntimeFloat{
          add_parameter({.name = name, .role = Role::HostScalar}, {{DType::F64}}).read()};
    }
    leaves_.back()["constant"] = argument;
    return {};
  }

  /// A functional export returns the new content of what the model writes.
  void apply_mutation(const std::string& kind, const Json& spec, const Argument& content) {
    if (!kind.ends_with("_mutation") || content.as<Tensor>() == nullptr) {
      unsupported("the model has an output of the kind '{}', which is not supported", kind);
    }
    const std::string name = spec.at(kind.substr(0, kind.rfind('_')) + "_name");
    if (kind != "user_input_mutation" && contains(pooled_, name))
      unsupported(
          "the model writes '{}', which overlaps another weight, and decomposing has lost that",
          name);
    const auto target = by_name_.find({kind == "user_input_mutation", name});
    if (target == by_name_.end()) fail("the model writes '{}', which it does not have", name);
    mutations_.emplace_back(target->second, content.as<Tensor>()->read());
  }

  void record_writes() {
    for (const auto& [target, value] : mutations_) target.write(value);
    for (const auto& [key, tensor] : by_name_) {
      const std::string& name = key.second;
      const Storage& storage = tensor.storage();
      Parameter& parameter = graph_.signature.parameters[storage.parameter];
      if (!storage.written || parameter.written) continue;
      if (parameter.is_by_value()) unsupported("the model writes '{}' on the CPU from a GPU", name);
      if (!has_distinct_elements(parameter.spec)) {
        unsupported("the model writes '{}', whose elements share memory", name);
      }
      parameter.written = true;
      if (parameter.role == Role::Constant) parameter.role = Role::State;
      graph_.writes.push_back({storage.parameter, storage.value});
    }
  }

  int add_output(Value value, const TensorSpec& spec) {
    const int index = static_cast<int>(graph_.outputs.size());
    graph_.signature.outputs.push_back(spec);
    graph_.outputs.push_back({index, value});
    return index;
  }

  Result read_tensor_result(const Tensor& tensor) {
    const Storage& storage = tensor.storage();
    const TensorSpec &spec = tensor.layout().spec, &whole = storage.layout.spec;
    const Expr offset = tensor.layout().offset - storage.layout.offset;
    if (storage.parameter >= 0 &&
        graph_.signature.parameters[storage.parameter].role == Role::Tensor) {
      return {Result::Kind::Argument, storage.parameter, spec, offset};
    }
    // PyTorch records a scatter into a broadcast tensor as broadcast too, but eager's is dense.
    if (storage.parameter < 0 && !has_distinct_elements(whole) && !uniform_number(storage.read())) {
      const TensorSpec dense{spec.dtype, spec.shape, contiguous_strides(spec.shape)};
      return {Result::Kind::Output, add_output(tensor.read(), dense), dense};
    }
    if (views_returned_[&storage] == 1 && has_distinct_elements(spec) &&
        (is_dense(spec.shape, spec.strides) || spec == whole)) {
      return {Result::Kind::Output, add_output(tensor.read(), spec), spec};
    }
    const auto [entry, is_new] = output_of_.try_emplace(&storage);
    if (is_new) entry->second = add_output(storage.read(), whole);
    return {Result::Kind::Output, entry->second, spec, offset};
  }

  Result read_result(const Argument& output, const Json& argument) {
    if (const auto* tensor = output.as<Tensor>()) {
      if (is_off_device(argument)) unsupported("the model returns a CPU tensor from a GPU");
      if (is_held_as_bytes(source_.at("tensor_values").at(name_in_graph(argument)).at("dtype")))
        unsupported("the model returns e8m0 or float4: view it as uint8");
      refuse_complex(tensor->layout());
      return read_tensor_result(*tensor);
    }
    if (const auto* later = output.as<RuntimeFloat>()) {
      return {Result::Kind::Real, add_output(later->value, {DType::F64}), {DType::F64}};
    }
    if (const auto* size = output.as<Expr>()) {
      const bool is_bool = open_union(argument).first == "as_sym_bool";
      return {.kind = is_bool ? Result::Kind::Boolean : Result::Kind::Integer, .value = *size};
    }
    return {.literal = literal_json(output)};
  }

  void record_trees() {
    const Json calls = module_.value("module_call_graph", Json::array());
    if (calls.empty()) return;
    const Json& call = calls.at(0).at("signature");
    const Json names = call.value("forward_arg_names", Json());
    graph_.signature.trees = Json{
        {"arguments", parse_json(call.at("in_spec").get<std::string>()).at(1)},
        {"results", parse_json(call.at("out_spec").get<std::string>()).at(1)},
        {"names", names.is_null() ? Json::array() : names},
        {"leaves", leaves_}}.dump();
  }

  const Json &module_, &source_;
  Json guards_;
  bool caller_splits_complex_;  ///< It passes and takes them as `view_as_real` shows them.
  Model& model_;
  graph::Graph& graph_;
  Context context_;
  Sizes sizes_;
  Body body_;
  Json leaves_ = Json::array();
  std::map<Name, Tensor> by_name_;
  std::multimap<const void*, Tensor> weights_;  ///< By address.
  std::vector<std::pair<Pool, Tensor>> pools_;
  std::vector<std::string> pooled_;
  std::vector<std::pair<Tensor, Value>> mutations_;
  std::map<const Storage*, int> views_returned_, output_of_;
};

/// Counts on the text, nested graphs included, since parsing too many nodes would take long.
void check_node_count(std::string_view json) {
  constexpr std::string_view kKey = "\"target\"";
  size_t nodes = 0;
  const std::boyer_moore_horspool_searcher key(kKey.begin(), kKey.end());
  for (auto at = json.begin(); (at = std::search(at, json.end(), key)) != json.end(); ++at) {
    if (++nodes > limits::kNodes)
      fail("the graph has more nodes than the limit of {}", limits::kNodes);
  }
}

/// `trouble` is what kept the program from being read, if anything.
void check_version(const Json& program, std::string_view trouble = {}) {
  const int major = program.at("schema_version").at("major");
  const int minor = program.at("schema_version").at("minor");
  // A later minor version only adds, so it matters only if something could not be read.
  if (major == kSchemaMajor && (trouble.empty() || minor <= kNewestSchemaMinor)) return;
  fail("the model has export schema {}.{}, but this Flyback reads {}.0 to {}.{}{}{:.300}", major,
       minor, kSchemaMajor, kSchemaMajor, kNewestSchemaMinor,
       trouble.empty() ? "" : ", and here: ", trouble);
}

}  // namespace

Model read_program(std::string_view json, Weights weights, const Settings& settings) {
  Model model{.graph = std::make_unique<graph::Graph>(), .weights = std::move(weights)};
  check_node_count(json);
  try {
    const Json program = parse_json(json);
    check_version(program);
    try {
      ProgramReader(program, model, settings).read();
      // Only now is it known which weights are written.
      if (const std::vector<Pool> pools = find_pools(model); !pools.empty()) {
        model.graph = std::make_unique<graph::Graph>();
        ProgramReader(program, model, settings).read(pools);
      }
    } catch (const std::exception& error) {
      check_version(program, error.what());
      throw;
    }
  } catch (const Json::exception& error) {
    fail("the exported graph is malformed: {:.300}", error.what());
  } catch (const std::out_of_range&) {
    fail("the exported graph is malformed: its signature does not fit it");
  }
  return model;
}

}  // namespace flyback::import
