#include "import/body.h"

#include "base/util.h"
#include "import/complex.h"
#include "import/flex_attention.h"
#include "import/import.h"
#include "import/microscaling.h"
#include "import/operators.h"

namespace flyback::import {
namespace {

constexpr std::string_view kNestedPrefix = "higher_order.";

std::string_view after(std::string_view whole, std::string_view prefix) {
  return whole.starts_with(prefix) ? whole.substr(prefix.size()) : whole;
}

/// `torch.ops.aten.add.Tensor` is `add` with the overload `Tensor`.
std::pair<std::string, std::string> split_target(std::string_view target) {
  const std::string_view name = after(target, "torch.ops.");
  const bool has_overload = name != target && std::ranges::count(name, '.') == 2;
  const size_t dot = has_overload ? name.rfind('.') : name.size();
  return {std::string(after(name.substr(0, dot), "aten.")),
          std::string(after(name.substr(dot), "."))};
}

/// The code that a traceback quotes under a frame's heading, if it does.
std::string quoted_statement(std::string_view frame) {
  const size_t start = frame.find("\n    ");
  if (start == std::string_view::npos || start != frame.find('\n')) return "";
  frame.remove_prefix(start + 5);
  return std::string(frame.substr(0, frame.find('\n')));
}

/// The innermost frame of a Python traceback that is not PyTorch's own, as `file.py:12`, and its
/// statement.
std::pair<std::string, std::string> source_line(std::string_view trace) {
  constexpr std::string_view kFile = "File \"", kLine = "\", line ";
  std::string found, statement;
  for (size_t at = trace.find(kFile); at != std::string_view::npos; at = trace.find(kFile, at)) {
    at += kFile.size();
    const size_t end = trace.find(kLine, at);
    if (end == std::string_view::npos) break;
    const std::string_view file = trace.substr(at, end - at),
                           rest = trace.substr(end + kLine.size());
    const bool is_library =
        file.find("/torch/") != std::string_view::npos || file.starts_with("<eval");
    if (found.empty() || !is_library) {
      found = text("{}:{}", file.substr(file.rfind('/') + 1),
                   rest.substr(0, rest.find_first_of(",\n")));
      statement = quoted_statement(rest);
    }
  }
  return {found, statement};
}

/// The path of the last of `key,path,class;key,path,class`.
std::string module_path(std::string_view stack) {
  const std::string_view last = stack.substr(stack.rfind(';') + 1);
  const size_t start = last.find(',') + 1;
  return start == 0 ? "" : std::string(last.substr(start, last.rfind(',') - start));
}

OriginRef origin_of(const Json& node) {
  const auto noted = [&](const char* key) -> std::string_view {
    const auto metadata = node.find("metadata");
    if (metadata == node.end() || !metadata->contains(key)) return "";
    return metadata->at(key).get_ref<const std::string&>();
  };
  const auto [line, statement] = source_line(noted("stack_trace"));
  return std::make_shared<Origin>(
      Origin{std::string(after(node.at("target").get_ref<const std::string&>(), "torch.ops.")),
             module_path(noted("nn_module_stack")), line, statement});
}

/// A node's results one by one, with lists taken apart.
std::vector<Json> flat_outputs(const Json& node) {
  std::vector<Json> outputs;
  for (const Json& output : node.at("outputs")) {
    const auto [kind, value] = open_union(output);
    if (!value.is_array()) {
      outputs.push_back(output);
      continue;
    }
    for (const Json& item : value) outputs.push_back({{kind.substr(0, kind.size() - 1), item}});
  }
  return outputs;
}

/// The codes of the dtypes of a node's tensors: its arguments, and then its results.
std::vector<int> dtypes_of(const Json& node, const Json& graph) {
  std::vector<int> codes;
  const std::function<void(const Json&)> add = [&](const Json& json) {
    if (json.is_object() && json.size() == 1 && json.contains("name")) {
      const auto record = graph.at("tensor_values").find(json.at("name").get<std::string>());
      if (record != graph.at("tensor_values").end()) codes.push_back(record->at("dtype"));
    } else if (json.is_structured()) {
      for (const Json& item : json) add(item);
    }
  };
  add(node.at("inputs"));
  add(node.at("outputs"));
  return codes;
}

/// Where the record has a symbol that nothing defines, the operator's own formula stands for it.
void equate_new_symbols(const Layout& recorded, const Layout& own, const Context& context,
                        Sizes& sizes) {
  const auto equate = [&](Expr symbol, Expr formula) {
    if (symbol != formula && context.undefined_sizes(symbol) == std::vector{symbol})
      sizes.equate(symbol, formula);
  };
  equate(recorded.offset, own.offset);
  for (size_t axis = 0; axis < std::min(recorded.spec.shape.size(), own.spec.shape.size()); ++axis)
    equate(recorded.spec.shape[axis], own.spec.shape[axis]);
}

/// Gives the result of the branch that ran. Where their sizes differ, the record has a new one.
void give_either(Call& call, Expr taken, Value first, Value second) {
  const Value is_first = call.formula(taken, DType::Bool);
  if (const auto* number = std::get_if<Expr>(&call.expected().at(call.results().size())))
    return call.give_argument(call.context.read_size(where(is_first, first, second), *number));
  const Shape shape = call.shape();
  for (const int axis : sequence(shape.size())) {
    if (call.context.undefined_sizes(shape[axis]).empty()) continue;
    call.context.read_size(call.formula(taken * first.size(axis) + (1 - taken) * second.size(axis)),
                           shape[axis]);
  }
  const auto read_if = [&](Value x, Expr runs) {
    return reindex(x, {shape, {axes_of(shape), runs}});
  };
  call.give(where(is_first, read_if(first, taken), read_if(second, 1 - taken)));
}

}  // namespace

bool knows_operator(std::string_view name) {
  name = after(name, "aten.");
  return Operators::all().knows(name) || Operators::complex().knows(name);
}

std::string name_in_graph(const Json& argument) {
  const auto [kind, value] = open_union(argument);
  if (kind == "as_tensor") return value.at("name");
  return kind.starts_with("as_sym_") && value.is_object() ? value.value("as_name", "") : "";
}

Expected Body::expected(const Json& argument) const {
  const std::string kind = open_union(argument).first, name = name_in_graph(argument);
  if (name.empty()) return {};
  if (kind == "as_tensor") return sizes_.read_layout(graph_.at("tensor_values").at(name));
  if (kind == "as_sym_int") return sizes_.read(graph_.at("sym_int_values").at(name));
  if (kind == "as_sym_bool") return sizes_.read(graph_.at("sym_bool_values").at(name));
  return {};
}

Argument Body::read(const Json& argument) const {
  const auto [kind, value] = open_union(argument);
  return read(kind, value);
}

Argument Body::read(const std::string& kind, const Json& value) const {
  if (kind == "as_tensor" || kind == "as_name") {
    const std::string name = kind == "as_name" ? value : value.at("name");
    const auto found = named_.find(name);
    if (found == named_.end())
      unsupported("it uses '{}', a result that Flyback does not compute", name);
    return found->second;
  }
  if (value.is_array()) {
    const std::string singular = kind.substr(0, kind.size() - 1);
    return mapped(value, [&](const Json& item) { return read(singular, item); });
  }
  if (kind.starts_with("as_sym_") || kind == "as_optional_tensor") return read(value);
  if (kind == "as_int" || kind == "as_memory_format") return Expr(value.get<int64_t>());
  if (kind == "as_float") return read_real(value);
  if (kind == "as_complex")
    return complex_constant(context_.graph(), read_real(value.at("real")),
                            read_real(value.at("imag")));
  if (kind == "as_bool") return value.get<bool>();
  if (kind == "as_string") return value.get<std::string>();
  if (kind == "as_operator") return split_target(value.get<std::string>()).first;
  if (kind == "as_scalar_type") return read_dtype(value);
  if (kind == "as_device") return value.at("type").get<std::string>();
  if (kind == "as_none" || kind == "as_layout" || kind == "as_graph") return {};
  unsupported("arguments of the kind '{}' are not supported", after(kind, "as_"));
}

Arguments Body::run(const Arguments& inputs) {
  const Json& declared = graph_.at("inputs");
  if (declared.size() != inputs.size()) fail("a graph gets the wrong number of inputs");
  for (size_t i = 0; i < inputs.size(); ++i) named_[name_in_graph(declared[i])] = inputs[i];
  for (const Json& node : graph_.at("nodes")) {
    const OriginRef origin = context_.graph().origin = origin_of(node);
    try {
      run_node(node);
    } catch (const UnsupportedNode& inner) {
      throw UnsupportedNode(inner.what(), node.value("name", ""));
    } catch (const Error& error) {
      throw UnsupportedNode(text("cannot compile {}: {}", *origin, error.what()),
                            node.value("name", ""));
    } catch (const std::out_of_range&) {
      fail("the arguments of {} do not fit its results", *origin);
    }
  }
  return mapped(graph_.at("outputs"), [&](const Json& output) { return read(output); });
}

void Body::run_node(const Json& node) {
  const auto [name, overload] = split_target(node.at("target").get_ref<const std::string&>());
  const std::vector<Json> outputs = flat_outputs(node);
  auto arguments = mapped(node.at("inputs"), [&](const Json& input) {
    const Argument argument = read(input.at("arg"));
    const std::string source = name_in_graph(input.at("arg"));
    if (const auto* tensor = argument.as<Tensor>(); tensor != nullptr && !source.empty()) {
      const Json& record = graph_.at("tensor_values").at(source);
      if (record.at("sizes").size() != shape_without_parts(tensor->layout()).size() ||
          read_dtype(record.at("dtype")) != tensor->layout().spec.dtype)
        unsupported("PyTorch recorded another shape or dtype for its argument than eager's");
    }
    return std::pair(input.at("name").get<std::string>(), argument);
  });
  if (!name.starts_with(kNestedPrefix))
    check_bytes(name, overload, dtypes_of(node, graph_), arguments);
  Call call(context_, overload, arguments,
            mapped(outputs, [&](const Json& o) { return expected(o); }));

  const auto is_known_size = [&](const Expected& result) {
    const auto* formula = std::get_if<Expr>(&result);
    return formula != nullptr && context_.undefined_sizes(*formula).empty();
  };
  if (name.starts_with(kNestedPrefix)) {
    run_nested(after(name, kNestedPrefix), node.at("inputs"), call);
  } else if (outputs.size() == 1 && is_known_size(call.expected()[0]) &&
             !Operators::all().knows(name)) {
    call.give_argument(
        std::get<Expr>(call.expected()[0]));  // Arithmetic on sizes is in the record.
  } else {
    run_operator(name, call);
  }
  for (size_t i = 0; i < std::min(outputs.size(), call.results().size()); ++i) {
    if (const auto* number = call.results()[i].as<Expr>())
      call.results()[i] = reconcile(*number, outputs[i]);
    if (const auto* tensor = call.results()[i].as<Tensor>()) {
      if (const auto* recorded = std::get_if<Layout>(&call.expected()[i]))
        equate_new_symbols(*recorded, tensor->layout(), context_, sizes_);
      const std::vector<Expr> unknown = context_.undefined_sizes(element_count(tensor->shape()));
      if (!unknown.empty()) unsupported("its result has a size that depends on the data");
    }
    if (!call.results()[i].is_none()) named_[name_in_graph(outputs[i])] = call.results()[i];
  }
}

void Body::run_operator(const std::string& name, Call& call) {
  const std::deque<graph::Node>& nodes = context_.graph().nodes();
  const size_t first = nodes.size();
  const bool is_real = !has_complex(call) && Operators::all().knows(name);
  if (has_complex(call) && !Operators::complex().knows(name))
    unsupported("this operator is not supported for complex numbers");
  (is_real ? Operators::all() : Operators::complex()).run(name, call);
  for (size_t id = first, end = nodes.size(); id < end; ++id) {
    const graph::Node& node = nodes[id];
    const auto* read = std::get_if<graph::Reindex>(&node.primitive);
    if (read != nullptr)
      context_.assume_inside(node.operands[0].shape(), {node.results[0].shape, read->map});
    const auto* write = std::get_if<graph::Scatter>(&node.primitive);
    if (write != nullptr)
      context_.assume_inside(node.results[0].shape, {node.operands[1].shape(), write->map});
  }
}

Expr Body::reconcile(Expr own, const Json& output) {
  const std::string name = name_in_graph(output);
  if (name.empty() || open_union(output).first != "as_sym_int") return own;
  const Json& record = graph_.at("sym_int_values").at(name);
  const Expr recorded = sizes_.read(record);
  if (recorded == own || sizes_.redefine_rounding(record, own)) return own;
  if (!context_.undefined_sizes(recorded).empty()) return own;
  context_.assume(equal(own, recorded), "a number has the formula that it recorded");
  return recorded;
}

Arguments Body::run_subgraph(const Json& input, const Arguments& arguments) {
  const OriginRef origin = context_.graph().origin;
  Arguments results =
      Body(input.at("arg").at("as_graph").at("graph"), context_, sizes_).run(arguments);
  context_.graph().origin = origin;
  return results;
}

void Body::run_nested(std::string_view name, const Json& inputs, Call& call) {
  if (name == "cond") return run_cond(inputs, call);
  if (name == "flex_attention") return run_flex_attention(inputs, call);
  if (name == "while_loop") return run_while_loop(inputs, call);
  if (name == "scan" || name == "map_impl") return run_scan(inputs, call, name == "scan");
  if (name == "out_dtype") return Operators::all().run("higher_order.out_dtype", call);
  // The record inside already shows the dtypes that autocast chose.
  if (name != "wrap_with_set_grad_enabled" && name != "wrap_with_autocast" &&
      name != "invoke_subgraph") {
    unsupported("this operator is not supported");
  }
  const size_t first = name == "wrap_with_autocast" ? 5 : 2,
               body = name == "invoke_subgraph" ? 0 : first - 1;
  Arguments arguments;
  for (size_t i = first; i < inputs.size(); ++i) arguments.push_back(call.at(i));
  const bool outer = context_.in_autocast;
  if (const auto* enabled = name == "wrap_with_autocast" ? call.at(2).as<bool>() : nullptr)
    context_.in_autocast = *enabled;
  call.results() = run_subgraph(inputs.at(body), arguments);
  context_.in_autocast = outer;
}

void Body::run_flex_attention(const Json& inputs, Call& call) {
  const auto subgraph = [this](const Json& argument) {
    const Json& nested = argument.at("as_graph").at("graph");
    const Body body(nested, context_, sizes_);
    return Subgraph{
        mapped(nested.at("inputs"), [&](const Json& input) { return body.expected(input); }),
        [this, &argument](const Arguments& given) {
          return run_subgraph({{"arg", argument}}, given);
        }};
  };
  const Json& block_mask = inputs.at(4).at("arg").front();
  if (!block_mask.is_array() || block_mask.empty()) fail("its block mask is not a tuple");
  flex_attention(call, subgraph(inputs.at(3).at("arg")), subgraph(block_mask.back()));
}

void Body::run_cond(const Json& inputs, Call& call) {
  graph::Graph& graph = context_.graph();
  const Argument& test = call.at(0);
  const Expr taken =
      test.as<Expr>() != nullptr ? *test.as<Expr>()
      : test.as<bool>() != nullptr
          ? Expr(*test.as<bool>() ? 1 : 0)
          : context_.read_size(cast(call.self(), DType::Bool), context_.new_size(0, 1));
  // The operands are a list, or follow one by one.
  Arguments arguments;
  for (size_t i = 3; i < inputs.size(); ++i) arguments.push_back(call.at(i));
  if (arguments.size() == 1 && arguments[0].as<Arguments>() != nullptr) {
    arguments = Arguments(*arguments[0].as<Arguments>());
  }
  const Expr outer = graph.condition;
  const auto branch = [&](size_t position, Expr runs) {
    graph.condition = outer * runs;
    const Arguments results = run_subgraph(inputs.at(position), arguments);
    graph.condition = outer;
    return mapped(results, [&](const Argument& result) {
      if (const auto* number = result.as<Expr>()) return call.formula(*number);
      if (result.as<Tensor>() == nullptr) unsupported("its branches must return tensors");
      return result.as<Tensor>()->read();
    });
  };
  const std::vector<Value> chosen = branch(1, taken), otherwise = branch(2, 1 - taken);
  for (size_t i = 0; i < chosen.size(); ++i) give_either(call, taken, chosen[i], otherwise.at(i));
}

}  // namespace flyback::import
