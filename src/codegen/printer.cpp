#include "codegen/printer.h"

#include <cmath>

#include "base/error.h"
#include "base/util.h"
#include "codegen/idioms.h"
#include "symbolic/syntax.h"
#include "symbolic/terms.h"

namespace flyback::codegen {
namespace {

using loops::Kind;

std::string_view infix_of(Op op, DType dtype) {
  switch (op) {
    case Op::Equal: return "==";
    case Op::Less: return "<";
    case Op::LessEqual: return "<=";
    case Op::Add: return is_float(dtype) ? "+" : "";
    case Op::Sub: return is_float(dtype) ? "-" : "";
    case Op::Mul: return is_float(dtype) ? "*" : "";
    default: return "";
  }
}

/// Whether its result is a value of its dtype without being rounded.
bool needs_no_rounding(Scalar scalar) {
  static constexpr std::array keepers = {Op::Select, Op::Min,  Op::Max,   Op::Neg,   Op::Abs,
                                         Op::Floor,  Op::Ceil, Op::Round, Op::Trunc, Op::Cast};
  if (!contains(keepers, scalar->op())) return false;
  return std::ranges::all_of(
      std::span(scalar->operands).subspan(scalar->op() == Op::Select ? 1 : 0), [&](Scalar operand) {
        const bool is_exact_constant =
            operand->kind == Kind::Constant && is_float(operand->dtype) &&
            convert(operand->number(), scalar->dtype) == operand->number();
        return operand->dtype == scalar->dtype || (is_exact_constant && scalar->op() != Op::Cast);
      });
}

}  // namespace

std::string literal(const Number& number, DType dtype) {
  const std::string_view type = register_type(dtype);
  if (dtype == DType::Bool) return as_real(number) != 0 ? "true" : "false";
  if (!is_float(dtype)) {
    const int64_t whole = std::get<int64_t>(convert(number, dtype));
    return whole == std::numeric_limits<int64_t>::min() ? "i64(1ULL << 63)"
                                                        : text("{}({})", type, whole);
  }
  const double real = as_real(number);
  if (std::isnan(real)) return text("{}(reinterpret<f32>(0x7fc00000))", type);
  if (std::isinf(real)) return text("{}({}infinity())", type, real < 0 ? "-" : "");
  std::string digits =
      dtype == DType::F64 ? text("{}", real) : text("{}", static_cast<float>(real));
  if (digits.find_first_of(".e") == std::string::npos) digits += ".0";
  return dtype == DType::F64 ? digits : digits + "F";
}

bool reaches_memory(const loops::Module& module, const Store& store) {
  return module.buffers[store.buffer].place != loops::Buffer::Place::Nowhere && store.guard != 0;
}

bool is_by_value(const loops::Module& module, BufferId buffer) {
  const loops::Buffer& held = module.buffers[buffer];
  return held.place == loops::Buffer::Place::Parameter &&
         module.signature.parameters[held.index].is_by_value();
}

Printer::Printer(loops::Module& module, DeviceKind device)
    : module_(&module), device_(device), scopes_(1) {
  scopes_[0].variables = {{loops::kBatch, "batch"},   {loops::kRow, "row"},
                          {loops::kColumn, "column"}, {loops::kK, "k"},
                          {loops::kKey, "key"},       {kLane, "lane"}};
}

void Printer::close(std::string_view suffix) {
  scopes_.pop_back();
  line("}}{}", suffix);
}

std::string Printer::argument(const Argument& argument) {
  push_unique(arguments_, argument);
  return text("p.a{}", std::ranges::find(arguments_, argument) - arguments_.begin());
}

std::string Printer::buffer(BufferId buffer) { return argument(buffer); }

std::string Printer::argument_members() const {
  std::string members;
  for (const int position : sequence(arguments_.size())) {
    const auto* buffer = std::get_if<BufferId>(&arguments_[position]);
    const auto* size = std::get_if<Expr>(&arguments_[position]);
    const std::string type = buffer != nullptr
                                 ? text("{}{}", stored_type(module_->buffers[*buffer].dtype),
                                        is_by_value(*module_, *buffer) ? "" : "*")
                             : size == nullptr               ? "i32*"
                             : contains(reciprocals_, *size) ? "u64"
                                                             : "Index";
    members += text("  {}{} a{};\n", type.ends_with('*') ? "" : "alignas(8) ", type, position);
  }
  return members;
}

const std::string* Printer::hoisted(Expr division) const {
  for (const Scope& scope : scopes_) {
    const auto known = scope.divisions.find(division);
    if (known != scope.divisions.end()) return &known->second;
  }
  return nullptr;
}

std::string Printer::atom(Expr atom) {
  using symbolic::Kind;
  const std::vector<Expr>& operands = atom->operands;
  if (atom->indices == 0)
    return argument(atom);  // The host works out all that mentions only sizes.
  if (const std::string* name = hoisted(atom)) return *name;
  const auto call = [&](std::string_view name) {
    return text("{}({}, {})", name, index(operands[0]), index(operands[1]));
  };
  const bool is_plain = operands.size() == 2 && operands[0]->low >= 0 && operands[1]->low > 0;
  const bool divides = atom->kind == Kind::Div || atom->kind == Kind::Mod;
  if (divides && is_plain && device_ == DeviceKind::Cuda && !operands[1].is_constant() &&
      operands[1]->indices == 0) {
    // Dividing by a size is multiplying by a reciprocal that the host works out.
    const Expr reciprocal = ((int64_t{1} << 62) - 1) / operands[1] + 1;
    push_unique(reciprocals_, reciprocal);
    const std::string a = index(operands[0]), b = index(operands[1]);
    return text("{}({}, {}, {})", atom->kind == Kind::Div ? "quotient" : "remainder", a, b,
                argument(reciprocal));
  }
  switch (atom->kind) {
    case Kind::Div: return call(is_plain ? "quotient" : "floor_divide<Index>");
    case Kind::Mod: return call(is_plain ? "remainder" : "floored_rest<Index>");
    case Kind::Min: return call("minimum<Index>");
    case Kind::Max: return call("maximum<Index>");
    case Kind::NonNegative: return text("Index({})", condition(atom));
    default: break;
  }
  if (atom->value >= loops::kFirstChecked) return value(pool().behind(atom));
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    if (scope->variables.contains(atom->value)) return scope->variables.at(atom->value);
  }
  ensure(false, "the index {} has no name", atom);
  return {};
}

