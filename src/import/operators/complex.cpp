// Operators on complex numbers. Most are their real namesakes, run once for each part.
#include "import/complex.h"

#include <array>
#include <sstream>

#include "base/error.h"
#include "base/util.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

constexpr std::string_view kLinear =
    "view _unsafe_view view_as unflatten unsqueeze squeeze alias detach lift lift_fresh positive "
    "resolve_conj resolve_neg reshape reshape_as flatten ravel contiguous expand expand_as "
    "broadcast_to permute transpose swapdims swapaxes t mT numpy_T movedim moveaxis slice narrow "
    "select diagonal unfold split split_with_sizes chunk unbind slice_scatter select_scatter "
    "diagonal_scatter clone lift_fresh_copy cat concat concatenate stack hstack vstack pad "
    "constant_pad_nd repeat tile flip roll fft_fftshift fft_ifftshift triu tril diag diag_embed "
    "index index_select gather index_put index_copy index_add where masked_fill full full_like "
    "new_full fill scalar_tensor add sub subtract rsub neg negative sum mean cumsum trace";
/// These may also drop the imaginary part.
constexpr std::string_view kConversions =
    "to _to_copy type_as copy prims.convert_element_type zeros zeros_like new_zeros empty "
    "empty_like new_empty empty_strided";
constexpr std::string_view kBilinear = "mm bmm mv dot matmul linalg_matmul outer";

/// The arguments of those that hold numbers to compute with, and not indices, masks or settings.
bool holds_numbers(std::string_view name) {
  static constexpr std::array<std::string_view, 10> names = {
      "self", "other", "src", "source", "values", "tensors", "value", "fill_value", "s", "a"};
  return contains(names, name);
}

Layout layout_of_part(Layout layout, int part) {
  if (!layout.is_complex) return layout;
  layout.spec.shape.pop_back();
  layout.spec.strides.pop_back();
  return {layout.spec, layout.offset + part};
}

Argument part_of(const Call& c, const Argument& argument, int part) {
  if (const auto* list = argument.as<Arguments>())
    return mapped(*list, [&](const Argument& item) { return part_of(c, item, part); });
  const auto* tensor = argument.as<Tensor>();
  if (is_complex(argument))
    return tensor->viewed(selected(tensor->shape(), -1, part),
                          layout_of_part(tensor->layout(), part));
  if (part == 0 || argument.is_none()) return argument;
  if (tensor == nullptr) return 0.0;
  return Tensor(c.constant(0, tensor->layout().spec.dtype, tensor->shape()), tensor->layout());
}

/// Runs the real operator on what `replace` makes of each argument.
Arguments run_real(const Call& c, const std::string& name, int part,
                   const std::function<Argument(std::string_view, const Argument&)>& replace) {
  auto arguments = c.arguments();
  std::erase_if(arguments, [](const auto& argument) { return argument.first == "out"; });
  for (auto& [key, argument] : arguments) argument = replace(key, argument);
  Call real(c.context, c.overload, arguments, mapped(c.expected(), [&](const Expected& result) {
              const auto* layout = std::get_if<Layout>(&result);
              return layout != nullptr ? Expected(layout_of_part(*layout, part)) : result;
            }));
  if (has_complex(real)) unsupported("only its operands may be complex");
  Operators::all().run(name, real);
  return real.results();
}

const Tensor& tensor_in(const Arguments& results, size_t position) {
  const auto* tensor = results.at(position).as<Tensor>();
  if (tensor == nullptr) fail("its results must be tensors");
  return *tensor;
}

void run_on_parts(Call& c, const std::string& name, bool converts) {
  const auto run = [&](int part) {
    return run_real(c, name, part, [&](std::string_view key, const Argument& argument) {
      return holds_numbers(key) ? part_of(c, argument, part) : argument;
    });
  };
  const bool is_real = !c.layout().is_complex;
  if (converts ? c.dtype() == DType::Bool : is_real || (name == "view" && c.has("dtype")))
    unsupported("it cannot change complex numbers to this dtype");
  if (is_real) return c.give(tensor_in(run(0), 0).read());
  const Arguments re = run(0), im = run(1);
  for (size_t i = 0; i < re.size(); ++i) {
    const Tensor &first = tensor_in(re, i), &second = tensor_in(im, i);
    if (&first.storage() == &second.storage()) {
      c.give_argument(first.paired_with(second));
    } else {
      give_complex(c, {first.read(), second.read()});
    }
  }
}

void run_bilinear(Call& c, const std::string& name) {
  const auto term = [&](int left, int right) {
    const Arguments results =
        run_real(c, name, 0, [&](std::string_view key, const Argument& argument) {
          return part_of(c, argument, key == "self" ? left : right);
        });
    return tensor_in(results, 0).read();
  };
  give_complex(c, {term(0, 0) - term(1, 1), term(0, 1) + term(1, 0)});
}

/// Its sizes and strides count complex numbers.
void as_strided(Call& c) {
  const Tensor& self = c.self_tensor();
  const Layout& layout = c.layout();
  const Expr offset = c.has("storage_offset") ? 2 * c.size("storage_offset") : self.layout().offset;
  const Layout& storage = self.storage().layout;
  const Expr span = span_of(layout.spec.shape, layout.spec.strides);
  c.context.require(
      max(within(offset - storage.offset, element_count(storage.spec.shape) - span + 1),
          less(span, 1)),
      "the strides reach outside the tensor");
  c.give_view(self.whole(), strided_view(storage, layout.spec.shape, layout.spec.strides, offset));
}

