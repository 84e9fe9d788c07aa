#include "schedule/schedule.h"

#include <gtest/gtest.h>

#include "graph/arithmetic.h"
#include "graph/indexing.h"
#include "graph/products.h"
#include "graph/rebuild.h"
#include "graph/reducing.h"

namespace flyback {
namespace {

using namespace graph;

class Scheduling : public testing::Test {
 protected:
  Value input(const Shape& shape, DType dtype = DType::BF16, bool written = false) {
    auto& parameters = graph_.signature.parameters;
    parameters.push_back(
        {.name = "x", .spec = {dtype, shape, contiguous_strides(shape)}, .written = written});
    return graph_.add(graph::Input{static_cast<int>(parameters.size()) - 1}, {}, {{dtype, shape}});
  }

  void write_first_input(Value value) { graph_.writes.push_back({0, value}); }

  schedule::Schedule schedule_for(Value result) {
    graph_.signature.outputs = {
        {result.dtype(), result.shape(), contiguous_strides(result.shape())}};
    graph_.outputs = {{0, result}};
    return schedule::schedule(loops::lower(*rebuild(graph_)),
                              {Target::named(DeviceKind::Cuda, "sm_90")});
  }

 private:
  graph::Graph graph_;
};

TEST_F(Scheduling, SoftmaxOfAnySizeIsOneKernelWithNoTemporaries) {
  const Value x = input({Expr::size("rows", 1, 9999, 8), 3, Expr::size("columns", 1, 9999, 50)});
  const schedule::Schedule plan = schedule_for(softmax(x + x));
  EXPECT_EQ(plan.kernels.size(), 1);
  EXPECT_EQ(plan.memory.arena_bytes, 0);
}

TEST_F(Scheduling, ANormAndAGatedPairOfProductsAreOneKernel) {
  const Value x = input({1, 256}), normed = cast(x * map(Op::Rsqrt, {mean(x * x)}), DType::BF16);
  const Value gate = cast(contract(normed, input({512, 256})), DType::BF16);
  const Value up = cast(contract(normed, input({512, 256})), DType::BF16);
  const schedule::Schedule plan = schedule_for(gate * up);
  ASSERT_EQ(plan.kernels.size(), 1);
  EXPECT_FALSE(plan.kernels[0].prologue.empty());
  EXPECT_EQ(heavy_scalars(plan.module, plan.kernels[0].parts[0]).size(), 2);
}

TEST_F(Scheduling, ACacheIsWrittenInPlace) {
  const Value cache = input({1000, 64}, DType::BF16, true);
  const Value updated = scatter_along(cache, 0, input({1, 64}, DType::I64), input({1, 64}));
  write_first_input(updated);
  const schedule::Schedule plan = schedule_for(sum(updated));
  EXPECT_EQ(plan.kernels.size(), 2);
  EXPECT_EQ(plan.memory.arena_bytes, 0);
}

TEST_F(Scheduling, TemporariesTakeTurnsInTheArena) {
  Value x = input({1024, 1024});
  const Value weight = input({1024, 1024});
  for (int layer = 0; layer < 9; ++layer) x = cast(contract(x, weight), DType::BF16);
  EXPECT_EQ(schedule_for(x).memory.arena_bytes, 2 * 1024 * 1024 * 2);
}

}  // namespace
}  // namespace flyback
