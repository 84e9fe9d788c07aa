#include "codegen/cuda/lanes.h"

#include "base/target.h"
#include "base/util.h"
#include "codegen/passes.h"
#include "symbolic/terms.h"

namespace flyback::codegen::cuda {
namespace {

constexpr uint64_t kLaneBit = symbolic::index_bit(kLane);
/// With shorter lines, most warps would have a run that crosses the end of one.
constexpr int64_t kMinRunsInLine = 64;

std::string both(const std::string& a, const std::string& b) {
  if (a.empty() || a == "true") return b == "true" ? "" : b;
  return b.empty() || b == "true" ? a : text("({}) && ({})", a, b);
}

/// Whether the lanes for which it holds lie together.
bool is_convex(Expr guard, Expr lane) {
  return std::ranges::all_of(factors_of(guard), [&](Expr factor) {
    if (!factor.uses(kLaneBit)) return true;
    if (factor->kind != symbolic::Kind::NonNegative) return false;
    return std::ranges::all_of(terms_of(factor->operands[0]), [&](const symbolic::Term& term) {
      return term.product == lane || !term.product.uses(kLaneBit);
    });
  });
}

/// A formula as it is in the runs that cross the end of no line. `holds` tells those from the rest.
Expr within_lines(Expr formula, Expr lane, Expr& holds) {
  using symbolic::Kind;
  if (!formula.uses(kLaneBit)) return formula;
  if (formula->kind == Kind::Sum || formula->kind == Kind::Product) {
    Expr sum = 0;
    for (const symbolic::Term& term : terms_of(formula)) {
      Expr product = term.weight;
      for (const Expr factor : factors_of(term.product))
        product = product * within_lines(factor, lane, holds);
      sum = sum + product;
    }
    return sum;
  }
  const bool is_quotient = formula->kind == Kind::Div;
  if (!is_quotient && formula->kind != Kind::Mod) return formula;
  const Expr position = within_lines(formula->operands[0], lane, holds), first = position - lane,
             line = formula->operands[1], width = lane->operands[0];
  if (line.uses(kLaneBit) || line->low <= 0) return formula;
  if (!position.uses(kLaneBit)) return is_quotient ? position / line : position % line;
  if (first.uses(kLaneBit) || line.hint() < kMinRunsInLine * width->value) return formula;
  holds = holds * non_negative(line - first % line - width);
  return is_quotient ? first / line : first % line + lane;
}

/// The condition under which a gather among `steps` has an index of its own, if there is one.
Scalar mask_of_gather(const std::vector<Scalar>& steps) {
  for (const Scalar step : steps) {
    const Scalar index = step->kind == loops::Kind::Checked ? step->operands[0] : nullptr;
    if (index != nullptr && index->kind == loops::Kind::Apply && index->op() == Op::Select &&
        index->operands[2]->kind == loops::Kind::Constant && contains(steps, index->operands[0]))
      return index->operands[0];
  }
  return nullptr;
}

/// How many vector loads make up for a strided one. With a short stride a warp's load touches few
/// cache lines. Runs would spread it over many, and L1 would set the pace.
int weight_of_strided(Scalar load, double stride) {
  const double bytes = stride * bytes_of(load->dtype);
  return bytes >= 12 && bytes <= 32 ? 3 : 1;
}

}  // namespace

bool Lanes::is_vector(Expr offset, Expr guard, DType dtype) const {
  const Expr start = offset - lane_;
  const auto has_moving_check = [&](Expr formula) {
    return std::ranges::any_of(out_.pool().checks_in(formula),
                               [](Scalar check) { return check->uses(kLane); });
  };
  return !start.uses(kLaneBit) && !has_moving_check(start) && !has_moving_check(guard) &&
         is_convex(guard, lane_) &&
         divides(std::min<int64_t>(width_, kVectorBytes / bytes_of(dtype)), start);
}

std::optional<Lanes::Permuted> Lanes::as_permuted(Scalar load) const {
  if (!load->inputs.empty()) return std::nullopt;
  for (int64_t length = width_; length >= std::min<int64_t>(width_, 2); length /= 2) {
    if (std::optional<Permuted> found = as_permuted(load, length)) return found;
  }
  return std::nullopt;
}

std::optional<Lanes::Permuted> Lanes::as_permuted(Scalar load, int64_t length) const {
  if (!divides(length, out_.module().buffers[load->buffer()].elements)) return std::nullopt;
  std::optional<Permuted> found;
  std::vector<int64_t> elements(width_, -1);
  for (const int lane : sequence(width_)) {
    const Expr guard = replaced(load->guard, lane_, lane),
               index = replaced(load->index, lane_, lane), element = index % length;
    if (guard == 0) continue;
    if (!found) found = Permuted{index - element, guard, length};
    if (!element.is_constant() || index - element != found->start || guard != found->guard)
      return std::nullopt;
    elements[lane] = element->value;
  }
  if (found) found->elements = elements;
  return found;
}

std::optional<Lanes::Unaligned> Lanes::as_unaligned(Scalar load) const {
  const int bytes = bytes_of(load->dtype);
  if (bytes > 2 || width_ * bytes < 8 || !load->inputs.empty() || !is_convex(load->guard, lane_))
    return std::nullopt;
  Expr holds = 1;
  const Expr start = within_lines(load->index, lane_, holds) - lane_;
  if (start.uses(kLaneBit)) return std::nullopt;
  // Its last word must lie in the buffer.
  const Expr end = out_.module().buffers[load->buffer()].elements - 4 / bytes;
  return Unaligned{start, holds * non_negative(end - start - width_)};
}

bool Lanes::is_plain(Scalar load) const {
  return !load->uses(kLane) || is_vector(load->index, load->guard, load->dtype);
}

std::string Lanes::plain_address(Scalar load) {
  const std::string from = out_.buffer(load->buffer());
  return text("{} + ({})", from, out_.index(load->index - (load->uses(kLane) ? lane_ : 0)));
}

bool Lanes::can_load_at_once(Scalar scalar) const {
  return scalar->kind == loops::Kind::Load && !is_by_value(out_.module(), scalar->buffer()) &&
         (is_plain(scalar) || as_permuted(scalar) || as_unaligned(scalar));
}

std::vector<Scalar> Lanes::independent_loads(std::span<const Scalar> roots) const {
  std::vector<Scalar> loads = loops::in_order(
      roots, [&](Scalar scalar) { return scalar->is_heavy() || out_.is_bound(scalar); });
  const auto is_known = [&](Scalar lookup) { return out_.is_bound(lookup); };
  std::erase_if(loads, [&](Scalar scalar) {
    return !can_load_at_once(scalar) || !std::ranges::all_of(scalar->inputs, is_known);
  });
  return loads;
}

std::string Lanes::pack_type(Scalar load) const {
  return text("Pack<{}, {}>", stored_type(load->dtype), load->uses(kLane) ? width_ : 1);
}

std::optional<std::string> Lanes::address_of_pack(Scalar load) {
  if (load->guard != 1 || !is_plain(load)) return std::nullopt;
  return plain_address(load);
}

std::string Lanes::load_pack(Scalar load, const std::string& wanted) {
  const bool plain = is_plain(load);
  const std::optional<Permuted> permuted = plain ? std::nullopt : as_permuted(load);
  const std::string from = out_.buffer(load->buffer()),
                    guard = both(wanted, out_.condition(permuted ? permuted->guard : load->guard));
  if (permuted) {
    return text("permuted<{}>(load<{}>({} + ({}){}))", join(permuted->elements), permuted->length,
                from, out_.index(permuted->start), guard.empty() ? "" : ", " + guard);
  }
  if (!plain) {
    const Unaligned run = as_unaligned(load).value();
    const std::string first = out_.index(run.start), holds = out_.condition(run.holds);
    return text(
        "load_unaligned<{}>({}, {}, {}, [&](int lane) {{ return {}; }}, [&](int lane) {{ return "
        "{}; }})",
        width_, from, first, holds, guard.empty() ? "true" : guard, out_.index(load->index));
  }
  const std::string address = plain_address(load);
  if (load->guard.uses(kLaneBit))
    return text("load_ragged<{}>({}, [&](int lane) {{ return {}; }})", width_, address, guard);
  return text("load<{}>({}{})", load->uses(kLane) ? width_ : 1, address,
              guard.empty() ? "" : ", " + guard);
}

void Lanes::bind_pack(Scalar load, const std::string& pack) {
  out_.bind(load, pack + (load->uses(kLane) ? "[lane]" : "[0]"));
}

void Lanes::emit(std::span<const Scalar> roots, const std::vector<Store>& stores,
                 const std::string& wanted, const std::function<void()>& in_lane) {
  out_.hoist(roots, {kLane});
  for (const Scalar load : out_.missing(roots)) {
    if (!load->uses(kLane) || !can_load_at_once(load)) continue;
    const std::string call = load_pack(load), name = out_.fresh("in");
    out_.line("const auto {} = {};", name, call);
    bind_pack(load, name);
  }
  const auto names = mapped(stores, [&](const Store& store) {
    if (width_ == 1 || !reaches_memory(out_.module(), store) ||
        !is_vector(store.offset, store.guard, store.value->dtype))
      return std::string();
    const std::string name = out_.fresh("out");
    out_.line("{} {}[{}];", register_type(store.value->dtype), name, width_);
    return name;
  });

  const auto open_lanes = [&] {
    out_.line("#pragma unroll");
    out_.open("for (int lane = 0; lane < {}; ++lane)", width_);
  };
  const auto compute = [&] {
    open_lanes();
    for (const Scalar root : roots) out_.value(root);
    if (in_lane) in_lane();
    for (size_t i = 0; i < stores.size(); ++i) {
      if (!names[i].empty()) {
        out_.line("{}[lane] = {};", names[i], out_.unrounded(stores[i].value));
      } else if (reaches_memory(out_.module(), stores[i])) {
        if (!wanted.empty()) out_.open("if ({})", wanted);
        out_.store(stores[i]);
        if (!wanted.empty()) out_.close();
      }
    }
    out_.close();
  };
  // Most of such a mask is often false, and finding the indices costs far more than a branch.
  if (const Scalar mask = mask_of_gather(out_.missing(roots))) {
    const std::string any = out_.fresh("any");
    out_.line("bool {} = false;", any);
    open_lanes();
    out_.line("{} |= {};", any, out_.value(mask));
    out_.close();
    out_.open("if ({})", any);
    compute();
    out_.close();
    out_.open("else");
    out_.bind(mask, "false");
    compute();
    out_.close();
  } else {
    compute();
  }

  for (size_t i = 0; i < stores.size(); ++i) {
    if (names[i].empty()) continue;
    const std::string guard = both(wanted, out_.condition(stores[i].guard)),
                      to = out_.buffer(stores[i].buffer);
    const std::string place = text("{} + ({})", to, out_.index(stores[i].offset - lane_)),
                      packed = text("pack<{}>({})",
                                    stored_type(out_.module().buffers[stores[i].buffer].dtype),
                                    names[i]);
    if (stores[i].guard.uses(kLaneBit)) {
      out_.line("store_ragged({}, {}, [&](int lane) {{ return {}; }});", place, packed, guard);
    } else {
      out_.line("{}store({}, {});", guard.empty() ? "" : text("if ({}) ", guard), place, packed);
    }
  }
}

std::string Lanes::gather(Scalar value) {
  if (can_load_at_once(value) && !out_.is_bound(value) && (value->uses(kLane) || width_ == 1))
    return load_pack(value);
  const std::string name = out_.fresh("values");
  out_.line("{} {}[{}];", register_type(value->dtype), name, width_);
  emit({&value, 1}, {}, "", [&] { out_.line("{}[lane] = {};", name, out_.value(value)); });
  return text("pack<{}>({})", stored_type(value->dtype), name);
}

int64_t choose_width(Printer& out, const std::vector<Store>& stores, Expr variable, int64_t most) {
  if (variable.is_constant()) return 1;
  int64_t chosen = 1, most_vector_gathers = -1;
  for (int64_t width = most; width > 1; width /= 2) {
    if (!divides(width, variable->operands[0])) continue;
    const std::vector<Store> split = split_into_runs(out.pool(), stores, Runs(variable, width));
    const Lanes lanes(out, width);
    int balance = 0, vector_gathers = 0, scalar_gathers = 0;
    for (const Store& store : split) {
      if (store.buffer >= 0 && store.offset.uses(kLaneBit))
        balance += lanes.is_vector(store.offset, store.guard, store.value->dtype) ? 1 : -1;
    }
    for (const Scalar load : loops::in_order(out.pool().roots_of(split),
                                             [](Scalar scalar) { return scalar->is_heavy(); })) {
      if (load->kind != loops::Kind::Load || !load->uses(kLane)) continue;
      const bool is_gather = !load->inputs.empty(), is_vector = lanes.can_load_at_once(load);
      if (is_gather) ++(is_vector ? vector_gathers : scalar_gathers);
      if (is_vector) ++balance;
      // Gathers, and loads that many lanes share, are no worse in runs.
      if (is_vector || is_gather) continue;
      if (const double stride = slope(load->index, Expr::index(kLane, width)); stride >= 0.5)
        balance -= weight_of_strided(load, stride);
    }
    if (balance < 0 || vector_gathers <= most_vector_gathers) continue;
    chosen = width, most_vector_gathers = vector_gathers;
    if (scalar_gathers == 0) break;  // Or a narrower run may fit a gathered row.
  }
  return chosen;
}

}  // namespace flyback::codegen::cuda