/// Eager's is a view with a flag. This is a copy, so neither may be written afterwards.
void lazy_conjugate(Call& c) {
  give_complex(c, conjugate(complex_operand(c, c.at(0), c.dtype())));
  c.self_tensor().storage().aliased_unseen = true;
  tensor_in(c.results(), 0).storage().aliased_unseen = true;
}

Value length_of(const Complex& z) { return map(Op::Hypot, {z.re, z.imaginary()}); }
Value angle_of(const Complex& z) { return map(Op::Atan2, {z.imaginary(), z.re}); }
Complex exponential(const Complex& z) { return from_polar(exp(z.re), z.imaginary()); }
Complex logarithm(const Complex& z) { return {log(length_of(z)), angle_of(z)}; }

/// Each part of the result is one sum of two products, so that it needs no kernel of its own.
Value product(const Call& c) {
  const Complex a = complex_operand(c, c.at(0), c.dtype()),
                b = complex_operand(c, c.at(1), c.dtype());
  if (!a.im || !b.im) return (a * b).interleaved();
  return unsqueeze(a.re, -1) * b.interleaved() +
         unsqueeze(a.im, -1) * Complex{-b.im, b.re}.interleaved();
}

/// The divisor is scaled first, so that its square cannot overflow.
Complex quotient(const Complex& a, const Complex& b) {
  if (!b.im) return a.each([&](Value part) { return part / b.re; });
  const Value scale = maximum(abs(b.re), abs(b.im)), is_zero = equals(scale, 0);
  const Complex unit{where(is_zero, 1, b.re / scale), where(is_zero, 0, b.im / scale)};
  const Value norm = unit.re * unit.re + unit.im * unit.im;
  return (a * conjugate(unit)).each([&](Value part) { return part / norm / scale; });
}

Complex square_root(const Complex& z) {
  const Value larger = sqrt(length_of(z) * 0.5 + abs(z.re) * 0.5);
  const Value smaller = where(equals(larger, 0), 0, abs(z.im) / (2 * larger));
  return {where(z.re < 0, smaller, larger),
          map(Op::Copysign, {where(z.re < 0, larger, smaller), z.im})};
}

}  // namespace

void add_complex(Operators& ops) {
  const auto for_each_name = [&](std::string_view names, auto run) {
    std::istringstream words{std::string(names)};
    for (std::string name; words >> name;) ops.define(name, [=](Call& c) { run(c, name); });
  };
  for_each_name(kLinear, [](Call& c, const std::string& name) { run_on_parts(c, name, false); });
  for_each_name(kConversions,
                [](Call& c, const std::string& name) { run_on_parts(c, name, true); });
  for_each_name(kBilinear, run_bilinear);

  ops.add_view("view_as_complex view_as_real",
               [](Call& c, const Shape& from) { return reshaped(from, c.shape()); });
  ops.add_view("real", [](Call&, const Shape& from) { return selected(from, -1, 0); });
  ops.add_view("imag", [](Call&, const Shape& from) { return selected(from, -1, 1); });
  ops.define("as_strided", as_strided);
  ops.define("conj _conj", lazy_conjugate);
  ops.define("_assert_tensor_metadata", [](Call&) {});

  const auto unary = [&](std::string_view names, auto meaning) {
    ops.define(names, [=](Call& c) {
      give_complex(c, {meaning(complex_operand(c, c.at(0), c.dtype()))});
    });
  };
  const auto binary = [&](std::string_view names, auto meaning) {
    ops.define(names, [=](Call& c) {
      give_complex(c, meaning(complex_operand(c, c.at(0), c.dtype()),
                              complex_operand(c, c.at(1), c.dtype())));
    });
  };
  const auto one_beside = [](const Complex& z) {
    return Complex{fill(z.re.graph(), 1, z.re.dtype())};
  };
  ops.define("ones ones_like new_ones",
             [](Call& c) { give_complex(c, {c.constant(1, c.dtype())}); });
  unary("abs absolute", length_of);
  unary("angle", angle_of);
  unary("conj_physical _conj_physical", conjugate);
  unary("exp", exponential);
  unary("log", logarithm);
  unary("sqrt", square_root);
  unary("square", [](const Complex& z) { return z * z; });
  unary("reciprocal", [=](const Complex& z) { return quotient(one_beside(z), z); });
  unary("sgn", [](const Complex& z) {
    const Value length = length_of(z);
    return z.each([&](Value part) { return where(equals(length, 0), 0, part / length); });
  });
  binary("complex", [](const Complex& re, const Complex& im) { return Complex{re.re, im.re}; });
  binary("polar",
         [](const Complex& r, const Complex& angle) { return from_polar(r.re, angle.re); });
  ops.add("mul multiply", product);
  binary("div divide true_divide", quotient);
  binary("pow", [](const Complex& z, const Complex& power) {
    if (!power.im && uniform_number(power.re) == Number(2.0)) return z * z;
    const Complex found = exponential(logarithm(z) * power);
    const Value is_one = equals(length_of(power), 0);
    const Value is_zero = equals(length_of(z), 0) & (power.re > 0);
    return Complex{where(is_one, 1, where(is_zero, 0, found.re)),
                   where(is_one | is_zero, 0, found.im)};
  });
}

}  // namespace flyback::import
