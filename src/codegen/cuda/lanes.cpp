#include "codegen/cuda/lanes.h"

#include "base/target.h"
#include "base/util.h"
#include "codegen/passes.h"

namespace flyback::codegen::cuda {
namespace {

constexpr uint64_t kLaneBit = symbolic::index_bit(kLane);

std::string both(const std::string& a, const std::string& b) {
  if (a.empty() || a == "true") return b == "true" ? "" : b;
  return b.empty() || b == "true" ? a : text("({}) && ({})", a, b);
}

}  // namespace

bool Lanes::is_vector(Expr offset, Expr guard, DType dtype) const {
  const Expr start = offset - lane_;
  const auto moves = [&](Expr formula) {
    return formula.uses(kLaneBit) ||
           std::ranges::any_of(out_.pool().checks_in(formula),
                               [](Scalar check) { return check->uses(kLane); });
  };
  return !moves(start) && !moves(guard) &&
         divides(std::min<int64_t>(width_, kVectorBytes / bytes_of(dtype)), start);
}

bool Lanes::can_load_at_once(Scalar scalar) const {
  return scalar->kind == loops::Kind::Load && !is_by_value(out_.module(), scalar->buffer()) &&
         (!scalar->uses(kLane) || is_vector(scalar->index, scalar->guard, scalar->dtype));
}

std::vector<Scalar> Lanes::independent_loads(std::span<const Scalar> roots) const {
  std::vector<Scalar> loads = loops::in_order(
      roots, [&](Scalar scalar) { return scalar->is_heavy() || out_.is_bound(scalar); });
  std::erase_if(
      loads, [&](Scalar scalar) { return !can_load_at_once(scalar) || !scalar->inputs.empty(); });
  return loads;
}

std::string Lanes::pack_type(Scalar load) const {
  return text("Pack<{}, {}>", stored_type(load->dtype), load->uses(kLane) ? width_ : 1);
}

std::string Lanes::load_pack(Scalar load, const std::string& wanted) {
  const bool moves = load->uses(kLane);
  const std::string from = out_.buffer(load->buffer()),
                    start = out_.index(load->index - (moves ? lane_ : 0));
  const std::string guard = both(wanted, out_.condition(load->guard));
  return text("load<{}>({} + ({}){})", moves ? width_ : 1, from, start,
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

  out_.line("#pragma unroll");
  out_.open("for (int lane = 0; lane < {}; ++lane)", width_);
  for (const Scalar root : roots) out_.value(root);
  if (in_lane) in_lane();
  for (size_t i = 0; i < stores.size(); ++i) {
    if (!names[i].empty()) {
      out_.line("{}[lane] = {};", names[i], out_.value(stores[i].value));
    } else if (reaches_memory(out_.module(), stores[i])) {
      if (!wanted.empty()) out_.open("if ({})", wanted);
      out_.store(stores[i]);
      if (!wanted.empty()) out_.close();
    }
  }
  out_.close();

  for (size_t i = 0; i < stores.size(); ++i) {
    if (names[i].empty()) continue;
    const std::string guard = both(wanted, out_.condition(stores[i].guard)),
                      to = out_.buffer(stores[i].buffer);
    out_.line("{}store({} + ({}), pack<{}>({}));", guard.empty() ? "" : text("if ({}) ", guard), to,
              out_.index(stores[i].offset - lane_),
              stored_type(out_.module().buffers[stores[i].buffer].dtype), names[i]);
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
  for (int64_t width = most; width > 1; width /= 2) {
    if (!divides(width, variable->operands[0])) continue;
    const std::vector<Store> split = split_into_runs(out.pool(), stores, Runs(variable, width));
    const Lanes lanes(out, width);
    int balance = 0;
    for (const Store& store : split) {
      if (store.buffer >= 0 && store.offset.uses(kLaneBit))
        balance += lanes.is_vector(store.offset, store.guard, store.value->dtype) ? 1 : -1;
    }
    for (const Scalar load : loops::in_order(out.pool().roots_of(split),
                                             [](Scalar scalar) { return scalar->is_heavy(); })) {
      if (load->kind == loops::Kind::Load && load->uses(kLane))
        balance += lanes.can_load_at_once(load) ? 1 : -1;
    }
    if (balance >= 0) return width;
  }
  return 1;
}

}  // namespace flyback::codegen::cuda
