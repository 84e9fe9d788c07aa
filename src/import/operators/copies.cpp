// Operators that copy elements to new places: joining, padding, repeating and shuffling.
#include "base/error.h"
#include "base/util.h"
#include "graph/reducing.h"
#include "import/operators.h"

namespace flyback::import {

using namespace graph;

namespace {

Value join_tensors(const Call& c, std::vector<Value> parts, int64_t axis) {
  std::erase_if(parts, [](Value part) { return part.count() == 0; });
  if (parts.empty()) return c.constant(0, c.dtype());
  const int along = wrap_axis(axis, static_cast<int>(c.shape().size()));
  return concatenate(mapped(parts,
                            [&](Value part) {
                              return expand(cast(part, c.dtype()),
                                            with_size(c.shape(), along, part.size(along)));
                            }),
                     along);
}

/// Stacks tensors after giving each at least `rank` axes, the new ones at `new_axes[its rank]`.
Value join_padded(const Call& c, int axis, const std::vector<std::vector<int>>& new_axes) {
  return join_tensors(c,
                      mapped(c.tensors("tensors"),
                             [&](Value part) {
                               if (part.rank() >= std::ssize(new_axes)) return part;
                               for (const int added : new_axes[part.rank()])
                                 part = unsqueeze(part, added);
                               return part;
                             }),
                      axis);
}

/// `inside` takes an index that may lie outside [0, size), and says where it reads.
Indices padded_indices(const Call& c, const std::function<Expr(Expr, Expr)>& inside) {
  const Shape amounts = c.sizes(c.has("pad") ? "pad" : "padding"), from = c.self_tensor().shape();
  Indices indices = axes_of(c.shape());
  for (size_t pair = 0; pair < amounts.size() / 2; ++pair) {
    const size_t axis = from.size() - 1 - pair;
    indices.at(axis) = inside(indices.at(axis) - amounts[2 * pair], from.at(axis));
  }
  return indices;
}

/// Negative amounts crop first, and what is left wraps around.
Value pad_circularly(const Call& c) {
  const Shape amounts = c.sizes("pad");
  return reindex(c.self(), c.shape(), [&](Indices at) {
    for (size_t pair = 0; pair < amounts.size() / 2; ++pair) {
      const size_t axis = at.size() - 1 - pair;
      const Expr before = amounts[2 * pair], after = amounts[2 * pair + 1];
      const Expr kept = c.self().shape().at(axis) + min(before, 0) + min(after, 0);
      c.context.assume(non_negative(kept - max(before, after)), "the padding wraps only once");
      at.at(axis) = (at.at(axis) - max(before, 0)) % kept - min(before, 0);
    }
    return at;
  });
}

Value pad(const Call& c, const std::string& mode) {
  const Value x = c.self();
  const auto read_at = [&](auto inside) {
    return reindex(x, {c.shape(), {padded_indices(c, inside)}});
  };
  if (mode == "replicate")
    return read_at([](Expr i, Expr size) { return min(max(i, 0), size - 1); });
  if (mode == "circular") return pad_circularly(c);
  if (mode == "reflect") {
    const Shape amounts = c.sizes(c.has("pad") ? "pad" : "padding");
    for (const int i : sequence(amounts.size()))
      c.context.assume(less(amounts[i], x.size(-1 - i / 2)), "the padding can be reflected");
    return read_at([](Expr i, Expr size) { return min(max(i, -i), 2 * (size - 1) - i); });
  }
  const Indices indices = padded_indices(c, [](Expr i, Expr) { return i; });
  const Value outside = cast(c.operand("value", x.dtype(), 0), x.dtype());
  if (const std::optional<Number> number = uniform_number(outside)) {
    return reindex_padded(x, c.shape(), indices, *number);
  }
  return where(reindex_padded(c.constant(1, DType::Bool, x.shape()), c.shape(), indices),
               reindex_padded(x, c.shape(), indices), outside);
}

Value flip(Value x, const std::vector<int>& axes) {
  return reindex(x, x.shape(), [&](Indices at) {
    for (const int axis : axes) at.at(axis) = x.size(axis) - 1 - at.at(axis);
    return at;
  });
}

Value roll(const Call& c) {
  const bool flat = c.sizes("dims").empty();
  const Value x = flat ? flattened(c.self()) : c.self();
  const Shape shifts = c.sizes("shifts");
  const std::vector<int> axes = c.axes("dims", x.rank());
  return reshape(reindex(x, x.shape(),
                         [&](Indices at) {
                           for (size_t i = 0; i < axes.size(); ++i)
                             at.at(axes[i]) = (at.at(axes[i]) - shifts.at(i)) % x.size(axes[i]);
                           return at;
                         }),
                 c.shape());
}

/// Rolls each axis by half its size, which is rounded down unless it `undoes` that.
Value shift_spectrum(const Call& c, bool undoes) {
  return reindex(c.self(), c.shape(), [&](Indices at) {
    for (const int axis : c.axes("dim", c.self().rank())) {
      const Expr size = c.shape().at(axis);
      at[axis] = (at[axis] + (undoes ? size : size + 1) / 2) % size;
    }
    return at;
  });
}

Value pad_sequences(const Call& c) {
  const int batch = c.flag("batch_first") ? 0 : 1;
  const auto padded = [&](Value x) {
    const Shape shape = with_size(x.shape(), 0, c.shape().at(1 - batch));
    const Indices at = axes_of(shape);
    const Expr skipped = c.word("padding_side") == "left" ? shape[0] - x.size(0) : 0;
    return unsqueeze(
        reindex_padded(x, shape, with_size(at, 0, at[0] - skipped), c.real("padding_value", 0)),
        batch);
  };
  return join_tensors(c, mapped(c.tensors("sequences"), padded), batch);
}

Value rotate(const Call& c) {
  Value x = c.self();
  const Shape plane = c.sizes("dims", {0, 1}, 2);
  const int first = wrap_axis(static_value(plane[0]), x.rank()),
            second = wrap_axis(static_value(plane[1]), x.rank());
  std::vector<int> order = sequence(x.rank());
  std::swap(order[first], order[second]);
  for (int64_t turns = c.integer("k", 1) & 3; turns > 0; --turns)
    x = permute(flip(x, {second}), order);
  return x;
}

Value triangle(const Call& c, int sign) {
  const Indices at = axes_of(require_axes(c.shape(), 2));
  const Expr kept = non_negative((at.back() - at.at(at.size() - 2) - c.size("diagonal", 0)) * sign);
  return reindex(c.self(), {c.shape(), {at, kept}});
}

Value embed_diagonal(const Call& c, Value x, Expr offset, int first, int second) {
  const Indices at = axes_of(require_axes(c.shape(), 2));
  Indices indices;
  for (const int axis : sequence(at.size())) {
    if (axis != first && axis != second) indices.push_back(at[axis]);
  }
  indices.push_back(min(at[first], at[second]));
  return reindex(x, {c.shape(), {indices, equal(at[second] - at[first], offset)}});
}

Value fill_diagonal(const Call& c) {
  const Indices at = axes_of(require_axes(c.shape(), 2));
  // A tall matrix can start the diagonal again, after a row's gap.
  const Expr row = c.flag("wrap") && at.size() == 2 ? at[0] % (c.shape()[1] + 1) : at[0];
  Expr is_filled = 1;
  for (const Expr index : std::span(at).subspan(1)) is_filled = is_filled * equal(index, row);
  return where(c.formula(is_filled, DType::Bool, c.shape()), c.operand("fill_value", c.dtype()),
               c.self());
}

Value diag(const Call& c) {
  const Expr offset = c.size("diagonal", 0);
  if (c.self().rank() == 1) return embed_diagonal(c, c.self(), offset, 0, 1);
  return reindex(c.self(), require_axes(c.shape(), 1), [&](Indices at) {
    return Indices{at[0] + max(-offset, 0), at[0] + max(offset, 0)};
  });
}

Value shuffle_pixels(const Call& c, bool to_space) {
  const Expr r = c.size(to_space ? "upscale_factor" : "downscale_factor");
  return reindex(c.self(), require_axes(c.shape(), 3), [&](Indices at) {
    Expr &channel = at.end()[-3], &y = at.end()[-2], &x = at.back();
    std::tie(channel, y, x) =
        to_space ? std::tuple((channel * r + y % r) * r + x % r, y / r, x / r)
                 : std::tuple(channel / (r * r), y * r + channel / r % r, x * r + channel % r);
    return at;
  });
}

Value block_diagonal(const Call& c) {
  Value whole = c.constant(0, c.dtype(), c.shape());
  Expr row = 0, column = 0;
  for (Value block : c.tensors("tensors")) {
    while (block.rank() < 2) block = unsqueeze(block, 0);
    const Indices at = axes_of(block.shape());
    whole = scatter(whole, block, {{{at[0] + row, at[1] + column}}});
    row = row + block.size(0);
    column = column + block.size(1);
  }
  return whole;
}

}  // namespace

void add_copies(Operators& ops) {
  ops.add("clone _to_copy lift_fresh_copy prims.convert_element_type prims.clone prims.device_put",
          [](Call& c) { return c.self(); });
  ops.add("copy", [](Call& c) {
    const Value source = c.tensor("src");
    const Shape& shape = source.shape();
    const auto surplus = std::max<ptrdiff_t>(std::ssize(shape) - std::ssize(c.shape()), 0);
    return expand(reshape(source, {shape.begin() + surplus, shape.end()}), c.shape());
  });
  ops.add("cat concat concatenate",
          [](Call& c) { return join_tensors(c, c.tensors("tensors"), c.integer("dim", 0)); });
  ops.add("stack", [](Call& c) {
    const int axis = c.axis("dim", static_cast<int>(c.shape().size()), 0);
    return join_tensors(
        c, mapped(c.tensors("tensors"), [&](Value part) { return unsqueeze(part, axis); }), axis);
  });
  ops.add("hstack", [](Call& c) { return join_padded(c, c.shape().size() == 1 ? 0 : 1, {{0}}); });
  ops.add("vstack row_stack", [](Call& c) { return join_padded(c, 0, {{0, 0}, {0}}); });
  ops.add("dstack", [](Call& c) { return join_padded(c, 2, {{0, 0, 0}, {0, 2}, {2}}); });
  ops.add("column_stack", [](Call& c) { return join_padded(c, 1, {{0, 0}, {1}}); });
  ops.add("block_diag", block_diagonal);
  ops.add("fill_diagonal", fill_diagonal);

  ops.add("pad constant_pad_nd", [](Call& c) { return pad(c, c.word("mode")); });
  ops.add("pad_sequence", pad_sequences);
  ops.add("reflection_pad1d reflection_pad2d reflection_pad3d",
          [](Call& c) { return pad(c, "reflect"); });
  ops.add("replication_pad1d replication_pad2d replication_pad3d",
          [](Call& c) { return pad(c, "replicate"); });

  ops.add("repeat tile", [](Call& c) {
    const Value x = c.self();
    return reindex(x, require_axes(c.shape(), x.rank()), [&](Indices at) {
      at.erase(at.begin(), at.end() - x.rank());
      return mapped(sequence(x.rank()), [&](int axis) { return at[axis] % x.size(axis); });
    });
  });
  ops.add("flip prims.rev", [](Call& c) {
    return c.sizes("dims").empty() ? c.self() : flip(c.self(), c.axes("dims", c.self().rank()));
  });
  ops.add("flipud", [](Call& c) { return flip(c.self(), {0}); });
  ops.add("fliplr", [](Call& c) { return flip(c.self(), {1}); });
  ops.add("rot90", rotate);
  ops.add("roll", roll);
  ops.add("fft_fftshift", [](Call& c) { return shift_spectrum(c, false); });
  ops.add("fft_ifftshift", [](Call& c) { return shift_spectrum(c, true); });
  ops.add("triu", [](Call& c) { return triangle(c, 1); });
  ops.add("tril", [](Call& c) { return triangle(c, -1); });
  ops.add("diag", diag);
  ops.add("diagflat", [](Call& c) {
    return embed_diagonal(c, flattened(c.self()), c.size("offset", 0), 0, 1);
  });
  ops.add("diag_embed", [](Call& c) {
    const int rank = static_cast<int>(c.shape().size());
    return embed_diagonal(c, c.self(), c.size("offset", 0), c.axis("dim1", rank, -2),
                          c.axis("dim2", rank, -1));
  });
  ops.add("pixel_shuffle", [](Call& c) { return shuffle_pixels(c, true); });
  ops.add("pixel_unshuffle", [](Call& c) { return shuffle_pixels(c, false); });
  ops.add("channel_shuffle native_channel_shuffle", [](Call& c) {
    const Expr groups = c.size("groups");
    return reindex(c.self(), require_axes(c.shape(), 2), [&](Indices at) {
      return with_size(at, 1, at[1] % groups * (c.shape().at(1) / groups) + at[1] / groups);
    });
  });
  ops.define("cartesian_prod", [](Call& c) {
    const std::vector<Value> factors = c.tensors("tensors");
    if (factors.size() == 1) return c.give_argument(c.at(0).as<Arguments>()->front());
    const Shape grid = mapped(factors, [](Value factor) { return factor.count(); });
    const Shape column = {element_count(grid), 1};
    const Indices at = unflatten(axes_of(column)[0], grid);
    c.give(concatenate(mapped(sequence(grid.size()),
                              [&](int i) { return reindex(factors[i], {column, {{at[i]}}}); }),
                       1));
  });
}

}  // namespace flyback::import
