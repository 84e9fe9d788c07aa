#include "loops/module.h"

#include <array>

#include "base/text.h"
#include "base/util.h"

namespace flyback::loops {
namespace {

/// Spells loop variables by their meaning.
std::string spelled(Expr formula, const std::function<std::string(Expr)>& check_name) {
  static constexpr std::array names = {"batch", "row", "column", "k", "key"};
  return substitute(formula,
                    [&](Expr leaf) {
                      if (leaf->kind != symbolic::Kind::Index || leaf->value < kBatch) return leaf;
                      const std::string name = leaf->value >= kFirstChecked
                                                   ? check_name(leaf)
                                                   : names.at(leaf->value - kBatch);
                      return Expr::size(name, leaf->low, leaf->high, 0);
                    })
      .str();
}

}  // namespace

bool Module::is_read_only(BufferId buffer) const {
  const Buffer& held = buffers[buffer];
  return held.place == Buffer::Place::Parameter && !signature.parameters[held.index].written;
}

std::vector<BufferId> Module::buffers_read(std::span<const Store> stores) const {
  std::vector<BufferId> read;
  for (const Scalar load : all_of_kind(pool.roots_of(stores), Kind::Load))
    push_unique(read, load->buffer());
  return read;
}

std::string Module::name(BufferId buffer) const {
  const Buffer& held = buffers[buffer];
  if (held.place == Buffer::Place::Parameter) return signature.parameters[held.index].name;
  return held.place == Buffer::Place::Output ? text("output_{}", held.index) : text("t{}", buffer);
}

std::string Module::str(std::span<const Store> stores) const {
  const std::vector<Scalar> roots = pool.roots_of(stores), scalars = in_order(roots);
  std::unordered_map<Scalar, int> users;
  for (const Scalar scalar : scalars) {
    for (const Scalar input : scalar->inputs) ++users[input];
  }
  for (const Scalar root : roots) ++users[root];

  std::string printed;
  std::unordered_map<Scalar, std::string> texts;
  const auto formula = [&](Expr e) {
    return spelled(e, [&](Expr check) { return texts.at(pool.behind(check)); });
  };
  const auto element = [&](BufferId buffer, Expr offset, Expr guard) {
    return text("{}[{}{}]", name(buffer), formula(offset),
                guard == 1 ? "" : " if " + formula(guard));
  };
  int named = 0;
  for (const Scalar s : scalars) {
    const std::string in =
        join(mapped(s->operands, [&](Scalar operand) { return texts.at(operand); }));
    std::string& own = texts[s];
    switch (s->kind) {
      case Kind::Constant: own = text("{:g}", as_real(s->number())); continue;
      case Kind::Formula: own = formula(s->index); break;
      case Kind::Load: own = element(s->buffer(), s->index, s->guard); break;
      case Kind::Apply:
        own = text("{}({})", s->op() == Op::Cast ? traits(s->dtype).brief : name_of(s->op()), in);
        break;
      case Kind::Checked:
        own = text("{}({}, {})", s->may_fail() ? "checked" : "clamped", in, s->extent());
        break;
      case Kind::Reduce: own = text("{}(column < {}: {})", s->combiner(), s->extent(), in); break;
      case Kind::Scan: own = text("running {}({})", s->combiner(), in); break;
      case Kind::Rank: own = text("rank {}(column < {}: {})", s->rank(), s->extent(), in); break;
      case Kind::Order: own = text("order(column < {}: {})", s->extent(), in); break;
      case Kind::Search: own = text("search(k < {}: {})", s->extent(), in); break;
      case Kind::Segment: own = text("segment {}(k: {})", s->combiner(), in); break;
      case Kind::Fourier:
        own = text("fourier.{}(k < {}: {})", s->is_imaginary() ? "im" : "re", s->extent(), in);
        break;
      case Kind::Score: own = "score"; continue;
      case Kind::LogSumExp: own = text("log_sum_exp({})", in); break;
      case Kind::Gemm: own = text("gemm(k < {}: {})", s->k(), in); break;
      case Kind::Attention: own = text("attention(key < {}: {})", s->keys(), in); break;
    }
    if (users[s] < 2 && s->kind != Kind::Checked) continue;
    printed += text("  v{} = {}\n", named, own);
    own = text("v{}", named++);
  }
  for (const Store& store : stores) {
    printed += text("  {} = {}\n", element(store.buffer, store.offset, store.guard),
                    texts.at(store.value));
  }
  return printed;
}

std::string Module::str() const {
  std::string printed;
  for (const Nest& nest : nests) {
    printed += nest.host.index() != 0
                   ? "on the host\n"
                   : text("for [{}]:\n{}", join(nest.shape), str({&nest.store, 1}));
  }
  return printed;
}

}  // namespace flyback::loops