void Printer::note_magnitude(Expr formula) {
  if (formula->high > kLargestNarrowIndex)
    push_unique(magnitudes_, limit(formula, true).value_or(symbolic::kUnbounded));
  if (formula->low < -kLargestNarrowIndex)
    push_unique(magnitudes_, -limit(formula, false).value_or(-symbolic::kUnbounded));
}

std::string Printer::index(Expr formula) {
  if (device_ == DeviceKind::Cuda) {
    note_magnitude(formula);
    for (const symbolic::Term& term : terms_of(formula)) note_magnitude(term.expr());
  }
  return print_infix(formula, [&](Expr part) { return atom(part); });
}

std::string Printer::condition(Expr formula) {
  if (formula.is_constant()) return formula == 0 ? "false" : "true";
  if (formula->kind == symbolic::Kind::Product) {
    auto parts =
        mapped(formula->operands, [&](Expr factor) { return text("({})", condition(factor)); });
    std::ranges::sort(parts);
    return join(parts, " & ");
  }
  if (formula->kind != symbolic::Kind::NonNegative || formula->indices == 0)
    return index(formula) + " != 0";
  Expr larger = 0;
  for (const symbolic::Term& term : terms_of(formula->operands[0]))
    larger = larger + (term.weight > 0 ? term.expr() : 0);
  return text("{} <= {}", index(larger - formula->operands[0]), index(larger));
}

bool Printer::is_bound(Scalar scalar) const {
  return std::ranges::any_of(scopes_,
                             [&](const Scope& scope) { return scope.values.contains(scalar); });
}

std::vector<Scalar> Printer::missing(std::span<const Scalar> roots) const {
  return loops::in_order(roots, [this](Scalar scalar) { return is_bound(scalar); });
}

std::string Printer::application(Scalar scalar, bool rounds) {
  const Op op = scalar->op();
  const DType from = scalar->operands.back()->dtype;
  const std::string_view type = stored_type(scalar->dtype), infix = infix_of(op, from);
  const auto in = mapped(scalar->operands, [&](Scalar operand) { return value(operand); });
  if (op == Op::Bitcast) return text("bitcast<{}, {}>({})", type, stored_type(from), in[0]);
  if (op == Op::Random) return text("{}<{}>({})", op, type, join(in));
  if (op == Op::Assert)
    return text("{}<{}>({}, {})", op, register_type(from), in[0], argument(std::monostate()));
  if (device_ == DeviceKind::Cuda) {
    if (std::optional<std::string> call = as_cuda_idiom(*this, scalar)) return *call;
  }
  const bool is_approximate = op == Op::Div && scalar->dtype == DType::BF16 &&
                              scalar->operands[0]->dtype == DType::BF16 && from == DType::BF16;
  const std::string exact =
      op == Op::Cast     ? in[0]
      : op == Op::Select ? text("{} ? {} : {}", in[0], in[1], in[2])
      : !infix.empty()   ? text("{} {} {}", in[0], infix, in[1])
                         : text("{}({})", is_approximate ? "divide_approx" : name_of(op), join(in));
  const bool converts =
      op == Op::Cast ? widened(from) != scalar->dtype : widened(scalar->dtype) != scalar->dtype;
  return rounds && converts && !needs_no_rounding(scalar) ? text("cast<{}>({})", type, exact)
                                                          : exact;
}

