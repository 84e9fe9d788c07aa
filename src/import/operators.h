// The operators that Flyback knows. Each is declared once, in a file under `operators/`: its
// arguments, their defaults and its meaning in primitives.
#pragma once

#include <functional>

#include "import/call.h"

namespace flyback::import {

class Operators {
 public:
  using Meaning = std::function<void(Call&)>;

  static const Operators& all();
  /// Their meanings where an argument or a result is complex.
  static const Operators& complex();

  /// `names` are separated by spaces, and leave out the overload and the namespace `aten`.
  void define(std::string_view names, const Meaning& meaning);
  /// For operators with one new tensor as their result.
  void add(std::string_view names, std::function<Value(Call&)> meaning);
  /// For operators whose result is a view of their first argument.
  void add_view(std::string_view names, std::function<graph::View(Call&, const Shape&)> meaning);

  /// Also knows the variants `name_`, which writes its first argument, and `name_copy` of a view.
  bool knows(std::string_view name) const;
  void run(std::string_view name, Call& call) const;

 private:
  const Meaning* find(std::string_view name) const;

  std::map<std::string, Meaning, std::less<>> meanings_;
};

void add_activations(Operators& operators);
void add_arithmetic(Operators& operators);
void add_complex(Operators& operators);
void add_convolutions(Operators& operators);
void add_copies(Operators& operators);
void add_counting(Operators& operators);
void add_creation(Operators& operators);
void add_fourier(Operators& operators);
void add_indexing(Operators& operators);
void add_layers(Operators& operators);
void add_losses(Operators& operators);
void add_normalizations(Operators& operators);
void add_numbers(Operators& operators);
void add_pooling(Operators& operators);
void add_products(Operators& operators);
void add_quantization(Operators& operators);
void add_random(Operators& operators);
void add_recurrent(Operators& operators);
void add_reductions(Operators& operators);
void add_resampling(Operators& operators);
void add_special(Operators& operators);
void add_triangular(Operators& operators);
void add_views(Operators& operators);

}  // namespace flyback::import
