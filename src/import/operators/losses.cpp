// Loss functions, which inference uses to score what a model gives.
#include <numbers>

#include "base/error.h"
#include "base/util.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

enum Reduction : uint8_t { kNone, kMean, kSum };

Value total(Value x) { return sum(flattened(x)); }

Value reduced(const Call& c, Value losses) {
  const int64_t reduction = c.integer("reduction", kMean);
  if (reduction == kNone) return losses;
  return reduction == kSum ? total(losses) : mean(flattened(losses));
}

Value weighted(const Call& c, Value losses) {
  return c.has("weight") ? losses * c.tensor("weight") : losses;
}
Value stable_softplus(Value x) { return maximum(x, 0) + map(Op::Log1p, {exp(-abs(x))}); }

/// `scores` has the classes along its last axis.
void negative_log_likelihood(Call& c, Value scores) {
  const Value target =
      reshape(cast(c.tensor("target"), DType::I64), with_size(scores.shape(), -1, 1));
  const Value ignored = equals(target, c.formula(c.size("ignore_index", -100)));
  const Value classes = where(ignored, 0, target);
  const Value class_weights = expand(weighted(c, c.constant(1, scores.dtype())), scores.shape());
  const Value weights = where(ignored, 0, gather(class_weights, -1, classes));
  Value losses = -gather(scores, -1, classes) * weights;
  if (const double smoothing = c.real("label_smoothing", 0); smoothing != 0) {
    losses = losses * (1 - smoothing) - mean(scores * class_weights) * smoothing;
  }
  losses = where(ignored, 0, losses);
  const int64_t reduction = c.integer("reduction", kMean);
  c.give(reduction == kMean ? total(losses) / total(weights) : reduced(c, losses));
  c.give(reduction == kNone && scores.rank() > 1 ? c.constant(0, scores.dtype()) : total(weights));
}

Value classes_last(const Call& c, Value x) {
  return widen(c.self().rank() > 1 ? move_axis(x, 1, -1) : x);
}

void cross_entropy(Call& c) {
  const Value x = classes_last(c, c.self()), shifted = x - reduce(x, Combiner::Max);
  const Value scores = shifted - log(sum(exp(shifted)));
  if (!is_float(c.tensor("target").dtype())) return negative_log_likelihood(c, scores);
  const double smoothing = c.real("label_smoothing", 0);
  const Value target = classes_last(c, c.tensor("target")) * (1 - smoothing) +
                       smoothing / c.formula(x.size(-1), x.dtype());
  c.give(reduced(c, -sum(weighted(c, scores * target))));
}

}  // namespace

void add_losses(Operators& ops) {
  const auto add = [&](const char* names, auto loss) {
    ops.add(names, [=](Call& c) {
      return reduced(
          c, loss(c, widen(cast(c.self(), c.dtype())), widen(cast(c.tensor("target"), c.dtype()))));
    });
  };
  add("mse_loss", [](Call&, Value x, Value y) { return (x - y) * (x - y); });
  add("l1_loss", [](Call&, Value x, Value y) { return abs(x - y); });
  add("smooth_l1_loss", [](Call& c, Value x, Value y) {
    const double beta = c.real("beta", 1);
    return where(abs(x - y) < beta, (x - y) * (x - y) * 0.5 / beta, abs(x - y) - 0.5 * beta);
  });
  add("huber_loss", [](Call& c, Value x, Value y) {
    const double delta = c.real("delta", 1);
    return where(abs(x - y) < delta, (x - y) * (x - y) * 0.5, (abs(x - y) - 0.5 * delta) * delta);
  });
  add("soft_margin_loss", [](Call&, Value x, Value y) { return stable_softplus(-x * y); });
  add("kl_div", [](Call& c, Value x, Value y) {
    return c.flag("log_target") ? exp(y) * (y - x) : where(equals(y, 0), 0, y * log(y)) - y * x;
  });
  add("binary_cross_entropy", [](Call& c, Value x, Value y) {
    c.context.require((x >= 0) & (x <= 1) & (y >= 0) & (y <= 1));
    return weighted(c, (y - 1) * maximum(map(Op::Log1p, {-x}), -100) - y * maximum(log(x), -100));
  });
  add("binary_cross_entropy_with_logits", [](Call& c, Value x, Value y) {
    const Value miss = stable_softplus(-x);
    return weighted(
        c,
        (1 - y) * x + (c.has("pos_weight") ? ((c.tensor("pos_weight") - 1) * y + 1) * miss : miss));
  });
  add("hinge_embedding_loss", [](Call& c, Value x, Value y) {
    return where(equals(y, 1), 0, maximum(c.real("margin", 1) - x, 0)) + where(equals(y, -1), 0, x);
  });
  add("margin_ranking_loss", [](Call& c, Value x, Value y) {
    return maximum((c.tensor("input2") - x) * y + c.real("margin", 0), 0);
  });
  add("poisson_nll_loss", [](Call& c, Value x, Value y) {
    const Value loss = c.flag("log_input") ? exp(x) - y * x : x - y * log(x + c.real("eps"));
    const Value stirling = y * log(y) - y + 0.5 * log(y * (2 * std::numbers::pi));
    return c.flag("full") ? loss + where(y <= 1, 0, stirling) : loss;
  });
  add("cosine_embedding_loss", [](Call& c, Value x, Value target) {
    const Value other = widen(c.tensor("input2")), y = unsqueeze(target, -1);
    const Value cosine = sum(x * other) / sqrt((sum(x * x) + 1e-12) * (sum(other * other) + 1e-12));
    return where(equals(y, 1), 1 - cosine,
                 where(equals(y, -1), maximum(cosine - c.real("margin", 0), 0), 0));
  });
  ops.add("triplet_margin_loss", [](Call& c) {
    const auto distance = [&](size_t a, size_t b) {
      const Value gap = widen(cast(c.tensor_at(a), c.dtype())) - c.tensor_at(b);
      return norm(gap + c.real("eps", 1e-6), c.real("p", 2));
    };
    const Value apart = c.flag("swap") ? minimum(distance(0, 2), distance(1, 2)) : distance(0, 2);
    return reduced(c, maximum(c.real("margin", 1) + distance(0, 1) - apart, 0));
  });
  ops.define("nll_loss nll_loss2d nll_loss_nd nll_loss_forward nll_loss2d_forward",
             [](Call& c) { negative_log_likelihood(c, classes_last(c, c.self())); });
  ops.define("cross_entropy_loss", cross_entropy);
}

}  // namespace flyback::import
