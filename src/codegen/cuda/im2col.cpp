#include "codegen/cuda/im2col.h"

#include "graph/windows.h"
#include "select/families/hopper_gemm.h"

namespace flyback::codegen::cuda {
namespace {

using Axis = graph::Window::Axis;

constexpr int kLineBytes = 128;

int number(Expr constant) { return static_cast<int>(constant->value); }

}  // namespace

Im2colSource::Im2colSource(const Problem& problem)
    : problem_(&problem),
      window_(problem.gemm().window.value()),
      bytes_(bytes_of(problem.element)),
      padded_channels_(ceil_div(window_.channels, kLineBytes / bytes_) * (kLineBytes / bytes_)) {}

std::optional<Im2colSource> Im2colSource::of(const Problem& problem) {
  const std::optional<graph::Window>& window = problem.gemm().window;
  if (!window || !window->channels_last || window->strides.empty() || problem.gemm().k_ranges ||
      problem.op->operands[kA]->kind != loops::Kind::Load ||
      !select::im2col_refusal(*window, problem.job.kernel.batches, problem.element).empty())
    return std::nullopt;
  const Expr vector = kVectorBytes / bytes_of(problem.element);
  Shape sizes = along_axes(*window, &Axis::size);
  sizes.insert(sizes.begin(), {window->images, 1});
  for (const int axis : sequence(sizes.size())) {
    const Expr stride = window->strides[axis];
    if (sizes[axis] != 1 && (stride->low < 0 || stride.hint() <= 0 || !divides(vector, stride)))
      return std::nullopt;
  }
  if (window->strides[1] != 1 || !divides(vector, window->offset)) return std::nullopt;
  return Im2colSource(problem);
}

Expr Im2colSource::padded_k() const {
  return padded_channels_ * element_count(along_axes(window_, &Axis::taps));
}

Expr Im2colSource::unpadded(Expr k) const {
  return k - k / padded_channels_ * (padded_channels_ - window_.channels);
}

void Im2colSource::write(Printer& out, std::vector<MappedBuffer>& maps, int64_t box_rows) const {
  const Expr groups = problem_->job.kernel.batches;
  Shape pixels = along_axes(window_, &Axis::positions);
  pixels.insert(pixels.begin(), window_.images);
  graph::Window padded = window_;
  padded.channels = padded_channels_;
  const Indices position = unflatten(Expr::index(loops::kRow, problem_->m), pixels),
                tap = channel_and_tap(padded, Expr::index(loops::kK, padded_k()));

  program::TensorMap map{.offset = window_.offset * bytes_,
                         .element_bytes = bytes_,
                         .sizes = {groups * window_.channels},
                         .box = {kLineBytes / bytes_, static_cast<int>(box_rows)},
                         .swizzle_bytes = kLineBytes};
  const auto add_axis = [&](Expr size, Expr stride) {
    const Expr dense = map.sizes.back() * (map.strides.empty() ? bytes_ : map.strides.back());
    map.strides.push_back(size == 1 ? dense : stride * bytes_);
    map.sizes.push_back(size);
  };
  Indices start = {Expr::index(loops::kBatch, groups) * window_.channels + tap[0]}, offsets;
  for (size_t i = window_.axes.size(); i-- > 0;) {
    const Axis& axis = window_.axes[i];
    add_axis(axis.size, window_.strides[i + 2]);
    map.lower_corner.push_back(number(-axis.padding));
    map.upper_corner.push_back(number(axis.padding_after - (axis.taps - 1) * axis.dilation));
    map.steps.push_back(number(axis.stride));
    start.push_back(position[i + 1] * axis.stride - axis.padding);
    offsets.push_back(tap[i + 1] * axis.dilation);
  }
  add_axis(window_.images, window_.strides[0]);
  start.push_back(position[0]);
  maps.push_back({problem_->op->operands[kA]->buffer(), std::move(map)});

  const auto listed = [&](const Indices& indices) {
    return join(mapped(indices, [&](Expr index) { return text("i32({})", out.index(index)); }));
  };
  out.open("struct A");
  out.open(
      "static FLY_INLINE void tma_load(const Params& p, TmaDestination to, Index batch, "
      "Index line, Index k)");
  // A box must start at a real position, even one whose rows nobody needs.
  out.line("const Index row = minimum<Index>(line, {});", out.index(problem_->m - 1));
  out.line("tma_load_im2col<{}>(p.maps[{}], to, {{{}}}, {{{}}});", offsets.size(), maps.size() - 1,
           listed(start), listed(offsets));
  out.close();
  out.close(";");
}

}  // namespace flyback::codegen::cuda