std::string Printer::expression(Scalar scalar) {
  switch (scalar->kind) {
    case Kind::Formula:
      return scalar->dtype == DType::Bool
                 ? condition(scalar->index)
                 : text("{}({})", register_type(scalar->dtype), index(scalar->index));
    case Kind::Load: {
      const std::string from = buffer(scalar->buffer());
      const std::string element = is_by_value(*module_, scalar->buffer())
                                      ? text("widen({})", from)
                                      : text("read({}, {})", from, index(scalar->index));
      return scalar->guard == 1 ? element
                                : text("{} ? {} : {}", condition(scalar->guard), element,
                                       literal(0, scalar->dtype));
    }
    case Kind::Checked:
      if (!scalar->may_fail())
        return text("clamped({}, {})", value(scalar->operands[0]), index(scalar->extent()));
      return text("checked({}, {}, {}, {})", value(scalar->operands[0]), index(scalar->extent()),
                  condition(scalar->guard), argument(std::monostate()));
    case Kind::Apply: return application(scalar);
    default: ensure(false, "a kernel uses a result before it has been computed"); return {};
  }
}

std::string Printer::value(Scalar scalar) {
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    if (const auto known = scope->values.find(scalar); known != scope->values.end())
      return known->second;
  }
  if (scalar->kind == Kind::Constant) return literal(scalar->number(), scalar->dtype);
  const std::string computed = expression(scalar);
  if (scalar->kind == Kind::Apply && scalar->op() == Op::Cast &&
      computed == value(scalar->operands[0]))
    return computed;
  const std::string name = fresh("v");
  line("const {} {} = {};", scalar->kind == Kind::Checked ? "Index" : register_type(scalar->dtype),
       name, computed);
  bind(scalar, name);
  return name;
}

std::string Printer::unrounded(Scalar scalar) {
  const std::string name = value(scalar);
  const bool rounds_a_float =
      scalar->kind == Kind::Apply && (is_half(scalar->dtype) || scalar->dtype == DType::E4M3) &&
      name.starts_with('v') && std::ranges::all_of(scalar->operands, [&](Scalar operand) {
        return widened(operand->dtype) == DType::F32 &&
               (is_bound(operand) || operand->kind == Kind::Constant);
      });
  return rounds_a_float ? application(scalar, false) : name;
}

void Printer::store(const Store& store) {
  const std::string stored = value(store.value);
  if (!reaches_memory(*module_, store)) return;
  const std::string guard = store.guard == 1 ? "" : text("if ({}) ", condition(store.guard)),
                    to = buffer(store.buffer);
  line("{}write({}, {}, {});", guard, to, index(store.offset), stored);
}

void Printer::hoist(std::span<const Scalar> roots, std::initializer_list<int> variables) {
  std::vector<Scalar> waiting;  // On a result that only the kernel itself can compute.
  for (const Scalar scalar : missing(roots)) {
    const bool waits =
        scalar->kind >= Kind::Reduce ||
        std::ranges::any_of(scalar->inputs, [&](Scalar input) { return contains(waiting, input); });
    if (waits) waiting.push_back(scalar);
    if (!waits &&
        std::ranges::none_of(variables, [&](int variable) { return scalar->uses(variable); }))
      value(scalar);
  }
}

void Printer::hoist_divisions(Expr formula, int variable) {
  if (formula->indices == 0 || formula->divisions == 0 || hoisted(formula) != nullptr) return;
  for (const Expr operand : formula->operands) hoist_divisions(operand, variable);
  const bool divides = formula->kind == symbolic::Kind::Div || formula->kind == symbolic::Kind::Mod;
  if (!divides || formula->operands[1].is_constant() ||
      formula.uses(symbolic::index_bit(variable)) || !pool().checks_in(formula).empty())
    return;
  const std::string name = fresh("digit");
  line("const Index {} = {};", name, atom(formula));
  scopes_.back().divisions[formula] = name;
}

}  // namespace flyback::codegen
