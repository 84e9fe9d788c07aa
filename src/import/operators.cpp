#include "import/operators.h"

#include <sstream>

#include "base/error.h"

namespace flyback::import {
namespace {

/// The operator that `name` is a variant of, if it ends in `suffix`.
std::string_view without(std::string_view name, std::string_view suffix) {
  return name.ends_with(suffix) ? name.substr(0, name.size() - suffix.size()) : "";
}

/// Writes the result into `target`, unless it is a view of it already, as for `squeeze_`.
void write_result(Argument& result, const Tensor& target) {
  const auto* computed = result.as<Tensor>();
  if (computed == nullptr || &computed->storage() == &target.storage()) return;
  target.write(computed->read());
  result = target;
}

void write_to_self(Call& call) {
  const Tensor& self = call.self_tensor();
  write_result(call.results().front(), self);
  const auto* result = call.results().front().as<Tensor>();
  const bool is_parameter =
      self.storage().parameter >= 0 && self.layout().spec == self.storage().layout.spec;
  if (is_parameter && result != nullptr && result->layout().spec != self.layout().spec)
    unsupported("it changes the shape of an input or a weight");
}

/// Whether the overload's last arguments are `out=`, one for each result.
bool has_destinations(std::string_view overload) {
  return overload.starts_with("out") || overload.ends_with("_out") ||
         overload.find("values") != std::string_view::npos || overload == "dim_max" ||
         overload == "dim_min";
}

void write_to_destinations(Call& call) {
  Arguments& results = call.results();
  if (call["out"].as<Arguments>() != nullptr) unsupported("a list for out= is not supported");
  for (size_t i = 0; i < results.size(); ++i) {
    const auto* target = call.at(call.argument_count() - results.size() + i).as<Tensor>();
    const auto* computed = results[i].as<Tensor>();
    if (target == nullptr || computed == nullptr) unsupported("its out= must be tensors");
    if (target->shape() == computed->shape()) {
      write_result(results[i], *target);
    } else if (element_count(target->shape()) != 0 || target->storage().parameter >= 0) {
      unsupported("it changes the shape of its out=");
    }
  }
}

}  // namespace

const Operators& Operators::all() {
  static const Operators operators = [] {
    Operators table;
    for (const auto add :
         {add_activations, add_arithmetic, add_convolutions, add_copies,       add_counting,
          add_creation,    add_indexing,   add_layers,       add_losses,       add_normalizations,
          add_numbers,     add_pooling,    add_products,     add_quantization, add_random,
          add_recurrent,   add_reductions, add_resampling,   add_special,      add_triangular,
          add_views}) {
      add(table);
    }
    return table;
  }();
  return operators;
}

const Operators& Operators::complex() {
  static const Operators operators = [] {
    Operators table;
    add_complex(table);
    add_fourier(table);
    return table;
  }();
  return operators;
}

void Operators::define(std::string_view names, const Meaning& meaning) {
  std::istringstream words{std::string(names)};
  for (std::string name; words >> name;) {
    ensure(meanings_.emplace(name, meaning).second, "{} is declared twice", name);
  }
}

void Operators::add(std::string_view names, std::function<Value(Call&)> meaning) {
  define(names, [meaning = std::move(meaning)](Call& call) { call.give(meaning(call)); });
}

void Operators::add_view(std::string_view names,
                         std::function<graph::View(Call&, const Shape&)> meaning) {
  define(names, [meaning = std::move(meaning)](Call& call) {
    call.give_view(call.self_tensor(), meaning(call, call.self_tensor().shape()));
  });
}

const Operators::Meaning* Operators::find(std::string_view name) const {
  const auto found = meanings_.find(name);
  return found == meanings_.end() ? nullptr : &found->second;
}

bool Operators::knows(std::string_view name) const {
  return find(name) != nullptr || find(without(name, "_")) != nullptr ||
         find(without(name, "_copy")) != nullptr;
}

void Operators::run(std::string_view name, Call& call) const {
  if (const Meaning* meaning = find(name)) {
    (*meaning)(call);
  } else if (const Meaning* pure = find(without(name, "_"))) {
    (*pure)(call);
    if (!call.results().empty()) write_to_self(call);
  } else if (const Meaning* view = find(without(name, "_copy"))) {
    (*view)(call);
    for (Argument& result : call.results()) {
      if (const auto* tensor = result.as<Tensor>())
        result = Tensor(tensor->read(), tensor->layout());
    }
  } else {
    unsupported("this operator is not supported");
  }
  if (call.has("out") || (call.results().size() > 1 && has_destinations(call.overload)))
    write_to_destinations(call);
}

}  // namespace flyback::import
